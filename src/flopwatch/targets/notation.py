"""Reads sizes, dtypes, shapes and settings as people type them. Needs no torch."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.dtypes import dtype_name
from flopwatch.hardware.lookup import split_scaled

FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")
INPUT_DTYPES = (*FLOAT_DTYPES, "int64", "int32", "int16", "int8", "uint8", "bool", "complex64", "complex128")
PIPELINE_CALL = "This is one call of"
"""Starts a note of every report of a diffusers pipeline."""
PAST_POSITIONS = (
    "The sequence is longer than the model's positions ({:,} in its config). Its cost is as counted, but the model "
    "may give poor results at this length."
)
_LENGTH_UNITS = {"": 1, "k": 2**10, "m": 2**20}
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_LONGEST_NUMBER = 70
_LARGEST_NUMBER = 10**130
_THOUSANDS = r"[1-9]\d{0,2}(,\d{3})+"
_LEAST_IN_A_LIST = 16
"""A smaller number before a comma is more likely the start of 8,192 or 1,5k."""
_INPUT = re.compile(r"(?:\s*(?P<name>[^\W\d]\w*)\s*=)?(?P<shape>[^:]*)(?::(?P<dtype>.*))?", re.DOTALL)


@dataclass(frozen=True)
class InputSpec:
    shape: tuple[int, ...]
    dtype: str | None = None
    name: str | None = None


def parse_input(text: str) -> InputSpec:
    """`[name=]SHAPE[:dtype]`, where a shape is 1x3x224x224, 1,3,224,224, (1, 3, 224, 224) or the like."""
    parts = _INPUT.fullmatch(text)
    assert parts is not None  # Every part of the pattern may be empty.
    written = parts["shape"].strip().removeprefix("torch.Size")
    sizes = [_scaled(size, _LENGTH_UNITS) for size in re.split(r"\s*[xX\u00d7,*]\s*|\s+", written.strip("()[], "))]
    if "," in written.strip("()[], ") and re.search(r"[xX\u00d7*]|,0", written):
        raise InputError(
            f"--input {text!r} has a comma that may be part of a size. Write sizes without one, as in 1x32768."
        )
    if re.fullmatch(r"\(\s*\)|\[\s*\]", written):
        sizes = []
    if not all(sizes):
        raise InputError(
            f"--input {text!r} is not a shape. Write sizes of 1 or more, such as 1x3x224x224 or input_ids=1x128:int64."
        )
    dtype = None if parts["dtype"] is None else parse_dtype(parts["dtype"], INPUT_DTYPES)
    return InputSpec(tuple(sizes), dtype, parts["name"])


def parse_dtype(text: str, allowed: tuple[str, ...] = FLOAT_DTYPES) -> str:
    """PyTorch's name for a dtype given as bf16, bfloat16, torch.bfloat16 and so on."""
    name = dtype_name(text)
    if name not in allowed:
        raise InputError(f"Cannot use the dtype {text!r}. Choose from {', '.join(allowed)}.")
    return name


def parse_length(text: str, flag: str) -> int:
    """A batch size or sequence length. As in "8k context", k is 1,024."""
    if length := _scaled(_ungrouped(text, flag), _LENGTH_UNITS):
        return length
    raise InputError(f"{flag} takes a whole number of 1 or more, such as 512 or 8k, not {text!r}.")


def parse_lengths(text: str, flag: str) -> list[int]:
    """One length, or several with commas between them. A comma before a space is always between two."""
    for run in re.split(r",\s+", text.strip()):
        if _may_be_one_number(run):
            raise InputError(
                f"In {flag} {text}, commas separate the lengths of a sweep, but may be meant as part of one. Write "
                'a length without them, as in 4096 or 1.5k, or a sweep with spaces, as in "8, 192".'
            )
    return list(dict.fromkeys(parse_length(part, flag) for part in text.split(",")))


def parse_size(text: str) -> tuple[int, int]:
    """An image's height and width, from 512x768, or from 512 for a square."""
    sides = [_scaled(side, _LENGTH_UNITS) for side in re.split(r"\s*[xX\u00d7*]\s*", text.strip().removesuffix("px"))]
    if len(sides) > 2 or not all(sides):
        raise InputError(f"--size takes an image's side in pixels, such as 512, or HEIGHTxWIDTH, not {text!r}.")
    return sides[0], sides[-1]


def parse_count(text: str, flag: str) -> int:
    """A number of tokens in a data set. As in "15T tokens", the suffixes are powers of 1,000."""
    if count := _scaled(_ungrouped(text, flag), _COUNT_UNITS):
        return count
    raise InputError(f"{flag} takes a whole number of 1 or more, such as 300B, 15T or 1.4e12, not {text!r}.")


def parse_share(text: str, flag: str) -> float:
    """0.4 or 40%."""
    with suppress(ValueError):
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        if 0 < share <= 1:
            return share
    raise InputError(f"{flag} takes a share above 0 and at most 1, such as 0.4 or 40%, not {text!r}.")


def parse_setting(text: str) -> tuple[str, Any]:
    """`key=value`, where the value is JSON, a Python literal, or else a string."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise InputError(f"--set takes KEY=VALUE, such as num_hidden_layers=2, not {text!r}.")
    is_fraction = re.fullmatch(r"-?0,\d+|-?\d+,\d+e-?\d+", value)
    if is_fraction or (re.fullmatch(r"[\d,]+", value) and _may_be_one_number(value)):
        raise InputError(
            f"--set {key}={value} may be one number or several. Write a number without commas, as in 4096 or 0.5, "
            f"and a list in brackets: [{value}]."
        )
    for read in (json.loads, ast.literal_eval):
        try:
            return key, read(value)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return key, value


def unknown_setting(key: str, owner: str, known: list[str]) -> InputError:
    listing = f" It has {', '.join(known)}." if 0 < len(known) <= 12 else ""
    return InputError(f"--set {key}: {owner} has no such setting.{did_you_mean(key, known) or listing}")


def _may_be_one_number(text: str) -> bool:
    """As 4,096 and 32,768 and 1,5k may. Where powers of two follow, as in 1,128 or 64,512 or 1,8k, it is a list."""
    parts = text.split(",")
    for first, second in pairwise(parts):
        is_fraction = re.fullmatch(r"\d,\d\d?[kKmM]", f"{first},{second}") and int(second[:-1]).bit_count() != 1
        if is_fraction or re.match(r"0\d", second):
            return True
    if len(text) > _LONGEST_NUMBER or not re.fullmatch(_THOUSANDS, text):
        return False
    looks_whole = int(parts[0]) < _LEAST_IN_A_LIST or int("".join(parts)) % 1024 == 0
    return looks_whole and any(int(part).bit_count() != 1 for part in parts[1:])


def _ungrouped(text: str, flag: str) -> str:
    """Without the commas of 2,000k. Much of the world writes 1,5 for 1.5 and 2.000 for 2,000, so those are refused."""
    written = text.strip()
    # No data set has 1,250T tokens, and many have 1.25T.
    if re.fullmatch(rf"{_THOUSANDS}(\.\d+)?\s*[^\W\dtT]?", written):
        return written.replace(",", "")
    if re.search(r"\d,\d", written) or re.fullmatch(r"[1-9]\d{0,2}\.000", written):
        raise InputError(
            f"{flag} {text} can be read in two ways. Write a fraction with a point and thousands with no mark, "
            "as in 1.5k and 2000."
        )
    return written


def _scaled(text: str, units: dict[str, int]) -> int:
    """The whole number that a text such as 1.5k stands for; 0 if there is none."""
    number, scale = split_scaled(text, units) or (0, 0)
    value = number * scale if len(text.strip()) <= _LONGEST_NUMBER and number < _LARGEST_NUMBER else 0
    return int(value) if value == int(value) else 0
