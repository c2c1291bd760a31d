"""Follows each kind of advice that a CPU can show, and holds the measured gain against the estimate.

    python benchmarks/advice.py [CASE ...]

Each case profiles a step with one mistake, reads the advice, makes the change, and times both steps in turns. Times
are the least of several rounds, on one thread. The memory cases count both peaks. The last case times the advice
beside a count of Llama-3-70B. It exits with 1 if a target is missed. Compiling needs a C++ compiler.
"""

import argparse
import copy
import ctypes
import platform
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import flopwatch as fw

CONFIGS = Path(__file__).parent.parent / "examples" / "configs"
MOST_FACTOR = 2
MOST_SHARE_OF_A_COUNT = 0.05
ROUNDS = 15


def written_out(q, k, v):
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v


def written_out_causal(q, k, v):
    later = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1) @ v


class Gelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * (centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()) + self.bias


class Block(nn.Module):
    def __init__(self, width, attend, activation, norm):
        super().__init__()
        self.attend, self.norm1, self.norm2 = attend, norm(width), norm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.activation, self.down = nn.Linear(width, 4 * width), activation(), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 32)).transpose(1, 2) for each in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.norm2(x))))


class Model(nn.Module):
    def __init__(self, width, attend=functional.scaled_dot_product_attention, activation=nn.GELU, norm=nn.LayerNorm):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, width), nn.Linear(width, 64)
        self.blocks = nn.Sequential(*(Block(width, attend, activation, norm) for _ in range(2)))

    def forward(self, input_ids, attention_mask=None):
        logits = self.head(self.blocks(self.embedding(input_ids)))
        return functional.cross_entropy(logits.flatten(0, 1), input_ids.flatten())


def tokens(batch, seq):
    return torch.randint(64, (batch, seq))


def train(model, ids, optimizer=None):
    model(ids).backward()
    if optimizer is not None:
        optimizer.step()
    model.zero_grad()


def least_seconds(*steps):
    """The process's own time, which other programs disturb least."""
    times = [[] for _ in steps]
    for _ in range(ROUNDS + 1):
        for step, found in zip(steps, times, strict=True):
            start = time.process_time()
            step()
            found.append(time.process_time() - start)
    return [min(found[1:]) for found in times]


def profiled(*args, **step):
    """The least disturbed of two profiles."""
    reports = (fw.profile(*args, **step, warmup=2, repeats=3) for _ in range(2))
    return min(reports, key=lambda report: report.seconds)


def advice_of(report, kind):
    return next((each for each in fw.advise(report) if each.kind == kind), None)


def shares(report, kind, before, after):
    """The estimated and the measured gain, each as a share of its own step, so that a busy machine cancels out."""
    advice, (slow, fast) = advice_of(report, kind), least_seconds(before, after)
    return (advice.saves_seconds / report.seconds if advice else 0.0), 1 - fast / slow


def attention(attend, **fused):
    slow, fast = Model(64, attend), Model(64, partial(functional.scaled_dot_product_attention, **fused))
    ids = tokens(2, 768)
    report = profiled(slow, ids, backward=True)
    return shares(report, "unfused-attention", partial(train, slow, ids), partial(train, fast, ids))


def chain(**part):
    slow, ids = Model(64, **part), tokens(128, 32)
    fast = copy.deepcopy(slow)
    for block in fast.blocks:
        block.compile()
    report = profiled(slow, ids, backward=True)
    return shares(report, "fusible-chain", partial(train, slow, ids), partial(train, fast, ids))


def optimizer_loop(kind, **options):
    model, ids = Model(768), tokens(1, 16)
    slow, fast = (kind(model.parameters(), lr=1e-5, fused=fused, **options) for fused in (False, True))
    report = profiled(model, ids, optimizer=slow)
    return shares(report, "optimizer-loop", partial(train, model, ids, slow), partial(train, model, ids, fast))


def padding():
    """Samples of 16 and of 128 tokens: padded into one batch, or in a batch for each length."""
    model, ids = Model(192), tokens(16, 128)
    mask = torch.ones_like(ids)
    mask[4:, 16:] = 0
    report = profiled(model, {"input_ids": ids, "attention_mask": mask}, backward=True)

    def by_length():
        train(model, ids[:4])
        train(model, ids[4:, :16])

    return shares(report, "padding", partial(train, model, ids), by_length)


class FromStorage(Dataset):
    """Each sample takes 10 ms to arrive."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.01)
        return tokens(1, 128)[0]


def data_wait():
    model, steps = Model(128), 24

    def stepping(workers):
        batches = iter(DataLoader(FromStorage(), batch_size=8, num_workers=workers))
        return lambda: train(model, next(batches))

    def mean_seconds(step):
        for _ in range(steps // 2):  # Until the batches that were loaded ahead are used up.
            step()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - start) / steps

    slow = stepping(0)
    slow()
    with fw.Profiler(model) as profiler:
        for _ in range(4):
            slow()
    if (advice := advice_of(profiler.report, "data-wait")) is None:
        return 0.0, 1.0
    workers = int(advice.change.partition("num_workers=")[2].rstrip(")"))
    before, after = mean_seconds(slow), mean_seconds(stepping(workers))
    return advice.saves_seconds / (profiler.report.seconds + profiler.report.data_wait), 1 - after / before


def memory(kind, target, change, **sizes):
    """Peaks of real steps on the CPU."""
    count = partial(fw.count_target, target, optimizer="sgd", weight_free=False, memory=True, **sizes)
    before, after = count(), count(**{change: True})
    advice = advice_of(before, kind)
    return (advice.saves_bytes / before.peak_bytes if advice else 0.0), 1 - after.peak_bytes / before.peak_bytes


def small_llama(layers, vocabulary):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 4}
    settings = {**sizes, "num_hidden_layers": layers, "vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2}
    return {"target": f"hf:{CONFIGS / 'llama-3-8b'}", "settings": settings, "batch": 4, "seq": 256, "dtype": "float32"}


CASES = {
    "unfused-attention": partial(attention, written_out),
    "unfused-attention, causal": partial(attention, written_out_causal, is_causal=True),
    "fusible-chain, GELU": partial(chain, activation=Gelu),
    "fusible-chain, norm": partial(chain, norm=Norm),
    "optimizer-loop, AdamW": partial(optimizer_loop, torch.optim.AdamW),
    "optimizer-loop, SGD": partial(optimizer_loop, torch.optim.SGD, momentum=0.9, weight_decay=0.01),
    "data-wait": data_wait,
    "padding": padding,
    "logits-memory": partial(memory, "logits-memory", change="chunked_loss", **small_llama(2, 16_384)),
    "activation-memory": partial(memory, "activation-memory", change="checkpointing", **small_llama(8, 256)),
}


def share_of_a_count():
    target = f"hf:{CONFIGS / 'llama-3-70b'}"
    count = partial(fw.count_target, target, seq=4096, optimizer="adamw", hardware="h100-sxm")
    count(settings={"num_hidden_layers": 1})  # Imports are not timed.
    counting, advising = [], []
    for _ in range(2):
        start = time.process_time()
        report = count()
        counted = time.process_time()
        fw.advise(report)
        counting.append(counted - start)
        advising.append(time.process_time() - counted)
    share = min(advising) / min(counting)
    print(
        f"\nLlama-3-70B, {len(report.rows):,} rows: {min(counting):.2f} CPU seconds to count a training step, and "
        f"{min(advising):.3f} to advise: {share:.1%} (target: under {MOST_SHARE_OF_A_COUNT:.0%})"
    )
    return share


def keep_freed_memory():
    """glibc gives memory back to the system at whim, and the page faults then add up to a quarter to some steps."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help="the starts of their names, or 70b; all of them by default")
    chosen = tuple(parser.parse_args().cases) or ("",)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    keep_freed_memory()

    missed = False
    print(f"{'Gain, of the step or the peak':<30}{'Estimated':>10}{'Measured':>10}{'Ratio':>8}")
    for name, case in CASES.items():
        if name.startswith(chosen):
            estimated, measured = case()
            ratio = measured / estimated if estimated else float("inf")
            is_near = 1 / MOST_FACTOR <= ratio <= MOST_FACTOR
            missed |= not is_near
            print(f"{name:<30}{estimated:>10.1%}{measured:>10.1%}{ratio:>8.2f}{'  MISSED' * (not is_near)}", flush=True)
    if "70b".startswith(chosen):
        missed |= share_of_a_count() >= MOST_SHARE_OF_A_COUNT
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
