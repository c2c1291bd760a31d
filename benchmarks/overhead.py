"""What counting adds to a forward pass, beside the peers, and how time and memory grow.

    python -m benchmarks.overhead [memory] [time] [growth]

Tools take turns, so a machine that drifts moves them all. It exits with 1 if a target is missed.
"""

import gc
import multiprocessing
import resource
import statistics
import sys
import time
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flopwatch as fw

ROUNDS = 30
MOST_OF_FLOP_COUNTER_MODE = 0.5
MOST_MEGABYTES = 50
MOST_GROWTH = 13

torch.set_num_threads(1)  # These operators are too small to share, and idle threads only add noise.


class EmptyMode(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


class Logits(torch.nn.Module):
    """fvcore traces, so it needs tensors for results."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def llama(layers=24):
    from benchmarks.models import tiny_llama

    model, ids = tiny_llama(layers)
    return Logits(model), (ids,)


@torch.no_grad()
def plain(model, args, kwargs):
    model(*args)


def empty_mode(model, args, kwargs):
    with EmptyMode():
        plain(model, args, kwargs)


def median_seconds(jobs, rounds):
    """Each job is a tool with a model of its own. The first round warms up."""
    seconds = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, (tool, model, args) in jobs.items():
            gc.collect()  # No tool pays for another's garbage.
            start = time.perf_counter()
            tool(model, args, {})
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def added_time():
    from benchmarks.peers import TOOLS

    tools = {"plain forward": plain, "empty dispatch mode": empty_mode, **TOOLS}
    del tools["torch.profiler"]
    jobs = {name: (tool, *llama()) for name, tool in tools.items()}
    gc.freeze()
    seconds = median_seconds(jobs, ROUNDS)
    added = {name: taken - seconds["plain forward"] for name, taken in seconds.items()}
    print("| Tool | Time | Added | Of what FlopCounterMode adds |\n| --- | --: | --: | --: |")
    for name, taken in seconds.items():
        share = added[name] / added["FlopCounterMode"]
        print(f"| {name} | {taken * 1e3:.1f} ms | {added[name] * 1e3:.1f} ms | {share:.2f} |")
    return added["flopwatch"] / added["FlopCounterMode"] <= MOST_OF_FLOP_COUNTER_MODE


def growth():
    seconds = median_seconds({layers: (fw.count, *llama(layers)) for layers in (24, 240)}, 7)
    print(f"\nTen times the layers take {seconds[240] / seconds[24]:.1f} times the time.")
    return seconds[240] / seconds[24] <= MOST_GROWTH


def megabytes_for_a_million_calls(training):
    """Half are module calls with their backward, or else operators whose scalar changes every time."""
    layer, x = torch.nn.Sequential(torch.nn.Tanh()), torch.ones(4, requires_grad=training)

    def resident_after(rounds):
        with fw.Counter(layer) as counter:
            for number in range(rounds):
                if training:
                    torch.autograd.grad(layer(x), x, x)
                else:
                    layer(x * number)
        assert counter.report.calls >= 2 * rounds
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)

    before = resident_after(1000)
    return resident_after(500_000) - before


def memory():
    """In fresh processes, since a process remembers only its highest peak."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        inference, training = pool.map(megabytes_for_a_million_calls, (False, True))
    print(f"A million calls add {inference:.0f} MB in inference and {training:.0f} MB in training.\n")
    return max(inference, training) < MOST_MEGABYTES


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {"memory": memory, "time": added_time, "growth": growth}
    met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(int(not all(met)))
