"""What all contractions have in common."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, TensorSpec
from flopwatch.rules.traffic import moved_bytes


def contraction(call: Call, operand: TensorSpec, products: int, results: int, other_flops: int = 0) -> Cost:
    """`products` multiply-adds in `operand`'s dtype that give `results` elements. A complex one is four."""
    if operand.is_complex:
        products, other_flops = 4 * products, 2 * other_flops
    return Cost(macs=products, other_flops=other_flops, bytes=moved_bytes(call, results, operand))


def row_count(tensor: TensorSpec) -> int:
    """The vectors along the last dimension."""
    return tensor.numel // tensor.shape[-1] if tensor.shape[-1] else 0
