"""Turns the four `Input` lists of an operator's event into a Call."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import msgspec

from flopwatch.importers.trace.layout import Args
from flopwatch.report.call import Call, CannotPriceError, TensorSpec
from flopwatch.rules import table

NO_SHAPES = "the trace does not record its shapes"

_DTYPES = {
    "float": "float32",
    "double": "float64",
    "c10::Half": "float16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "int": "int32",
    "unsigned int": "uint32",
    **dict.fromkeys(("short int", "short"), "int16"),
    **dict.fromkeys(("short unsigned int", "unsigned short"), "uint16"),
    **dict.fromkeys(("long int", "long", "long long", "long long int", "__int64"), "int64"),
    **dict.fromkeys(("long unsigned int", "unsigned long", "unsigned long long", "unsigned __int64"), "uint64"),
    "c10::complex<c10::Half>": "complex32",
    "c10::complex<float>": "complex64",
    "c10::complex<double>": "complex128",
}
_NO_TENSOR = {"", "Scalar", "ScalarList", "GenericList", "None", "Int", "Double", "Bool", "Device", "String"}
_CONSTANTS = {"": None, "None": None, "True": True, "False": False}
# Compiled graphs call these with `out=`, which a trace lists as one more input.
_INPUT_COUNTS = {"aten::mm": 2, "aten::bmm": 2, "aten::addmm": 5, "aten::baddbmm": 5}


def pack_arguments(args: Args) -> bytes:
    """A hashable form. Empty where there are no shapes."""
    shapes = args.shapes or args.old_shapes
    return b",".join((args.types, shapes, args.strides, args.values)) if shapes else b""


def arguments_of(packed: bytes, list_dtype: str = "float32") -> tuple[Any, ...]:
    """Tensors in a list have no recorded dtype. They get that of a floating-point tensor beside them, else this."""
    if not packed:
        raise CannotPriceError(NO_SHAPES)
    try:
        lists = [each or [] for each in msgspec.json.decode(b"[%b]" % packed)]
        floats = (dtype for dtype in map(_dtype, lists[0]) if "float" in dtype)
        list_dtype = next(floats, list_dtype)
        return tuple(_argument(list_dtype, *recorded) for recorded in zip_longest(*lists))
    except (TypeError, ValueError, AttributeError, msgspec.DecodeError):
        raise CannotPriceError("its recorded shapes are not valid") from None


def call_of(op: str, packed: bytes, list_dtype: str) -> Call:
    rule = table.find(op)
    if rule is not None and rule.is_view:
        return Call(op)
    try:
        args = arguments_of(packed, list_dtype)
    except CannotPriceError as error:
        return Call(op, facts={"uncounted": str(error)} if rule is not None else {})
    if op in _INPUT_COUNTS and args and isinstance(args[-1], TensorSpec):
        args = args[: _INPUT_COUNTS[op]]
    call = Call(op, args)
    if rule is not None and rule.is_builtin and any(tensor.is_sparse for tensor in call.input_tensors):
        return Call(op, args, facts={"uncounted": "the trace does not record how much of a sparse tensor is stored"})
    return call


def _argument(list_dtype: str, kind: str, shape: Any, strides: Any, value: Any) -> Any:
    if kind == "TensorList":
        # A list of more than 30 tensors is recorded as an empty one.
        listed = zip_longest(shape, strides or ())
        return tuple(_tensor(each, steps, list_dtype) for each, steps in listed) or None
    return _scalar(value) if kind in _NO_TENSOR else _tensor(shape, strides, _dtype(kind))


def _tensor(sizes: Any, strides: Any, dtype: str) -> TensorSpec:
    shape = tuple(sizes)
    if set(map(type, shape)) - {int}:
        shape = msgspec.convert(shape, tuple[int, ...], strict=False)  # Other tools may write 12 back as 12.0.
    if min(shape, default=0) < 0 or math.prod(shape) >= 2**63:
        raise ValueError(shape)
    if shape and strides == []:
        return TensorSpec(shape, dtype, "sparse")
    if strides and 0 in strides:
        stored = math.prod(size for size, stride in zip(shape, strides, strict=True) if stride)
        return TensorSpec(shape, dtype, stored=min(stored, math.prod(shape)))
    return TensorSpec(shape, dtype)


@lru_cache(maxsize=256)
def _dtype(name: str) -> str:
    """From the C++ type. Those under c10 that are not listed differ from their dtype's name only in case."""
    name = re.sub(r"\b(struct|class) ", "", name)
    return _DTYPES.get(name) or name.removeprefix("c10::").lower()


def _scalar(value: Any) -> Any:
    """torch writes these as text. Other tools may write them back as they are."""
    if isinstance(value, list):
        return tuple(map(_scalar, value))
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    if value.startswith("["):
        return tuple(_scalar(item.strip()) for item in value[1:-1].split(",") if item.strip())
    if value in _CONSTANTS:
        return _CONSTANTS[value]
    for kind in (int, float, complex):
        try:
            return kind(value)
        except ValueError:
            continue
    return value
