"""Work that a dispatch mode does not see by itself: control flow, Triton launches, the mask of unfused attention."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.attention.bias import CausalBias

from flopwatch.capture.patching import replaced
from flopwatch.capture.recording.describe import plain
from flopwatch.capture.recording.recorder import active_recorders, attention_call, muted
from flopwatch.capture.recording.unfused_attention import ATTENTION
from flopwatch.rules.call import Call
from flopwatch.torch_internals.autograd import in_vmap
from flopwatch.torch_internals.control_flow import IN_PYTHON
from flopwatch.torch_internals.dispatch import overriding_autograd, resync_modes, without_modes

Method = Callable[..., Any]


@contextmanager
def watching_bypasses() -> Iterator[None]:
    """Process-wide, and of no effect on a thread that has no recorder."""
    with ExitStack() as stack:
        for operator_class, in_python in IN_PYTHON.items():
            stack.enter_context(replaced(operator_class, "__call__", partial(_as_python, in_python)))
        stack.enter_context(replaced(torch.inference_mode, "__exit__", _resyncing))
        stack.enter_context(replaced(CausalBias, "__new__", _outside_modes))
        for launcher, method in _triton_launchers():
            stack.enter_context(replaced(launcher, method, _recording_launches))
        yield


@contextmanager
def watching_attention_calls() -> Iterator[None]:
    """Process-wide. Outside inference mode, attention is taken apart before any mode sees it."""

    def attention(*args: Any, **kwargs: Any) -> Any:
        with attention_call(args, kwargs):
            return ATTENTION.run_composite(args, kwargs)

    with overriding_autograd(ATTENTION, attention, ("CPU", "CUDA", "XPU", "MPS", "Meta")):
        yield


def _as_python(in_python: Method, as_operator: Method) -> Method:
    def __call__(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Python cannot branch on a batched predicate. The operator's batching rule takes the batch apart first.
        is_watched = active_recorders() and not in_vmap()
        return in_python(*args, **kwargs) if is_watched else as_operator(operator, *args, **kwargs)

    return __call__


def _outside_modes(new: Method) -> Any:
    """A tensor subclass cannot be made by its constructor under a mode, and `causal_lower_right` does just that."""

    def __new__(*args: Any, **kwargs: Any) -> Any:
        with without_modes():
            return new(*args, **kwargs)

    return staticmethod(__new__)


def _resyncing(leave: Method) -> Method:
    """For a profiler that is started outside `inference_mode` and stopped inside it."""

    def __exit__(*args: Any) -> None:
        leave(*args)
        resync_modes()

    return __exit__


def _triton_launchers() -> Iterator[tuple[type, str]]:
    """Where Triton is installed, torch's compiler has imported it."""
    if "triton.runtime.jit" in sys.modules:
        yield sys.modules["triton.runtime.jit"].JITFunction, "run"
        if "triton.runtime.interpreter" in sys.modules or os.environ.get("TRITON_INTERPRET") == "1":
            yield importlib.import_module("triton.runtime.interpreter").GridExecutor, "__call__"


def _recording_launches(launch: Method) -> Method:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorders = active_recorders()
        with muted():  # The interpreter copies its arguments with ordinary operators.
            result = launch(kernel, *args, **kwargs)
        if recorders and not kwargs.get("warmup"):
            named = {name: plain(value) for name, value in kwargs.items() if name not in ("grid", "warmup")}
            for recorder in recorders:
                recorder.record(Call(f"triton::{kernel.fn.__name__}", plain(args), named, outputs=()))
        return result

    return run
