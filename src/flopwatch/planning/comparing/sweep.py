"""The table of `flopwatch count --seq 1k,8k`: a comparison of one model's lengths, and its training costs."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from flopwatch.planning.budget import training_cost
from flopwatch.planning.comparing.columns import COLUMNS
from flopwatch.planning.comparing.entry import Entry
from flopwatch.planning.comparing.table import Comparison
from flopwatch.render import memory, summary, units
from flopwatch.render.document import Block, Fact, Section, Text
from flopwatch.report.report import Report
from flopwatch.targets.notation import PAST_POSITIONS

_NOT_SHOWN = ("params", "active_params", "trainable_params", "matmul_flops", "model_flops", "seconds")
_SAVED = ("macs", "matmul_flops", "flops", "bytes", "params", "active_params", "peak_bytes", "attention", "cache_bytes")


class SweepTable(Comparison):
    """What all lengths share stands above the table, and its files keep their own columns."""

    _FORMAT, _KIND = "flopwatch-sweep", "a sweep"

    def __init__(
        self,
        reports: Mapping[Any, Report],
        stage: str | None = None,
        tokens: int | None = None,
        mfu: float | None = None,
    ) -> None:
        self.reports, self.stage, self.tokens, self.mfu = reports, stage, tokens, mfu
        self._first = next(iter(reports.values()))
        entries = [
            Entry(model=report.run.model, point={"seq": seq}, report=report, derived=self._whole_run(report))
            for seq, report in reports.items()
        ]
        super().__init__(entries, title=summary.title(self._first))

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        return [self._row(entry, report) for entry, report in zip(self.entries, self.reports.values(), strict=True)]

    @cached_property
    def caption(self) -> str:
        return " ".join([super().caption, *(f"{fact.label}: {fact.text}." for fact in self._training_facts())])

    @cached_property
    def axes(self) -> list[str]:
        return ["seq"]

    def axis_name(self, axis: str) -> str:
        return "Context" if self.stage == "decode" else "Length"

    def sections(self) -> list[Section]:
        verdicts = [
            Text(f"At {seq:,}: {summary.completeness(report)} ({', '.join(report.uncounted)})", "alert")
            for seq, report in self.reports.items()
            if report.uncounted
        ]
        blocks: list[Block] = [self._facts(), self._table()]
        blocks += verdicts or [Text(summary.completeness(self._first), "faint")]
        for seq, report in sorted(self.reports.items()):
            if found := [note for note in report.run.notes if note.startswith(PAST_POSITIONS.partition("{")[0])]:
                blocks.append([Fact("Note", f"From {seq:,} on: {found[0]}")])
                break
        return [Section(self.title, blocks)]

    def _document(self) -> dict[str, Any]:
        return {"facts": self._facts(), "rows": self.rows}

    def _page(self) -> str:
        from flopwatch.planning.comparing.page import page_of  # Jinja2 is slow to load.

        length = "context length" if self.stage == "decode" else "sequence length"
        plotted = ("flops", "peak_bytes", "cache_bytes", "least_seconds")
        return page_of(self, f"{self.title}, by {length}", f"By {length}, in tokens", plotted)

    def _usual_columns(self) -> list[str]:
        return [key for key in COLUMNS if key not in _NOT_SHOWN and self._has(key)]

    def _shows_models(self) -> bool:
        return False

    def _whole_run(self, report: Report) -> dict[str, Any]:
        if self.tokens is None:
            return {}
        cost = training_cost(report, self.tokens, mfu=self.mfu)
        return {"training_matmul_flops": cost.matmul_flops, "device_hours": cost.device_hours}

    def _row(self, entry: Entry, report: Report) -> dict[str, Any]:
        row = {"model": entry.model, **entry.point, "batch": report.run.samples}
        row |= {key: entry.figure(key) for key in _SAVED} | {"uncounted_calls": sum(report.uncounted.values())}
        if report.hardware is not None:
            row["fits"] = None if report.verdict is None else report.verdict == "fits"
            row["least_seconds"] = entry.figure("least_seconds")
        row |= entry.derived
        if report.hardware is not None:  # Last, so that the columns of earlier releases keep their places.
            row |= {"verdict": report.verdict, "caveats": " ".join(report.verdict_caveats), "recipe": report.run.recipe}
        return row

    def _facts(self) -> list[Fact]:
        first = self._first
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
        return facts + self._training_facts()

    def _training_facts(self) -> list[Fact]:
        if self.tokens is None:
            return []
        pace = "" if self.mfu is None else f", at {self.mfu:.1%} MFU"
        return [Fact("Whole run", f"matmul FLOPs of training on {units.count(self.tokens)} tokens{pace}")]
