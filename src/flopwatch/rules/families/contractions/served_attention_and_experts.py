"""The attention and the fused experts of vLLM, SGLang and aiter, where their arguments fix the MACs."""

from __future__ import annotations

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.contractions.attention import (
    EVERYTHING,
    SCORE_FLOPS,
    UNKNOWN_LENGTHS,
    Band,
    packed_lengths,
)
from flopwatch.rules.families.fused_layers.activations import GATE
from flopwatch.rules.families.sizes import OTHER_SCHEMA, nbytes, required, row_count, within
from flopwatch.rules.table import builtin, without_rule

_UNKNOWN_SHARE = "which tokens go to this rank's experts is not known"

without_rule(
    within("vllm", "unified_attention unified_attention_with_output"),
    within("vllm", "unified_mla_attention unified_mla_attention_with_output"),
    "sglang::unified_attention_with_output",
    reason="the lengths of its sequences are not among its arguments",
)
without_rule(
    within("_C", "paged_attention_v1 paged_attention_v2 sm100_cutlass_mla_decode"),
    "_rocm_C::paged_attention sgl_kernel::cutlass_mla_decode",
    reason=UNKNOWN_LENGTHS,
)
without_rule(
    within("vllm", "moe_forward moe_forward_shared"),
    reason="its experts' weights and their number per token are not among its arguments",
)
without_rule(
    within("sglang", "inplace_fused_experts outplace_fused_experts"),
    within("_C", "cutlass_moe_mm cutlass_fp4_group_mm"),
    "sgl_kernel::fp8_blockwise_scaled_grouped_mm",
    reason=_UNKNOWN_SHARE,
)


@builtin(
    "aiter::mha_batch_prefill",
    formula="as FlashAttention, where the sizes show that all sequences are equally long and have no cached prefix",
)
def paged_prefill(call: Call) -> Cost:
    query, key, value, offsets = call.args[:4]
    if key.ndim not in (3, 4) or key.shape[-1] != query.shape[-1]:
        raise CannotPriceError("the layout of its cache is not known")
    tokens, heads, width = query.shape
    lengths = packed_lengths(offsets.numel - 1, tokens, required(call, 6, "max_seqlen_q"))
    # A causal sequence has its queries among its keys. If none has more keys than that, their number is known.
    if not call.arg(12, "is_causal") or set(lengths) != {required(call, 7, "max_seqlen_k")}:
        raise CannotPriceError(UNKNOWN_LENGTHS)
    band = Band.of(call.args[13:15], True, from_end=True) if call.facts.get("masked") else EVERYTHING
    pairs = heads * sum(band.pairs(length, length) for length in lengths)
    cached = tokens * key.shape[-2] * (width + value.shape[-1]) * key.itemsize
    written = tokens * heads * value.shape[-1] * max(query.itemsize, 2)
    moved = query.nbytes + cached + written
    return Cost(macs=pairs * (width + value.shape[-1]), other_flops=pairs * SCORE_FLOPS, bytes=moved)


@builtin(
    within("vllm", "inplace_fused_experts outplace_fused_experts"),
    formula="per token and chosen expert: both weights' MACs, a SiLU gate, and 2 FLOPs per element to mix the results. "
    "The bytes have the weights of as few experts as one token takes",
    estimate=True,
)
def fused_experts(call: Call) -> Part:
    x, up, down, shares, chosen = call.args[:5]
    if any(isinstance(each, TensorSpec) and each.ndim == 1 and "int" in each.dtype for each in call.args[5:]):
        raise CannotPriceError(_UNKNOWN_SHARE)  # That is the map of the experts that this rank holds.
    width, experts = x.shape[-1], up.shape[0]
    packing = width // up.shape[2]
    if packing not in (1, 2) or (packing * up.shape[2], down.shape[1]) != (width, width):
        raise CannotPriceError(OTHER_SCHEMA)
    if packing == 1 and "int" in up.dtype:
        raise CannotPriceError("whether it multiplies in int8 is not known")
    macs = chosen.numel * packing * (up.numel + down.numel) // experts
    flops = chosen.numel * (GATE * packing * down.shape[2] + 2 * width)
    weights = nbytes(up, down) // experts * min(chosen.shape[-1], experts) if row_count(x) else 0
    cost = Cost(macs=macs, other_flops=flops, bytes=nbytes(x, x, shares, chosen) + weights)
    return Part(cost, dtype=up.dtype if packing == 1 else x.dtype)
