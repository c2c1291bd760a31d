"""Puts quantized layers in the place of a model's linear ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flopwatch.errors import InputError, did_you_mean
from flopwatch.targets.linear_layers import Layers, is_transposed, keep_layers_called
from flopwatch.targets.quantization.bitsandbytes_layers import Bitsandbytes
from flopwatch.targets.target import Request, Target

FORMATS = {"nf4": Bitsandbytes("nf4"), "int8": Bitsandbytes("int8")}


def quantize(target: Target, request: Request, layers: Callable[[], Layers]) -> Target:
    if request.quantize in (None, "none"):
        return target
    if request.quantize not in FORMATS:
        raise InputError(f"There is no format {request.quantize!r}.{did_you_mean(request.quantize, FORMATS)}")
    if request.train and request.lora is None:
        raise InputError(
            "Quantized weights cannot be trained. Add --lora 16 to train adapters, or leave --quantize out."
        )
    form, model = FORMATS[request.quantize], target.model
    for path in layers().body:
        old: Any = model.get_submodule(path)
        weight = old.weight.detach()
        model.set_submodule(path, form.layer(weight.T if is_transposed(old) else weight, old.bias).train(old.training))
    setattr(model, "is_loaded_in_8bit" if form.kind == "int8" else "is_loaded_in_4bit", True)
    keep_layers_called(model)
    return target.after(form.words)
