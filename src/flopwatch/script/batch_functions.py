"""Finds a script's hand-written loaders, such as `get_batch`, by their names."""

from __future__ import annotations

import gc
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from flopwatch.capture import LOADING, Patch, Proceed
from flopwatch.errors import OWN_FILES
from flopwatch.torch_internals.compiler import unseen_by_compiler

_NAME = re.compile(r"_?(get|next|load|fetch|read|sample)_(\w+_)?batch")
_FUNCTIONS = Patch(
    ExitStack,
    "The script's functions and methods with a name such as `get_batch` or `next_batch`",
    during="`flopwatch run`",
    why="Their time is a wait for a batch.",
)


class _Loader:
    """Calls a function as a wait."""

    def __init__(self, plain: Proceed) -> None:
        self._plain, self._told = plain, LOADING.told(plain)
        self.open_calls: list[None] = []
        """A list, since several threads may call."""
        self.runs_a_model = False

    @unseen_by_compiler
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.runs_a_model:
            return self._plain(*args, **kwargs)
        self.open_calls.append(None)
        try:
            return self._told(*args, **kwargs)
        finally:
            self.open_calls.pop()

    def __reduce__(self) -> tuple[Any, ...]:
        """joblib, Ray and others pickle a script's function with its closure."""
        return partial, (self._plain,)


class BatchFunctions:
    """Make it from inside the script's loop. Until `undo` is closed, each call of such a function is a wait."""

    def __init__(self, undo: ExitStack) -> None:
        self._loaders: list[_Loader] = []
        replacements: ExitStack = undo.enter_context(_FUNCTIONS)
        named = [(owner, name) for owner in {id(each): each for each in _owners()}.values() for name in _names(owner)]
        wrappers: set[Proceed] = set()
        for owner, name in named:
            if (plain := vars(owner)[name]) in wrappers:
                continue
            places = [(owner, name)] if isinstance(owner, type) else _places_of(plain)
            wrappers.add(wrapper := self._wrap(plain))
            for holder, key in places:
                replacements.callback(setattr, holder, key, plain)
                setattr(holder, key, wrapper)

    def model_runs(self) -> None:
        """A function that runs a model to make its batch, as in a rollout, does more than load."""
        for loader in self._loaders:
            loader.runs_a_model |= bool(loader.open_calls)

    def _wrap(self, plain: Proceed) -> Proceed:
        self._loaders.append(loader := _Loader(plain))

        @wraps(plain)
        @unseen_by_compiler
        def function(*args: Any, **kwargs: Any) -> Any:
            return plain(*args, **kwargs) if is_dynamo_compiling() else loader(*args, **kwargs)

        return function


def _names(owner: Any) -> list[str]:
    functions = ((name, value) for name, value in list(vars(owner).items()) if inspect.isfunction(value))
    return [name for name, value in functions if _NAME.fullmatch(name) and not inspect.isgeneratorfunction(value)]


def _places_of(function: Proceed) -> list[tuple[Any, str]]:
    """Each module and name that has it, or none if anything else holds it.

    Pickle sends a function to another process by its name, and refuses one that this name no longer leads to.
    """
    places = []
    for holder in gc.get_referrers(function):
        if inspect.isframe(holder):
            continue
        module = sys.modules.get(str(holder.get("__name__"))) if type(holder) is dict else None
        if module is None or getattr(module, "__dict__", None) is not holder:
            return []
        for name, value in list(vars(module).items()):
            if value is function:
                places.append((module, name))
    return places


def _owners() -> Iterator[Any]:
    """The modules of the user's frames on the stack, and the classes of what those frames can name."""
    frame = inspect.currentframe()
    while frame is not None:
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        if module is not None and _is_the_users(module):
            yield module
            for value in (*frame.f_globals.values(), *frame.f_locals.values()):
                kind = value if issubclass(type(value), type) else type(value)
                if not issubclass(kind, nn.Module) and _is_the_users(sys.modules.get(kind.__module__)):
                    yield kind
        frame = frame.f_back


def _is_the_users(module: object) -> bool:
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and not file.startswith(OWN_FILES) and "-packages" not in file
