"""Where the time of one stage goes in a training step. Needs no torch."""

from __future__ import annotations

from typing import NamedTuple

from flopwatch.planning.forecasts.costs import Cost
from flopwatch.planning.forecasts.job import Held, Job, Stage
from flopwatch.planning.forecasts.times import Group

AXES = ("data", "tensor", "context", "expert", "pipeline")


class Spent(NamedTuple):
    """By one stage in one step."""

    compute: float
    launch_wait: float
    waits: list[float]
    """For each of `AXES`, in its micro-batches."""
    once: float
    """Waiting for gradients and weights outside them."""
    optimizer: float
    macs: float
    sent: float

    @property
    def busy(self) -> float:
        return self.compute + sum(self.waits)


def _gather(job: Job, held: Held, with_frozen: bool = True) -> tuple[float, float]:
    """Its seconds and its bytes."""
    seconds = sent = 0.0
    for trained, frozen, group in zip(held.trained, held.frozen, job.groups, strict=True):
        size = (trained * job.weight_bytes + frozen * with_frozen) * (group.size > 1)
        seconds, sent = seconds + job.times.collective("all-gather", size, group), sent + size
    return seconds, sent


def _reduce(job: Job, held: Held) -> tuple[float, float]:
    seconds = sent = 0.0
    for trained, group in zip(held.trained, job.groups, strict=True):
        size = trained * job.reduced_bytes * (group.size > 1)
        kind = "all-reduce" if job.layout.sharding == "ddp" else "reduce-scatter"
        seconds, sent = seconds + job.times.collective(kind, size, group), sent + size  # type: ignore[arg-type]
    if job.layout.replicas > 1:
        size = job.shard(held.trained) * job.reduced_bytes
        seconds, sent = seconds + job.times.collective("all-reduce", size, job.replicas), sent + size
    return seconds, sent


def _exposed(job: Job, traffic: float, cover: float) -> float:
    """What is left of a transfer beside that much compute. A hidden one still slows the kernels."""
    if not job.trainer.overlap_data:
        return traffic
    return traffic - min(traffic, cover) * (1 - job.times.rate["overlap_cost"])


def spent_by(job: Job, stage: Stage) -> Spent:
    layout, times, rate, count = job.layout, job.times, job.times.rate, job.micro_batches
    compute = launch_wait = macs = sent = forward = backward = 0.0
    waits = [0.0] * len(AXES)
    # In a pipeline, weights stay gathered and gradients are reduced once, since every micro-batch would wait.
    regathers = layout.gathers_weights and layout.pp == 1
    reduces_each = regathers or (layout.sharding == "zero2" and layout.pp == 1)
    for unit, how, members in job.members(stage):
        passes: tuple[Cost, Cost] = job.costs.passes(unit, job.division, how)
        for cost in passes:
            idle = cost.seconds - cost.device - cost.tensor - cost.context - cost.expert
            compute, launch_wait = compute + members * (cost.device + idle), launch_wait + members * idle
            waits[1] += members * cost.tensor
            waits[2] += members * cost.context
            waits[3] += members * cost.expert
            macs, sent = macs + members * cost.macs, sent + members * cost.sent
        forward, backward = forward + members * passes[0].seconds, backward + members * passes[1].seconds

    parts = job.parts(stage)
    gathers = [_gather(job, held, layout.gathers_weights) for held, _ in parts]
    reductions = [_reduce(job, held) for held, _ in parts]
    gathering, gathered, reducing, reduced = (
        sum(each[index] * members for each, (_, members) in zip(transfers, parts, strict=True))
        for transfers in (gathers, reductions)
        for index in (0, 1)
    )
    # Nothing covers the first gather and the last reduction.
    first, last = (max(each[0] for each in transfers) for transfers in (gathers, reductions))
    last = min(last, reductions[0][0] + reductions[-1][0] / max(len(stage.ends), 1))
    trained = sum(sum(held.trained) * members for held, members in parts)
    shard = sum(job.shard(held.trained) * members for held, members in parts)
    once = once_sent = 0.0
    if regathers:  # All but the blocks stay gathered from forward to backward.
        again, again_sent = gathering - gathers[-1][0], gathered - gathers[-1][1]
        waits[0] = first + _exposed(job, gathering - first, forward) + _exposed(job, again + reducing, backward)
        once, sent = last - _exposed(job, last, backward), sent + gathered + again_sent + reduced
        copied = 2 * (gathered + again_sent) + trained * (job.weight_bytes + job.reduced_bytes) * (job.shards > 1)
    else:
        copied = 0.0
        if reduces_each:
            waits[0], sent = _exposed(job, reducing, backward), sent + reduced
            once = last + _exposed(job, reducing - last, backward) - waits[0]
        else:
            once, once_sent = last + _exposed(job, reducing - last, backward / layout.vpp), reduced
        if layout.sharding != "ddp":
            once += first + _exposed(job, gathering - first, forward / layout.vpp)
            once_sent += gathered
    added = (shard if reduces_each else trained) * (2 * job.gradient_bytes + job.weight_bytes)
    # A fused product adds to the float32 gradient as it writes.
    added *= rate["product_traffic_share"] if job.trainer.fused_kernels and not reduces_each else 1.0
    additions = count if job.master_bytes else count - 1
    compute += (copied + added * additions / count) / times.bandwidth

    if layout.pp > 1:
        stream = job.costs.stream_bytes(job.division)
        messages = 2 * layout.vpp - len(stage.ends)
        stride = layout.gpus // layout.pp
        link = Group(2, stride if layout.gpus <= times.cluster.gpus_per_node else times.cluster.gpus_per_node)
        # Without sequence parallelism each rank sends its part, and the receivers gather them.
        seconds = times.collective("send", stream / (1 if layout.sequence_parallel else layout.tp), link)
        waits[4] = messages * (seconds * (1 - rate["pipeline_overlap_share"]) + rate["host_seconds_per_collective"])
        sent += 2 * messages * stream

    updated = trained if layout.sharding == "ddp" else shard
    # Besides the update: a norm for clipping, scaling by it, and clearing the gradients or copying the weights.
    moved = updated * (job.gradient_bytes * (job.update.traffic + 3) + job.master_bytes * 1.5)
    moved += trained * job.gradient_bytes * bool(job.master_bytes)
    return Spent(
        compute=count * compute,
        launch_wait=count * launch_wait,
        waits=[count * each for each in waits],
        once=once,
        optimizer=moved / times.bandwidth,
        macs=count * macs,
        sent=count * sent + once_sent + job.shared_gradient_bytes(stage),
    )
