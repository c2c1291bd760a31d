"""Builds a model, with weights or without."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from flopwatch.capture import NEW_SUBMODULE, Patch
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.targets.failures import summary_of
from flopwatch.targets.target import Request, check_room
from flopwatch.torch_internals import error_texts

MAX_MODULES = 250_000
"""Modules are real Python objects, even on the meta device."""
MAX_UNUSED_BYTES = 2**30
"""Of real weights that a user's code may make for a run that will not read them."""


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


class _TooLarge(BaseException):
    """No Exception, so that the user's own handlers let it through."""


def build_own(construct: Callable[[], Any]) -> Any:
    """What the user's code builds for a weight-free run: as written if it is small, or else with meta parameters."""
    weights: dict[int, nn.Parameter] = {}
    size = 0

    def tally(_parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        nonlocal size
        for weight in module.parameters(recurse=False) if module is not None else ():
            if not weight.is_meta and id(weight) not in weights and not nn.parameter.is_lazy(weight):
                weights[id(weight)] = weight
                size += weight.numel() * weight.element_size()
        if size > MAX_UNUSED_BYTES:
            raise _TooLarge

    with suppress(_TooLarge), NEW_SUBMODULE.listening(tally):
        return construct()
    weights.clear()
    # Code that reads or moves its weights fails without them, and so gets them after all.
    with suppress(Exception), _PARAMETERS_ON_META:
        return construct()
    return construct()


_STAND_INS = WeakIdKeyDictionary()
"""One for each parameter, so that modules which are given the same one still share it."""


def _to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
    if parameter.is_meta or type(parameter) is not nn.Parameter:  # A lazy or quantized one is more than its shape.
        return parameter
    return _STAND_INS.setdefault(parameter, nn.Parameter(parameter.to("meta"), parameter.requires_grad))


_PARAMETERS_ON_META = Patch(
    lambda: nn.modules.module.register_module_parameter_registration_hook(_to_meta),
    "The global hook for new parameters",
    during="Building a target",
    why="Parameters go to the meta device, while the constructor can still read other tensors.",
)


def _module_limit(name: str) -> AbstractContextManager[None]:
    made = itertools.count(1)

    def tally(*_registered: object) -> None:
        if next(made) > MAX_MODULES:
            raise InputError(f"{name} is past the limit of {MAX_MODULES:,} modules. Shrink it with --set.")

    return NEW_SUBMODULE.listening(tally)
