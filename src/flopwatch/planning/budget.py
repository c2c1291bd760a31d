"""Whether a step fits a device and what a training run costs. Needs no torch."""

from __future__ import annotations

import warnings
from collections import Counter
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from flopwatch.errors import InputError
from flopwatch.hardware import peak_for, resolve
from flopwatch.hardware.roofline import row_peak_name
from flopwatch.hardware.room import Room, room_on
from flopwatch.planning.shared_work import check_is_whole
from flopwatch.render import units
from flopwatch.render.document import Fact
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.targets.notation import parse_count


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


def __getattr__(name: str) -> Any:
    """`SweepTable` was released here. It is imported late, since it uses this module."""
    if name != "SweepTable":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("flopwatch.planning.comparing.sweep").SweepTable
