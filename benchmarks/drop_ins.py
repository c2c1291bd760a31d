"""Runs the same calls through DeepSpeed's profiler, THOP and fvcore, and through their drop-ins.

    python benchmarks/drop_ins.py

It prints the table of docs/migrating.md. It fails if a drop-in's MACs, less its weights per element, are not the
closed form. Nothing is timed, so the figures are the same on every machine.
"""

from __future__ import annotations

import copy
import logging
import sys
import warnings

import fvcore.nn
import thop
import torch
import torchvision
from deepspeed.profiling import flops_profiler
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import flopwatch.compat.deepspeed
import flopwatch.compat.fvcore
import flopwatch.compat.thop


class Logits(nn.Module):
    """fvcore's tracer takes only tensors as outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def attention_macs(queries, keys, width):
    return 2 * (queries + keys) * width**2 + 2 * queries * keys * width


def block_macs(tokens, width):
    return attention_macs(tokens, tokens, width) + 8 * tokens * width**2


def resnet18():
    stages = [(56, 64), (28, 128), (14, 256), (7, 512)]
    # Four 3x3 convolutions a stage. After the first stage, one of them and the 1x1 shortcut have half the inputs.
    body = sum(side**2 * width**2 * (36 if width == 64 else 32) for side, width in stages)
    macs = 112**2 * 64 * 3 * 7 * 7 + body + 512 * 1000
    return "ResNet-18, 1×3×224×224", torchvision.models.resnet18(), (torch.ones(1, 3, 224, 224),), macs


def vit():
    macs = 196 * 768 * 3 * 16 * 16 + 12 * block_macs(197, 768) + 768 * 1000
    return "ViT-B/16, 1×3×224×224", torchvision.models.vit_b_16(), (torch.ones(1, 3, 224, 224),), macs


def gpt2():
    macs = 12 * block_macs(512, 768) + 512 * 768 * 50257
    return "GPT-2, 512 tokens", Logits(GPT2LMHeadModel(GPT2Config())), (torch.ones(1, 512, dtype=torch.long),), macs


def transformer():
    macs = 6 * (2 * block_macs(128, 512) + attention_macs(128, 128, 512))
    inputs = torch.ones(1, 128, 512), torch.ones(1, 128, 512)
    return "`nn.Transformer`, 128 + 128 tokens", nn.Transformer(batch_first=True), inputs, macs


def deepspeed_figures(tool, model, inputs):
    return tool.get_model_profile(model, args=inputs, print_profile=False, as_string=False, warm_up=0)


def figures(deepspeed_tool, thop_tool, fvcore_tool, model, inputs):
    flops, macs, _ = deepspeed_figures(deepspeed_tool, model, inputs)
    with torch.no_grad():
        inference_macs = deepspeed_figures(deepspeed_tool, model, inputs)[1]
    thop_macs, thop_params = thop_tool.profile(copy.deepcopy(model), inputs, verbose=False)
    return {
        "DeepSpeed MACs": macs,
        "DeepSpeed MACs under `no_grad`": inference_macs,
        "DeepSpeed FLOPs": flops,
        "THOP MACs": thop_macs,
        "THOP parameters": thop_params,
        'fvcore "flops" (MACs)': fvcore_tool.FlopCountAnalysis(model, inputs).total(),
    }


def contraction_macs(model, inputs):
    """Each drop-in's count of contractions alone."""
    compat = flopwatch.compat
    by_operator = compat.fvcore.FlopCountAnalysis(model, inputs).by_operator()
    free = dict.fromkeys((nn.BatchNorm2d, nn.LayerNorm, nn.AdaptiveAvgPool2d))
    return {
        deepspeed_figures(compat.deepspeed, model, inputs)[1],
        compat.thop.profile(model, inputs, custom_ops=free, verbose=False)[0],
        sum(macs for name, macs in by_operator.items() if "norm" not in name and "pool" not in name),
    }


def main():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    compat, wrong = flopwatch.compat, []
    print("| Model | Figure | Original | Drop-in | Original is off by |\n| --- | --- | --: | --: | --: |")
    for build in (resnet18, vit, gpt2, transformer):
        name, model, inputs, macs = build()
        model.eval()
        original = figures(flops_profiler, thop, fvcore.nn, model, inputs)
        drop_in = figures(compat.deepspeed, compat.thop, compat.fvcore, model, inputs)
        print(f"| {name} | Closed form, MACs | | {macs:,} | |")
        for label, count in drop_in.items():
            gap = "" if original[label] == count else f"{original[label] / count - 1:+.2%}".replace("%", " %")
            print(f"| | {label} | {original[label]:,.0f} | {count:,.0f} | {gap} |", flush=True)
        if contraction_macs(model, inputs) != {macs}:
            wrong.append(name)
    return f"Not the closed form: {'; '.join(wrong)}" if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
