"""Views and bookkeeping: operators that neither compute nor move data."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call
from flopwatch.rules.families.tagged import VIEWS
from flopwatch.rules.table import builtin

_NOTHING = Cost(bytes=0)


@builtin(
    VIEWS,
    "_unsafe_view unsafe_split unsafe_split_with_sizes chunk narrow lift _lazy_clone shallow_copy_data_",
    "_resize_output_ _mkldnn_reshape _coalesced_ sparse_resize_ sparse_resize_and_clear_ resize_as_sparse_",
    "prims::as_strided prims::broadcast_in_dim prims::collapse_view prims::conj prims::imag prims::real",
    "prims::resize prims::split_dim prims::squeeze prims::transpose prims::view_of prims::view_of_dtype",
    "inductor::_reinterpret_tensor inductor::resize_storage_bytes_",
    formula="Free: another way to look at the same memory.",
    is_view=True,
)
@builtin(
    "size stride numel dim storage_offset is_non_overlapping_and_dense is_same_size is_set_to is_pinned",
    "_has_same_storage_numel is_coalesced sparse_dim dense_dim _dimI _dimV _nnz",
    "qscheme q_scale q_zero_point q_per_channel_axis q_per_channel_scales q_per_channel_zero_points",
    "_nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets _nested_get_offsets",
    "_nested_get_lengths _nested_get_min_seqlen _nested_get_max_seqlen _nested_get_ragged_idx",
    "_nested_get_jagged_dummy _nested_compute_contiguous_strides_offsets",
    "_use_cudnn_ctc_loss _use_miopen_ctc_loss device_mesh::_get_submesh device_mesh::_get_flattened_submesh",
    "_dtensor::mesh_get_process_group export::access_subclass_inner_tensor",
    "prims::maximum_value prims::minimum_value mkldnn::data_ptr mkldnn::_nbytes torchvision::_cuda_version",
    formula="Free: a question about a tensor's size or layout.",
    is_view=True,
)
@builtin(
    "_assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async _functional_assert_scalar",
    "sym_constrain_range sym_constrain_range_for_size _functional_sym_constrain_range",
    "_functional_sym_constrain_range_for_size _linalg_check_errors _validate_compressed_sparse_indices",
    "_make_dep_token _print record_stream prims::_make_token prims::_sink_tokens debug_mode_ops::annotate",
    "profiler::_record_function_enter profiler::_record_function_enter_new profiler::_record_function_exit",
    "streams::fork streams::join streams::record_event streams::record_stream streams::wait_event",
    "streams::wait_stream streams::synchronize_device streams::synchronize_event streams::synchronize_stream",
    formula="Free: a check of arguments, or an ordering of work.",
    is_view=True,
)
def nothing(call: Call) -> Cost:
    return _NOTHING
