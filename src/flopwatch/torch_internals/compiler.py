"""torch.compile: its stance, the way into compiled code, and keeping our own code out of its sight.

The compiler takes seconds to import, so nothing here imports it unless it says so.
"""

from __future__ import annotations

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

COMPILER = "torch._dynamo"
_EVAL_FRAME = "torch._dynamo.eval_frame"
COMPILED_ENTRY = (COMPILER, "eval_frame._is_skip_guard_eval_unsafe_stance")
"""Compiled code calls it on the way in, before it notes the dispatch keys that it will put back."""

STANCE_CALLBACK = (COMPILER, "eval_frame._callback_from_stance")
"""It turns a block's frame callback, which is None in a disabled block, into the one that the stance wants."""

FLEX_DEVICE_CHECK = ("torch.nn.attention.flex_attention", "_validate_device")

_frames: Any = torch._C._dynamo.eval_frame

never_compiled: Callable[[F], F] = torch._disable_dynamo  # type: ignore[assignment,attr-defined]
"""The function and all that it calls run as they are, inside compiled code too. Calling it imports the compiler."""


def import_compiler() -> None:
    importlib.import_module(COMPILER)


@contextmanager
def in_stance(name: str) -> Iterator[None]:
    """Unlike `torch.compiler.set_stance`, it need not nest with the user's own blocks."""
    eval_frame = sys.modules[_EVAL_FRAME]
    ours = eval_frame.DynamoStance(name)
    before = eval_frame._set_stance(ours)
    try:
        yield
    finally:
        if eval_frame._stance is ours:
            eval_frame._stance = before  # type: ignore[attr-defined]
        else:
            vars(ours).update(vars(before))  # A block that is still open will put this one back.


def unseen_by_compiler(function: F) -> F:
    """Dynamo will never compile this function as a frame of its own. It still compiles what the function calls."""
    actions = _frames._FrameAction
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


@unseen_by_compiler
def is_in_compiled_function() -> bool:
    """True between the graphs of a compiled function, where dynamo would take up any new frame.

    While compiled code is timed, it is true in that function's graphs and disabled blocks too.
    """
    if _frames.get_eval_frame_callback() is not None:
        return True
    if _EVAL_FRAME not in sys.modules or sys.modules[_EVAL_FRAME]._stance.stance != "eager_on_recompile":
        return False
    frame = inspect.currentframe()
    while frame is not None and not _is_wrapper(frame):
        frame = frame.f_back
    return frame is not None


def keeping_disabled(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A replacement for STANCE_CALLBACK."""
    return unseen_by_compiler(lambda callback: None if callback is None else plain(callback))


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    return _EVAL_FRAME in sys.modules and isinstance(module, sys.modules[_EVAL_FRAME].OptimizedModule)


def is_compiled_function(function: object) -> bool:
    """A method that is decorated with `torch.compile` is one too."""
    if _EVAL_FRAME not in sys.modules or not inspect.isfunction(plain := getattr(function, "__func__", function)):
        return False
    return plain.__code__.co_name == "compile_wrapper"


def telling_of_entry(plain: Callable[[], bool], tell: Callable[[bool], None]) -> Callable[[], bool]:
    """A replacement for COMPILED_ENTRY. `tell` gets False if the code is to run eagerly."""

    @unseen_by_compiler
    def entering() -> bool:
        if _is_wrapper(sys._getframe(1)):
            tell(sys.modules[_EVAL_FRAME]._stance.stance != "force_eager")
        return plain()

    return entering


def will_restore_dispatch_keys() -> bool:
    """Inference mode and compiled functions, eager or not, end by putting back the dispatch keys that they found."""
    frame = inspect.currentframe()
    while frame is not None and (caller := frame.f_back) is not None:
        if _is_wrapper(caller) and frame.f_globals is not globals():  # On the way in, it has yet to note the keys.
            return True
        frame = caller
    return torch.is_inference_mode_enabled()


def _is_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and frame.f_globals.get("__name__") == _EVAL_FRAME


class CompiledCall:
    """The call of a compiled function that is being entered. Make it while COMPILED_ENTRY tells of that."""

    def __init__(self) -> None:
        frame = sys._getframe(1)
        while not _is_wrapper(frame):
            frame = frame.f_back  # type: ignore[assignment]
        variables = frame.f_locals
        self.function, self.args, self.kwargs = variables["fn"], variables["args"], variables["kwargs"]
        self._cleanups = variables["cleanups"]

    def follow(self, ended: Callable[[tuple[Any, ...]], None], returned: Callable[[], None]) -> None:
        """`ended` gets a tuple of the result: empty after an error, and in releases that do not show it.

        `returned` comes only after a result, once torch has put its dispatch keys back, so it may start a mode.
        """
        self._cleanups.append(_Cleanup(ended, returned))


class _Cleanup:
    """The compiled function's wrapper calls it on the way out, and lets go of it when it has returned."""

    def __init__(self, ended: Callable[[tuple[Any, ...]], None], returned: Callable[[], None]) -> None:
        self._ended, self._returned, self._has_result = ended, returned, False

    def __call__(self) -> None:
        variables = sys._getframe(1).f_locals
        self._has_result = "result" in variables
        self._ended((variables["result"],) if self._has_result else ())

    def __del__(self) -> None:
        if self._has_result:
            self._returned()
