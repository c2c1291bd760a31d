"""Put several models, saved reports or sizes of one model in one table, with a caption for a paper.

Each target gets a row for every combination of --input, --batch, --seq, --size, --steps and --set. Commas
separate their values. LABEL=TARGET gives a row its name.

examples:
  flopwatch compare torchvision:resnet50 timm:convnext_tiny -o table.tex
  flopwatch compare ResNet-50=torchvision:resnet50 ViT-B=torchvision:vit_b_16 --size 224,384 -o sizes.html
  flopwatch compare hf:config.json --set num_hidden_layers=8,16 --seq 1k,8k --backward -o table.csv
  flopwatch compare before.json after.json --columns params,macs
"""

from __future__ import annotations

import argparse
import os

from flopwatch.cli import FAILED, INTERRUPTED, say, working
from flopwatch.cli.flags import (
    TARGETS,
    Output,
    add_file_flag,
    add_recipe_flags,
    add_stage_flags,
    add_step_flags,
    recipe_options,
    whole_number,
)
from flopwatch.errors import InputError
from flopwatch.files import will_write
from flopwatch.planning.comparing.compare import comparison_of
from flopwatch.planning.comparing.grid import make_grid, parse_settings
from flopwatch.planning.comparing.table import FORMATS, Comparison
from flopwatch.render import units
from flopwatch.targets.notation import parse_dtype

_SWEPT = {
    "--input": ("SHAPES", "[name=]1x3x224x224,1x3x384x384[:dtype]; once for each input of the model"),
    "--set": ("KEY=VALUES", "change the model's config, as in depth=2,4; a list in brackets is one value"),
    "--batch": ("N,...", "samples in a step (default: 1)"),
    "--seq": ("N,...", "tokens in a sample, such as 512,8k"),
    "--size": ("PIXELS,...", "an image's side, or HEIGHTxWIDTH, such as 224,384x512"),
    "--steps": ("N,...", "a diffusers pipeline's denoising steps (default: its own)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"{TARGETS}  report.json                        a saved report, as it is\n"
    parser.add_argument("targets", nargs="+", metavar="[LABEL=]TARGET", help="the models; see the list below")
    model = parser.add_argument_group("models and inputs")
    for flag, (metavar, text) in _SWEPT.items():
        model.add_argument(flag, action="append", default=[], metavar=metavar, help=text)
    model.add_argument("--dtype", help="of weights and inputs: fp32, bf16, fp16 or fp64 (default: the model's own)")
    model.add_argument("--trust-remote-code", action="store_true", help="run the code that an hf: config points to")
    add_step_flags(parser)
    add_recipe_flags(parser)
    add_stage_flags(parser.add_argument_group("planning"))
    timing = parser.add_argument_group("timing")
    timing.add_argument("--time", action="store_true", help="build real weights, and measure a step as profile does")
    timing.add_argument("--device", help="such as cuda, cuda:1 or mps (default: where the model is, or the CPU)")
    timing.add_argument("--warmup", type=whole_number, metavar="N", help="steps to run before timing")
    timing.add_argument("--repeats", type=whole_number, metavar="N", help="steps to time")
    output = parser.add_argument_group("output")
    add_file_flag(output, f"{', '.join(FORMATS)}")
    output.add_argument("--columns", metavar="NAMES", help="the figures to show (default: params,macs,flops,memory)")
    output.add_argument("--title", default="", help="the heading, and the first sentence of the caption")
    output.add_argument("--hardware", metavar="DEVICE", help="add a verdict and the least time on such as h100-sxm")
    output.add_argument("--strict", action="store_true", help="exit with status 1 if any operator is uncounted")


def run(options: argparse.Namespace) -> int:
    sizes = (values or None for values in (options.batch, options.seq, options.size, options.steps))
    grid = make_grid(options.input, parse_settings(options.set), *sizes)
    step = {
        name: getattr(options, name)
        for name in ("backward", "optimizer", "checkpointing", "attention", "stage", "weight_free", "hardware")
    }
    step |= recipe_options(options) | {"trust_remote_code": options.trust_remote_code}
    step |= {"memory": True} if options.memory else {}
    step["dtype"] = None if options.dtype is None else parse_dtype(options.dtype)
    columns = f"{options.columns},memory" if options.memory and options.columns else options.columns
    for file in options.output:
        will_write(file, f"the table as {Comparison.format_of(file)}")

    timing = {name: getattr(options, name) for name in ("device", "warmup", "repeats")}
    labelled = list(map(_labelled, options.targets))
    table = comparison_of(labelled, grid, columns, options.title, options.time, timing, step, working)

    reports = [entry.basis for entry in table.entries if entry.basis]
    Output(tuple(options.output), None, None, None, options.strict).deliver_sections(
        table.sections(), table.save, reports
    )
    if not table.failures:
        return 0
    say(f"flopwatch: No figures for {len(table.failures):,} of {units.plural(len(table.entries), 'row')}.")
    return INTERRUPTED if any(isinstance(entry.cause, KeyboardInterrupt) for entry in table.failures) else FAILED


def _labelled(text: str) -> tuple[str | None, str]:
    """A path may have an equals sign of its own, as runs/lr=0.1/report.json has, and so may a label."""
    cuts = [-1, *(index for index, each in enumerate(text) if each == "=")]
    cut = next((cut for cut in cuts if _is_file(text[cut + 1 :])), cuts[-1])
    if cut == 0 or cut == len(text) - 1:
        raise InputError(f"{text!r} is no target. Write LABEL=TARGET, as in ResNet-50=torchvision:resnet50.")
    return (None if cut < 0 else text[:cut]), text[cut + 1 :]


def _is_file(target: str) -> bool:
    places = (target, target.removeprefix("hf:"), target.rpartition(":")[0])
    return any(os.path.exists(os.path.expanduser(place)) for place in places)
