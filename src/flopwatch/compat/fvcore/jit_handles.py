"""Helpers for writing the handles that `set_op_handle` takes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

__all__ = ["Handle", "elementwise_flop_counter", "generic_activation_jit", "get_shape"]

Handle = Callable[[list[Any], list[Any]], Any]
"""Takes an operator's inputs and outputs, and returns a number, or a Counter of numbers by name."""


def get_shape(val: Any) -> list[int] | None:
    """None for a value that is no tensor."""
    return val.type().sizes() if val.isCompleteTensor() else None


def elementwise_flop_counter(input_scale: float = 1, output_scale: float = 0) -> Handle:
    """A handle that charges by the elements of the first input and the first output."""

    def handle(inputs: list[Any], outputs: list[Any]) -> float:
        sides = ((input_scale, inputs), (output_scale, outputs))
        return sum(scale * _elements(values[0]) for scale, values in sides if scale)

    return handle


def generic_activation_jit(op_name: str | None = None) -> Handle:
    """A handle that counts the elements of the first output, under `op_name` if given."""

    def handle(inputs: list[Any], outputs: list[Any]) -> int | Counter[str]:
        elements = _elements(outputs[0])
        return elements if op_name is None else Counter({op_name: elements})

    return handle


def _elements(value: Any) -> int:
    shape = get_shape(value)
    return 0 if shape is None else math.prod(shape)
