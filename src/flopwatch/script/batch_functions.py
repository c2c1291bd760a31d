"""Finds a script's hand-written loaders, such as `get_batch`, by their names."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from flopwatch.capture import LOADING, Patch, Proceed, replaced
from flopwatch.errors import OWN_FILES
from flopwatch.torch_internals.compiler import unseen_by_compiler

_NAME = re.compile(r"_?(get|next|load|fetch|read|sample)_(\w+_)?batch")
_FUNCTIONS = Patch(
    ExitStack,
    "The script's functions and methods with a name such as `get_batch` or `next_batch`",
    during="`flopwatch run`",
    why="Their time is a wait for a batch.",
)


class BatchFunctions:
    """Make it from inside the script's loop. Until `undo` is closed, each call of such a function is a wait."""

    def __init__(self, undo: ExitStack) -> None:
        self._open: list[Proceed] = []
        self._run_models: set[Proceed] = set()
        replacements: ExitStack = undo.enter_context(_FUNCTIONS)
        for owner in {id(owner): owner for owner in _owners()}.values():
            for name, value in list(vars(owner).items()):
                if inspect.isfunction(value) and _NAME.fullmatch(name) and not inspect.isgeneratorfunction(value):
                    replacements.enter_context(replaced(owner, name, self._wrap))

    def model_runs(self) -> None:
        """A function that runs a model to make its batch, as in a rollout, does more than load."""
        self._run_models.update(self._open)

    def _wrap(self, plain: Proceed) -> Proceed:
        told = LOADING.told(plain)

        @wraps(plain)
        @unseen_by_compiler
        def function(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or plain in self._run_models:
                return plain(*args, **kwargs)
            self._open.append(plain)
            try:
                return told(*args, **kwargs)
            finally:
                self._open.remove(plain)

        return function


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
