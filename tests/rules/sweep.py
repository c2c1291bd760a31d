"""Runs torch's operator samples under Counter, and prints what went wrong as JSON.

The tests run the defaults. For a wider check: python -m tests.rules.sweep --per-op 20 --dtype complex64
"""

import argparse
import json
import warnings

import torch
from torch.utils._pytree import tree_leaves

import flopwatch as fw
from tests.rules.samples import samples

# Their results are whatever the memory held.
UNINITIALIZED = ("op/empty", "op/new_empty", "op/resize_")


def dense_values(result):
    def dense(leaf):
        if not isinstance(leaf, torch.Tensor) or leaf.layout == torch.strided:
            return leaf
        return leaf.detach().to_dense()

    return [dense(leaf) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor | int | float | complex)]


def agree(got, expected, **tolerance):
    try:
        torch.testing.assert_close(dense_values(got), dense_values(expected), equal_nan=True, **tolerance)
    except AssertionError:
        return False
    return True


def sweep(per_op, dtype, with_gradients):
    found = {"samples": 0, "crashed": {}, "changed": [], "rounded": [], "uncounted": {}}
    operators = set()
    for name, run in samples(per_op, dtype, with_gradients):
        found["samples"] += 1
        # Not torch.manual_seed, which records a stack trace for each device that is not there.
        torch.default_generator.manual_seed(0)
        expected = run()
        torch.default_generator.manual_seed(0)
        try:
            with fw.Counter() as counter:
                got = run()
        except Exception as error:
            found["crashed"][name] = repr(error)
            continue
        operators |= counter.report.by_op().keys()
        for op, reason in counter.report.uncounted_reasons.items():
            found["uncounted"].setdefault(f"{op}: {reason}", name)
        if not name.startswith(UNINITIALIZED) and not agree(got, expected, rtol=0, atol=0):
            found["rounded" if agree(got, expected, rtol=1e-4, atol=1e-4) else "changed"].append(name)
    return {**found, "operators": len(operators)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-op", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--inference-mode", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with torch.inference_mode(options.inference_mode):
        print(json.dumps(sweep(options.per_op, getattr(torch, options.dtype), not options.inference_mode), indent=1))
