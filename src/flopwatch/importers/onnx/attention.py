"""Fused attention and rotary embeddings: ONNX's own, and those of ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator

from flopwatch.importers.onnx.nodes import Node, call, shaped, typed
from flopwatch.importers.onnx.operators import affine, integer_product, translates
from flopwatch.report.call import Call, CannotPriceError, TensorSpec
from flopwatch.rules.families.contractions.attention import Band

RUNTIME = "com.microsoft"


def _by_head(spec: TensorSpec, heads: int) -> TensorSpec:
    """As (batch, heads, length, width), from (batch, length, heads x width) or from that."""
    return spec if spec.ndim == 4 else shaped(spec, (spec.shape[0], heads, spec.shape[1], spec.shape[2] // heads))


def _with_length(spec: TensorSpec, length: int) -> TensorSpec:
    return shaped(spec, (*spec.shape[:2], length, spec.shape[3]))


def _merged(query: TensorSpec, value: TensorSpec) -> TensorSpec:
    batch, heads, length, _ = query.shape
    return shaped(query, (batch, length, heads * value.shape[3]))


def _attend(node: Node, query: TensorSpec, key: TensorSpec, value: TensorSpec, keys: int, band: Band) -> Call:
    batch, heads, queries, _ = query.shape
    facts = {"allowed_pairs": batch * heads * band.pairs(queries, keys)} if node.counts_masks else {}
    result = shaped(query, (batch, heads, queries, value.shape[3]))
    key, value = _with_length(key, keys), _with_length(value, keys)
    return call("scaled_dot_product_attention", result, query, key, value, **facts)


def _past(node: Node, position: int) -> int:
    past = node.optional(position)
    return past.shape[-2] if past else 0


def _unshared(node: Node) -> None:
    if node.get("past_present_share_buffer"):
        raise CannotPriceError("the used length of its cache depends on the data")


@translates("Attention")
def attention(node: Node) -> Iterator[Call]:
    query = _by_head(node[0], node.get("q_num_heads"))
    key, value = (_by_head(node[position], node.get("kv_num_heads")) for position in (1, 2))
    past = _past(node, 4)
    keys = past + key.shape[2]
    result = _merged(query, value) if node[0].ndim == 3 else shaped(query, (*query.shape[:3], value.shape[3]))
    node.gives(result, _with_length(key, keys), _with_length(value, keys))
    # With a length per sample, the queries are the last of its keys.
    band = Band(after=keys - query.shape[2] if node.optional(6) else past) if node.get("is_causal") else Band()
    yield _attend(node, query, key, value, keys, band)


@translates("Attention QAttention", domain=RUNTIME)
def projection_and_attention(node: Node) -> Iterator[Call]:
    _unshared(node)
    x, weight, is_quantized = node[0], node[1], node.kind == "QAttention"
    rows = typed(x, node[3].dtype) if is_quantized else x
    widths = node.get("qkv_hidden_sizes") or (weight.shape[1] // 3,) * 3
    query, key, value = (_by_head(shaped(rows, (*x.shape[:2], width)), node.get("num_heads")) for width in widths)
    keys = _past(node, 8 if is_quantized else 4) + x.shape[1]
    node.gives(_merged(query, value), shaped(rows, (2, *_with_length(key, keys).shape)))
    projected = shaped(rows, (*x.shape[:2], weight.shape[1]))
    if is_quantized:
        yield from integer_product(x, weight, projected, node.optional(2))
    else:
        yield affine(projected, x, weight, node.optional(2))
    if node.get("do_rotary"):
        yield from _rotate(query, key)
    yield _attend(node, query, key, value, keys, Band.of((None, None), node.get("unidirectional"), from_end=True))


@translates("MultiHeadAttention", domain=RUNTIME)
def multi_head_attention(node: Node) -> Iterator[Call]:
    if node.optional(8):
        raise CannotPriceError("the used length of its cache depends on the data")

    def unpacked(spec: TensorSpec) -> TensorSpec:
        if spec.ndim == 5:  # (batch, length, heads, 2 or 3, width)
            return shaped(spec, (spec.shape[0], spec.shape[2], spec.shape[1], spec.shape[4]))
        return _by_head(spec, node.get("num_heads"))

    query = unpacked(node[0])
    key = unpacked(node.optional(1) or node[0])
    value = unpacked(node.optional(2) or key)
    keys = _past(node, 6) + key.shape[2]
    node.gives(_merged(query, value), _with_length(key, keys), _with_length(value, keys))
    if node.optional(3):
        is_cached = (node.optional(1) or node[0]).ndim == 4
        biased = (query,) if is_cached else (query, key, value)
        yield from (call("add", each, each, shaped(each, (each.shape[1], 1, each.shape[3]))) for each in biased)
    yield _attend(node, query, key, value, keys, Band.of((None, None), node.get("unidirectional"), from_end=True))


@translates("GroupQueryAttention", domain=RUNTIME)
def grouped_query_attention(node: Node) -> Iterator[Call]:
    heads, groups = node.get("num_heads"), node.get("kv_num_heads")
    batch, length, hidden = node[0].shape
    width = hidden // (heads if node.optional(1) else heads + 2 * groups)
    query, key = (shaped(node[0], (batch, count, length, width)) for count in (heads, groups))
    # The cache may be a buffer with room to spare. Then only this input tells how much of it is in use.
    keys = (node.values(6) or [_past(node, 3) + length])[0]
    cache = _with_length(key, max(keys, _past(node, 3)))
    node.gives(_merged(query, key), cache, cache)
    if node.get("do_rotary"):
        yield from _rotate(query, key)
    window = node.get("local_window_size", -1)
    yield _attend(node, query, key, key, keys, Band(window - 1 if window > 0 else None, 0, from_end=True))


def _rotate(*tensors: TensorSpec) -> Iterator[Call]:
    """x cos + rotated(x) sin."""
    for each in tensors:
        yield from (call("mul", each, each, 1) for _ in ("cos", "sin"))
        yield call("add", each, each, each)


@translates("RotaryEmbedding")
@translates("RotaryEmbedding", domain=RUNTIME)
def rotary_embedding(node: Node) -> Iterator[Call]:
    x, rotated = node[0], node.get("rotary_embedding_dim")
    node.gives(x)
    heads = 1 if x.ndim == 4 else node.get("num_heads")
    return _rotate(shaped(x, (*x.shape[:-1], heads * rotated)) if rotated and heads else x)
