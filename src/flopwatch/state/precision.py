"""Runs a step in a named precision: casts the weights and the inputs for a while, and gives the block for autocast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.state.walker import map_tensors
from flopwatch.torch_internals.dispatch import without_modes
from flopwatch.torch_internals.modules import own_buffers, own_parameters
from flopwatch.torch_internals.tensors import handles_its_operators


@contextmanager
def cast_weights(modules: Sequence[nn.Module], precision: str) -> Iterator[None]:
    """In place, so that an optimizer keeps them. Quantized weights stay as they are.

    Buffers follow where they have the dtype that most weights had: the others are kept wide on purpose.
    """
    dtype = getattr(torch, PRECISIONS[precision].weights)
    weights = {each for module in modules for each in own_parameters(module).values() if _is_castable(each)}
    buffers = {each for module in modules for each in own_buffers(module).values() if _is_castable(each)}
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += 0 if is_lazy(weight) else weight.numel()
    usual = [each for each, _ in sizes.most_common(1)]
    with ExitStack() as undo:
        for tensor in (*weights, *(each for each in buffers if each.dtype in usual)):
            if tensor.dtype is not dtype:
                with without_modes():
                    undo.callback(_put, tensor, tensor.data, tensor.grad)
                _cast(tensor, dtype, precision)
        yield


def cast_inputs(inputs: Any, precision: str) -> Any:
    """Copies of the floating-point tensors, in the weights' dtype."""
    dtype, made = getattr(torch, PRECISIONS[precision].weights), {}

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        if not _is_castable(tensor) or tensor.dtype is dtype:
            return tensor
        if tensor not in made:
            made[tensor] = tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
        return made[tensor]

    return map_tensors(cast, inputs)


def autocast_for(precision: str | None, weights: Callable[[], Iterable[torch.Tensor]]) -> AbstractContextManager[Any]:
    if precision is None or (dtype := PRECISIONS[precision].autocast) is None:
        return nullcontext()
    device = next((weight.device.type for weight in weights() if not weight.is_meta), "cpu")
    return torch.autocast(device, getattr(torch, dtype))


def _is_castable(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return tensor is not None and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1


def _cast(tensor: torch.Tensor, dtype: torch.dtype, precision: str) -> None:
    if handles_its_operators(tensor):
        raise InputError(
            f"precision={precision!r} cannot cast a {type(tensor).__name__} weight from {tensor.dtype}. Build the "
            f"model in {dtype}, or leave the precision out."
        )
    with without_modes(), torch.inference_mode(False), torch.no_grad():
        _put(tensor, tensor.data.to(dtype), None)


def _put(tensor: torch.Tensor, data: torch.Tensor, gradient: torch.Tensor | None) -> None:
    with without_modes():
        tensor.grad = None
        tensor.data = data
        tensor.grad = gradient
