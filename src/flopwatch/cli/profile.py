"""Count a model, time it on this machine, and rank the places that lose most against the roofline.

examples:
  flopwatch profile example:gpt -o report.html
  flopwatch profile torchvision:resnet50 --batch 64 --backward --device cuda --autocast bf16
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from flopwatch.cli import working
from flopwatch.cli.flags import Output, add_output_flags, add_target_flags, model_options, trains, whole_number
from flopwatch.errors import InputError
from flopwatch.report.report import Report, with_notes
from flopwatch.targets.notation import parse_dtype, parse_length

if TYPE_CHECKING:
    from flopwatch.targets.target import Inputs, Target

_ABSENT_DEVICE = "For a device that is not here, use `flopwatch count --hardware NAME`."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target_flags(parser, seq_help="tokens in a sample, such as 512 or 8k")
    timing = parser.add_argument_group("timing")
    timing.add_argument("--device", help="such as cuda, cuda:1 or mps (default: where the model is, or the CPU)")
    timing.add_argument(
        "--autocast", nargs="?", const="bf16", metavar="DTYPE", help="mixed precision in bf16 (the default) or fp16"
    )
    timing.add_argument("--warmup", type=whole_number, metavar="N", help="steps to run before timing")
    timing.add_argument("--repeats", type=whole_number, metavar="N", help="steps to time")
    add_output_flags(parser)


def run(options: argparse.Namespace) -> int:
    model = model_options(options)
    if options.seq is not None and "," in options.seq:
        raise InputError("profile takes one length in --seq, with no comma. For a sweep, use `flopwatch count`.")
    seq = None if options.seq is None else parse_length(options.seq, "--seq")
    autocast = None if options.autocast is None else parse_dtype(options.autocast, ("bfloat16", "float16"))
    output = Output.from_options(options)

    with working(f"Profiling {options.target}"):
        from flopwatch.capture import Options
        from flopwatch.counting.profile import profile_with
        from flopwatch.hardware.local import usable_device
        from flopwatch.targets.measuring import measure_target
        from flopwatch.targets.target import make_request

        device = None if options.device is None else usable_device(options.device, _ABSENT_DEVICE)
        request = make_request(**model, seq=seq, train=trains(options), weight_free=False, device=device, is_timed=True)

        def measure(target: Target, inputs: Inputs) -> Report:
            step = Options(
                backward=request.train,
                optimizer=options.optimizer,
                attention=options.attention,
                memory=options.memory,
                says_recipe=bool(target.recipe),
            )
            run = target.model if autocast is None else _under_autocast(target.model, autocast)
            report = profile_with(
                run, inputs.args, inputs.kwargs, step, output.hardware, options.warmup, options.repeats
            )
            return report if autocast is None else with_notes(report, f"Forward runs under {autocast} autocast.")

        report = measure_target(options.target, request, measure)
    output.deliver(report)
    return 0


def _under_autocast(model: Callable[..., Any], dtype: str) -> Callable[..., Any]:
    """Autocast covers forward alone, as in a training loop. Bound to the model, the call keeps its module names."""
    import torch

    from flopwatch.state.walker import tensors_of

    def forward(model: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        device = next((tensor.device.type for tensor in tensors_of((args, kwargs))), "cpu")
        with torch.autocast(device, getattr(torch, dtype)):
            return model(*args, **kwargs)

    return MethodType(forward, model)
