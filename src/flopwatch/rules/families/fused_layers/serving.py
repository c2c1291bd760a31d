"""The norms, activations, rotary embeddings, cache writes, quantization and routing of vLLM, SGLang and aiter.

Most write into one of their arguments. Of a cache or a table of angles, only the rows of the call's tokens count.
"""

from __future__ import annotations

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.fused_layers.activations import ROTARY_FLOPS
from flopwatch.rules.families.normalization import SOFTMAX_FLOPS, norm_flops
from flopwatch.rules.families.pointwise import WEIGHTS
from flopwatch.rules.families.quantization import QUANTIZE_FLOPS, RANGE_FLOPS
from flopwatch.rules.families.sizes import (
    OTHER_SCHEMA,
    by_position,
    ceil_log2,
    count_tensors,
    nbytes,
    read_bytes,
    required,
    within,
)
from flopwatch.rules.table import builtin

_QUANTIZED = f"Where it quantizes, {QUANTIZE_FLOPS} more, and {RANGE_FLOPS} for a range that it finds itself."

_NORMS = {
    "_C::rms_norm _C::rms_norm_static_fp8_quant aiter::rmsnorm": "out x weight",
    "sgl_kernel::rmsnorm sgl_kernel::gemma_rmsnorm": "out x weight",
    "aiter::rms_norm aiter::rmsnorm2d_fwd": "x weight",
    "_C::fused_add_rms_norm sgl_kernel::fused_add_rmsnorm sgl_kernel::gemma_fused_add_rmsnorm": "x residual weight",
    "_C::fused_add_rms_norm_static_fp8_quant": "out x residual weight",
    "_C::rms_norm_dynamic_per_token_quant _C::rms_norm_per_block_quant": "out x weight scale epsilon limit residual",
    "aiter::rmsnorm_quant": "out x scale weight",
    "aiter::add_rmsnorm aiter::rmsnorm2d_fwd_with_add": "out x residual new_residual weight",
    "aiter::add_rmsnorm_quant": "out x residual new_residual scale weight",
}
_NORM_ORDERS = {op: order for ops, order in _NORMS.items() for op in ops.split()}


def _quantizing(op: str) -> int:
    """FLOPs per element. Only the static forms, and vLLM's plain quantizing activation, are given their scale."""
    if "quant" not in op:
        return 0
    return QUANTIZE_FLOPS + (0 if "static" in op or op == "_C::silu_and_mul_quant" else RANGE_FLOPS)


def _on(x: TensorSpec, flops: int, moved: int) -> Part:
    """The result comes first among the arguments, but the arithmetic is in the input's dtype."""
    return Part(Cost(other_flops=flops, bytes=moved), dtype=x.dtype)


@builtin(*_NORMS, formula=f"As `_fused_rms_norm`, and 1 for a residual. {_QUANTIZED}")
def rms_norm(call: Call) -> Part:
    named = by_position(call, _NORM_ORDERS[call.op])
    x, weight, residual = named["x"], named["weight"], named.get("residual")
    if count_tensors(x) == 0 or any(each.shape[-1:] != x.shape[-1:] for each in (weight, residual) if each):
        raise CannotPriceError(OTHER_SCHEMA)
    also_written = nbytes(None if "out" in named else x, None if "new_residual" in named else residual)
    flops = norm_flops(True, weight) + count_tensors(residual) + _quantizing(call.op)
    return _on(x, flops * x.numel, read_bytes(call) + also_written)


@builtin(
    *(within(library, "silu_and_mul gelu_and_mul gelu_tanh_and_mul") for library in ("_C", "sgl_kernel", "aiter")),
    within("_C", "mul_and_silu silu_and_mul_quant silu_and_mul_per_block_quant"),
    formula=f"Per element of the result, the activation and 1 for the product. {_QUANTIZED}",
)
def gated(call: Call) -> Part:
    result, x = call.args[:2]
    if count_tensors(result, x) < 2 or x.numel != 2 * result.numel:
        raise CannotPriceError(OTHER_SCHEMA)
    flops = WEIGHTS["gelu" if "gelu" in call.op else "silu"] + 1 + _quantizing(call.op)
    return _on(x, flops * result.numel, read_bytes(call))


@builtin(within("_C", "gelu_new gelu_fast"), formula="As `gelu`.")
def gelu(call: Call) -> Part:
    x = call.args[1]
    return _on(x, WEIGHTS["gelu"] * x.numel, read_bytes(call))


@builtin("_C::rotary_embedding sgl_kernel::rotary_embedding", formula=f"{ROTARY_FLOPS} per rotated element.")
def rotary(call: Call) -> Cost:
    positions, query, key, _head_size, angles = call.args[:5]
    table_rows, width = angles.shape
    rotated = (query.numel + (key.numel if key else 0)) // required(call, 3, "head_size") * width
    read_angles = min(positions.numel, table_rows) * width * angles.itemsize
    return Cost(other_flops=ROTARY_FLOPS * rotated, bytes=positions.nbytes + read_angles + 2 * rotated * query.itemsize)


@builtin(
    within("_C_cache_ops", "reshape_and_cache reshape_and_cache_flash concat_and_cache_mla"),
    "sglang::store_cache",
    formula=f"No FLOPs, or {QUANTIZE_FLOPS} per element where the cache has a narrower dtype.",
)
def write_cache(call: Call) -> Cost:
    key, value, cache = call.args[:3]
    slots = call.args[3 if "mla" in call.op else 4]
    # Keys and values may be padded to the size of a graph. The slots are not.
    stored = (key.numel + value.numel) // max(key.shape[0], 1) * min(slots.numel, key.shape[0])
    flops = QUANTIZE_FLOPS * stored if cache.itemsize < key.itemsize else 0
    return Cost(other_flops=flops, bytes=slots.nbytes + stored * (key.itemsize + cache.itemsize))


@builtin(
    within("_C", "static_scaled_fp8_quant static_scaled_int8_quant"),
    formula=f"{QUANTIZE_FLOPS} per element: scale, round, shift and clamp.",
)
@builtin(
    within("_C", "dynamic_scaled_fp8_quant dynamic_per_token_scaled_fp8_quant dynamic_scaled_int8_quant"),
    within("_C", "per_token_group_fp8_quant per_token_group_fp8_quant_packed per_token_group_quant_int8"),
    within("sgl_kernel", "sgl_per_token_quant_fp8 sgl_per_token_group_quant_8bit"),
    formula=f"{RANGE_FLOPS} per element for the range, and {QUANTIZE_FLOPS} to quantize.",
)
def quantize(call: Call) -> Part:
    """The input and the result come first, in either order."""
    x = max(call.args[:2], key=lambda tensor: tensor.itemsize)
    return _on(x, _quantizing(call.op) * x.numel, read_bytes(call))


@builtin("_moe_C::topk_softmax sgl_kernel::topk_softmax", formula="As `softmax` and `topk`.", estimate=True)
def choose_experts(call: Call) -> Cost:
    """The scores' position differs between releases. No other matrix is as wide."""
    scores = max((tensor for tensor in call.input_tensors if tensor.ndim == 2), key=lambda tensor: tensor.shape[1])
    flops = SOFTMAX_FLOPS + ceil_log2(call.args[0].shape[1] + 1)
    return Cost(other_flops=flops * scores.numel, bytes=read_bytes(call))


@builtin("_moe_C::moe_sum sgl_kernel::moe_sum sgl_kernel::moe_sum_reduce", formula="1 per element of the input.")
@builtin("_moe_C::moe_align_block_size sgl_kernel::moe_align_block_size", formula="1 per chosen expert, to count it.")
def sum_over_experts(call: Call) -> Cost:
    return Cost(other_flops=call.args[0].numel, bytes=read_bytes(call))
