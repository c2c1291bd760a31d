"""Gated activations, rotary embeddings and cross entropy: the Triton kernels of Liger, and mamba_ssm's SwiGLU."""

from __future__ import annotations

from flopwatch.report.call import Call, Cost, Part
from flopwatch.rules.families.normalization import SOFTMAX_BACKWARD_FLOPS, SOFTMAX_FLOPS
from flopwatch.rules.families.pointwise import WEIGHTS
from flopwatch.rules.families.sizes import nbytes, read_bytes, row_count, within, work
from flopwatch.rules.table import builtin

SILU = WEIGHTS["silu"]
GATE = SILU + 1
GATE_BACKWARD = WEIGHTS["silu_backward"] + 2
ROTARY_FLOPS = 3

_GATED = "Per element of the result, the activation and 1 for the product."
_GATED_BACKWARD = "Per element, the activation's backward and 2 for the product's. The activation is recompute."
_ROTARY = "3 per rotated element, either way."


def with_recompute(cost: Cost, again: Cost, dtype: str | None = None) -> list[Part]:
    return [Part(cost, dtype=dtype), *([Part(again, "recompute", dtype=dtype)] if again.flops else [])]


def _in_place(call: Call, flops: int, *written: str) -> Cost:
    """A launch's default bytes have each tensor once. These are read and then written."""
    return Cost(other_flops=flops, bytes=read_bytes(call) + nbytes(*map(call.named, written)))


def _activation(call: Call) -> str:
    return "gelu" if "geglu" in call.op else "silu"


def _is_scaled(call: Call) -> bool:
    return bool(call.named("gate_multiplier", default=1) != 1)


@builtin(
    within("triton", "_swiglu_forward_kernel _swiglu_forward_kernel_tiled"),
    arguments="a_ptr b_ptr c_ptr n_cols",
    formula=_GATED,
)
@builtin("triton::_swiglu_fused_gate_up_forward_kernel", arguments="y_ptr c_ptr ffn_size", formula=_GATED)
@builtin("triton::_geglu_tanh_forward_kernel", arguments="a b c n_cols", formula=_GATED)
@builtin("triton::_swiglu_fwd_kernel", arguments="X Y OUT ncols", formula=_GATED, is_forward=True)
def gated(call: Call) -> Cost:
    return work(call, (WEIGHTS[_activation(call)] + 1 + _is_scaled(call)) * call.named("c_ptr", "c", "OUT").numel)


@builtin(
    within("triton", "_swiglu_backward_kernel _swiglu_backward_kernel_tiled"),
    arguments="dc_ptr a_ptr b_ptr n_cols",
    formula=_GATED_BACKWARD,
)
@builtin(
    "triton::_swiglu_fused_gate_up_backward_kernel", arguments="dc_ptr y_ptr dy_ptr ffn_size", formula=_GATED_BACKWARD
)
@builtin("triton::_geglu_tanh_backward_kernel", arguments="dc a b n_cols", formula=_GATED_BACKWARD)
@builtin("triton::_swiglu_bwd_kernel", arguments="X Y DOUT OUT DX DY ncols", formula=_GATED_BACKWARD)
def gated_backward(call: Call) -> list[Part]:
    activation, elements = _activation(call), call.named("dc_ptr", "dc", "DOUT").numel
    flops = WEIGHTS[f"{activation}_backward"] + 2 + _is_scaled(call)
    again = WEIGHTS[activation] + _is_scaled(call) + (call.named("OUT") is not None)
    cost = _in_place(call, flops * elements, "a_ptr", "b_ptr", "a", "b")
    return with_recompute(cost, Cost(other_flops=again * elements))


@builtin(within("triton", "_triton_rope _triton_qwen2vl_mrope"), arguments="q_ptr k_ptr cos sin hd", formula=_ROTARY)
@builtin("triton::_triton_rope_strided", arguments="q_ptr k_ptr q_out_ptr k_out_ptr hd rd", formula=_ROTARY)
def rotary(call: Call) -> Cost:
    width = call.named("hd")
    heads = (call.named("q_ptr").numel + call.named("k_ptr").numel) // width
    written = () if "q_out_ptr" in call.names else ("q_ptr", "k_ptr")
    return _in_place(call, ROTARY_FLOPS * heads * call.named("rd", default=width), *written)


@builtin(
    "triton::liger_cross_entropy_kernel",
    arguments="X_ptr Y_ptr loss_ptr n_cols ignore_index",
    formula="As `log_softmax` and `nll_loss`; per logit 3 more for a soft cap, and 1 each for smoothing and for the "
    "predictions. The gradient, which it computes ahead, counts as backward.",
    is_forward=True,
)
def cross_entropy(call: Call) -> list[Part]:
    logits = call.named("X_ptr")
    is_capped, is_smoothed = call.named("HAS_SOFTCAPPING", default=False), bool(call.named("label_smoothing"))
    predicts = any(map(call.named, ("RETURN_TOKEN_ACCURACY", "RETURN_PREDICTED_TOKENS")))
    targets = row_count(logits) * (1 + call.named("HAS_WEIGHT", default=False))
    parts = [Part(work(call, (SOFTMAX_FLOPS + 3 * is_capped + is_smoothed + predicts) * logits.numel + targets))]
    if call.named("HAS_GRADIENTS", default=True):
        flops = SOFTMAX_BACKWARD_FLOPS + (WEIGHTS["tanh_backward"] + 2) * is_capped + is_smoothed
        parts.append(Part(Cost(other_flops=flops * logits.numel + targets, bytes=logits.nbytes), "backward"))
    return parts


@builtin(
    within("triton", "element_mul_kernel rowwise_element_mul_kernel"),
    arguments="X_ptr grad_output_ptr n_cols",
    formula="1 per element.",
)
def scale_gradient(call: Call) -> Cost:
    return _in_place(call, call.named("X_ptr").numel, "X_ptr")
