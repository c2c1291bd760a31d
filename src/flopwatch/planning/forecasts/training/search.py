"""Goes through the layouts that a model and a cluster allow, and finds those that fit. Needs no torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from flopwatch.errors import InputError
from flopwatch.hardware.cluster import Cluster
from flopwatch.planning.forecasts.layout import Layout, expert_fault, fault_of, flags_of, tensor_fault, undivided
from flopwatch.planning.forecasts.sizes import divisors, fewest_gpus
from flopwatch.planning.forecasts.training.forecast import Forecast, Setup, fits, forecast, forecast_if_it_fits
from flopwatch.planning.forecasts.training.job import Model
from flopwatch.planning.forecasts.training.launching import LAUNCHERS
from flopwatch.planning.forecasts.work import Work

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


def check_flags(fixed: Mapping[str, Any], gpus: int, global_batch: int | None) -> None:
    """Refuses what no model could run."""
    given = {name: fixed[name] for name in _AXES if name in fixed}
    for name in [*given, *(each for each in ("ep", "replicas") if each in fixed)]:
        if fault := undivided(fixed[name], f"--{name}", gpus, "the {} GPUs"):
            raise InputError(fault)
    used, flags = math.prod(given.values()), " x ".join(flags_of(given))
    if gpus % used or (len(given) == len(_AXES) and used != gpus):
        relation = "does not divide" if gpus % used else "is not"
        raise InputError(f"{flags} makes {used:,}, which {relation} the {gpus:,} GPUs.")
    batches = {name: fixed[name] for name in ("dp", "micro_batch") if name in fixed}
    if global_batch and global_batch % (samples := math.prod(batches.values())):
        flags = " x ".join(flags_of(batches)) + f" makes {samples:,}, which" * (len(batches) > 1)
        raise InputError(f"{flags} does not divide the global batch of {global_batch:,}.")
    if fixed.get("vpp", 1) > 1 and (fixed.get("pp") == 1 or gpus == 1):
        raise InputError(f"--vpp {fixed['vpp']} interleaves the stages of a pipeline, and there is only one.")
    if fixed.get("replicas", 1) > 1 and fixed.get("sharding", "hsdp") != "hsdp":
        raise InputError(f"--replicas is for hsdp, not for {fixed['sharding']}.")
    if "checkpointed_share" in fixed and fixed.get("checkpointing") == "none":
        raise InputError("--checkpointed-share needs checkpointing, and --checkpointing is none. Leave one out.")


class Search:
    """`fixed` has the fields of a layout that the user chose. `model_for` takes a kind of sharding."""

    def __init__(
        self, model_for: Callable[[str], Model], fixed: Mapping[str, Any], framework: str | None = None
    ) -> None:
        self._model_for, self._fixed, self._framework = model_for, fixed, framework
        shardings, checkpointings = _CHOICES[framework]
        self._shardings = self._choose("sharding", ["hsdp"] if fixed.get("replicas", 1) > 1 else shardings)
        self._checkpointings = self._choose("checkpointing", checkpointings["checkpointed_share" in fixed :])
        self.model = model_for(self._shardings[-1])
        self._trainer = replace(self.model.trainer, optimizer_in_backward=False)
        self._first_fault = ""

    def forecasts(self, setup: Setup) -> tuple[list[Forecast], Forecast | None]:
        """Those that fit, the fastest first. If none does, also the one that needs least memory.

        More recomputation is never faster, so each layout has the least that lets it fit.
        """
        cluster, batch = setup.cluster, setup.global_batch
        self._check(cluster, batch)
        found, leanest = [], []
        for layouts in self._families(cluster, batch):
            model, choices = self._model_for(layouts[0].sharding), list(self._checkpointings)
            for layout in layouts:
                while choices:
                    if fitting := forecast_if_it_fits(model, replace(layout, checkpointing=choices[0]), setup):
                        found.append(fitting)
                        break
                    choices.pop(0)
            leanest.append(layouts[0])
        if not leanest:
            raise InputError(self._first_fault)
        if launcher := LAUNCHERS.get(self._framework or ""):  # If the user's flags leave it none, the view says why.
            found = [each for each in found if not launcher.obstacle(each)] or found
        if found:
            return sorted(found, key=lambda each: (round(each.seconds, 9), each.layout.complexity)), None
        lean = (replace(each, checkpointing=self._checkpointings[-1]) for each in leanest)
        forecasts = (forecast(self._model_for(each.sharding), each, batch, setup) for each in lean)
        return [], min(forecasts, key=lambda each: (each.peak_bytes, each.layout.complexity))

    def smallest_cluster(self, cluster: Cluster, batch_for: Callable[[int], int]) -> int | None:
        """The fewest GPUs, more than the cluster has, on which some layout fits. None if more would not help."""
        fixed = {name: each for name, each in self._fixed.items() if name != "dp"}
        search = Search(self._model_for, fixed, self._framework)

        def has_room(gpus: int) -> bool:
            batch = batch_for(gpus)
            leanest = (each[0] for each in search._families(replace(cluster, gpus=gpus), batch, is_lean=True))
            layouts = (replace(each, checkpointing=self._checkpointings[-1]) for each in leanest)
            return any(fits(self._model_for(each.sharding), each, batch) for each in layouts)

        unit = math.lcm(math.prod(fixed.get(name, 1) for name in _AXES), fixed.get("ep", 1), fixed.get("replicas", 1))
        return fewest_gpus(cluster.gpus, cluster.gpus_per_node, has_room, unit)

    def notes(self, cluster: Cluster, global_batch: int) -> list[str]:
        """Where the model or the batch kept the search from layouts that a reader would look for."""
        work, notes = self.model.work, []
        if work.cannot_split and cluster.gpus > 1 and "tp" not in self._fixed:
            notes.append(f"Tensor parallelism was not tried: {work.cannot_split}.")
        ranks = [mesh["dp"] * self._fixed.get("micro_batch", 1) for mesh in self._meshes(cluster)]
        if ruled_out := [each for each in ranks if each < global_batch and global_batch % each]:
            samples = max(ruled_out)
            notes.append(
                f"Layouts that run {samples:,} samples at a time were not tried, as that does not divide the global "
                f"batch of {global_batch:,}. {_multiples(samples, global_batch)} would allow them."
            )
        return notes

    def _choose(self, name: str, choices: Any) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else list(choices)

    def _check(self, cluster: Cluster, global_batch: int) -> None:
        """Each fault that is found here is the user's, whatever the search would choose."""
        fixed, work = self._fixed, self.model.work
        check_flags(fixed, cluster.gpus, global_batch)
        if fault := self._fault_of_model(**{name: fixed[name] for name in ("tp", "cp", "pp") if name in fixed}):
            raise InputError(fault)
        if fault := expert_fault(work, fixed.get("ep", 1)):
            raise InputError(fault)
        if not (ranks := sorted({mesh["dp"] for mesh in self._meshes(cluster)})):
            flags = " ".join(flags_of({name: fixed[name] for name in (*_AXES, "vpp") if name in fixed}))
            raise InputError(
                f"With {flags}, the search found no way to divide {work.name} ({_sizes(work)}) that uses all "
                f"{cluster.gpus:,} GPUs. Leave a flag out, or give --tp, --pp and --cp too."
            )
        micro_batch = fixed.get("micro_batch", 1)
        if all(global_batch % (each * micro_batch) for each in ranks):
            taken = f" with --micro-batch {micro_batch}" * (micro_batch > 1)
            raise InputError(
                f"On {cluster.gpus:,} GPUs this job has at least {ranks[0]:,} data-parallel ranks{taken}, and "
                f"{ranks[0] * micro_batch:,} does not divide the global batch of {global_batch:,}. "
                f"{_multiples(ranks[0] * micro_batch, global_batch)} would do."
            )

    def _fault_of_model(self, tp: int = 1, cp: int = 1, pp: int | None = None) -> str:
        """Why the model cannot be divided so, at any batch."""
        work, vpp = self.model.work, self._fixed.get("vpp", 1)
        is_apart = self._fixed.get("sequence_parallel", False)
        layout = Layout(tp=tp, cp=cp, pp=pp or min(vpp, 2), vpp=vpp, sequence_parallel=is_apart)
        return tensor_fault(work, tp) or fault_of(layout, work, self._trainer, layout.pp)

    def _meshes(self, cluster: Cluster) -> Iterator[dict[str, int]]:
        """Those that the model allows, the plainest first."""
        work, sizes = self.model.work, divisors(cluster.gpus)
        tps = self._choose("tp", (each for each in sizes if each <= _MOST_TP and cluster.stays_in_a_node(each)))
        cps = self._choose("cp", (each for each in sizes if each == 1 or (work.tokens or 0) >= each * _LEAST_TOKENS))
        most_pp = 1 if self._framework == "transformers" else _MOST_PP
        pps = self._choose("pp", (each for each in sizes if each <= most_pp))
        for tp, cp, pp in product(tps, cps, pps):
            dp, rest = divmod(cluster.gpus, tp * cp * pp)
            if not rest and dp == self._fixed.get("dp", dp) and not self._fault_of_model(tp, cp, pp):
                yield {"tp": tp, "cp": cp, "pp": pp, "dp": dp}

    def _families(self, cluster: Cluster, global_batch: int, is_lean: bool = False) -> Iterator[list[Layout]]:
        """Valid layouts that differ only in their micro-batch, the smallest first.

        `is_lean` leaves out the choices that only trade memory for speed.
        """
        work, trainer = self.model.work, self.model.trainer
        for mesh in self._meshes(cluster):
            tp, pp, dp = mesh["tp"], mesh["pp"], mesh["dp"]
            if global_batch % (dp * self._fixed.get("micro_batch", 1)):
                continue
            shards, samples = dp * mesh["cp"], global_batch // dp
            batches = self._choose("micro_batch", (each for each in divisors(samples) if each <= _MOST_MICRO_BATCH))
            if trainer.optimizer_in_backward:
                batches = self._choose("micro_batch", [samples])
            is_apart = tp > 1 and not trainer.plan_as_written and (work.tokens or 0) % (tp * mesh["cp"]) == 0
            chunks = [each for each in (2, 4, len(work.blocks) // pp) if 1 < each <= 8 and pp > 1]
            experts = 1 if self._framework == "transformers" else work.experts or 1
            vpps = self._choose("vpp", sorted({1, *chunks}))
            eps, shardings = self._choose("ep", divisors(math.gcd(experts, shards))), [*self._sharded(cluster, mesh)]
            if is_lean:
                batches, vpps, eps = batches[:1], vpps[:1], eps[-1:]
                shardings = [each for each in shardings if each[0] not in ("ddp", "hsdp")] or shardings
            for vpp, ep, (sharding, replicas) in product(vpps, eps, shardings):
                fields: dict[str, Any] = {"sequence_parallel": is_apart, **self._fixed, **mesh}
                fields |= {"vpp": vpp, "ep": ep, "sharding": sharding, "replicas": replicas}
                fields["sequence_parallel"] &= tp > 1
                layouts = [Layout(**fields | {"micro_batch": each}) for each in batches]
                faults = [fault_of(each, work, trainer, global_batch) for each in layouts]
                if not self._first_fault:  # This is the plainest layout, so what is wrong with it comes from a flag.
                    is_chosen = len(self._fixed.keys() & _AXES) < len(_AXES) - 1
                    others = f" That is for {layouts[0]}, and no other layout with these flags works either."
                    self._first_fault = faults[0] + others * is_chosen
                if valid := [each for each, fault in zip(layouts, faults, strict=True) if not fault]:
                    yield valid

    def _sharded(self, cluster: Cluster, mesh: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        """Each kind of sharding with its replicas. HSDP is tried within one node, and within eight."""
        tp, dp, shards = mesh["tp"], mesh["dp"], mesh["dp"] * mesh["cp"]
        for sharding in self._shardings[: 1 if shards == 1 else None]:
            if sharding == "zero2" and mesh["pp"] > 1 and "sharding" not in self._fixed:
                continue  # A pipeline keeps whole gradients, which makes it zero1.
            if sharding != "hsdp":
                yield sharding, self._fixed.get("replicas", 1)
                continue
            groups = [max(nodes * cluster.gpus_per_node // tp, 2) for nodes in (1, 8)]
            counts = [shards // each for each in groups if each < shards and dp % (shards // each) == 0]
            alone = [1] if "sharding" in self._fixed else []
            yield from ((sharding, each) for each in self._choose("replicas", counts or alone))


def _sizes(work: Work) -> str:
    heads = f", {work.key_heads or work.heads} key-value heads" if work.heads else ""
    return f"{len(work.blocks):,} blocks{heads}"


def _multiples(step: int, near: int) -> str:
    below = near // step * step
    return f"A batch of {below:,} or {below + step:,}" if below else f"A batch of {step:,}"
