"""What one step of serving costs on one rank. Needs no torch."""

from __future__ import annotations

import math
from collections import Counter
from copy import copy
from typing import TYPE_CHECKING, NamedTuple

from flopwatch.hardware.dtypes import peak_for
from flopwatch.planning.forecasts.activations import Footprints
from flopwatch.planning.forecasts.costs import Costs, Division
from flopwatch.planning.forecasts.layout import Trainer
from flopwatch.planning.forecasts.serving.layout import Engine, ServingLayout
from flopwatch.planning.forecasts.serving.rewriting import Cache
from flopwatch.planning.forecasts.times import Group, Times
from flopwatch.planning.forecasts.work import Access, Kernel, Weight, Work, weights_of

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.serving.steps import Steps

_OWN_RATES = ("sustained_bandwidth_share", "kernel_seconds", "product_traffic_share")
"""An engine's kernels are tuned for few rows, so each of these has a constant of its own."""

_HALF_THE_LANES = ("sm60", "sm70", "sm75", "sm80")
"""These issue as many instructions as later GPUs do for each core, at half the float32 rate."""

_MANY = 2**30
"""Beside so many requests, only what grows with them counts."""

_FOUR_BITS = 0.75
"""A weight of fewer bytes, with its scales, is one of four bits."""


class StepCost(NamedTuple):
    """Times are in seconds."""

    products: float = 0.0
    attention: float = 0.0
    other: float = 0.0
    communication: float = 0.0
    host: float = 0.0
    """To launch them, while they run."""
    macs: float = 0.0

    @property
    def device(self) -> float:
        return self.products + self.attention + self.other + self.communication

    @property
    def seconds(self) -> float:
        return max(self.host, self.device)


class Server:
    """A model's steps under one engine and one layout. `requests` are always those of one tensor-parallel group."""

    def __init__(self, steps: Steps, engine: Engine, times: Times, layout: ServingLayout) -> None:
        self.steps, self.engine, self.layout = steps, engine, layout
        self.prefill, self.decode = steps.fused if engine.fused_kernels else (steps.prefill, steps.decode)
        self.times, device = copy(times), times.cluster.device
        self.rate = self.times.rate = times.rate | {name: times.rate[f"serving_{name}"] for name in _OWN_RATES}
        self.times.bandwidth = device.bandwidth * self.rate["sustained_bandwidth_share"]
        plain = peak_for(device, "float32") or times.peak(steps.dtype) / 16
        self._plain_rate = plain * (2 if device.architecture in _HALF_THE_LANES else 1)
        self._has_fp4 = any("fp4" in words.lower() for words in steps.decode.recipe) and peak_for(device, "fp4")
        self._has_fp8 = steps.decode.multiplies_in_fp8 and peak_for(device, "fp8")

    def cost(self, work: Work, requests: float) -> StepCost:
        """Through all the stages. `work` is `prefill` or `decode`, and the latter is at a request's mean length."""
        layout, sums = self.layout, dict.fromkeys(StepCost._fields, 0.0)
        for unit, count in Counter((work.first, *work.blocks, work.last)).items():
            for kernel in unit.forward:
                for part, amount in self._of_kernel(kernel, work, requests).items():
                    sums[part] += count * amount
        scale = requests / work.batch
        logits = max((each.writes[0].bytes for each in work.last.forward if each.macs and each.is_split), default=0)
        sums["communication"] += self.times.collective("all-gather", logits * scale, Group(layout.tp))
        if layout.pp > 1 and work.last.stream:
            handed, stages = work.last.stream.bytes * scale / layout.tp, Group(2, layout.width * layout.pp // 2)
            sums["communication"] += (layout.pp - 1) * self.times.collective("send", handed, stages)
        sums["other"] += requests * self.rate["serving_request_seconds"]
        is_replayed = self.engine.cuda_graphs and work is self.decode
        launch = self.rate["serving_launch_seconds" if self.engine.fused_kernels else "serving_eager_seconds"]
        sums["host"] *= 0 if is_replayed else launch
        return StepCost(**sums)

    def weight_bytes(self, weight: Weight) -> float:
        return weight.bytes / self._ways(weight)

    def cache_bytes(self, cache: Cache) -> float:
        """Key-value heads are copied where there are fewer than ranks."""
        if not cache.tokens:
            return cache.bytes / (self.layout.tp if cache.is_split else 1)
        size = cache.bytes / cache.itemsize if self.engine.kv_cache == "fp8" else cache.bytes
        return size / (self._key_ways if cache.is_split else 1)

    def activation_bytes(self, work: Work) -> float:
        """The most that are alive at once, for each request."""
        footprints = Footprints(Costs(work, Trainer(fused_kernels=False, fused_loss=False), self.times))
        return max(footprints.of(unit, Division(_MANY, self.layout.tp)).forward for unit in work.units) / _MANY

    @property
    def _key_ways(self) -> int:
        return min(self.layout.tp, self.steps.decode.key_heads or self.layout.tp)

    def _ways(self, weight: Weight) -> int:
        if weight.is_expert:
            return self.layout.width if weight.is_split else self.layout.ep
        return (
            1 if not weight.is_split else self._key_ways if weight in self.steps.caches.key_weights else self.layout.tp
        )

    def _experts_read(self, tokens: float) -> float:
        """The share of its experts that the busiest rank reads, when each of a replica's tokens chooses at random."""
        experts, ep = self.decode.experts, self.layout.ep
        share = 1 - (1 - self.steps.chosen / experts) ** tokens
        # The largest of ep nearly normal draws lies about this many deviations above their mean.
        excess = math.sqrt(1.3 * math.log(ep) * share * (1 - share) * ep / experts)
        return min(share + excess, 1.0, tokens * self.steps.chosen * ep / experts)

    def _of_kernel(self, kernel: Kernel, work: Work, requests: float) -> dict[str, float]:
        """Its "host" is a number of launches."""
        layout, steps, times = self.layout, self.steps, self.times
        scale, ways, read = requests / work.batch, layout.tp, 1.0
        tokens = requests * (work.tokens or 1)
        if kernel.is_expert and steps.run:
            scale *= layout.groups / layout.ep * steps.chosen / steps.run
            ways, read = layout.width // layout.ep, self._experts_read(tokens * layout.groups)

        def size(access: Access) -> float:
            value, weight = access.value, access.value.weight
            # The recorded step read only the experts that its own few tokens chose.
            touched = value.bytes if weight and weight.is_expert and kernel.macs else access.bytes
            if touched % work.batch == 0:
                return touched * scale / (ways if value.is_split else 1)
            if weight is None:
                return touched
            stored = weight.bytes / value.bytes if weight.is_quantized else 1.0
            return touched * stored * read / self._ways(weight)

        written = sum(map(size, kernel.writes))
        moved = written + sum(map(size, kernel.reads))
        macs = kernel.macs * scale / (ways if kernel.is_split else 1)
        found = {"host": 1.0, "macs": macs}
        if kernel.kind == "other":
            found["other"] = times.moving(moved)
        elif kernel.kind == "product":
            given = sum(size(each) for each in kernel.reads if not each.value.weight)
            elements = sum(each.numel * read / self._ways(each) for each in weights_of(kernel))
            found |= self._product(kernel, macs, moved, given, written, elements)
        elif kernel in steps.caches.read:
            found |= self._attention_to_cache(kernel, macs, moved, requests)
        else:
            kind = "cudnn" if self.engine.fused_kernels else "flash"
            shape = (kernel.keys, kernel.head_width, kernel.dtype, kind)
            found["attention"] = times.attention(macs * kernel.unmasked, moved, *shape)
        waits = [each for each in self._waits(kernel, requests / work.batch) if each]
        return found | {"communication": sum(waits), "host": found["host"] + 2 * len(waits)}

    def _product(
        self, kernel: Kernel, macs: float, moved: float, given: float, written: float, elements: float
    ) -> dict[str, float]:
        times, engine, rate = self.times, self.engine, self.rate
        dtype, share = kernel.dtype, rate["grouped_share"] if kernel.is_expert else 1.0
        if dtype == "float32" and engine.fused_kernels and self.steps.dtype != dtype:  # Such as a router's.
            dtype = "tf32"
        found, unpacking = {"host": 1.0}, 0.0
        if weight := next((each for each in weights_of(kernel) if each.is_quantized), None):
            has_four_bits = weight.bytes < _FOUR_BITS * weight.numel
            if has_four_bits and self._has_fp4 and engine.dequantization != "separate":
                dtype, share = "fp4", share * rate["fp8_matmul_share"] ** 2
            elif self._has_fp8:
                dtype = "fp8"
            elif engine.dequantization != "overlapped":
                unpacking = elements * rate["serving_unpack_flops"] / self._plain_rate
                if engine.dequantization == "separate":
                    found["host"] += rate[f"serving_launches_for_{4 if has_four_bits else 8}_bits"]
                    found["other"] = (found["host"] - 1) * times.moving(given)
                    if has_four_bits and macs > 1.5 * elements:  # Past one row, the weight is written out in 16 bits.
                        unpacking += times.moving(4 * elements)
            if dtype in ("fp8", "fp4") and not engine.fused_quantization:
                found = {"host": 2.0, "other": times.moving(given + given / 2)}  # Read in 16 bits, written in 8.
        # A grouped product first lays out its groups, and its rows.
        if kernel.is_expert and engine.grouped_experts and engine.fused_kernels:
            found |= {"host": found["host"] + 2, "other": found.get("other", 0.0) + 2 * times.moving(0)}
        return found | {"products": times.product(macs, moved, written / 2, dtype, share) + unpacking}

    def _attention_to_cache(self, kernel: Kernel, macs: float, moved: float, requests: float) -> dict[str, float]:
        steps, engine = self.steps, self.engine
        keys = _mean_length(steps.seq, steps.output_tokens, kernel.keys)
        macs *= keys / kernel.keys
        cache = requests * keys / kernel.keys * sum(map(self.cache_bytes, steps.caches.read[kernel]))
        moved += cache if engine.paged_cache else 3 * cache
        # One query has no tiles to fill, so a short cache is no slower for each key.
        seconds = self.times.attention(macs, moved, 2**30, kernel.head_width, kernel.dtype, "cudnn")
        if not engine.grouped_attention:
            seconds = max(seconds, macs * self.rate["serving_per_head_flops"] / self._plain_rate)
        return {"attention": seconds, "macs": macs}

    def _waits(self, kernel: Kernel, scale: float) -> list[float]:
        """Ranks that hold the same tokens need no all-to-all: their all-reduce adds up the experts' results."""
        layout, steps, found = self.layout, self.steps, []
        for axis, kind, size, _ in kernel.exchanges:
            if kind == "reduce":
                found.append(self._all_reduce(size * scale))
            elif axis == "expert" and layout.groups > 1:
                payload = size * scale / layout.tp * steps.chosen / steps.run
                found.append(self.times.collective("all-to-all", payload, Group(layout.ep)))
        return found

    def _all_reduce(self, payload: float) -> float:
        """In an engine's own, each rank reads every other's whole tensor at once. It leaves large ones to NCCL."""
        times, group = self.times, Group(self.layout.tp)
        seconds = times.collective("all-reduce", payload, group)
        if not seconds or not self.engine.custom_all_reduce or times.nodes_of(group) > 1:
            return seconds
        cluster, others = times.cluster, group.size - 1
        link = cluster.link * self.rate["link_share"] * min(others / (cluster.peers or others), 1)
        return min(seconds, self.rate["serving_reduce_seconds"] + others * payload / link)


def _mean_length(seq: int, output_tokens: int, most: int) -> float:
    """Of the keys that a request's decode steps see, where a window has room for `most`."""
    first, steps = seq + 1, max(output_tokens - 1, 1)
    growing = min(max(most - seq, 0), steps)
    return (growing * (first + (growing - 1) / 2) + (steps - growing) * most) / steps
