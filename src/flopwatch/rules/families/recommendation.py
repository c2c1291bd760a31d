"""FBGEMM's batched embedding tables, and its operators on sparse features and jagged tensors.

Pooling is no contraction, as in `_embedding_bag`. The tables' backward pass, with its fused update, has no rule.
"""

from __future__ import annotations

import math
from typing import Any

from flopwatch.report.call import Call, CannotPriceError, Cost, TensorSpec
from flopwatch.rules.families.quantization import DEQUANTIZE_FLOPS
from flopwatch.rules.families.sizes import (
    by_position,
    bytes_like,
    count_tensors,
    nbytes,
    read_bytes,
    required,
    row_count,
    tensor_list,
    within,
    work,
)
from flopwatch.rules.table import builtin

_HALF_BYTES, _FLOAT_BYTES = 2, 4
_SCALE_AND_BIAS_BYTES = 8
_NO_POOLING = 2

_TABLES = "device managed cache placements starts columns total_width widest"
_BAGS = "indices offsets pooling sample_weights"
_SPLIT = f"placeholder {_TABLES} rows bits {_BAGS} trained cache_slots clips limit rounds state managed_state"
_DENSE = f"device starts columns total_width widest rows bits {_BAGS}"
_WRAPPED = f"host {_TABLES} rows {_BAGS}"


@builtin(
    within("fbgemm", "split_embedding_codegen_lookup_*_function dense_embedding_codegen_lookup_function"),
    *(f"fbgemm::split_embedding_codegen_forward_{form}_pt2_wrapper" for form in ("weighted", "unweighted")),
    formula="As `_embedding_bag`, with rows of the tables' mean width. The bytes have rows of the least width that a "
    "table can have, and a result in half precision. Without its scalars, the width is told from row-wise Adagrad's "
    "state.",
    estimate=True,
)
def look_up(call: Call) -> Cost:
    named = by_position(call, _WRAPPED if "wrapper" in call.op else _DENSE if "dense" in call.op else _SPLIT)
    tables = [named[place] for place in ("host", "device", "managed") if named.get(place) and named[place].numel]
    indices, offsets, weights = named["indices"], named["offsets"], named["sample_weights"]
    weights = weights if weights and weights.numel and "unweighted" not in call.op else None
    mean, least = _widths(call, named, tables)
    is_pooled = named["pooling"] != _NO_POOLING
    flops = round(indices.numel * mean) * (1 + count_tensors(weights)) if is_pooled else 0
    itemsize = tables[0].itemsize
    taken = min(nbytes(*tables), indices.numel * least * itemsize)
    results = round((offsets.numel - 1 if is_pooled else indices.numel) * mean)
    reads = nbytes(indices, offsets, weights) + taken
    return work(call, flops, reads=reads, writes=results * min(itemsize, _HALF_BYTES))


def _widths(call: Call, named: dict[str, Any], tables: list[TensorSpec]) -> tuple[float, int]:
    """The mean width of the features' rows, and the least that one can have."""
    features, total, widest = named["columns"].numel - 1, named["total_width"], named["widest"]
    if isinstance(total, int) and isinstance(widest, int):
        return total / features, max(total - (features - 1) * widest, 1)
    if call.op.endswith("_lookup_rowwise_adagrad_function"):  # It keeps one number for each row.
        rows, elements = named["state"].numel + named["managed_state"].numel, sum(table.numel for table in tables)
        if rows and elements % rows == 0:
            return elements // rows, elements // rows
    raise CannotPriceError("the trace does not record the width of its tables")


@builtin("fbgemm::bounds_check_indices", formula="2 per index and offset, to compare it with both ends.")
def check_bounds(call: Call) -> Cost:
    _rows, indices, offsets = call.args[:3]
    return Cost(other_flops=2 * (indices.numel + offsets.numel), bytes=nbytes(*call.args[:3]))


@builtin(
    *(f"fbgemm::asynchronous_{form}_cumsum" for form in ("complete", "inclusive", "exclusive")),
    formula="1 per element.",
)
def offsets_from_lengths(call: Call) -> Cost:
    lengths = call.args[0]
    zeros = math.prod(lengths.shape[:-1]) if "complete" in call.op else 0
    return work(call, lengths.numel, writes=(lengths.numel + zeros) * lengths.itemsize)


@builtin(
    within("fbgemm", "permute_1D_sparse_data permute_2D_sparse_data permute_sparse_data permute_sparse_features"),
    formula="No FLOPs. Where a trace does not record how many values it takes, a permutation that keeps the number of "
    "features takes all.",
)
def permute_features(call: Call) -> Cost:
    order, lengths, values = call.args[:3]
    taken = call.outputs[1].numel if call.outputs else call.arg(4, "permuted_lengths_sum")
    if taken is None and order.numel != lengths.shape[0]:
        raise CannotPriceError("the trace does not record how many values it takes")
    taken = values.numel if taken is None else taken
    new_lengths = order.numel * math.prod(lengths.shape[1:]) * lengths.itemsize
    each = nbytes(values, call.arg(3, "weights")) // max(values.numel, 1)
    reads = order.nbytes + min(lengths.nbytes, new_lengths) + min(taken, values.numel) * each
    return work(call, reads=reads, writes=new_lengths + taken * each)


@builtin(
    within("fbgemm", "permute_pooled_embs permute_pooled_embs_auto_grad"),
    within("fbgemm", "permute_pooled_embs_split permute_pooled_embs_auto_grad_split"),
    *(f"fbgemm::recat_embedding_grad_output{form}" for form in ("", "_mixed_D", "_mixed_D_batch")),
    formula="No FLOPs.",
)
def reorder_columns(call: Call) -> Cost:
    return work(call, writes=bytes_like(call.args[0]))


@builtin(
    "fbgemm::FP8RowwiseQuantizedToFloat",
    *(f"fbgemm::Fused8BitRowwiseQuantizedTo{form}" for form in ("Float", "Half", "Bfloat16", "FloatOrHalf")),
    formula=f"{DEQUANTIZE_FLOPS} per element: shift and scale.",
)
def dequantize_rows(call: Call) -> Cost:
    rows = call.args[0]
    values = rows.numel - row_count(rows) * _SCALE_AND_BIAS_BYTES
    # FBGEMM's own number for float32 is 0, and its other results have 16 bits.
    is_narrow = call.arg(2 if "FP8" in call.op else 1, "output_dtype") or call.op.endswith(("ToHalf", "ToBfloat16"))
    return work(call, DEQUANTIZE_FLOPS * values, writes=values * (_HALF_BYTES if is_narrow else _FLOAT_BYTES))


def _copy_part(call: Call, elements: int) -> Cost:
    """Between a jagged tensor and its padded form. No more is read than the smaller of them holds."""
    source = call.args[0]
    written = elements * source.itemsize
    return work(call, reads=read_bytes(call) - source.nbytes + min(source.nbytes, written), writes=written)


@builtin(
    within("fbgemm", "jagged_to_padded_dense jagged_to_padded_dense_forward jagged_1d_to_dense jagged_2d_to_dense"),
    formula="No FLOPs.",
)
def pad_jagged(call: Call) -> Cost:
    values, is_listed = call.args[0], "padded" in call.op
    offsets = tensor_list(call, 1)[0] if is_listed else call.args[1]
    longest = required(call, 2, "max_lengths")
    rows = (offsets.numel - 1) * (math.prod(longest) if is_listed else longest)
    return _copy_part(call, rows * math.prod(values.shape[1:]))


@builtin(
    within("fbgemm", "dense_to_jagged dense_to_jagged_forward jagged_to_padded_dense_backward"),
    formula="No FLOPs.",
)
def unpad(call: Call) -> Cost:
    if call.outputs:
        return _copy_part(call, call.output_tensors[0].numel)
    row = call.args[0].shape[1 + len(tensor_list(call, 1)) :]
    return _copy_part(call, required(call, 2, "total_L") * math.prod(row))


@builtin(
    *(f"fbgemm::jagged_dense_elementwise_{form}" for form in ("add_jagged_output", "mul", "mul_forward")),
    formula="1 per element of the jagged tensor.",
)
def combine_with_padded(call: Call) -> Cost:
    values, _offsets, padded = call.args[:3]
    return Cost(other_flops=values.numel, bytes=2 * values.nbytes + min(values.nbytes, padded.nbytes))
