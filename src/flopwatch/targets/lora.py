"""Freezes a model and gives it PEFT's LoRA adapters. Modules keep their paths."""

from __future__ import annotations

import re
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from flopwatch.errors import InputError, did_you_mean
from flopwatch.targets.building import import_extra
from flopwatch.targets.failures import summary_of
from flopwatch.targets.linear_layers import Layers, is_linear, keep_layers_called, listed
from flopwatch.targets.target import Request, Target, check_room

_ALL = "all-linear"
_PATTERNS = "A pattern is read as a regular expression for the whole path, such as '.*_proj'."
_EXPERTS = (
    "LoRA also adapts the fused experts, as PEFT does: each call adds the adapters to a copy of all their weights. "
    "To adapt only attention, name its layers with --lora-targets."
)


def add_adapters(target: Target, request: Request, layers: Layers) -> Target:
    model: Any = target.model
    peft = import_extra("peft", "recipes", "--lora")
    if any(isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer) for module in model.modules()):
        raise InputError("This model has PEFT's adapters already. Leave --lora out.")
    names = [name for name in request.lora_targets if name != _ALL]
    if _ALL in request.lora_targets and names:
        raise InputError(f"--lora-targets {_ALL} stands alone. Leave out either it or {', '.join(names)}.")
    refused = [] if names else [path for path in layers.body if _is_refused(peft, model, path)]
    choice = _named(names) if names else _every_layer(model, layers, refused)
    _inject(peft, model, request.lora, choice)
    keep_layers_called(model)

    wrappers = {path: each for path, each in model.named_modules() if isinstance(each, peft.tuners.lora.LoraLayer)}
    for name in names:  # PEFT is content if any one name matches.
        if not _matches(name, wrappers) and not any(hasattr(each, "parameter_name") for each in wrappers.values()):
            raise _no_such_layer(model, name)
    notes = [_EXPERTS] if any(getattr(each, "num_experts", 1) > 1 for each in wrappers.values()) else []
    in_attention = {f"{path}.out_proj" for path, each in wrappers.items() if hasattr(each.base_layer, "out_proj")}
    if idle := [path for path in layers.bypassed if path not in in_attention and (path in wrappers or not names)]:
        notes.append(f"LoRA cannot train {listed(idle)}: the model reads their weights and never calls them.")
    if refused:
        notes.append(f"LoRA leaves out {listed(refused)}, which PEFT does not adapt in a model of this kind.")
    return target.after(
        f"LoRA of rank {request.lora} on {', '.join(names) or 'every linear layer but the head'}", *notes
    )


def _is_refused(peft: Any, model: nn.Module, path: str) -> bool:
    """Mamba's fused kernels read some weights themselves. PEFT would say so only when it has changed other layers."""
    check = getattr(peft.tuners.tuners_utils, "_check_lora_target_modules_mamba", None)
    try:
        if check is not None:
            check(SimpleNamespace(peft_type=peft.PeftType.LORA), model, path.rpartition(".")[2])
    except ValueError:
        return True
    return False


def _every_layer(model: nn.Module, layers: Layers, refused: list[str]) -> dict[str, Any]:
    """torch's attention layer never calls its projections, so PEFT adapts it as a whole."""
    attention = [
        path
        for path, module in model.named_modules()
        if path and isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None
    ]
    if not layers.body and not attention:
        but = f" but its head ({listed(layers.heads)})" if layers.heads else ""
        raise InputError(
            f"--lora adapts linear layers, and this model has none{but}. Name others, such as convolutions, with "
            "--lora-targets, or leave --lora out."
        )
    if attention:
        return {"target_modules": [*layers.body, *attention]}
    # By this word PEFT also finds the experts that Transformers has fused.
    left_out = "|".join(map(re.escape, [*layers.heads, *layers.bypassed, *refused]))
    return {"target_modules": _ALL, "exclude_modules": left_out or None}


def _named(names: list[str]) -> dict[str, Any]:
    if not any(map(_is_pattern, names)):
        return {"target_modules": names}
    if len(names) > 1:
        raise InputError(f"--lora-targets takes either names of layers or one pattern. {_PATTERNS}")
    try:
        re.compile(names[0])
    except re.error as error:
        raise InputError(f"--lora-targets {names[0]!r:.80} is not valid ({error.msg}). {_PATTERNS}") from None
    return {"target_modules": names[0]}


def _is_pattern(name: str) -> bool:
    return not re.fullmatch(r"[\w.]+", name)


def _matches(name: str, paths: dict[str, Any]) -> bool:
    return _is_pattern(name) or any(f".{path}".endswith(f".{name}") for path in paths)


def _no_such_layer(model: nn.Module, name: str) -> InputError:
    linear = (path for path, each in model.named_modules() if is_linear(each) and ".lora_" not in path)
    known = list(dict.fromkeys(path.removesuffix(".base_layer").rpartition(".")[2] for path in linear))
    hint = did_you_mean(name, known) or (f" Its linear layers are {', '.join(known[:12])}." if known else "")
    pattern = f" {_PATTERNS}" if _is_pattern(name) else ""
    return InputError(f"--lora-targets: the model has no layer named {name!r}.{pattern}{hint}")


def _inject(peft: Any, model: Any, rank: int | None, choice: dict[str, Any]) -> None:
    modes = {module: module.training for module in model.modules()}
    on_meta = any(weight.is_meta for weight in model.parameters())
    if not on_meta:
        widths = sum(sum(weight.shape) for weight in model.parameters() if weight.ndim == 2)
        check_room(4 * (rank or 0) * widths, f"LoRA of rank {rank:,}", "Lower --lora, or count it weight-free.")
    config = peft.LoraConfig(r=rank, **choice)
    try:
        with warnings.catch_warnings(), torch.device("meta") if on_meta else nullcontext():
            warnings.simplefilter("ignore")  # They concern saving and merging adapters.
            peft.inject_adapter_in_model(config, model)
    except (ValueError, TypeError, RuntimeError) as error:
        names = choice["target_modules"]
        if names != _ALL and "not found" in str(error):
            raise _no_such_layer(model, names if isinstance(names, str) else names[0]) from None
        if refused := re.search(r"Module '(\w+)' is incompatible", str(error)):
            raise InputError(
                f"PEFT does not adapt {refused[1]} in a model of this kind. Name other layers with --lora-targets."
            ) from None
        cause = "one of them is no layer that it supports" if "not supported" in str(error) else summary_of(error)
        raise InputError(f"PEFT cannot adapt these layers: {cause}. Check --lora and --lora-targets.") from error
    peft.tuners.tuners_utils.cast_adapter_dtype(model, "default")  # As `get_peft_model` does.
    for module in model.modules():
        module.training = modes.get(module, model.training)
