"""Copies, joins and padding: operators that only move data. A change of dtype is a copy too."""

from __future__ import annotations

import math

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, TensorSpec, tensors_in
from flopwatch.rules.families.sizes import bytes_like, elements, itemsize_argument, nbytes, tensor_list, work
from flopwatch.rules.families.tagged import VIEW_COPIES
from flopwatch.rules.table import builtin

_MOVES = "No FLOPs. Reads its inputs and writes its result."
_OVERWRITES = "No FLOPs. Reads the source and writes the destination, which is not read."


@builtin(
    "clone _reshape_copy _pin_memory flip roll rot90 tril tril_ triu triu_ pixel_shuffle pixel_unshuffle",
    "channel_shuffle native_channel_shuffle cat stack _stack _chunk_cat complex _foreach_clone",
    "to_mkldnn _mkldnn_transpose _mkldnn_transpose_ resize resize_as _resize_output set",
    "prims::clone prims::cat prims::collapse prims::copy_strided prims::device_put prims::reshape prims::rev",
    formula=_MOVES,
)
def rearrange(call: Call) -> Cost:
    return work(call, writes=sum(map(bytes_like, call.input_tensors or tensor_list(call, 0))))


@builtin("_to_copy prims::convert_element_type", formula=_MOVES)
def convert(call: Call) -> Cost:
    source = call.args[0]
    return work(call, writes=elements(source) * itemsize_argument(call, 1, source.itemsize))


@builtin("block_diag diag_embed _pack_padded_sequence im2col", formula=_MOVES)
def spread(call: Call) -> Cost:
    return work(call)


@builtin("repeat", formula=_MOVES)
def repeat(call: Call) -> Cost:
    return work(call, writes=bytes_like(call.args[0]) * math.prod(call.arg(1, "repeats", ())))


@builtin("_local_scalar_dense prims::item", formula="No FLOPs. Reads one element.")
def item(call: Call) -> Cost:
    return Cost(bytes=call.args[0].itemsize)


@builtin(VIEW_COPIES, formula="No FLOPs. Reads the elements in view and writes them.")
def copy_view(call: Call) -> Cost:
    source = call.args[0]
    # The forms with `out=` that split a tensor return nothing.
    written = nbytes(*call.output_tensors) if call.outputs else bytes_like(source)
    return Cost(bytes=min(source.nbytes, written) + written)


@builtin("copy copy_ copy_sparse_to_sparse copy_sparse_to_sparse_ prims::copy_to fsdp::copy_", formula=_OVERWRITES)
def copy(call: Call) -> Cost:
    destination, source = call.args[:2]
    return work(call, reads=nbytes(source), writes=bytes_like(destination))


@builtin("_copy_from _copy_from_and_resize", formula=_OVERWRITES)
def copy_from(call: Call) -> Cost:
    source, destination = call.args[:2]
    return work(call, reads=source.nbytes, writes=bytes_like(destination))


@builtin("_foreach_copy _foreach_copy_", formula=_OVERWRITES)
def copy_each(call: Call) -> Cost:
    return Cost(bytes=sum(map(bytes_like, tensor_list(call, 0))) + nbytes(*tensor_list(call, 1)))


@builtin("fsdp::all_gather_copy_in fsdp::chunk_cat fsdp::split_with_sizes_copy", formula=_OVERWRITES)
def copy_into_buffer(call: Call) -> Cost:
    return Cost(bytes=2 * nbytes(*tensors_in(call.args[:1])))


@builtin(
    "slice_scatter select_scatter diagonal_scatter as_strided_scatter prims::as_strided_scatter",
    formula="No FLOPs. Writes a copy of the input, reading one part of it from the source.",
)
def copy_with_part(call: Call) -> Cost:
    whole, part = call.args[:2]
    kept = max(whole.numel - part.numel, 0) * whole.itemsize
    return work(call, reads=min(whole.nbytes, kept) + part.nbytes, writes=bytes_like(whole))


@builtin("slice_backward select_backward diagonal_backward", formula="No FLOPs. Writes the gradient among zeros.")
def embed_in_zeros(call: Call) -> Cost:
    return work(call, writes=math.prod(call.arg(1, "input_sizes", (0,))) * call.args[0].itemsize)


@builtin(
    "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d",
    "replication_pad1d replication_pad2d replication_pad3d",
    formula=_MOVES,
)
def pad(call: Call) -> Cost:
    source: TensorSpec = call.args[0]
    shape = list(source.shape)
    for position, amount in enumerate(call.arg(1, "pad", ())):
        shape[-1 - position // 2] += amount
    return work(call, writes=math.prod(shape) * source.itemsize)


@builtin(
    "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
    formula="1 per element of the incoming gradient.",
)
def pad_backward(call: Call) -> Cost:
    gradient, template = call.args[:2]
    return work(call, gradient.numel, reads=gradient.nbytes, writes=bytes_like(template))


@builtin("unfold_backward col2im", formula="1 per element of the windows, which are added where they overlap.")
def fold(call: Call) -> Cost:
    windows = call.args[0]
    size = math.prod(call.arg(1, "size", (0,)))
    if call.op == "aten::col2im":
        size *= math.prod(windows.shape[:-1]) // math.prod(call.arg(2, "kernel_size", ()))
    return work(call, windows.numel, writes=size * windows.itemsize)
