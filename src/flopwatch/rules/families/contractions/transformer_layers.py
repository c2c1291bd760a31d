"""The inference fast paths of nn.MultiheadAttention and nn.TransformerEncoderLayer."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, Part, TensorSpec
from flopwatch.rules.families.contractions.attention import SCORE_FLOPS
from flopwatch.rules.families.contractions.shared import contraction, row_count
from flopwatch.rules.families.normalization import LAYER_NORM_FLOPS
from flopwatch.rules.families.pointwise import WEIGHTS
from flopwatch.rules.table import builtin


@builtin("_native_multi_head_attention", formula="the four projections, and attention")
def multi_head_attention(call: Call) -> Cost:
    query, key, _value, width, heads = call.args[:5]
    work = _attention(call, query, key, width, heads)
    return contraction(call, query, work.macs, query.numel, work.other_flops)


@builtin("_transformer_encoder_layer_fwd", formula="each submodule's work, under that submodule")
def encoder_layer(call: Call) -> list[Part]:
    """The layer's children are never called on this path, so the work is handed to them here."""
    x, width, heads = call.args[:3]
    uses_gelu = call.args[7]
    tokens, hidden = row_count(x), call.args[14].shape[0]

    def part(module: str, macs: int, other_flops: int, weights: tuple[TensorSpec, ...]) -> Part:
        moved = sum(weight.nbytes for weight in weights)
        return Part(Cost(macs=macs, other_flops=other_flops, bytes=moved), module=module)

    attention = _attention(call, x, x, width, heads)
    residuals_and_activation = 2 * x.numel + tokens * hidden * (WEIGHTS["gelu"] if uses_gelu else 1)
    return [
        Part(Cost(other_flops=residuals_and_activation, bytes=2 * x.nbytes)),
        part("self_attn", attention.macs, attention.other_flops, call.args[3:7]),
        part("norm1", 0, x.numel * LAYER_NORM_FLOPS, call.args[10:12]),
        part("norm2", 0, x.numel * LAYER_NORM_FLOPS, call.args[12:14]),
        part("linear1", x.numel * hidden, tokens * hidden, call.args[14:16]),
        part("linear2", x.numel * hidden, x.numel, call.args[16:18]),
    ]


@builtin("_transform_bias_rescale_qkv", formula="1 FLOP per element for the bias, and 1 per query element")
def bias_and_scale(call: Call) -> Cost:
    return Cost(other_flops=call.args[0].numel * 4 // 3)


def _attention(call: Call, query: TensorSpec, key: TensorSpec, width: int, heads: int) -> Cost:
    if query.pieces:
        per_head = sum(own[0] * other[0] for own, other in zip(query.pieces, key.pieces, strict=True))
    else:
        per_head = row_count(query) * key.shape[-2]
    pairs = call.facts.get("allowed_pairs", heads * per_head)
    projected = 2 * (query.numel + key.numel)
    return Cost(macs=projected * width + 2 * pairs * (width // heads), other_flops=projected + pairs * SCORE_FLOPS)
