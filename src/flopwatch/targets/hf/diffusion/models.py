"""Builds the diffusers model that a config.json describes, with the changes of `--set`. No weights are fetched."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from flopwatch.errors import InputError, did_you_mean
from flopwatch.targets.building import build, import_extra
from flopwatch.targets.failures import summary_of
from flopwatch.targets.hf import config_file
from flopwatch.targets.hf.diffusion.inputs import FACTOR, diffusion_inputs, vae_factor
from flopwatch.targets.notation import unknown_setting
from flopwatch.targets.target import Request, Target

diffusers = import_extra("diffusers", "diffusers")

_QUANTIZED = "The config's quantization is left out. MACs are the same; for its memory, give --quantize."


def load(source: str, fields: dict[str, Any], request: Request) -> Target:
    name, settings = f"hf:{source}", dict(request.settings)
    factor = settings.pop(FACTOR, None)
    if factor is not None and (type(factor) is not int or factor < 1):
        raise InputError(f"--set {FACTOR} takes a whole number of 1 or more, such as 8, not {factor!r:.60}.")
    model = build_model(name, class_named(fields["_class_name"], "ModelMixin", name), fields, settings, request)
    if factor is None and (vae := config_file.beside(source, "../vae/config.json")):
        factor = vae_factor(config_file.read(vae, f"the VAE beside {name}"))
    return Target(
        model=model,
        make_inputs=partial(diffusion_inputs, model, factor),
        weight_free=request.weight_free is not False,
        notes=(_QUANTIZED,) if fields.get("quantization_config") and request.quantize is None else (),
    )


def class_named(wanted: object, base: str, name: str, module: Any = diffusers) -> Any:
    """One of diffusers' own classes. A config cannot name any other code."""
    try:
        found = getattr(module, wanted, None) if isinstance(wanted, str) else None
    except (ImportError, RuntimeError) as error:
        raise InputError(f"Cannot import {wanted} for {name}: {summary_of(error)}. Upgrade diffusers.") from error
    if missing := getattr(found, "_backends", None):  # diffusers' placeholder for a class that it cannot import.
        raise InputError(f"{wanted} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")
    if not isinstance(found, type):
        raise InputError(
            f"diffusers {diffusers.__version__} does not know the class {wanted!r:.80} of {name}."
            f"{did_you_mean(str(wanted), dir(module))} If it is new: pip install -U diffusers"
        )
    if not issubclass(found, getattr(diffusers, base)):
        raise InputError(f"{name} names {wanted}, which is no {base}. Name a model's or a pipeline's folder.")
    return found


def with_settings(name: str, kind: Any, fields: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    known = [key for key in inspect.signature(kind.__init__).parameters if key != "self"]
    for key in settings:
        if key not in known:
            raise unknown_setting(key, f"the config of {name}", sorted(known))
    fields = {key: value for key, value in {**fields, **settings}.items() if key != "quantization_config"}
    # These would be put back to their defaults.
    fields["_use_default_values"] = [key for key in fields.get("_use_default_values") or () if key not in settings]
    config_file.check_sizes(name, fields)
    return fields


def build_model(name: str, kind: Any, fields: dict[str, Any], settings: Mapping[str, Any], request: Request) -> Any:
    fields = with_settings(name, kind, fields, settings)
    return build(name, partial(_construct, kind, fields, request.dtype or torch.float32), request)


def _construct(kind: Any, fields: dict[str, Any], dtype: torch.dtype) -> Any:
    """With the dtypes that `from_pretrained` gives, which keeps some layers in float32."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        model = kind.from_config(dict(fields))
    finally:
        torch.set_default_dtype(default)
    kept = set(getattr(model, "_keep_in_fp32_modules", None) or ()) if dtype.itemsize < 4 else set()
    for path, weight in model.named_parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(torch.float32 if kept.intersection(path.split(".")) else dtype)
    return model
