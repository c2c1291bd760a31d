"""A Session: one watched run, with everything that is switched on for it, and the Report that comes of it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import torch
from torch import nn
from torch.fx import GraphModule
from torch.optim import Optimizer

from flopwatch.capture import bypasses, data_parallel
from flopwatch.capture.events import (
    BACKWARD,
    EAGER,
    FUNCTION_CALL,
    MODULE_CALL,
    NEW_SUBMODULE,
    OPTIMIZER_STEP,
    TO_NUMPY,
    Proceed,
    nested,
)
from flopwatch.capture.graphs import Graphs
from flopwatch.capture.interrupts import Scope
from flopwatch.capture.inventory import Inventory
from flopwatch.capture.loading import LOADING
from flopwatch.capture.observer import Observer, listeners_for
from flopwatch.capture.patches import Shared
from flopwatch.capture.position import Position
from flopwatch.capture.recorder import muted, recorder_for
from flopwatch.capture.shapes import shapes_in
from flopwatch.capture.threads import OtherThreads
from flopwatch.errors import InputError
from flopwatch.hardware.tf32 import tf32_uses
from flopwatch.report.call import Call
from flopwatch.report.records import Attention, Hardware, Row, Run
from flopwatch.report.report import Report, with_notes
from flopwatch.rules.table import builtin_rules
from flopwatch.rules.tally import Entry, Tally
from flopwatch.torch_internals.dispatch import is_active, resync_modes, without_modes
from flopwatch.torch_internals.sharding import is_distributed

builtin_rules()  # Loaded now, and not inside the first operator of a run.

_COMPILED_BACKWARD = "its forward pass ran compiled, before counting began; run both passes inside the Counter"
_OTHER_THREADS = "its replicas run on other threads; count the module inside it"
_SPECIAL_MODULES = (GraphModule, nn.DataParallel)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to count. The fields are the keywords of `flopwatch.count`, which describes them."""

    backward: bool | Callable[[Any], torch.Tensor] = False
    optimizer: Optimizer | str | None = None
    attention: Attention = "dense"
    weight_free: bool = False
    memory: bool = False
    strict: bool = False
    hardware: Hardware | None = None
    precision: str | None = None
    """A key of `PRECISIONS`."""
    accumulate: int = 1
    optimizer_in_backward: bool = False
    says_recipe: bool = False
    """The model has been changed by a recipe, so the report is to describe the step too."""

    def __post_init__(self) -> None:
        if self.attention not in get_args(Attention):
            raise InputError(f'attention must be "dense" or "masked", not {self.attention!r}.')
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise InputError(f"accumulate takes a whole number of batches, 1 or more, not {self.accumulate!r:.80}.")

    @property
    def trains(self) -> bool:
        return bool(self.backward) or self.optimizer is not None or self.accumulate > 1


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Autograd numbers its nodes per thread, so a backward on a device's own thread would confuse them.
        self.runs_backward = Shared(lambda: torch.autograd.set_multithreading_enabled(False))


_this_thread = _ThisThread()


class Session(Scope):
    """Watches what this thread runs inside `with session:`, which can be entered again to go on.

    It neither warns nor puts state back. With the `inventory` of a session before it, it counts nothing: it only
    follows those modules, under those names, and operators and compiled code run as they always do.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        options: Options = Options(),
        observers: Iterable[Observer] = (),
        *,
        inventory: Inventory | None = None,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, or left out, not {type(model).__name__}.")
        self.options = options
        self.tally = Tally()
        self._observers = observers = tuple(observers)
        self._counts = inventory is None
        self.inventory = inventory or Inventory(model)
        self._position = Position(self.inventory, observers)
        self._recorder = recorder_for(self.tally, self._position, options.attention, observers)
        self._graphs = Graphs(self._position, self._recorder)
        self._run = Run(attention=options.attention, tf32=tf32_uses(), torch_version=str(torch.__version__))
        self._unseen, self._threads = self._recorder.unseen, OtherThreads(self._position, self._recorder)
        self._around_module = listeners_for(Observer.around_module, observers)
        self._outermost_call = listeners_for(Observer.outermost_call, observers)
        self._inner_call = listeners_for(Observer.inner_call, observers)
        self._around_loading = listeners_for(Observer.around_loading, observers)
        self._is_timed = not self._counts or bool(listeners_for(Observer.around_recording, observers))
        self._open_updates: list[bool] = []
        self.place = self._position.now
        """The module and the phase that an operator would belong to now."""

    def _set_up(self, undo: ExitStack) -> None:
        self._thread = threading.get_ident()
        undo.enter_context(_this_thread.runs_backward)
        listener = self._tell_of_module if self._around_module else self._call_module
        undo.enter_context(MODULE_CALL.listening(listener if self._counts else self._follow_module))
        undo.enter_context(OPTIMIZER_STEP.listening(self))
        around_backward = listeners_for(Observer.around_backward, self._observers)
        if is_distributed():
            around_backward += (partial(data_parallel.run_backward, self._position),)
            around_unit = (partial(data_parallel.run_for_unit, self._position),)
            for event in data_parallel.UNIT_WORK:
                undo.enter_context(event.listening(partial(self._run_inside, around_unit)))
        if around_backward:
            undo.enter_context(BACKWARD.listening(partial(self._run_inside, around_backward)))
        if self._is_timed or self._around_loading:
            undo.enter_context(LOADING.listening(self._load))
        if self._counts:
            masked = [bypasses.ATTENTION_CALLS] if self.options.attention == "masked" else []
            for patch in (EAGER, *bypasses.PATCHES, *masked):
                undo.enter_context(patch)
            undo.enter_context(NEW_SUBMODULE.listening(self.inventory.note_submodule))
            undo.enter_context(FUNCTION_CALL.listening(self._call_function))
            undo.enter_context(TO_NUMPY.listening(self._to_numpy))
            undo.callback(self._unseen.forget)
            self._graphs.start(undo)
            self._threads.start(undo)
            undo.enter_context(self._recorder)
        for observer in self._observers:
            observer.start(self, undo)

    @property
    def is_watching(self) -> bool:
        """Whether the calling code is part of the run. Inside an operator's kernel it is not."""
        return is_active(self._recorder) if self._counts else threading.get_ident() == self._thread

    @property
    def is_muted(self) -> bool:
        return bool(self._recorder.muted)

    @property
    def depth(self) -> int:
        """The number of open module calls."""
        return self._position.depth

    def rows(self, counts: Mapping[Entry, int] | None = None) -> list[Row]:
        """Of the whole tally, or of a part of its counts."""
        return self.tally.rows(counts, self.inventory.final_path if self.inventory.has_adopted_root else None)

    def report(self) -> Report:
        """What has been seen so far."""
        for observer in self._observers:
            observer.before_report()
        if self._position.saw_compiled_backward:
            call = Call("torch.compile::backward", facts={"uncounted": _COMPILED_BACKWARD})
            self.tally.counts[("", "backward"), self.tally.index_of(call)] = 1
        elsewhere = self._threads.finish()
        rows = self.rows()
        modules = Tally.modules(self.inventory.records(), rows)
        run = replace(self._run, model=modules[0].type)
        if (model := self.inventory.main) is not None:
            weight = next(model.parameters(), None)
            mode = "train" if getattr(model, "training", False) else "eval"
            run = replace(run, mode=mode, device="" if weight is None else str(weight.device))
        notes = [call.facts["note"] for call in self.tally.calls if "note" in call.facts]
        notes += self.inventory.notes
        report = with_notes(Report(rows=tuple(rows), modules=modules, run=run), *elsewhere, *notes, *self._graphs.notes)
        for observer in self._observers:
            report = observer.finish(report)
        return report

    def before_update(self, optimizer: Optimizer, closure: Proceed | None) -> Proceed | None:
        if not self.is_watching:
            return None
        # Steps nest: a wrapper calls the optimizer inside it, and a subclass its base class.
        self._open_updates.append(self._position.is_in_optimizer)
        self._position.start_optimizer()
        for observer in self._observers:
            observer.around_update(optimizer)
        if self._counts:
            self._unseen.before_update(optimizer)
        return closure and self._position.outside_optimizer(closure)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.is_watching:
            self._unseen.after_update(optimizer)
            for observer in self._observers:
                observer.around_update(optimizer)
            if not (self._open_updates and self._open_updates.pop()):
                self._position.end_optimizer()

    def _run_inside(self, listeners: tuple[Proceed, ...], proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_watching:
            proceed = nested(listeners, proceed)
        return proceed(*args, **kwargs)

    def _load(self, proceed: Callable[[], Any]) -> Any:
        if not self.is_watching:
            return proceed()
        # A timed loader runs at its own speed. Otherwise the snapshot still has to hear of what it writes.
        with self._position.away(), without_modes() if self._is_timed else muted():
            return nested(self._around_loading, proceed)()

    def _call_function(self, proceed: Proceed, kind: type, is_backward: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_watching or self.is_muted:
            return proceed(*args, **kwargs)
        proceed = partial(self._unseen.run_function, proceed, kind, is_backward)
        for around in reversed(listeners_for(Observer.around_function, self._observers)):
            proceed = partial(around, proceed, kind, is_backward)
        return proceed(*args, **kwargs)

    def _to_numpy(self, proceed: Proceed, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_watching and not self.is_muted:
            self._unseen.to_numpy(tensor)
        return proceed(tensor, *args, **kwargs)

    def _tell_of_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        listeners = (*self._around_module, self._call_module) if self.is_watching else (self._call_module,)
        return nested(listeners, proceed)(module, *args, **kwargs)

    def _follow_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in self.inventory.path_of or threading.get_ident() != self._thread or self._position.is_away:
            return proceed(module, *args, **kwargs)
        self._position.enter(module)
        try:
            return proceed(module, *args, **kwargs)
        finally:
            self._position.leave()

    def _call_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_active(self._recorder) or self._position.is_away:
            if threading.get_ident() != self._thread:
                return self._threads.call_module(proceed, module, *args, **kwargs)
            return proceed(module, *args, **kwargs)
        position = self._position
        is_outermost = position.enter(module)
        try:
            if is_outermost:
                resync_modes()
                self._recorder.accept_fake_mode()
                if self._unseen.unwritten and module is self.inventory.main:
                    self._unseen.accept_batch((args, kwargs))
                for tell in self._outermost_call:
                    tell(module, args, kwargs)
            elif kwargs:
                for tell in self._inner_call:
                    tell(module, args, kwargs)
            given = shapes_in((*args, *kwargs.values()) if kwargs else args)
            if not issubclass(type(module), _SPECIAL_MODULES):
                result = proceed(module, *args, **kwargs)
                if self._unseen.unwritten:
                    self._unseen.check_result(result)
            elif not isinstance(module, nn.DataParallel):
                with self._graphs.marked(module):
                    result = proceed(module, *args, **kwargs)
            else:
                if len(module.device_ids) > 1:
                    self._recorder.record(Call("nn.DataParallel", facts={"uncounted": _OTHER_THREADS}))
                result = proceed(module, *args, **kwargs)
            self.inventory.note_call(module, given, result)
            return result
        finally:
            position.leave()
