"""Sparse and nested tensors: building and converting them. Arithmetic on them is in the other families."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call
from flopwatch.rules.families.sizes import elements, nbytes, work
from flopwatch.rules.table import builtin


@builtin(
    "sparse_coo_tensor sparse_compressed_tensor _sparse_coo_tensor_with_dims _sparse_compressed_tensor_with_dims",
    "_sparse_coo_tensor_with_dims_and_tensors",
    formula="Free: wraps indices and values that exist already.",
)
def wrap(call: Call) -> Cost:
    return Cost(bytes=0)


@builtin(
    "_to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _spdiags _coalesced",
    "_convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo",
    "sparse_resize sparse_resize_and_clear resize_as_sparse",
    "_to_sparse_semi_structured _sparse_semi_structured_apply _sparse_semi_structured_apply_dense _cslt_compress",
    "to_padded_tensor _jagged_to_padded_dense_forward _nested_tensor_from_tensor_list",
    "_nested_tensor_from_mask_left_aligned",
    formula="No FLOPs. Reads its inputs and writes its result.",
)
def convert(call: Call) -> Cost:
    return work(call, writes=nbytes(*call.input_tensors[:1]))


@builtin(
    "sparse_mask _sparse_mask_projection _nested_tensor_from_mask _nested_from_padded _nested_from_padded_tensor",
    "_nested_from_padded_and_nested_example _padded_dense_to_jagged_forward",
    formula="No FLOPs. Reads only the elements that it keeps.",
)
def keep_part(call: Call) -> Cost:
    source = call.args[0]
    kept = nbytes(call.outputs[0] if call.outputs else source)
    return work(call, reads=min(source.nbytes, kept), writes=kept)


@builtin(
    "_sparse_sum_backward _nested_sum_backward _nested_select_backward",
    formula="No FLOPs. Spreads the gradient over the input's shape.",
)
def spread_gradient(call: Call) -> Cost:
    gradient, template = call.args[:2]
    return work(call, reads=gradient.nbytes, writes=template.nbytes)


@builtin("_coalesce", formula="1 per stored element, to add up duplicates.")
def coalesce(call: Call) -> Cost:
    return work(call, elements(call.args[0]), writes=call.args[0].nbytes)


@builtin("_sparse_semi_structured_tile", formula="4 per element, to rank it within its tile.", estimate=True)
def prune(call: Call) -> Cost:
    return work(call, 4 * call.args[0].numel)
