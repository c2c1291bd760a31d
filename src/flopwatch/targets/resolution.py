"""Finds the setting that lets a library's model take an image of another size than it was built for."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flopwatch.errors import InputError
from flopwatch.targets.target import Inputs, Request, Target, image_size
from flopwatch.targets.user_models import is_transformers_model

_SIZE = re.compile(r"(image|img|input)_size")
_ANY_SIZE = "dynamic_img_size"


class FixedSizeError(InputError):
    """The model refuses the image's size, and can be built for it with `settings`."""

    settings: Mapping[str, Any]


def size_refusal(
    refusal: str, target: Target, inputs: Inputs, request: Request, load: Callable[[Request], Target]
) -> FixedSizeError | None:
    """None if the size is the model's own, or if no setting builds it for this one. `load` builds the model."""
    size = request.size or image_size(inputs)
    if size is None or not (keys := [key for key in _size_keys(target.model) if key not in request.settings]):
        return None
    with suppress(InputError):
        if size == image_size(target.make_inputs(replace(request, inputs=(), size=None, weight_free=True))):
            return None
    values: list[Any] = [size[0], list(size)] if size[0] == size[1] else [list(size)]
    for settings in (dict.fromkeys(keys, value) for value in values):
        with suppress(InputError):
            load(replace(request, settings={**request.settings, **settings}, weight_free=True, device=None))
            flags = " ".join(f"--set {key}={_typed(value)}" for key, value in settings.items())
            other = f", or for any size with --set {_ANY_SIZE}=true" if _ANY_SIZE in _keywords(target.model) else ""
            error = FixedSizeError(
                f"{refusal} It was built for another size. Build it for this one with {flags}{other}."
            )
            error.settings = settings
            return error
    return None


def _typed(value: Any) -> str:
    return f'"{json.dumps(value, separators=(",", ":"))}"' if isinstance(value, list) else str(value)


def _size_keys(model: Any) -> list[str]:
    """A builder hands its keywords on to the model's constructor."""
    if is_transformers_model(model):
        return list(_config_keys(model.config.to_dict(), ""))
    return [name for name in _keywords(model) if _SIZE.fullmatch(name)][:1]


def _keywords(model: Any) -> list[str]:
    kinds: tuple[Any, ...] = type(model).__mro__[:-1]
    return [name for kind in kinds for name in inspect.signature(kind.__init__).parameters]


def _config_keys(fields: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _config_keys(value, f"{prefix}{key}.")
        elif key in ("image_size", "img_size") and value:
            yield f"{prefix}{key}"
