"""Finds the loader that a target's name calls for, applies what all targets share, and measures the model.

Failures are told as the user needs to hear them.
"""

from __future__ import annotations

import logging
import os
import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flopwatch.errors import FlopwatchError, InputError, did_you_mean
from flopwatch.files import check_name, check_outputs
from flopwatch.overriding import overriding
from flopwatch.report import paths
from flopwatch.report.report import Report, with_notes
from flopwatch.state.walker import tensors_of
from flopwatch.targets.examples import EXAMPLES
from flopwatch.targets.failures import failing_module, is_misfit, is_own_fault, summary_of
from flopwatch.targets.hf.inputs import positions_of
from flopwatch.targets.modes import set_mode
from flopwatch.targets.notation import PAST_POSITIONS
from flopwatch.targets.onnx_file import refuse_onnx
from flopwatch.targets.preparing import check_recipe, prepare
from flopwatch.targets.quantization.applying import PASSED_OVER
from flopwatch.targets.quantization.config_formats import FROM_CONFIG
from flopwatch.targets.resolution import size_refusal
from flopwatch.targets.target import Inputs, Request, Target, map_inputs, shape_text
from flopwatch.targets.user_models import is_transformers_model, load_code, load_file
from flopwatch.torch_internals import error_texts
from flopwatch.weight_free.errors import NeedsRealRunError

Measure = Callable[[Target, Inputs], Report]

_MOST_PARAMS_UNASKED = 10**9
"""The largest model that gets a real run when nobody asked for one."""

_SHOWN_TOWERS = 6

LIBRARIES = {
    "example": "examples:load",
    "torchvision": "vision:load_torchvision",
    "timm": "vision:load_timm",
    "hf": "hf.loading:load",
}
"""Each prefix, and the function of this package that builds its models."""

_FORMS = "example:gpt, torchvision:NAME, timm:NAME, hf:ID, file.py:name, package.module:name or a model file"


def measure_target(name: str, request: Request, measure: Measure) -> Report:
    with built_target(name, request) as target:
        return measure_built(name, target, request, measure)


@contextmanager
def built_target(name: str, request: Request) -> Iterator[Target]:
    """The model with its recipe applied, to be measured at any number of sizes."""
    refuse_onnx(name)
    with ExitStack() as undo:
        if is_library(name):
            undo.enter_context(_without_advice())
        elif request.quantize == "int8":  # It warns of a cast in each call of each layer.
            undo.enter_context(overriding(vars(logging.getLogger("bitsandbytes.autograd._functions")), disabled=True))
        check_recipe(request)
        target = load_target(name, request)
        if request.mode is not None or not is_library(name):
            target = set_mode(target, request.mode, undo)
        with _without_advice():
            target = prepare(target, request)
        yield target


@contextmanager
def _without_advice() -> Iterator[None]:
    """A library's advice on loading and running its models is not for someone who only named one."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def measure_built(name: str, target: Target, request: Request, measure: Measure) -> Report:
    """`request` may differ from the one that built the target in its inputs and their sizes."""
    inputs = target.make_inputs(replace(request, weight_free=target.weight_free))
    if request.device is not None:
        inputs = map_inputs(inputs, lambda tensor: tensor.to(request.device))
    check_outputs()  # The code that built the model may have read one.
    try:
        report = measure(target, inputs)
    except NeedsRealRunError:
        if not _may_run_for_real(name, target, request):
            raise
        report = measure_target(name, replace(request, weight_free=False), measure)
        return with_notes(report, "This model reads values that depend on its weights, so it ran with random ones.")
    except FlopwatchError:
        raise
    except Exception as error:
        if _needs_two_samples(error, target, request):
            report = measure_target(name, replace(request, batch=2), measure)
            return with_notes(report, "The batch is 2, since this model's batch norm cannot train on one sample.")
        if _has_its_configs_format(target):
            report = measure_target(name, replace(request, quantize="none"), measure)
            return with_notes(report, PASSED_OVER.format(f"the model cannot run with it ({summary_of(error)})"))
        cause = _with_its_message(error, target, inputs)
        if _is_bad_input(cause, target, request):
            text = _explanation(cause, name, target, inputs, request)
            is_misfitting = is_library(name) and not error_texts.is_out_of_memory(cause)
            fixed = size_refusal(text, target, inputs, request, partial(load_target, name)) if is_misfitting else None
            raise fixed or InputError(text) from error
        raise
    kind, _, step = report.run.recipe.partition("; ")
    recipe = "; ".join(filter(None, [kind, *target.recipe, step]))
    samples, tokens = (size and size * request.accumulate for size in (inputs.samples, inputs.tokens))
    run = replace(report.run, model=name, recipe=recipe, samples=samples or report.run.samples)
    notes = [*target.notes, *inputs.notes, *_idle_towers(report, inputs.towers)]
    notes += _past_positions(target, inputs, request)
    if target.is_quantized and request.lora is None:  # The flags of the weights beside the quantized ones mean nothing.
        report = replace(report, modules=tuple(each._replace(trainable_params=0) for each in report.modules))
    return with_notes(replace(report, run=replace(run, tokens=run.tokens or tokens)), *notes)


def positions_in(model: Any) -> int | None:
    """The most tokens that a model has positions for. None if it names no limit."""
    return positions_of(model.config) if is_transformers_model(model) else None


def _past_positions(target: Target, inputs: Inputs, request: Request) -> list[str]:
    """A note, since rotary and relative positions run at any length."""
    if (positions := positions_in(target.model)) is None:
        return []
    given = [*inputs.args[:1], *(value for key, value in inputs.kwargs.items() if key.endswith("input_ids"))]
    lengths = [ids.shape[-1] for ids in tensors_of(given) if ids.ndim > 1 and not ids.is_floating_point()]
    return [PAST_POSITIONS.format(positions)] if max(lengths, default=0) + request.spare_positions > positions else []


def _idle_towers(report: Report, towers: tuple[str, ...]) -> list[str]:
    """A note, if any did no work."""
    busy = {path for module in {row.module for row in report.rows} for path in paths.lineage(module)}
    idle = set(towers) - busy
    outermost = [tower for tower in towers if idle.intersection(paths.lineage(tower)) == {tower}]
    if not outermost:
        return []
    listed = ", ".join(outermost[:_SHOWN_TOWERS]) + (" and more" if outermost[_SHOWN_TOWERS:] else "")
    return [f"These parts got no input in this step and did not run, so only their parameters are counted: {listed}."]


def _may_run_for_real(name: str, target: Target, request: Request) -> bool:
    if request.weight_free is not None or not is_library(name) or not isinstance(target.model, torch.nn.Module):
        return False
    return sum(weight.numel() for weight in target.model.parameters()) <= _MOST_PARAMS_UNASKED


def _has_its_configs_format(target: Target) -> bool:
    return any(words.endswith(FROM_CONFIG) for words in target.recipe)


def _needs_two_samples(error: Exception, target: Target, request: Request) -> bool:
    is_default = not target.users_code and not request.inputs and request.batch is None
    return is_default and error_texts.batch_norm_needs_more_samples(error)


def _with_its_message(error: Exception, target: Target, inputs: Inputs) -> Exception:
    """TorchScript loses the message of an error that passed through the counter. A plain call shows it."""
    if error_texts.torchscript_lost_message(error):
        try:
            with torch.no_grad():
                target.model(*inputs.args, **inputs.kwargs)
        except Exception as plain:
            return plain
    return error


def _is_bad_input(error: Exception, target: Target, request: Request) -> bool:
    if error_texts.is_out_of_memory(error):
        return True
    if target.users_code:
        return bool(request.inputs or request.batch or request.seq or request.size) and is_misfit(error)
    # A library's model is not the user's to debug: if it fails, it was given something that it cannot take.
    return is_misfit(error) or (failing_module(error, target.model) is not None and not is_own_fault(error))


def _explanation(error: Exception, name: str, target: Target, inputs: Inputs, request: Request) -> str:
    if error_texts.is_out_of_memory(error):
        return f"{name} ran out of memory. Choose smaller inputs, or use `flopwatch count --weight-free`."
    labelled = [*(("", value) for value in inputs.args), *((f"{key}=", value) for key, value in inputs.kwargs.items())]
    shapes = [
        f"{label}{shape_text(tensor.shape)}:{str(tensor.dtype).removeprefix('torch.')}"
        for label, value in labelled
        for tensor in tensors_of(value)
    ]
    module = failing_module(error, target.model)
    chosen = {"--input": request.inputs, "--seq": request.seq, "--size": request.size, "--batch": request.batch}
    flags = [flag for flag, value in {**chosen, "--set": request.settings, "--dtype": request.dtype}.items() if value]
    cure = f"Check {' and '.join(flags)}." if flags else "Give fitting shapes with --input."
    if isinstance(error, IndexError) and module and "Embedding" in module:
        cure = f"The sequence may be longer than the model has positions for. {cure}"
    place = f"in {module}, " if module else ""
    cause = summary_of(error)
    # What went wrong in making the inputs may be why they do not fit.
    notes = [inputs.hint] if inputs.hint else inputs.notes
    advice = " ".join([*(note for note in notes if cause not in note), cure])
    return f"{name} cannot run on {', '.join(shapes[:4]) or 'no inputs'}: {place}{cause}. {advice}"


def load_target(name: str, request: Request) -> Target:
    """The model that a name such as "torchvision:resnet50" stands for, in the requested dtype and on its device."""
    target = _load(name, request)
    if request.steps is not None and target.count_steps is None:
        raise InputError(f"--steps is for a diffusers pipeline, and {name} is none. Leave it out.")
    if isinstance(target.model, torch.nn.Module):
        if request.dtype is not None and not name.startswith("hf:"):  # Transformers keeps some weights in float32.
            _cast(target.model, request.dtype)
        if request.device is not None:
            target.model.to(request.device)
    return target


def is_library(name: str) -> bool:
    return name.startswith(tuple(f"{prefix}:" for prefix in LIBRARIES))


def _load(name: str, request: Request) -> Target:
    if is_library(name):
        prefix, _, rest = name.partition(":")
        if not rest:
            raise InputError(f"Give a model's name after {name!r}, as in torchvision:resnet50 or hf:OWNER/MODEL.")
        load: Callable[[str, Request], Target] = pkgutil.resolve_name(f"flopwatch.targets.{LIBRARIES[prefix]}")
        return load(rest, request)

    check_name(name, "read")
    path = os.path.expanduser(name)
    if name.endswith(".py"):
        return load_code(name, "", request)
    if os.path.isfile(os.path.join(path, "config.json")) or (os.path.isfile(path) and name.endswith("config.json")):
        raise InputError(f"{name} is a Hugging Face configuration. Write hf:{name}")
    if os.path.isfile(path):
        return load_file(path, request)
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") or (re.fullmatch(r"\w+(\.\w+)*", place) and re.fullmatch(r"[\w.]*", attribute)):
        return load_code(place, attribute, request, _library_hint(name))
    if os.path.splitext(name)[1] in (".pt", ".pt2", ".pth", ".ts", ".jit"):
        raise InputError(f"There is no file {name}. Check the path.")
    raise InputError(f"Unknown target {name!r}.{_library_hint(name) or f' A target is {_FORMS}.'}")


def _library_hint(name: str) -> str:
    """A "did you mean" for a library's model whose prefix is misspelt or missing."""
    prefix, colon, rest = name.partition(":")
    if colon:
        if prefix.lower() in ("huggingface", "transformers"):
            return f" Did you mean 'hf:{rest}'?"
        near = next((library for library in LIBRARIES if did_you_mean(prefix.lower(), [library])), None)
        return f" Did you mean '{near}:{rest}'?" if near else ""
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not os.path.exists(name):
        return f" Did you mean 'hf:{name}'?"
    if name in EXAMPLES:
        return f" Did you mean 'example:{name}'?"
    if re.fullmatch(r"\w[\w.-]*", name) and not os.path.exists(name):
        return f" Did you mean 'torchvision:{name}', 'timm:{name}' or 'hf:{name}'?"
    return ""


def _cast(model: torch.nn.Module, dtype: torch.dtype) -> None:
    # `model.to(dtype)` would drop the imaginary part of complex buffers.
    method = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float64: "double"}.get(dtype, "float")
    getattr(torch.nn.Module, method)(model)  # A ScriptModule hides some of these methods, though they work on it.
