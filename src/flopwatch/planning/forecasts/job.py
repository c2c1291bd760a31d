"""A model under one layout: what each stage holds, and in how many bytes. Needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from flopwatch.hardware.precisions import Precision
from flopwatch.hardware.room import room_on
from flopwatch.planning.forecasts.costs import Costs, Division
from flopwatch.planning.forecasts.layout import Layout, Trainer, stages_of
from flopwatch.planning.forecasts.rewriting import Recompute
from flopwatch.planning.forecasts.times import Group, Times
from flopwatch.planning.forecasts.work import Unit, Weight, Work
from flopwatch.report.call import TensorSpec


class Update(NamedTuple):
    """What an optimizer costs, as multiples of the bytes of the weights that it updates."""

    state: float
    temporaries: float
    traffic: float


class Held(NamedTuple):
    """A rank's part of some weights, before they are sharded along the batch. Each pair is (others, experts)."""

    trained: tuple[float, float]
    """In elements."""
    frozen: tuple[float, float]
    """In bytes."""
    largest: float
    """The elements of the largest trained one."""


class Stage(NamedTuple):
    """Those of a pipeline's stages that hold the same units."""

    indices: list[int]
    blocks: Counter[Unit]
    ends: tuple[Unit, ...]
    outer_blocks: tuple[Unit, ...]
    """Its first and its last."""


class Model:
    """A recorded step with its recipe, on a cluster. It keeps what many layouts share."""

    def __init__(self, work: Work, trainer: Trainer, precision: Precision, update: Update, times: Times) -> None:
        self.work, self.trainer, self.precision, self.update, self.times = work, trainer, precision, update, times
        self.costs = Costs(work, trainer, times)
        self.room = room_on(times.cluster.device)
        self._stages: dict[tuple[int, int], list[Stage]] = {}
        self._held: dict[tuple[object, int, int], Held] = {}

    def stages(self, layout: Layout) -> list[Stage]:
        key, work = (layout.pp, layout.vpp), self.work
        if key not in self._stages:
            alike: dict[object, Stage] = {}
            for index, blocks in enumerate(stages_of(work, *key, self.trainer.balanced_stages)):
                ends = (work.first,) * (index == 0) + (work.last,) * (index == layout.pp - 1)
                stage = Stage([], Counter(blocks), ends, (*blocks[:1], *blocks[-1:]))
                alike.setdefault((*stage.blocks.items(), ends, stage.outer_blocks), stage).indices.append(index)
            self._stages[key] = list(alike.values())
        return self._stages[key]

    def held(self, units: tuple[Unit, ...], tp: int, ep: int) -> Held:
        """A tied weight counts once."""
        if (units, tp, ep) not in self._held:
            weights = list(dict.fromkeys(weight for unit in units for weight in unit.weights))

            def part(weight: Weight) -> float:
                return 1 / (tp if weight.is_split else 1) / (ep if weight.is_expert else 1)

            def pair(sizes: dict[Weight, float]) -> tuple[float, float]:
                experts = sum(size for weight, size in sizes.items() if weight.is_expert)
                return sum(sizes.values()) - experts, experts

            trained = {each: each.numel * part(each) for each in weights if each.is_trained}
            frozen = {each: each.bytes * part(each) for each in weights if not each.is_trained}
            self._held[units, tp, ep] = Held(pair(trained), pair(frozen), max(trained.values(), default=0))
        return self._held[units, tp, ep]


class Job:
    """One layout at one global batch."""

    def __init__(self, model: Model, layout: Layout, global_batch: int) -> None:
        self._model, self.layout, self.work, self.update = model, layout, model.work, model.update
        self.costs, self.times, self.trainer = model.costs, model.times, model.trainer
        self.micro_batches = global_batch // (layout.dp * layout.micro_batch)
        self.division = Division(layout.micro_batch, layout.tp, layout.cp, layout.ep, layout.sequence_parallel)
        self.shards = layout.dp * layout.cp // layout.replicas
        self.groups = (Group(self.shards, layout.tp), Group(self.shards // layout.ep, layout.tp * layout.ep))
        self.replicas = Group(layout.replicas, layout.tp * self.shards)

        precision = model.precision
        computed = precision.autocast or precision.weights
        self.dtype = "fp8" if self.trainer.fp8 else computed
        self.is_fsdp = layout.sharding in ("fsdp", "hsdp")
        # Bytes for each parameter. FSDP's shard is the master copy, and it gathers in the dtype that it computes in.
        self.weight_bytes = TensorSpec((), computed if self.is_fsdp else precision.weights).itemsize
        self.gradient_bytes = 4 if precision.has_master else TensorSpec((), precision.weights).itemsize
        self.master_bytes = 4 * (precision.has_master and not self.is_fsdp)
        self.reduced_bytes = 2 if self.trainer.half_reduction else self.gradient_bytes

    def held(self, *units: Unit) -> Held:
        return self._model.held(units, self.layout.tp, self.layout.ep)

    def members(self, stage: Stage) -> Iterable[tuple[Unit, Recompute, float]]:
        """Each unit with how it is checkpointed, and how many there are of it."""
        how = self.layout.checkpointing
        share = self.layout.checkpointed_share if how != "none" else 1.0
        for unit, count in stage.blocks.items():
            yield unit, how, count * share
            if share < 1:
                yield unit, "none", count * (1 - share)
        for unit in stage.ends:
            yield unit, "none", 1

    def parts(self, stage: Stage) -> list[tuple[Held, int]]:
        """What is gathered and reduced at one time: each block, and all else together."""
        return [*((self.held(unit), count) for unit, count in stage.blocks.items()), (self.held(*stage.ends), 1)]

    def whole(self, held: Held) -> float:
        """The bytes of those weights that have to be gathered."""
        sizes = zip(held.trained, held.frozen, self.groups, strict=True)
        return sum(trained * self.weight_bytes + frozen for trained, frozen, group in sizes if group.size > 1)

    def shard(self, pair: tuple[float, float]) -> float:
        return pair[0] / self.groups[0].size + pair[1] / self.groups[1].size
