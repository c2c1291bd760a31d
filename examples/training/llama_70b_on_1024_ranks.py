"""What one rank of 1,024 computes, holds and sends in a training step of Llama 3 70B. It runs in one process on a CPU.

    python examples/training/llama_70b_on_1024_ranks.py [--ranks 1024] [--tensor-parallel 8] [--seq 8192] [--layers 80]

A fake process group stands in for the other ranks, and the step runs weight-free. The rest is what a real job would do:
tensor parallelism within a node, FSDP2 across nodes, activation checkpointing and AdamW.
"""

import argparse

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import flopwatch as fw

WIDTH, HEAD_WIDTH, KEY_HEADS, HIDDEN, VOCAB = 8192, 128, 8, 28672, 128256


class Block(nn.Module):
    """Rotary positions are left out: they have no weights and no matmuls."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, KEY_HEADS * HEAD_WIDTH, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False)

    def compute(self, x):
        normed = self.norm1(x)
        heads = [
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        ]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(layers)))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)

    def forward(self, ids):
        logits = self.head(self.norm(self.layers(self.embedding(ids))))
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), ids[:, 1:].flatten())


def sharded_llama(layers, ranks, tensor_parallel):
    mesh = init_device_mesh("cpu", (ranks // tensor_parallel, tensor_parallel), mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        model = Llama(layers)
    plan = {
        "embedding": ColwiseParallel(output_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    plan |= {f"layers.*.{name}": ColwiseParallel() for name in ("query", "key", "value", "gate", "up")}
    plan |= {f"layers.*.{name}": RowwiseParallel() for name in ("out", "down")}
    parallelize_module(model, mesh["tensor"], plan)
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["data"], mp_policy=precision)
    return model


def count_rank(ranks=1024, tensor_parallel=8, seq=8192, layers=80):
    distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        model = sharded_llama(layers, ranks, tensor_parallel)
        ids = torch.zeros(1, seq, dtype=torch.int64)
        return fw.count(model, ids, optimizer="adamw", weight_free=True, memory=True)
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for flag in ("--ranks", "--tensor-parallel", "--seq", "--layers"):
        parser.add_argument(flag, type=int, default=argparse.SUPPRESS)
    print(count_rank(**vars(parser.parse_args())))
