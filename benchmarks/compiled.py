"""How much of a compiled GPT's step is given to modules below the root, and whether to the right ones.

    python benchmarks/compiled.py [--layers 4] [--width 256] [--autocast]

The check is Inductor's own provenance, which exists only while it compiles: each kernel's graph nodes, and their
modules. So the graph caches are off. flopwatch uses none of that.
"""

import argparse
import re
import statistics
import time
from collections import defaultdict

import torch
from torch import nn
from torch._inductor import scheduler
from torch.nn import functional

import flopwatch as fw
from flopwatch.timing import compiled

LEAST_SHARE = 0.8


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        heads = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm_1, self.attention, self.norm_2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        x = x + self.attention(self.norm_1(x))
        return x + self.mlp(self.norm_2(x))


class GPT(nn.Module):
    def __init__(self, layers, width, vocabulary, positions):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids, targets):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def record_provenance():
    """By phase and buffer number, the modules of the graph nodes that Inductor computes that buffer from."""
    found = defaultdict(set)
    plain = scheduler.Scheduler.codegen

    def codegen(self):
        phase = "backward" if torch._inductor.virtualized.V.graph.is_backward else "forward"
        for name, buffer in self.name_to_buf.items():
            node = buffer.node
            is_call = isinstance(node, torch._inductor.ir.ExternKernel) and node.origin_node is not None
            for origin in [node.origin_node] if is_call else node.origins:
                stack = origin.meta.get("nn_module_stack") or origin.meta.get("fwd_nn_module_stack") or {}
                path = list(stack.values())[-1][0] if stack else ""
                found[phase, int(name[3:])].add(re.sub(r"^L\['self'\]\.?", "", path))
        return plain(self)

    scheduler.Scheduler.codegen = codegen
    return found


def record_origins():
    """Each launch that flopwatch saw, with the operations that it gave it to."""
    found, plain = {}, compiled.origins

    def origins(launches, operations):
        shared = plain(launches, operations)
        found.update(zip(launches, shared, strict=True))
        return shared

    compiled.origins = origins
    return found


def share_below_root(report):
    return sum(row.seconds or 0.0 for row in report.rows if row.module) / report.seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--autocast", action="store_true")
    flags = parser.parse_args()
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    provenance, given = record_provenance(), record_origins()
    model = torch.compile(GPT(flags.layers, flags.width, vocabulary=2048, positions=128))
    ids = torch.randint(2048, (4, 128))

    def plain_step():
        model.zero_grad()
        start = time.perf_counter()
        model(ids, ids).backward()
        return time.perf_counter() - start

    with torch.autocast("cpu", enabled=flags.autocast):
        plain = [plain_step() for _ in range(10)][2:]
        report = fw.profile(model, (ids, ids), backward=True)
        plain += [plain_step() for _ in range(8)]

    print(f"Plain step {statistics.median(plain) * 1e3:.1f} ms, reported {report.seconds * 1e3:.1f} ms")
    for name, part in {"step": report, **report.by_phase()}.items():
        print(f"Given to modules below the root, {name}: {share_below_root(part):.1%}")
    for is_generated, kind in ((False, "Library calls"), (True, "Generated kernels")):
        agreeing = []
        for launch, operations in given.items():
            if launch.is_generated == is_generated:
                known = {
                    path for run, n in launch.fills for path in provenance["forward" if run == 1 else "backward", n]
                }
                whole = sum(each.bytes for each in operations) or 1
                agreeing.append(sum(each.bytes for each in operations if each.place[0] in known) / whole)
        print(f"{kind}: {len(agreeing)}, {statistics.fmean(agreeing):.1%} of each given to modules that Inductor names")
    return int(share_below_root(report) < LEAST_SHARE)


if __name__ == "__main__":
    raise SystemExit(main())
