"""Scaled, grouped, packed and quantized products. They count under their own dtype."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, CannotPriceError, Part, TensorSpec
from flopwatch.rules.families.contractions.products import product_size
from flopwatch.rules.families.contractions.shared import contraction, row_count
from flopwatch.rules.table import builtin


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
    return contraction(call, left, products * _values_per_element(left), results, (1 + has_bias) * results)


@builtin(
    "_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2 transformers::grouped_mm_fallback",
    formula="M·K·N MACs, over the rows, depth or columns that the offsets cover",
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
    return contraction(call, left, rows * depth * columns * _values_per_element(left), rows * columns)


@builtin("transformers::grouped_mm_fallback_backward", formula="twice the forward's MACs")
def grouped_product_backward(call: Call) -> Cost:
    x, weight = call.args[:2]
    rows = min(call.facts.get("last_offset", x.shape[0]), x.shape[0])
    return contraction(call, x, 2 * rows * x.shape[1] * weight.shape[2], x.numel + weight.numel)


@builtin("_weight_int8pack_mm", formula="M·K·N MACs in the activations' dtype, and 1 FLOP per output element")
def int8_weight_product(call: Call) -> Cost:
    x, weight = call.args[:2]
    results = row_count(x) * weight.shape[0]
    return contraction(call, x, x.numel * weight.shape[0], results, results)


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


@builtin("_mixed_dtypes_linear", formula="M·K·N MACs in the activations' dtype, and 1 FLOP per output element")
def mixed_linear(call: Call) -> Cost:
    x, _packed, scales = call.args[:3]
    return contraction(call, x, x.numel * scales.numel, row_count(x) * scales.numel, row_count(x) * scales.numel)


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
