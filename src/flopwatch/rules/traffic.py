"""Memory traffic, for rules that cannot rely on the default."""

from __future__ import annotations

from flopwatch.rules.call import Call, TensorSpec


def read_bytes(call: Call) -> int:
    return sum(tensor.nbytes for tensor in call.input_tensors)


def moved_bytes(call: Call, written: int, like: TensorSpec) -> int:
    """Inputs plus outputs. A trace has no outputs, so there they are `written` elements of `like`'s dtype."""
    if call.outputs is None:
        return read_bytes(call) + written * like.itemsize
    return read_bytes(call) + sum(tensor.nbytes for tensor in call.output_tensors)
