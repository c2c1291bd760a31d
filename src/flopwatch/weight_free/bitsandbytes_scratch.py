"""Shows the memory that bitsandbytes' operators use inside themselves on a GPU, where no mode sees it.

Each product is followed by empty tensors of that size, which live beside its result for a moment.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from flopwatch.capture import Patch, Proceed, is_counting
from flopwatch.weight_free.executor import Executor

_ALWAYS_FUSED_ROWS, _SMALL_WEIGHT = 4, 2**22
_EITHER_KERNEL = (
    "The peak assumes that bitsandbytes unpacks each 4-bit weight before it multiplies. With so few tokens, some "
    "layers may get its fused kernel, which needs no such copy."
)


def patches(current: Callable[[], Executor | None]) -> list[Patch]:
    def wrap(scratch: Callable[..., object], plain: Proceed) -> Proceed:
        @wraps(plain)
        def product(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            result = plain(x, *args, **kwargs)
            if (executor := current()) is not None and executor.gpu is not None and result.numel():
                scratch(executor, x, result)
            return result

        return product

    why = "Shows the memory that its CUDA kernels use inside one operator."
    return [
        Patch.replacing(
            "bitsandbytes", name, partial(wrap, scratch), during="A weight-free run with `hardware`", why=why
        )
        for name, scratch in (("matmul_4bit", _unpacked_weight), ("matmul", _wide_sums))
    ]


def _unpacked_weight(executor: Executor, x: torch.Tensor, result: torch.Tensor) -> object:
    rows = x.shape[:-1].numel()
    # Before this operator, release 0.50, the weight was unpacked in the open.
    if rows <= _ALWAYS_FUSED_ROWS or not hasattr(torch.ops.bitsandbytes, "gemm_4bit"):
        return None
    # Up to these, its choice depends on the shape and on the GPU's multiprocessors.
    if is_counting() and rows <= (1536 if result.shape[-1] * x.shape[-1] < _SMALL_WEIGHT else 512):
        executor.values.notes[_EITHER_KERNEL] = None
    return x.new_empty(result.shape[-1], x.shape[-1])


def _wide_sums(executor: Executor, x: torch.Tensor, result: torch.Tensor) -> object:
    """The quantized input, the sums in int32, and the result in float16 before it gets the input's dtype."""
    halves = None if result.dtype is torch.float16 else result.new_empty(result.shape, dtype=torch.float16)
    return x.new_empty(x.shape, dtype=torch.int8), result.new_empty(result.shape, dtype=torch.int32), halves
