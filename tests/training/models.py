"""A small GPT with its closed forms, and a training step."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, HEADS, VOCAB = 2, 32, 4, 50
MATMUL_WEIGHTS = LAYERS * 12 * WIDTH**2 + VOCAB * WIDTH
PEAK = 1e15


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        normed = self.norm1(x)
        heads = [
            layer(normed).unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.dropout(self.down(functional.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList(Block(dropout) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.gradient_checkpointing = False

    def forward(self, ids, depth=LAYERS, step=None):
        x = self.embedding(ids)
        for layer in self.layers[:depth]:
            x = checkpoint(layer, x, use_reentrant=True) if self.gradient_checkpointing else layer(x)
        return self.head(x)


def forward_flops(batch, length, layers=LAYERS):
    weights = layers * 12 * WIDTH**2 + VOCAB * WIDTH
    return batch * length * (2 * weights + 4 * layers * WIDTH * length)


def training_flops(batch, length, layers=LAYERS):
    return 3 * forward_flops(batch, length, layers)


def ids(batch=2, length=8):
    return torch.arange(batch * length).view(batch, length) % VOCAB


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def train(monitor, model, *batches, optimizer=None, **kwargs):
    """One step, accumulated over the batches. Returns its figures."""
    with monitor.step():
        for batch in batches:
            loss_of(model(batch, **kwargs), batch).backward()
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
    return monitor.last
