"""The products of bitsandbytes, torchao, MSLK (earlier FBGEMM), quanto and HQQ, and those of vLLM, SGLang and aiter.

Each has the MACs of the float product that it stands for, under the dtype that it multiplies in. Its bytes are those of
the packed weights and their scales. A bias adds 1 FLOP per output element.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.contractions.products import grouped_product
from flopwatch.rules.families.sizes import (
    OTHER_SCHEMA,
    itemsize_argument,
    required,
    row_count,
    within,
    without_idle_groups,
    work,
)
from flopwatch.rules.table import builtin, find

_HALF_BYTES, _INT32_BYTES = 2, 4
_UNPACKED = "M·K·N MACs in the activations' dtype, and 2 FLOPs per weight to unpack it"
_SCALED = "M·K·N MACs in the operands' dtype, and 1 FLOP per output element to rescale it"


def _product(
    call: Call, x: TensorSpec, columns: int, result_bytes: int, *, per_result: int = 0, unpacked: int = 0
) -> Cost:
    """`x` times a matrix of `columns` columns. `result_bytes` is 0 where the result is one of the arguments."""
    results = row_count(x) * columns
    return work(call, per_result * results + 2 * unpacked, macs=x.numel * columns, writes=results * result_bytes)


def _has(call: Call, position: int, name: str) -> bool:
    return isinstance(call.arg(position, name), TensorSpec)


def _both(names: str) -> str:
    return f"{within('mslk', names)} {within('fbgemm', names)}"


@builtin(within("bitsandbytes", "gemm_4bit gemv_4bit"), formula=_UNPACKED)
def bitsandbytes_4bit(call: Call) -> Cost:
    x, packed = call.args[:2]
    # An older trace has no list of sizes. The weights are two to a byte, whatever dtype holds them.
    weights = math.prod(call.arg(2, "shapeB") or (2 * packed.nbytes,))
    is_gemm = "gemm" in call.op
    has_bias, has_out = is_gemm and _has(call, 6, "bias"), not is_gemm and _has(call, 6, "out")
    columns = weights // max(x.shape[-1], 1)
    return _product(call, x, columns, 0 if has_out else x.itemsize, per_result=has_bias, unpacked=weights)


@builtin(
    "flopwatch_quantized::mm",
    formula=f"{_UNPACKED}. With quantized activations: MACs in their dtype, 6 FLOPs for each and 1 per output",
)
def stored_weight_product(call: Call) -> Part:
    """It stands for the kernel of whichever library reads a quantized checkpoint."""
    x, stored, _, narrow = call.args
    columns, rows = stored[0].shape[-2], row_count(x)
    if narrow:
        cost = _product(call, x, columns, x.itemsize, per_result=1) + Cost(other_flops=6 * x.numel)
    else:
        unpacked = min(row_count(stored[0]), rows * columns) * x.shape[-1]
        cost = _product(call, x, columns, x.itemsize, unpacked=unpacked)
    return Part(without_idle_groups(cost, rows, *stored), dtype=narrow or x.dtype)


@builtin("bitsandbytes::int8_linear_matmul", formula="M·K·N MACs in int8")
def bitsandbytes_int8(call: Call) -> Cost:
    x, weight = call.args[:2]
    return _product(call, x, weight.shape[0], 0 if _has(call, 2, "out") else _INT32_BYTES)


@builtin("bitsandbytes::int8_scaled_mm", formula="M·K·N MACs in int8, and 2 FLOPs per output element for the scales")
def bitsandbytes_scaled(call: Call) -> Part:
    x, weight = call.args[:2]
    width = itemsize_argument(call, 5, _HALF_BYTES)
    return Part(_product(call, x, weight.shape[0], width, per_result=2 + _has(call, 4, "bias")), dtype=x.dtype)


@builtin(
    "bitsandbytes::int8_mixed_scaled_mm",
    formula="M·K·N MACs: the outlier columns in the activations' dtype, and the others in int8. "
    "The zeros that replace the outliers in the int8 operand are not counted",
)
def bitsandbytes_mixed(call: Call) -> list[Part]:
    exact, x, weight = call.args[:3]
    rows, columns = row_count(x), weight.shape[0]
    outliers = call.args[5].numel if _has(call, 5, "outlier_cols") else 0
    # Only the outlier columns of the float activations are read. They are also the second result.
    read = replace(call, args=(replace(exact, stored=rows * outliers), *call.args[1:]), outputs=None)
    whole = _product(read, x, columns, exact.itemsize, per_result=2 + _has(call, 6, "bias"))
    in_float = rows * outliers * columns
    parts = [Part(replace(whole, macs=whole.macs - in_float), dtype=x.dtype)]
    if outliers:
        added = 2 * outliers * columns + rows * columns
        parts.append(Part(Cost(macs=in_float, other_flops=added, bytes=rows * outliers * exact.itemsize)))
    return parts


@builtin("higher_order::out_dtype", formula="as the operator that it runs, such as torchao's int8 product on a GPU")
def with_wider_result(call: Call) -> Cost | Part | Sequence[Cost | Part]:
    op = call.facts.get("operator", "its operator")
    if (inner := find(op)) is None:
        raise CannotPriceError(f"{op} has no rule")
    return inner.function(Call(op, call.args[2:], outputs=call.outputs))


@builtin(within("torchao", "int_matmul swizzle_mm"), formula="M·K·N MACs")
def plain_product(call: Call) -> Cost:
    left, right = call.args[:2]
    return _product(call, left, right.shape[-1], _INT32_BYTES if left.dtype == "int8" else left.itemsize)


# The position of `out_dtype`, where there is one.
_SCALED_PRODUCTS = {
    "torchao::swizzle_scaled_mm": 8,
    "torchao::blockwise_scaled_mm": 6,
    "torchao::triton_fp8_gemm_1x128_128x128": 5,
    "torchao::triton_fp8_gemm_1x128_128x1": 5,
}


@builtin(*_SCALED_PRODUCTS, within("torchao", "int_scaled_matmul scaled_int8_mm mx_fp8_bf16"), formula=_SCALED)
def scaled_product(call: Call) -> Part:
    left, right = call.args[:2]
    if call.op in _SCALED_PRODUCTS:
        width = itemsize_argument(call, _SCALED_PRODUCTS[call.op], _HALF_BYTES)
    else:
        width = call.args[2].itemsize if left.dtype == "int8" else _HALF_BYTES
    has_bias = "swizzle" in call.op and _has(call, 6, "bias")
    return Part(_product(call, left, right.shape[-1], width, per_result=1 + has_bias), dtype=left.dtype)


@builtin("ao::blockwise_fp8_gemm", formula=_SCALED)
def blockwise_product(call: Call) -> Cost:
    return _product(call, call.args[0], call.args[2].shape[0], _HALF_BYTES, per_result=1)


@builtin("torchao::emulated_blockwise_scaled_grouped_mm", formula="as _grouped_mm")
def emulated_grouped_product(call: Call) -> Cost:
    return grouped_product(call)


@builtin("torchao::float8_linear_cpu", formula=_SCALED)
def float8_linear(call: Call) -> Cost:
    x, weight = call.args[0], call.args[2]
    width = itemsize_argument(call, 5, _HALF_BYTES)
    return _product(call, x, weight.numel // x.shape[-1], width, per_result=1 + _has(call, 4, "bias"))


@builtin("torchao::da8w4_linear_cpu", formula=_SCALED)
def int8_by_int4_linear(call: Call) -> Part:
    x, weight = call.args[0], call.args[3]
    columns, width = 2 * weight.shape[0] * weight.shape[3], itemsize_argument(call, 8, _HALF_BYTES)
    return Part(_product(call, x, columns, width, per_result=1 + _has(call, 7, "bias")), dtype="int8")


@builtin(
    *(f"torchao::_linear_8bit_act_{bits}bit_weight" for bits in range(1, 9)),
    formula="M·K·N MACs in int8, and 1 FLOP per output element to rescale it",
)
def low_bit_linear(call: Call) -> Part:
    x = call.args[0]
    return Part(_product(call, x, required(call, 3, "n"), x.itemsize, per_result=1), dtype="int8")


@builtin(
    "torchao::rowwise_scaled_linear_sparse_cutlass_f8f8 float8_sparse::fp8_sparse_mm",
    formula="M·K·N / 2 MACs, as two of each four weights are stored, and 1 FLOP per output element to rescale it",
)
def semi_structured_linear(call: Call) -> Cost:
    if call.op.startswith("torchao"):
        columns, bias_at, width = call.args[2].shape[0], 5, itemsize_argument(call, 6, call.args[1].itemsize)
    else:
        columns, bias_at, width = required(call, 4, "out_features"), 2, _INT32_BYTES
    dense = _product(call, call.args[0], columns, width, per_result=1 + _has(call, bias_at, "bias"))
    return replace(dense, macs=dense.macs // 2)


@builtin(_both("f8f8bf16 f8f8bf16_tensorwise f8f8bf16_blockwise f8f8bf16_groupwise f8f8bf16_lite"), formula=_SCALED)
@builtin(_both("f8f8bf16_rowwise f8f8bf16_rowwise_batched f8f8bf16_rowwise_preshuffle"), formula=_SCALED)
@builtin(_both("f8f8f16_rowwise f8f8f16_rowwise_preshuffle i8i8bf16 i8i8bf16_dynamic"), formula=_SCALED)
@builtin(
    _both("f8f8bf16_rowwise_grouped_stacked f8f8bf16_groupwise_grouped"),
    formula="as the ungrouped product, with every row in a group",
    estimate=True,
)
def mslk_8bit(call: Call) -> Part:
    """Weights are (N, K), after any dimension of batches or groups."""
    x, weight = call.args[:2]
    has_bias = "rowwise" in call.op and "grouped" not in call.op and _has(call, 4, "bias")
    return Part(_product(call, x, weight.shape[-2], _HALF_BYTES, per_result=1 + has_bias), dtype=x.dtype)


@builtin(
    _both("bf16i4bf16_rowwise bf16i4bf16_rowwise_batched bf16i4bf16_shuffled bf16i4bf16_shuffled_batched"),
    _both("f8i4bf16_rowwise f8i4bf16_shuffled"),
    formula=_UNPACKED,
)
@builtin(
    _both("bf16i4bf16_shuffled_grouped f8i4bf16_shuffled_grouped"),
    formula="as the ungrouped product, with every row in a group",
    estimate=True,
)
def mslk_4bit(call: Call) -> Cost:
    x, weight = call.args[:2]
    return _product(call, x, weight.shape[-2], _HALF_BYTES, unpacked=2 * weight.nbytes)


@builtin(_both("f8f8bf16_conv"), formula="output positions × weights MACs, and 1 FLOP per output element")
def mslk_convolution(call: Call) -> Cost:
    weight = call.args[1]
    results = {call.outputs[0].numel} if call.outputs else _convolution_results(call)
    if len(results) != 1:
        raise CannotPriceError("the trace does not tell whether its channels come first or last")
    (count,) = results
    return work(call, count, macs=count * weight.numel // weight.shape[0], writes=count * _HALF_BYTES)


def _convolution_results(call: Call) -> set[int]:
    """The result's elements under each order of dimensions that the shapes allow."""
    x, weight = call.args[:2]
    settings = [required(call, 3 + index, name) for index, name in enumerate(("padding", "stride", "dilation"))]
    found = set()
    for channels, space in ((1, slice(2, 5)), (4, slice(1, 4))):
        axes = zip(x.shape[space], weight.shape[space], *settings, strict=True)
        sizes = [(size + 2 * pad - gap * (taps - 1) - 1) // step + 1 for size, taps, pad, step, gap in axes]
        if x.shape[channels] == weight.shape[channels] and min(sizes) > 0:
            found.add(x.shape[0] * weight.shape[0] * math.prod(sizes))
    return found


@builtin(
    "quanto::qbytes_mm",
    formula="M·K·N MACs, in int8 if both operands are and else in the scales' dtype, and 1 FLOP per output element",
)
def quanto_8bit(call: Call) -> Part:
    x, weight, scales = call.args[:3]
    dtype = "int8" if x.dtype == weight.dtype == "int8" else scales.dtype
    return Part(_product(call, x, weight.shape[0], scales.itemsize, per_result=1), dtype=dtype)


@builtin(within("quanto", "gemm_f16i4_awq gemm_f16i4_marlin gemm_f16f8_marlin"), formula=_UNPACKED)
def quanto_packed(call: Call) -> Cost:
    """The scales have one column per output."""
    x, columns = call.args[0], call.args[2].shape[-1]
    return _product(call, x, columns, x.itemsize, unpacked=x.shape[-1] * columns)


@builtin("hqq::matmul_bitblas", formula=_UNPACKED)
def hqq_packed(call: Call) -> Cost:
    x, columns = call.args[0], required(call, 4, "out_features")
    return _product(call, x, columns, x.itemsize, unpacked=x.shape[-1] * columns)


@builtin(
    within("_C", "cutlass_scaled_mm cutlass_scaled_mm_azp cutlass_scaled_fp4_mm"),
    formula=_SCALED,
)
def scaled_product_into_first(call: Call) -> Part:
    result, x = call.args[:2]
    has_bias = "fp4" not in call.op and _has(call, 7 if "azp" in call.op else 5, "bias")
    cost = _product(call, x, result.shape[-1], 0, per_result=1 + has_bias)
    if "fp4" in call.op:  # Two values to a byte.
        return Part(replace(cost, macs=2 * cost.macs), dtype="float4_e2m1fn_x2")
    return Part(cost, dtype=x.dtype)


@builtin(within("sgl_kernel", "fp8_scaled_mm int8_scaled_mm fp8_blockwise_scaled_mm"), formula=_SCALED)
def sglang_8bit(call: Call) -> Part:
    x, weight = call.args[:2]
    width = itemsize_argument(call, 4, _HALF_BYTES, "out_dtype")
    return Part(_product(call, x, weight.shape[-1], width, per_result=1 + _has(call, 5, "bias")), dtype=x.dtype)


@builtin(
    within("aiter", "gemm_a8w8_ck gemm_a8w8_asm gemm_a8w8_bpreshuffle_ck flatmm_a8w8_blockscale_asm"),
    within("aiter", "gemm_a8w8_blockscale_ck gemm_a8w8_blockscale_cktile gemm_a8w8_blockscale_bpreshuffle_ck"),
    formula=_SCALED,
)
def aiter_8bit(call: Call) -> Part:
    """The result is the fifth tensor, and a bias is the only one that may follow it."""
    x, _weight, _x_scale, _weight_scale, result, *bias = call.input_tensors
    return Part(_product(call, x, result.shape[-1], 0, per_result=1 + bool(bias)), dtype=x.dtype)


@builtin(within("_C", "gptq_gemm awq_gemm machete_mm"), "sgl_kernel::gptq_gemm", formula=_UNPACKED)
def packed_in_words(call: Call) -> Cost:
    """AWQ packs eight columns into a word. The others pack rows."""
    x, weight = call.args[:2]
    columns = weight.shape[1] * (8 if "awq" in call.op else 1)
    return _product(call, x, columns, max(x.itemsize, _HALF_BYTES), unpacked=x.shape[-1] * columns)


@builtin(within("_C", "marlin_gemm gptq_marlin_gemm"), formula=_UNPACKED)
def marlin(call: Call) -> Part:
    """The tensors differ between releases, but the last three integers are always M, N and K."""
    x, *others = call.input_tensors
    sizes = [argument for argument in call.args if type(argument) is int][-3:]
    if len(sizes) < 3 or (sizes[0], sizes[2]) != (row_count(x), x.shape[-1]):
        raise CannotPriceError(OTHER_SCHEMA)
    rows, columns, depth = sizes
    floats = [tensor for tensor in others if "float" in tensor.dtype]
    has_bias = any(tensor.shape == (columns,) for tensor in floats)
    has_result = call.args[1] in floats and call.args[1].shape == (rows, columns)
    width = 0 if has_result else max(x.itemsize, _HALF_BYTES)
    return Part(_product(call, x, columns, width, per_result=has_bias, unpacked=depth * columns), dtype=x.dtype)


@builtin(within("_rocm_C", "wvSplitK wvSplitKrc LLMM1"), formula="M·K·N MACs")
def skinny_product(call: Call) -> Cost:
    left, right = call.args[:2]
    return _product(call, left, row_count(right), left.itemsize, per_result=_has(call, 2, "in_bias"))


@builtin(
    "_C::dsv3_fused_a_gemm sgl_kernel::dsv3_fused_a_gemm sgl_kernel::dsv3_router_gemm",
    formula="M·K·N MACs",
)
def product_into_first(call: Call) -> Part:
    result, x = call.args[:2]
    return Part(_product(call, x, result.shape[-1], 0), dtype=x.dtype)
