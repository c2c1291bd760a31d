"""Count a model's FLOPs, parameters, bytes and memory. Library targets need no weights and no GPU.

examples:
  flopwatch count torchvision:resnet50 --backward
  flopwatch count hf:openai-community/gpt2 --seq 1024 -o gpt2.json
  flopwatch count hf:config.json --backward --formula
  flopwatch count hf:config.json --decode --seq 1k,8k,128k --hardware h100-sxm
  flopwatch count hf:config.json --optimizer adamw --seq 8k --tokens 15T --mfu 0.4 --hardware h100-sxm
  flopwatch count hf:config.json --optimizer adamw --lora 16 --quantize nf4 --checkpointing --hardware rtx-4090
"""

from __future__ import annotations

import argparse
from collections.abc import Callable

from flopwatch.cli import working
from flopwatch.cli.flags import (
    Output,
    add_output_flags,
    add_recipe_flags,
    add_stage_flags,
    add_target_flags,
    model_options,
    recipe_options,
)
from flopwatch.errors import InputError
from flopwatch.planning.budget import cost_facts
from flopwatch.planning.comparing.sweep import SweepTable
from flopwatch.render.document import Section
from flopwatch.report.report import Report
from flopwatch.targets.notation import parse_count, parse_lengths, parse_share
from flopwatch.targets.onnx_file import count_onnx, is_onnx, refuse_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_flags(parser, seq_help="tokens in a sample, such as 512 or 8k; a list such as 1k,8k,128k is a sweep")
    add_recipe_flags(parser)
    planning = parser.add_argument_group("planning")
    add_stage_flags(planning)
    planning.add_argument(
        "--formula", action="store_true", help="give MACs as a polynomial in the batch and the length or image size"
    )
    planning.add_argument("--tokens", metavar="N", help="scale a training step to a whole run, such as 15T")
    planning.add_argument("--mfu", metavar="SHARE", help="with --tokens and --hardware: device-hours at this MFU")
    add_output_flags(parser)


def run(options: argparse.Namespace) -> int:
    if is_onnx(options.target):
        refuse_flags(options.target, formula=options.formula, tokens=options.tokens, mfu=options.mfu)
    if options.formula:
        return _run_formula(options)
    model, recipe = model_options(options), recipe_options(options)
    seqs: list[int | None] = [None] if options.seq is None else [*parse_lengths(options.seq, "--seq")]
    tokens, mfu = _training_run(options)
    output = Output.from_options(options, SweepTable.format_of) if len(seqs) > 1 else Output.from_options(options)
    if len(seqs) > 1 and output.shapes:
        raise InputError("--shapes shows the modules of one run, and a sweep has several. Give --seq one length.")

    reports = {}
    for seq in seqs:
        with working(f"Counting {options.target}" + (f" at {seq:,} tokens" if seq else "")):
            report = _counter_of(options.target)(
                options.target,
                **model,
                seq=seq,
                backward=options.backward or tokens is not None,
                optimizer=options.optimizer,
                stage=options.stage,
                attention=options.attention,
                weight_free=options.weight_free,
                memory=options.memory,
                hardware=output.hardware,
                **recipe,
            )
        reports[seq] = report

    if len(seqs) > 1:
        table = SweepTable(reports, options.stage, tokens, mfu)
        output.deliver_sections(table.sections(), table.save, list(reports.values()))
    elif tokens is not None:
        facts = cost_facts(reports[seqs[0]], tokens, mfu)
        note = " ".join(f"{fact.label}: {fact.text}." for fact in facts)
        output.deliver(reports[seqs[0]], Section("The whole training run", [facts]), note)
    else:
        output.deliver(reports[seqs[0]])
    return 0


def _counter_of(target: str) -> Callable[..., Report]:
    if is_onnx(target):  # It needs no torch.
        return count_onnx
    from flopwatch.planning.targets import count_target

    return count_target


def _run_formula(options: argparse.Namespace) -> int:
    from flopwatch.planning.formulas.views import check_formula_file

    for flag in ("memory", "hardware", "tokens", "mfu", "shapes"):
        if getattr(options, flag):
            raise InputError(f"--formula gives MACs alone, at any size. Leave out --{flag}, or count without it.")
    seqs = [None] if options.seq is None else parse_lengths(options.seq, "--seq")
    if len(seqs) > 1:
        raise InputError("--formula covers all lengths. Give --seq one, at which to show the FLOPs per token, or none.")
    step = {name: getattr(options, name) for name in ("backward", "optimizer", "stage", "attention", "weight_free")}
    step |= model_options(options) | recipe_options(options)
    output = Output.from_options(options, check_formula_file)
    with working(f"Deriving the formula of {options.target}"):
        from flopwatch.planning.formulas.deriving import formula
        from flopwatch.planning.formulas.formula import view_of

        view = view_of(formula(options.target, seq=seqs[0], **step), output.depth)
    output.deliver_sections(view.sections(), view.save, [view.report])
    return 0


def _training_run(options: argparse.Namespace) -> tuple[int | None, float | None]:
    """The values of --tokens and --mfu."""
    if options.mfu is not None and (options.tokens is None or options.hardware is None):
        raise InputError("--mfu turns FLOPs into device-hours, so it needs --tokens and --hardware.")
    if options.tokens is not None and options.stage is not None:
        raise InputError(f"--tokens is for training, and --{options.stage} for inference. Leave one out.")
    return (
        None if options.tokens is None else parse_count(options.tokens, "--tokens"),
        None if options.mfu is None else parse_share(options.mfu, "--mfu"),
    )
