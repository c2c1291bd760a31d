"""Gives a size to each dimension that a file leaves open."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx

from flopwatch.errors import InputError, did_you_mean
from flopwatch.importers.onnx.nodes import dtype_name
from flopwatch.report.call import Shape, TensorSpec, listing, shape_words

ASSUMED = "The file leaves sizes open, and these were assumed"

_DEFAULTS = {"batch": 1, "past": 0, "seq": 128, "height": 224, "width": 224}
_FLAGS = {"batch": "--batch", "seq": "--seq", "height": "--size", "width": "--size"}
_ROLES_BY_NAME = {
    "batch": r".*batch.*|n|b|bs|bsz",
    "total": r"total.*(seq|len).*|.*past.*\+.*|.*\+.*past.*",
    "past": r".*past.*",
    "seq": r".*(seq|token|phoneme).*",
    "height": r"(.*_)?height|h",
    "width": r"(.*_)?width|w",
}
_MADE_UP = re.compile(r"([su]\d+|unk__\d+|.*_dynamic_axes_\d+|.*_dim_?\d+|none|\?|-1|)", re.IGNORECASE)
_LARGEST_SIZE = 2**40


@dataclass(frozen=True)
class Sizes:
    """What the user chose."""

    given: Sequence[tuple[str | None, Shape, str | None]] = ()
    """The name of an input or of a dimension, if any, a shape, and a dtype, if any."""
    batch: int | None = None
    seq: int | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class _Input:
    name: str
    dtype: str
    dims: tuple[int | str, ...] | None
    """An open one is its name in the file, or else "input[axis]". None if not even their number is stated."""

    def __str__(self) -> str:
        return f"{self.name}={'?' if self.dims is None else 'x'.join(map(str, self.dims)) or '()'}"

    def role(self, axis: int) -> str | None:
        assert self.dims is not None
        dims, label = self.dims, str(self.dims[axis])
        for role, pattern in _ROLES_BY_NAME.items():
            if label != f"{self.name}[{axis}]" and re.fullmatch(pattern, label, re.IGNORECASE):
                return role
        if isinstance(dims[axis], str) and label != f"{self.name}[{axis}]" and not _MADE_UP.fullmatch(label):
            return "seq" if (len(dims), axis) == (2, 1) and "int" in self.dtype else None
        if axis == 0:
            return "batch" if len(dims) > 1 else None
        if len(dims) == 2 and "int" in self.dtype:
            return "seq"
        if len(dims) == 4 and (dims[1] in (1, 3, 4) or dims[3] in (1, 3)):
            first = 2 if dims[1] in (1, 3, 4) else 1
            return {first: "height", first + 1: "width"}.get(axis)
        return None


@dataclass
class Bound:
    specs: dict[str, TensorSpec] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of each open dimension."""
    roles: dict[str, int] = field(default_factory=dict)
    """The size of the first open dimension that is a "batch", a "seq" and so on."""
    notes: list[str] = field(default_factory=list)


def bind(graph: onnx.GraphProto, file: str, chosen: Sizes) -> Bound:
    stored = {each.name for each in graph.initializer}  # Old files list their weights among the inputs.
    inputs = [_read(each) for each in graph.input if each.name not in stored and each.type.HasField("tensor_type")]
    bound = Bound()
    shapes = _take_given(inputs, file, chosen, bound.sizes)
    height, width = chosen.size or (None, None)
    flags = {"batch": chosen.batch, "seq": chosen.seq, "height": height, "width": width}
    places = [(each, dim, each.role(axis)) for each in inputs for axis, dim in enumerate(each.dims or ())]
    open_ones = [(each, dim, role) for each, dim, role in places if isinstance(dim, str)]
    for role, size in flags.items():
        if size is None or any(own == role and dim not in bound.sizes for _, dim, own in open_ones):
            continue
        if not any(own == role and bound.sizes.get(str(dim), dim) == size for _, dim, own in places):
            raise InputError(
                f"{_FLAGS[role]} has no open dimension to set in {file}, whose inputs are {listing(inputs)}. Leave it "
                "out. --input sets any open one; for a fixed one, export the model again."
            )
    assumed = []
    for each, dim, kind in sorted(open_ones, key=lambda place: place[2] == "total"):
        if dim not in bound.sizes:
            if kind is None:
                raise InputError(
                    f"{file} leaves {dim} open in {each}. Give the input's shape, as in --input {each.name}=SHAPE, or "
                    f"that size alone, as in --input '{dim}=N'."
                )
            if kind == "total":
                bound.sizes[dim] = bound.roles.get("past", 0) + bound.roles.get("seq", chosen.seq or _DEFAULTS["seq"])
            else:
                bound.sizes[dim] = flags.get(kind) or bound.roles.get(kind, _DEFAULTS[kind])
            if flags.get(kind) is None:
                assumed.append(f"{dim} = {bound.sizes[dim]:,}" + (f" ({_FLAGS[kind]})" if kind in _FLAGS else ""))
        if kind is not None:
            bound.roles.setdefault(kind, bound.sizes[dim])
    if max(bound.sizes.values(), default=0) > _LARGEST_SIZE:
        raise InputError(f"A dimension of {file} can be at most {_LARGEST_SIZE:,}. Choose smaller inputs.")
    for each in inputs:
        if each.dims is None and each.name not in shapes:
            raise InputError(
                f"{file} states no shape for {each.name}. Give one, as in --input {each.name}=1x3x224x224."
            )
        shape = shapes.get(each.name) or tuple(bound.sizes[d] if isinstance(d, str) else d for d in each.dims or ())
        bound.specs[each.name] = TensorSpec(shape, each.dtype)
    if assumed:
        bound.notes.append(f"{ASSUMED}: {listing(assumed)}. --input sets any.")
    return bound


def _read(info: onnx.ValueInfoProto) -> _Input:
    tensor = info.type.tensor_type
    dims = tuple(
        dim.dim_value
        if dim.dim_value > 0
        else dim.dim_param
        if dim.dim_param not in ("", "?", "None", "-1")
        else f"{info.name}[{axis}]"
        for axis, dim in enumerate(tensor.shape.dim)
    )
    return _Input(info.name, dtype_name(tensor.elem_type), dims if tensor.HasField("shape") else None)


def _take_given(inputs: list[_Input], file: str, chosen: Sizes, sizes: dict[str, int]) -> dict[str, Shape]:
    """The shapes of --input by name. What they say about open dimensions goes into `sizes`."""
    by_name = {each.name: each for each in inputs}
    open_names = [dim for each in inputs for dim in each.dims or () if isinstance(dim, str)]
    unnamed = (each for each in inputs if each.name not in {name for name, _, _ in chosen.given})
    shapes: dict[str, Shape] = {}

    def settle(dim: str, size: int) -> None:
        if sizes.setdefault(dim, size) != size:
            raise InputError(f"--input makes {dim} both {sizes[dim]} and {size}. In {file} they are one size.")

    for name, shape, dtype in chosen.given:
        if name is not None and name not in by_name and name in open_names and len(shape) == 1:
            settle(name, shape[0])
            continue
        each = next(unnamed, None) if name is None else by_name.get(name)
        if each is None:
            what = "no further input" if name is None else f"no input {name!r}"
            hint = did_you_mean(name or "", [*by_name, *dict.fromkeys(open_names)])
            raise InputError(f"{file} has {what}.{hint} It takes {listing(inputs) or 'none'}.")
        if dtype not in (None, each.dtype):
            raise InputError(f"{each.name} is {each.dtype} in {file}, and not {dtype}. Leave the dtype out.")
        pairs = list(zip(each.dims or (), shape, strict=False))
        if each.dims is not None and (
            len(each.dims) != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs)
        ):
            raise InputError(
                f"{file} takes {each}, which {shape_words(shape)} does not fit. Only open dimensions can change; for "
                "another size of a fixed one, export the model again."
            )
        for dim, size in pairs:
            if isinstance(dim, str):
                settle(dim, size)
        shapes[each.name] = shape
    return shapes
