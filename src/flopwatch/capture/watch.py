"""One watched stretch of code: everything that is switched on for it, and the Report that comes of it."""

from __future__ import annotations

import threading
import warnings
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, get_args

import torch
from torch import nn

from flopwatch.capture import run_facts
from flopwatch.capture.attribution.graphs import GRAPH_MODULES, Graphs
from flopwatch.capture.attribution.inventory import Inventory
from flopwatch.capture.attribution.module_calls import Proceed, around_module_calls, following_optimizers
from flopwatch.capture.attribution.position import Position
from flopwatch.capture.patching import Shared
from flopwatch.capture.recording.bypasses import watching_attention_calls, watching_bypasses
from flopwatch.capture.recording.recorder import Recorder
from flopwatch.capture.recording.replay import LinearReplay
from flopwatch.capture.recording.rows import rows_of
from flopwatch.errors import InputError, UncountedError, UncountedWarning
from flopwatch.report.records import Attention, Row, Run
from flopwatch.report.report import Report
from flopwatch.rules.call import Call
from flopwatch.torch_internals.compiler import running_eagerly
from flopwatch.torch_internals.dispatch import is_active, resync_modes

eager = Shared(running_eagerly)
_bypasses = Shared(watching_bypasses)
_attention_calls = Shared(watching_attention_calls)
_COMPILED_BACKWARD = "its forward pass ran compiled, before counting began; run both passes inside the Counter"
_OTHER_THREADS = "its replicas run on other threads; count the module inside it"
_ELSEWHERE = "Part of the model also ran on another thread meanwhile. That work is not in this report."
_SPECIAL_MODULES = (*GRAPH_MODULES, nn.DataParallel)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Autograd numbers its nodes per thread, so a backward on a device's own thread would confuse them.
        self.runs_backward = Shared(lambda: torch.autograd.set_multithreading_enabled(False))


_this_thread = _ThisThread()


class Watch:
    """The engine under `Counter`, `count` and everything else that counts. It neither warns nor restores state."""

    def __init__(self, model: nn.Module | None = None, attention: Attention = "dense") -> None:
        if attention not in get_args(Attention):
            raise InputError(f'attention must be "dense" or "masked", not {attention!r}.')
        if model is not None and not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, or left out, not {type(model).__name__}.")
        self.inventory = Inventory(model)
        self.position = Position(self.inventory)
        self.recorder = Recorder(self.position, attention)
        self.run = Run(attention=attention, tf32=run_facts.tf32_uses(), torch_version=str(torch.__version__))
        self._linears = LinearReplay()
        self._graphs: Graphs | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Watch:
        self._thread = threading.get_ident()
        with ExitStack() as stack:
            stack.enter_context(eager)
            stack.enter_context(_bypasses)
            if self.run.attention == "masked":
                stack.enter_context(_attention_calls)
            stack.enter_context(_this_thread.runs_backward)
            stack.enter_context(around_module_calls(self._call_module))
            stack.enter_context(following_optimizers(self.position, lambda: is_active(self.recorder)))
            stack.enter_context(self.recorder)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def report(self) -> Report:
        """What has been seen so far."""
        rows = self._rows()
        if self.position.saw_compiled_backward:
            rows.append(Row("", "backward", "torch.compile::backward", uncounted=_COMPILED_BACKWARD))
        modules = self.inventory.records({row.module for row in rows})
        notes = [*self.run.notes, *(call.facts["note"] for call in self.recorder.calls if "note" in call.facts)]
        notes += self._graphs.notes if self._graphs else []
        run = replace(self.run, model=self.run.model or modules[0].type, notes=tuple(dict.fromkeys(notes)))
        return Report(rows=tuple(rows), modules=modules, run=run_facts.with_model(run, self.inventory.main))

    def _rows(self) -> list[Row]:
        return rows_of(self.recorder, self.inventory)

    def _call_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not is_active(self.recorder):
            if threading.get_ident() != self._thread and id(module) in self.inventory.path_of:
                self.run = replace(self.run, notes=tuple(dict.fromkeys((*self.run.notes, _ELSEWHERE))))
            return proceed(module, *args, **kwargs)
        if not self.position.depth:
            resync_modes()
            self.recorder.accept_fake_mode()
            if not self.run.inputs:
                self.run = run_facts.with_inputs(self.run, args, kwargs)
        self.position.enter(module)
        try:
            if type(module) is nn.Linear and len(args) == 1 and not kwargs:
                return self._linears.call(self.recorder, proceed, module, args[0])
            if not isinstance(module, _SPECIAL_MODULES):
                return proceed(module, *args, **kwargs)
            if isinstance(module, nn.DataParallel):
                if len(module.device_ids) > 1:
                    self.recorder.record(Call("nn.DataParallel", facts={"uncounted": _OTHER_THREADS}))
                return proceed(module, *args, **kwargs)
            self._graphs = self._graphs or Graphs(self.position, self.recorder)
            with self._graphs.marked(module):
                return proceed(module, *args, **kwargs)
        finally:
            self.position.leave()


def announce_uncounted(report: Report, strict: bool, stacklevel: int = 3) -> None:
    """Raise or warn, once, if the totals are incomplete. `stacklevel=3` points at the caller's caller."""
    uncounted = report.uncounted
    if not uncounted:
        return
    reasons = report.uncounted_reasons
    listing = "; ".join(f"{op} x{calls} ({reasons[op]})" for op, calls in uncounted.items())
    message = f"The totals leave out {listing}. Price the work with flopwatch.rule or flopwatch.declare."
    if strict:
        raise UncountedError(message)
    warnings.warn(message, UncountedWarning, stacklevel=stacklevel)
