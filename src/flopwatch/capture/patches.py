"""The registry of process-wide changes. Each lasts from its first user's start to its last one's end, on any thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from flopwatch.torch_internals.dispatch import without_modes

Change = Callable[[], AbstractContextManager[Any]]

PATCHES: list[Patch] = []
"""Every patch that has been defined. The table in docs/architecture.md is written from it."""

_lock = threading.RLock()
_originals: dict[int, tuple[Any, Any]] = {}
"""By `id`: each replacement that is in place, and what it replaces."""


class Shared:
    """Makes a change for its first user, and undoes it after its last. Users need not end in the reverse order."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._users = 0
        self._undo = ExitStack()
        self._value: Any = None

    def __enter__(self) -> Any:
        with _lock:
            if not self._users:
                self._start()
            self._users += 1
            return self._value

    def __exit__(self, *exception: object) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _start(self) -> None:
        self._value = self._undo.enter_context(self._change())


class Patch(Shared):
    """A change to something in `module`. If that is not imported yet, the change waits for whoever imports it."""

    def __init__(self, change: Change, what: str, *, during: str, why: str, module: str = "sys") -> None:
        super().__init__(change)
        self.what, self.during, self.why, self.module = what, during, why, module
        PATCHES.append(self)

    @classmethod
    def replacing(
        cls, module: str, name: str, wrap: Callable[[Any], Any], *, during: str, why: str, is_optional: bool = False
    ) -> Patch:
        """Puts `wrap(function)` in the place of a function or a method. An optional one may be missing."""

        def change() -> AbstractContextManager[Any]:
            *owners, attribute = name.split(".")
            owner: Any = sys.modules[module]
            for part in owners:
                owner = getattr(owner, part, None)
            return nullcontext() if is_optional and not hasattr(owner, attribute) else replaced(owner, attribute, wrap)

        return cls(change, f"`{module}.{name}`", during=during, why=why, module=module)

    def __enter__(self) -> Any:
        if sys.modules.get(self.module) is not None:
            __import__(self.module)  # Waits for another thread that is in the middle of importing it.
        return super().__enter__()

    def _start(self) -> None:
        if sys.modules.get(self.module) is not None:
            super()._start()
        else:
            self._undo.enter_context(_IMPORTS)
            _waiting[self] = None
            self._undo.callback(_waiting.pop, self, None)


@contextmanager
def replaced(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace a function or a method by `wrap(it)` for the block. It is for use in a Patch."""
    own, original = vars(owner).get(name), getattr(owner, name)
    replacement = wrap(original)
    setattr(owner, name, replacement)
    _originals[id(replacement)] = (replacement, original)
    try:
        yield
    finally:
        del _originals[id(replacement)]
        if own is None:
            delattr(owner, name)
        else:
            setattr(owner, name, own)


_waiting: dict[Patch, None] = {}


class _ImportWatcher:
    """Importing the compiler takes seconds, so a count does not. A model may still do so in its forward pass."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not any(patch.module == name for patch in list(_waiting)):
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            vars(spec.loader)["exec_module"] = partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        before = set(sys.modules)
        with without_modes():  # The tensors that a library makes as it loads are no work of the model's.
            loader.exec_module(module)
        with _lock:
            # The compiler notes torch's functions as it loads, and must not take ours for them.
            for name in sys.modules.keys() - before:
                names = getattr(sys.modules.get(name), "__dict__", {})
                names.update({key: _originals[id(value)][1] for key, value in names.items() if id(value) in _originals})
            for patch in [patch for patch in _waiting if patch.module == module.__name__]:
                del _waiting[patch]
                Shared._start(patch)


@contextmanager
def _watching_imports() -> Iterator[None]:
    watcher = _ImportWatcher()
    sys.meta_path.insert(0, watcher)
    try:
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]


_IMPORTS = Patch(
    _watching_imports,
    "`sys.meta_path`",
    during="Any session",
    why="Applies a patch whose module is first imported during the run.",
)
