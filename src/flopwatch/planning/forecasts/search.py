"""Goes through the layouts that a model and a cluster allow, and finds those that fit. Needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from flopwatch.errors import InputError
from flopwatch.hardware.cluster import MOST_GPUS, Cluster
from flopwatch.planning.forecasts.job import Model
from flopwatch.planning.forecasts.layout import Layout, fault_of, undivided
from flopwatch.planning.forecasts.training import Forecast, fits, forecast

_AXES = ("tp", "cp", "pp", "dp")
_MOST_TP, _MOST_PP, _MOST_MICRO_BATCH = 8, 64, 512
_LEAST_TOKENS = 2048
"""Context parallelism is not tried where it would leave a rank fewer."""

_CHOICES = {
    None: (("ddp", "zero1", "zero2", "fsdp", "hsdp"), ("none", "selective", "full")),
    "megatron": (("ddp", "zero1"), ("none", "attention", "full")),
    "torchtitan": (("fsdp", "hsdp"), ("none", "selective", "full")),
    "transformers": (("ddp", "zero1", "zero2", "fsdp", "hsdp"), ("none", "full")),
}
"""The sharding and the checkpointing that each framework offers, the latter from the least to the most."""


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class Search:
    """`fixed` has the fields of a layout that the user chose. `model_for` takes a kind of sharding."""

    def __init__(
        self, model_for: Callable[[str], Model], fixed: Mapping[str, Any], framework: str | None = None
    ) -> None:
        self._model_for, self._fixed = model_for, fixed
        shardings, checkpointings = _CHOICES[framework]
        self._shardings = self._choose("sharding", ["hsdp"] if fixed.get("replicas", 1) > 1 else shardings)
        self._checkpointings = self._choose("checkpointing", checkpointings["checkpointed_share" in fixed :])
        self._model = model_for(self._shardings[-1])
        self._first_fault = ""

    def forecasts(self, cluster: Cluster, global_batch: int) -> tuple[list[Forecast], Forecast | None]:
        """Those that fit, the fastest first. If none does, also the one that needs least memory.

        More recomputation is never faster, so each layout has the least that lets it fit.
        """
        self._check(cluster.gpus)
        found, leanest = [], []
        for layouts in self._families(cluster, global_batch):
            model, choices = self._model_for(layouts[0].sharding), list(self._checkpointings)
            for layout in layouts:
                while choices and not fits(model, replace(layout, checkpointing=choices[0]), global_batch):
                    choices.pop(0)
                if not choices:
                    break
                found.append(forecast(model, replace(layout, checkpointing=choices[0]), global_batch))
            leanest.append(replace(layouts[0], checkpointing=self._checkpointings[-1]))
        if not leanest:
            raise InputError(self._first_fault or f"No layout of these flags uses all {cluster.gpus:,} GPUs.")
        if found:
            return sorted(found, key=lambda each: (round(each.seconds, 9), each.peak_bytes)), None
        lean = (forecast(self._model_for(each.sharding), each, global_batch) for each in leanest)
        return [], min(lean, key=lambda each: each.peak_bytes)

    def smallest_cluster(self, cluster: Cluster, batch_for: Callable[[int], int]) -> int | None:
        """The fewest GPUs, more than the cluster has, on which some layout fits. None if more would not help."""
        search = Search(self._model_for, {name: each for name, each in self._fixed.items() if name != "dp"})
        search._shardings, per_node = self._shardings, cluster.gpus_per_node

        def has_room(gpus: int) -> bool:
            batch = batch_for(gpus)
            leanest = (each[0] for each in search._families(replace(cluster, gpus=gpus), batch))
            layouts = (replace(each, checkpointing=self._checkpointings[-1]) for each in leanest)
            return any(fits(self._model_for(each.sharding), each, batch) for each in layouts)

        return fewest_gpus(cluster.gpus, per_node, has_room)

    def _choose(self, name: str, choices: Any) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else list(choices)

    def _check(self, gpus: int) -> None:
        given = {name: self._fixed[name] for name in _AXES if name in self._fixed}
        for name, size in given.items():
            if fault := undivided(size, f"--{name}", gpus, "the {} GPUs"):
                raise InputError(fault)
        used, flags = math.prod(given.values()), " x ".join(f"--{name} {size}" for name, size in given.items())
        if gpus % used or (len(given) == len(_AXES) and used != gpus):
            relation = "does not divide" if gpus % used else "is not"
            raise InputError(f"{flags} makes {used:,}, which {relation} the {gpus:,} GPUs.")

    def _meshes(self, cluster: Cluster) -> Iterator[dict[str, int]]:
        work, sizes = self._model.work, divisors(cluster.gpus)
        tps = self._choose("tp", (each for each in sizes if each <= min(cluster.gpus_per_node, _MOST_TP)))
        cps = self._choose("cp", (each for each in sizes if each == 1 or (work.tokens or 0) >= each * _LEAST_TOKENS))
        pps = self._choose("pp", (each for each in sizes if each <= _MOST_PP))
        for tp, cp, pp in product(tps, cps, pps):
            dp, rest = divmod(cluster.gpus, tp * cp * pp)
            if not rest and dp == self._fixed.get("dp", dp):
                yield {"tp": tp, "cp": cp, "pp": pp, "dp": dp}

    def _families(self, cluster: Cluster, global_batch: int) -> Iterator[list[Layout]]:
        """Valid layouts that differ only in their micro-batch, the smallest first."""
        work, trainer = self._model.work, self._model.trainer
        for mesh in self._meshes(cluster):
            tp, pp, dp = mesh["tp"], mesh["pp"], mesh["dp"]
            shards, samples = dp * mesh["cp"], max(global_batch // dp, 1)
            batches = [each for each in divisors(samples) if each <= _MOST_MICRO_BATCH]
            is_apart = tp > 1 and not trainer.plan_as_written and (work.tokens or 0) % (tp * mesh["cp"]) == 0
            chunks = [each for each in (2, 4, len(work.blocks) // pp) if 1 < each <= 8 and pp > 1]
            for vpp, ep, (sharding, replicas) in product(
                self._choose("vpp", sorted({1, *chunks})),
                self._choose("ep", divisors(math.gcd(work.experts or 1, shards))),
                self._sharded(cluster, tp, dp, shards),
            ):
                fields: dict[str, Any] = {"sequence_parallel": is_apart, **self._fixed, **mesh}
                fields |= {"vpp": vpp, "ep": ep, "sharding": sharding, "replicas": replicas}
                fields["sequence_parallel"] &= tp > 1
                layouts = [Layout(**fields | {"micro_batch": each}) for each in self._choose("micro_batch", batches)]
                faults = [fault_of(each, work, trainer, global_batch) for each in layouts]
                self._first_fault = self._nearer(self._first_fault, faults[0])
                if valid := [each for each, fault in zip(layouts, faults, strict=True) if not fault]:
                    yield valid

    def _nearer(self, known: str, fault: str) -> str:
        """A fault of a flag that the user gave says more than one of the search's own choices."""
        flags = [f"--{name.replace('_', '-')} " for name in self._fixed]
        is_users = [any(flag in each for flag in flags) for each in (known, fault)]
        return fault if not known or is_users == [False, True] else known

    def _sharded(self, cluster: Cluster, tp: int, dp: int, shards: int) -> Iterator[tuple[str, int]]:
        """Each kind of sharding with its replicas. HSDP is tried within one node, and within eight."""
        for sharding in self._shardings[: 1 if shards == 1 else None]:
            if sharding != "hsdp":
                yield sharding, self._fixed.get("replicas", 1)
                continue
            groups = [max(nodes * cluster.gpus_per_node // tp, 2) for nodes in (1, 8)]
            counts = [shards // each for each in groups if each < shards and dp % (shards // each) == 0]
            alone = [1] if "sharding" in self._fixed else []
            yield from ((sharding, each) for each in self._choose("replicas", counts or alone))


def fewest_gpus(gpus: int, per_node: int, has_room: Callable[[int], bool]) -> int | None:
    """More than `gpus`, and whole nodes past one. Sizes that divide badly may fail, so each is tried in its turn."""
    enough = per_node
    while enough <= gpus or not has_room(enough):
        if (enough := 2 * enough) > MOST_GPUS:
            return None
    sizes = (each for each in range(gpus + 1, enough) if each < per_node or each % per_node == 0)
    return next(filter(has_room, sizes), enough)
