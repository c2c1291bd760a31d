"""What a trainer makes of a model's own kernels: fusion, recomputation, no idle experts. Needs no torch."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal

from flopwatch.planning.forecasts.work import Access, Kernel, Unit, Value, Work
from flopwatch.report import paths

Fusion = Literal["none", "layers", "all"]
"""Hand-written kernels fuse within a layer, such as a norm or a gated activation. A compiler also fuses across them."""

Recompute = Literal["none", "attention", "selective", "full"]

_ENDS_A_KERNEL = ("aten::_softmax", "aten::_safe_softmax", "aten::_softmax_backward_data")
_NEVER_FUSED = ("embedding", "sort", "topk", "histc", "cumsum")


def fused(unit: Unit, fusion: Fusion) -> Unit:
    """Each run of memory-bound kernels becomes one, and what stays inside it is never written.

    Backward reads what such a tensor was made from, and computes it again, unless the tensor itself is smaller.
    """
    if fusion == "none":
        return unit
    layers = {weight.module for weight in unit.weights}
    forward, backward = (list(_runs(kernels, fusion, layers)) for kernels in (unit.forward, unit.backward))
    run_of = {kernel: index for index, run in enumerate(forward + backward) for kernel in run}
    maker = {each.value: kernel for kernel in reversed(unit.forward + unit.backward) for each in kernel.writes}
    in_forward = set(unit.forward)
    written = {value for value in maker if value.leaves or not _is_fusible(maker[value])}
    saved: dict[Value, None] = {}
    for kernel in run_of:
        for value, _ in kernel.reads:
            if value in maker and run_of[maker[value]] != run_of[kernel]:
                if maker[value] in in_forward and kernel not in in_forward and _is_fusible(kernel):
                    saved[value] = None
                else:
                    written.add(value)
    read = {value for kernel in run_of for value, _ in kernel.reads}
    written |= {value for value in maker if value not in read and maker[value] not in in_forward}  # Gradients.

    def sources(value: Value, seen: set[Value]) -> list[Access]:
        new = [each for each in maker[value].reads if each.value not in seen]
        seen.update(each.value for each in new)
        inside = {each.value for each in new if each.value in maker and each.value not in written}
        return [part for each in new for part in (sources(each.value, seen) if each.value in inside else [each])]

    stand_ins: dict[Value, list[Access]] = {}
    for value in sorted(saved.keys() - written, key=lambda value: value.bytes):
        parts = sources(value, {value})
        if "dropout" in maker[value].op or value.bytes < max((each.bytes for each in parts), default=0):
            written.add(value)
        else:
            stand_ins[value] = parts
    merged = [[_merged(run, written, stand_ins) for run in runs] for runs in (forward, backward)]
    return replace(unit, forward=merged[0], backward=merged[1])


def _is_fusible(kernel: Kernel) -> bool:
    return kernel.kind == "other" and not any(word in kernel.op for word in _NEVER_FUSED)


def _runs(kernels: Iterable[Kernel], fusion: Fusion, layers: set[str]) -> Iterator[list[Kernel]]:
    """A module without weights, such as an activation, is part of its parent's kernel."""

    def layer_of(kernel: Kernel) -> str | None:
        return next((path for path in (kernel.module, paths.parent_of(kernel.module)) if path in layers), None)

    run: list[Kernel] = []
    for kernel in kernels:
        if run:
            last = run[-1]
            leaves_layer = layer_of(last) != layer_of(kernel)
            is_apart = fusion == "layers" and (leaves_layer or last.op in _ENDS_A_KERNEL)
            if is_apart or not (_is_fusible(last) and _is_fusible(kernel)):
                yield run
                run = []
        run.append(kernel)
    if run:
        yield run


def _merged(run: list[Kernel], written: set[Value], stand_ins: dict[Value, list[Access]]) -> Kernel:
    if not _is_fusible(run[0]):
        return run[0]
    reads: dict[Value, int] = {}
    writes: dict[Value, int] = {}
    for kernel in run:
        for access in kernel.reads:
            for value, size in [] if access.value in writes else stand_ins.get(access.value, [access]):
                if value not in writes:
                    reads[value] = min(value.bytes, reads.get(value, 0) + size)
        writes |= {value: max(size, writes.get(value, 0)) for value, size in kernel.writes}
    kept = tuple(Access(value, size) for value, size in writes.items() if value in written)
    return replace(run[0], reads=tuple(map(Access._make, reads.items())), writes=kept)


def recomputed(unit: Unit, how: Recompute, is_reentrant: bool) -> list[Kernel]:
    """The kernels of forward that run again before backward.

    "attention" repeats the attention itself, as Megatron's selective recomputation does. "selective" keeps the results
    of attention and of every second product, as torchtitan does. Unless it is reentrant, a checkpoint stops as soon as
    it has all that backward reads.
    """
    kernels = unit.forward
    if how == "none" or not unit.backward:
        return []
    if how == "attention":
        scores = [index for index, each in enumerate(kernels) if each.kind != "other" and not _has_weight(each)]
        start = scores[0] if scores else 0
        while start and kernels[start - 1].op == "aten::clone":  # The copies that lay its inputs out by head.
            start -= 1
        return kernels[start : scores[-1] + 1] if scores else []
    if not is_reentrant:
        needed = {value for kernel in unit.backward for value, _ in kernel.reads}
        last = max((index for index, each in enumerate(kernels) if _writes(each, needed)), default=-1)
        kernels = kernels[: last + 1]
    if how == "full":
        return kernels
    kept = chosen_products(unit)
    return [each for each in kernels if each.kind != "attention" and each not in kept]


def chosen_products(unit: Unit) -> set[Kernel]:
    """Those whose results selective checkpointing keeps."""
    return {*[each for each in unit.forward if each.kind == "product" and _has_weight(each)][::2]}


def _has_weight(kernel: Kernel) -> bool:
    return any(each.value.weight is not None for each in kernel.reads)


def _writes(kernel: Kernel, values: set[Value]) -> bool:
    return any(each.value in values for each in kernel.writes)


def with_chosen_experts(work: Work) -> Work:
    """Some models' code runs every expert on every token, and weighs most with 0. Their kernels shrink, in place."""
    run, chosen = round(work.experts_run), work.experts_chosen
    if not chosen or run <= chosen:
        return work
    saved = 0
    for unit, count in Counter(work.blocks).items():
        kernels = [*unit.forward, *unit.backward]
        routers = {each.module.partition(".experts")[0] for each in kernels if each.is_expert}
        copies = run * unit.stream.bytes if unit.stream else math.inf
        repeated = {
            value
            for kernel in kernels
            for value, _ in kernel.writes
            if value.grows and (kernel.is_expert or (kernel.module in routers and value.bytes >= copies))
        }
        for value in repeated:
            value.bytes = value.bytes // run * chosen
        for kernel in kernels:
            kernel.reads, kernel.writes = (
                tuple(Access(value, size // run * chosen if value in repeated else size) for value, size in accesses)
                for accesses in (kernel.reads, kernel.writes)
            )
            if kernel.is_expert:
                saved += count * (kernel.macs - kernel.macs // run * chosen)
                kernel.macs = kernel.macs // run * chosen
    note = (
        f"The model's code runs {run} experts for each token, which chooses {chosen}. This forecast is for a trainer "
        "that runs only the chosen ones."
    )
    return replace(work, model_flops=work.model_flops - 2 * saved // work.batch, notes=(*work.notes, note))


def merge_loops(unit: Unit, batch: int) -> None:
    """A loop over samples, or over their windows, becomes one kernel that grows with the batch. In place."""
    merged: dict[Value, Value] = {}

    def joined(accesses: Iterable[Access]) -> tuple[Access, ...]:
        sizes: Counter[Value] = Counter()
        for value, size in accesses:
            sizes[merged.get(value, value)] += size
        return tuple(Access(value, min(size, value.bytes)) for value, size in sizes.items())

    for kernels in (unit.forward, unit.backward):
        alike = defaultdict(list)
        for kernel in kernels:
            accesses = kernel.reads + kernel.writes
            if not any(value.weight or (size and size % batch == 0) for value, size in accesses):
                alike[kernel.op, kernel.module, tuple(each.bytes for each in accesses)].append(kernel)
        dropped: set[Kernel] = set()
        for first, *others in (each for each in alike.values() if len(each) % batch == 0):
            for whole, *parts in zip(*(each.writes for each in (first, *others)), strict=True):
                for value, _ in parts:
                    if value is not whole.value and value not in merged:
                        merged[value] = whole.value
                        whole.value.bytes, whole.value.grows = whole.value.bytes + value.bytes, True
            turns = 1 + len(others)
            first.reads += tuple(each for kernel in others for each in kernel.reads)
            first.writes += tuple(each for kernel in others for each in kernel.writes)
            first.macs, first.repeated_macs = turns * first.macs, turns * first.repeated_macs
            first.attended_bytes = (turns * first.attended_bytes[0], turns * first.attended_bytes[1])
            dropped.update(others)
        if dropped or merged:
            kernels[:] = [each for each in kernels if each not in dropped]
            for kernel in kernels:
                kernel.reads, kernel.writes = joined(kernel.reads), joined(kernel.writes)
