"""An ONNX file as a target. Needs no torch."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from flopwatch.errors import InputError, UncountedError, UncountedWarning
from flopwatch.files import PathLike
from flopwatch.hardware import resolve
from flopwatch.report.call import Shape
from flopwatch.report.records import Attention, Hardware
from flopwatch.report.report import Report
from flopwatch.targets.notation import parse_input, parse_length, parse_size

_CURE = "Use the PyTorch model that it came from"
_FLAG_NAMES = {"settings": "set", "weight_free": "real"}


def is_onnx(target: object) -> bool:
    return isinstance(target, str) and target.lower().endswith(".onnx") and not target.startswith("hf:")


def refuse_onnx(target: str) -> None:
    """For whatever has to build or run a model."""
    if is_onnx(target):
        raise InputError(f"{target} is an ONNX file, which only a plain `flopwatch count` or `compare` takes. {_CURE}.")


def refuse_flags(target: str, **options: Any) -> None:
    """Names those of the options that are set. None of them applies to an ONNX file."""
    given = [value if name == "stage" else _FLAG_NAMES.get(name, name) for name, value in options.items() if value]
    if given:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in given)
        raise InputError(f"{target} is an ONNX file, a finished graph for inference. {_CURE}, or leave out {flags}.")


def read_onnx(
    path: PathLike,
    inputs: Sequence[str] | str = (),
    batch: int | None = None,
    seq: int | None = None,
    size: int | tuple[int, int] | str | None = None,
    attention: Attention = "dense",
    strict: bool = False,
) -> Report:
    """Count one run of an ONNX model. It needs the `onnx` package, and neither torch nor the model's weights.

    Args:
        inputs: Shapes as `--input` takes them, such as "input_ids=1x128", or one open dimension, as "frames=100".
        batch: The size of the open dimensions that stand for the batch.
        seq: That of those which stand for a sequence's length.
        size: An image's side in pixels, or its height and width.
        attention: "masked" counts only the pairs that a fused attention node's causal flag and window allow.
        strict: Raise if any node is uncounted, where otherwise there is one warning.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"read_onnx takes the path of a file, not a {type(path).__name__}. Save it with onnx.save.")
    if attention not in ("dense", "masked"):
        raise InputError(f'attention must be "dense" or "masked", not {attention!r}.')
    if importlib.util.find_spec("onnx") is None:
        raise InputError("Reading an ONNX file needs the onnx package. Run `pip install 'flopwatch[onnx]'`.")
    from flopwatch.importers.onnx.counting import count_model
    from flopwatch.importers.onnx.file import load
    from flopwatch.importers.onnx.inputs import Sizes
    from flopwatch.importers.trace import left_out

    chosen = Sizes(
        [parse_onnx_input(text) for text in ([inputs] if isinstance(inputs, str) else inputs)],
        None if batch is None else parse_length(str(batch), "--batch"),
        None if seq is None else parse_length(str(seq), "--seq"),
        None if size is None else parse_size("x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)),
    )
    name = os.fspath(path)
    report, _ = count_model(load(name), name, chosen, attention)
    if report.uncounted:
        if strict:
            raise UncountedError(left_out(report.uncounted_reasons))
        warnings.warn(left_out(report.uncounted_reasons), UncountedWarning, stacklevel=2)
    return report


def parse_onnx_input(text: str) -> tuple[str | None, Shape, str | None]:
    """A name in a file may be any text, such as input.1 or images:0."""
    if not isinstance(text, str):
        raise InputError(f'inputs takes shapes as text, such as "1x3x224x224", not {text!r:.80}.')
    name, _, shape = text.rpartition("=")
    spec = parse_input(shape)
    return name.strip() or None, spec.shape, spec.dtype


def count_onnx(target: str, *, hardware: Hardware | str | None = None, **options: Any) -> Report:
    """Takes the keywords of `count_target`, and refuses those that need a live model."""
    own = {
        name: options.pop(name) for name in ("inputs", "batch", "seq", "size", "attention", "strict") if name in options
    }
    if options.get("is_timed"):
        raise InputError(f"{target} is an ONNX file, which flopwatch does not run. {_CURE}, or leave out --time.")
    options["weight_free"] = options.get("weight_free") is False
    options["accumulate"] = options.get("accumulate", 1) != 1
    refuse_flags(target, **options)
    device = None if hardware is None else resolve(hardware)
    return replace(read_onnx(target, **own), hardware=device)
