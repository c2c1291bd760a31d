"""The figures of one step, their means over many, those of all ranks together, and their tables."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import torch.distributed

from flopwatch.render import units
from flopwatch.render.document import Section, Table, Text
from flopwatch.render.terminal import print_sections, text_of
from flopwatch.torch_internals.sharding import is_distributed
from flopwatch.training.costs import MatmulCost, StepRecord
from flopwatch.training.notes import rank

NO_STEP = "No step has finished yet."
_NO_SIGN = (
    "A step that shows no sign of change has the FLOPs of the last count. Other changes are found by a recount now "
    "and then, or after reset()."
)
_WHOLE_LOOP = "The whole loop adds the time between steps. The other rates are over the step time alone."
_UNEXPLAINED = (
    "No DataLoader accounts for {} of the time between steps. A hand-written loader would be there, as is logging."
)
_LONG_SHARE = 0.2
_NO_BESIDE = (0, 0.0, 0, 0.0, 0, 0)
_ZERO_SUMS = (0, 0.0, 0, 0, MatmulCost())

_SHOWN_RANKS = 16
_RANK_COLUMNS = ("Step time", "Matmul FLOPs", "MFU", "HFU", "Communicated")


class Beside(NamedTuple):
    """What differs from step to step beside the time, also where the work is the same. None is not known."""

    between_steps: float | None = None
    data_wait: float | None = None
    masked_positions: int | None = None
    padding_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Figures:
    """One step, or the mean of several. A figure is None where it is not known."""

    seconds: float
    matmul_flops: int | None = None
    """Forward and backward."""
    recompute_flops: int | None = None
    mfu: float | None = None
    """A fraction: the time that `matmul_flops` would take at the peak, over `seconds`."""
    hfu: float | None = None
    """The same with `recompute_flops` added."""
    communicated_bytes: int | None = None
    samples: float | None = None
    tokens: float | None = None
    uncounted: dict[str, int] = field(default_factory=dict)
    """Calls by operator name, of whatever the FLOPs leave out for want of a rule."""
    steps: int = 1
    training: bool = True
    """False for a step with no backward."""
    counted: bool = False
    """The step was counted as well as timed, so it took longer than its like will."""
    estimated: bool = False
    """The FLOPs were inferred from other steps. The monitor's notes say why."""
    between_steps: float | None = None
    """The seconds from the end of the step before to this one's start. An evaluation that shows is left out."""
    data_wait: float | None = None
    """The seconds spent waiting for a DataLoader, in that gap or in the step."""
    padding: float | None = None
    """The share of the batches' positions that their masks hide."""

    @property
    def loop_seconds(self) -> float | None:
        """The step with the gap before it: what a step takes by the clock."""
        return None if self.between_steps is None else self.seconds + self.between_steps

    @property
    def loop_samples_per_second(self) -> float | None:
        return units.ratio(self.samples, self.loop_seconds)

    @property
    def loop_tokens_per_second(self) -> float | None:
        return units.ratio(self.tokens, self.loop_seconds)

    @property
    def loop_mfu(self) -> float | None:
        return None if self.mfu is None else units.ratio(self.mfu * self.seconds, self.loop_seconds)

    @property
    def flops_per_second(self) -> float | None:
        return units.ratio(self.matmul_flops, self.seconds)

    @property
    def samples_per_second(self) -> float | None:
        return units.ratio(self.samples, self.seconds)

    @property
    def tokens_per_second(self) -> float | None:
        return units.ratio(self.tokens, self.seconds)

    @property
    def peak_flops(self) -> float | None:
        """The FLOP/s that MFU is a share of. With several dtypes, the rate at which their mix would run."""
        return units.ratio(self.flops_per_second, self.mfu)

    def metrics(self) -> dict[str, float]:
        """For a logger. What is not known is left out."""
        metrics = {
            "mfu": self.mfu,
            "hfu": self.hfu,
            "step_seconds": self.seconds,
            "matmul_flops": self.matmul_flops,
            "flops_per_second": self.flops_per_second,
            "samples_per_second": self.samples_per_second,
            "tokens_per_second": self.tokens_per_second,
            "data_wait_seconds": self.data_wait,
            "padding": self.padding,
            "loop_seconds": self.loop_seconds,
            "loop_samples_per_second": self.loop_samples_per_second,
            "loop_tokens_per_second": self.loop_tokens_per_second,
            "loop_mfu": self.loop_mfu,
            "flops_estimated": self.estimated,
            "uncounted_calls": sum(self.uncounted.values()) or None,
        }
        return {name: float(value) for name, value in metrics.items() if value is not None}


class Averages:
    """Keeps unlike steps apart: training from evaluation, and counted steps, which are slow, from the others."""

    def __init__(self) -> None:
        self._sums: dict[tuple[bool, bool, bool], tuple[int, float, int, int, MatmulCost]] = {}
        """Steps, seconds, samples, tokens and cost, by whether the steps' cost is known, they train, and are fast."""
        self._beside: dict[tuple[bool, bool, bool], tuple[int, float, int, float, int, int]] = {}
        """The steps with a gap and its seconds, those with a wait and its seconds, positions, and hidden ones."""

    def add(self, step: StepRecord, seconds: float, beside: Beside) -> Averages:
        kind = (step.cost is not None, step.training, not step.counted)
        steps, earlier_seconds, samples, tokens, cost = self._sums.get(kind, _ZERO_SUMS)
        self._sums[kind] = (
            steps + 1,
            earlier_seconds + seconds,
            samples + (step.samples or 0),
            tokens + (step.tokens or 0),
            cost if step.cost is None else cost.plus(step.cost),
        )
        gaps, between, waits, wait, positions, hidden = self._beside.get(kind, _NO_BESIDE)
        self._beside[kind] = (
            gaps + (beside.between_steps is not None),
            between + (beside.between_steps or 0.0),
            waits + (beside.data_wait is not None),
            wait + (beside.data_wait or 0.0),
            positions + (beside.masked_positions or 0),
            hidden + (beside.padding_tokens or 0),
        )
        return self

    def mean(self, evaluation_only: bool = False) -> Figures | None:
        """Of the most telling kind that there is: steps of known cost, then training ones, then those only timed."""
        kinds = [kind for kind in self._sums if not (evaluation_only and kind[1])]
        if not kinds:
            return None
        is_known, training, is_fast = kind = max(kinds)
        steps, seconds, samples, tokens, cost = self._sums[kind]
        gaps, between, waits, wait, positions, hidden = self._beside[kind]
        return Figures(
            seconds=seconds / steps,
            matmul_flops=cost.matmul_flops // steps if is_known else None,
            recompute_flops=cost.recompute_flops // steps if is_known else None,
            mfu=_utilisation(cost.least_seconds, seconds) if is_known else None,
            hfu=_utilisation(cost.least_seconds + cost.least_recompute_seconds, seconds) if is_known else None,
            communicated_bytes=cost.communicated_bytes // steps if is_known else None,
            samples=_mean_count(samples, steps),
            tokens=_mean_count(tokens, steps),
            uncounted={op: math.ceil(calls / steps) for op, calls in cost.uncounted},
            steps=steps,
            training=training,
            counted=not is_fast,
            estimated=cost.estimated,
            between_steps=units.ratio(between, gaps),
            data_wait=units.ratio(wait, waits),
            padding=units.ratio(hidden, positions),
        )


def _utilisation(least_seconds: float, seconds: float) -> float | None:
    return None if math.isnan(least_seconds) else units.ratio(least_seconds, seconds)


def _mean_count(amount: int, steps: int) -> float | None:
    return (amount / steps if amount % steps else amount // steps) or None


def _count(amount: float) -> str:
    return units.count(amount) if amount >= 1e5 else units.number(amount)


_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Steps": ("steps", "{:,}".format),
    "Step time": ("seconds", units.seconds),
    "Samples/s": ("samples_per_second", _count),
    "Tokens/s": ("tokens_per_second", _count),
    "Matmul FLOPs": ("matmul_flops", units.flops),
    "Achieved": ("flops_per_second", units.flop_rate),
    "Peak": ("peak_flops", units.flop_rate),
    "MFU": ("mfu", lambda fraction: units.share(fraction, 1)),
    "HFU": ("hfu", lambda fraction: units.share(fraction, 1)),
    "Communicated": ("communicated_bytes", units.size),
    "Padding": ("padding", lambda fraction: units.share(fraction, 1)),
    "Data wait": ("data_wait", units.seconds),
}
_LOOP_LINES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "Whole loop": ("loop_seconds", units.seconds),
    "Loop samples/s": ("loop_samples_per_second", _count),
    "Loop tokens/s": ("loop_tokens_per_second", _count),
    "Loop MFU": ("loop_mfu", lambda fraction: units.share(fraction, 1)),
}


def _has_gaps(shown: Iterable[Figures]) -> bool:
    """Otherwise the loop's figures only repeat the step's."""
    return any((each.between_steps or 0.0) > 0.01 * each.seconds for each in shown)


def table_of(columns: Mapping[str, Figures]) -> Table:
    """A column for each set of figures. A line that has nothing to say in any of them is left out."""
    rows = [
        (label, *(_cell(figures, label) for figures in columns.values()))
        for label, (name, _) in (_LINES | _LOOP_LINES if _has_gaps(columns.values()) else _LINES).items()
        if label == "MFU" or any(getattr(figures, name) for figures in columns.values())
    ]
    for label, name in (("Slowed by counting", "counted"), ("FLOPs estimated", "estimated")):
        flags = [getattr(figures, name) for figures in columns.values()]
        if any(flags):
            rows.append((label, *("yes" if flag else "no" for flag in flags)))
    return Table(("", *columns), rows)


def assumptions_of(*shown: Figures) -> list[str]:
    """What holds for every loop, and so is printed, but is none of the notes."""
    said = [_WHOLE_LOOP] * _has_gaps(shown)
    longest = max(shown, key=lambda each: each.steps)
    if (rest := (longest.between_steps or 0.0) - (longest.data_wait or 0.0)) > _LONG_SHARE * (
        longest.loop_seconds or 0
    ):
        said.append(_UNEXPLAINED.format(units.seconds(rest)))
    return said + [_NO_SIGN] * any(each.matmul_flops is not None and not each.counted for each in shown)


def _cell(figures: Figures, label: str) -> str:
    name, show = (_LINES | _LOOP_LINES)[label]
    value = getattr(figures, name)
    return units.NOT_MEASURED if value is None else show(value)


class Printable:
    def _sections(self) -> list[Section]:
        raise NotImplementedError

    def print(self, file: IO[str] | None = None) -> None:
        """On rank 0 only."""
        if rank() == 0:
            print_sections(self._sections(), file)

    def __str__(self) -> str:
        return text_of(self._sections())


@dataclass(frozen=True, kw_only=True)
class Job(Figures, Printable):
    """One step of the whole job: the ranks' work added up, in the time of the slowest."""

    ranks: tuple[Figures | None, ...]
    """Each rank's running figures. None for a rank that has finished no step."""
    slowest_rank: int | None
    notes: tuple[str, ...]

    def _sections(self) -> list[Section]:
        title = f"Job of {units.plural(len(self.ranks), 'rank')}"
        if self.slowest_rank is None:
            return [Section(title, [NO_STEP])]
        timed = {number: figures for number, figures in enumerate(self.ranks) if figures is not None}
        shown = sorted(sorted(timed, key=lambda number: -timed[number].seconds)[:_SHOWN_RANKS])
        names = {number: f"{number}{' (slowest)' * (number == self.slowest_rank)}" for number in shown}
        rows = [(names[number], *(_cell(timed[number], label) for label in _RANK_COLUMNS)) for number in shown]
        heading = "Ranks" if len(shown) == len(timed) else f"The {len(shown)} slowest ranks"
        notes = [*assumptions_of(*timed.values()), *self.notes]
        return [
            Section(title, [table_of({"Per step": self}), *(Text(note, "faint") for note in notes)]),
            Section(heading, [Table(("Rank", *_RANK_COLUMNS), rows)]),
        ]


def gather_job(figures: Figures | None, notes: Sequence[str], group: Any, model_parallel: int) -> Job:
    """Every rank of the group must call it, and every one gets the result."""
    answers: list[Any] = [(figures, tuple(notes))]
    if is_distributed():
        answers *= torch.distributed.get_world_size(group)
        torch.distributed.all_gather_object(answers, answers[0], group)
    ranks = tuple(figures for figures, _ in answers)
    timed = {number: figures for number, figures in enumerate(ranks) if figures is not None}
    slowest = max(timed, key=lambda number: timed[number].seconds, default=None)
    seconds = 0.0 if slowest is None else timed[slowest].seconds
    active = list(timed.values())

    def added(name: str, divisor: int = 1) -> Any:
        values = [getattr(figures, name) for figures in active]
        if not values or None in values:
            return None
        return sum(values) if divisor == 1 else sum(values) / divisor

    def utilisation(name: str) -> float | None:
        if added(name) is None:
            return None
        return units.ratio(sum(getattr(each, name) * each.seconds for each in active), len(active) * seconds)

    def known(name: str) -> list[float]:
        return [value for figures in active if (value := getattr(figures, name)) is not None]

    loop_seconds = max(known("loop_seconds"), default=None)
    padded = [(each.padding, each.tokens or 1) for each in active if each.padding is not None]
    return Job(
        seconds=seconds,
        matmul_flops=added("matmul_flops"),
        recompute_flops=added("recompute_flops"),
        mfu=utilisation("mfu"),
        hfu=utilisation("hfu"),
        communicated_bytes=added("communicated_bytes"),
        samples=added("samples", model_parallel),
        tokens=added("tokens", model_parallel),
        uncounted=dict(sum((Counter(figures.uncounted) for figures in active), Counter())),
        steps=min((figures.steps for figures in active), default=0),
        training=any(figures.training for figures in active),
        counted=any(figures.counted for figures in active),
        estimated=any(figures.estimated for figures in active),
        between_steps=None if loop_seconds is None else max(loop_seconds - seconds, 0.0),
        data_wait=max(known("data_wait"), default=None),
        padding=units.ratio(sum(share * tokens for share, tokens in padded), sum(tokens for _, tokens in padded)),
        ranks=ranks,
        slowest_rank=slowest,
        notes=_attributed(
            [notes for _, notes in answers], [number for number in range(len(ranks)) if number not in timed]
        ),
    )


def _attributed(notes_by_rank: list[tuple[str, ...]], idle: list[int]) -> tuple[str, ...]:
    """Other ranks do not warn, so this is where their troubles show."""
    sources: dict[str, list[int]] = {"No step has finished, so the totals leave it out.": idle} if idle else {}
    for number, notes in enumerate(notes_by_rank):
        for note in notes:
            sources.setdefault(note, []).append(number)
    return tuple(
        note if len(ranks) == len(notes_by_rank) else f"Rank {ranks[0]}{_and_more(ranks)}: {note}"
        for note, ranks in sources.items()
    )


def _and_more(ranks: list[int]) -> str:
    return f" and {len(ranks) - 1:,} more" if len(ranks) > 1 else ""
