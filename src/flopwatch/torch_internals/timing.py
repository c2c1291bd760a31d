"""What timing needs to see: the start of a backward pass, compiled code as it is entered, a running torch.profiler."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo import eval_frame
from torch.utils._python_dispatch import TorchDispatchMode

BACKWARD_ENTRY: tuple[Any, str] = (torch.autograd, "_engine_run_backward")
"""The function that `backward` and `grad` both end in. Its first argument is the roots."""
COMPILED_ENTRY: tuple[Any, str] = (eval_frame, "_callback_from_stance")
"""Called on the way into compiled code, with dynamo's callback. It returns None where the code is to run eagerly."""

# About 0.1 ms: longer than the host takes to launch one kernel between two events.
_HEAD_START_CYCLES = 200_000

_frame_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_ForceKeys = torch._C._ForceDispatchKeyGuard

F = TypeVar("F", bound=Callable[..., Any])


def unseen_by_compiler(function: F) -> F:
    """Dynamo will never compile this function as a frame of its own. It still compiles what the function calls."""
    eval_frame.skip_code(function.__code__)
    return function


@unseen_by_compiler
def is_in_compiled_function() -> bool:
    """True between the graphs of a compiled function, where dynamo would take up any new frame."""
    return _frame_callback() is not None


def will_restore_dispatch_keys() -> bool:
    """Inference mode and compiled functions, eager or not, end by putting back the dispatch keys that they found."""
    frame = inspect.currentframe()
    while frame is not None and (caller := frame.f_back) is not None:
        is_wrapper = caller.f_code.co_name == "compile_wrapper" and caller.f_globals is vars(eval_frame)
        # While it chooses a callback, the wrapper has yet to look at the keys.
        if is_wrapper and frame.f_code is not getattr(*COMPILED_ENTRY).__code__:
            return True
        frame = caller
    return torch.is_inference_mode_enabled()


def changing_modes(choose_callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a replacement of COMPILED_ENTRY that may start or stop a mode.

    torch 2.13 reads the dispatch keys just before that call, and forces them on the thread just after.
    """

    @unseen_by_compiler
    def choose(callback: Any) -> Any:
        modes = torch._C._len_torch_dispatch_stack()
        chosen = choose_callback(callback)
        if torch._C._len_torch_dispatch_stack() != modes and "saved_include_set" in sys._getframe(1).f_code.co_varnames:
            torch._C._ForceDispatchKeyGuard = _force_current_keys  # type: ignore[misc,assignment]
        return chosen

    return choose


@unseen_by_compiler
def _force_current_keys(*stale: Any) -> Any:
    torch._C._ForceDispatchKeyGuard = _ForceKeys  # type: ignore[misc]
    return _ForceKeys(torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())


class StandInMode(TorchDispatchMode):
    """Does nothing. With the key for modes put back and no mode left, every operator would fail."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*args, **(kwargs or {}))


def give_host_a_head_start(device: torch.device) -> None:
    """Keep the stream busy, so that events around the next kernel do not also time its launch."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda._sleep(_HEAD_START_CYCLES)


def is_torch_profiler_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())
