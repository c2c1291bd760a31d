"""Applies a request's recipe to a loaded model: quantization, LoRA, a chunked loss and checkpointing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from flopwatch.errors import InputError
from flopwatch.targets import chunked_loss
from flopwatch.targets.checkpointing import enable_checkpointing
from flopwatch.targets.linear_layers import find_layers
from flopwatch.targets.lora import add_adapters
from flopwatch.targets.quantization.applying import quantize
from flopwatch.targets.quantization.named_formats import check_format
from flopwatch.targets.target import Inputs, Request, Target, float_dtype


def prepare(target: Target, request: Request) -> Target:
    """The model is changed in place, so each recipe needs a target that is newly loaded."""
    check_recipe(request)
    dtype = float_dtype(target.model)
    layers = cache(partial(find_layers, target, request))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        target = quantize(target, request, layers)
        if request.lora is not None:
            target = add_adapters(target, request, layers())
    if float_dtype(target.model) is not dtype:  # The first weight is now an adapter's, or a quantized one.
        target = replace(target, make_inputs=partial(_inputs_in, dtype, target.make_inputs))
    if request.chunked_loss:
        target = target.after(chunked_loss.RECIPE, *chunked_loss.chunk_loss(target.model))
    if request.checkpointing:
        target = target.after("checkpointing", enable_checkpointing(target.model))
        if request.mode == "eval" and getattr(target.model, "training", False):
            raise InputError("This model's own checkpointing works only in train mode. Leave out --mode eval.")
    return target


def check_recipe(request: Request) -> None:
    """What can be refused before a model is built."""
    if request.quantize is not None:
        check_format(request.quantize, request.hardware)
    if request.quantize not in (None, "none") and request.train and request.lora is None:
        raise InputError(
            "Quantized weights cannot be trained. Add --lora 16 to train adapters, or leave --quantize out."
        )


def _inputs_in(dtype: torch.dtype, make_inputs: Callable[[Request], Inputs], request: Request) -> Inputs:
    return make_inputs(replace(request, dtype=request.dtype or dtype))
