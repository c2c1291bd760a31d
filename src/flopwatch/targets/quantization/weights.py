"""A tensor with the shape and dtype of a float weight, which holds only codes and scales.

The model's own code goes on using it, so it serves for fused experts as for linear layers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from flopwatch.targets.quantization.operators import dequantize
from flopwatch.torch_internals.dispatch import mapped, operator_of
from flopwatch.torch_internals.tensors import new_wrapper

_SAME = ("aten::detach", "aten::alias")
_TURNS = ("aten::t", "aten::transpose", "aten::permute")
_PRODUCTS = ("aten::mm", "aten::bmm", "aten::_grouped_mm", "transformers::grouped_mm_fallback")


class Packing(Protocol):
    def pack(self, weight: Tensor) -> list[Tensor]:
        """The parts of a weight that has a row for each output."""

    def product(self, x: Tensor, parts: Sequence[Tensor], offsets: Tensor | None) -> Tensor: ...


def quantized(weight: Tensor, packing: Packing, is_turned: bool) -> nn.Parameter:
    """A weight that `is_turned` has a row for each input."""
    parts = packing.pack(weight.mT if is_turned else weight)
    return nn.Parameter(QuantizedWeight(parts, packing, is_turned, weight.shape, weight.dtype), requires_grad=False)


class QuantizedWeight(Tensor):
    packing: Packing
    is_turned: bool
    part_names: list[str]

    def __new__(
        cls, parts: Sequence[Tensor], packing: Packing, is_turned: bool, shape: Sequence[int], dtype: torch.dtype
    ) -> QuantizedWeight:
        self: QuantizedWeight = new_wrapper(cls, shape, dtype, parts[0].device)
        named = {f"part_{index}": part for index, part in enumerate(parts)}
        vars(self).update(named, part_names=list(named), packing=packing, is_turned=is_turned)
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({tuple(self.shape)}, {self.packing})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self.part_names, (self.packing, self.is_turned, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, shape: Sequence[int], _: Any) -> QuantizedWeight:
        packing, is_turned, dtype = context
        return QuantizedWeight(list(parts.values()), packing, is_turned, shape, dtype)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rows = None
        if function is functional.linear and args and args[0].ndim > 2:
            # Else a strided input would meet a copy of the weight for each sample.
            rows, args = args[0].shape[:-1], (args[0].flatten(0, -2), *args[1:])
        result = Tensor.__torch_function__(function, (), args, kwargs)
        return result if rows is None else result.unflatten(0, rows)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operator, kwargs = operator_of(function), kwargs or {}
        if operator.is_composite:
            return operator.run_decomposed(args, kwargs)
        if isinstance(args[0], cls) and (view := args[0].seen_through(operator.name, args[1:], kwargs)) is not None:
            return view
        if operator.name in _PRODUCTS and _is_ready(*args[:2]):
            offsets = operator.argument("offs", args, kwargs) if "grouped" in operator.name else None
            return args[1].packing.product(args[0], args[1].parts(), offsets)
        if operator.name in _PRODUCTS[:2] and isinstance(weight := args[0], cls) and not weight.is_turned:
            return weight.packing.product(mapped(cls, cls.unpacked, args[1]).mT, weight.parts(), None).mT.contiguous()
        if operator.name == "aten::addmm" and not kwargs and _is_ready(*args[1:]):
            return args[2].packing.product(args[1], args[2].parts(), None).add_(args[0])
        # As in backward, for which no library has a kernel.
        args, kwargs = mapped(cls, cls.unpacked, (args, kwargs))
        return function(*args, **kwargs)

    def parts(self) -> list[Tensor]:
        return [vars(self)[name] for name in self.part_names]

    def unpacked(self) -> Tensor:
        whole: Tensor = dequantize(self.parts(), _turned(self.shape) if self.is_turned else self.shape, self.dtype)
        return whole.mT if self.is_turned else whole

    def seen_through(self, op: str, args: Any, kwargs: Any) -> QuantizedWeight | None:
        """The result of an operator that needs no unpacking, or else None."""
        parts, is_turned, shape, dtype = self.parts(), self.is_turned, tuple(self.shape), self.dtype
        if op in _TURNS and _swaps_the_last_two(op, args, len(shape)):
            is_turned, shape = not is_turned, _turned(shape)
        elif op == "aten::_to_copy":
            dtype, parts = kwargs.get("dtype") or dtype, [part.to(kwargs.get("device")) for part in parts]
        elif len(shape) == 3 and (chosen := _chosen_experts(op, args)) is not None:
            parts = [part[chosen] for part in parts]
            shape = (*parts[0].shape[:-2], *shape[-2:])
        elif op not in _SAME and not (op in ("aten::view", "aten::expand") and tuple(args[0]) == shape):
            return None
        with torch.inference_mode(self.is_inference()):  # A view is of the same kind as its base.
            return QuantizedWeight(parts, self.packing, is_turned, shape, dtype)


def _is_ready(x: Tensor, weight: Tensor) -> bool:
    return isinstance(weight, QuantizedWeight) and weight.is_turned and not isinstance(x, QuantizedWeight)


def _turned(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _swaps_the_last_two(op: str, args: Any, ndim: int) -> bool:
    if op == "aten::permute":
        return tuple(dim % ndim for dim in args[0]) == _turned(range(ndim))
    return op == "aten::t" or {dim % ndim for dim in args} == {ndim - 2, ndim - 1}


def _chosen_experts(op: str, args: Any) -> Any:
    if op == "aten::select" and args[0] == 0:
        return args[1]
    return args[0][0] if op == "aten::index" and len(args[0]) == 1 and args[0][0].ndim <= 1 else None
