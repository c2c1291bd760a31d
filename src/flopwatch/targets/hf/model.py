"""Builds the Transformers model that a config.json describes, with the changes of `--set`. No weights are fetched."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from flopwatch.errors import InputError, did_you_mean
from flopwatch.targets.building import build, import_extra
from flopwatch.targets.failures import summary_of
from flopwatch.targets.hf import config_file
from flopwatch.targets.hf.inputs import hf_inputs
from flopwatch.targets.notation import unknown_setting
from flopwatch.targets.target import Request, Target

transformers = import_extra("transformers", "hf")
# Release 5 changed the spelling.
_CONFIG = getattr(transformers, "PreTrainedConfig", None) or transformers.PretrainedConfig
_OLDEST = (4, 57)

_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}
"""For a config that names no architecture, in order of preference."""

_LOAD_OPTIONS = (
    "architectures",
    "attn_implementation",
    "experts_implementation",
    "num_labels",
    "dtype",
    "quantization_config",
)


def load(source: str, fields: dict[str, Any], request: Request) -> Target:
    name = f"hf:{source}"
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise InputError(
            f"{name} needs Transformers 4.57 or newer, and this is {transformers.__version__}. Upgrade it, or build "
            "the model in Python and name that (file.py:name)."
        )
    local = Path(os.path.expanduser(source))
    origin = str(local if local.is_dir() else local.parent) if os.path.exists(local) else source.partition("@")[0]
    config = _make_config(name, origin, fields, request.settings, request.trust_remote_code)
    # Not from the config, which in release 4 may answer with its text model's.
    named = next(iter(fields.get("architectures") or ()), None)
    notes = _make_repeatable(config, request)
    # Taken out, or PEFT would look for the layers of the method's own library.
    stated = [vars(section).pop("quantization_config", None) for section in list(_sections(config))]
    construct = partial(_construct, _constructor(name, config, named, request), config, _dtype(config, request))
    model = build(name, construct, request)
    has_attention = any("Attention" in type(module).__name__ for module in model.modules())
    if has_attention and getattr(config.get_text_config(), "_attn_implementation", None) == "eager":
        notes.append("Attention is written out as matmuls (Transformers' eager implementation), not fused.")
    return Target(
        model=model,
        make_inputs=partial(hf_inputs, model),
        weight_free=request.weight_free is not False,
        notes=tuple(notes),
        quantization=next(filter(None, stated), None),
    )


def _construct(constructor: Any, config: Any, dtype: torch.dtype) -> Any:
    default = torch.get_default_dtype()
    try:
        return constructor(config, dtype=dtype)
    finally:
        torch.set_default_dtype(default)  # Release 4 leaves the model's in place if a constructor fails.


def _dtype(config: Any, request: Request) -> torch.dtype:
    """The requested dtype, or else the one that the checkpoint was saved in."""
    saved = (getattr(section, "dtype", None) for section in (config, config.get_text_config()))
    usable = (dtype for dtype in saved if isinstance(dtype, torch.dtype) and dtype.itemsize > 1)
    return request.dtype or next(usable, torch.float32)


def _make_repeatable(config: Any, request: Request) -> list[str]:
    """Turn off what would fetch weights, or skip layers at random. Returns notes for the report."""
    notes = []
    chosen = {key.rpartition(".")[2] for key in request.settings}
    for section in _sections(config):
        if getattr(section, "use_pretrained_backbone", False):
            section.use_pretrained_backbone = False
        for key in [key for key, rate in vars(section).items() if key.endswith("layerdrop") and rate]:
            if request.train and key not in chosen:
                setattr(section, key, 0.0)
                notes = ["LayerDrop is off, so every layer is counted."]
    return notes


def _constructor(name: str, config: Any, named: str | None, request: Request) -> Any:
    remote = [auto for auto in getattr(config, "auto_map", None) or () if auto.startswith("AutoModel")]
    if remote and request.trust_remote_code:
        auto = next((auto for auto in remote if config.auto_map[auto].endswith(f".{named}")), remote[-1])
        return partial(getattr(transformers, auto).from_config, trust_remote_code=True)

    model_class: Any = getattr(transformers, str(named), None)
    if hasattr(model_class, "_from_config"):
        return model_class._from_config  # What the Auto classes call, which cannot be told the exact class.
    if remote and named:
        raise _needs_remote_code(name)
    auto = next((auto for auto, table in _AUTO_CLASSES.items() if type(config) in getattr(transformers, table)), None)
    # Old checkpoints name classes that have since been renamed, always after their head.
    renamed = named is None or "LMHead" in named
    if auto is None or not renamed:
        hint = did_you_mean(str(named), dir(transformers)) if named else ""
        raise InputError(
            f"Transformers {transformers.__version__} does not know the architecture {named or config.model_type!r}."
            f"{hint} Choose one with --set architectures=CLASS, or if it is new: pip install -U transformers"
        )
    return partial(getattr(transformers, auto).from_config, trust_remote_code=False)


def _make_config(name: str, origin: str, fields: dict[str, Any], settings: Mapping[str, Any], trusted: bool) -> Any:
    """Puts the settings into `fields`. `origin` is the hub id or folder that remote code would come from."""
    config_file.check_types(name, {**fields, **dict.fromkeys(settings)})  # A setting may mend any field.
    config_class = _config_class(name, origin, fields, trusted)
    try:
        # Settings go into the fields, not onto a finished config, so that derived sizes follow them.
        for key, value in settings.items():
            _apply(fields, config_class, key, value, name)
        config_file.check_types(name, fields)
        config_file.check_sizes(name, fields)
        # Release 4 overwrites this field with the keyword argument.
        attention = {key: fields[key] for key in fields.keys() & {"attn_implementation"}}
        return config_class.from_dict(fields, name_or_path=origin, **attention)
    except InputError:
        raise
    except Exception as error:
        cure = "Check the values of --set." if settings else "Repair that field, or override it with --set."
        raise InputError(f"The config of {name} is not valid: {summary_of(error)}. {cure}") from error


def _sections(config: Any) -> Iterator[Any]:
    """A configuration and those nested in it, such as a vision tower's."""
    yield config
    for value in vars(config).values():
        if isinstance(value, _CONFIG):
            yield from _sections(value)


def _needs_remote_code(name: str) -> InputError:
    return InputError(
        f"{name} needs Python code from its own repository. Read that code, and if you trust it add "
        "--trust-remote-code."
    )


def _config_class(name: str, origin: str, fields: dict[str, Any], trusted: bool) -> Any:
    model_type = fields.get("model_type")
    remote = fields["auto_map"].get("AutoConfig") if isinstance(fields.get("auto_map"), dict) else None
    if remote and trusted:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        try:
            return get_class_from_dynamic_module(remote, origin)
        except (OSError, ImportError) as error:
            raise InputError(f"Cannot load the code of {name}: {summary_of(error)}.") from error
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if remote:
        raise _needs_remote_code(name)
    if "pretrained_cfg" in fields and "architecture" in fields:
        raise InputError(f"{name} is a timm model. Write timm:{fields['architecture']}")
    if not isinstance(model_type, str):
        raise InputError(
            f'The config of {name} has no "model_type", so it is no Transformers config. '
            "Add one, or build the model in Python and name that (file.py:name)."
        )
    raise InputError(
        f"Transformers {transformers.__version__} does not know the architecture {model_type!r}."
        f"{did_you_mean(model_type, transformers.CONFIG_MAPPING.keys())} If it is new: pip install -U transformers"
    )


def _apply(fields: dict[str, Any], config_class: Any, key: str, value: Any, name: str) -> None:
    """Set one field. A dotted key reaches into a nested config or dictionary."""
    head, _, rest = key.partition(".")
    aliases = config_class.attribute_map
    head = aliases.get(head, head)
    known = {*fields, *aliases, *inspect.signature(config_class).parameters, *_LOAD_OPTIONS}
    if head not in known:
        nested = [f"{part}.{head}" for part, inner in fields.items() if isinstance(inner, dict) and head in inner]
        if nested:
            raise InputError(f"--set {key}: {name} keeps that in a nested config. Set {' or '.join(nested)}.")
        raise unknown_setting(key, f"the config of {name}", sorted(known))
    if rest:
        inner = fields[head] = fields.get(head) or {}
        if not isinstance(inner, dict):
            raise InputError(f"--set {key}: {head} has no fields of its own. Set {head} itself.")
        if inner_class := _nested_class(config_class, head, inner):
            _apply(inner, inner_class, rest, value, name)
        else:
            inner[rest] = value
        return
    config_file.check_sizes(name, {head: value})
    if config_file.LAYERS.search(head) and isinstance(value, int):
        _fit_per_layer_lists(fields, fields.get(head), value)
    for alias in [alias for alias, real in aliases.items() if real == head]:
        fields.pop(alias, None)
    if head == "num_labels":
        fields.update(id2label=None, label2id=None)
    fields[head] = [value] if head == "architectures" and isinstance(value, str) else value


def _nested_class(config_class: Any, key: str, fields: dict[str, Any]) -> Any:
    """The class of a nested config; None for a plain dictionary, or if its fields do not say."""
    if fields.get("model_type") in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[fields["model_type"]]
    declared = getattr(config_class, "sub_configs", {}).get(key)
    return declared if hasattr(declared, "attribute_map") else None


def _fit_per_layer_lists(fields: dict[str, Any], old_layers: object, layers: int) -> None:
    """Lists such as `layer_types` have an entry for each layer."""
    for key, value in fields.items():
        if "layer" in key and isinstance(value, list) and len(value) == old_layers:
            fields[key] = list(islice(cycle(value), layers))
