"""Find the ways of training and serving a model that fit one device, and their largest batch. It needs no GPU.

examples:
  flopwatch fit hf:config.json --hardware rtx-4090 --seq 4k
  flopwatch fit timm:vit_large_patch16_224 --hardware t4 -o fit.csv
  flopwatch fit model.py:build --input 1x3x512x512 --hardware h100-sxm
"""

from __future__ import annotations

import argparse

from flopwatch.cli import working
from flopwatch.cli.flags import Output, add_file_flag, add_model_flags, model_options
from flopwatch.files import check_writable, will_write
from flopwatch.hardware import resolve
from flopwatch.planning.fitting.table import check_fit_file
from flopwatch.targets.notation import parse_length


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, seq_help="tokens in a sample, such as 512 or 4k", takes_dtype=False)
    parser.set_defaults(size=None, steps=None, dtype=None, checkpointing=False)  # Each recipe has its own.
    recipes = parser.add_argument_group("device and recipes")
    recipes.add_argument("--hardware", required=True, metavar="DEVICE", help="such as rtx-4090 (`flopwatch hardware`)")
    recipes.add_argument("--lora", default="16", metavar="RANK", help="of the LoRA and QLoRA rows (default: 16)")
    recipes.add_argument("--lora-targets", default="", metavar="NAMES", help="adapt these, such as q_proj,v_proj")
    recipes.add_argument("--chunked-loss", action="store_true", help="give every way of training a chunked loss")
    add_file_flag(parser.add_argument_group("output"), "the table, as .json, .csv, .html, .md or .txt")


def run(options: argparse.Namespace) -> int:
    model = model_options(options)
    del model["dtype"], model["size"], model["steps"], model["checkpointing"]
    seq = None if options.seq is None else parse_length(options.seq, "--seq")
    lora = parse_length(options.lora, "--lora")
    for file in options.output:
        check_writable(file)
        will_write(file, f"the table as {check_fit_file(file)}")
    resolve(options.hardware)
    with working(f"Fitting {options.target}"):
        from flopwatch.planning.fitting.fit import fit

        table = fit(
            options.target,
            **model,
            hardware=options.hardware,
            seq=seq,
            lora=lora,
            lora_targets=options.lora_targets,
            chunked_loss=options.chunked_loss,
        )
    Output(tuple(options.output), None, None, None, strict=False).deliver_sections(table.sections(), table.save, [])
    return 0
