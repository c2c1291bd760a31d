"""Reads and checks the `flops_profiler` block of a DeepSpeed configuration."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flopwatch.errors import InputError, did_you_mean
from flopwatch.files import PathLike

_BLOCK = "flops_profiler"


@dataclass(frozen=True)
class Config:
    enabled: bool = False
    profile_step: int = 1
    module_depth: int = -1
    top_modules: int = 1
    detailed: bool = True
    output_file: PathLike | None = None
    recompute_fwd_factor: float = 0.0


Check = tuple[str, Callable[[Any], bool]]


def _whole_number(least: int) -> Check:
    return f"a whole number of {least} or more", lambda value: type(value) is int and value >= least


_FLAG: Check = ("true or false", lambda value: isinstance(value, bool))
_CHECKS: dict[str, Check] = {
    "enabled": _FLAG,
    "profile_step": _whole_number(0),
    "module_depth": _whole_number(-1),
    "top_modules": _whole_number(1),
    "detailed": _FLAG,
    "output_file": ("a file name or null", lambda value: value is None or isinstance(value, str | os.PathLike)),
    "recompute_fwd_factor": ("a number of 0 or more", lambda value: type(value) in (int, float) and value >= 0),
}


def read_config(source: Mapping[str, Any] | PathLike) -> Config:
    """From the block or a whole configuration, as a mapping or a JSON file. With no block, profiling is off."""
    block = _block_of(_read_json(source) if isinstance(source, str | os.PathLike) else source)
    for key, value in block.items():
        if key not in _CHECKS:
            hint = did_you_mean(str(key), _CHECKS) or f" The keys are {', '.join(_CHECKS)}."
            raise InputError(f"{_BLOCK} has no key {key!r}.{hint}")
        expected, is_valid = _CHECKS[key]
        if not is_valid(value):
            raise InputError(f"{_BLOCK}.{key} must be {expected}, not {value!r:.60}.")
    return Config(**block)


def _read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a DeepSpeed JSON file, or a dict.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def _block_of(config: Any) -> Mapping[str, Any]:
    if not isinstance(config, Mapping):
        raise InputError(f"A DeepSpeed config must be a dict, or a JSON file that holds an object, not {config!r:.60}.")
    if _BLOCK in config:
        block = config[_BLOCK]
        if not isinstance(block, Mapping):
            raise InputError(f'{_BLOCK} must be an object such as {{"enabled": true}}, not {block!r:.60}.')
        return block
    if mistyped := _resembling(config, [_BLOCK]):
        raise InputError(f"The DeepSpeed config has the unknown key {mistyped[0]!r}. Did you mean {_BLOCK!r}?")
    return config if _resembling(config, _CHECKS) else {}


def _resembling(keys: Iterable[Any], names: Iterable[str]) -> list[Any]:
    return [key for key in keys if difflib.get_close_matches(str(key).lower(), names, cutoff=0.8)]
