"""Tells the module and the phase of a trace's events from the events around them."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from typing import NamedTuple

from flopwatch.importers.trace.timeline import BACKWARD_NODE, BUCKET_COPY, MODULE, NONE, OPTIMIZER, Event
from flopwatch.report import paths
from flopwatch.report.call import Phase
from flopwatch.report.records import ModuleRecord

_SCRIPT_MODULE = re.compile(r"(\w{1,200})\((\w{0,200})\)::")
_REENTRANT_CHECKPOINT = f"{BACKWARD_NODE}CheckpointFunctionBackward"
_ACCUMULATION = "AccumulateGrad"


class Context(NamedTuple):
    module: str = ""
    phase: Phase = "forward"
    called: str | None = None
    """The innermost module that was called from Python. None outside all of them."""
    is_accumulating: bool = False
    """In the hooks of a weight's gradient. A collective there is for a whole bucket, and not for that weight."""


class Places:
    """Takes events in the order in which they started, so that it has seen a forward pass before its backward."""

    def __init__(self, has_modules: bool) -> None:
        self._has_modules = has_modules
        self._path_by_name: dict[str, str] = {}
        self._types: dict[str, str] = {"": ""}
        self._instances: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        # Each thread numbers its nodes from 0, and on a GPU backward has a thread of its own. So phases are kept apart.
        self._owners: dict[Phase, dict[object, str]] = defaultdict(dict)
        self._last_owner = ""
        self.shared: dict[str, None] = {}
        """The classes of modules that were called from another parent than their first."""

    def enter(self, event: Event, around: Context, parent: Event | None) -> Context:
        name = event.label.name
        if name.startswith(BACKWARD_NODE):
            # Inside the engine's event lies one of the node itself, with the same name.
            return around if parent is not None and parent.label.name == name else self._backward(event, around)
        if name.startswith(MODULE):
            return self._module(name.removeprefix(MODULE), around)
        if name.startswith(OPTIMIZER):
            return Context(around.module, "optimizer")
        if name.startswith(BUCKET_COPY):
            return Context(phase="backward")
        context = around
        if event.label.hierarchy:
            context = context._replace(module=self._script_module(event.label.hierarchy, around))
        if event.sequence is not NONE:
            if context.phase == "optimizer":  # Autograd is on, so this is the closure.
                context = context._replace(phase="forward")
            if self._has_modules:
                self._owners[context.phase][event.sequence] = context.module
        return context

    def count_call(self, event: Event, context: Context) -> None:
        if context.phase == "forward" and event.label.name.startswith(MODULE):
            self._calls[context.module] += 1

    def records(self) -> list[ModuleRecord]:
        return [ModuleRecord(path, kind, self._calls[path]) for path, kind in self._types.items()]

    def _backward(self, event: Event, around: Context) -> Context:
        # AccumulateGrad has no number. It runs right after the node that made its gradient.
        if event.sequence is not NONE:
            phases: list[Phase] = ["recompute", "forward"] if around.phase == "recompute" else ["forward", "backward"]
            owners = (self._owners[phase].get(event.sequence) for phase in phases)
            self._last_owner = next((owner for owner in owners if owner is not None), around.module)
        if around.phase == "forward" and around.called is not None:  # A gradient taken inside a module's forward.
            return around
        phase: Phase = "recompute" if event.label.name == _REENTRANT_CHECKPOINT else "backward"
        return Context(self._last_owner, phase, None, event.label.name.endswith(_ACCUMULATION))

    def _module(self, name: str, around: Context) -> Context:
        """A name such as Linear_3 stands for one instance, which keeps the path of its first call.

        Instances are numbered anew in each parent, so that repeated blocks are alike inside, and fold in a report.
        """
        if name not in self._path_by_name:
            kind = name.rpartition("_")[0] or name
            stem = paths.join(around.module, kind.replace(".", "_"))
            path = self._path_by_name[name] = f"{stem}_{self._instances[stem]}"
            self._instances[stem] += 1
            self._types[path] = kind
        path = self._path_by_name[name]
        if around.phase == "forward" and around.called not in (None, path, paths.parent_of(path)):
            self.shared[self._types[path]] = None
        return Context(path, "recompute" if around.phase in ("backward", "recompute") else "forward", path)

    def _script_module(self, hierarchy: str, around: Context) -> str:
        if around.phase != "forward":
            return around.module
        path = around.called or ""
        for name, kind in _SCRIPT_MODULE.findall(hierarchy)[:100]:
            if name not in ("TOP", "SELF"):
                path = paths.join(path, name)
                self._types.setdefault(path, kind)
        return path
