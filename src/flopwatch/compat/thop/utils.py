"""THOP's number format."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

_SUFFIXES = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("K", 1e3))


def clever_format(nums: Any, format: str = "%.2f") -> str | tuple[str, ...]:
    """One number gives a string such as "1.82G", and several a tuple. Under a thousand the suffix is "B"."""
    is_single = not isinstance(nums, Iterable) or getattr(nums, "ndim", 1) == 0
    texts = tuple(_scaled(float(number), format) for number in ([nums] if is_single else nums))
    return texts[0] if len(texts) == 1 else texts


def _scaled(number: float, format: str) -> str:
    suffix, scale = next((entry for entry in _SUFFIXES if abs(number) > entry[1]), ("B", 1.0))
    return format % (number / scale) + suffix
