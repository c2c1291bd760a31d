"""Runs composite operators on the meta device as the device that a run follows would.

A kernel above autograd does that, since a function mode would miss a checkpoint's second run. In inference mode such a
kernel is skipped, and the operator reaches the modes whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from flopwatch.capture import attention_call
from flopwatch.hardware.gpus import Gpu
from flopwatch.torch_internals.dispatch import ATTENTION, Args, Kwargs, Operator, overriding_autograd
from flopwatch.weight_free.attention import fused, note_what_a_cpu_keeps
from flopwatch.weight_free.gpu_operators import ON_GPU


def decompose(gpu: Gpu | None, proceed: Callable[..., Any], operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    result = None
    if operator is ATTENTION:
        result = fused(gpu, *args, **kwargs)
    elif gpu is not None and operator in ON_GPU:
        result = ON_GPU[operator](gpu, *args, **kwargs)
    return proceed(operator, args, kwargs) if result is None else result


@contextmanager
def fusing_attention(is_running: Callable[[], bool], current_gpu: Callable[[], Gpu | None]) -> Iterator[None]:
    """Process-wide, for the calls of threads that have a run."""

    def attend(*args: Any, **kwargs: Any) -> Any:
        result = fused(current_gpu(), *args, **kwargs) if is_running() else None
        if result is None:
            # This kernel stands where the one that tells a masked count of the call would.
            with attention_call(args, kwargs):
                return ATTENTION.run_composite(args, kwargs)
        if current_gpu() is None:
            note_what_a_cpu_keeps(result, args, kwargs)
        return result

    with overriding_autograd(ATTENTION, attend, ("Meta",)):
        yield


@contextmanager
def following_gpus(current_gpu: Callable[[], Gpu | None]) -> Iterator[None]:
    """The same for the other operators that differ."""

    def kernel(operator: Operator, *args: Any, **kwargs: Any) -> Any:
        return decompose(current_gpu(), Operator.run_composite, operator, args, kwargs)

    with ExitStack() as undo:
        for operator in ON_GPU:
            undo.enter_context(overriding_autograd(operator, partial(kernel, operator), ("Meta",)))
        yield
