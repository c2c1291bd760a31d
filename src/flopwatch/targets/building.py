"""Builds a library's model, with weights or without."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from flopwatch.capture import NEW_SUBMODULE, Patch
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.targets.failures import summary_of
from flopwatch.targets.target import Request, check_room
from flopwatch.torch_internals import error_texts

MAX_MODULES = 250_000
"""Modules are real Python objects, even on the meta device."""


def import_extra(module: str, extra: str, user: str = "This target") -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        problem = "is not installed" if error.name == module else f"cannot be imported ({summary_of(error)})"
        raise InputError(f"{user} needs {module}, which {problem}. Run: pip install 'flopwatch[{extra}]'") from error


def build(name: str, construct: Callable[[], nn.Module], request: Request) -> nn.Module:
    """A model in the requested mode: on the meta device, or if `request.weight_free` is False with seeded weights."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = _without_weights(name, construct)
            if request.weight_free is False:
                size = sum(weight.nbytes for weight in model.parameters())
                check_room(size, f"A real {name}", "Count it weight-free, or shrink it with --set.")
                model = construct()
    except FlopwatchError:
        raise
    except Exception as error:
        cure = "Check the values of --set." if request.settings else "Check its configuration."
        raise InputError(f"Cannot build {name}: {summary_of(error)}. {cure}") from error
    return model.train(request.train)


def _without_weights(name: str, construct: Callable[[], nn.Module]) -> nn.Module:
    try:
        with _module_limit(name), torch.device("meta"):
            return construct()
    except RuntimeError as error:
        if not error_texts.may_concern_meta(error):
            raise
    # The constructor reads a tensor of its own, such as a schedule of widths: only parameters can go to meta.
    with _module_limit(name), _PARAMETERS_ON_META:
        return construct().to("meta")


def _to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


_PARAMETERS_ON_META = Patch(
    lambda: nn.modules.module.register_module_parameter_registration_hook(_to_meta),
    "The global hook for new parameters",
    during="Building a library's model",
    why="Parameters go to the meta device, where the constructor reads other tensors.",
)


def _module_limit(name: str) -> AbstractContextManager[None]:
    made = itertools.count(1)

    def tally(*_registered: object) -> None:
        if next(made) > MAX_MODULES:
            raise InputError(f"{name} is past the limit of {MAX_MODULES:,} modules. Shrink it with --set.")

    return NEW_SUBMODULE.listening(tally)
