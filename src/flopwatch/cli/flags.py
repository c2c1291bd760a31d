"""The flags that commands share.

`count` and `profile` say which model, on which inputs, and what kind of step. Every command that makes a report says
how it is shown and where it goes: it calls `add_output_flags(parser)`, then `Output.from_options(options)` before its
slow work, and `output.deliver(report)` after it. It counts with `strict=False`: `deliver` enforces `--strict`.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flopwatch.cli import say, show_sections
from flopwatch.errors import InputError, UncountedError
from flopwatch.files import check_outputs, check_writable, will_write
from flopwatch.hardware import resolve
from flopwatch.hardware.precisions import PRECISIONS, precision_named
from flopwatch.render import formats
from flopwatch.render.document import Section
from flopwatch.render.sections import report_sections
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.targets.hf.config_file import check_early
from flopwatch.targets.notation import parse_dtype, parse_input, parse_length, parse_setting, parse_size
from flopwatch.targets.onnx_file import is_onnx, parse_onnx_input

TARGETS = """targets:
  example:gpt, example:convnet       built in
  torchvision:NAME, timm:NAME        built with no download
  hf:ID, hf:FOLDER, hf:config.json   built from the config alone
  file.py:name, package.module:name  a module, or a function that returns one or (model, args)
  model.pt, model.pt2                TorchScript, or a file of torch.export.save
  model.onnx                         for count and compare; needs no torch and no weights
"""


def add_model_flags(
    parser: argparse.ArgumentParser, seq_help: str, takes_dtype: bool = True, takes_batch: bool = True
) -> None:
    parser.epilog = TARGETS
    parser.add_argument("target", metavar="TARGET", help="the model; see the list below")
    model = parser.add_argument_group("model and inputs")
    model.add_argument(
        "--input", action="append", default=[], metavar="SHAPE", help="[name=]1x3x224x224[:dtype]; repeatable"
    )
    model.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change the model's config; repeatable"
    )
    if takes_batch:
        model.add_argument("--batch", metavar="N", help="samples in a step (default: 1)")
    model.add_argument("--seq", metavar="N", help=seq_help)
    if takes_dtype:
        model.add_argument("--size", metavar="PIXELS", help="an image's side, such as 512, or HEIGHTxWIDTH")
        model.add_argument("--steps", metavar="N", help="a diffusers pipeline's denoising steps (default: its own)")
        model.add_argument("--dtype", help="of weights and inputs: fp32, bf16, fp16 or fp64 (default: the model's own)")
    model.add_argument("--trust-remote-code", action="store_true", help="run the code that an hf: config points to")


def add_target_flags(parser: argparse.ArgumentParser, seq_help: str) -> None:
    add_model_flags(parser, seq_help)
    add_step_flags(parser)


def add_step_flags(parser: argparse.ArgumentParser) -> None:
    step = parser.add_argument_group("step")
    step.add_argument("--backward", action="store_true", help="a training step: forward and backward")
    step.add_argument(
        "--optimizer", metavar="NAME", help="with an optimizer's update, such as sgd, adamw, adamw-fused or adamw8bit"
    )
    step.add_argument("--checkpointing", action="store_true", help="with activations recomputed in backward")
    step.add_argument("--memory", action="store_true", help="also find the peak of live tensor storage")
    step.add_argument(
        "--attention", choices=("dense", "masked"), default="dense", help="masked counts only the pairs a mask allows"
    )


def add_stage_flags(planning: argparse._ArgumentGroup) -> None:
    """Which part of text generation is counted, and whether with weights."""
    stage = planning.add_mutually_exclusive_group()
    for name, text in (
        ("prefill", "read a prompt of --seq tokens, and fill the KV cache"),
        ("decode", "generate one token, after --seq tokens in the KV cache"),
    ):
        stage.add_argument(f"--{name}", dest="stage", action="store_const", const=name, help=text)
    weights = planning.add_mutually_exclusive_group()
    for flag, value, text in (
        ("--weight-free", True, "follow shapes only, and do no arithmetic (default for library targets)"),
        ("--real", False, "build weights and run the arithmetic (default for your own code and files)"),
    ):
        weights.add_argument(flag, dest="weight_free", action="store_const", const=value, help=text)


def add_recipe_flags(parser: argparse.ArgumentParser, shapes_step: bool = True) -> None:
    """Without `shapes_step`, only those that change the model."""
    recipe = parser.add_argument_group("recipe")
    recipe.add_argument("--precision", metavar="NAME", help=f"one of {', '.join(PRECISIONS)}")
    recipe.add_argument("--lora", metavar="RANK", help="train LoRA adapters on every linear layer but the head")
    recipe.add_argument("--lora-targets", default="", metavar="NAMES", help="adapt these, such as q_proj,v_proj")
    recipe.add_argument(
        "--quantize", metavar="FORMAT", help="store weights as nf4, int8, int4 or fp8; none passes over a config's own"
    )
    recipe.add_argument("--chunked-loss", action="store_true", help="never hold all of a language model's logits")
    recipe.add_argument(
        "--next-token-loss", action="store_true", help="give a model that returns only logits their cross-entropy"
    )
    if not shapes_step:
        return
    recipe.add_argument("--mode", choices=("train", "eval"), help="set the model's mode (default: yours keeps its own)")
    recipe.add_argument("--accumulate", default="1", metavar="N", help="add up the gradients of N batches in a step")
    recipe.add_argument(
        "--optimizer-in-backward", action="store_true", help="update each weight as soon as it has its gradient"
    )


def recipe_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments of those flags."""
    return {
        "precision": None if options.precision is None else precision_named(options.precision),
        "lora": None if options.lora is None else parse_length(options.lora, "--lora"),
        "lora_targets": options.lora_targets,
        "quantize": options.quantize,
        "chunked_loss": options.chunked_loss,
        "next_token_loss": options.next_token_loss,
        "mode": options.mode,
        "accumulate": parse_length(options.accumulate, "--accumulate"),
        "optimizer_in_backward": options.optimizer_in_backward,
    }


def model_options(options: argparse.Namespace) -> dict[str, Any]:
    """The keyword arguments that describe the model. Mistakes are refused here, before torch is imported."""
    for text in options.input:
        (parse_onnx_input if is_onnx(options.target) else parse_input)(text)
    settings = dict(map(parse_setting, options.set))
    check_early(options.target, settings)
    return {
        "inputs": options.input,
        "settings": settings,
        "batch": None if options.batch is None else parse_length(options.batch, "--batch"),
        "size": None if options.size is None else parse_size(options.size),
        "steps": None if options.steps is None else parse_length(options.steps, "--steps"),
        "dtype": None if options.dtype is None else parse_dtype(options.dtype),
        "checkpointing": options.checkpointing,
        "trust_remote_code": options.trust_remote_code,
    }


def trains(options: argparse.Namespace) -> bool:
    return bool(options.backward or options.checkpointing or options.optimizer is not None)


def add_file_flag(group: argparse._ActionsContainer, what: str) -> None:
    text = f"also write {what}; repeatable"
    group.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=text)


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    add_file_flag(group, "the report, as .json, .html, .csv, .md, .txt or .hatchet")
    group.add_argument("--depth", type=whole_number, metavar="N", help="levels of the module tree to show")
    group.add_argument("--top", type=whole_number, metavar="N", help="rows of each ranking to show")
    group.add_argument("--shapes", action="store_true", help="also show each module's input and output shapes")
    group.add_argument(
        "--hardware", metavar="DEVICE", help="hold the work against a device, such as h100-sxm (`flopwatch hardware`)"
    )
    group.add_argument("--strict", action="store_true", help="exit with status 1 if any operator is uncounted")


def whole_number(text: str, least: int = 0) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of {least} or more, not {text!r}")
    return int(text)


@dataclass(frozen=True)
class Output:
    files: tuple[str, ...]
    depth: int | None
    top: int | None
    hardware: Hardware | None
    strict: bool
    shapes: bool = False

    @classmethod
    def from_options(cls, options: argparse.Namespace, check: Callable[[str], str] = formats.check_output) -> Output:
        """Refuses a file that cannot or must not be written, or an unknown device, before any slow work is spent."""
        for file in options.output:
            check_writable(file)
            will_write(file, f"the report as {check(file)}")
        hardware = None if options.hardware is None else resolve(options.hardware)
        return cls(tuple(options.output), options.depth, options.top, hardware, options.strict, options.shapes)

    def deliver(self, report: Report, ending: Section | None = None, note: str = "") -> None:
        """Write the files and print the report. `ending` closes the terminal's view; files say it in `note`."""
        if self.hardware is not None:
            report = replace(report, hardware=self.hardware)
        view: dict[str, Any] = {"depth": self.depth, "top": self.top, "shapes": self.shapes}
        sections = report_sections(report, **view)
        save = partial(formats.save, with_notes(report, note) if note else report, **view)
        self.deliver_sections([*sections, ending] if ending else sections, save, [report])

    def deliver_sections(self, sections: list[Section], save: Callable[[str], None], reports: list[Report]) -> None:
        """Reports that fail `--strict`, or whose output turned out to be an input, are printed and replace no file."""
        try:
            check_outputs()
        except InputError:
            show_sections(sections)
            raise
        uncounted = dict.fromkeys(op for report in reports for op in report.uncounted) if self.strict else {}
        written = () if uncounted else self.files
        # Files come first, so that `| head` cannot cost them.
        for file in written:
            save(file)
        show_sections(sections)
        for file in written:
            say(f"Wrote {file}")
        if uncounted:
            unwritten = " No file was written." if self.files else ""
            raise UncountedError(f"--strict: {', '.join(uncounted)} ran uncounted.{unwritten}")
