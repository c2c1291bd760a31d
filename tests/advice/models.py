"""A small language model whose parts can be written well or badly."""

import math

import torch
from torch import nn
from torch.nn import functional

import flopwatch as fw

GPU = "h100-sxm"


def fused(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


def by_matmul(q, k, v):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(hidden, -1e4).softmax(-1) @ v


def by_einsum(q, k, v):
    return torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), v)


def by_exp(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


def values_first(q, k, v):
    return (v.mT @ (k @ q.mT).softmax(-2)).mT


def head_by_head(q, k, v):
    heads = zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True)
    return torch.stack([torch.bmm(torch.bmm(q, k.mT).softmax(-1), v) for q, k, v in heads], 1)


class WithSubmodules(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax, self.dropout = nn.Softmax(-1), nn.Dropout(0.1)

    def forward(self, q, k, v):
        return self.dropout(self.softmax(q @ k.mT)) @ v


class Attention(nn.Module):
    def __init__(self, width, heads, attend):
        super().__init__()
        self.qkv, self.out, self.heads, self.attend = (
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
            heads,
            attend,
        )

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gelu_by_hand(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def mish_by_hand(x):
    return x * torch.log(1 + x.exp()).tanh()


def layer_norm_by_hand(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def rms_norm_by_hand(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


class Block(nn.Module):
    def __init__(self, width, hidden, heads, attend, activation, norm, check):
        super().__init__()
        self.norm1, self.attention = (
            norm(width),
            Attention(width, heads, attend() if isinstance(attend, type) else attend),
        )
        self.norm2, self.up, self.activation = norm(width), nn.Linear(width, hidden), Applying(activation)
        self.down, self.check = nn.Linear(hidden, width), check

    def forward(self, x, ids):
        x = x + self.attention(self.norm1(x))
        self.check(x, ids)
        return x + self.down(self.activation(self.up(self.norm2(x))))


class Model(nn.Module):
    """As it stands, it has none of the mistakes."""

    def __init__(
        self,
        *,
        width=64,
        hidden=None,
        heads=2,
        layers=2,
        vocabulary=256,
        attend=fused,
        activation=functional.gelu,
        norm=nn.LayerNorm,
        check=lambda x, ids: None,
    ):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        parts = (width, hidden or 4 * width, heads, attend, activation, norm, check)
        self.blocks = nn.ModuleList(Block(*parts) for _ in range(layers))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, input_ids, attention_mask=None):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x, input_ids)
        return functional.cross_entropy(self.head(x).flatten(0, 1), input_ids.flatten())


def ids(batch=2, seq=32):
    return torch.arange(batch * seq).reshape(batch, seq) % 200


def large(*, batch=16, seq=1024, precision="bf16-true", optimizer="adamw-fused", hardware=GPU, **parts):
    """A training step that keeps the GPU busy, counted without weights."""
    with torch.device("meta"):
        model = Model(**{"width": 1024, "heads": 16, "vocabulary": 8192, **parts})
    optimizer = optimizer if isinstance(optimizer, str) else optimizer(model.parameters())
    step = {"optimizer": optimizer, "precision": precision}
    return fw.count(model, ids(batch, seq), weight_free=True, hardware=hardware, **step)


def small(**parts):
    """A real training step on the CPU."""
    return fw.count(Model(**parts), ids(), optimizer="adamw-fused")


def of_kind(report, kind, hardware=None):
    return [each for each in fw.advise(report, hardware) if each.kind == kind]


def places(report, kind, hardware=None):
    return [each.module for each in of_kind(report, kind, hardware)]
