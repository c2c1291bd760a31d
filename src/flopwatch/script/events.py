"""Tells the step finder of a script's top-level module calls, backward passes, optimizer steps and waits for batches.

Its listeners lead all others, so that the finder can start a session before one of these and stop it after.
"""

from __future__ import annotations

import inspect
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from flopwatch.capture import (
    BACKWARD,
    COMPILED_CODE,
    LOADING,
    MODULE_CALL,
    OPTIMIZER_STEP,
    Event,
    Patch,
    Proceed,
    replaced,
)
from flopwatch.script.batch_functions import BatchFunctions
from flopwatch.script.steps import StepFinder
from flopwatch.torch_internals.autograd import optimizer_steps_open
from flopwatch.torch_internals.compiler import is_in_compiled_function, never_compiled, unseen_by_compiler
from flopwatch.torch_internals.modules import own_parameters, packed_objects

Around = AbstractContextManager[None]

_DURING = "`flopwatch run`"
_SCALED_STEP = Event("torch.amp", "GradScaler.step", during=_DURING, why="It may skip the optimizer's step.")
_NEW_OPTIMIZER = Event("torch.optim", "Optimizer.__init__", during=_DURING, why="A script with one is taken to train.")
_METHODS = Patch(
    ExitStack,
    "The model's own methods that the script calls, such as `encode`",
    during=_DURING,
    why="Each is one call, with the work between its layers.",
)


@contextmanager
def telling(finder: StepFinder) -> Iterator[None]:
    """Only this thread of this process is followed: a data loader's workers inherit the patches."""
    with ExitStack() as undo:
        _Reporter(finder, undo)
        yield


class _Reporter:
    def __init__(self, finder: StepFinder, undo: ExitStack) -> None:
        self._finder = finder
        self._home: tuple[int, int] | None = (os.getpid(), threading.get_ident())
        self._open: dict[str, Around] = {}
        self._has_optimizer = self._is_left_out = False
        self._loading = undo.enter_context(ExitStack())
        self._batch_functions: BatchFunctions | None = None
        self._methods: set[tuple[type, str]] = set()
        self._called: WeakSet[nn.Module] = WeakSet()
        self._replaced_methods: ExitStack = undo.enter_context(_METHODS)
        for event, kind, around in (
            (MODULE_CALL, "model", self._call),
            (BACKWARD, "model", lambda *_, accumulate_grad=False, **__: finder.backward(accumulate_grad)),
            (_SCALED_STEP, "scaler", lambda *_, **__: finder.scaled_update()),
            (_NEW_OPTIMIZER, "construction", self._construction),
        ):
            undo.enter_context(event.listening(partial(self._listen, kind, around), leads=True))
        undo.enter_context(OPTIMIZER_STEP.listening(self, leads=True))
        undo.enter_context(COMPILED_CODE.listening(self._compiled_code_starts, leads=True))
        undo.callback(setattr, self, "_home", None)

    def before_update(self, optimizer: Optimizer, closure: Proceed | None) -> None:
        if self._is_home() and optimizer_steps_open() == 1:
            self._drop_failed_update(steps_open=0)
            self._begin("update", lambda: self._finder.update(optimizer, closure is not None))

    def after_update(self, optimizer: Optimizer) -> None:
        if self._is_home() and "update" in self._open and optimizer_steps_open() == 1:
            self._end("update", None)

    @unseen_by_compiler
    def _listen(self, kind: str, around: Callable[..., Any], proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        """Calls that start while one of the same `kind` is open are not told."""
        if kind in self._open or torch.compiler.is_compiling() or (kind == "model" and is_in_compiled_function()):
            return proceed(*args, **kwargs)
        if not self._begin(kind, partial(around, *args, **kwargs)):
            return proceed(*args, **kwargs)
        try:
            result = proceed(*args, **kwargs)
        except BaseException as error:
            self._end(kind, error)
            raise
        self._end(kind, None)
        return result

    @never_compiled
    def _begin(self, kind: str, around: Callable[[], Around | None]) -> bool:
        if not self._is_home():
            return False
        if "update" in self._open:
            self._drop_failed_update(optimizer_steps_open())
        if (context := around()) is not None:
            context.__enter__()
            self._open[kind] = context
        return context is not None

    @never_compiled
    def _end(self, kind: str, error: BaseException | None) -> None:
        self._open.pop(kind).__exit__(None if error is None else type(error), error, error and error.__traceback__)  # type: ignore[arg-type]

    def _drop_failed_update(self, steps_open: int) -> None:
        if "update" in self._open and not steps_open:
            with suppress(InterruptedError):
                self._end("update", InterruptedError())

    def _is_home(self) -> bool:
        return self._home == (os.getpid(), threading.get_ident())

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Around | None:
        if torch.jit.is_tracing() or not _is_model(module):  # type: ignore[attr-defined]
            return None
        self._follow_loaders().model_runs()
        if self._is_left_out:
            return None
        if module not in self._called:
            self._called.add(module)
            if (method := _calling_method(module)) is not None:
                self._follow_method(*method)
        return self._finder.call(module, args, kwargs)

    def _follow_loaders(self) -> BatchFunctions:
        """From the first call on, by when the script has imported its libraries and defined its functions."""
        if self._batch_functions is None:
            self._loading.enter_context(LOADING.listening(self._load))
            self._batch_functions = BatchFunctions(self._loading)
        return self._batch_functions

    def _load(self, proceed: Callable[[], Any]) -> Any:
        with self._finder.waiting() as self._is_left_out:
            try:
                return proceed()
            finally:
                self._is_left_out = False

    def _follow_method(self, model: nn.Module, name: str) -> None:
        """From now on `model.forward(x)` or `model.encode(x)` is one call, with the work between its layers."""
        if model not in self._called:
            self._called.add(model)
            self._finder.model_found(model)

        def wrap(plain: Proceed) -> Proceed:
            @wraps(plain)
            @unseen_by_compiler
            def method(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():
                    return plain(*args, **kwargs)
                return self._listen("model", self._method_call, plain, *args, **kwargs)

            return method

        # In training that work is seen anyway, and the method may hold whole steps.
        if not self._has_optimizer and (type(model), name) not in self._methods:
            self._methods.add((type(model), name))
            self._replaced_methods.enter_context(replaced(type(model), name, wrap))

    def _method_call(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Around | None:
        return None if self._has_optimizer or self._is_left_out else self._finder.call(model, args, kwargs)

    @contextmanager
    def _construction(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        yield
        self._has_optimizer = True
        self._finder.optimizer_made(optimizer)

    def _compiled_code_starts(self, runs_compiled: bool) -> None:
        if self._is_home() and not self._is_left_out:
            self._follow_loaders()
            self._drop_failed_update(optimizer_steps_open() if "update" in self._open else 1)
            self._finder.compiled_code_starts(not self._open, runs_compiled)


def _is_model(module: nn.Module) -> bool:
    """A loss, a metric or a data transform has no weights. Those of a frozen or quantized model are hidden."""
    return any(
        own_parameters(part) or isinstance(part, torch.jit.ScriptModule) or any(True for _ in packed_objects(part))
        for part in module.modules()
    )


def _calling_method(module: nn.Module) -> tuple[nn.Module, str] | None:
    """The outermost method on the stack of a model that has `module` among its parts."""
    found = None
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        is_method = not name.startswith("__") and inspect.isfunction(inspect.getattr_static(type(owner), name, None))
        if is_method and isinstance(owner, nn.Module) and owner is not module and module in set(owner.modules()):
            found = owner, name
        frame = frame.f_back
    return found
