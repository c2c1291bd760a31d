"""What one piece of work costs."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

from flopwatch.errors import InputError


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
