"""Quantization, and quantized operators that are no contractions.

A quantized operator costs what its floating-point form does. The rescaling inside it is left out.
"""

from __future__ import annotations

import math

from flopwatch.report.call import Call, Cost, TensorSpec
from flopwatch.rules.families.normalization import SOFTMAX_FLOPS, normalize
from flopwatch.rules.families.pointwise import WEIGHTS
from flopwatch.rules.families.sizes import (
    broadcast,
    bytes_like,
    itemsize_argument,
    nbytes,
    required,
    results_of,
    row_count,
    within,
    work,
)
from flopwatch.rules.table import builtin

QUANTIZE_FLOPS, RANGE_FLOPS, DEQUANTIZE_FLOPS = 4, 2, 2
_HALF_BYTES, _FLOAT_BYTES = 2, 4


def _values(call: Call) -> int:
    """The elements of the first argument, which may be a list of tensors."""
    first = call.args[0]
    return sum(tensor.numel for tensor in (first if isinstance(first, tuple) else (first,)))


@builtin(
    "quantize_per_tensor quantize_per_channel",
    within("quantized_decomposed", "quantize_per_tensor quantize_per_channel quantize_per_channel_group"),
    "quantized_decomposed::quantize_per_token torchao::quantize_affine_float8_non_decomposed",
    within("quanto", "quantize_symmetric quantize_affine"),
    "fbgemm::FloatToHFP8Quantized",
    formula="4 per element: scale, round, shift and clamp.",
)
def quantize(call: Call) -> Cost:
    return work(call, QUANTIZE_FLOPS * _values(call), writes=_values(call))


@builtin(
    "quantize_per_tensor_dynamic quantized::embedding_bag_prepack",
    *(
        f"quantized::embedding_bag_{width}_prepack{variant}"
        for width in ("byte", "4bit", "2bit")
        for variant in ("", "_with_rowwise_min_max")
    ),
    within("torchao", "mxfp8_quantize triton_to_mxfp8_dim0 triton_to_mxfp8_dim1"),
    *(
        f"torchao::mxfp8_quantize_{form}_{dsl}"
        for form in ("3d", "2d_1x32", "2d_32x1")
        for dsl in ("cutedsl", "flydsl")
    ),
    *(f"torchao::triton_fp8_blockwise_act_quant_{side}" for side in ("lhs", "rhs", "transposed_lhs")),
    *(
        f"torchao::triton_fp8_blockwise_weight_quant_{form}rhs"
        for form in ("", "transposed_", "grouped_", "grouped_transposed_")
    ),
    within("torchao", "triton_fp8_per_group_rowwise_scales triton_fp8_per_group_colwise_scales"),
    within("torchao", "triton_fp8_rowwise_transpose_rhs triton_fp8_rowwise_transpose_rhs_fused"),
    within("torchao", "triton_fp8_colwise_3d_scale_and_cast triton_fp8_rowwise_2d_scale_and_cast"),
    *(f"{library}::quantize_fp8_per_{unit}" for library in ("mslk", "fbgemm") for unit in ("tensor", "row", "col")),
    within("triton", "quantize_fp8_row quantize_fp8_tensor"),
    within("fbgemm", "FloatToFP8RowwiseQuantized FloatToPaddedFP8RowwiseQuantized FloatToFused8BitRowwiseQuantized"),
    within("fbgemm", "HalfToFused8BitRowwiseQuantized FloatOrHalfToFused8BitRowwiseQuantized"),
    formula="2 per element for the range, and 4 to quantize.",
)
def quantize_dynamically(call: Call) -> Cost:
    return work(call, (RANGE_FLOPS + QUANTIZE_FLOPS) * _values(call), writes=_values(call))


@builtin(
    within("quantized_decomposed", "choose_qparams choose_qparams_symmetric choose_qparams_per_token"),
    "quantized_decomposed::choose_qparams_per_token_asymmetric",
    formula="2 per element, for the range.",
)
def choose_parameters(call: Call) -> Cost:
    return work(call, RANGE_FLOPS * _values(call))


@builtin(
    "dequantize",
    within("quantized_decomposed", "dequantize_per_tensor dequantize_per_channel dequantize_per_channel_group"),
    "quantized_decomposed::dequantize_per_token fbgemm::HFP8QuantizedToFloat",
    formula="2 per element: shift and scale. None if the input is not quantized.",
)
def dequantize(call: Call) -> Cost:
    is_plain = call.op == "aten::dequantize" and "float" in call.input_tensors[0].dtype
    return work(call, 0 if is_plain else DEQUANTIZE_FLOPS * _values(call), writes=_values(call) * _FLOAT_BYTES)


@builtin(
    within("bitsandbytes", "quantize_4bit quantize_blockwise"),
    formula="2 per element for the range, and 4 to quantize.",
)
def quantize_blocks(call: Call) -> Cost:
    count, is_4bit = _values(call), "4bit" in call.op
    blocks = -(-count // (call.arg(1 if is_4bit else 2, "blocksize") or count or 1))
    return work(call, 6 * count, writes=((count + 1) // 2 if is_4bit else count) + blocks * _FLOAT_BYTES)


@builtin("ao::mslk_quantize_nvfp4", formula="2 per element for the range, and 4 to quantize.")
def quantize_nvfp4(call: Call) -> Cost:
    return work(call, 6 * _values(call), writes=_values(call) // 2 + _values(call) // 16)


@builtin(
    within("bitsandbytes", "int8_vectorwise_quant int8_double_quant"),
    formula="2 per element for the range, and 4 to quantize. Twice that by both rows and columns.",
)
def quantize_rows(call: Call) -> Cost:
    x, by_columns = call.args[0], "double" in call.op
    scales = row_count(x) + by_columns * x.shape[-1]
    return work(call, 6 * x.numel * (1 + by_columns), writes=x.numel * (1 + by_columns) + scales * _FLOAT_BYTES)


# The position of the result's dtype. bitsandbytes' `out` follows it.
_DEQUANTIZERS = {
    "bitsandbytes::dequantize_4bit": 5,
    "bitsandbytes::dequantize_blockwise": 4,
    "bitsandbytes::int8_vectorwise_dequant": 2,
    "torchao::dequantize_affine_float8_non_decomposed": 2,
    "torchao::triton_mxfp8_dequant_dim0": 2,
}


@builtin(*_DEQUANTIZERS, formula="2 per element of the result.")
def dequantize_blocks(call: Call) -> Cost:
    count, dtype_at = _values(call), _DEQUANTIZERS[call.op]
    if "4bit" in call.op:
        count = math.prod(call.arg(4, "shape") or (2 * call.args[0].nbytes,))
    has_out = isinstance(call.arg(dtype_at + 1, "out"), TensorSpec)
    return work(call, 2 * count, writes=0 if has_out else count * itemsize_argument(call, dtype_at, _FLOAT_BYTES))


@builtin("flopwatch_quantized::dequantize", formula="2 per element of the result.")
def dequantize_parts(call: Call) -> Cost:
    count = math.prod(call.args[1])
    return work(call, DEQUANTIZE_FLOPS * count, writes=count * itemsize_argument(call, 2, _HALF_BYTES))


@builtin("bitsandbytes::int8_mm_dequant", formula="2 per element for the scales, and 1 for a bias.")
def rescale(call: Call) -> Cost:
    flops = (2 + (call.arg(4, "bias") is not None)) * _values(call)
    return work(call, flops, writes=_values(call) * itemsize_argument(call, 3, _HALF_BYTES))


@builtin("quanto::unpack", formula="2 per element of the result: shift and mask.")
def unpack_bits(call: Call) -> Cost:
    count = _values(call) * 8 // required(call, 1, "bits")
    return work(call, 2 * count, writes=count)


@builtin(
    "hqq::hqq_aten_dequantize",
    within("quantized", "embedding_bag_byte_unpack embedding_bag_4bit_unpack embedding_bag_2bit_unpack"),
    formula="2 per element of the result.",
)
def unpack_table(call: Call) -> Cost:
    return work(call, 2 * results_of(call)[0].numel)


@builtin(
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams quantized_decomposed::fake_quant_per_channel",
    "_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine",
    formula="6 per element, to quantize and dequantize.",
)
def fake_quantize(call: Call) -> Cost:
    return work(call, 6 * _values(call), writes=bytes_like(call.args[0]))


@builtin(
    "_fused_moving_avg_obs_fq_helper _fused_moving_avg_obs_fq_helper_functional",
    formula="8 per element, as with both the observer and fake quantization switched on.",
    estimate=True,
)
@builtin(
    "_fake_quantize_learnable_per_tensor_affine_backward _fake_quantize_learnable_per_channel_affine_backward",
    formula="8 per element.",
)
def learn_quantization(call: Call) -> Cost:
    return work(call, 8 * _values(call), writes=bytes_like(call.args[0]))


@builtin(
    "int_repr _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor quantized::dropout",
    "quantized_decomposed::convert_element_type",
    "quantization::_Bfloat16QuantizedToFloat quantization::_FloatToBfloat16Quantized",
    "mslk::preshuffle_i4 fbgemm::preshuffle_i4 quanto::pack_fp8_marlin",
    within("torchao", "da8w4_linear_prepack_cpu float8_linear_prepack_cpu to_sparse_semi_structured_cutlass_sm9x_f8"),
    within("torchao", "triton_mx_block_rearrange triton_mx_block_rearrange_per_group_3d"),
    within("torchao", "triton_mx_block_rearrange_2d_M_groups triton_mx_block_rearrange_2d_K_groups"),
    formula="No FLOPs. Reads its input and writes its result.",
)
def copy(call: Call) -> Cost:
    return work(call, writes=bytes_like(call.args[0]))


@builtin(within("quantized", "cat cat_out cat_relu cat_relu_out"), formula="1 per element with a ReLU, else none.")
def concatenate(call: Call) -> Cost:
    return work(call, ("relu" in call.op) * _values(call), reads=nbytes(*call.args[0]), writes=_values(call))


@builtin(
    *(
        f"quantized::{operation}{scalar}{relu}{out}"
        for operation in ("add", "mul")
        for scalar in ("", "_scalar")
        for relu in ("", "_relu")
        for out in ("", "_out")
    ),
    "_quantized::add onednn::qadd onednn::qadd_relu onednn::qmul",
    formula="1 per element, and 1 more with a ReLU.",
)
def arithmetic(call: Call) -> Cost:
    count = math.prod(broadcast(tensor.shape for tensor in call.input_tensors))
    return work(call, (1 + ("relu" in call.op)) * count, writes=count)


@builtin(
    within("quantized", "celu clamp elu hardswish leaky_relu prelu relu6 sigmoid softmax threshold"),
    formula="As the floating-point operator.",
)
def activation(call: Call) -> Cost:
    weights = {**WEIGHTS, "prelu": WEIGHTS["_prelu_kernel"], "softmax": SOFTMAX_FLOPS}
    return work(call, weights.get(call.op.removeprefix("quantized::"), 1) * _values(call), writes=_values(call))


@builtin(
    "quantized_batch_norm onednn::qbatch_norm2d",
    *(f"quantized::batch_norm{dims}{relu}" for dims in ("", "1d", "2d", "3d") for relu in ("", "_relu")),
    formula="As batch norm with running statistics, and 1 more per element with a ReLU.",
)
def batch_norm(call: Call) -> Cost:
    weight, bias = call.args[3:5] if call.op.startswith("onednn") else call.args[1:3]
    return normalize(call, weight, bias, None) + Cost(other_flops=("relu" in call.op) * _values(call))


@builtin(within("quantized", "layer_norm group_norm instance_norm"), formula="As the floating-point operator.")
def norm(call: Call) -> Cost:
    weight, bias = call.args[1:3] if "instance" in call.op else call.args[2:4]
    return normalize(call, weight, bias, 0)


@builtin(
    within("quantized", "embedding_byte embedding_4bit embedding_bag_byte embedding_bag_4bit"),
    *(f"quantized::embedding_bag_{width}_rowwise_offsets" for width in ("byte", "4bit", "2bit")),
    formula="2 per element of the rows taken, to dequantize; 1 more in a bag, and 1 more with per-sample weights.",
)
def embedding(call: Call) -> Cost:
    indices, weights = call.args[1], call.arg(6, "per_sample_weights")
    taken = indices.numel * results_of(call)[0].shape[-1]
    per_byte = 1 if "byte" in call.op else 2 if "4bit" in call.op else 4
    flops = taken * (2 + ("bag" in call.op) + (weights is not None))
    return work(call, flops, reads=nbytes(*call.args[1:]) + taken // per_byte)
