"""Builds a diffusers pipeline from its config files, as a module whose forward is the pipeline's own `__call__`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from flopwatch.capture import Observer, Options
from flopwatch.counting.count import count_with
from flopwatch.counting.declare import declare
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.render import units
from flopwatch.report.call import Cost
from flopwatch.report.records import ModuleRecord
from flopwatch.report.report import Report, with_notes
from flopwatch.state.walker import tensors_of
from flopwatch.targets.failures import is_own_fault, summary_of
from flopwatch.targets.hf import config_file
from flopwatch.targets.hf.diffusion.inputs import vae_factor
from flopwatch.targets.hf.diffusion.models import build_model, class_named, diffusers, with_settings
from flopwatch.targets.hf.diffusion.repeats import Repeats
from flopwatch.targets.hf.diffusion.tokenizer import PROMPT_TOKENS, Tokenizer
from flopwatch.targets.notation import PIPELINE_CALL, unknown_setting
from flopwatch.targets.target import Inputs, Request, Target, shape_text

CHECKED = (
    *("StableDiffusionPipeline", "StableDiffusionXLPipeline", "StableDiffusion3Pipeline", "FluxPipeline"),
    *("DiTPipeline", "PixArtSigmaPipeline"),
)
"""Tests hold these to real runs with real tokenizers."""

_LEFT_OUT = ("safety_checker", "feature_extractor", "watermarker")
_FLAGS = {"num_inference_steps": "--steps", "height": "--size", "width": "--size", "max_sequence_length": "--seq"}
_OURS = ("self", "prompt", "class_labels", "batch_size", "output_type", "return_dict")
_MOST_STEPS = 10_000
_PROMPT = "Each prompt, a negative one too, is assumed to have {} tokens before it is cut or padded."
_SCHEDULE = "The scheduler's table of noise levels, which has no product, is taken to be free."
_ALONE = "Count its parts one at a time, as in hf:FOLDER/unet or hf:OWNER/MODEL/transformer."


class Pipeline(nn.Module):
    """Its children are the pipeline's models."""

    def __init__(self, pipeline: Any, components: Mapping[str, Any]) -> None:
        super().__init__()
        self.pipeline = pipeline
        self.kind = type(pipeline).__name__
        self.parameters_of_call = inspect.signature(pipeline.__call__).parameters
        self.tokenizers = [each for each in components.values() if isinstance(each, Tokenizer)]
        for name, component in components.items():
            if isinstance(component, nn.Module):
                self.add_module(name, component)

    def forward(self, **arguments: Any) -> Any:
        for tokenizer in self.tokenizers:
            tokenizer.prompt_tokens = _prompt_tokens(arguments)
        try:
            images = tensors_of(self.pipeline(**arguments), in_objects=True)
        except Exception as error:
            if isinstance(error, FlopwatchError) or is_own_fault(error):
                raise
            raise InputError(
                f"{self.kind} cannot run from a prompt with these settings: {summary_of(error)}. "
                f"Check --size, --steps, --seq and --set. Or else: {_ALONE}"
            ) from error
        asked = arguments.get("height"), arguments.get("width")
        for image in images:
            if None not in asked and image.dim() >= 4 and image.shape[-2:] != asked:
                made = shape_text(image.shape[-2:])
                raise InputError(f"{self.kind} rounds {asked[0]}x{asked[1]} to {made}. Give --size {made}.")
        return images


def load(source: str, index: dict[str, Any], request: Request) -> Target:
    name = f"hf:{source}"
    if request.train or request.inputs:
        refused = "cannot be trained" if request.train else "makes its own inputs, and takes no --input"
        raise InputError(f"{name} is a pipeline, which {refused}. {_ALONE}")
    kind = class_named(index["_class_name"], "DiffusionPipeline", name)
    wanted = dict(list(inspect.signature(kind.__init__).parameters.items())[1:])
    listed = {key: entry for key, entry in index.items() if key in wanted and _is_component(entry)}
    arguments, settings = _split_settings(name, kind, listed, request.settings)
    left_out = [key for key in listed if key in _LEFT_OUT]
    components = {
        key: _component(source, key, entry, settings[key], request)
        for key, entry in listed.items()
        if key not in left_out
    }
    absent = {key: None for key, each in wanted.items() if each.default is each.empty and "VAR" not in each.kind.name}
    plain = {key: value for key, value in index.items() if key in wanted and key not in listed and value != [None] * 2}
    try:
        pipeline = kind(**{**absent, **plain, **components})
    except Exception as error:
        raise InputError(f"Cannot build {name}: {summary_of(error)}. Check its {config_file.INDEX}.") from error
    pipeline.set_progress_bar_config(disable=True)
    model = Pipeline(pipeline, components).eval()
    notes = [f"Left out, with any parameters: {', '.join(left_out)}."] if left_out else []
    notes += [_SCHEDULE] if "scheduler" in components else []
    if kind.__name__ not in CHECKED:
        notes.append(
            f"This follows the code of {kind.__name__}, but flopwatch has not been checked against a real run of that "
            "class. Work that depends on the prompt's own tokens may differ."
        )
    return Target(
        model=model,
        make_inputs=partial(_inputs, model, arguments),
        weight_free=request.weight_free is not False,
        notes=tuple(notes),
        count_steps=_count,
    )


def _is_component(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(each, str) for each in entry)


def _split_settings(
    name: str, kind: Any, components: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The arguments of the call, and the changes to each component's config."""
    known = [key for key in inspect.signature(kind.__call__).parameters if key not in _OURS]
    arguments: dict[str, Any] = {}
    changes: dict[str, dict[str, Any]] = {key: {} for key in components}
    for key, value in settings.items():
        head, _, rest = key.partition(".")
        if rest and head in changes:
            changes[head][rest] = value
        elif key in _FLAGS:
            raise InputError(f"--set {key}: give that with {_FLAGS[key]}.")
        elif key in known:
            arguments[key] = value
        else:
            error = unknown_setting(key, name, known)
            raise InputError(f"{error} For a part's config write PART.KEY, where PART is {', '.join(components)}.")
    return arguments, changes


def _component(source: str, key: str, entry: list[str], settings: dict[str, Any], request: Request) -> Any:
    library, kind = entry
    name = f"the {key} of hf:{source}"
    read = partial(_fields, source, key, name)
    if "Tokenizer" in kind:
        length = {**read("tokenizer_config.json"), **settings}.get("model_max_length")
        if not isinstance(length, int | float) or not 1 <= length < float("inf"):
            raise InputError(f"The config of {name} gives no length. Add --set {key}.model_max_length=N.")
        return Tokenizer(int(length))
    if library == "transformers" and not kind.endswith(("Processor", "Extractor")):
        from flopwatch.targets.hf import model

        part = replace(request, settings=settings, dtype=request.dtype or torch.float32, trust_remote_code=False)
        return model.load(f"{source}/{key}", {**read(config_file.CONFIG), "architectures": [kind]}, part).model
    if kind.endswith("Scheduler"):
        scheduler = class_named(kind, "SchedulerMixin", name)
        fields = with_settings(name, scheduler, read("scheduler_config.json"), settings)
        try:
            built = scheduler.from_config(fields)
        except Exception as error:
            raise InputError(f"Cannot build {name}: {summary_of(error)}. Check its configuration.") from error
        # Most work out their table of noise levels in NumPy, which would be listed as uncounted.
        built.set_timesteps = declare(Cost(), f"{kind}.set_timesteps")(built.set_timesteps)
        return built
    module = diffusers if library == "diffusers" else getattr(diffusers.pipelines, library, None)
    if module is None:
        raise InputError(f"Cannot build {name}, a {kind} of {library}, from a config. {_ALONE}")
    return build_model(name, class_named(kind, "ModelMixin", name, module), read(config_file.CONFIG), settings, request)


def _fields(source: str, key: str, name: str, file: str) -> dict[str, Any]:
    """The oldest pipelines keep all their files in one folder."""
    path = config_file.beside(source, f"{key}/{file}") or config_file.beside(source, file)
    if path is None:
        raise InputError(f"Cannot find {key}/{file} in hf:{source}. Fetch that file too; no weights are needed.")
    return config_file.read(path, name)


def _inputs(model: Pipeline, settings: Mapping[str, Any], request: Request) -> Inputs:
    takes, batch = model.parameters_of_call, request.batch or 1
    if (request.steps or 0) > _MOST_STEPS:
        raise InputError(f"--steps {request.steps:,} is past the limit of {_MOST_STEPS:,}. Lower it.")
    usual = _default_size(model)
    if request.size not in (None, usual) and "height" not in takes:
        raise InputError(
            f"{model.kind} makes images of one size, which its denoiser's config gives. Leave --size out, and "
            "change that with --set PART.sample_size=N."
        )
    height, width = request.size or (None, None)
    chosen = {"num_inference_steps": request.steps, "max_sequence_length": request.seq}
    for key, value in chosen.items():
        if value is not None and key not in takes:
            raise InputError(f"{model.kind} has no {key} to set. Leave {_FLAGS[key]} out.")
    ours = {"prompt": ["an image"] * batch, "class_labels": [0] * batch, "batch_size": batch, "output_type": "pt"}
    ours |= {**chosen, "height": height, "width": width}
    kwargs = {**{key: value for key, value in ours.items() if key in takes and value is not None}, **settings}
    samples = batch * (settings.get("num_images_per_prompt") or 1)
    size, steps = request.size or usual, request.steps or getattr(takes.get("num_inference_steps"), "default", None)
    what = f" for {shape_text(size)} pixels" if size else ""
    what += f" in {units.plural(steps, 'step')}" if isinstance(steps, int) else ""
    notes = [f"{PIPELINE_CALL} {model.kind}{what}, with its own defaults for all that was not set."]
    notes += [_PROMPT.format(_prompt_tokens(kwargs))] if model.tokenizers else []
    return Inputs(kwargs=kwargs, samples=samples, notes=tuple(notes), size=size)


def _prompt_tokens(arguments: Mapping[str, Any]) -> int:
    return min(PROMPT_TOKENS, arguments.get("max_sequence_length") or PROMPT_TOKENS)


def _default_size(model: Pipeline) -> tuple[int, int] | None:
    stated = [getattr(model.parameters_of_call.get(side), "default", None) for side in ("height", "width")]
    if isinstance(stated[0], int) and isinstance(stated[1], int):
        return stated[0], stated[1]
    pipeline = model.pipeline
    denoiser = getattr(model, "unet", None) or getattr(model, "transformer", None)
    side = getattr(pipeline, "default_sample_size", None) or getattr(denoiser, "config", {}).get("sample_size")
    vae = getattr(model, "vae", None) or getattr(model, "vqvae", None)
    factor = getattr(pipeline, "vae_scale_factor", None) or (vae_factor(vae.config) if vae else 1)
    return (side * factor, side * factor) if isinstance(side, int) and isinstance(factor, int) else None


def _count(model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], options: Options) -> Report:
    assert isinstance(model, Pipeline)
    repeated = {path: each for path, each in model.named_children() if isinstance(each, diffusers.ModelMixin)}
    return count_with(
        model, args, kwargs, options, observers=lambda: [Repeats(repeated, options), _Notes(model, kwargs)]
    )


class _Notes(Observer):
    """Says what the pipeline did. It finishes while the scheduler still has the run's timesteps."""

    def __init__(self, model: Pipeline, kwargs: Mapping[str, Any]) -> None:
        self.model = model
        self.call = {**{key: each.default for key, each in model.parameters_of_call.items()}, **kwargs}

    def finish(self, report: Report) -> Report:
        model, steps = self.model, self.call.get("num_inference_steps")
        scheduler = getattr(model.pipeline, "scheduler", None)
        turns = len(timesteps) if (timesteps := getattr(scheduler, "timesteps", None)) is not None else 0
        images = next(iter(report.modules[0].output_shapes), ())
        parts = [each for each in report.modules if each.path in dict(model.named_children())]
        notes = [_cost_of(report, part) for part in parts if report.module(part.path).macs]
        if turns and isinstance(steps, int) and turns != steps:
            notes.append(f"{type(scheduler).__name__} takes {turns:,} turns for {units.plural(steps, 'step')}.")
        denoisers = [each for each in parts if each.path.startswith(("unet", "transformer")) and each.input_shapes]
        if images and turns:
            seen = sum(each.calls * math.prod(each.input_shapes[0][:1]) for each in denoisers)
            notes += self._guidance(seen / images[0] / turns)
        if report.memory is not None:
            notes.append("The denoiser's memory is that of its first call, and nothing is offloaded.")
        inputs = [model.kind]
        inputs += [f"{shape_text(images[-2:])} pixels"] if len(images) >= 4 else []
        inputs += [f"output {shape_text(images)}"] if len(images) != 4 and images else []
        inputs += [units.plural(steps, "step")] if isinstance(steps, int) else []
        return with_notes(replace(report, run=replace(report.run, inputs=", ".join(inputs))), *notes)

    def _guidance(self, passes: float) -> list[str]:
        """`passes` is how often the denoiser saw an image in a turn."""
        switch = next((key for key in ("true_cfg_scale", "guidance_scale") if key in self.call), None)
        if switch is None or not passes:
            return []
        if passes <= 1:
            return ["There is no classifier-free guidance: the denoiser sees each image once in a step."]
        return [
            f"With classifier-free guidance the denoiser sees each image {passes:.3g} times in a step. "
            f"To turn that off: --set {switch}=1"
        ]


def _cost_of(report: Report, part: ModuleRecord) -> str:
    macs = report.module(part.path).macs
    if not part.calls:  # An autoencoder's `decode` is no call of the module.
        children = report.module(part.path).by_module(1).items()
        return f"{part.path}: {units.macs(macs)}, in {', '.join(name for name, each in children if each.macs)}."
    on = f" on {shape_text(part.input_shapes[0])}" if part.input_shapes else ""
    each = "" if part.calls == 1 else " each" if len(part.shaped_calls) < 2 else " on average"
    return f"{part.path}: {units.plural(part.calls, 'call')}{on}, {units.macs(macs / part.calls)}{each}."
