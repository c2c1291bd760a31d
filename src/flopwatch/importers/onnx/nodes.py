"""A node with what is known of its inputs and results."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import onnx
from onnx import helper, numpy_helper

from flopwatch.report.call import Call, CannotPriceError, Shape, TensorSpec

MOST_VALUES = 2**14
"""The elements of a tensor whose values are followed."""
SHAPE_LOST = "a shape depends on the data, or on an unknown node"

_RENAMED = {"float": "float32", "double": "float64", "float8e4m3fn": "float8_e4m3fn", "float8e5m2": "float8_e5m2"}


@cache
def dtype_name(number: int) -> str:
    name = onnx.TensorProto.DataType.Name(number).lower() if number in onnx.TensorProto.DataType.values() else ""
    return _RENAMED.get(name, name)


@cache
def dtype_number(name: str) -> int:
    if not name:
        raise ValueError("a tensor has no known dtype")
    return next(int(number) for number in onnx.TensorProto.DataType.values() if dtype_name(number) == name)


@dataclass(eq=False)
class Value:
    """One edge of the graph."""

    type: onnx.TypeProto = field(default_factory=onnx.TypeProto)
    data: Any = None
    """A NumPy array, where the values follow from constants and shapes."""
    stored: tuple[Stored, ...] = ()
    """The tensors of the file that it is made from, if nothing else goes into it."""
    module: str | None = None
    """Where it was computed from the model's inputs. None for constants, sizes and the inputs themselves."""
    is_data: bool = False
    """It depends on the values of the model's inputs."""

    @classmethod
    def like(cls, spec: TensorSpec) -> Value:
        return cls(helper.make_tensor_type_proto(dtype_number(spec.dtype), spec.shape))

    @classmethod
    def holding(cls, array: Any) -> Value:
        return cls(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape), array)

    @classmethod
    def of_tensor(cls, tensor: onnx.TensorProto, name: str, is_initializer: bool) -> Value:
        value = cls(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
        if (spec := value.spec) is not None:
            value.stored = (Stored(name, spec, is_initializer),)
            if spec.numel <= MOST_VALUES and tensor.data_location != onnx.TensorProto.EXTERNAL:
                with suppress(ValueError, TypeError, KeyError):  # Its values were left out, or are damaged.
                    value.data = numpy_helper.to_array(tensor)
        return value

    @cached_property
    def spec(self) -> TensorSpec | None:
        """None unless it is a tensor with every size known."""
        tensor = self.type.tensor_type
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
        if not tensor.HasField("shape") or not tensor.elem_type or min(shape, default=0) < 0:
            return None
        spec = TensorSpec(shape, dtype_name(tensor.elem_type))
        is_packed = spec.dtype in ("int4", "uint4", "float4e2m1")
        return TensorSpec(shape, spec.dtype, stored=(spec.numel + 1) // 2) if is_packed else spec


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor in the file."""

    name: str
    spec: TensorSpec
    is_initializer: bool


@dataclass
class Node:
    op: str
    """With its domain, such as "onnx::Conv" or "com.microsoft::Attention"."""
    attributes: dict[str, Any]
    inputs: Sequence[Value | None]
    """None for an optional one that is left out."""
    outputs: list[Value] = field(default_factory=list)
    module: str = ""
    counts_masks: bool = False

    @property
    def kind(self) -> str:
        return self.op.rpartition(":")[2]

    def __getitem__(self, position: int) -> TensorSpec:
        """An input that the operator needs."""
        if (spec := self.optional(position)) is None:
            raise CannotPriceError("it lacks an input")
        return spec

    def optional(self, position: int) -> TensorSpec | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        return None if value is None else _spec(value)

    def values(self, position: int) -> list[Any] | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        return None if value is None or value.data is None else list(value.data.reshape(-1).tolist())

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(_spec(value) for value in self.inputs if value is not None)

    @property
    def result(self) -> TensorSpec:
        return _spec(self.outputs[0])

    def gives(self, *results: TensorSpec | None) -> None:
        """For an operator whose results the `onnx` package cannot infer."""
        for position, spec in enumerate(results[: len(self.outputs)]):
            if spec is not None:
                self.outputs[position] = Value.like(spec)


def _spec(value: Value) -> TensorSpec:
    if value.spec is None:
        raise CannotPriceError(SHAPE_LOST)
    return value.spec


def call(op: str, result: TensorSpec, *args: Any, **facts: Any) -> Call:
    """A bare name is in `aten`."""
    return Call(op if "::" in op else f"aten::{op}", args, outputs=(result,), facts=facts)


def shaped(like: TensorSpec, shape: Shape) -> TensorSpec:
    return TensorSpec(shape, like.dtype)


def typed(like: TensorSpec, dtype: str) -> TensorSpec:
    return TensorSpec(like.shape, dtype)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {each.name: _plain(helper.get_attribute_value(each)) for each in node.attribute}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
