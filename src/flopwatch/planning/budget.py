"""Whether a step fits a device and what a training run costs, at one length or several. Needs no torch."""

from __future__ import annotations

import json
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from flopwatch.errors import InputError
from flopwatch.files import format_of, write_text
from flopwatch.hardware import peak_for, resolve
from flopwatch.hardware.roofline import row_peak_name
from flopwatch.hardware.room import Room, room_on
from flopwatch.planning.shared_work import check_is_whole
from flopwatch.render import memory, summary, units
from flopwatch.render.document import Block, Fact, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS, csv_text
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.targets.notation import PAST_POSITIONS, parse_count

_FORMATS = (".json", ".csv", ".md", ".txt", ".html")


@dataclass(frozen=True, kw_only=True)
class TrainingCost:
    tokens: int
    steps: int
    """How often the counted step runs, rounded up."""
    matmul_flops: int
    """Forward and backward over all the tokens. Recomputation is left out, as it is in MFU."""
    device_hours: float | None = None
    """None unless a device and an MFU were given."""
    dtype: str = ""
    """The name of the peak that MFU is a share of: that of the dtype with the most MACs."""


def fits(report: Report, hardware: Hardware | str) -> bool:
    """Whether `report.verdict` on this device is "fits": the peak leaves ample room for the context and the allocator.

    A "tight" step may run or not, and gives False. The peak is the report's own, so count with the same `hardware`.
    The verdict's caveats come as a warning.
    """
    device = resolve(hardware)
    if report.peak_bytes is None:
        raise InputError("This report has no peak memory. Count with memory=True.")
    known_room(device)
    held = replace(report, hardware=device)
    if caveats := held.verdict_caveats:
        warnings.warn(f"The verdict for {device.name} is uncertain. {' '.join(caveats)}", stacklevel=2)
    return held.verdict == "fits"


def known_room(device: Hardware) -> Room:
    if (room := room_on(device)) is None:
        raise InputError(
            f"The memory of {device.name} is not known. Add it to the device, as in memory=48GiB. In a JSON file or a "
            "Hardware record, its name is memory_bytes."
        )
    return room


def training_cost(
    report: Report, tokens: int | float | str, *, mfu: float | None = None, hardware: Hardware | str | None = None
) -> TrainingCost:
    """Scale one training step to `tokens` tokens. With `mfu`, find the time on `hardware` or the report's own.

    The step may be that of a data-parallel rank, but not of one that shares the work on its tokens with others.
    """
    if isinstance(tokens, str):
        tokens = parse_count(tokens, "tokens")
    if not 1 <= tokens < float("inf"):
        raise InputError(f"tokens must be 1 or more, not {tokens!r}.")
    if mfu is not None and not 0 < mfu <= 1:
        raise InputError(f"mfu is a share of the peak, above 0 and at most 1, such as 0.4. It cannot be {mfu:g}.")
    check_is_whole(report)
    if not report.run.tokens:
        raise InputError("A cost per token needs a model that takes token ids, and this one has none among its inputs.")
    if "backward" not in report.by_phase():
        raise InputError("A training cost needs a training step. Count with backward=True.")
    if report.modules and (calls := _calls_of_one_batch(report)) > 1:
        raise InputError(
            f"This report holds {calls:,} calls of the model, and the tokens of only the first. "
            "Count one batch, as with flopwatch.count(model, batch, backward=True)."
        )
    rows = [row for row in report.rows if row.phase in ("forward", "backward")]
    macs: Counter[str] = Counter()
    for row in rows:
        macs[row_peak_name(row, report.run)] += row.macs
    total = report.model_flops * int(tokens) // report.run.tokens
    dtype = macs.most_common(1)[0][0]
    hours = None if mfu is None else total / (mfu * _peak(hardware or report.hardware, dtype)) / 3600
    steps = -(-int(tokens) // report.run.tokens)
    return TrainingCost(tokens=int(tokens), steps=steps, matmul_flops=total, device_hours=hours, dtype=dtype)


def _calls_of_one_batch(report: Report) -> int:
    """The model's calls, where the run's tokens are those of its first call. A function may split its argument."""
    root, run = report.modules[0], report.run
    if report.root or all(spec.numel != run.tokens for _, spec in run.input_specs):
        return 1
    lookups = [row.call.input_tensors for row in report.rows if row.op == "aten::embedding" and row.call is not None]
    if run.model != root.type and all(tensors[-1].numel != run.tokens for tensors in lookups):
        return 1
    # A method such as `training_step` calls the layers, and never the model.
    return root.calls or min((module.calls for module in report.modules if module.calls), default=1)


def cost_facts(report: Report, tokens: int, mfu: float | None) -> list[Fact]:
    """The cost of a training run, in words."""
    cost = training_cost(report, tokens, mfu=mfu)
    per_token = units.flops(cost.matmul_flops / tokens)
    facts = [
        Fact("Training on", f"{units.count(tokens)} tokens, in {cost.steps:,} steps of {report.run.tokens:,}"),
        Fact("Matmul FLOPs", f"{cost.matmul_flops:.3e} FLOPs, {per_token} per token, forward and backward"),
    ]
    if cost.device_hours is not None and report.hardware is not None:
        peak = f"{units.flop_rate(peak_for(report.hardware, cost.dtype))} {cost.dtype}"
        pace = f"at {mfu:.1%} MFU of its {peak}"
        facts.append(Fact("Device-hours", f"{units.number(cost.device_hours)} on {report.hardware.name}, {pace}"))
    return facts


def _peak(hardware: Hardware | str | None, dtype: str) -> float:
    if hardware is None:
        raise InputError('MFU is a share of a device\'s peak. Name the device, as in hardware="h100-sxm".')
    device = resolve(hardware, [dtype])
    peak = peak_for(device, dtype)
    if peak is None:
        raise InputError(f"{device.name} has no {dtype} peak. Count in another dtype: {', '.join(device.peak_flops)}.")
    return peak


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "macs": ("MACs", units.macs),
    "flops": ("All FLOPs", units.flops),
    "bytes": ("Bytes moved", units.size),
    "cache_bytes": ("KV cache", units.size),
    "peak_bytes": ("Peak memory", units.size),
    "verdict": ("Verdict", str),
    "least_seconds": ("Least time", units.seconds),
    "training_matmul_flops": ("Whole run", lambda flops: f"{flops:.2e} FLOPs"),
    "device_hours": ("Device-hours", units.number),
}
"""What the table shows of a row. Files hold every figure, to the last digit."""


def check_sweep_files(files: Iterable[str]) -> None:
    for file in files:
        format_of(file, _FORMATS, "a sweep")


@dataclass(frozen=True)
class SweepTable:
    reports: Mapping[Any, Report]
    """By length."""
    stage: str | None = None
    tokens: int | None = None
    mfu: float | None = None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return [self._row(seq, report) for seq, report in self.reports.items()]

    def sections(self) -> list[Section]:
        first = next(iter(self.reports.values()))
        shown = [key for key in _COLUMNS if self.rows[0].get(key) is not None]
        headers = ["Context" if self.stage == "decode" else "Length", *(_COLUMNS[key][0] for key in shown)]
        cells = [[f"{row['seq']:,}", *(_COLUMNS[key][1](row[key]) for key in shown)] for row in self.rows]
        table = Table(headers, cells, text_columns=(), optional=("Bytes moved", "All FLOPs"))
        verdicts = [
            Text(f"At {seq:,}: {summary.completeness(report)} ({', '.join(report.uncounted)})", "alert")
            for seq, report in self.reports.items()
            if report.uncounted
        ]
        blocks: list[Block] = [self._facts(first), table, *(verdicts or [Text(summary.completeness(first), "faint")])]
        for seq, report in sorted(self.reports.items()):
            if found := [note for note in report.run.notes if note.startswith(PAST_POSITIONS.partition("{")[0])]:
                blocks.append([Fact("Note", f"From {seq:,} on: {found[0]}")])
                break
        return [Section(summary.title(first), blocks)]

    def save(self, file: str) -> None:
        from flopwatch.planning.sweep_page import sweep_page  # Jinja2 is slow to load.

        first = next(iter(self.reports.values()))
        document = {"format": "flopwatch-sweep", "version": 1, "facts": self._facts(first), "rows": self.rows}
        writers: dict[str, Callable[[], str]] = {
            ".json": lambda: json.dumps(document, indent=2) + "\n",
            ".csv": lambda: csv_text([self.rows[0], *(row.values() for row in self.rows)]),
            ".html": lambda: sweep_page(self.sections()[0], self.rows, first.hardware, self.stage == "decode"),
        }
        extension = format_of(file, _FORMATS, "a sweep")
        write_text(file, writers[extension]() if extension in writers else SECTION_FORMATS[extension](self.sections()))

    def _row(self, seq: int, report: Report) -> dict[str, Any]:
        row: dict[str, Any] = {"model": report.run.model, "seq": seq, "batch": report.run.samples}
        for name in ("macs", "matmul_flops", "flops", "bytes", "params", "active_params", "peak_bytes", "attention"):
            row[name] = getattr(report, name)
        row |= {"cache_bytes": report.run.cache_bytes, "uncounted_calls": sum(report.uncounted.values())}
        if report.hardware is not None:
            row["fits"] = None if report.verdict is None else report.verdict == "fits"
            row["least_seconds"] = report.roofline().least_seconds
        if self.tokens is not None:
            cost = training_cost(report, self.tokens, mfu=self.mfu)
            row |= {"training_matmul_flops": cost.matmul_flops, "device_hours": cost.device_hours}
        if report.hardware is not None:  # Last, so that the columns of earlier releases keep their places.
            row |= {"verdict": report.verdict, "caveats": " ".join(report.verdict_caveats), "recipe": report.run.recipe}
        return row

    def _facts(self, first: Report) -> list[Fact]:
        """What all rows share."""
        step = f"{self.stage or ' + '.join(first.by_phase())}, batch {first.run.samples or 1:,}"
        active = f", {units.count(first.active_params)} active" if first.active_params != first.params else ""
        facts = [Fact("Step", step), Fact("Parameters", f"{units.count(first.params)}{active}")]
        others = [summary.facts(report) for report in self.reports.values()]
        facts += [fact for fact in others[0] if all(fact in other for other in others)]
        if first.hardware is not None:
            room = f" ({units.size(first.hardware.memory_bytes)})" if first.hardware.memory_bytes else ""
            facts.append(Fact("Hardware", f"{first.hardware.name}{room}; the least time is a lower bound"))
            facts += memory.room_facts(first.hardware) if first.verdict else []
            caveats = dict.fromkeys(caveat for report in self.reports.values() for caveat in report.verdict_caveats)
            facts += [Fact("Caveat", caveat) for caveat in caveats]
            facts += [Fact("Note", note) for note in first.roofline().notes]
        if self.tokens is not None:
            pace = "" if self.mfu is None else f", at {self.mfu:.1%} MFU"
            facts.append(Fact("Whole run", f"matmul FLOPs of training on {units.count(self.tokens)} tokens{pace}"))
        return facts
