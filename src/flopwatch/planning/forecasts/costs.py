"""What one unit costs on one rank, for one micro-batch: time, FLOPs and traffic. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from flopwatch.planning.forecasts.layout import Trainer
from flopwatch.planning.forecasts.rewriting import Fusion, Recompute, fused, recomputed
from flopwatch.planning.forecasts.times import Collective, Group, Times
from flopwatch.planning.forecasts.work import Access, Kernel, Unit, Work


class Division(NamedTuple):
    """The part of a layout that decides a kernel's size."""

    micro_batch: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False


class Cost(NamedTuple):
    """Of some kernels. Times are in seconds."""

    device: float = 0.0
    host: float = 0.0
    """To launch them."""
    tensor: float = 0.0
    """Waiting for the other ranks of this axis, as are the next two."""
    context: float = 0.0
    expert: float = 0.0
    macs: float = 0.0
    sent: float = 0.0
    """The payloads of their collectives, in bytes."""

    @property
    def seconds(self) -> float:
        return max(self.host, self.device + self.tensor + self.context + self.expert)


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Costs:
    """Answers are kept, since a search asks for each many times."""

    def __init__(self, work: Work, trainer: Trainer, times: Times) -> None:
        self.work, self.trainer, self.times = work, trainer, times
        fusion: Fusion = "all" if trainer.compiled else "layers" if trainer.fused_kernels else "none"
        self._units = {unit: fused(unit, fusion) for unit in work.units if unit is not work.last}
        self._units[work.last] = fused(work.last, "all" if trainer.fused_loss else "none")
        self._again: dict[tuple[Unit, Recompute], list[Kernel]] = {}
        self._kernels: dict[tuple[Unit, Division], dict[Kernel, Cost]] = {}
        self._passes: dict[tuple[Unit, Division, Recompute], tuple[Cost, Cost]] = {}

    def passes(self, unit: Unit, division: Division, how: Recompute = "none") -> tuple[Cost, Cost]:
        """Forward, and backward with what it computes again."""
        key = (unit, division, how)
        if key not in self._passes:
            own = self._units[unit]
            if (unit, division) not in self._kernels:
                is_block = self.work.is_block(unit)
                self._kernels[unit, division] = {
                    kernel: self.of_kernel(kernel, division, is_block, kernels is own.backward)
                    for kernels in (own.forward, own.backward)
                    for kernel in kernels
                }
            cost = self._kernels[unit, division].__getitem__
            later = [*self._recomputed(unit, how), *own.backward]
            self._passes[key] = (total(map(cost, own.forward)), total(map(cost, later)))
        return self._passes[key]

    def rewritten(self, unit: Unit, how: Recompute) -> tuple[Unit, list[Kernel]]:
        """With the trainer's fused kernels, and those of them that run again."""
        return self._units[unit], self._recomputed(unit, how)

    def stream_bytes(self, division: Division) -> float:
        """What one rank hands to the next stage."""
        stream = self.work.last.stream
        return 0.0 if stream is None else self._size(Access(stream, stream.bytes), division, is_whole=False)

    def _recomputed(self, unit: Unit, how: Recompute) -> list[Kernel]:
        if (unit, how) not in self._again:
            self._again[unit, how] = recomputed(self._units[unit], how, self.trainer.reentrant)
        return self._again[unit, how]

    def _size(self, access: Access, division: Division, is_whole: bool) -> float:
        """The bytes that a rank touches. `is_whole`: the kernel works on all of its group's tokens."""
        value, size = access.value, float(access.bytes)
        if access.bytes % self.work.batch:
            size /= division.ep if value.is_expert else 1
            if (weight := value.weight) is not None and weight.is_quantized:
                size *= weight.bytes / value.bytes
            return size / division.tp if value.is_split else size
        size *= division.micro_batch / self.work.batch / division.cp
        is_divided = value.is_split and value.weight is None
        return size / division.tp if is_divided or (division.sequence_parallel and not is_whole) else size

    def of_kernel(self, kernel: Kernel, division: Division, is_block: bool, is_backward: bool = False) -> Cost:
        times, trainer, rate = self.times, self.trainer, self.times.rate
        is_whole = kernel.is_split and kernel.kind == "product"
        reads = [self._size(each, division, is_whole) for each in kernel.reads]
        writes = [self._size(each, division, is_whole) for each in kernel.writes]
        macs = float(kernel.macs)
        if kernel.macs % self.work.batch == 0:
            macs = kernel.macs // self.work.batch * division.micro_batch / division.cp
            macs /= division.tp if kernel.is_split or division.sequence_parallel else 1
        host = rate["host_seconds_compiled" if trainer.compiled else "host_seconds"]
        context = sent = 0.0
        if kernel.kind == "other":
            device = times.moving(sum(reads) + sum(writes))
        elif kernel.kind == "product":
            device = self._product(kernel, macs, reads, writes, is_block)
        else:
            pieces = division.cp if trainer.context_exchange == "ring" else 1
            name = trainer.attention_kernel
            moved, keys = sum(reads) + sum(writes), min(kernel.keys, kernel.sequence / pieces)
            device = times.attention(macs * kernel.unmasked, moved, keys, kernel.head_width, kernel.dtype, name)
            device /= rate["ring_share"] if pieces > 1 else 1.0
            if division.cp > 1:
                context, sent = self._across_context(kernel, division, device, is_backward)
        waits = {"tensor": 0.0, "expert": 0.0, "covered": 0.0}
        for axis, kind, payload, group in self._collectives(kernel, division):
            seconds = times.collective(kind, payload, group)
            is_hidden = axis == "tensor" and trainer.overlap_tensor
            waits[axis] += seconds - rate["tensor_overlap_share"] * min(seconds, device) * is_hidden
            host, sent = host + rate["host_seconds_per_collective"], sent + payload
        return Cost(device, host, waits["tensor"], context, waits["expert"], macs, sent)

    def _product(self, kernel: Kernel, macs: float, reads: list[float], writes: list[float], is_block: bool) -> float:
        times = self.times
        weights = [each.value.weight for each in kernel.reads if each.value.weight is not None]
        moved, dtype, extra = sum(reads) + sum(writes), kernel.dtype, 0.0
        is_quantized = any(each.is_quantized for each in weights)
        is_linear = is_block and "bmm" not in kernel.op and "lora_" not in kernel.module
        if (self.trainer.fp8 and is_linear) or (is_quantized and self.work.multiplies_in_fp8):
            dtype = "fp8"
            # A fused norm or activation writes fp8 as it goes.
            extra = 0.0 if self.trainer.fused_kernels else times.moving(times.rate["fp8_cast_traffic"] * sum(reads))
        elif is_quantized:  # The weight is written out in 16 bits, and read again.
            extra = times.moving(max(reads) * max(2 * each.numel / each.bytes for each in weights) * 2)
        share = times.rate["grouped_share"] if kernel.is_expert else 1.0
        return times.product(macs, moved, sum(writes) / 2, dtype, share) + extra

    def _across_context(self, kernel: Kernel, division: Division, own: float, is_backward: bool) -> tuple[float, float]:
        """The seconds that an attention waits, and the bytes that it sends."""
        times, cp = self.times, division.cp
        scale = division.micro_batch / self.work.batch / cp / (division.tp if kernel.is_split else 1)
        queries, keys = (scale * size for size in kernel.attended_bytes)
        group = Group(cp, division.tp)
        if self.trainer.context_exchange == "all-to-all":
            sizes = (queries, keys / 2, keys / 2, queries)
            return sum(times.collective("all-to-all", each, group) for each in sizes), sum(sizes)
        steps = (cp - 1) * (2 if is_backward else 1)  # The gradients of keys and values go round too.
        seconds = steps * times.collective("send", keys, group)
        return seconds - times.rate["ring_overlap_share"] * min(seconds, own), steps * keys

    def _collectives(self, kernel: Kernel, division: Division) -> Iterable[tuple[str, Collective, float, Group]]:
        tp, is_apart = division.tp, division.sequence_parallel
        for axis, kind, size, routed in kernel.exchanges:
            if routed and is_apart and division.ep > 1:  # Ranks gather what the all-to-all has brought them.
                size = routed
            grows = size % self.work.batch == 0
            payload = size // self.work.batch * division.micro_batch / division.cp if grows else size
            if axis == "expert":
                if division.ep > 1:
                    yield axis, "all-to-all", payload / (tp if is_apart and grows else 1), Group(division.ep, tp)
            elif kind == "gather-again":  # While the input's gradient is computed.
                if tp > 1 and is_apart and not self.trainer.keeps_gathered_inputs:
                    yield "covered", "all-gather", payload, Group(tp)
            elif tp > 1 and kind == "sum":
                yield axis, "all-reduce", payload, Group(tp)
            elif tp > 1 and kind == "reduce":
                yield axis, "reduce-scatter" if is_apart else "all-reduce", payload, Group(tp)
            elif tp > 1 and (is_apart or kind == "gather-output"):
                yield axis, "all-gather", payload, Group(tp)
