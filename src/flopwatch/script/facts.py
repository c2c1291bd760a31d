"""What a step of a script held, as far as that shows without counting it, and whether two steps did the same work."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.capture import Inventory
from flopwatch.state.batch import Batch
from flopwatch.state.padding import Padding
from flopwatch.timing.timers import ModuleTimer, OperatorTimer
from flopwatch.torch_internals.modules import own_parameters


class TopLevelCall(NamedTuple):
    module_type: str
    batch: Batch
    is_training: bool
    modes: tuple[object, ...]
    """Of gradients and of autocast."""

    @classmethod
    def of(cls, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TopLevelCall:
        batch = Batch.of(args, kwargs)
        device = batch.device.partition(":")[0] or "cpu"
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        modes = (torch.is_grad_enabled(), casts and torch.get_autocast_dtype(device))
        return cls(type(module).__name__, batch, getattr(module, "training", False), modes)


@dataclass
class StepFacts:
    calls: list[TopLevelCall] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    """The inputs of the first call, and of each first call after a backward pass."""
    padding: dict[int, Padding] = field(default_factory=dict)
    """Of the first call that has a mask, by the number of backward passes before it."""
    backward_passes: int = 0
    optimizers: list[str] = field(default_factory=list)
    is_compiled: bool = False
    notes: list[str] = field(default_factory=list)
    layer_calls: Counter[str] = field(default_factory=Counter)
    gradients: list[tuple[int, int]] = field(default_factory=list)
    """As a timer has them."""

    @property
    def calls_in_both_modes(self) -> bool:
        """A sign of an evaluation that runs with gradients on, and so is not told from training."""
        training = {call.module_type for call in self.calls if call.is_training}
        return any(not call.is_training and call.module_type in training for call in self.calls)

    def add_calls_seen_by(self, timer: OperatorTimer | ModuleTimer, inventory: Inventory) -> None:
        """Only layers with weights: one that is made anew in each step, such as a loss, has no lasting name."""
        layers = {inventory.path_of.get(id(module)) for _, module in inventory.members if own_parameters(module)}
        self.layer_calls = Counter({path: calls for path, calls in timer.module_calls.items() if path in layers})
        self.gradients = timer.gradients


def difference(counted: StepFacts, timed: StepFacts, is_first_step: bool) -> str | None:
    """What the timed step had, in words, if that is other work than the counted step's."""
    if len(timed.gradients) != len(counted.gradients):
        return f"another number of backward passes ({len(timed.gradients)}, not {len(counted.gradients)})"
    # Calls inside a compiled function are seen only while it is counted.
    if timed.calls or not timed.is_compiled:
        if [call.module_type for call in timed.calls] != [call.module_type for call in counted.calls]:
            return "other top-level module calls"
        if [call.batch for call in timed.calls] != [call.batch for call in counted.calls]:
            return "inputs of other shapes or dtypes"
        if timed.calls != counted.calls:
            return "another train, gradient or autocast mode"
        if timed.optimizers != counted.optimizers:
            return "other optimizer steps"
    if timed.is_compiled:
        return None
    if timed.layer_calls != counted.layer_calls:
        return "calls of other layers"
    if [leaves for leaves, _ in timed.gradients] != [leaves for leaves, _ in counted.gradients]:
        return "gradients for other weights"
    # A first step finds no gradients to add to, and its report says that it is special.
    if timed.gradients != counted.gradients and not is_first_step:
        return "another place in the accumulation of gradients"
    return None
