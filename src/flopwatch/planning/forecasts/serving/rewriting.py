"""What an engine makes of the kernels that a model's own code runs. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from flopwatch.planning.forecasts.rewriting import fused
from flopwatch.planning.forecasts.work import Access, Kernel, Unit, Value, Weight, Work, weights_of
from flopwatch.report.call import TensorSpec


class Cache(NamedTuple):
    """One tensor of one request's cache, at the request's end."""

    bytes: float
    is_split: bool
    tokens: int = 0
    """0 for a state that no attention reads, such as that of a recurrent layer."""
    itemsize: int = 0


@dataclass(eq=False)
class Caches:
    held: dict[str, list[Cache]] = field(default_factory=dict)
    """By the path of a unit."""
    read: dict[Kernel, list[Cache]] = field(default_factory=dict)
    """By each attention."""
    key_weights: set[Weight] = field(default_factory=set)
    """Those that make only keys or values, and so are copied with their heads."""
    key_heads: int | None = None
    is_latent: bool = False


def rewritten(work: Work, change: Callable[[Unit], Unit]) -> Work:
    new = {unit: change(unit) for unit in work.units}
    return replace(work, first=new[work.first], blocks=tuple(map(new.__getitem__, work.blocks)), last=new[work.last])


def with_fused_attention(unit: Unit, dtype: str) -> Unit:
    """Product, softmax, product become one kernel. Every attention of a prompt is causal, whatever its mask."""
    kernels = list(unit.forward)
    for first in [each for each in kernels if each.kind == "product" and not weights_of(each)]:
        if first not in kernels:
            continue
        inside, scores = [first], {each.value for each in first.writes}
        for kernel in kernels[kernels.index(first) + 1 :]:
            if any(each.value in scores for each in kernel.reads):
                inside.append(kernel)
                if kernel.kind != "other":
                    break
                scores.update(each.value for each in kernel.writes)
        last = inside[-1]
        if last.kind == "product" and not weights_of(last) and any("softmax" in each.op for each in inside):
            reads = (*first.reads, *(each for each in last.reads if each.value not in scores))
            whole = replace(last, kind="attention", reads=reads, macs=first.macs + last.macs, dtype=dtype)
            whole.keys, whole.head_width = first.columns, last.columns
            kernels = [whole if each is last else each for each in kernels if each not in inside[:-1]]
    for kernel in kernels:
        if kernel.kind == "attention" and kernel.unmasked == 1:
            kernel.unmasked = (kernel.keys + 1) / (2 * kernel.keys)
    return replace(unit, forward=kernels)


def with_cache_in_place(work: Work) -> tuple[Work, Caches]:
    """Of a decode step. Whatever a model does to all of its cache before attention is done to the new token only.

    That drops `cat` and `repeat_kv`. A layer that expands a latent cache is moved to the query's side, at the cost of
    one token, and attention then works on the latent.
    """
    caches = Caches(key_heads=work.key_heads)
    inputs = {each.value for kernel in work.first.forward for each in kernel.reads}
    return rewritten(work, lambda unit: _InPlace(unit, work, caches, inputs).unit()), caches


class _InPlace:
    def __init__(self, unit: Unit, work: Work, caches: Caches, inputs: set[Value]) -> None:
        self._unit, self._work, self._caches, self._known = unit, work, caches, set(inputs)
        self._attending = {each.module for each in unit.forward if each.kind == "attention"}
        self._held: list[Cache] = []
        self._sources: dict[Value, set[int]] = {}
        """For each tensor as long as the cache: the places in `_held` of those that it is made from."""
        self._short: dict[Value, Value] = {}
        self._expanded: set[int] = set()

    def unit(self) -> Unit:
        kernels = [self._follow(each) for each in self._unit.forward]
        self._caches.held[self._unit.path] = self._held
        return replace(self._unit, forward=kernels)

    def _follow(self, kernel: Kernel) -> Kernel:
        old = [each for each in kernel.reads if self._is_from_before(each)]
        self._known.update(each.value for each in (*kernel.reads, *kernel.writes))
        new = [each for each in kernel.reads if each not in old]
        if old and kernel.op == "aten::cat" and (added := sum(each.bytes for each in new)):
            result = kernel.writes[0]
            size, is_split = result.bytes / self._work.batch, result.value.is_split
            if kernel.module not in self._attending:
                self._held.append(Cache(sum(each.bytes for each in old) / self._work.batch, is_split))
                return replace(kernel, reads=tuple(new), writes=(result._replace(bytes=added),))
            self._sources[result.value] = {len(self._held)}
            self._held.append(Cache(size, is_split, round(result.bytes / added), TensorSpec((), kernel.dtype).itemsize))
            return replace(kernel, reads=tuple(new), writes=self._shortened(kernel.writes))
        self._held += [Cache(each.value.bytes / self._work.batch, each.value.is_split) for each in old]
        if not (sources := {index for each in kernel.reads for index in self._sources.get(each.value, ())}):
            return kernel
        if kernel.kind == "attention":
            return self._attention(kernel, sorted(sources))
        for each in kernel.writes:
            self._sources.setdefault(each.value, set()).update(sources)
        self._expanded |= sources if kernel.kind == "product" else set()
        macs = kernel.macs // self._held[min(sources)].tokens
        return replace(kernel, reads=self._shortened(kernel.reads), writes=self._shortened(kernel.writes), macs=macs)

    def _is_from_before(self, access: Access) -> bool:
        value = access.value
        return bool(access.bytes) and value.grows and not (value.weight or value.leaves or value in self._known)

    def _shortened(self, accesses: Iterable[Access]) -> tuple[Access, ...]:
        found, batch = [], self._work.batch
        for value, size in accesses:
            if value in self._sources:
                tokens = self._held[min(self._sources[value])].tokens
                short = replace(value, bytes=value.bytes // batch // tokens * batch)
                value, size = self._short.setdefault(value, short), size // batch // tokens * batch
            found.append(Access(value, size))
        return tuple(found)

    def _attention(self, kernel: Kernel, sources: list[int]) -> Kernel:
        caches, heads, held = self._caches, self._work.heads or 1, self._held
        widths = {index: held[index].bytes / held[index].itemsize / held[index].tokens for index in sources}
        short = replace(kernel, reads=self._shortened(kernel.reads), keys=held[sources[0]].tokens)
        before = self._unit.forward[: self._unit.forward.index(kernel)]
        layers = [each for each in before if each.kind == "product" and weights_of(each)]
        spare = sum(each.columns for each in layers) - heads * kernel.head_width
        if expanded := self._expanded.intersection(sources):
            caches.is_latent = True  # Each head scores all of it, and sums up the part that held the values.
            width = sum(widths.values()) + sum(widths[index] for index in expanded)
            short.macs = round(self._work.batch * heads * short.keys * width)
        elif 0 < (share := spare / sum(widths.values())) < 1:  # The model copies its heads before it caches them.
            caches.key_heads = max(round(share * widths[sources[0]] / kernel.head_width), 1)
            for index in sources:
                held[index] = held[index]._replace(bytes=held[index].bytes * share)
        elif widths[sources[0]] < heads * kernel.head_width:
            caches.key_weights.update(weights_of(each)[0] for each in layers if each.columns in widths.values())
        caches.read[short] = [held[index] for index in sources]
        return short


def with_fused_kernels(unit: Unit) -> Unit:
    """Layers that share an input are one product. Choosing experts is one kernel, and ordering their tokens another."""
    kernels: list[Kernel] = []
    place_of: dict[object, int] = {}
    for kernel in unit.forward:
        given = [each for each in kernel.reads if each.value.grows and not each.value.weight]
        if kernel.kind == "product" and weights_of(kernel) and len(given) == 1 and not kernel.is_expert:
            key = (given[0], kernel.is_split, kernel.dtype, weights_of(kernel)[0].is_quantized)
            if (place := place_of.setdefault(key, len(kernels))) < len(kernels):
                first = kernels[place]
                kernels[place] = replace(
                    first,
                    reads=(*first.reads, *(each for each in kernel.reads if each not in given)),
                    writes=first.writes + kernel.writes,
                    macs=first.macs + kernel.macs,
                    exchanges=first.exchanges + kernel.exchanges,
                )
                continue
        elif kernel.kind == "other" and not kernel.exchanges:
            is_first_choice = "topk" in kernel.op and place_of.setdefault("topk", len(kernels)) == len(kernels)
            kernel = kernel if is_first_choice else replace(kernel, op="fused")
        kernels.append(kernel)
    return fused(replace(unit, forward=_with_shared_reductions(kernels)), "all")


def _with_shared_reductions(kernels: list[Kernel]) -> list[Kernel]:
    """Branches that are only added up, such as routed and shared experts, need one all-reduce between them."""

    def reduces(kernel: Kernel) -> bool:
        return any(each.kind == "reduce" for each in kernel.exchanges)

    def may_wait(index: int) -> bool:
        partial = {each.value for each in kernels[index].writes}
        for later in kernels[index + 1 :]:
            if any(each.value in partial for each in later.reads):
                if later.macs:
                    return False
                partial.update(each.value for each in later.writes)
            elif reduces(later):
                return True
        return False

    return [
        replace(kernel, exchanges=tuple(each for each in kernel.exchanges if each.kind != "reduce"))
        if reduces(kernel) and may_wait(index)
        else kernel
        for index, kernel in enumerate(kernels)
    ]
