"""The forecast of one layout for training: its time by part, and its worst rank's memory. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from flopwatch.planning.forecasts.checked import Errors, errors_for, kind_of, warnings_for
from flopwatch.planning.forecasts.job import Job, Model
from flopwatch.planning.forecasts.layout import Layout
from flopwatch.planning.forecasts.step_memory import memories_of
from flopwatch.planning.forecasts.step_time import AXES, spent_by
from flopwatch.report.records import Verdict


class Rank(NamedTuple):
    """What one rank of a stage does in a step."""

    matmul_flops: int
    """Recomputation is among them, and attention is counted in full, as `count` does."""
    communicated_bytes: int
    """The payloads of its collectives, and what it sends and receives along the pipeline."""
    peak_bytes: int


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """One training step of one layout. Times are in seconds, and memory is that of the rank that needs most."""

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
    ranks: tuple[Rank, ...] = field(repr=False)
    """One for each stage of the pipeline."""
    errors: Errors
    """How far such forecasts were from published runs of this kind."""
    warnings: tuple[str, ...]
    """Where this run is outside what was checked."""
    days: float | None = None
    cost: float | None = None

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


def forecast(model: Model, layout: Layout, global_batch: int) -> Forecast:
    job = Job(model, layout, global_batch)
    stages = model.stages(layout)
    spent = [spent_by(job, stage) for stage in stages]
    slowest = max(spent, key=lambda each: each.busy)
    others = sum(each.busy * len(stage.indices) for each, stage in zip(spent, stages, strict=True)) - slowest.busy
    bubble = others / job.micro_batches / layout.vpp
    waits = dict(zip(AXES, slowest.waits, strict=True))
    waits["data"] += max(each.once for each in spent)
    optimizer = max(each.optimizer for each in spent)
    seconds = slowest.compute + sum(waits.values()) + bubble + optimizer
    ranks, memories = {}, []
    for stage, own in zip(stages, spent, strict=True):
        for index, memory in zip(stage.indices, memories_of(job, stage), strict=True):
            ranks[index] = Rank(round(2 * own.macs), round(own.sent), round(sum(memory.values())))
            memories.append((ranks[index].peak_bytes, memory))
    peak, memory = max(memories, key=lambda each: each[0])
    rate, tokens = model.times.rate, model.work.tokens
    assert model.room is not None
    verdict = _verdict(model, layout, peak)
    is_sharded = layout.gathers_weights and job.shards > 1
    reserved = round(peak * (1 + rate["allocator_share_sharded" if is_sharded else "allocator_share"]))
    return Forecast(
        layout=layout,
        micro_batches=job.micro_batches,
        compute=slowest.compute,
        launch_wait=slowest.launch_wait,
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
        ranks=tuple(ranks[index] for index in range(layout.pp)),
        errors=errors_for(kind_of(layout)),
        warnings=warnings_for(layout, model.times, model.trainer),
    )


def fits(model: Model, layout: Layout, global_batch: int) -> bool:
    """As its forecast would say, and sooner."""
    job = Job(model, layout, global_batch)
    peaks = (sum(next(iter(memories_of(job, stage))).values()) for stage in model.stages(layout))
    return all(_verdict(model, layout, round(peak)) == "fits" for peak in peaks)


def _verdict(model: Model, layout: Layout, peak: int) -> Verdict:
    assert model.room is not None
    return model.room.verdict(peak + round(model.times.rate["communication_buffer_bytes"]) * (layout.gpus > 1))
