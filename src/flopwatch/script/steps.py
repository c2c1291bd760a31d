"""Where a script's steps begin and end: at its optimizers' steps, else at its backward passes, else at its calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from flopwatch.capture import Options
from flopwatch.script.measurement import MeasuredStep

_EVALUATION_INSIDE = "It holds calls without gradients between its first forward pass and its optimizer step."
_FORWARD_UNSEEN = "It starts with backward, since no module call showed its forward pass. Choose a later step."
_BY_HAND = (
    "its top-level module calls and their backward pass, and nothing between. No optimizer of torch.optim stepped, "
    "so the loss and any update of the weights are left out, and each pass of an accumulation is a step"
)


class StepsWithoutOptimizer:
    """A step is one round of top-level calls, which ends before a module is called again.

    Once a backward pass shows that the script trains, the steps are numbered anew, and each ends with backward.
    """

    def __init__(self, number: int, options: Options) -> None:
        self.measurement = MeasuredStep(number, options, "one round of top-level module calls, and nothing between")
        self.runs_backward = False
        self._calls: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._trained: WeakSet[nn.Module] = WeakSet()
        self._has_gradients = self._is_over = False

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        if torch.is_grad_enabled() and module not in self._trained:
            self._trained.update(module.modules())
        if not self.runs_backward:
            self._calls[module] = self._calls.get(module, 0) + 1
            self._is_over = self._calls[module] > self.measurement.step
        elif self._is_evaluation(module) and (self._is_over or not self._has_gradients):
            if not self._is_over:
                self.measurement.forget_step()  # A frozen part of the model ran for this evaluation.
            self.measurement.turns.forget_gap()
            return nullcontext()
        if self._is_over:
            self.measurement.next_step()
            self._has_gradients = self._is_over = False
        self._has_gradients |= torch.is_grad_enabled()
        self.measurement.add_call(module, args, kwargs)
        return self._measuring(module, is_whole=not self.runs_backward)

    def backward(self) -> AbstractContextManager[None]:
        if not self.runs_backward:
            if not self._trained:  # No module has run with gradients, so it is of no module's work.
                return nullcontext()
            self.runs_backward = True
            self.measurement.redefine(_BY_HAND, is_first_step=self.measurement.step == 1)
        self._is_over = True
        self.measurement.facts.backward_passes += 1
        return self._measuring(None, is_whole=True)

    def count_open_call(self, model: nn.Module) -> None:
        """A call of one of its methods began before anyone was looking."""
        self._calls[model] = max(self.measurement.step, 1)

    @contextmanager
    def _measuring(self, module: nn.Module | None, is_whole: bool) -> Iterator[None]:
        self.measurement.resume(module)
        try:
            yield
        except BaseException:
            self.measurement.forget_step()
            raise
        self.measurement.pause(is_whole)

    def _is_evaluation(self, module: nn.Module) -> bool:
        """A call without gradients of what is being trained. A teacher never has a call with them."""
        may_be = not torch.is_grad_enabled() and module in self._trained
        return may_be and any(weight.requires_grad for weight in module.parameters())


class TrainingSteps:
    """A step runs from its first forward pass to the step of the leading optimizer, and of those right after it."""

    def __init__(self, number: int, options: Options) -> None:
        self.measurement = MeasuredStep(number, options, "from its first forward pass to its optimizer step's end")
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.updates = 0
        self._leader: int | None = None
        self._updated: set[int] = set()
        self._is_over = True
        self._has_gradients = False
        self._has_visible_start = False

    @contextmanager
    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        """A counter must not stay on past a call without gradients: leaving `inference_mode` would switch it off."""
        measurement = self.measurement
        if torch.is_grad_enabled() or self._has_gradients:
            if measurement.is_running and self._is_evaluation(module):
                measurement.facts.notes.append(_EVALUATION_INSIDE)
        elif self._is_evaluation(module):
            if not self._is_over and not self._updated:
                measurement.forget_step()  # A frozen part of the model ran for this evaluation.
            measurement.turns.forget_gap()
            yield
            return
        self.go_on(module)
        measurement.add_call(module, args, kwargs)
        try:
            yield
        finally:
            if not self._has_gradients:
                measurement.pause()

    def backward_starts(self) -> None:
        if not self._has_gradients:
            is_first = self._is_over
            self.go_on(is_visible_start=False)
            self._has_gradients = True
            self.measurement.facts.notes += [_FORWARD_UNSEEN] if is_first else []
        self.measurement.facts.backward_passes += 1

    @contextmanager
    def update(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        # Its first weight tells an optimizer from others, also if the script makes it anew in each step.
        key = id(next((weight for group in optimizer.param_groups for weight in group["params"]), optimizer))
        if has_closure or not self.measurement.step:
            self.go_on()
        self.measurement.resume()
        try:
            yield
        except BaseException:
            self.start_again()
            raise
        self.measurement.facts.optimizers.append(type(optimizer).__name__)
        if self._leader is None or key in self._updated:
            self._leader = key
        self.updates += 1
        self._updated.add(key)
        self._is_over |= key == self._leader
        self._has_gradients = False
        self.measurement.pause(is_whole=self._is_over)
        if self._is_over and not self._has_visible_start:  # No module will say when the next step starts.
            self.go_on(is_visible_start=False)
            self._has_gradients = True

    def start_again(self) -> None:
        """The update did not happen, so the work before it was no step."""
        if not self._is_over:
            self.measurement.forget_step()
            self._updated.clear()
            self._has_gradients = False
            if not self._has_visible_start:
                self.go_on(is_visible_start=False)

    def go_on(self, module: nn.Module | None = None, is_visible_start: bool = True) -> None:
        if self._is_over:
            self.measurement.next_step()
            self._updated.clear()
            self._is_over = False
        self._has_visible_start |= is_visible_start
        self._has_gradients |= torch.is_grad_enabled()
        self.measurement.resume(module)

    def _is_evaluation(self, module: nn.Module) -> bool:
        """A call without gradients of what is being trained. A teacher is not, nor a generator on its critic's turn."""
        if torch.is_grad_enabled():
            return False
        own = {id(weight) for weight in module.parameters()}
        trains_it = [
            any(id(weight) in own for group in optimizer.param_groups for weight in group["params"])
            for optimizer in self.optimizers
        ]
        return any(trains_it) and (all(trains_it) or not getattr(module, "training", False))


class StepFinder:
    """Follows both kinds of step, until an optimizer's step shows that the script trains."""

    def __init__(self, number: int, options: Options, on_measured: Callable[[], None]) -> None:
        self._plain = StepsWithoutOptimizer(number, options)
        self._training = TrainingSteps(number, options)
        self._on_measured: Callable[[], None] | None = on_measured

    @property
    def trains(self) -> bool:
        return self._training.updates > 0

    @property
    def has_training_steps(self) -> bool:
        return self.trains or self._plain.runs_backward

    @property
    def measurement(self) -> MeasuredStep:
        return self._training.measurement if self.trains else self._plain.measurement

    def finish(self) -> None:
        for steps in (self._training, self._plain):
            steps.measurement.pause()
            steps.measurement.drop_stand_in()

    @contextmanager
    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        with self._working(), ExitStack() as stack:
            if self._training.optimizers:
                stack.enter_context(self._training.call(module, args, kwargs))
            if self._may_lack_optimizer():
                stack.enter_context(self._plain.call(module, args, kwargs))
            self._tell_if_measured()
            yield

    @contextmanager
    def backward(self, accumulates: bool) -> Iterator[None]:
        """`torch.autograd.grad` does not accumulate."""
        with self._working(), ExitStack() as stack:
            if self._training.optimizers and accumulates:
                self._training.backward_starts()
            if self._may_lack_optimizer():
                stack.enter_context(self._plain.backward())
            yield

    @contextmanager
    def update(self, optimizer: Optimizer, has_closure: bool) -> Iterator[None]:
        self._tell_if_measured()
        with self._working(), self._training.update(optimizer, has_closure):
            yield

    @contextmanager
    def scaled_update(self) -> Iterator[None]:
        """A GradScaler skips the optimizer's step when a gradient overflowed."""
        updates = self._training.updates
        yield
        if self._training.updates == updates:
            self._training.start_again()

    @contextmanager
    def waiting(self) -> Iterator[bool]:
        """For a batch. It gives whether a session is running, which then leaves the loader's work out."""
        training, plain = self._training.measurement, self._plain.measurement
        with training.turns.waiting(), plain.turns.waiting():
            yield training.is_running or plain.is_running

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self._training.optimizers.add(optimizer)

    def model_found(self, model: nn.Module) -> None:
        self._plain.count_open_call(model)
        for steps in (self._training, self._plain):
            steps.measurement.models.add(model)

    def compiled_code_starts(self, is_top_level: bool, runs_compiled: bool) -> None:
        self._training.measurement.drop_stand_in()
        if is_top_level and self._training.optimizers and torch.is_grad_enabled():
            with self._working():
                self._training.go_on()
            self._tell_if_measured()
        for steps in (self._training, self._plain):
            steps.measurement.facts.is_compiled |= runs_compiled and steps.measurement.is_running

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._training.measurement.turns.working(), self._plain.measurement.turns.working():
            yield

    def _may_lack_optimizer(self) -> bool:
        return not self.trains and not self._training.measurement.is_running

    def _tell_if_measured(self) -> None:
        # While an optimizer has yet to step, the calls so far may be an evaluation or an accumulation.
        is_certain = self.trains or not self._training.optimizers
        is_done = self._on_measured is not None and self.measurement.is_done and self.measurement.turns.is_settled
        if self._on_measured is not None and is_certain and is_done:
            on_measured, self._on_measured = self._on_measured, None
            on_measured()
