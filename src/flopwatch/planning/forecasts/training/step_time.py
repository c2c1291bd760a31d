"""Where the time of one stage goes in a training step. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from flopwatch.planning.forecasts.times import Collective, Group
from flopwatch.planning.forecasts.training.job import Held, Job, Stage

AXES = ("data", "tensor", "context", "expert", "pipeline")

_Parts = list[tuple[Held, int]]


class Spent(NamedTuple):
    """By one stage in one step."""

    compute: float
    launch_wait: float
    waits: list[float]
    """For each of `AXES`, in its micro-batches."""
    once: list[float]
    """Likewise, for gradients and weights outside them."""
    optimizer: float
    macs: float
    sent: float

    @property
    def busy(self) -> float:
        return self.compute + sum(self.waits)


class _Passes(NamedTuple):
    """One micro-batch through a stage. After the seconds of each pass come the sums of both, as in `Cost`."""

    forward: float
    backward: float
    device: float
    tensor: float
    context: float
    expert: float
    macs: float
    sent: float


class _Traffic(NamedTuple):
    """Along one axis."""

    wait: float = 0.0
    """In each micro-batch."""
    once: float = 0.0
    """The wait outside them."""
    sent: float = 0.0
    """The bytes of the whole step."""
    copied: float = 0.0
    """The bytes that each micro-batch moves into and out of the collectives' buffers."""


class _Transfers(NamedTuple):
    """Of all a stage's weights, or of all its gradients."""

    seconds: float
    sent: float
    each: list[tuple[float, float]]
    """The seconds and the bytes of one of each part. The last part is all but the blocks."""


def spent_by(job: Job, stage: Stage) -> Spent:
    count, parts, bandwidth = job.micro_batches, job.parts(stage), job.times.bandwidth
    trained = sum(sum(held.trained) * members for held, members in parts)
    shard = sum(job.shard(held.trained) * members for held, members in parts)
    passes = _passes(job, stage)
    data, pipeline = _data_traffic(job, stage, parts, passes, trained), _pipeline_traffic(job, stage)
    copied = job.copied_gradient_bytes(stage)
    working = passes.forward + passes.backward - passes.tensor - passes.context - passes.expert
    return Spent(
        compute=count * working + (count * data.copied + _accumulated_bytes(job, trained, shard)) / bandwidth,
        launch_wait=count * max(working - passes.device, 0.0),
        waits=[count * each for each in (data.wait, passes.tensor, passes.context, passes.expert, pipeline.wait)],
        once=[data.once, job.times.collective("all-reduce", copied, Group(job.layout.tp)), 0.0, 0.0, pipeline.once],
        optimizer=_update_bytes(job, trained, shard) / bandwidth,
        macs=count * passes.macs,
        sent=count * passes.sent + data.sent + pipeline.sent + copied,
    )


def _passes(job: Job, stage: Stage) -> _Passes:
    forward = backward = device = tensor = context = expert = macs = sent = 0.0
    for unit, how, members in job.members(stage):
        costs = job.costs.passes(unit, job.division, how)
        forward += members * costs[0].seconds
        backward += members * costs[1].seconds
        for cost in costs:
            device += members * cost.device
            tensor += members * cost.tensor
            context += members * cost.context
            expert += members * cost.expert
            macs += members * cost.macs
            sent += members * cost.sent
    return _Passes(forward, backward, device, tensor, context, expert, macs, sent)


def _data_traffic(job: Job, stage: Stage, parts: _Parts, passes: _Passes, trained: float) -> _Traffic:
    layout, count, forward, backward = job.layout, job.micro_batches, passes.forward, passes.backward
    gathers, reductions = _transfers(job, parts, _gather), _transfers(job, parts, _reduce)
    # Nothing covers the first gather and the last reduction.
    first, last = max(gathers.each)[0], max(reductions.each)[0]
    last = min(last, reductions.each[0][0] + reductions.each[-1][0] / max(len(stage.ends), 1))
    if job.regathers:  # All but the blocks stay gathered from forward to backward.
        again, again_sent = gathers.seconds - gathers.each[-1][0], gathers.sent - gathers.each[-1][1]
        wait = first + _exposed(job, gathers.seconds - first, forward)
        gradients = trained * (job.weight_bytes + job.reduced_bytes) * (job.shards > 1)
        return _Traffic(
            wait=wait + _exposed(job, again + reductions.seconds, backward),
            once=last - _exposed(job, last, backward),
            sent=count * (gathers.sent + again_sent + reductions.sent),
            copied=2 * (gathers.sent + again_sent) + gradients,
        )
    wait = _exposed(job, reductions.seconds, backward) if job.reduces_each else 0.0
    once = last + _exposed(job, reductions.seconds - last, backward / layout.vpp) - wait
    sent = reductions.sent * (count if job.reduces_each else 1)
    if layout.sharding != "ddp":
        once += first + _exposed(job, gathers.seconds - first, forward / layout.vpp)
        sent += gathers.sent
    return _Traffic(wait, once, sent)


def _transfers(job: Job, parts: _Parts, transfer: Callable[[Job, Held], tuple[float, float]]) -> _Transfers:
    each, seconds, sent = [], 0.0, 0.0
    for held, members in parts:
        each.append(one := transfer(job, held))
        seconds, sent = seconds + members * one[0], sent + members * one[1]
    return _Transfers(seconds, sent, each)


def _gather(job: Job, held: Held) -> tuple[float, float]:
    """Its seconds and its bytes. Frozen weights travel only where they are sharded."""
    seconds = sent = 0.0
    for trained, frozen, group in zip(held.trained, held.frozen, job.groups, strict=True):
        size = (trained * job.weight_bytes + frozen * job.layout.gathers_weights) * (group.size > 1)
        seconds, sent = seconds + job.times.collective("all-gather", size, group), sent + size
    return seconds, sent


def _reduce(job: Job, held: Held) -> tuple[float, float]:
    kind: Collective = "all-reduce" if job.layout.sharding == "ddp" else "reduce-scatter"
    seconds = sent = 0.0
    for trained, group in zip(held.trained, job.groups, strict=True):
        size = trained * job.reduced_bytes * (group.size > 1)
        seconds, sent = seconds + job.times.collective(kind, size, group), sent + size
    if job.layout.replicas > 1:
        size = job.shard(held.trained) * job.reduced_bytes
        seconds, sent = seconds + job.times.collective("all-reduce", size, job.replicas), sent + size
    return seconds, sent


def _exposed(job: Job, traffic: float, cover: float) -> float:
    """What is left of a transfer beside that much compute. A hidden one still slows the kernels."""
    if not job.trainer.overlap_data:
        return traffic
    return traffic - min(traffic, cover) * (1 - job.times.rate["overlap_cost"])


def _pipeline_traffic(job: Job, stage: Stage) -> _Traffic:
    layout, times, rate = job.layout, job.times, job.times.rate
    if layout.pp == 1:
        return _Traffic()
    stream, messages = job.costs.stream_bytes(job.division), 2 * layout.vpp - len(stage.ends)
    per_node = times.cluster.gpus_per_node
    pair = Group(2, layout.gpus // layout.pp if layout.gpus <= per_node else per_node)
    # Without sequence parallelism each rank sends its part, and the receivers gather them.
    seconds = times.collective("send", stream / (1 if layout.sequence_parallel else layout.tp), pair)
    tied = job.tied_gradient_bytes(stage)
    return _Traffic(
        wait=messages * (seconds * (1 - rate["pipeline_overlap_share"]) + rate["host_seconds_per_collective"]),
        once=times.collective("all-reduce", tied, pair),
        sent=job.micro_batches * 2 * messages * stream + tied,
    )


def _accumulated_bytes(job: Job, trained: float, shard: float) -> float:
    """What a step moves to add up its micro-batches' gradients: it reads the new one, and reads and writes the sum."""
    added = (shard if job.reduces_each else trained) * (job.weight_bytes + 2 * job.gradient_bytes)
    if job.trainer.fused_kernels and not job.reduces_each:  # A fused product adds to the sum as it writes.
        added *= job.times.rate["product_traffic_share"]
    return added * (job.micro_batches if job.master_bytes else job.micro_batches - 1)


def _update_bytes(job: Job, trained: float, shard: float) -> float:
    updated = trained if job.layout.sharding == "ddp" else shard
    clipping = 3  # It reads the gradients for their norm, and reads and writes them to scale them.
    moved = updated * job.gradient_bytes * (job.update.traffic + clipping)
    if job.master_bytes:  # The master is copied into the weights, and the gradients are cleared.
        moved += updated * (job.master_bytes + job.weight_bytes) + trained * job.gradient_bytes
    return moved
