"""Pairwise distances. They are no MACs, also where a kernel uses a matrix product for them."""

from __future__ import annotations

import math

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, TensorSpec
from flopwatch.rules.families.sizes import broadcast, bytes_like, work
from flopwatch.rules.table import builtin

_FORWARD = "3 per pair and coordinate: a difference, a power and the sum."
_BACKWARD = "4 per pair and coordinate, for each side that gets a gradient."


def _pairs(left: TensorSpec, right: TensorSpec) -> int:
    return math.prod(broadcast((left.shape[:-2], right.shape[:-2]))) * left.shape[-2] * right.shape[-2]


@builtin("_cdist_forward _euclidean_dist", formula=_FORWARD)
def between(call: Call) -> Cost:
    left, right = call.args[:2]
    pairs = _pairs(left, right)
    return work(call, 3 * pairs * left.shape[-1], writes=pairs * left.itemsize)


@builtin("_pdist_forward", formula=_FORWARD)
def within(call: Call) -> Cost:
    points = call.args[0]
    pairs = math.comb(points.shape[0], 2)
    return work(call, 3 * pairs * points.shape[1], writes=pairs * points.itemsize)


@builtin("_cdist_backward _pdist_backward", formula=_BACKWARD)
def distance_backward(call: Call) -> Cost:
    gradient, points = call.args[:2]
    sides = 2 if call.op == "aten::_pdist_backward" else 1
    return work(call, 4 * sides * gradient.numel * points.shape[-1], writes=bytes_like(points))
