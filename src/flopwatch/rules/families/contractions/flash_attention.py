"""FlashAttention 2, 3 and 4, its builds on the Hugging Face hub and in vLLM, and xformers' wrappers of it.

A pair costs what it does in PyTorch's own kernels. Sequences count at their true lengths, and a cache or its pages are
read only that far. Scratch memory, dropout, softcapping and ALiBi are left out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.contractions.attention import (
    EVERYTHING,
    SCORE_FLOPS,
    UNKNOWN_LENGTHS,
    Band,
    backward_parts,
    bytes_of_tokens,
    packed_lengths,
)
from flopwatch.rules.families.fused_layers.activations import ROTARY_FLOPS
from flopwatch.rules.families.normalization import SOFTMAX_FLOPS
from flopwatch.rules.families.sizes import itemsize_argument, nbytes, read_bytes, row_count, work
from flopwatch.rules.table import F, builtin

_STATISTIC_BYTES = 4
"""Each query's log-sum-exp is a float32."""

_SYNONYMS = {
    "q": "query",
    "k": "key kcache",
    "v": "value vcache",
    "qv": "q_v",
    "dout": "grad",
    "softmax_lse": "lse",
    "cu_seqlens_q": "cu_seqlens cu_seq_q cum_seq_q",
    "cu_seqlens_k": "cu_seq_k cum_seq_k",
    "max_seqlen_q": "max_seqlen",
    "seqused_q": "sequed_q",
    "seqused_k": "sequed_k seqlens_k seqlen_k",
    "page_table": "block_table block_tables",
    "causal": "is_causal",
    "window_size_left": "window_left",
    "window_size_right": "window_right",
}
_ROLES = {name: role for role, names in _SYNONYMS.items() for name in names.split()}
_SIZED_BY_TOKENS = "q k v qv qkv kv k_new v_new out dout softmax_lse dq dk dv rotary_cos rotary_sin"
_NOT_TENSORS = "causal window_size_left window_size_right dropout_p p_dropout softmax_scale max_seqlen_q max_seqlen_k"
_OTHER_SCHEMA = "its arguments are not those of a known FlashAttention release"

_WINDOW = "window_size_left window_size_right"
_OFFSETS, _LONGEST = "cu_seqlens_q cu_seqlens_k", "max_seqlen_q max_seqlen_k"
_SAVED, _GRADIENTS = "dout q k v out softmax_lse", "dq dk dv"
_VARLEN_2 = f"q k v out {_OFFSETS} seqused_k leftpad_k block_table alibi_slopes {_LONGEST} p_dropout softmax_scale"
_FORWARD_3 = (
    f"q k v k_new v_new qv out {_OFFSETS} cu_seqlens_k_new seqused_q seqused_k {_LONGEST} page_table kv_batch_idx "
    f"leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale v_descale softmax_scale causal {_WINDOW}"
)

Schema = tuple[str, str, str]
"""An operator's name, the arguments that it must have, and its leading arguments in order."""

_FORWARD: tuple[Schema, ...] = (
    ("_flash_attn_forward", "q k v dropout_p causal", f"q k v dropout_p softmax_scale causal {_WINDOW}"),
    ("_flash_attn_forward", "q k v k_new page_table", _FORWARD_3),
    (
        "_flash_attn_varlen_forward",
        "q k v cu_seqlens_q causal",
        f"q k v {_OFFSETS} {_LONGEST} dropout_p softmax_scale causal {_WINDOW} softcap alibi_slopes return_softmax "
        "block_table leftpad_k seqused_k",
    ),
    ("fwd", "q k v p_dropout window_size_left", f"q k v out alibi_slopes p_dropout softmax_scale causal {_WINDOW}"),
    ("fwd", "q k v k_new page_table", _FORWARD_3),
    ("varlen_fwd", "q k v cu_seqlens_q window_size_left", f"{_VARLEN_2} zero_tensors causal {_WINDOW}"),
    (
        "fwd_kvcache",
        "q kcache vcache window_size_left",
        "q kcache vcache k v seqlens_k rotary_cos rotary_sin cache_batch_idx leftpad_k block_table alibi_slopes out "
        f"softmax_scale causal {_WINDOW}",
    ),
    (
        "flash_fwd",
        "query key value cu_seqlens_q block_tables",
        f"q k v {_OFFSETS} seqused_k {_LONGEST} p softmax_scale causal {_WINDOW} return_softmax block_tables",
    ),
    (
        "flash_fwd",
        "query key value cu_seqlens_q leftpad_k",
        f"q k v {_OFFSETS} seqused_k leftpad_k {_LONGEST} p softmax_scale causal descale_q descale_k descale_v "
        f"block_table use_kvsplit {_WINDOW}",
    ),
)
_BACKWARD: tuple[Schema, ...] = (
    (
        "_flash_attn_backward",
        "dout q k v dropout_p causal",
        f"{_SAVED} {_GRADIENTS} dropout_p softmax_scale causal {_WINDOW}",
    ),
    (
        "_flash_attn_backward",
        "dout q k v cu_seqlens_q window_size_left",
        f"{_SAVED} {_OFFSETS} seqused_q seqused_k {_LONGEST} {_GRADIENTS} softmax_scale causal {_WINDOW}",
    ),
    (
        "_flash_attn_varlen_backward",
        "dout q k v cu_seqlens_q causal",
        f"{_SAVED} {_GRADIENTS} {_OFFSETS} {_LONGEST} dropout_p softmax_scale causal {_WINDOW}",
    ),
    (
        "bwd",
        "dout q k v p_dropout window_size_left",
        f"{_SAVED} {_GRADIENTS} alibi_slopes p_dropout softmax_scale causal {_WINDOW}",
    ),
    (
        "bwd",
        "dout q k v seqused_q window_size_left",
        f"{_SAVED} {_GRADIENTS} {_OFFSETS} seqused_q seqused_k {_LONGEST} softmax_scale causal {_WINDOW} softcap",
    ),
    (
        "varlen_bwd",
        "dout q k v cu_seqlens_q window_size_left",
        f"{_SAVED} {_GRADIENTS} {_OFFSETS} alibi_slopes {_LONGEST} p_dropout softmax_scale zero_tensors causal "
        f"{_WINDOW}",
    ),
    (
        "flash_bwd",
        "grad query key value lse cu_seqlens_q",
        f"grads_share_storage {_SAVED} {_OFFSETS} {_LONGEST} p softmax_scale causal {_WINDOW} rng_state",
    ),
    (
        "flash_bwd",
        "dout query key value softmax_lse cu_seqlens_q",
        f"grads_share_storage {_SAVED} {_OFFSETS} {_LONGEST} softmax_scale causal {_WINDOW}",
    ),
)
_FUNCTIONS = {"Func": "q k v", "KVPackedFunc": "q kv", "QKVPackedFunc": "qkv"}


def _serving(schemas: tuple[Schema, ...], formula: str, function_suffix: str | None = None) -> Callable[[F], F]:
    """With `function_suffix`, also the autograd functions, for the releases that call their kernels directly."""

    def register(function: F) -> F:
        for name, arguments, order in schemas:
            # A trace has no schemas, and any library may have a `fwd`. There the namespace has to tell.
            orders = {"*": order} if "flash_attn" in name else {"*": "", "*flash*": order}
            for namespace, known in orders.items():
                builtin(f"{namespace}::{name}", formula=formula, arguments=arguments, order=known)(function)
        for kind, tensors in _FUNCTIONS.items() if function_suffix is not None else ():
            names = (f"autograd::FlashAttn{form}{kind}{function_suffix}" for form in ("", "Varlen"))
            builtin(*names, formula=formula, arguments=f"{tensors} softmax_scale causal window_size")(function)
        return function

    return register


@cache
def roles(names: tuple[str, ...]) -> tuple[str, ...]:
    """One name for what the libraries, their releases and PyTorch's kernels call differently."""
    new = {"k": "k_new", "v": "v_new"} if "kcache" in names else {}
    return tuple((new | _ROLES).get(name.rstrip("_"), name.rstrip("_")) for name in names)


class _Attention:
    """One call, forward or backward. Tensors are (batch, length, heads, width), or (tokens, heads, width) if packed."""

    def __init__(self, call: Call) -> None:
        given = {role: call.arg(at, call.names[at]) for at, role in enumerate(roles(call.names))}
        self.call = call
        self.given = {role: value for role, value in given.items() if value is not None}
        self.query, self.key, self.value = self._operands()
        self.band = self._band() if call.facts.get("masked") else EVERYTHING
        self.new_keys, self.lengths = self._lengths()
        heads = self.query.shape[-2]
        self.pairs = heads * sum(self.band.pairs(*lengths) for lengths in self.lengths)
        self.queries = sum(queries for queries, _ in self.lengths)
        self.rows = self.queries * heads
        self.score_width = self.query.shape[-1] + ("qv" in self.given) * self.value.shape[-1]
        # Products in fp8 give bfloat16.
        self.result_bytes = self.rows * self.value.shape[-1] * max(self.query.itemsize, 2)

    def operand_bytes(self) -> int:
        keys = sum(self.band.keys_seen(*lengths) for lengths in self.lengths)
        per_query = (self.query, self.given.get("qv"))
        return bytes_of_tokens(self.queries, *per_query) + bytes_of_tokens(keys, self.key, self.value)

    def other_bytes(self) -> int:
        """The statistics, and small arguments such as offsets and scales."""
        large = nbytes(*map(self.given.get, _SIZED_BY_TOKENS.split()))
        return self.rows * _STATISTIC_BYTES + read_bytes(self.call) - large

    def _operands(self) -> tuple[TensorSpec, TensorSpec, TensorSpec]:
        given = self.given
        if "gather_kv_indices" in given:
            raise CannotPriceError("it attends to keys that are picked by index")
        operands: list[Any] = [given.get(role) for role in "qkv"]
        if isinstance(stacked := given.get("qkv"), TensorSpec) and "num_heads_q" in given and stacked.ndim == 4:
            *tokens, all_heads, width = stacked.shape
            shares = (given["num_heads_q"], *[(all_heads - given["num_heads_q"]) // 2] * 2)
            operands = [TensorSpec((*tokens, heads, width), stacked.dtype) for heads in shares]
        elif isinstance(stacked := given.get("qkv", given.get("kv")), TensorSpec):
            one = TensorSpec(stacked.shape[:-3] + stacked.shape[-2:], stacked.dtype)
            operands = [given.get("q", one), one, one]
        rank = 3 if "cu_seqlens_q" in given else 4
        if (
            not all(isinstance(each, TensorSpec) and each.ndim in (3, 4) for each in operands)
            or (operands[0].ndim, operands[0].shape[-1]) != (rank, operands[1].shape[-1])
            or any(isinstance(given.get(role), TensorSpec) for role in _NOT_TENSORS.split())
            or isinstance(given.get("causal"), float)
        ):
            raise CannotPriceError(_OTHER_SCHEMA)
        return operands[0], operands[1], operands[2]

    def _band(self) -> Band:
        given = self.given
        window = given.get("window_size") or (given.get("window_size_left"), given.get("window_size_right"))
        return replace(Band.of(window, given.get("causal"), from_end=True), chunk=given.get("attention_chunk", 0))

    def _lengths(self) -> tuple[int, list[tuple[int, int]]]:
        """How many keys the call appends to the cache, and each sequence's queries and keys."""
        given = self.given
        batch = given["cu_seqlens_q"].numel - 1 if "cu_seqlens_q" in given else self.query.shape[0]
        queries = self._of_each(batch, "query_lengths", "q", self.query)
        keys = queries if "qkv" in given else self._of_each(batch, "key_lengths", "k", self.key)
        new = self._of_each(batch, "new_lengths", "k_new", given["k_new"]) if "k_new" in given else (0,) * batch
        skipped = self.call.facts.get("skipped_keys") if "leftpad_k" in given else (0,) * batch
        if skipped is None:
            raise CannotPriceError(UNKNOWN_LENGTHS)
        each = zip(queries, keys, new, skipped, strict=True)
        return sum(new), [(own, max(cached - padding, 0) + added) for own, cached, added, padding in each]

    def _of_each(self, batch: int, fact: str, role: str, tensor: TensorSpec) -> tuple[int, ...]:
        given = self.given
        if fact in self.call.facts:
            return tuple(self.call.facts[fact])
        is_paged, is_packed = role == "k" and "page_table" in given, tensor.ndim == 3
        if f"seqused_{role}" in given or (is_paged and "cu_seqlens_k" in given):
            raise CannotPriceError(UNKNOWN_LENGTHS)
        if is_packed:
            return packed_lengths(batch, tensor.shape[0], given.get(f"max_seqlen_{role}"))
        return (tensor.shape[1] * (given["page_table"].shape[-1] if is_paged else 1),) * batch


@_serving(
    _FORWARD,
    f"per query-key pair: key width + value width MACs, the value width again with `qv`, and {SCORE_FLOPS} FLOPs",
    function_suffix="",
)
def flash_attention(call: Call) -> Cost:
    attention = _Attention(call)
    given, new_keys = attention.given, attention.new_keys
    flops = attention.pairs * SCORE_FLOPS
    moved = attention.operand_bytes() + attention.result_bytes + attention.other_bytes()
    moved += bytes_of_tokens(new_keys, given.get("k_new"), given.get("v_new"))  # They are written to the cache.
    if (table := given.get("rotary_cos")) is not None:
        flops += ROTARY_FLOPS * 2 * table.shape[-1] * (attention.rows + new_keys * attention.key.shape[-2])
        moved += 2 * min(max(attention.queries, new_keys), table.shape[0]) * table.shape[-1] * table.itemsize
    macs = attention.pairs * (attention.score_width + attention.value.shape[-1])
    return Cost(macs=macs, other_flops=flops, bytes=moved)


@_serving(
    _BACKWARD,
    "twice the forward's MACs; the scores that it computes again are recompute. Gradients are written, and not read",
    function_suffix="Backward",
)
def flash_attention_backward(call: Call) -> list[Part]:
    attention = _Attention(call)
    operands = (attention.query, attention.key, attention.value, attention.given.get("qv"))
    gradients = sum(each.numel * each.itemsize for each in operands if each is not None)
    moved = attention.operand_bytes() + 2 * attention.result_bytes + attention.other_bytes() + gradients
    return backward_parts(attention.pairs, attention.score_width, attention.value.shape[-1], moved)


@_serving(
    (("fwd_combine", "out_partial lse_partial", "out_partial lse_partial out out_dtype"),),
    "a softmax over the splits, and 2 FLOPs per element of the partial results",
)
def combine_splits(call: Call) -> Cost:
    partial, statistics = call.args[:2]
    itemsize = itemsize_argument(call, 3, partial.itemsize)
    written = math.prod(partial.shape[1:]) * itemsize + math.prod(statistics.shape[1:]) * _STATISTIC_BYTES
    flops = 2 * partial.numel + SOFTMAX_FLOPS * row_count(partial)
    return Cost(other_flops=flops, bytes=nbytes(partial, statistics) + written)


@_serving(
    (("get_scheduler_metadata", "num_heads_k seqused_k", "batch_size"),),
    "No FLOPs: it shares the sequences among the GPU's blocks",
)
def schedule(call: Call) -> Cost:
    return work(call)
