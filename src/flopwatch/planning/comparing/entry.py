"""One row of a comparison: a model at one point of the sweep, with its figures or the reason that it has none."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from flopwatch.errors import FlopwatchError
from flopwatch.render.totals import has_no_counts
from flopwatch.report.report import Report, is_trace
from flopwatch.targets.notation import PIPELINE_CALL

PIPELINE = "pipeline"
"""The step of a row that holds all the denoising steps of an image."""
_OF_COUNTS = ("macs", "matmul_flops", "model_flops", "flops", "bytes", "least_seconds")
_STAGES = {"prefill": "Prefill:", "decode": "Decode:", PIPELINE: PIPELINE_CALL}
"""A report tells these from a forward pass by a note that starts so."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    model: str
    """The row's label."""
    target: str = ""
    """The target or file that it came from."""
    point: Mapping[str, Any] = field(default_factory=dict)
    """What was asked for, by axis."""
    report: Report | None = None
    derived: Mapping[str, Any] = field(default_factory=dict)
    """Figures that the report does not hold. A row from a formula has only these."""
    like: Report | None = None
    """For a row from a formula: a count of the same step at another size."""
    notes: tuple[str, ...] | None = None
    """For such a row, in place of that count's."""
    cause: BaseException | None = None

    @property
    def error(self) -> str | None:
        if self.cause is None:
            return None
        if isinstance(self.cause, KeyboardInterrupt):
            return "Interrupted before it was counted."
        text = " ".join(str(self.cause).split())
        return text if isinstance(self.cause, FlopwatchError) else f"{type(self.cause).__name__}: {text:.300}"

    @property
    def basis(self) -> Report | None:
        """The report that says how this row was counted."""
        return self.report or self.like

    def figure(self, key: str) -> Any:
        """None where it is not known."""
        report = self.report
        if key in self.derived or report is None:
            return self.derived.get(key)
        if (key.endswith("params") and is_trace(report)) or (key in _OF_COUNTS and has_no_counts(report)):
            return None
        if key == "least_seconds":
            return self._least_seconds
        return report.run.cache_bytes if key == "cache_bytes" else getattr(report, key, None)

    @cached_property
    def _least_seconds(self) -> float | None:
        return self.report.roofline().least_seconds if self.report and self.report.hardware else None

    @cached_property
    def convention(self) -> dict[str, str]:
        """What must be alike for two rows to be comparable. A part that is not known is empty."""
        if (report := self.basis) is None:
            return {}
        run = report.run
        work: Counter[str] = Counter()
        for row in report.rows:
            work[row.dtype] += row.macs
        shapes = dict.fromkeys("x".join(map(str, spec.shape)) for _, spec in run.input_specs if spec.shape)
        stages = (stage for stage, start in _STAGES.items() for note in run.notes if note.startswith(start))
        return {
            "input": "" if self.report is None else ", ".join(shapes),
            "step": next(stages, "") or " + ".join(report.by_phase()),
            "mode": run.mode,
            "dtype": next((dtype for dtype, macs in work.most_common(1) if macs), ""),
            "attention": run.attention,
            "device": run.dispatched_as or ("cpu" if run.weight_free else run.device),
            "hardware": report.hardware.name if report.hardware else "",
            "recipe": run.recipe,
        }
