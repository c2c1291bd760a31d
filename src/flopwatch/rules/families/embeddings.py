"""Look-ups in a table, alone or pooled in bags. They read only the rows that they take."""

from __future__ import annotations

import math

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, TensorSpec
from flopwatch.rules.families.sizes import nbytes, work
from flopwatch.rules.table import builtin


def _taken(table: TensorSpec, indices: TensorSpec) -> int:
    return indices.numel * math.prod(table.shape[1:])


def _taken_bytes(table: TensorSpec, indices: TensorSpec) -> int:
    return min(table.nbytes, _taken(table, indices) * table.itemsize)


@builtin("embedding", formula="No FLOPs.")
def embedding(call: Call) -> Cost:
    table, indices = call.args[:2]
    reads = indices.nbytes + _taken_bytes(table, indices)
    return work(call, reads=reads, writes=_taken(table, indices) * table.itemsize)


@builtin("embedding_dense_backward", formula="1 per element of the rows taken. Writes the whole table's gradient.")
def embedding_backward(call: Call) -> Cost:
    gradient = call.args[0]
    table_size = call.arg(2, "num_weights", 0) * gradient.shape[-1]
    return work(call, gradient.numel, writes=table_size * gradient.itemsize)


@builtin("embedding_renorm embedding_renorm_", formula="3 per element, as if each row were scaled.", estimate=True)
def embedding_renorm(call: Call) -> Cost:
    table, indices = call.args[:2]
    flops = 3 * min(table.numel, _taken(table, indices))
    touched = _taken_bytes(table, indices) if call.op.endswith("_") else table.nbytes
    return Cost(other_flops=flops, bytes=indices.nbytes + 2 * touched)


@builtin(
    "_embedding_bag _embedding_bag_forward_only",
    formula="1 per element of the rows taken, and 1 more with per-sample weights.",
)
def embedding_bag(call: Call) -> Cost:
    table, indices, offsets = call.args[:3]
    weights = call.arg(6, "per_sample_weights")
    bags = offsets.numel - bool(call.arg(7, "include_last_offset"))
    reads = nbytes(indices, offsets, weights) + _taken_bytes(table, indices)
    flops = _taken(table, indices) * (1 + (weights is not None))
    return work(call, flops, reads=reads, writes=bags * table.shape[1] * table.itemsize)


@builtin(
    "_embedding_bag_backward _embedding_bag_dense_backward",
    formula="1 per element of the rows taken, and 1 more with per-sample weights.",
)
def embedding_bag_backward(call: Call) -> Cost:
    gradient, indices = call.args[:2]
    rows_at, weights_at = (5, 8) if "dense" in call.op else (6, 10)
    flops = _taken(gradient, indices) * (1 + (call.arg(weights_at, "per_sample_weights") is not None))
    return work(call, flops, writes=call.arg(rows_at, "num_weights", 0) * gradient.shape[1] * gradient.itemsize)


@builtin("_embedding_bag_per_sample_weights_backward", formula="2 per element of the rows taken.")
def sample_weights_backward(call: Call) -> Cost:
    gradient, table, indices, *rest = call.args
    reads = nbytes(gradient, indices, *rest) + _taken_bytes(table, indices)
    return work(call, 2 * _taken(table, indices), reads=reads, writes=indices.numel * table.itemsize)
