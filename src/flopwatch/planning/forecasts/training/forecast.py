"""The forecast of one layout for training: its time by part, and its worst rank's memory. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from flopwatch.hardware.cluster import Cluster
from flopwatch.planning.forecasts.checked import Errors, errors_for, kind_of, warnings_for
from flopwatch.planning.forecasts.layout import Layout, Trainer, chunk_sizes, head_in_blocks
from flopwatch.planning.forecasts.training import views
from flopwatch.planning.forecasts.training.job import Job, Model
from flopwatch.planning.forecasts.training.step_memory import memories_of
from flopwatch.planning.forecasts.training.step_time import AXES, spent_by
from flopwatch.planning.forecasts.views import TOP, Shown
from flopwatch.render.document import Section
from flopwatch.report.records import Verdict


class Rank(NamedTuple):
    """What one rank of a stage does in a step."""

    matmul_flops: int
    """Recomputation is among them, and attention is counted in full, as `count` does."""
    communicated_bytes: int
    """The payloads of its collectives, and what it sends and receives along the pipeline."""
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the forecasts of one plan share."""

    target: str
    params: int
    blocks: int
    head_blocks: int
    """What the head counts as, where stages are balanced."""
    experts: int
    seq: int | None
    global_batch: int
    cluster: Cluster
    trainer: Trainer
    dtype: str
    """Of the products."""
    peak_flops: float
    """One GPU's in that dtype, of which MFU is a share."""
    usable_bytes: int
    fits_up_to: int
    """The allocated bytes that leave room for the context, the allocator and the communication library."""
    recipe: tuple[str, ...]
    notes: tuple[str, ...]
    is_adapted: bool
    """Some weights of the blocks are frozen, as under LoRA."""
    is_tied: bool
    """The head shares a weight with the embedding."""
    precision: str = ""
    optimizer: str = ""
    framework: str | None = None
    tokens: int | None = None
    """Of the whole run."""
    price: float | None = None
    """Of one GPU for one hour."""


def setup_of(model: Model, global_batch: int) -> Setup:
    work, cluster, dtype = model.work, model.times.cluster, Job(model, Layout(), global_batch).dtype
    assert model.room is not None
    return Setup(
        target=work.name,
        params=work.params,
        blocks=len(work.blocks),
        head_blocks=head_in_blocks(work) * model.trainer.balanced_stages,
        experts=work.experts,
        seq=work.tokens,
        global_batch=global_batch,
        cluster=cluster,
        trainer=model.trainer,
        dtype=dtype,
        peak_flops=model.times.peak(dtype),
        usable_bytes=model.room.usable_bytes,
        fits_up_to=max(model.room.fits_up_to - _buffers(model, cluster.gpus), 0),
        recipe=work.recipe,
        notes=work.notes,
        is_tied=not {*work.first.weights}.isdisjoint(work.last.weights),
        is_adapted=any(not each.is_trained for unit in work.blocks[:1] for each in unit.weights),
    )


@dataclass(frozen=True, kw_only=True, repr=False)
class Forecast(Shown):
    """One training step of one layout. Times are in seconds, and memory is that of the rank that needs most."""

    setup: Setup
    layout: Layout
    micro_batches: int
    compute: float
    """On the slowest stage, with the time that its GPU waits for the host."""
    launch_wait: float
    """That part of `compute`."""
    communication_by_axis: dict[str, float]
    """What no compute hides."""
    bubble: float
    optimizer: float
    samples_per_second: float
    tokens_per_second: float | None
    mfu: float
    memory: dict[str, int]
    """The allocated bytes at the peak, by part."""
    reserved_bytes: int
    verdict: Verdict
    worst_stage: int
    """Of the pipeline, from 0: the one whose memory this is."""
    errors: Errors
    """How far such forecasts were from published runs of this kind."""
    warnings: tuple[str, ...]
    """Where this run is outside what was checked."""
    _model: Model = field(compare=False)

    @property
    def ranks(self) -> tuple[Rank, ...]:
        """One for each stage of the pipeline. A search has no time for them, so they are worked out here."""
        job, ranks = Job(self._model, self.layout, self.setup.global_batch), {}
        for stage in self._model.stages(self.layout):
            spent = spent_by(job, stage)
            for index, memory in zip(stage.indices, memories_of(job, stage), strict=True):
                ranks[index] = Rank(round(2 * spent.macs), round(spent.sent), round(sum(memory.values())))
        return tuple(ranks[index] for index in range(self.layout.pp))

    @property
    def communication(self) -> float:
        return sum(self.communication_by_axis.values())

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.bubble + self.optimizer

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory.values())

    @property
    def fits(self) -> bool:
        return self.verdict == "fits"

    @property
    def chunks(self) -> list[int]:
        """The blocks of each chunk of the pipeline, in the model's order. Chunk i is on stage i % pp."""
        return chunk_sizes(self.setup.blocks, self.layout.pp * self.layout.vpp, self.setup.head_blocks)

    @property
    def days(self) -> float | None:
        """Of the whole run, where its tokens were given."""
        tokens, speed = self.setup.tokens, self.tokens_per_second
        return tokens / speed / 86400 if tokens and speed else None

    @property
    def cost(self) -> float | None:
        return self.days and self.setup.price and self.days * 24 * self.layout.gpus * self.setup.price

    def sections(self, top: int = TOP) -> list[Section]:
        return views.forecast_sections(self)

    def to_dict(self) -> dict[str, Any]:
        return views.setup_dict(self.setup) | {"forecasts": [views.forecast_dict(self)]}

    def _records(self) -> list[dict[str, Any]]:
        return [views.forecast_record(self, list(self.memory))]


class _Peak(NamedTuple):
    bytes: int
    stage: int
    memory: dict[str, float]


def forecast(model: Model, layout: Layout, global_batch: int, setup: Setup | None = None) -> Forecast:
    job = Job(model, layout, global_batch)
    return _forecast(model, job, setup or setup_of(model, global_batch), list(_peaks(model, job)))


def forecast_if_it_fits(model: Model, layout: Layout, setup: Setup) -> Forecast | None:
    job, peaks = Job(model, layout, setup.global_batch), []
    for peak in _peaks(model, job):
        if _verdict(model, layout, peak.bytes) != "fits":
            return None
        peaks.append(peak)
    return _forecast(model, job, setup, peaks)


def _peaks(model: Model, job: Job) -> Iterator[_Peak]:
    """Of stages that hold the same units, the earliest has most micro-batches in flight."""
    for stage in model.stages(job.layout):
        memory = next(iter(memories_of(job, stage)))
        yield _Peak(round(sum(memory.values())), stage.indices[0], memory)


def _forecast(model: Model, job: Job, setup: Setup, peaks: list[_Peak]) -> Forecast:
    layout, global_batch = job.layout, setup.global_batch
    stages = model.stages(layout)
    spent = [spent_by(job, stage) for stage in stages]
    slowest = max(spent, key=lambda each: each.busy)
    others = sum(each.busy * len(stage.indices) for each, stage in zip(spent, stages, strict=True)) - slowest.busy
    bubble = others / job.micro_batches / layout.vpp
    waits = {axis: slowest.waits[at] + max(each.once[at] for each in spent) for at, axis in enumerate(AXES)}
    optimizer = max(each.optimizer for each in spent)
    between = model.times.rate["step_seconds"]
    seconds = slowest.compute + between + sum(waits.values()) + bubble + optimizer
    peak, worst_stage, memory = max(peaks, key=lambda each: each.bytes)
    rate, tokens = model.times.rate, model.work.tokens
    assert model.room is not None
    verdict = _verdict(model, layout, peak)
    is_sharded = layout.gathers_weights and job.shards > 1
    reserved = round(peak * (1 + rate["allocator_share_sharded" if is_sharded else "allocator_share"]))
    return Forecast(
        setup=setup,
        layout=layout,
        micro_batches=job.micro_batches,
        compute=slowest.compute + between,
        launch_wait=slowest.launch_wait + between,
        communication_by_axis={axis: wait for axis, wait in waits.items() if wait},
        bubble=bubble,
        optimizer=optimizer,
        samples_per_second=global_batch / seconds,
        tokens_per_second=tokens and tokens * global_batch / seconds,
        mfu=model.work.model_flops * global_batch / seconds / layout.gpus / model.times.peak(job.dtype),
        memory={part: round(size) for part, size in memory.items() if size},
        # An allocator that runs out gives back what it has cached.
        reserved_bytes=max(peak, min(reserved, model.room.tight_up_to)) if verdict != "does not fit" else reserved,
        verdict=verdict,
        worst_stage=worst_stage,
        errors=errors_for(kind_of(layout)),
        warnings=warnings_for(layout, model.times, model.trainer, model.work, job.dtype),
        _model=model,
    )


def fits(model: Model, layout: Layout, global_batch: int) -> bool:
    """As its forecast would say, and sooner."""
    peaks = _peaks(model, Job(model, layout, global_batch))
    return all(_verdict(model, layout, peak.bytes) == "fits" for peak in peaks)


def _verdict(model: Model, layout: Layout, peak: int) -> Verdict:
    assert model.room is not None
    return model.room.verdict(peak + _buffers(model, layout.gpus))


def _buffers(model: Model, gpus: int) -> int:
    return round(model.times.rate["communication_buffer_bytes"]) * (gpus > 1)
