"""Where a run is: which module and which phase the operator that runs now belongs to."""

from __future__ import annotations

import threading
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from flopwatch.capture.inventory import Inventory
from flopwatch.capture.observer import Observer, listeners_for
from flopwatch.report import paths
from flopwatch.report.call import Phase
from flopwatch.report.records import Place
from flopwatch.torch_internals import autograd
from flopwatch.torch_internals.autograd import (
    NO_BACKWARD,
    current_backward_pass,
    current_node,
    has_pack_hook,
    next_node_number,
    node_number,
)

_OUTSIDE: Place = ("", "forward")
_OPTIMIZER: Place = ("", "optimizer")


class _Thread:
    """One thread's open module calls, and which module made each of its autograd nodes."""

    __slots__ = ("first_nodes", "frames", "handed_over", "here", "makers", "next_node", "pinned")

    def __init__(self) -> None:
        self.here = _OUTSIDE
        self.frames: list[tuple[Place, str, int]] = []
        """For each open call: the place to return to, the module's path, and the backward pass that called it."""
        self.next_node = next_node_number()
        self.first_nodes = array("q", [-1])
        self.makers = [""]
        self.pinned: Place | None = None
        """While `here` is this very tuple, the running node has no say."""
        self.handed_over: int | None = None
        """The `id` of the last leaf whose gradient was complete."""

    def claim(self, first_node: int, path: str) -> None:
        """Nodes from this number on are made by `path`."""
        if self.first_nodes[-1] == first_node:
            self.makers[-1] = path
        else:
            self.first_nodes.append(first_node)
            self.makers.append(path)

    def move_to(self, place: Place) -> None:
        self.here = place
        self.next_node = number = next_node_number()
        if self.first_nodes[-1] == number:  # As `claim`, whose call would cost as much as all this.
            self.makers[-1] = place[0]
        else:
            self.first_nodes.append(number)
            self.makers.append(place[0])


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


class Position:
    """Follows module calls and optimizer steps. Backward work lands on the module that made the running node."""

    def __init__(self, inventory: Inventory, observers: tuple[Observer, ...]) -> None:
        self.inventory = inventory
        events = (Observer.other_module, Observer.before_move, Observer.after_move, Observer.before_gradient)
        self._listeners = {event: listeners_for(event, observers) for event in events}
        self._is_followed = bool(self._listeners[Observer.before_move] or self._listeners[Observer.after_move])
        self._ordinary_nodes: set[str] = set()
        self._outsiders: set[type] = set()
        """The classes of the modules that forward passes have called, and that are no members."""
        self._differentiating: set[str] = set()
        """The modules that take a gradient in their forward pass."""
        self.saw_compiled_backward = False
        self.is_away = False
        self._local = _PerThread()
        self._checkpoint_callers: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()

    @property
    def depth(self) -> int:
        """The number of open module calls."""
        return len(self._local.thread.frames)

    @property
    def open_calls(self) -> Sequence[object]:
        """This thread's, outermost first. It stays up to date."""
        return self._local.thread.frames

    @property
    def is_in_optimizer(self) -> bool:
        return self._local.thread.here is _OPTIMIZER

    def now(self, op: str = "") -> Place:
        thread = self._local.thread
        node = current_node()
        if node is None:
            thread.next_node = next_node_number()
            return thread.here
        if thread.frames or thread.here is not _OUTSIDE or next_node_number() != thread.next_node or has_pack_hook():
            return self._in_backward(thread, node, op)
        if node.name() in self._ordinary_nodes:  # Most of a backward pass.
            return thread.makers[bisect_right(thread.first_nodes, node_number(node)) - 1], "backward"
        if autograd.is_ordinary(node):
            self._ordinary_nodes.add(node.name())
        return self._in_backward(thread, node, op)

    def enter(self, module: nn.Module) -> bool:
        """Whether this is an outermost call. Each `enter` needs its `leave`, also after an exception."""
        if self._is_followed:
            self._tell(Observer.before_move)
        thread = self._local.thread
        inventory, frames, here = self.inventory, thread.frames, thread.here
        path = inventory.path_of.get(id(module))
        if path is None:
            self._tell(Observer.other_module, module)
            path = inventory.admit(module, here[0])
            if current_backward_pass() == NO_BACKWARD:
                self._outsiders.add(type(module))
        phase: Phase = "forward"
        backward_pass = current_backward_pass()
        if backward_pass != NO_BACKWARD:
            phase = "recompute" if here[1] == "recompute" or self._may_have_run(module, path) else "backward"
        else:
            if path != here[0] or (not (path or frames) and module is inventory.model):
                inventory.calls[path] = inventory.calls.get(path, 0) + 1
            if has_pack_hook() and is_grad_enabled() and (region := autograd.checkpoint_region()):
                self._checkpoint_callers.setdefault(region[0], here[0])
        is_outermost = not frames
        # An optimizer step that raised never says that it ended. Returning to the outside ends it.
        frames.append((_OUTSIDE if is_outermost else here, path, backward_pass))
        thread.move_to((path, phase))
        if self._is_followed:
            self._tell(Observer.after_move, 1)
        return is_outermost

    def leave(self) -> None:
        thread = self._local.thread
        if self._is_followed:
            self._move_to(thread.frames.pop()[0], -1)
        else:
            thread.move_to(thread.frames.pop()[0])

    def switch(self, relative_path: str, is_call: bool) -> None:
        """Move to a submodule whose code is inlined in the graph of the module that is being called."""
        if frames := self._local.thread.frames:
            path = paths.join(frames[-1][1], relative_path)
            self.inventory.calls[path] = self.inventory.calls.get(path, 0) + is_call
            self._move_to((path, self._local.thread.here[1]))

    def start_optimizer(self) -> None:
        if not self.depth:
            self._move_to(_OPTIMIZER)

    def end_optimizer(self) -> None:
        if not self.depth:
            self._move_to(_OUTSIDE)

    @contextmanager
    def working_for(self, path: str, ends_backward: bool = False) -> Iterator[None]:
        """The block's work belongs to that module, whichever one is running. `ends_backward`: after the last node."""
        thread = self._local.thread
        here, pinned, phase = thread.here, thread.pinned, self.now()[1]
        if ends_backward and phase != "optimizer":
            phase = "forward" if thread.frames and thread.frames[0][2] == NO_BACKWARD else "backward"
        thread.pinned = place = _OPTIMIZER if phase == "optimizer" else (path, phase)
        self._move_to(place)
        try:
            yield
        finally:
            thread.pinned = pinned
            self._move_to(here)

    @contextmanager
    def away(self) -> Iterator[None]:
        """The block is no part of the run. To a timer it lies between the two ends of one move."""
        self._tell(Observer.before_move)
        self.is_away = True
        try:
            yield
        finally:
            self.is_away = False
            self._tell(Observer.after_move, 0)

    def hand_over(self, leaf: Tensor | None) -> None:
        """The leaf has its gradient, and what else its node does is the root's work. None takes that back."""
        thread = self._local.thread
        if leaf is None:
            thread.handed_over = None
        else:
            self._tell(Observer.before_move)
            thread.handed_over = id(leaf)
            self._tell(Observer.after_move, 0)

    def _may_have_run(self, module: nn.Module, path: str) -> bool:
        """In a forward pass. One that only a backward calls, such as an adjoint method's, repeats nothing."""
        calls = self.inventory.calls
        ran_before_the_count = not calls and (self.inventory.model is not None or not self._outsiders)
        if type(module) in self._outsiders or ran_before_the_count:
            return True
        return id(module) in self.inventory.path_of and path in calls

    def _move_to(self, place: Place, levels: int = 0) -> None:
        self._tell(Observer.before_move)
        self._local.thread.move_to(place)
        self._tell(Observer.after_move, levels)

    def _tell(self, event: Callable[..., None], *news: Any) -> None:
        for listener in self._listeners[event]:
            listener(*news)

    def outside_optimizer(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """An optimizer's closure runs forward and backward inside the step."""

        def run(*args: Any, **kwargs: Any) -> Any:
            self.end_optimizer()
            result = closure(*args, **kwargs)
            self.start_optimizer()
            return result

        return run

    def _in_backward(self, thread: _Thread, node: autograd.Node, op: str) -> Place:
        name = node.name()
        frames = thread.frames
        inside_forward = bool(frames) and frames[0][2] == NO_BACKWARD
        region, is_second_run = autograd.checkpoint_region() or (None, False)
        if autograd.is_accumulator(node):
            self._tell(Observer.before_gradient, node.variable)
        elif autograd.is_compiled_backward(name):
            self.saw_compiled_backward = True

        called_by_node = bool(frames) and frames[-1][2] == current_backward_pass()
        if called_by_node or thread.here is thread.pinned:
            path = thread.here[0]
        elif is_second_run and region in self._checkpoint_callers:
            path = self._checkpoint_callers[region]
        elif autograd.is_accumulator(node):
            path = "" if id(node.variable) == thread.handed_over else self.inventory.owner_of(node.variable) or ""
        else:
            path = thread.makers[bisect_right(thread.first_nodes, node_number(node)) - 1]

        # Nodes made during backward (create_graph, a reentrant checkpoint) belong where their operator does.
        next_node = next_node_number()
        if next_node != thread.next_node:
            thread.claim(thread.next_node, path)
            thread.move_to(thread.here)

        if thread.here is _OPTIMIZER or thread.here is thread.pinned:  # The first is a step from a gradient hook.
            return thread.here
        if is_second_run or autograd.is_recomputing(name, op):
            return path, "recompute"
        if called_by_node:
            return thread.here
        if inside_forward:
            self._differentiating.add(thread.here[0])
            return path, "forward"
        # A gradient that a module takes is repeated work only if the module took it in its forward pass too.
        is_repeated = bool(frames) and thread.here[1] == "recompute" and thread.here[0] in self._differentiating
        return path, "recompute" if is_repeated or region is not None else "backward"
