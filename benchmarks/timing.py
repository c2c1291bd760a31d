"""Holds `profile`'s time against the same step timed with no profiler.

    python benchmarks/timing.py [NAME ...]

Plain steps run before and after each profile, so that a machine that drifts moves both figures. The ratio is the median
of five such rounds. "Noise" is the largest change in the plain step from one round to the next. It exits with 1 if a
ratio is outside its limit, or the modules' times do not add up. `Profiler`, which has no limit, is shown beside it.
"""

import argparse
import math
import statistics
import sys
import time
from itertools import pairwise

import torch
import torchvision
from models import tiny_llama
from transformers import GPT2Config, GPT2LMHeadModel

import flopwatch as fw

PLAIN_SECONDS = 1.0
ROUNDS = 5


def resnet50():
    return torchvision.models.resnet50(), torch.randn(2, 3, 160, 160)


def gpt2():
    return GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (1, 64))


# name: (builder, allowed deviation)
MODELS = {"resnet50": (resnet50, 0.10), "gpt2": (gpt2, 0.10), "tiny-llama": (tiny_llama, 0.25)}


def loss_of(output):
    return getattr(output, "logits", output).square().mean()


def plain_seconds(step):
    """At least three steps, after one to warm up."""
    step()
    seconds = []
    while len(seconds) < 3 or sum(seconds) < PLAIN_SECONDS:
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def compare(model, inputs, trains):
    """The plain step's seconds around each report of `profile`, those reports, and that of `Profiler`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6) if trains else None
    model.train(trains)

    def step():
        if trains:
            optimizer.zero_grad()
            loss_of(model(inputs)).backward()
            optimizer.step()
        else:
            with torch.no_grad():
                model(inputs)

    plain, reports = [plain_seconds(step)], []
    for _ in range(ROUNDS):
        reports.append(fw.profile(model, inputs, backward=loss_of if trains else False, optimizer=optimizer))
        plain.append(plain_seconds(step))
    with fw.Profiler(model) as profiler:
        step()
    return plain, reports, profiler.report


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; all by default")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)}")

    print(f"{'Model':12}{'Step':10}{'Plain':>11}{'Noise':>7}{'Ratio':>7}{'Limit':>7}{'Modules':>9}{'Profiler':>10}")
    missed = False
    for name in names:
        build, limit = MODELS[name]
        torch.manual_seed(0)
        model, inputs = build()
        for trains in (False, True):
            plains, reports, one_pass = compare(model, inputs, trains)
            rounds = list(zip(pairwise(plains), reports, strict=True))
            ratio = statistics.median(report.seconds / statistics.mean(around) for around, report in rounds)
            noise = max(max(around) / min(around) - 1 for around, _ in rounds)
            plain, report = statistics.median(plains), reports[-1]
            modules = sum(part.seconds for part in report.by_module().values()) / report.seconds
            is_met = abs(ratio - 1) <= limit and math.isclose(modules, 1)
            missed |= not is_met
            print(
                f"{name:12}{'training' if trains else 'forward':10}{plain * 1e3:8.1f} ms{noise:7.0%}"
                f"{ratio:7.2f}{limit:7.0%}{modules:9.1%}{one_pass.seconds / plain:10.2f}{'' if is_met else '  MISSED'}",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
