"""What one stage holds at its peak in a training step. Needs no torch."""

from __future__ import annotations

from collections.abc import Iterable

from flopwatch.planning.forecasts.job import Held, Job, Stage


def _in_flight(job: Job, index: int) -> float:
    """How many micro-batches' activations a stage holds at most."""
    pp, vpp = job.layout.pp, job.layout.vpp
    chunks = pp - index if vpp == 1 else 2 * (pp - index - 1) + (vpp - 1) * pp + 1
    return min(chunks, job.micro_batches * vpp) / vpp


def memories_of(job: Job, stage: Stage) -> Iterable[dict[str, float]]:
    """The bytes by part at the peak of each of its stages, the earliest first."""
    layout, trainer, work = job.layout, job.trainer, job.work
    parts = job.parts(stage)
    trained = sum(sum(held.trained) * members for held, members in parts)
    shard = sum(job.shard(held.trained) * members for held, members in parts)
    if layout.gathers_weights:
        frozen = sum(job.shard(held.frozen) * members for held, members in parts)
        weights = frozen + shard * (job.gradient_bytes if job.is_fsdp else job.weight_bytes)
    else:
        weights = trained * job.weight_bytes + sum(sum(held.frozen) * members for held, members in parts)
    updated = trained if layout.sharding == "ddp" else shard
    has_whole_gradients = layout.sharding in ("ddp", "zero1") or layout.pp > 1
    gradients = (trained if has_whole_gradients else shard) * job.gradient_bytes
    gradients *= not trainer.optimizer_in_backward
    state = updated * (job.master_bytes + job.gradient_bytes * job.update.state)
    # Gradients that nothing keeps between steps appear as backward goes.
    are_kept = job.micro_batches > 1 or bool(job.master_bytes) or (not layout.gathers_weights and job.shards > 1)

    activations = {unit: job.costs.activations(unit, job.division) for unit in stage.ends}
    kept = sum(
        job.costs.activations(unit, job.division, how).kept * members
        for unit, how, members in job.members(stage)
        if unit in stage.blocks and not trainer.offload_activations
    )
    before = activations[work.first].kept if work.first in activations else 0.0
    after = activations[work.last].kept if work.last in activations else 0.0
    outer = parts[-1][0]
    is_gathered = layout.gathers_weights and (job.shards > 1 or job.weight_bytes != job.gradient_bytes)
    regathers = is_gathered and layout.pp == 1
    always = job.whole(outer) if regathers else 0.0
    if is_gathered and not regathers:
        always = sum(job.whole(held) * members for held, members in parts)
    loose = regathers or are_kept or trainer.optimizer_in_backward
    """Whether a weight's gradient is a temporary, until it is added or reduced."""

    def moment(saved: float, done: float, logits: float, working: float, buffers: float) -> dict[str, float]:
        return {
            "parameters": weights,
            "gradients": gradients * (1.0 if are_kept else done),
            "optimizer_state": state,
            "activations": saved + working,
            "logits": logits,
            "buffers": always + buffers,
        }

    def gradient_of(held: Held) -> float:
        return (sum(held.trained) if regathers else held.largest * loose) * job.weight_bytes

    moments = []
    head = job.held(work.last) if work.last in activations else None
    head_gradient = gradient_of(head) if head and regathers else 0.0
    head_share = sum(head.trained) / trained if head and trained and not regathers else 0.0
    if head is not None:
        last = activations[work.last]
        ahead = job.whole(job.held(*stage.outer_blocks[-1:])) * regathers
        moments.append(moment(before + kept, 0.0, max(last.forward, last.backward), 0.0, ahead))
        logits = min(last.backward, job.costs.logits_bytes(job.division))
        moments.append(moment(before + kept, head_share, logits, 0.0, ahead + gradient_of(head)))
    for unit, is_first in zip(stage.outer_blocks, (True, False), strict=False):
        own, held = job.costs.activations(unit, job.division, layout.checkpointing), job.held(unit)
        # Its own weights and the next block's, and the gradients of the one before on their way.
        buffers = (2 * job.whole(held) + sum(held.trained) * job.reduced_bytes) * regathers
        buffers += gradient_of(held) + head_gradient
        saved = before + (0.0 if is_first else max(kept - own.kept, 0.0))
        done = 1.0 if is_first else head_share + sum(held.trained) / (trained or 1)
        moments.append(moment(saved, done, 0.0, max(own.forward, own.backward), buffers))
    if stage.ends:
        working = activations[stage.ends[0]].backward if work.first in activations else 0.0
        buffers = gradient_of(outer) + sum(outer.trained) * job.reduced_bytes * regathers
        moments.append(moment(0.0, 1.0, 0.0, working, buffers))
    peak = max(moments, key=lambda parts: sum(parts.values()))
    temporaries = (outer.largest if trainer.optimizer_in_backward else updated) * job.gradient_bytes
    update = moment(0.0, 1.0, 0.0, 0.0, temporaries * job.update.temporaries - always)
    for index in stage.indices:
        waiting = (_in_flight(job, index) - 1) * (before + kept + after * (layout.vpp == 1))
        own_peak = peak | {"activations": peak["activations"] + waiting}
        yield max(own_peak, update, key=lambda parts: sum(parts.values()))
