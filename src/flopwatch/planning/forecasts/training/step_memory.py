"""What one stage holds at its peak in a training step. Needs no torch.

The peak is the highest of a few moments: in the head, in some of the blocks, in the first unit, and in the update.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from flopwatch.planning.forecasts.activations import Activations, Peak
from flopwatch.planning.forecasts.training.job import Held, Job, Stage
from flopwatch.planning.forecasts.work import Unit, Weight

_Moment = tuple[float, float, float, float]
"""The bytes of gradients, activations, logits and buffers. A plain tuple, since a search makes many."""


def memories_of(job: Job, stage: Stage) -> Iterator[dict[str, float]]:
    """The bytes by part at the peak of each of its stages, the earliest first."""
    step = _Step(job, stage)
    total = job.micro_batches * job.layout.vpp
    for index in stage.indices:
        # Gradients that nothing keeps between steps appear in the first backward, which frees one chunk's activations.
        most = _in_flight(job, index)
        later = most if step.keeps_gradients else min(most, total - 1)
        moments = [step.update]
        if later:
            moments.append(step.peak(later, has_gradients=True))
        if later < most:
            moments.append(step.peak(most, has_gradients=False))
        gradients, activations, logits, buffers = max(moments, key=sum)
        yield {
            "parameters": step.weights,
            "gradients": gradients,
            "optimizer_state": step.state,
            "activations": activations + step.given,
            "logits": logits,
            "buffers": buffers + step.buffers,
        }


def _in_flight(job: Job, index: int) -> int:
    """For how many micro-batches of one chunk a stage holds activations at most."""
    pp, vpp = job.layout.pp, job.layout.vpp
    chunks = pp - index if vpp == 1 else 2 * (pp - index - 1) + (vpp - 1) * pp + 1
    return min(chunks, job.micro_batches * vpp)


class _Sizes(NamedTuple):
    """Of weights that are gathered and reduced together, in bytes."""

    weights: float
    updated: float
    """The gradients of those that this rank updates."""
    gradients: float
    """As they last until the update."""
    copy: float
    """The gathered weights that kernels read."""
    arriving: float
    """The buffer that they are gathered into first."""
    leaving: float
    """The buffer that their gradients are reduced from."""


_NONE = _Sizes(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)


def _sizes(job: Job, held: Held, is_gathered: bool) -> _Sizes:
    layout, trained, shard = job.layout, sum(held.trained), job.shard(held.trained)
    whole = trained * job.weight_bytes + sum(held.frozen)
    updated = (trained if layout.sharding == "ddp" else shard) * job.gradient_bytes
    has_whole_gradients = layout.sharding in ("ddp", "zero1") or layout.pp > 1
    gradients = trained * job.gradient_bytes if has_whole_gradients else updated
    gradients *= not job.trainer.optimizer_in_backward
    if not is_gathered:
        return _Sizes(whole, updated, gradients, 0.0, 0.0, 0.0)
    weights = job.shard(held.frozen) + shard * job.weight_bytes
    if job.is_fsdp:  # Its shards have the dtype that the weights were built in.
        weights += shard * (job.gradient_bytes - job.weight_bytes) + job.shard(held.castable) * job.frozen_excess
    return _Sizes(weights, updated, gradients, whole, job.whole(held), trained * job.reduced_bytes)


class _Links(NamedTuple):
    """What torch.distributed.pipelining holds of the tensors between stages, in bytes."""

    buffers: float
    """To receive into, in both directions."""
    in_flight: float
    """For each micro-batch before its backward: its outputs, less the inputs that are in those buffers."""
    done: float
    """For each one after it: the gradients of its inputs."""


_NO_LINKS = _Links(0.0, 0.0, 0.0)


def _links(job: Job, stage: Stage) -> _Links:
    stream, work = job.costs.stream_bytes(job.division), job.work
    inputs, outputs = (job.layout.vpp - (end in stage.ends) for end in (work.first, work.last))
    reader = stage.places[0].block if stage.places else work.last
    kept = job.footprints.of(reader, job.division, job.layout.checkpointing if stage.places else "none").kept_input
    return _Links(job.micro_batches * (inputs + outputs) * stream, outputs * stream - inputs * kept, inputs * stream)


def _split_table(job: Job, stage: Stage) -> Weight | None:
    """An embedding whose gradient DTensor makes whole on every rank."""
    if job.layout.tp == 1 or not job.trainer.torch_native or job.work.first not in stage.ends:
        return None
    return next((each for each in job.work.first.weights if each.is_split and each.is_trained), None)


class _Step:
    """One micro-batch on one stage."""

    def __init__(self, job: Job, stage: Stage) -> None:
        layout, work = job.layout, job.work
        self._job, self._stage = job, stage
        self._is_gathered = layout.gathers_weights and (job.shards > 1 or job.weight_bytes != job.gradient_bytes)
        self._regathers = self._is_gathered and job.regathers
        self._blocks = {unit: _sizes(job, job.held(unit), self._is_gathered) for unit in stage.blocks}
        self._root = _sizes(job, job.held(*stage.ends), self._is_gathered)
        self._table = _split_table(job, stage)
        if self._table and not self._regathers and self._table not in work.last.weights:
            whole = self._root.gradients + self._table.numel * (1 - 1 / layout.tp) * job.gradient_bytes
            self._root = self._root._replace(gradients=whole * (not job.trainer.optimizer_in_backward))
        totals = list(self._root)
        for unit, count in stage.blocks.items():
            totals = [total + count * size for total, size in zip(totals, self._blocks[unit], strict=True)]
        self.weights, self._updated, self._gradients, copies = totals[:4]
        self._gathered = self._root.copy if self._regathers else copies
        self.state = self._updated * (job.master_bytes / job.gradient_bytes + job.update.state)

        ends = {unit: job.footprints.of(unit, job.division, "none", layout.pp > 1) for unit in stage.ends}
        self._first, self._last = ends.get(work.first), ends.get(work.last)
        self._kept = dict.fromkeys(stage.blocks, 0.0)
        for unit, how, members in job.members(stage):
            if unit in self._kept and not job.trainer.offload_activations:
                self._kept[unit] += job.footprints.of(unit, job.division, how).kept * members / stage.blocks[unit]
        self._before = self._first.kept if self._first else 0.0
        self._saved = self._before + sum(self._kept[unit] * count for unit, count in stage.blocks.items())
        self.given = job.footprints.given(job.division) if self._first else 0.0

        is_replicated = not layout.gathers_weights and job.shards > 1
        has_buckets = is_replicated and layout.sharding == "ddp" and job.trainer.torch_native
        self.keeps_gradients = bool(job.master_bytes) or (is_replicated and not has_buckets)
        self._links = _links(job, stage) if layout.pp > 1 and job.trainer.torch_native else _NO_LINKS
        self.buffers = self._gradients * has_buckets + self._links.buffers
        """Those that are always there."""
        self.update = self._in_update()
        self._peaks: dict[bool, _Moment] = {}

    def peak(self, chunks: int, has_gradients: bool) -> _Moment:
        """With so many in flight. `has_gradients`: an earlier backward has left them, or the trainer keeps them."""
        if has_gradients not in self._peaks:
            self._peaks[has_gradients] = max(self._moments(has_gradients), key=sum)
        gradients, activations, logits, buffers = self._peaks[has_gradients]
        vpp = self._job.layout.vpp
        each, waiting = self._saved + (self._last.kept if self._last and vpp == 1 else 0.0), chunks / vpp
        buffers += waiting * self._links.in_flight + (self._job.micro_batches - waiting) * self._links.done
        return gradients, activations + (waiting - 1) * each, logits, buffers

    def _moments(self, has_gradients: bool) -> Iterator[_Moment]:
        # FSDP takes a block's gradients when it has them all.
        collects = self._is_gathered or not (has_gradients or self._job.trainer.optimizer_in_backward)
        gradients = self._gradients * has_gradients
        if self._last:
            yield from self._in_head(self._last, gradients, collects)
            gradients += self._last.collected if collects else self._last.carried
        yield from self._in_blocks(gradients, collects, not has_gradients)
        gradients += (self._gradients - self._root.gradients) * (not has_gradients)
        if self._first:
            yield from self._in_first(self._first, gradients, collects, has_gradients)

    def _on_the_way(self, block: Unit | None) -> _Sizes:
        return self._blocks[block] if block is not None and self._regathers else _NONE

    def _in_head(self, last: Activations, gradients: float, collects: bool) -> Iterator[_Moment]:
        places = self._stage.places
        buffers = self._gathered + self._on_the_way(places[-1].block if places else None).arriving
        yield gradients, self._saved, last.forward, buffers
        job, peak = self._job, _peak(last, collects)
        yield gradients + peak.gradients, self._saved, peak.activations, buffers
        if job.layout.tp > 1 and job.trainer.torch_native and not job.trainer.fused_loss:
            # The backward of DTensor's cross-entropy holds three more such tensors at once.
            yield gradients, self._saved, last.kept + 3 * job.footprints.split_scores(job.division), buffers

    def _in_blocks(self, gradients: float, collects: bool, is_first_backward: bool) -> Iterator[_Moment]:
        job = self._job
        for block, previous, following, counts in self._stage.places:
            own = job.footprints.of(block, job.division, job.layout.checkpointing)
            saved, done = self._before, gradients
            for unit, before, after in counts:
                saved += self._kept[unit] * before
                done += self._blocks[unit].gradients * after * is_first_backward
            sizes, peak = self._on_the_way(block), _peak(own, collects)
            # The next block's weights arrive, while the gradients of the one before leave.
            passing = self._on_the_way(previous).arriving + self._on_the_way(following).leaving
            yield done + peak.gradients, saved + peak.activations, 0.0, self._gathered + sizes.copy + passing
            if following is None:
                held = self._gradients * (not is_first_backward)
                buffers = self._gathered + sizes.copy + sizes.arriving
                yield held, saved + own.forward, 0.0, buffers
                # Its weights are copied out before the buffer of the block before is freed.
                yield held, saved + own.kept_input, 0.0, buffers + self._on_the_way(previous).arriving

    def _in_first(self, first: Activations, gradients: float, collects: bool, has_gradients: bool) -> Iterator[_Moment]:
        places, root, peak = self._stage.places, self._root, _peak(first, collects)
        block = self._on_the_way(places[0].block if places else None)
        gradients += peak.gradients + (self._table.numel * self._job.weight_bytes if self._table else 0)
        yield gradients, peak.activations, 0.0, self._gathered + block.leaving
        if self._regathers:
            held = self._gradients * has_gradients
            yield held, first.kept, 0.0, root.copy + root.arriving + block.arriving
            # The root's gradients are copied into their buffer, and the last of them outlives its reduction.
            ends, size = self._job.held(*self._stage.ends), self._job.weight_bytes
            own = max(sum(ends.trained) * size, ends.largest * size + root.gradients)
            yield max(held, self._gradients - root.gradients) + own, 0.0, 0.0, root.leaving

    def _in_update(self) -> _Moment:
        job, gradients, updated = self._job, self._gradients, self._updated
        if job.trainer.optimizer_in_backward:
            gradients = updated = max(held.largest for held, _ in job.parts(self._stage)) * job.gradient_bytes
        elif self._is_gathered:
            gradients = updated
        return gradients, 0.0, 0.0, updated * job.update.temporaries + job.micro_batches * self._links.done


def _peak(activations: Activations, collects: bool) -> Peak:
    return activations.collecting if collects else activations.adding
