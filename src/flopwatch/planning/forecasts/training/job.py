"""A model under one layout: what each stage holds, and in how many bytes. Needs no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flopwatch.hardware.precisions import Precision
from flopwatch.hardware.room import room_on
from flopwatch.planning.forecasts.activations import Footprints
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
    castable: tuple[float, float]
    """Those bytes of the frozen ones that are not quantized."""
    largest: float
    """The elements of the largest trained one."""
    copied: int
    """The trained elements that every tensor-parallel rank has."""
    partial: int
    """Those of them that see only a rank's part of a split tensor, as a norm of each head does."""


class Place(NamedTuple):
    """A block in its stage."""

    block: Unit
    previous: Unit | None
    following: Unit | None
    counts: tuple[tuple[Unit, int, int], ...]
    """How many of each kind of block come before it, and after it."""


class Stage(NamedTuple):
    """Those of a pipeline's stages that hold the same units."""

    indices: list[int]
    blocks: Counter[Unit]
    ends: tuple[Unit, ...]
    places: tuple[Place, ...]
    """Where memory may peak, in order."""


def _places(blocks: Sequence[Unit]) -> tuple[Place, ...]:
    """Memory changes evenly along like blocks, so it peaks at their ends. The outermost ones lack a neighbour."""
    kinds, last = dict.fromkeys(blocks), len(blocks) - 1
    ends = {at for unit in kinds for at in (blocks.index(unit), last - blocks[::-1].index(unit))}
    padded = [None, *blocks, None]
    return tuple(
        Place(
            blocks[at],
            padded[at],
            padded[at + 2],
            tuple((unit, blocks[:at].count(unit), blocks[at + 1 :].count(unit)) for unit in kinds),
        )
        for at in sorted(ends | {1, last - 1})
        if 0 <= at <= last
    )


class Model:
    """A recorded step with its recipe, on a cluster. It keeps what many layouts share."""

    def __init__(self, work: Work, trainer: Trainer, precision: Precision, update: Update, times: Times) -> None:
        self.work, self.trainer, self.precision, self.update, self.times = work, trainer, precision, update, times
        self.costs = Costs(work, trainer, times)
        self.footprints = Footprints(self.costs)
        self.room = room_on(times.cluster.device)
        self._stages: dict[tuple[int, int], list[Stage]] = {}
        self._held: dict[tuple[object, int, int], Held] = {}

    def stages(self, layout: Layout) -> list[Stage]:
        key, work = (layout.pp, layout.vpp), self.work
        if key not in self._stages:
            alike: dict[object, Stage] = {}
            for index, blocks in enumerate(stages_of(work, *key, self.trainer.balanced_stages)):
                ends = (work.first,) * (index == 0) + (work.last,) * (index == layout.pp - 1)
                counts = Counter(blocks)
                kind = (*counts.items(), ends, *blocks[:1], *blocks[-1:])
                if kind not in alike:
                    alike[kind] = Stage([], counts, ends, _places(blocks))
                alike[kind].indices.append(index)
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
            copied = {each for each in trained if not each.is_split}
            split = [kernel for unit in units for kernel in unit.forward if kernel.is_split]
            read = {each.value.weight for kernel in split for each in kernel.reads}
            self._held[units, tp, ep] = Held(
                trained=pair(trained),
                frozen=pair(frozen),
                castable=pair({each: size for each, size in frozen.items() if not each.is_quantized}),
                largest=max(trained.values(), default=0),
                copied=sum(each.numel for each in copied),
                partial=sum(each.numel for each in copied if each in read),
            )
        return self._held[units, tp, ep]


class Job:
    """One layout at one global batch."""

    def __init__(self, model: Model, layout: Layout, global_batch: int) -> None:
        self._model, self.layout, self.work, self.update = model, layout, model.work, model.update
        self.costs, self.footprints = model.costs, model.footprints
        self.times, self.trainer = model.times, model.trainer
        self.micro_batches = global_batch // (layout.dp * layout.micro_batch)
        self.division = Division(layout.micro_batch, layout.tp, layout.cp, layout.ep, layout.sequence_parallel)
        self.shards = layout.dp * layout.cp // layout.replicas
        self.groups = (Group(self.shards, layout.tp), Group(self.shards // layout.ep, layout.tp * layout.ep))
        self.replicas = Group(layout.replicas, layout.tp * self.shards)
        self.regathers = layout.gathers_weights and layout.pp == 1
        """For each micro-batch. In a pipeline each would wait for that, so there weights stay gathered."""
        self.reduces_each = self.regathers or (layout.sharding == "zero2" and layout.pp == 1)
        """Likewise, a pipeline reduces its gradients once."""

        precision = model.precision
        computed = precision.autocast or precision.weights
        self.dtype = "fp8" if self.trainer.fp8 else computed
        self.is_fsdp = layout.sharding in ("fsdp", "hsdp")
        # Bytes for each parameter. FSDP's shard is the master copy, and it gathers in the dtype that it computes in.
        self.weight_bytes = TensorSpec((), computed if self.is_fsdp else precision.weights).itemsize
        self.gradient_bytes = 4 if precision.has_master else TensorSpec((), precision.weights).itemsize
        self.master_bytes = 4 * (precision.has_master and not self.is_fsdp)
        self.frozen_excess = TensorSpec((), precision.weights).itemsize / self.weight_bytes - 1
        """By how much a frozen weight's shard is wider than its gathered copy."""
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

    def copied_gradient_bytes(self, stage: Stage) -> float:
        """What a step all-reduces for weights that the other tensor-parallel ranks also hold."""
        layout = self.layout
        if layout.tp == 1:
            return 0.0
        parts = self.parts(stage)
        size = sum((held.copied if layout.sequence_parallel else held.partial) * count for held, count in parts)
        # Transformers and FSDP add them up as they appear, and Megatron does so once.
        is_each_time = self.trainer.plan_as_written or self.regathers
        return size * (self.micro_batches * self.weight_bytes if is_each_time else self.gradient_bytes)

    def tied_gradient_bytes(self, stage: Stage) -> float:
        """What a step all-reduces for weights that both ends of a pipeline hold."""
        if not stage.ends:
            return 0.0
        first, last = self.work.first, self.work.last
        tied = sum(self.held(first).trained) + sum(self.held(last).trained) - sum(self.held(first, last).trained)
        return tied * self.gradient_bytes / (self.shards if self.layout.gathers_weights else 1)
