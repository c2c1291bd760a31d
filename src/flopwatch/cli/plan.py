"""Forecast the ways to train or serve a model on a cluster, and rank those that fit. It needs no GPU.

A flag of the layout fixes that part of it, and the rest is searched.

examples:
  flopwatch plan hf:config.json --hardware 64xh100-sxm --seq 8k --global-batch 512
  flopwatch plan hf:config.json --hardware 64xh100-sxm --seq 8k --tokens 1T --price 2.50 -o plan.html
  flopwatch plan hf:config.json --hardware 16xa100-sxm-80gb --seq 4k --framework megatron --tp 4 --network 25Gb/s
  flopwatch plan hf:config.json --hardware 4xh100-sxm --serve --seq 2k --output-tokens 256 --quantize fp8
"""

from __future__ import annotations

import argparse
from dataclasses import fields
from functools import partial
from typing import Any, get_args, get_type_hints

from flopwatch.cli import working
from flopwatch.cli.flags import (
    Output,
    add_file_flag,
    add_model_flags,
    add_recipe_flags,
    model_options,
    recipe_options,
    whole_number,
)
from flopwatch.errors import InputError
from flopwatch.files import check_writable, will_write
from flopwatch.planning.forecasts.layout import FRAMEWORKS, Layout, Trainer
from flopwatch.planning.forecasts.plan import plan
from flopwatch.planning.forecasts.serving.layout import ENGINES, Engine
from flopwatch.planning.forecasts.serving.plan import OUTPUT_TOKENS, SERVING_ONLY
from flopwatch.planning.forecasts.training.plan import SAMPLES_PER_GPU
from flopwatch.planning.forecasts.views import TOP, check_plan_file

_HELP = {
    "dp": "data-parallel ranks",
    "tp": "tensor-parallel ranks",
    "pp": "stages of the pipeline",
    "cp": "context-parallel ranks",
    "ep": "ranks that divide the experts",
    "vpp": "chunks on each stage: 1 is 1F1B, and more are interleaved",
    "sharding": "of weights, gradients and optimizer state",
    "replicas": "under hsdp or --serve, the groups that each hold a whole copy",
    "micro_batch": "samples that a rank runs at a time",
    "checkpointing": "what backward computes again",
    "checkpointed_share": "of the blocks, such as 0.5 (default: all)",
    "sequence_parallel": "divide the tokens between split layers (default: with --tp)",
    "compiled": "a compiler fuses the memory-bound work",
    "fused_kernels": "norms and activations have one kernel each",
    "fused_loss": "the cross-entropy makes no float32 copies of the logits",
    "attention_kernel": "cudnn also stands for FlashAttention-3",
    "fp8": "the blocks' linear layers multiply in fp8",
    "overlap_data": "gradients and weights travel while the GPU computes",
    "overlap_tensor": "so do the collectives of tensor parallelism",
    "context_exchange": "how context-parallel ranks share attention",
    "balanced_stages": "the last stage gets fewer blocks, to make up for the head",
    "reentrant": "a checkpoint runs its whole block again",
    "torch_native": "PyTorch's own DDP, DTensor and pipelining, which hold more buffers",
    "keeps_gathered_inputs": "a split layer saves its gathered input for backward",
    "plan_as_written": "tensor parallelism as Transformers applies it",
    "half_reduction": "gradients are reduced in 16 bits",
    "offload_activations": "saved activations wait in the host's memory",
    "optimizer_in_backward": "update each weight as soon as it has its gradient",
    "kv_cache": "the cache's dtype",
    "continuous_batching": "a request that ends makes way for a new one",
    "cuda_graphs": "a decode step is replayed with one launch",
    "custom_all_reduce": "an all-reduce of low latency inside a node",
    "dequantization": "how a product widens quantized weights",
    "fused_quantization": "the kernel before an fp8 product casts its input",
    "grouped_attention": "query heads that share keys are multiplied together",
    "grouped_experts": "tokens are sorted by expert, for grouped products",
    "paged_cache": "a step adds to the cache in place",
}
_PASSED_ON = (
    *("hardware", "gpus_per_node", "link", "network", "seq", "global_batch", "tokens", "price", "framework"),
    *("serve", *SERVING_ONLY),
    *("optimizer", *(each.name for record in (Layout, Trainer) for each in fields(record))),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, seq_help="tokens in a sample, such as 2048 or 8k", takes_dtype=False, takes_batch=False)
    parser.set_defaults(steps=None, dtype=None, mode=None, accumulate="1")
    cluster = parser.add_argument_group("cluster")
    cluster.add_argument("--hardware", required=True, metavar="NxDEVICE", help="such as 64xh100-sxm")
    cluster.add_argument("--gpus-per-node", metavar="N", help="(default: the device's usual node)")
    cluster.add_argument("--link", metavar="RATE", help="inside a node, for each GPU and one way, such as 450GB/s")
    cluster.add_argument("--network", metavar="RATE", help="between nodes, for each GPU and one way, such as 400Gb/s")
    job = parser.add_argument_group("job")
    job.add_argument(
        "--global-batch", metavar="N", help=f'samples in a step, or "4M tokens" (default: {SAMPLES_PER_GPU} a GPU)'
    )
    job.add_argument("--size", metavar="PIXELS", help="an image's side, such as 512, or HEIGHTxWIDTH")
    job.add_argument("--optimizer", default="adamw-fused", metavar="NAME", help="(default: adamw-fused)")
    job.add_argument("--tokens", metavar="N", help="of the whole run, such as 15T, for its days")
    job.add_argument("--price", metavar="AMOUNT", help="of one GPU for one hour, such as 2.50, for the run's cost")
    add_recipe_flags(parser, shapes_step=False)
    _add_fields(parser.add_argument_group("layout (searched where not given)"), Layout)
    trainer = parser.add_argument_group("trainer (default: a well-tuned one)")
    trainer.add_argument("--framework", metavar="NAME", help=f"{', '.join(FRAMEWORKS)}: its settings and its layouts")
    _add_fields(trainer, Trainer)
    serving = parser.add_argument_group("serving", f"With --serve, --framework takes {', '.join(ENGINES)}.")
    serving.add_argument("--serve", action="store_true", help="plan text generation, for prompts of --seq tokens")
    serving.add_argument("--output-tokens", metavar="N", help=f"of one answer (default: {OUTPUT_TOKENS})")
    serving.add_argument("--batch", metavar="N", help="requests at once, over all GPUs (default: each layout's best)")
    _add_fields(serving, Engine, only=SERVING_ONLY)
    output = parser.add_argument_group("output")
    add_file_flag(output, "the plan, as .json, .csv, .html, .md or .txt")
    output.add_argument(
        "--top", type=partial(whole_number, least=1), default=TOP, metavar="N", help=f"rows to show (default: {TOP})"
    )


def _add_fields(group: argparse._ArgumentGroup, record: type[Any], only: tuple[str, ...] = ()) -> None:
    for name, kind in get_type_hints(record).items():
        if only and name not in only:
            continue
        flag, text = f"--{name.replace('_', '-')}", _HELP.get(name, "")
        if kind is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=text)
        elif choices := get_args(kind):
            # Alone, --checkpointing means what it does in `count`.
            alone: dict[str, Any] = {"nargs": "?", "const": "full"} if name == "checkpointing" else {}
            group.add_argument(flag, metavar="KIND", help=f"{text}: {', '.join(choices)}", **alone)
        else:
            group.add_argument(flag, metavar="N" if kind is int else "SHARE", help=text)


def run(options: argparse.Namespace) -> int:
    if options.batch is not None and not options.serve:
        raise InputError("A plan has two batches. Give --global-batch for a step's, or --micro-batch for a rank's.")
    given = model_options(options) | recipe_options(options) | {name: getattr(options, name) for name in _PASSED_ON}
    del given["steps"], given["dtype"], given["mode"], given["accumulate"]
    for file in options.output:
        check_writable(file)
        will_write(file, f"the plan as {check_plan_file(file)}")
    with working(f"Planning {options.target}"):
        found = plan(options.target, **given)
    output = Output(tuple(options.output), None, None, None, strict=False)
    output.deliver_sections(found.sections(options.top), partial(found.save, top=options.top), [])
    return 0
