"""The errors of a weight-free run, which name the module and the line that could not go on."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType

import torch
from torch import nn

from flopwatch.errors import OWN_FILES, FlopwatchError, InputError
from flopwatch.torch_internals.error_texts import (
    is_invalid_gradient,
    lacks_cuda,
    lacks_sparse_meta_kernel,
    names_meta_device,
)
from flopwatch.torch_internals.modules import walk

_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, OWN_FILES)
_CURE = "Count it in a real run: leave out weight_free=True, or pass --real to the command."
_NO_CUDA = (
    "Take the device from an input or a weight, as in device=x.device. "
    'With a GPU as hardware, .cuda() and .to("cuda") work too.'
)


class NeedsRealRunError(InputError):
    """The model is fine, but it cannot be followed from shapes alone."""


class UnknownIndexError(NeedsRealRunError):
    """Known values were lost to an index with unknown ones, which may have been a Python list."""


class CannotKnowError(Exception):
    """Raised where the cause is seen. The message completes "<module> at <line> ..."."""


def needs_values(what: str) -> CannotKnowError:
    return CannotKnowError(
        f"needs the values of a tensor ({what}), which a weight-free run does not have: they follow from weights, "
        "or from an input or a buffer on the meta device"
    )


def calling_module() -> str:
    """The name of the Python module whose code called the running operator."""
    names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((name for name in names if not name.startswith("flopwatch.")), "")


def warn_the_user(message: str) -> None:
    """The warning points at the innermost line that is the user's."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe())]
    own = (*_LIBRARIES, contextlib.__file__)
    level = next((level for level, file in enumerate(files, 1) if not file.startswith(own)), 1)
    warnings.warn(message, stacklevel=level)


def located(cause: CannotKnowError, models: Iterable[nn.Module]) -> NeedsRealRunError:
    """For a cause that is seen while the model's code is still running."""
    return _error(str(cause), list(traceback.walk_stack(inspect.currentframe())), models)


def explained(error: BaseException, models: Iterable[nn.Module]) -> NeedsRealRunError | None:
    """None unless the exception comes from code that refuses the meta device, or asks for a GPU."""
    if lacks_cuda(error):
        cause = 'asks for the device "cuda", which this machine does not have'
        return _error(cause, list(traceback.walk_tb(error.__traceback__))[::-1], models, _NO_CUDA)
    if isinstance(error, FlopwatchError) or not isinstance(error, RuntimeError | ValueError | TypeError):
        return None
    if operator := lacks_sparse_meta_kernel(error):
        cause = f"calls {operator} on a sparse tensor, which cannot be done from shapes alone"
        return _error(cause, list(traceback.walk_tb(error.__traceback__))[::-1], models)
    if not names_meta_device(error):
        return None
    cause = f"does not work on the meta device ({str(error).strip().splitlines()[0].rstrip('.')})"
    if is_invalid_gradient(error):
        cause = "differentiates a real tensor that belongs to no module and is no argument. Make it one"
    return _error(cause, list(traceback.walk_tb(error.__traceback__))[::-1], models)


def _error(
    cause: str, frames: list[tuple[FrameType, int]], models: Iterable[nn.Module], cure: str = _CURE
) -> NeedsRealRunError:
    """`frames` are innermost first, each with its line."""
    owners = (frame.f_locals.get("self") for frame, _ in frames)
    module = next((owner for owner in owners if isinstance(owner, nn.Module)), None)
    places = [(frame.f_code.co_filename, line) for frame, line in frames]
    file, line = next((place for place in places if not place[0].startswith(_LIBRARIES)), places[0])
    source = linecache.getline(file, line).strip()
    return NeedsRealRunError(
        f"{_name(module, models)} at {file}:{line} {cause}. {cure}" + (source and f"\n    {source}")
    )


def _name(module: nn.Module | None, models: Iterable[nn.Module]) -> str:
    if module is None:
        return "The code"
    path = next((path for model in models for path, member in walk(model) if member is module), "")
    return f"Module {path!r} ({type(module).__name__})" if path else type(module).__name__
