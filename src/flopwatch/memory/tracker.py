"""The observer that finds a run's peak memory, and its record of the storages that are alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from flopwatch.capture import Event, Observer, Proceed, Session
from flopwatch.memory.blocks import BEFORE_THE_RUN, Block, Kind, largest
from flopwatch.memory.curve import Curve
from flopwatch.memory.packed import PackedWeights
from flopwatch.memory.parts import PART_OF_PHASE, Parts
from flopwatch.report.call import Phase
from flopwatch.report.records import PARTS, Memory, Part
from flopwatch.report.report import Report, with_notes
from flopwatch.state.update import weight_behind
from flopwatch.state.walker import tensors_of
from flopwatch.torch_internals import autograd
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, fake_mode, flat_tensors
from flopwatch.torch_internals.modules import own_buffers, own_parameters
from flopwatch.torch_internals.sharding import has_unchecked_peak, is_data_parallel, managed_weights
from flopwatch.torch_internals.tensors import inner_tensors, key_of_storage

_OLD_FSDP2 = "Before torch 2.13, the peak under FSDP2 may be too high: by up to half with 2.8, in tests on a CPU."
_NO_LOSS = (
    "This step takes no cross-entropy of its logits. Training with one holds up to three more float32 tensors of "
    "their size, so return that loss from the model to see the true peak."
)
_RISE_BETWEEN_CHECKS = 1.01


class LiveStorages:
    """It refers to storages weakly. Its size follows the number of live storages, not the length of the run."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self._from_before = 0
        """The bytes that the run began with. Storages met late add to it, which lifts the whole curve."""
        self._level = 0
        self._parts_before, self._parts = dict.fromkeys(PARTS, 0), dict.fromkeys(PARTS, 0)
        """The two figures above, by part."""
        self._peak = 0
        self._checked_peak = 0
        """The most bytes that a check of every storage's size has found."""
        self._now = self._peak_time = 0
        self._freed_since_peak: list[Block] = []
        self._curve = Curve()

    def levels(self) -> tuple[int, int]:
        """The bytes that the run began with, as far as they are known yet, and how many more are alive now."""
        return self._from_before, self._level

    def add(
        self, storage: torch.UntypedStorage, kind: Kind, module: str, is_new: bool, part: Part | None = None
    ) -> Block:
        key, size, part = key_of_storage(storage), storage.nbytes(), part or kind
        born = self._now + 1 if is_new else BEFORE_THE_RUN
        finalizer = weakref.ref(storage, lambda _: self._free(key))
        block = self.blocks[key] = Block(size, kind, part, module, born, finalizer)
        if is_new:
            self._level += size
            self._parts[part] += size
        else:
            self._from_before += size
            self._parts_before[part] += size
        return block

    def add_tensor(
        self, tensor: torch.Tensor, kind: Kind, module: str, op: str = "", part: Part | None = None
    ) -> Block:
        """With no `op`, it was there before the run."""
        block = self.add(tensor.untyped_storage(), kind, module, bool(op), part)
        block.op, block.dtype = op, tensor.dtype
        if not tensor.is_nested:
            block.shape = tensor.shape
        return block

    def relabel(self, block: Block, part: Part) -> None:
        """For all of its life, also if that is over."""
        old, size, block.part = block.part, block.size, part
        if old == part:
            return
        is_from_before = block.born == BEFORE_THE_RUN
        if is_from_before:
            self._parts_before[old] -= size
            self._parts_before[part] += size
        else:
            self._curve.move(size, old, part, block.born, self._now if block.last_seen is None else block.last_seen)
        if block.last_seen is None and not is_from_before:
            self._parts[old] -= size
            self._parts[part] += size

    def correct(self, block: Block, kind: Kind, module: str) -> None:
        block.kind, block.module = kind, module
        self.relabel(block, kind)

    def check_size(self, storage: torch.UntypedStorage) -> None:
        block = self.blocks.get(key_of_storage(storage))
        if block is not None and block.size != storage.nbytes():
            self._free(key_of_storage(storage))
            resized = self.add(storage, block.kind, block.module, is_new=True, part=block.part)
            resized.op, resized.shape, resized.dtype = block.op, block.shape, block.dtype

    def tick(self, phase: Phase) -> None:
        """An operator has run. Its arguments and its results are alive together."""
        if self._level > self._peak and self._from_before + self._level > _RISE_BETWEEN_CHECKS * self._checked_peak:
            self._check_sizes()
        self._now += 1
        self._curve.add(phase, self._level, self._now, self._parts)
        if self._level > self._peak:
            self._peak, self._peak_time = self._level, self._now
            self._freed_since_peak = []

    def memory(self, final_path: Callable[[str], str]) -> Memory:
        by_kind: dict[str, int] = {}
        by_part = dict.fromkeys(PARTS, 0)
        by_module: dict[str, int] = {}
        blocks = [*self.blocks.values(), *self._freed_since_peak]
        blocks = [block for block in blocks if block.born <= self._peak_time and block.size]
        for block in blocks:
            by_kind[block.kind] = by_kind.get(block.kind, 0) + block.size
            by_part[block.part] += block.size
            path = final_path(block.module)
            by_module[path] = by_module.get(path, 0) + block.size
        points = self._curve.points
        start: tuple[Phase, int] = (points[0].phase if points else "forward", self._from_before)
        curves = {
            part: (before, *(before + point.parts[part] for point in points))
            for part, before in self._parts_before.items()
        }
        return Memory(
            **by_kind,  # type: ignore[arg-type]
            by_module=by_module,
            curve=(start, *((point.phase, self._from_before + point.level) for point in points)),
            by_part=by_part,
            curve_by_part={part: levels for part, levels in curves.items() if any(levels)},
            largest=largest(blocks, final_path),
        )

    def close(self) -> None:
        for block in [*self.blocks.values()]:
            block.finalizer = None

    def _check_sizes(self) -> None:
        """An extension can empty a storage unseen. Looking at each new peak would take quadratic time."""
        for block in [*self.blocks.values()]:
            if block.finalizer is not None and (storage := block.finalizer()) is not None:
                self.check_size(storage)
        self._checked_peak = max(self._checked_peak, self._from_before + self._level)

    def _free(self, key: int) -> None:
        block = self.blocks.pop(key)
        block.finalizer, block.last_seen = None, self._now
        self._level -= block.size
        self._parts[block.part] -= block.size
        if block.born <= self._peak_time:
            self._freed_since_peak.append(block)


_RESIZE = Event(
    "torch",
    "UntypedStorage.resize_",
    during="`memory=True`",
    why="FSDP frees and refills its gathered weights this way, with no operator.",
)


class MemoryTracker(Observer):
    """It sees what operators, modules and optimizers use. Inputs and state that are not named here are found on use."""

    def __init__(self, inputs: Any = (), optimizer: Optimizer | None = None) -> None:
        self._live = LiveStorages()
        self._packed = PackedWeights()
        self._parts = Parts(self._live.relabel)
        self._known = (inputs, optimizer)
        self._members = 0
        self._wrappers: list[tuple[str, nn.Module]] = []
        self._searched_for_wrappers = 0
        self._fake_mode = fake_mode()

    def start(self, session: Session, undo: ExitStack) -> None:
        self._session, self._inventory, self._place = session, session.inventory, session.place
        (inputs, optimizer), self._known = self._known, ((), None)
        undo.callback(self._live.close)
        self._meet_members()
        self._meet_managed()
        self._meet(tensors_of(inputs), "other", "")
        self._meet(tensors_of(inputs, in_objects=True), None, "")
        if optimizer is not None:
            self.around_update(optimizer)
        undo.enter_context(_RESIZE.listening(self._resize))

    def finish(self, report: Report) -> Report:
        self._parts.end_pass()
        self._members = 0  # Once more, for gradients and for the weights that lazy modules made.
        self._meet_members(only_label=True)
        self._meet_managed(only_label=True)
        if any(has_unchecked_peak(wrapper) for _, wrapper in self._wrappers):
            report = with_notes(report, _OLD_FSDP2)
        if self._parts.lacks_loss:
            report = with_notes(report, _NO_LOSS)
        return replace(report, memory=self._live.memory(self._inventory.final_path))

    def around_update(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for updated in group["params"]:
                weight = weight_behind(updated)
                owner = self._inventory.owner_of(weight) or ""
                self._meet_weights([weight], owner)
                if updated is not weight:  # A master copy.
                    self._meet([updated], "optimizer_state", owner)
                    self._meet([updated.grad], "gradients", owner)
                self._meet(tensors_of(optimizer.state.get(updated)), "optimizer_state", owner)

    def around_operator(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        live = self._live
        if fake_mode() is not self._fake_mode or operator.name.startswith("profiler::"):
            return proceed(operator, args, kwargs)
        if self._members != len(self._inventory.members):
            self._meet_members()
        module, phase = self._place(operator.name)
        is_literal = operator.name == "aten::lift_fresh"  # Its argument was made just now, from Python's numbers.
        tensors = [] if is_literal else _plain(flat_tensors((args, tuple(kwargs.values()))))
        given = [tensor.untyped_storage() for tensor in tensors]
        sources = [
            live.blocks.get(key_of_storage(storage)) or live.add_tensor(tensor, "other", module)
            for tensor, storage in zip(tensors, given, strict=True)
        ]

        result = proceed(operator, args, kwargs)

        for storage in given:  # Not every operator that resizes an argument declares it, or returns it.
            live.check_size(storage)
        kind: Kind = "activations" if phase in ("forward", "recompute") else "other"
        made = []
        for tensor in _plain(flat_tensors(result)):
            if key_of_storage(storage := tensor.untyped_storage()) not in live.blocks:
                made.append(live.add_tensor(tensor, kind, module, operator.name, PART_OF_PHASE[phase]))
            elif operator.written:
                live.check_size(storage)
        if made:
            self._parts.follow(operator.name, phase, sources, made)
        node = autograd.current_node()
        if node is not None and phase != "optimizer" and autograd.is_accumulator(node):
            self._meet(flat_tensors(result), "gradients", module)
        live.tick(phase)
        return result

    def _meet(self, tensors: Iterable[Any], kind: Kind | None, module: str, only_label: bool = False) -> None:
        """A storage that no operator has made was there before the run. With no `kind`, a known one stays as it is."""
        for tensor in _plain(tensors):
            block = self._live.blocks.get(key_of_storage(tensor.untyped_storage()))
            if block is None:
                if not only_label:
                    self._live.add_tensor(tensor, kind or "other", module)
            elif kind is not None and block.kind != "parameters":
                self._live.correct(block, kind, module)

    def _meet_members(self, only_label: bool = False) -> None:
        members = self._inventory.members
        for path, module in members[self._members :]:
            self._meet_weights(own_parameters(module).values(), path, only_label)
            self._meet(self._packed.tensors_of(module), "parameters", path, only_label)
            if not only_label:
                self._meet(own_buffers(module).values(), None, path)
        self._members = len(members)

    def _meet_weights(self, weights: Iterable[torch.Tensor | None], path: str, only_label: bool = False) -> None:
        for weight in weights:
            if weight is not None:
                self._meet([weight], "parameters", path, only_label)
                self._meet([weight.grad if weight.is_leaf else None], "gradients", path, only_label)

    def _meet_managed(self, only_label: bool = False) -> None:
        """A module holds either its shard or a gathered copy. Both count, and only the shard as a parameter."""
        inventory = self._inventory
        new, self._searched_for_wrappers = inventory.members[self._searched_for_wrappers :], len(inventory.members)
        self._wrappers += [(path, module) for path, module in new if is_data_parallel(module)]
        for path, wrapper in self._wrappers:
            for module, shards, copies in managed_weights(wrapper):
                owner = inventory.path_of.get(id(module), path)
                self._meet(shards, "parameters", owner, only_label)
                self._meet(copies, None, owner, only_label)
                for copy in _plain(copies):
                    if (block := self._live.blocks.get(key_of_storage(copy.untyped_storage()))) is not None:
                        self._live.correct(block, "other", owner)

    def _resize(self, proceed: Proceed, storage: torch.UntypedStorage, size: int) -> Any:
        live, key = self._live, key_of_storage(storage)
        is_ours = self._session.is_watching and fake_mode() is self._fake_mode
        if is_ours:
            module, phase = self._place()
            if key not in live.blocks:  # At its old size: met later, the new one would count from the run's start.
                live.add(storage, "other", module, is_new=False)
            if live.blocks[key].kind != "other":
                self._meet_managed(only_label=True)
        result = proceed(storage, size)
        live.check_size(storage)
        if is_ours and size:
            live.tick(phase)
        return result


def _plain(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """Those that have a storage, and the ones inside the others."""
    present = (tensor for tensor in tensors if tensor is not None and not is_lazy(tensor))
    return [inner for tensor in present for inner in inner_tensors(tensor)]
