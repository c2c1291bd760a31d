"""Communication between ranks.

A collective's payload is the whole tensor that it is about, before scattering or after gathering, as NCCL's benchmarks
give it. What crosses a link depends on the algorithm, and so do the additions of a reduction, which are left out.
"""

from __future__ import annotations

import math
from typing import Any

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec, tensors_in
from flopwatch.rules.families.sizes import itemsize_argument, results_of, within, work
from flopwatch.rules.table import builtin

_FUNCTIONAL = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")


def _functional(names: str) -> str:
    return " ".join(within(namespace, names) for namespace in _FUNCTIONAL)


def _size(argument: Any) -> int:
    """The bytes of a tensor, or of nested lists of them."""
    if not isinstance(argument, TensorSpec | tuple):
        raise CannotPriceError("the trace does not record the shapes in its list of tensors")
    return sum(tensor.numel * tensor.itemsize for tensor in tensors_in((argument,)))


def _moving(payload: int, local_bytes: int) -> Part:
    return Part(Cost(bytes=local_bytes), communicated_bytes=payload)


@builtin(
    within("c10d", "allreduce_ allreduce_coalesced_ reduce_"),
    _functional("all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_ all_to_all_single"),
    within("symm_mem", "one_shot_all_reduce one_shot_all_reduce_out one_shot_all_reduce_copy"),
    within(
        "symm_mem", "one_shot_all_reduce_copy_out two_shot_all_reduce_ two_shot_all_reduce_out multimem_all_reduce_"
    ),
    within("symm_mem", "multimem_one_shot_all_reduce multimem_one_shot_all_reduce_out multimem_one_shot_reduce_out"),
    within("symm_mem", "tile_reduce multi_root_tile_reduce nvshmem_all_to_all nccl_all_to_all_nd"),
    "_dtensor::shard_dim_alltoall",
    formula="No FLOPs. The payload is this rank's tensor, which is read and written once.",
)
def exchange(call: Call) -> Part:
    payload = _size(call.args[0])
    return _moving(payload, 2 * payload)


@builtin(
    within("c10d", "broadcast_ send recv_ recv_any_source_"),
    _functional("broadcast broadcast_ isend irecv batch_p2p_ops"),
    within("symm_mem", "nvshmem_broadcast nvshmem_get nvshmem_put nvshmem_put_with_signal"),
    within("symm_mem", "nccl_get nccl_put nccl_put_signal nccl_put_with_signal"),
    within("symm_mem", "nccl_get_out nvshmem_get_out memcpy_to_multicast_"),
    formula="No FLOPs. The payload is the tensor, which is either read or written.",
)
def transfer(call: Call) -> Part:
    position = {"batch_p2p_ops": 3, "memcpy_to_multicast_": 1}.get(call.op.partition("::")[2], 0)
    payload = _size(call.args[position])
    return _moving(payload, payload)


@builtin(
    within("symm_mem", "all_to_all_vdev all_to_all_vdev_2d all_to_all_vdev_2d_offset"),
    formula="No FLOPs. The payload is the rows that this rank's splits name, which are read and written once.",
)
def exchange_by_splits(call: Call) -> Part:
    if "rows_sent" not in call.facts:
        raise CannotPriceError("the values of its splits are not known")
    buffer = call.args[0]
    payload = call.facts["rows_sent"] * math.prod(buffer.shape[1:]) * buffer.itemsize
    return _moving(payload, 2 * payload)


@builtin(
    within("c10d", "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_"),
    within("c10d", "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_"),
    within("c10d", "gather_ gather_into_tensor_ scatter_ alltoall_ alltoall_base_"),
    within("symm_mem", "multimem_all_gather_out _low_contention_all_gather_ce_multicast_out"),
    within("symm_mem", "reduce_scatter_out nccl_reduce_scatter_offset"),
    formula="No FLOPs. The payload is the larger of this rank's input and output.",
)
def from_input_to_output(call: Call) -> Part:
    """Both are arguments. Some of symm_mem's operators take the output last."""
    is_last = call.op.startswith("symm_mem") and call.op.endswith("_out")
    sizes = [_size(call.args[0]), _size(call.args[-1 if is_last else 1])]
    return _moving(max(sizes), sum(sizes))


@builtin(
    "_C_custom_ar::all_reduce sgl_kernel::all_reduce sgl_kernel::mscclpp_allreduce",
    within("aiter", "all_reduce reduce_scatter all_gather_reg all_gather_unreg"),
    formula="No FLOPs. The payload is the larger of this rank's input and output.",
)
def through_peer_memory(call: Call) -> Part:
    """The serving libraries' own collectives. Some releases also pass a staging buffer, which is larger than both."""
    tensors = call.input_tensors
    sizes = [_size(tensors[0]), _size(tensors[-1 if "gather" in call.op else 1])]
    return _moving(max(sizes), sum(sizes))


@builtin(
    within("symm_mem", "_low_contention_all_gather _low_contention_all_gather_ce_multicast"),
    "cplib::flex_cp_allgather",
    formula="No FLOPs. The payload is the gathered tensors.",
)
def gather_to_result(call: Call) -> Part:
    whole = _size(results_of(call))
    return _moving(whole, _size(call.args) + whole)


@builtin(
    "symm_mem::_low_contention_reduce_scatter cplib::flex_cp_allgather_backward",
    formula="No FLOPs. The payload is the tensors before they are scattered.",
)
def scatter_to_result(call: Call) -> Part:
    return Part(work(call), communicated_bytes=_size(call.args))


@builtin(
    _functional("all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced"),
    formula="No FLOPs. The payload is the gathered tensor.",
)
def all_gather(call: Call) -> Part:
    shard = _size(call.args[0])
    whole = shard * _group_size(call)
    return _moving(whole, shard + whole)


@builtin(
    _functional("reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced"),
    formula="No FLOPs. The payload is the tensor before it is scattered.",
)
def reduce_scatter(call: Call) -> Part:
    whole = _size(call.args[0])
    return _moving(whole, whole + whole // _group_size(call))


@builtin(
    within("symm_mem", "fused_all_gather_matmul fused_all_gather_scaled_matmul"),
    formula="The products of the gathered tensor with each matrix. The payload is the gathered tensor.",
)
def all_gather_matmul(call: Call) -> Part:
    shard, matrices, products = *call.args[:2], results_of(call)[1]
    depth = matrices[0].shape[0]  # It is not the shard's where that is gathered along its last dimension.
    gathered = math.prod(products[0].shape[:-1]) * depth
    macs = sum(product.numel for product in products) * depth
    return Part(Cost(macs=macs), communicated_bytes=gathered * shard.itemsize)


@builtin("symm_mem::_async_input_mm", formula="The product. Its input arrives through copies, which are counted.")
def matmul_of_arriving_input(call: Call) -> Cost:
    left, right = call.args[:2]
    return work(call, macs=left.numel * right.shape[-1], writes=left.shape[0] * right.shape[-1] * left.itemsize)


@builtin(
    within("symm_mem", "fused_matmul_reduce_scatter fused_scaled_matmul_reduce_scatter"),
    formula="The product of the two matrices. The payload is that product, before it is scattered.",
)
def matmul_reduce_scatter(call: Call) -> Part:
    left, right = call.args[:2]
    elements = math.prod(left.shape[:-1]) * right.shape[-1]
    itemsize = call.outputs[0].itemsize if call.outputs else itemsize_argument(call, 11, left.itemsize)
    return Part(Cost(macs=elements * left.shape[-1]), communicated_bytes=elements * itemsize)


@builtin(
    within("c10d", "barrier monitored_barrier_ check_for_nan"),
    _functional("wait_tensor _wrap_tensor_autograd"),
    within("symm_mem", "_barrier _rendezvous get_remote_tensors memset32_ stream_write_value32_"),
    within("symm_mem", "nccl_wait_for_signal nccl_wait_signal nvshmem_wait_for_signal"),
    formula="Free: ranks wait for each other, or for a collective that was counted when it began.",
    is_view=True,
)
def waiting(call: Call) -> Cost:
    return Cost(bytes=0)


def _group_size(call: Call) -> int:
    """The first integer argument, in every functional all-gather and reduce-scatter."""
    for argument in call.args:
        if type(argument) is int:
            return argument
    raise CannotPriceError("the trace does not record the size of its group")
