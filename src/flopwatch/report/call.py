"""An operator call and its cost, as plain data: what a rule is given and returns, and what a row keeps."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, get_args

from flopwatch.errors import InputError

Shape = tuple[int, ...]
Phase = Literal["forward", "backward", "recompute", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
_SHOWN_TENSORS = 6


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor without its values."""

    shape: Shape
    dtype: str
    """A name, such as "float32"."""
    layout: str = "strided"
    """Or "nested", or a sparse layout such as "sparse_coo"."""
    stored: int | None = None
    """The elements in memory, where that is not `numel`: a sparse or an expanded tensor."""
    pieces: tuple[Shape, ...] = ()
    """The shapes inside a nested tensor, whose `shape` is the padded one."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.pieces)) if self.pieces else math.prod(self.shape)

    @property
    def stored_numel(self) -> int:
        return self.numel if self.stored is None else self.stored

    @property
    def is_sparse(self) -> bool:
        return self.layout.startswith("sparse")

    @property
    def is_complex(self) -> bool:
        return "complex" in self.dtype

    @property
    def itemsize(self) -> int:
        return _itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes of the stored values. A sparse tensor's indices are left out."""
        return self.stored_numel * _itemsize(self.dtype)

    def __str__(self) -> str:
        return shape_words(self.shape)


@dataclass(frozen=True, slots=True)
class Call:
    """One operator call. Tensors are TensorSpecs, lists are tuples, and dtypes and devices are names."""

    op: str
    """Such as "aten::mm", with no overload."""
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The keyword-only arguments, but for `out=` tensors."""
    outputs: tuple[Any, ...] | None = None
    """One entry per result. None in a trace, which does not record them."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The few tensor values that matter, reduced to integers: allowed mask pairs, sequence lengths."""
    names: tuple[str, ...] = ()
    """The arguments' names, in the schema's order. Empty for `aten`, and in a trace."""

    def __hash__(self) -> int:
        return hash((self.op, self.args, self.outputs, frozenset(self.kwargs.items()), frozenset(self.facts.items())))

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        """An argument wherever it stands: a trace lists keyword-only arguments by position too."""
        value = self.kwargs.get(name, self.args[position] if position < len(self.args) else None)
        return default if value is None else value

    def named(self, *names: str, default: Any = None) -> Any:
        """The first of these arguments that is given. Libraries and their releases name the same thing differently."""
        if not self.names:
            raise CannotPriceError("the names of its arguments are not known")
        positions = {name: self.names.index(name) if name in self.names else len(self.args) for name in names}
        values = (self.arg(position, name) for name, position in positions.items())
        return next((value for value in values if value is not None), default)

    @property
    def input_tensors(self) -> list[TensorSpec]:
        return list(tensors_in((self.args, tuple(self.kwargs.values()))))

    @property
    def output_tensors(self) -> list[TensorSpec]:
        return list(tensors_in(self.outputs or ()))


def tensors_in(values: tuple[Any, ...] | list[Any]) -> Iterator[TensorSpec]:
    for value in values:
        if isinstance(value, TensorSpec):
            yield value
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def shape_words(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def listing(tensors: Sequence[object]) -> str:
    """The first few, as a report shows a call's or a run's inputs."""
    more = len(tensors) - _SHOWN_TENSORS
    return ", ".join(map(str, tensors[:_SHOWN_TENSORS])) + (f" and {more} more" if more > 0 else "")


@cache
def _itemsize(dtype: str) -> int:
    """Every dtype's name starts with its width in bits. Narrower ones take a byte."""
    bits = re.search(r"\d+", dtype)
    return max(int(bits.group()) // 8, 1) if bits else 1


@dataclass(frozen=True, kw_only=True, slots=True)
class Cost:
    """Multiply-adds of contractions, all other arithmetic, and memory traffic.

    `bytes=None` in a rule's result stands for the default: the call's inputs plus its outputs.
    """

    macs: int = 0
    other_flops: int = 0
    bytes: int | None = None

    def __post_init__(self) -> None:
        for name in ("macs", "other_flops", "bytes"):
            value = getattr(self, name)
            if not (type(value) is int and value >= 0) and not (value is None and name == "bytes"):
                object.__setattr__(self, name, _as_count(name, value))

    @property
    def matmul_flops(self) -> int:
        return 2 * self.macs

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.other_flops

    def __add__(self, other: Cost) -> Cost:
        if not isinstance(other, Cost):
            return NotImplemented
        moved = None if self.bytes is None and other.bytes is None else (self.bytes or 0) + (other.bytes or 0)
        return Cost(macs=self.macs + other.macs, other_flops=self.other_flops + other.other_flops, bytes=moved)

    def __radd__(self, other: int) -> Cost:
        """Lets `sum` start from 0."""
        return self if other == 0 else NotImplemented


def _as_count(name: str, value: Any) -> int:
    """NumPy integers and whole floats such as 4e9 become Python integers."""
    try:
        count = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        count = -1
    if count < 0:
        raise InputError(f"Cost({name}=...) takes a whole number of 0 or more, not {value!r}.")
    return count


@dataclass(frozen=True, slots=True)
class Part:
    """A cost with tags. The rule of a fused operator may return several."""

    cost: Cost
    phase: Phase | None = None
    """Where it is not the call's own."""
    module: str = ""
    """A child of the calling module, such as "self_attn.out_proj"."""
    dtype: str | None = None
    """The dtype of the arithmetic, where it is not that of the first floating-point input."""
    communicated_bytes: int = 0


class CannotPriceError(Exception):
    """Raised by a rule that lacks what it needs. The message is the reason that the report gives."""
