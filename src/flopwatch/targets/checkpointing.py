"""Turns activation checkpointing on in a model that was not written to be asked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from flopwatch.errors import InputError
from flopwatch.torch_internals.graphs import GRAPH_MODULES

OWN_SWITCH = "Activation checkpointing is on, by the model's own switch."


def enable_checkpointing(model: Any) -> str:
    """By the library's own switch where there is one, else around each repeated block. Returns a note."""
    if getattr(model, "supports_gradient_checkpointing", False):
        enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        enable({"use_reentrant": False})
        model.train()  # The switch does nothing in eval mode.
        return OWN_SWITCH
    if getattr(model, "_supports_gradient_checkpointing", False):  # As diffusers spells it.
        model.enable_gradient_checkpointing()
        return OWN_SWITCH
    if hasattr(model, "set_grad_checkpointing"):
        with suppress(AssertionError):  # How a timm model says that it has none.
            model.set_grad_checkpointing()
            return OWN_SWITCH

    in_python = isinstance(model, nn.Module) and not isinstance(model, GRAPH_MODULES)
    blocks = list(dict.fromkeys(repeated_blocks(model))) if in_python else []
    if not blocks:
        raise InputError(
            "--checkpointing found no repeated blocks in a ModuleList or Sequential. "
            "Call torch.utils.checkpoint in the model itself, and leave the flag out."
        )
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return f"Activation checkpointing is on, around each of {len(blocks):,} repeated blocks."


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a list that have submodules and share their class with a sibling."""
    children = list(module.children())
    kinds = [type(_unwrapped(child)) for child in children] if isinstance(module, nn.ModuleList | nn.Sequential) else []
    for child in children:
        layer = _unwrapped(child)
        has_parts = any(name != "parametrizations" for name, _ in layer.named_children())
        is_repeated = has_parts and kinds.count(type(layer)) > 1
        inner = list(repeated_blocks(layer))
        # A container is a block only if it holds none: it may be a stage of them.
        if is_repeated and not isinstance(child, nn.ModuleList) and not (isinstance(child, nn.Sequential) and inner):
            yield child
        else:
            yield from inner


def _unwrapped(module: nn.Module) -> nn.Module:
    """An adapter's parts do not make a block of the layer that it wraps."""
    while isinstance(base := getattr(module, "base_layer", None), nn.Module):
        module = base
    return module
