"""How long a kernel and a collective take on a cluster. Every constant is in `hardware/rates.json`. Needs no torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from flopwatch.errors import InputError
from flopwatch.hardware.cluster import Cluster
from flopwatch.hardware.dtypes import peak_for
from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.precisions import has_dtype
from flopwatch.hardware.rates import rate_table

Collective = Literal["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "send"]

_NARROW_HEAD = 64


class Group(NamedTuple):
    """The ranks of one collective."""

    size: int
    stride: int = 1
    """From one of them to the next."""


def generation_of(cluster: Cluster) -> str:
    """The kind of GPU whose rates a device is given. Cards for desktops and inference are taken as Ampere's."""
    gpu = gpu_of(cluster.device)
    assert gpu is not None
    return "rocm" if gpu.is_rocm else {9: "hopper", 10: "blackwell"}.get(gpu.capability // 10, "ampere")


class Times:
    """`changed` takes the place of constants, by name or as "name.generation". `power` is a share of the rated."""

    def __init__(self, cluster: Cluster, changed: Mapping[str, float] | None = None, power: float = 1.0) -> None:
        self.cluster, self.generation = cluster, generation_of(cluster)
        changed = changed or {}
        self.rate: dict[str, float] = {}
        for name, entry in rate_table().items():
            value = entry["value"][self.generation] if isinstance(entry["value"], dict) else entry["value"]
            self.rate[name] = changed.get(f"{name}.{self.generation}", changed.get(name, value))
        for name in ("sustained_matmul_share", "flash_share", "cudnn_share"):
            self.rate[name] *= power ** self.rate["power_exponent"]
        self.bandwidth = cluster.device.bandwidth * self.rate["sustained_bandwidth_share"]
        self._is_old = not has_dtype(cluster.device, "bfloat16")
        self._peaks: dict[str, float] = {}

    def peak(self, dtype: str) -> float:
        if dtype not in self._peaks:
            device = self.cluster.device
            if (peak := peak_for(device, dtype)) is None:
                raise InputError(
                    f"{device.name} has no rate for {dtype}, in which this model multiplies. "
                    "Choose another --precision, or add that rate to the device's figures."
                )
            self._peaks[dtype] = peak
        return self._peaks[dtype]

    def moving(self, moved: float) -> float:
        """A memory-bound kernel."""
        return moved / self.bandwidth + self.rate["kernel_seconds"]

    def product(self, macs: float, moved: float, outputs: float, dtype: str, share: float = 1.0) -> float:
        """A small result leaves part of the GPU idle, and traffic is only partly hidden behind arithmetic."""
        rate = self.rate
        share *= rate["sustained_matmul_share"] * (rate["fp8_matmul_share"] if dtype == "fp8" else 1.0)
        idle = rate["half_wave_outputs"] / (outputs + rate["half_wave_outputs"])
        computing, moving = 2 * macs / (self.peak(dtype) * share) * (1 + idle), moved / self.bandwidth
        return max(computing, moving) + rate["product_traffic_share"] * min(computing, moving) + rate["kernel_seconds"]

    def attention(self, macs: float, moved: float, keys: float, head_width: int, dtype: str, kernel: str) -> float:
        """`macs` are those that the mask leaves. `kernel` is as in `Trainer`."""
        rate = self.rate
        is_first = kernel == "flash1" or self._is_old
        share = rate["cudnn_share" if kernel == "cudnn" else "flash_share"]
        share *= keys / (keys + rate["attention_half_keys"]) * (rate["flash1_share"] if is_first else 1.0)
        share *= rate["narrow_head_share"] if head_width <= _NARROW_HEAD else 1.0
        return max(2 * macs / (self.peak(dtype) * share), moved / self.bandwidth) + rate["kernel_seconds"]

    def nodes_of(self, group: Group) -> int:
        """The most that such a group is spread over. Six ranks in a row do not always share a node of eight."""
        span, per_node = group.size * group.stride, self.cluster.gpus_per_node
        latest_start = per_node - math.gcd(span, per_node) if self.cluster.nodes > 1 else 0
        return min(group.size, -(-(latest_start + span) // per_node))

    def collective(self, kind: Collective, payload: float, group: Group) -> float:
        """`payload` is the whole tensor, or in an all-to-all one rank's. All GPUs of a node use its ports at once."""
        size, rate, cluster = group.size, self.rate, self.cluster
        if size == 1 or not payload:
            return 0.0
        nodes = self.nodes_of(group)
        together = size / nodes
        passes = 2 if kind == "all-reduce" else 1
        sent = payload if kind == "send" else passes * payload * (size - 1) / size
        link = cluster.link * rate["link_share"]
        if cluster.peers:
            link *= min(max(together - 1, 1) / cluster.peers, 1.0)
        if kind == "all-reduce" and together > 2 and cluster.link_name.startswith(("NVLink 4", "NVLink 5")):
            link *= rate["switch_gain"]
        latency, moving = passes * rate["link_seconds"], sent / link if together > 1 else 0.0
        if nodes > 1:
            port = cluster.network * rate["network_share"]
            # A ring leaves each node through all the group's ports. In an all-to-all each rank sends for itself.
            crossing = payload * (nodes - 1) / nodes if kind == "all-to-all" else sent / together
            moving = max(moving, crossing / port)
            latency += passes * rate["network_seconds"] * (nodes - 1 if "all-to" not in kind else math.log2(nodes))
        return latency + moving + rate["ramp_share"] * math.sqrt(latency * moving)
