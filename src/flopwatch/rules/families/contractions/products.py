"""Matrix and vector products: dense, sparse and nested.

Scaled, grouped, packed and quantized products count under their own dtype.
"""

from __future__ import annotations

import math

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, Shape, TensorSpec
from flopwatch.rules.families.sizes import (
    broadcast,
    contraction,
    itemsize_argument,
    row_count,
    without_idle_groups,
    work,
)
from flopwatch.rules.table import builtin


def product_size(left: Shape, right: Shape) -> tuple[int, int]:
    """The multiply-adds and the result's elements of a dense `left @ right`."""
    batch = math.prod(broadcast((left[:-2], right[:-2])))
    results = batch * (left[-2] if len(left) > 1 else 1) * (right[-1] if len(right) > 1 else 1)
    return results * left[-1], results


def _size(call: Call, left: TensorSpec, right: TensorSpec) -> tuple[int, int]:
    if left.pieces:
        others = right.pieces or [right.shape[1:] if right.ndim == left.ndim else right.shape] * len(left.pieces)
        sizes = [product_size(piece, other) for piece, other in zip(left.pieces, others, strict=True)]
        return sum(products for products, _ in sizes), sum(results for _, results in sizes)
    products, results = product_size(left.shape, right.shape)
    if left.is_sparse and right.is_sparse:
        if "matching_entries" not in call.facts:
            raise CannotPriceError("a product of two sparse tensors depends on where their entries are")
        return call.facts["matching_entries"], results
    for operand in (left, right):
        if operand.is_sparse and products:
            products = products * operand.stored_numel // operand.numel
    # Under attention="masked", capture marks the two products inside PyTorch's unfused attention.
    allowed, pairs = call.facts.get("allowed_share", (1, 1))
    return products * allowed // pairs, results


@builtin(
    "mm bmm mv dot vdot matmul hspmm _sparse_sparse_matmul _sparse_mm_reduce_impl _int_mm quantized::matmul",
    formula="M·K·N MACs per matrix; with a sparse operand, its stored entries times the other side's width",
)
def product(call: Call) -> Cost:
    left, right = call.args[:2]
    like_result = TensorSpec((), "int32") if call.op == "aten::_int_mm" else left
    return contraction(call, like_result, *_size(call, left, right))


@builtin("_addmm_activation", formula="as addmm, and 1 FLOP per output element for the activation")
@builtin(
    "addmm addmm_ addmv addmv_ baddbmm baddbmm_ _sparse_addmm sspaddmm",
    formula="the product, and 1 FLOP per output element for the addend",
)
def product_with_addend(call: Call) -> Cost:
    """The addend broadcasts, so it costs one add per output element, whatever its own size."""
    _addend, left, right = call.args[:3]
    products, results = _size(call, left, right)
    per_result = 2 if call.op == "aten::_addmm_activation" else call.arg(3, "beta", 1) != 0
    return contraction(call, left, products, results, per_result * results)


@builtin("addbmm addbmm_", formula="B·M·K·N MACs, and 1 FLOP per output element")
def summed_products(call: Call) -> Cost:
    _addend, left, right = call.args[:3]
    results = left.shape[1] * right.shape[2]
    return contraction(call, left, left.numel * right.shape[2], results, results)


@builtin("addr addr_", formula="M·N MACs")
def outer_product(call: Call) -> Cost:
    _addend, left, right = call.args[:3]
    return contraction(call, left, left.numel * right.numel, left.numel * right.numel)


@builtin("_foreach_mm", formula="M·K·N MACs per pair")
def listed_products(call: Call) -> Cost:
    lefts, rights = call.args[:2]
    sizes = [product_size(left.shape, right.shape) for left, right in zip(lefts, rights, strict=True)]
    return contraction(call, lefts[0], sum(size[0] for size in sizes), sum(size[1] for size in sizes))


@builtin("matmul_backward", formula="the forward's MACs for each gradient asked for")
def product_backward(call: Call) -> Cost:
    _gradient, left, right, wanted = call.args[:4]
    return contraction(call, left, sum(wanted) * _size(call, left, right)[0], left.numel + right.numel)


@builtin(
    "linear mkldnn_linear quantized::linear_dynamic_fp16_unpacked_weight",
    formula="rows × weights MACs, and 1 FLOP per output element for a bias",
)
def linear(call: Call) -> Cost:
    x, weight = call.args[:2]
    results = row_count(x) * row_count(weight)
    return contraction(call, x, row_count(x) * weight.numel, results, results if call.arg(2, "bias") else 0)


@builtin("linear_backward mkldnn_linear_backward", formula="the forward's MACs for each gradient asked for")
def linear_backward(call: Call) -> Cost:
    x, gradient, weight, (for_input, for_weight, for_bias) = call.args[:4]
    products = (for_input + for_weight) * row_count(x) * weight.numel
    return contraction(call, x, products, for_input * x.numel + for_weight * weight.numel, for_bias * gradient.numel)


@builtin("mkldnn_linear_backward_input", formula="the forward's MACs")
def linear_input_gradient(call: Call) -> Cost:
    _input_size, gradient, weight = call.args[:3]
    return contraction(call, gradient, row_count(gradient) * weight.numel, row_count(gradient) * weight.shape[1])


@builtin("mkldnn_linear_backward_weights", formula="the forward's MACs, and 1 FLOP per output element for a bias")
def linear_weight_gradient(call: Call) -> Cost:
    gradient, _x, weight, has_bias = call.args[:4]
    return contraction(call, gradient, row_count(gradient) * weight.numel, weight.numel, has_bias * gradient.numel)


@builtin("sparse_sampled_addmm", formula="K MACs and 1 FLOP per stored entry")
def sampled_product(call: Call) -> Cost:
    pattern, left, right = call.args[:3]
    entries = product_size(left.shape, right.shape)[1] * pattern.stored_numel // max(pattern.numel, 1)
    return contraction(call, left, entries * left.shape[-1], entries, entries)


@builtin("_sparse_mm_reduce_impl_backward", formula="the forward's MACs for each gradient asked for")
def reduced_product_backward(call: Call) -> Cost:
    left, gradient, right, reduction, _, wanted = call.args[:6]
    # A maximum or a minimum passes each gradient back through one entry only.
    products = gradient.numel if reduction in ("amax", "amin", "max", "min") else _size(call, left, right)[0]
    return contraction(call, left, sum(wanted) * products, left.stored_numel + right.numel)


@builtin("_compute_linear_combination", formula="input elements × combinations MACs")
def linear_combination(call: Call) -> Cost:
    x, coefficients = call.args[:2]
    return contraction(call, x, x.numel * coefficients.shape[0], math.prod(x.shape[1:]) * coefficients.shape[0])


@builtin("_trilinear", formula="the first two operands are contracted, then their result with the third")
def trilinear(call: Call) -> Cost:
    first, second, third = (_axes(call.args[index], call.args[index + 3]) for index in range(3))
    summed = set(call.args[6])
    pair = first | second
    triple = {axis: size for axis, size in pair.items() if axis in third or axis not in summed} | third
    steps = [(pair, summed - third.keys()), (triple, summed)]
    # A step that sums over nothing is a pointwise product.
    products = sum(math.prod(axes.values()) for axes, over in steps if over & axes.keys())
    pointwise = sum(math.prod(axes.values()) for axes, over in steps if not over & axes.keys())
    results = math.prod(size for axis, size in triple.items() if axis not in summed)
    return contraction(call, call.args[0], products, results, pointwise)


def _axes(operand: TensorSpec, inserted: tuple[int, ...]) -> dict[int, int]:
    own = [axis for axis in range(operand.ndim + len(inserted)) if axis not in inserted]
    return dict(zip(own, operand.shape, strict=True))


def packed_weight(call: Call) -> tuple[TensorSpec, TensorSpec | None]:
    """Capture turns a quantized module's opaque argument into its weight and bias."""
    for arg in call.args:
        if isinstance(arg, tuple) and arg and isinstance(arg[0], TensorSpec):
            return arg[0], arg[1]
    raise CannotPriceError("the shape of its packed weight is not known")


def _values_per_element(tensor: TensorSpec) -> int:
    return 2 if tensor.dtype.endswith("_x2") else 1


@builtin("_scaled_mm _scaled_mm_v2", formula="M·K·N MACs, and 1 FLOP per output element each for scale and bias")
def scaled_product(call: Call) -> Cost:
    left, right = call.args[:2]
    products, results = product_size(left.shape, right.shape)
    has_bias = call.arg(8 if call.op.endswith("v2") else 4, "bias") is not None
    width = itemsize_argument(call, 9 if call.op.endswith("v2") else 6, left.itemsize, "out_dtype")
    return work(call, (1 + has_bias) * results, macs=products * _values_per_element(left), writes=results * width)


@builtin(
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback",
    formula="M·K·N MACs, over the rows, depth or columns that the offsets cover. No more groups are read than rows",
)
def grouped_product(call: Call) -> Cost:
    left, right = call.args[:2]
    rows, depth, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    if left.ndim == right.ndim == 3:
        rows *= left.shape[0]
    elif left.ndim == right.ndim:
        depth = min(call.facts.get("last_offset", depth), depth)
    elif left.ndim == 2:
        rows = min(call.facts.get("last_offset", rows), rows)
    else:
        columns = min(call.facts.get("last_offset", columns), columns)
    cost = contraction(call, left, rows * depth * columns * _values_per_element(left), rows * columns)
    return without_idle_groups(cost, rows, right) if left.ndim < right.ndim else cost


@builtin("transformers::grouped_mm_fallback_backward", formula="twice the forward's MACs")
def grouped_product_backward(call: Call) -> Cost:
    x, weight = call.args[:2]
    rows = min(call.facts.get("last_offset", x.shape[0]), x.shape[0])
    return contraction(call, x, 2 * rows * x.shape[1] * weight.shape[2], x.numel + weight.numel)


@builtin(
    "_weight_int8pack_mm _mixed_dtypes_linear",
    formula="M·K·N MACs in the activations' dtype, and 1 FLOP per output element",
)
def int8_weight_product(call: Call) -> Cost:
    """Where the weight is packed, the scales tell its columns."""
    x, columns = call.args[0], call.args[2].numel if "mixed" in call.op else call.args[1].shape[0]
    return contraction(call, x, x.numel * columns, row_count(x) * columns, row_count(x) * columns)


@builtin(
    "_weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros",
    "quantized::int4mm_packed_weight_cpu",
    formula="M·K·N MACs in the activations' dtype, and 2 FLOPs per weight to unpack it",
)
def int4_weight_product(call: Call) -> Cost:
    """The packed layout differs by device. The scales have one column per output everywhere."""
    x, scales = call.args[0], call.args[3]
    columns = scales.shape[1]
    return contraction(call, x, x.numel * columns, row_count(x) * columns, 2 * x.shape[-1] * columns)


@builtin("_dyn_quant_matmul_4bit", formula="M·K·N MACs in int8")
def dynamic_int4_product(call: Call) -> Part:
    x, columns = call.args[0], call.args[4]
    return Part(contraction(call, x, x.numel * columns, row_count(x) * columns), dtype="int8")


@builtin(
    "quantized::linear quantized::linear_relu quantized::linear_leaky_relu quantized::linear_tanh",
    "quantized::linear_dynamic quantized::linear_relu_dynamic _quantized::linear _quantized::linear_dynamic",
    "quantized::linear_dynamic_fp16 quantized::linear_relu_dynamic_fp16",
    "quantized::linear_with_input_q_dq_qweight_dq_output_fp32",
    "quantized::linear_with_input_q_dq_qweight_dq_relu_output_fp32",
    formula="rows × weights MACs in the weight's dtype, and 1 FLOP per output element each for rescaling and bias",
)
def quantized_linear(call: Call) -> Part:
    x = call.args[0]
    weight, bias = packed_weight(call)
    results = row_count(x) * weight.shape[0]
    cost = contraction(call, x, row_count(x) * weight.numel, results, (1 + (bias is not None)) * results)
    return Part(cost, dtype=weight.dtype)


@builtin("onednn::qlinear_pointwise", formula="rows × weights MACs in the weight's dtype, and 1 FLOP per output")
def onednn_linear(call: Call) -> Part:
    x, weight = call.args[0], call.args[3]
    results = row_count(x) * weight.numel // x.shape[-1]
    return Part(contraction(call, x, row_count(x) * weight.numel, results, results), dtype=weight.dtype)


@builtin("_sparse_semi_structured_mm", formula="stored entries × N MACs")
def semi_structured_product(call: Call) -> Cost:
    values, _layout, right = call.args[:3]
    return contraction(call, values, values.numel * right.shape[1], values.shape[0] * right.shape[1])


@builtin("_sparse_semi_structured_linear", formula="rows × stored entries MACs")
def semi_structured_linear(call: Call) -> Cost:
    x, values = call.args[:2]
    return contraction(call, x, row_count(x) * values.numel, row_count(x) * values.shape[0])


@builtin("_sparse_semi_structured_addmm", formula="stored entries × N MACs, and 1 FLOP per output element")
def semi_structured_product_with_addend(call: Call) -> Cost:
    _addend, values, _layout, right = call.args[:4]
    results = values.shape[0] * right.shape[1]
    return contraction(call, values, values.numel * right.shape[1], results, results)


@builtin("_cslt_sparse_mm", formula="M·K·N / 2 MACs: two of each four entries are stored")
def cusparselt_product(call: Call) -> Cost:
    if not call.outputs:
        raise CannotPriceError("the shape of its compressed operand is not known")
    right, result = call.args[1], call.outputs[0]
    return contraction(call, right, result.numel * right.shape[0] // 2, result.numel)


@builtin(
    "quantized::linear_prepack quantized::linear_prepack_fp16 quantized::linear_unpack quantized::linear_unpack_fp16",
    "quantized::conv_prepack quantized::conv1d_prepack quantized::conv2d_prepack quantized::conv3d_prepack",
    "quantized::conv_transpose1d_prepack quantized::conv_transpose2d_prepack quantized::conv_transpose3d_prepack",
    "onednn::qlinear_prepack onednn::qconv_prepack mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight",
    "_convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight",
    "_cudnn_rnn_flatten_weight",
    formula="no arithmetic: weights are laid out anew",
)
def repack(call: Call) -> Cost:
    return Cost()
