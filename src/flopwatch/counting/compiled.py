"""Finds the modules that run as compiled code outside a count, which runs them eagerly."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from torch import nn

from flopwatch.capture import COMPILED_CODE, Observer, Session
from flopwatch.report import paths
from flopwatch.report.report import Report
from flopwatch.torch_internals.compiler import CompiledCall, is_compiled_function
from flopwatch.torch_internals.modules import children_of, is_compiled


class CompiledModules(Observer):
    """It hears only of the ways into compiled code, so other models pay nothing. `function` is what is counted."""

    def __init__(self, function: object = None) -> None:
        self._inside: set[str] = {""} if is_compiled_function(function) else set()
        """The modules that compiled code has called."""
        self._callers: set[str] = set()
        """Those that have called compiled code, which may be all of their forward pass or a part of it."""
        self._is_inside = False

    def start(self, session: Session, undo: ExitStack) -> None:
        self._inventory = session.inventory  # Keeping the session would make a cycle, and the model outlive the count.
        undo.enter_context(COMPILED_CODE.listening(partial(self._enter, session)))

    def _enter(self, session: Session, runs_compiled: bool) -> None:
        if self._is_inside or not session.is_watching:
            return
        if session.depth:
            self._callers.add(session.place()[0])
        calls = session.inventory.calls
        before = dict(calls)

        def leave(result: object) -> None:
            self._is_inside = False
            self._inside.update(path for path, _ in calls.items() - before.items())

        with suppress(AttributeError, KeyError):  # This torch has other names.
            CompiledCall().follow(leave, lambda: None)
            self._is_inside = True

    def finish(self, report: Report) -> Report:
        if not self._inside and not self._callers:
            return report
        inventory = self._inventory
        whole = {path for path, module in inventory.members if path in self._callers and _is_all_compiled(module)}
        found = set(map(inventory.final_path, whole | self._inside))
        outermost = (
            each.path for each in report.modules if found.intersection(paths.lineage(each.path)) == {each.path}
        )
        return replace(report, run=replace(report.run, compiled=tuple(outermost)))


def _is_all_compiled(caller: nn.Module) -> bool:
    """A layer with no parts, such as a norm, is taken to leave all its work to the compiled function that it calls."""
    return is_compiled(caller) or is_compiled_function(getattr(caller, "forward", None)) or not children_of(caller)
