"""Runs a step in a named precision: casts the weights and the inputs for a while, and gives the block for autocast."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeGuard

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from flopwatch.capture import muted
from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.state.walker import Found, map_tensors, tensors_of
from flopwatch.torch_internals.dispatch import without_modes
from flopwatch.torch_internals.modules import own_buffers, own_parameters
from flopwatch.torch_internals.tensors import handles_its_operators


@contextmanager
def cast_weights(found: Found, precision: str) -> Iterator[None]:
    """In place, so that an optimizer keeps them. Quantized weights stay as they are.

    Buffers follow where they have the dtype that most weights had: the others are kept wide on purpose. So does an
    optimizer's state, where it has its weight's dtype.
    """
    dtype, modules = getattr(torch, PRECISIONS[precision].weights), found.modules
    weights = {each for module in modules for each in own_parameters(module).values() if _is_castable(each)}
    buffers = {each for module in modules for each in own_buffers(module).values() if _is_castable(each)}
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += 0 if is_lazy(weight) else weight.numel()
    usual = [each for each, _ in sizes.most_common(1)]
    state = [each for held, *_ in found.objects if isinstance(held, Optimizer) for each in _state_of(held, weights)]
    with ExitStack() as undo:
        for tensor in (*weights, *(each for each in buffers if each.dtype in usual), *state):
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

    with muted():  # Modes stay on, so that a weight-free run still knows a mask's values.
        return map_tensors(cast, inputs)


def autocast_for(precision: str | None, weights: Callable[[], Iterable[torch.Tensor]]) -> AbstractContextManager[Any]:
    """A precision without autocast switches off a block around the count."""
    if precision is None:
        return nullcontext()
    dtype, device = PRECISIONS[precision].autocast, _device_of(weights())
    if dtype is not None:
        return torch.autocast(device, getattr(torch, dtype))
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_on else nullcontext()


def after_autocast(weights: Iterable[torch.Tensor]) -> AbstractContextManager[Any]:
    """For a backward pass that starts inside the block. It runs as if that had ended, and freed its casts."""
    torch.clear_autocast_cache()
    return torch.autocast(_device_of(weights), enabled=False)


def _device_of(weights: Iterable[torch.Tensor]) -> str:
    return next((weight.device.type for weight in weights if not weight.is_meta), "cpu")


def _state_of(optimizer: Optimizer, weights: set[torch.Tensor]) -> Iterator[torch.Tensor]:
    for weight, state in optimizer.state.items():
        if isinstance(weight, torch.Tensor) and weight in weights:
            moments = tensors_of({name: value for name, value in state.items() if name != "step"})
            yield from (each for each in moments if each.dtype is weight.dtype and each.ndim == weight.ndim)


def _is_castable(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return tensor is not None and tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1


def _cast(tensor: torch.Tensor, dtype: torch.dtype, precision: str) -> None:
    if handles_its_operators(tensor):
        raise InputError(
            f"precision={precision!r} cannot cast a {type(tensor).__name__} weight from {tensor.dtype}. Build the "
            f"model in {dtype}, or leave the precision out."
        )
    with muted(), torch.inference_mode(False), torch.no_grad():
        data = tensor.data.to(dtype)
    _put(tensor, data, None)


def _put(tensor: torch.Tensor, data: torch.Tensor, gradient: torch.Tensor | None) -> None:
    with without_modes():
        tensor.grad = None
        tensor.data = data
        tensor.grad = gradient
