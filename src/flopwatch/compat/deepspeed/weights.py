"""The FLOPs that DeepSpeed adds to twice the multiply-adds. Whatever is not listed is free, such as tanh and ReLU6."""

from __future__ import annotations

from collections.abc import Callable

from flopwatch.rules.call import Call, TensorSpec

Weight = Callable[[Call], int]


def _per_input(call: Call) -> int:
    return call.input_tensors[0].numel


def _per_output(call: Call) -> int:
    return call.output_tensors[0].numel


def _of_two_tensors(call: Call) -> int:
    """Scaling by a number stays free, so that attention costs the same with a fused kernel and without."""
    return _per_output(call) if isinstance(call.args[1], TensorSpec) else 0


def _norm(weight: int, training: int | None = None) -> Weight:
    """Takes the positions of those two arguments."""

    def weigh(call: Call) -> int:
        finds_statistics = training is None or call.args[training]
        return _per_input(call) * ((4 if finds_statistics else 1) + (call.args[weight] is not None))

    return weigh


def _global_pooling(call: Call) -> int:
    """Adaptive pooling to one element reaches the dispatcher as exactly this mean."""
    return _per_input(call) if call.args[1:3] in (((-1, -2), True), ((-1, -2, -3), True)) else 0


def _convolution_bias(call: Call) -> int:
    return 0 if call.args[2] is None else _per_output(call)


def _encoder_layer(call: Call) -> int:
    """The fused fast path holds two norms, two residual sums and an activation."""
    x, hidden = call.args[0], call.args[14].shape[0]
    return int(x.numel * (2 * 5 + 2) + x.numel // x.shape[-1] * hidden)


_BY_NAMES: dict[str, Weight] = {
    "relu relu_ leaky_relu leaky_relu_ elu elu_ silu silu_ gelu gelu_ _prelu_kernel _softmax": _per_input,
    "avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices": _per_input,
    "_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d": _per_input,
    "mean": _global_pooling,
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d": _per_output,
    "upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": _per_output,
    "_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d": _per_output,
    "add mul": _of_two_tensors,
    "native_batch_norm cudnn_batch_norm miopen_batch_norm": _norm(weight=1, training=5),
    "native_layer_norm": _norm(weight=2),
    "native_group_norm": _norm(weight=1),
    "convolution _convolution": _convolution_bias,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
_WEIGHTS = {f"aten::{name}": weight for names, weight in _BY_NAMES.items() for name in names.split()}


def other_flops(call: Call) -> int:
    weigh = _WEIGHTS.get(call.op)
    return weigh(call) if weigh and "uncounted" not in call.facts else 0
