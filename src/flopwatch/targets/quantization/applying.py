"""Stores a model's weights as `--quantize` says, or else as its config does."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from flopwatch.capture import stored_beside
from flopwatch.errors import InputError
from flopwatch.hardware.precisions import has_dtype
from flopwatch.targets.linear_layers import Layers, is_transposed, keep_layers_called, listed
from flopwatch.targets.quantization.bitsandbytes_layers import Bitsandbytes, import_bitsandbytes
from flopwatch.targets.quantization.config_formats import config_plan, method_of
from flopwatch.targets.quantization.layer_names import LayerNames
from flopwatch.targets.quantization.named_formats import named_plan
from flopwatch.targets.quantization.plan import Matrix, Plan, UnfitError
from flopwatch.targets.quantization.weights import quantized
from flopwatch.targets.target import Request, Target
from flopwatch.torch_internals.tensors import handles_its_operators

PASSED_OVER = "The config's quantization is not applied, since {}: bytes and memory are those of unquantized weights."
_NEVER_CALLED = "the model reads their weights without calling a linear layer"
_FUSED = "bitsandbytes replaces only linear layers, and these experts are fused (--quantize int4 and fp8 hold them)"


def quantize(target: Target, request: Request, layers: Callable[[], Layers]) -> Target:
    if request.quantize == "none":
        return target
    if request.quantize is not None:
        return _as_asked(target, request, request.quantize, layers())
    if not target.quantization:
        return target
    try:
        return _apply(_plan_of_config(target, request), target, layers())
    except UnfitError as reason:
        return target.after("", PASSED_OVER.format(reason))


def _as_asked(target: Target, request: Request, name: str, layers: Layers) -> Target:
    model: Any = target.model
    if any(map(stored_beside, model.modules())) or any(map(handles_its_operators, model.parameters())):
        raise InputError("This model's weights are quantized or sharded already. Leave --quantize out.")
    if target.quantization:
        target = target.after("", f"--quantize {name} takes the place of the config's own quantization.")
    try:
        return _apply(named_plan(name, request.hardware if target.weight_free else None), target, layers)
    except UnfitError as reason:
        raise InputError(
            f"--quantize {name} cannot apply, since {reason}. It is for linear layers but the head. Leave it out."
        ) from None


def _plan_of_config(target: Target, request: Request) -> Plan:
    fields = target.quantization
    if not isinstance(fields, dict):
        raise UnfitError("it is no JSON object")
    if request.train and request.lora is None:
        raise UnfitError("quantized weights can be trained only with --lora")
    if request.is_timed:
        raise UnfitError("the time of its own kernels cannot be measured here")
    if method_of(fields) == "bitsandbytes":
        try:
            import_bitsandbytes()
        except InputError:
            raise UnfitError("it needs bitsandbytes (pip install 'flopwatch[recipes]')") from None
    return config_plan(fields, target.model, request.hardware is None or has_dtype(request.hardware, "fp8"))


def _apply(plan: Plan, target: Target, layers: Layers) -> Target:
    """Raises UnfitError, with the model as it was, if the plan holds no weight."""
    model: Any = target.model
    owners = Counter(id(weight) for module in model.modules() for weight in module.parameters(recurse=False))
    chosen, left = [], defaultdict[str, list[str]](list)
    for matrix in _matrices(model, layers):
        try:
            if (form := plan.format_of(matrix)) is None or (matrix.kind == "head" and owners[id(matrix.weight)] > 1):
                continue
            _check(model, matrix, form, owners[id(matrix.weight)], layers)
            chosen.append((matrix.path, matrix.name, matrix.is_turned, form))
        except UnfitError as reason:
            left[str(reason)].append(matrix.path)
    if not chosen:
        raise UnfitError(next(iter(left), "the model has no layer that it would hold"))

    replaced: dict[nn.Module, nn.Module] = {}
    for path, name, is_turned, form in chosen:
        module = model.get_submodule(path)
        weight = getattr(module, name).detach()
        weight = weight.to("meta") if target.weight_free else weight
        if isinstance(form, Bitsandbytes):
            replaced[module] = form.layer(weight.T if is_turned else weight, module.bias).train(module.training)
            setattr(model, "is_loaded_in_8bit" if form.kind == "int8" else "is_loaded_in_4bit", True)  # For PEFT.
        else:
            setattr(module, name, quantized(weight, form, is_turned))
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module in replaced:
            model.set_submodule(path, replaced[module])
    keep_layers_called(model)
    notes = [f"Not quantized: {listed(list(dict.fromkeys(paths)))}, since {why}." for why, paths in left.items()]
    return replace(target, is_quantized=True).after(plan.words, *plan.notes, *notes)


def _matrices(model: nn.Module, layers: Layers) -> Iterator[Matrix]:
    linear, heads = {*layers.body, *layers.bypassed}, set(layers.heads)
    for path, module in model.named_modules():
        if path in linear or path in heads:
            weight: Any = module.weight
            yield Matrix(path, "weight", "head" if path in heads else "body", weight, is_transposed(module))
        elif isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None:
            yield Matrix(path, "in_proj_weight", "body", module.in_proj_weight, False)
        elif "Expert" in type(module).__name__:
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim > 1 and "bias" not in name:  # Most that do not say which way they lie are turned.
                    yield Matrix(path, name, "experts", weight, getattr(module, "is_transposed", name != "weight"))


def _check(model: nn.Module, matrix: Matrix, form: object, owners: int, layers: Layers) -> None:
    module = model.get_submodule(matrix.path)
    if matrix.kind == "experts" and matrix.weight.ndim != 3:
        raise UnfitError("these experts are no stack of matrices")
    if parametrize.is_parametrized(module) or owners != 1:
        raise UnfitError("their weights are tied or computed")
    if isinstance(module, nn.MultiheadAttention) or matrix.path in layers.bypassed:
        raise UnfitError(_NEVER_CALLED)
    if isinstance(form, Bitsandbytes):
        if matrix.kind == "experts":
            raise UnfitError(_FUSED)
        if matrix in LayerNames(getattr(model, "_keep_in_fp32_modules", None) or ()):
            raise UnfitError("Transformers keeps them from bitsandbytes")
        if not matrix.is_turned and type(module).forward is not nn.Linear.forward:
            raise UnfitError("they have a forward of their own, which bitsandbytes' layer would lose")
