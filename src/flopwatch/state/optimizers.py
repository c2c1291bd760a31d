"""The optimizers that a step can be given by name: torch's own, their fused forms, and bitsandbytes' 8-bit ones."""

from __future__ import annotations

import importlib
import inspect
import re
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from flopwatch.errors import InputError, did_you_mean

_EIGHT_BIT = {"adamw8bit": "AdamW8bit", "adam8bit": "Adam8bit"}
_NO_PART_OF_A_NAME = re.compile(r"[-_ ](torch|bnb)\b|[-_ ]")
"""Transformers names the library in between, as in adamw_torch_fused."""
_PAGED = (
    "{!r} is paged: the driver moves its state to the host when the GPU is full, and no count can follow that. "
    "Choose {}, which does the same work with all its state on the GPU."
)


class NamedOptimizer(NamedTuple):
    kind: type[Optimizer]
    is_fused: bool = False

    @property
    def is_plain(self) -> bool:
        """One of torch's, with its default settings."""
        return not self.is_fused and self.kind in _of_torch().values()

    def make(self, weights: list[torch.Tensor]) -> Optimizer:
        if not self.is_plain and (lacking := next(filter(None, map(self._lacks_kernel_for, weights)), None)):
            name = f"{'Fused ' * self.is_fused}{self.kind.__name__}"
            raise InputError(f"{name} has no kernel for {lacking}. Choose another optimizer; plain SGD takes any.")
        settings: dict[str, Any] = {"fused": True} if self.is_fused else {}
        try:
            return self.kind(weights, **settings)
        except ValueError as error:
            cure = "Choose another optimizer, or in Python pass an instance that holds only the weights it takes."
            raise InputError(f"{self.kind.__name__} refuses this model: {error!s:.300}. {cure}") from None

    def _lacks_kernel_for(self, weight: torch.Tensor) -> str:
        if weight.grad is not None and weight.grad.is_sparse:
            return "sparse gradients"
        if weight.is_complex() or (weight.dtype is torch.float64 and not self.is_fused):
            return f"{str(weight.dtype).removeprefix('torch.')} weights"
        return ""


def optimizer_named(name: str) -> NamedOptimizer:
    key = _NO_PART_OF_A_NAME.sub("", name.lower().replace("_", "-"))
    if key.startswith("paged"):
        raise InputError(_PAGED.format(name, "adamw8bit" if key.endswith("8bit") else "adamw-fused"))
    if key in _EIGHT_BIT:
        return NamedOptimizer(_of_bitsandbytes(key))
    plain = _of_torch()
    if key in plain:
        return NamedOptimizer(plain[key])
    fused = {each: kind for each, kind in plain.items() if "fused" in inspect.signature(kind).parameters}
    fused_names = sorted(f"{each}-fused" for each in fused)
    stem = key.removesuffix("fused").removeprefix("fused")
    if stem in fused:
        return NamedOptimizer(fused[stem], is_fused=True)
    if stem in plain:
        raise InputError(f"torch has no fused {plain[stem].__name__}. Choose {stem}, or {', '.join(fused_names)}.")
    names = [*sorted(plain), *fused_names, *_EIGHT_BIT]
    hint = did_you_mean(name.lower(), names) or f" The names are {', '.join(names)}."
    raise InputError(f"There is no optimizer {name!r}.{hint}")


def _of_torch() -> dict[str, type[Optimizer]]:
    return {
        key.lower(): kind
        for key, kind in vars(torch.optim).items()
        if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
    }


def _of_bitsandbytes(key: str) -> type[Optimizer]:
    cure = "Run: pip install -U bitsandbytes"
    try:
        library = importlib.import_module("bitsandbytes.optim")
    except ImportError as error:
        raise InputError(f"The optimizer {key} needs bitsandbytes, which cannot be imported. {cure}") from error
    if not hasattr(torch.ops.bitsandbytes, "optimizer_update_8bit_blockwise"):
        raise InputError(f"This release of bitsandbytes updates weights where no count can see it. {cure}")
    return getattr(library, _EIGHT_BIT[key])  # type: ignore[no-any-return]
