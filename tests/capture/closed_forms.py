"""Workloads whose multiply-accumulate (MAC) count follows from arithmetic alone. The accuracy benchmark uses them too.

A MAC is one multiply-add of a contraction: matmul, convolution, attention, recurrence.
Bias, normalisation and pointwise work are not MACs. Attention is counted dense. The backward
figure is for `output.sum().backward()` and leaves recomputation out.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint


@dataclass
class Case:
    model: nn.Module
    args: tuple[Any, ...]
    forward: int
    backward: int | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)


class Fn(nn.Module):
    """A module around `function(self, *args)`, holding the given parts as attributes."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self, *args, **kwargs)


def attention_macs(batch: int, queries: int, keys: int, width: int) -> int:
    """Q, K, V and output projections, plus the two attention products."""
    return batch * (2 * (queries + keys) * width**2 + 2 * queries * keys * width)


CASES: dict[str, Callable[[], Case]] = {}


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


# Matrix products


@case
def linear() -> Case:
    return Case(nn.Linear(256, 128), (randn(4, 10, 256),), 40 * 256 * 128)


@case
def functional_beside_submodule() -> Case:
    model = Fn(lambda m, x: F.linear(m.fc(x), m.w), fc=nn.Linear(128, 96), w=nn.Parameter(randn(200, 96)))
    return Case(model, (randn(8, 128),), 8 * 128 * 96 + 8 * 96 * 200)


@case
def matmul_operator_broadcast() -> Case:
    return Case(Fn(lambda m, a, b: a @ b), (randn(3, 1, 16, 64), randn(5, 64, 24)), 3 * 5 * 16 * 64 * 24)


@case
def matrix_vector_and_dot() -> Case:
    model = Fn(lambda m, a, v, u: torch.dot(torch.mv(a, v), u))
    return Case(model, (randn(70, 90), randn(90), randn(70)), 70 * 90 + 70)


@case
def addbmm() -> Case:
    model = Fn(lambda m, c, a, b: torch.addbmm(c, a, b))
    return Case(model, (randn(12, 20), randn(6, 12, 64), randn(6, 64, 20)), 6 * 12 * 64 * 20)


@case
def torch_einsum() -> Case:
    model = Fn(lambda m, a, b: torch.einsum("bhid,bhjd->bhij", a, b))
    return Case(model, (randn(2, 4, 16, 64), randn(2, 4, 24, 64)), 2 * 4 * 16 * 24 * 64)


@case
def einops_einsum() -> Case:
    import einops

    model = Fn(lambda m, a, b: einops.einsum(a, b, "batch pos dim, head dim out -> batch pos head out"))
    return Case(model, (randn(2, 16, 64), randn(4, 64, 32)), 2 * 16 * 64 * 4 * 32)


@case
def bilinear() -> Case:
    """The left input meets the weight, then the right input meets that result."""
    return Case(nn.Bilinear(64, 64, 10), (randn(8, 64), randn(8, 64)), 8 * 10 * (64 * 64 + 64))


@case
def complex_matmul() -> Case:
    """One complex multiply-add is four real ones."""
    a, b = randn(16, 64, dtype=torch.cfloat), randn(64, 8, dtype=torch.cfloat)
    return Case(Fn(lambda m, a, b: a @ b), (a, b), 4 * 16 * 64 * 8)


@case
def sparse_matmul() -> Case:
    """Only stored entries do work."""
    return Case(Fn(lambda m, x: torch.sparse.mm(m.a, x), a=torch.eye(100).to_sparse()), (randn(100, 32),), 100 * 32)


@case
def quantized_dynamic_linear() -> Case:
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(128, 64)), {nn.Linear})
    return Case(model, (randn(8, 128),), 8 * 128 * 64)


# Convolutions


@case
def conv_grouped_strided_dilated() -> Case:
    model = nn.Conv2d(32, 48, 3, stride=2, padding=2, dilation=2, groups=4)
    return Case(model, (randn(2, 32, 20, 20),), 2 * 48 * 10 * 10 * 8 * 9)


@case
def conv_transposed() -> Case:
    """Work follows input positions, not the larger output."""
    model = nn.ConvTranspose2d(32, 16, 4, stride=2, padding=1, bias=False)
    return Case(model, (randn(1, 32, 8, 8),), 8 * 8 * 32 * 16 * 16)


@case
def conv3d_functional() -> Case:
    model = Fn(lambda m, x: F.conv3d(x, m.w), w=nn.Parameter(randn(6, 4, 3, 3, 3)))
    return Case(model, (randn(1, 4, 8, 8, 8),), 6 * 6**3 * 4 * 27)


# Attention


@case
def sdpa() -> Case:
    model = Fn(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v))
    return Case(model, (randn(2, 4, 32, 64), randn(2, 4, 48, 64), randn(2, 4, 48, 64)), 2 * 2 * 4 * 32 * 48 * 64)


@case
def sdpa_grouped_query_causal() -> Case:
    model = Fn(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    return Case(model, (randn(1, 8, 32, 64), randn(1, 2, 32, 64), randn(1, 2, 32, 64)), 2 * 8 * 32 * 32 * 64)


@case
def multihead_attention_eval() -> Case:
    attention = nn.MultiheadAttention(128, 4, batch_first=True)
    model = Fn(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=attention)
    return Case(model.eval(), (randn(2, 96, 128),), attention_macs(2, 96, 96, 128))


@case
def encoder_layer_eval() -> Case:
    model = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True).eval()
    return Case(model, (randn(2, 96, 128),), attention_macs(2, 96, 96, 128) + 2 * 96 * 2 * 128 * 256)


@case
def transformer() -> Case:
    model = nn.Transformer(128, 4, 2, 2, 256, dropout=0.0).eval()
    encoder = attention_macs(2, 96, 96, 128) + 2 * 96 * 2 * 128 * 256
    decoder = attention_macs(2, 64, 64, 128) + attention_macs(2, 64, 96, 128) + 2 * 64 * 2 * 128 * 256
    return Case(model, (randn(96, 2, 128), randn(64, 2, 128)), 2 * (encoder + decoder))


@case
def flex_attention_dense() -> Case:
    from torch.nn.attention.flex_attention import flex_attention

    model = Fn(lambda m, q, k, v: flex_attention(q, k, v))
    return Case(model, tuple(randn(1, 2, 128, 64) for _ in range(3)), 2 * 2 * 128 * 128 * 64)


# Recurrence


@case
def lstm_stacked_bidirectional() -> Case:
    per_step = 4 * 96 * (64 + 96) + 4 * 96 * (192 + 96)
    return Case(nn.LSTM(64, 96, 2, bidirectional=True), (randn(7, 3, 64),), 2 * 7 * 3 * per_step)


@case
def gru() -> Case:
    return Case(nn.GRU(64, 128, batch_first=True), (randn(3, 7, 64),), 21 * 3 * 128 * (64 + 128))


@case
def lstm_packed() -> Case:
    model = Fn(
        lambda m, x: m.lstm(nn.utils.rnn.pack_padded_sequence(x, [9, 4, 2]))[0].data,
        lstm=nn.LSTM(64, 128),
    )
    return Case(model, (randn(9, 3, 64),), 15 * 4 * 128 * (64 + 128))


# Ways to run a model


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64))


MLP_ROW = 128 * 256 + 256 * 64


@case
def shared_module() -> Case:
    layer = nn.Linear(128, 128)
    return Case(nn.Sequential(layer, layer, layer), (randn(4, 128),), 3 * 4 * 128 * 128)


@case
def forward_called_directly() -> Case:
    return Case(Fn(lambda m, x: m.fc.forward(x), fc=nn.Linear(128, 64)), (randn(4, 128),), 4 * 128 * 64)


@case
def keyword_and_nested_inputs() -> Case:
    model = Fn(lambda m, *, batch, scale: {"y": m.net(batch["x"]) * scale}, net=mlp())
    return Case(model, (), 4 * MLP_ROW, kwargs={"batch": {"x": randn(4, 128)}, "scale": 2.0})


@case
def inference_mode() -> Case:
    return Case(Fn(torch.inference_mode()(lambda m, x: m.net(x)), net=mlp()), (randn(2, 4, 128),), 8 * MLP_ROW)


@case
def torchscript() -> Case:
    return Case(torch.jit.script(mlp()), (randn(4, 128),), 4 * MLP_ROW)


@case
def compiled() -> Case:
    return Case(torch.compile(mlp(), backend="aot_eager"), (randn(4, 128),), 4 * MLP_ROW)


@case
def exported() -> Case:
    x = randn(4, 128)
    return Case(torch.export.export(mlp(), (x,)).module(), (x,), 4 * MLP_ROW)


@case
def mixture_of_experts() -> Case:
    """Each of 32 tokens visits 2 of 8 experts, whichever the router picks."""

    def route(m: nn.Module, x: torch.Tensor) -> torch.Tensor:
        chosen, out = m.router(x).topk(2).indices, torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            tokens = torch.where(chosen == number)[0]
            out = out.index_add(0, tokens, expert(x[tokens]))
        return out

    model = Fn(route, router=nn.Linear(128, 8), experts=nn.ModuleList(nn.Linear(128, 128) for _ in range(8)))
    return Case(model, (randn(32, 128),), 32 * 128 * 8 + 32 * 2 * 128 * 128)


# Backward


@case
def backward_mlp() -> Case:
    """The input needs no gradient, so the first layer does one product and the second two."""
    return Case(mlp(), (randn(4, 128),), 4 * MLP_ROW, 4 * (128 * 256 + 2 * 256 * 64))


@case
def backward_depthwise_conv() -> Case:
    macs = 2 * 32 * 16 * 16 * 49
    model = nn.Conv2d(32, 32, 7, padding=3, groups=32, bias=False)
    return Case(model, (randn(2, 32, 16, 16, requires_grad=True),), macs, 2 * macs)


@case
def backward_sdpa() -> Case:
    macs = 2 * 2 * 4 * 32 * 32 * 64
    model = Fn(lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v))
    return Case(model, tuple(randn(2, 4, 32, 64, requires_grad=True) for _ in range(3)), macs, 2 * macs)


@case
def backward_frozen_base_with_adapter() -> Case:
    base = nn.Linear(256, 256).requires_grad_(False)
    adapter = nn.Sequential(nn.Linear(256, 8, bias=False), nn.Linear(8, 256, bias=False))
    model = Fn(lambda m, x: m.base(x) + m.adapter(x), base=base, adapter=adapter)
    low_rank = 16 * 2 * 256 * 8
    full = 16 * 256 * 256
    return Case(model, (randn(16, 256, requires_grad=True),), full + low_rank, full + 2 * low_rank)


@case
def backward_checkpointed() -> Case:
    model = Fn(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=mlp())
    return Case(model, (randn(4, 128, requires_grad=True),), 4 * MLP_ROW, 2 * 4 * MLP_ROW)
