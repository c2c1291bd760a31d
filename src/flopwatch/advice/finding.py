"""What a kind of advice finds, and the words that several kinds share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from flopwatch.advice.step import Step
from flopwatch.advice.work import Work
from flopwatch.render import units
from flopwatch.report import paths

Kind = Literal[
    "matmul-precision",
    "unaligned-shape",
    "unfused-attention",
    "fusible-chain",
    "host-sync",
    "optimizer-loop",
    "launch-bound",
    "data-wait",
    "padding",
    "exposed-communication",
    "logits-memory",
    "activation-memory",
]

_MINOR = 0.05


@dataclass(frozen=True, kw_only=True)
class Finding:
    """The texts are those of `Advice`."""

    kind: Kind
    title: str
    evidence: str
    change: str
    remark: str = ""
    basis: str
    numerics: str = ""
    modules: tuple[str, ...] = ("",)
    op: str = ""
    saves: Mapping[Any, float] = field(default_factory=dict)
    """The share that it takes off each piece of the step's time."""
    frees: Sequence[int] = ()
    """The bytes that it frees at each point of the memory curve."""
    after: Kind | None = None
    """It gains only once this other change is made."""


def place_of(weights: Mapping[Work, float], share: float = 2 / 3) -> tuple[str, ...]:
    """The deepest like modules that hold this share of the weight."""
    weights = {each: weight for each, weight in weights.items() if weight > 0} or dict.fromkeys(weights, 1.0)
    held: dict[str, float] = defaultdict(float)
    for each, weight in weights.items():
        for pattern in paths.lineage(each.pattern):
            held[pattern] += weight
    pattern = max((each for each in held if held[each] >= share * held[""]), key=paths.depth_of, default="")
    inside = {each: weight for each, weight in weights.items() if paths.is_within(each.pattern, pattern)}
    least = _MINOR * max(inside.values(), default=0.0)  # The members of a Sequential share a pattern, like or not.
    return modules_at(pattern, (each for each, weight in inside.items() if weight >= least))


def modules_at(pattern: str, work: Iterable[Work]) -> tuple[str, ...]:
    """The modules with this pattern, in or below which the work ran."""
    depth = paths.depth_of(pattern)
    found = {row.module: None for each in work for row in each.rows}
    return tuple({".".join(path.split(".")[:depth]): None for path in found}) or ("",)


def name_of(modules: Sequence[str]) -> str:
    return paths.merged_path(modules) or "the model"


def short_name(work: Work) -> str:
    return work.row.op.removeprefix("aten::").strip("_")


def time_in(step: Step, seconds: float) -> str:
    """Such as "12.0 ms, 40.0% of the step"."""
    whole = "trace" if step.report.device_time else "step"
    about = "" if step.is_measured else "an estimated "
    return f"{about}{units.seconds(seconds)}, {units.share(min(seconds, step.seconds), step.seconds)} of the {whole}"


def time_of(step: Step, work: Iterable[Work]) -> str:
    return time_in(step, sum(each.seconds for each in work))
