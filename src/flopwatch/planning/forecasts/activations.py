"""How many bytes one unit's tensors take on one rank, for one micro-batch. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import le, mul
from typing import NamedTuple

from flopwatch.planning.forecasts.costs import Costs, Division
from flopwatch.planning.forecasts.rewriting import Recompute, chosen_products
from flopwatch.planning.forecasts.work import Kernel, Unit, Value

_Level = tuple[int, ...]
"""Bytes that are alive together, apart for each way in which a layout scales them: see `_place`."""

_FIXED, _GRADIENTS, _PLACES = 4, 8, 12


class Peak(NamedTuple):
    activations: float
    gradients: float
    """Of the unit's own weights."""


class Activations(NamedTuple):
    """In bytes. The peaks include what is kept."""

    kept: float
    """Until backward."""
    kept_input: float
    """That part of it which the unit before has made."""
    forward: float
    adding: Peak
    """Of a backward that adds each weight's gradient to one that is there already, or applies it."""
    collecting: Peak
    """Of a backward whose gradients stay."""
    collected: float
    """Those gradients."""
    carried: float
    """That part of them which waits for another unit's, as a tied weight's does."""


class Footprints:
    """Answers are kept, since a search asks for each many times."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._held: dict[Kernel, list[Value]] = {}
        for value, kernel in costs.work.freed:
            self._held.setdefault(kernel, []).append(value)
        self._levels: dict[tuple[Unit, Recompute, bool], _Levels] = {}
        self._found: dict[tuple[Unit, Division, Recompute, bool], Activations] = {}
        self._given = _level(costs.work.given)
        scores = [
            each.value for kernel in costs.work.last.forward if "log_softmax" in kernel.op for each in kernel.writes
        ]
        self._split_scores = _level([each for each in scores if each.is_split][:1])

    def of(self, unit: Unit, division: Division, how: Recompute = "none", is_untied: bool = False) -> Activations:
        """`is_untied`: the units that share its weights are on other stages."""
        key = (unit, division, how, is_untied)
        if (found := self._found.get(key)) is None:
            if (levels := self._levels.get((unit, how, is_untied))) is None:
                own, again = self._costs.rewritten(unit, how)
                # Fused kernels are other code, which holds other tensors.
                held = self._held if own is unit else {}
                # A compiler saves no result that backward does not read.
                keeps_products = how == "selective" and not self._costs.trainer.compiled
                levels = _levels_of(own, again, held, is_untied, keeps_products)
                self._levels[unit, how, is_untied] = levels
            found = self._found[key] = _scaled(levels, self._factors(division))
        return found

    def given(self, division: Division) -> float:
        """The inputs, and the model's buffers."""
        return _size(self._given, self._factors(division._replace(sequence_parallel=False)))

    def split_scores(self, division: Division) -> float:
        """One rank's part of the log-probabilities, if the vocabulary is split."""
        return _size(self._split_scores, self._factors(division))

    def _factors(self, division: Division) -> tuple[float, ...]:
        tp, ep = division.tp, division.ep
        grown = division.micro_batch / self._costs.work.batch / division.cp
        apart = grown / tp if division.sequence_parallel else grown
        gathered = grown if self._costs.trainer.keeps_gathered_inputs else apart
        fixed = (1, 1 / tp, 1 / ep, 1 / tp / ep)
        return (apart, gathered, grown, grown / tp, *fixed, *fixed)


def _place(value: Value, is_of_backward: bool = False) -> int:
    if value.grows:
        return 3 if value.is_split else 2 if value.stays_whole else int(value.is_gathered)
    start = _GRADIENTS if is_of_backward and value.weight is None else _FIXED
    return start + value.is_split + 2 * value.is_expert


def _level(values: Iterable[Value], is_of_backward: bool = False) -> _Level:
    sums = [0] * _PLACES
    for value in values:
        sums[_place(value, is_of_backward)] += value.bytes
    return tuple(sums)


def _size(level: _Level, factors: Sequence[float]) -> float:
    size: float = sum(map(mul, level, factors))
    return size


class _Levels(NamedTuple):
    """As `Activations`, before a layout is known. A list has the levels that may be the peak."""

    kept: _Level
    kept_input: _Level
    forward: list[_Level]
    adding: list[_Level]
    collecting: list[_Level]
    collected: _Level
    carried: _Level


def _scaled(levels: _Levels, factors: Sequence[float]) -> Activations:
    def peak(candidates: list[_Level]) -> Peak:
        total, highest = max((_size(each, factors), each) for each in candidates)
        activations = _size(highest[:_GRADIENTS], factors)
        return Peak(activations, total - activations)

    return Activations(
        kept=_size(levels.kept, factors),
        kept_input=_size(levels.kept_input, factors),
        forward=max(_size(each, factors) for each in levels.forward),
        adding=peak(levels.adding),
        collecting=peak(levels.collecting),
        collected=_size(levels.collected, factors),
        carried=_size(levels.carried, factors),
    )


def _levels_of(
    unit: Unit, again: Sequence[Kernel], held: Mapping[Kernel, list[Value]], is_untied: bool, keeps_products: bool
) -> _Levels:
    """A tensor lives from the kernel that writes it to the last that reads it, or that some code holds it for."""
    own = {value for kernel in unit.forward for value, _ in kernel.writes}
    streams = {unit.stream} if unit.stream is not None else set()
    given = {value for kernel in unit.forward for value, _ in kernel.reads} - own
    made = {value for kernel in unit.backward for value, _ in kernel.writes} - own
    backward = unit.backward
    if is_untied:  # Without the sums of its own gradients and theirs.
        theirs = {each.value for kernel in backward for each in kernel.reads if each.value.leaves} - own - given - made
        backward = [each for each in backward if all(value.grows or value not in theirs for value, _ in each.reads)]
    needed, rewritten = set[Value](), set[Value]()
    for index, kernel in enumerate((*again, *backward)):
        saved = held.get(kernel, ()) if index >= len(again) else ()
        needed |= {*(value for value, _ in kernel.reads), *saved} - rewritten
        rewritten.update(value for value, _ in kernel.writes)
    kept = {value for value in own if value in needed or value.is_shared} | (streams & needed)
    if keeps_products and again:  # Whether backward reads them or not.
        kept |= {each.value for kernel in chosen_products(unit) for each in kernel.writes}
    incoming = {value for value in needed - own - given if value.grows and value.leaves}
    results = {value for value in own | made if value.leaves}
    gradients = _gradients(backward, made)
    carried = set() if is_untied else gradients & results
    later, stays = [*again, *backward], results - gradients - own
    return _Levels(
        # The next unit counts its input.
        kept=_level(value for value in kept if value.is_shared or value not in results or not value.grows),
        kept_input=_level(streams & kept),
        forward=_peaks(unit.forward, streams, kept | results, held, set()),
        adding=_peaks(later, kept | incoming, stays | carried, held, made),
        collecting=_peaks(later, kept | incoming, stays | gradients, held, made),
        collected=_level(gradients, is_of_backward=True),
        carried=_level(carried, is_of_backward=True),
    )


def _gradients(backward: Sequence[Kernel], made: set[Value]) -> set[Value]:
    """Of weights: they do not grow with the tokens, and the unit does nothing more with them."""
    found: set[Value] = set()
    for kernel in backward:
        found.difference_update(value for value, _ in kernel.reads)
        found.update(value for value, _ in kernel.writes if value in made and not value.grows and not value.weight)
    return found


def _peaks(
    kernels: Sequence[Kernel],
    before: set[Value],
    stays: set[Value],
    held: Mapping[Kernel, list[Value]],
    of_backward: set[Value],
) -> list[_Level]:
    used = [[*(value for value, _ in (*each.reads, *each.writes)), *held.get(each, ())] for each in kernels]
    last = {value: index for index, values in enumerate(used) for value in values}
    alive, level = set(before), list(_level(before))
    levels = {tuple(level)}
    for index, kernel in enumerate(kernels):
        # A quantized weight is written out in 16 bits for its product.
        unpacked = {value for value, _ in kernel.reads if value.weight is not None and value.weight.is_quantized}
        for value in {*(value for value, _ in kernel.writes), *unpacked} - alive:
            alive.add(value)
            level[_place(value, value in of_backward)] += value.bytes
        levels.add(tuple(level))
        for value in used[index]:
            if value in alive and (value in unpacked or (last[value] == index and value not in stays)):
                alive.remove(value)
                level[_place(value, value in of_backward)] -= value.bytes
    return _highest(levels)


def _highest(levels: Iterable[_Level]) -> list[_Level]:
    """Without those that another exceeds in every place."""
    found: list[_Level] = []
    for level in sorted(levels, key=sum, reverse=True):
        if not any(all(map(le, level, other)) for other in found):
            found.append(level)
    return found
