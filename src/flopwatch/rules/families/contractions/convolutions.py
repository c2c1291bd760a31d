"""Convolutions of any dimension, forward and backward. Taps that fall on padding count, as in papers."""

from __future__ import annotations

import math
from typing import Any

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.contractions.products import packed_weight
from flopwatch.rules.families.sizes import by_position, contraction, per_dimension
from flopwatch.rules.table import builtin

_FORWARD = "output positions × weights MACs (input positions if transposed), and 1 FLOP per output element for a bias"

# The kernels behind `convolution`, which frozen graphs and libraries also call directly, by their arguments' names.
_KERNELS = {
    "convolution _convolution convolution_overrideable": (
        "x weight bias stride padding dilation transposed extra groups"
    ),
    "mkldnn_convolution _mps_convolution miopen_convolution miopen_depthwise_convolution": (
        "x weight bias padding stride dilation"
    ),
    "cudnn_convolution": "x weight padding stride dilation",
    "cudnn_convolution_relu miopen_convolution_relu": "x weight bias stride padding dilation",
    "cudnn_convolution_add_relu miopen_convolution_add_relu": "x weight addend alpha bias stride padding dilation",
    "_conv_depthwise2d conv_depthwise3d slow_conv_dilated2d slow_conv_dilated3d": (
        "x weight kernel bias stride padding dilation"
    ),
    "_slow_conv2d_forward slow_conv3d_forward": "x weight kernel bias stride padding",
    "_nnpack_spatial_convolution": "x weight bias padding stride",
    "cudnn_convolution_transpose _mps_convolution_transpose": "x weight padding extra stride dilation groups",
    "miopen_convolution_transpose": "x weight bias padding extra stride dilation groups",
    "slow_conv_transpose2d slow_conv_transpose3d": "x weight kernel bias stride padding extra dilation",
}
_ARGUMENT_NAMES = {f"aten::{op}": names for ops, names in _KERNELS.items() for op in ops.split()}


@builtin(*_KERNELS, formula=_FORWARD)
def convolution(call: Call) -> Cost:
    named = by_position(call, _ARGUMENT_NAMES[call.op])
    x, transposed = named["x"], named.get("transposed", "transpose" in call.op)
    if named.get("stride") is not None:
        products, results = _sizes_from_settings(named, transposed)
    elif call.outputs:
        products, results = (
            _products_from_result(x, named["weight"], call.outputs[0], transposed),
            call.outputs[0].numel,
        )
    else:
        raise CannotPriceError("its stride and padding were not recorded")
    epilogue = (named.get("bias") is not None) + ("addend" in named) + call.op.endswith("relu")
    return contraction(call, x, products, results, epilogue * results)


def _products_from_result(x: TensorSpec, weight: TensorSpec, result: TensorSpec, transposed: bool | None) -> int:
    """Where it is not known whether it is transposed, the channels may tell, or it may make no difference."""
    channels = 1 - weight.ndim  # From the end, since there may be no batch.
    found = set()
    for is_transposed, whole, grouped in ((False, result, x), (True, x, result)):
        fits = whole.shape[channels] == weight.shape[0] and grouped.shape[channels] % weight.shape[1] == 0
        if fits and transposed in (None, is_transposed):
            found.add(whole.numel * math.prod(weight.shape[1:]))
    if not found:
        raise CannotPriceError("its stride and padding were not recorded")
    if len(found) > 1:
        raise CannotPriceError("whether it is transposed was not recorded")
    return found.pop()


def _sizes_from_settings(named: dict[str, Any], transposed: bool) -> tuple[int, int]:
    """The multiply-adds and the result's elements."""
    x, weight = named["x"], named["weight"]
    kernel = weight.shape[2:]
    sizes = x.shape[-len(kernel) :]
    batch = x.shape[0] if x.ndim == weight.ndim else 1
    stride, padding, dilation, extra = (
        per_dimension(named.get(name) or default, len(kernel))
        for name, default in (("stride", 1), ("padding", 0), ("dilation", 1), ("extra", 0))
    )
    overhang = [d * (k - 1) + 1 - 2 * p for k, p, d in zip(kernel, padding, dilation, strict=True)]
    axes = list(zip(sizes, stride, overhang, extra, strict=True))
    if transposed:
        positions = batch * math.prod(sizes)
        output_positions = batch * math.prod((size - 1) * step + over + more for size, step, over, more in axes)
        results = output_positions * weight.shape[1] * named.get("groups", 1)
    else:
        positions = batch * math.prod((size - over) // step + 1 for size, step, over, _ in axes)
        results = positions * weight.shape[0]
    return positions * weight.numel, results


@builtin(
    "_slow_conv2d_backward mps_convolution_backward mps_convolution_transpose_backward",
    formula="as convolution_backward",
)
@builtin(
    "convolution_backward convolution_backward_overrideable",
    formula="the forward's MACs each for the input's and the weight's gradient; 1 FLOP per element for the bias's",
)
def convolution_backward(call: Call) -> Cost:
    first, second, weight = call.args[:3]
    x, gradient = (first, second) if "mps" in call.op else (second, first)
    transposed, wanted = "transpose" in call.op, call.args[-1]
    if call.op.startswith("aten::convolution"):
        transposed = call.args[-4]
        if wanted is None:
            raise CannotPriceError("which gradients it computed was not recorded")
    for_input, for_weight, for_bias = (*wanted, False)[:3]
    forward = (x if transposed else gradient).numel * math.prod(weight.shape[1:])
    results = for_input * x.numel + for_weight * weight.numel + for_bias * gradient.shape[1]
    return contraction(call, x, (for_input + for_weight) * forward, results, for_bias * gradient.numel)


_OLD_KERNELS = ("cudnn_convolution", "miopen_convolution")
_ONE_GRADIENT = "the forward's MACs. Only traces of old releases have these"


@builtin(*(f"{kernel}_backward_input" for kernel in _OLD_KERNELS), formula=_ONE_GRADIENT)
def input_gradient(call: Call) -> Cost:
    input_size, gradient, weight = call.args[:3]
    return contraction(call, gradient, gradient.numel * math.prod(weight.shape[1:]), math.prod(input_size or (0,)))


@builtin(
    *(f"{kernel}_backward_weight" for kernel in _OLD_KERNELS),
    "cudnn_convolution_transpose_backward_weight miopen_convolution_transpose_backward_weight",
    formula=_ONE_GRADIENT,
)
def weight_gradient(call: Call) -> Cost:
    weight_size, gradient, x = call.args[:3]
    if call.outputs:
        weight_size = call.outputs[0].shape
    if not weight_size:
        raise CannotPriceError("the size of its weight was not recorded")
    products = (x if "transpose" in call.op else gradient).numel * math.prod(weight_size[1:])
    return contraction(call, x, products, math.prod(weight_size))


@builtin("conv_tbc", formula=_FORWARD)
def time_first_convolution(call: Call) -> Cost:
    x, weight = call.args[:2]
    positions = (x.shape[0] + 2 * call.arg(3, "pad", 0) - weight.shape[0] + 1) * x.shape[1]
    results = positions * weight.shape[2]
    return contraction(call, x, positions * weight.numel, results, results)


@builtin(
    *(f"quantized::conv{n}d{form}" for n in (1, 2, 3) for form in ("", "_relu", "_dynamic")),
    *(f"quantized::conv_transpose{n}d{form}" for n in (1, 2, 3) for form in ("", "_dynamic")),
    "quantized::conv2d_add quantized::conv2d_add_relu _quantized::conv2d _quantized::conv2d_relu _quantized::conv3d",
    "_quantized::conv3d_relu _quantized::conv_transpose1d _quantized::conv_transpose2d",
    "onednn::qconv_pointwise onednn::qconv1d_pointwise onednn::qconv2d_pointwise onednn::qconv3d_pointwise",
    formula="as convolution, in the weight's dtype, and 1 FLOP per output element each for rescaling and bias",
)
def quantized_convolution(call: Call) -> Part:
    """The stride is packed away with the weight, so only the result shows it."""
    if not call.outputs:
        raise CannotPriceError("the shape of its result is not known")
    x, result = call.args[0], call.outputs[0]
    weight, bias = (call.args[3], call.args[6]) if call.op.startswith("onednn") else packed_weight(call)
    products = (x if "transpose" in call.op else result).numel * math.prod(weight.shape[1:])
    cost = contraction(call, x, products, result.numel, (1 + (bias is not None)) * result.numel)
    return Part(cost, dtype=weight.dtype)
