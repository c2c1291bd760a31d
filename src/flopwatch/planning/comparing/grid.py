"""What a comparison sweeps: the values of each axis as people write them, and their product."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from typing import Any

from flopwatch.errors import InputError
from flopwatch.targets.notation import InputSpec, parse_lengths, parse_setting, parse_size
from flopwatch.targets.onnx_file import parse_onnx_input

MAX_ROWS = 1000
_IMAGE_DIMENSIONS = 4

Call = tuple[str, ...]
"""The inputs of one call, as `--input` takes them."""

_TIMES = re.compile(r"\d[kKmM]?\s*[xX\u00d7*]\s*\d")
_BRACKETED = re.compile(r"[(\[][^()\[\]]*[)\]](?::\w+)?")
_QUOTED_OR_MARK = re.compile(r""""[^"]*"|'[^']*'|[][(){},]""")


@dataclass(frozen=True, kw_only=True)
class Point:
    """What one row asks of a model. None leaves a size to the model."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Call = ()
    batch: int | None = None
    seq: int | None = None
    size: tuple[int, int] | None = None
    steps: int | None = None

    def values(self) -> dict[str, Any]:
        """By axis, as a file holds them. A setting's axis is its name after "set."."""
        size = self.size and (self.size[0] if self.size[0] == self.size[1] else "{}x{}".format(*self.size))
        sizes = {
            "input": "; ".join(self.inputs),
            "batch": self.batch,
            "seq": self.seq,
            "size": size,
            "steps": self.steps,
        }
        settings = {f"set.{key}": _plain(value) for key, value in self.settings.items()}
        return settings | {axis: value for axis, value in sizes.items() if value}


@dataclass(frozen=True, kw_only=True)
class Grid:
    settings: Sequence[Mapping[str, Any]]
    calls: Sequence[Call]
    batches: Sequence[int | None]
    seqs: Sequence[int | None]
    sizes: Sequence[tuple[int, int] | None]
    steps: Sequence[int | None]
    may_be_one_call: bool = False
    """Whether `calls` came as repeated shapes with no names, which a model of several arguments takes together."""

    def __len__(self) -> int:
        return math.prod(map(len, (self.settings, self.calls, self.batches, self.seqs, self.sizes, self.steps)))

    def points(self, settings: Mapping[str, Any]) -> list[Point]:
        """Those that one built model serves."""
        return [
            Point(settings=settings, inputs=inputs, batch=batch, seq=seq, size=size, steps=steps)
            for inputs, batch, seq, size, steps in product(self.calls, self.batches, self.seqs, self.sizes, self.steps)
        ]

    def check_is_sweep(self) -> None:
        """For a model that may take one argument or several. Images that differ only in size are never one call's."""
        shapes = [text for call in self.calls for text in call]
        if self.may_be_one_call and len(spec_of(shapes[0]).shape) < _IMAGE_DIMENSIONS:
            raise InputError(
                f"The repeated --input may be a sweep, or the arguments of one call. For a sweep, write --input "
                f"{','.join(shapes)}. For one call, name each, as in --input x={shapes[0]}."
            )

    def as_one_call(self) -> Grid:
        return replace(self, calls=[tuple(text for call in self.calls for text in call)], may_be_one_call=False)


def make_grid(inputs: Any, settings: Any, batch: Any, seq: Any, size: Any, steps: Any = None) -> Grid:
    """From the keywords of `compare`."""
    calls, may_be_one_call = _calls(inputs)
    if isinstance(size, tuple):
        if len(size) != 2:
            raise InputError(f"A tuple is one size, (height, width). For a sweep, write a list: size={list(size)}.")
        size = [size]
    return Grid(
        settings=_variants(settings),
        calls=calls,
        batches=_axis(batch, lambda each: parse_lengths(str(each), "--batch")),
        seqs=_axis(seq, lambda each: parse_lengths(str(each), "--seq")),
        sizes=_axis(size, _sizes),
        steps=_axis(steps, lambda each: parse_lengths(str(each), "--steps")),
        may_be_one_call=may_be_one_call,
    )


def parse_settings(texts: Iterable[str]) -> dict[str, list[Any]]:
    """The values of each key of `--set`. Commas outside brackets and quotes separate them, as does a repeated key."""
    values: dict[str, list[Any]] = {}
    for text in texts:
        try:
            key, _ = parse_setting(text)
        except InputError as error:
            raise InputError(
                f"{error} For a sweep, give --set once for each value." if "," in text else error
            ) from None
        parts = list(_outside_brackets(text.partition("=")[2]))
        if len(parts) > 1 and not all(part.strip() for part in parts):
            raise InputError(f"--set {text} has a comma with no value beside it. Write a list in brackets, as in [2].")
        values.setdefault(key, []).extend(parse_setting(f"{key}={part}")[1] for part in parts)
    return values


def spec_of(text: str) -> InputSpec:
    """Any name passes, as an ONNX file has such as input.1. A target that cannot take one says so."""
    name, shape, dtype = parse_onnx_input(text)
    return InputSpec(shape, dtype, name)


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise InputError(
            f"This comparison has more than {MAX_ROWS:,} rows, which is the limit. Each model gets a row for every "
            "combination of --input, --batch, --seq, --size, --steps and --set. Give fewer values."
        )


def _plain(value: Any) -> Any:
    is_plain = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else json.dumps(value, default=str)


def _listed(given: Any) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    values = list(islice(given, MAX_ROWS + 1))
    check_rows(len(values))
    if not values:
        raise InputError("A sweep over an empty list has no rows. Give it a value, or leave it out.")
    return values


def _axis(given: Any, read: Callable[[Any], Sequence[Any]]) -> list[Any]:
    return [None] if given is None else list(dict.fromkeys(value for each in _listed(given) for value in read(each)))


def _sizes(given: Any) -> list[tuple[int, int]]:
    text = "x".join(map(str, given)) if isinstance(given, tuple | list) else str(given)
    _check_commas(text, "--size")
    return [parse_size(part) for part in text.split(",")]


def _check_commas(text: str, flag: str) -> None:
    """Refuses one that may be inside a number, as in 1,024."""
    for around in re.findall(r"[1-9]\d*,\d+", text):
        try:
            parse_lengths(around, flag)
        except InputError:
            raise InputError(
                f"In {flag} {text}, the comma of {around} may be part of a number. Write numbers without one, and "
                "put a space after a comma that separates the values of a sweep."
            ) from None


def _variants(settings: Any) -> list[Mapping[str, Any]]:
    """A mapping gives the product of its lists. Several mappings are taken as they are."""
    if not settings:
        return [{}]
    if not isinstance(settings, Mapping):
        variants = _listed(settings)
        if not all(isinstance(each, Mapping) for each in variants):
            raise InputError('settings is a mapping such as {"num_hidden_layers": [2, 4]}, or a list of mappings.')
        return variants
    axes = {key: _listed(each) if isinstance(each, list | range) else [each] for key, each in settings.items()}
    for key, values in axes.items():
        if len(set(map(repr, values))) < len(values):
            raise InputError(
                f"The values of {key} repeat, so they look like one list and not a sweep. Write one list in brackets "
                f'of its own: --set "{key}={values}", or in Python [{values}].'
            )
    check_rows(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def _outside_brackets(text: str) -> Iterator[str]:
    depth = start = 0
    for mark in _QUOTED_OR_MARK.finditer(text):
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _calls(inputs: Any) -> tuple[list[Call], bool]:
    """The shapes of several inputs go in step, since one call takes a shape of each."""
    given = _listed(inputs) if inputs else []
    if given and all(isinstance(each, list | tuple) and all(isinstance(text, str) for text in each) for each in given):
        for text in (text for call in given for text in call):
            spec_of(text)
        return list(map(tuple, given)), False
    if not all(isinstance(each, str) for each in given):
        raise InputError('inputs takes shapes as text, such as "1x3x224x224", or a list of them for each row.')

    arguments: dict[str | int, list[str]] = {}
    for position, shapes in enumerate(map(_shapes, given)):
        arguments.setdefault(spec_of(shapes[0]).name or position, []).extend(shapes)
    longest = max(map(len, arguments.values()), default=1)
    if any(len(shapes) not in (1, longest) for shapes in arguments.values()):
        raise InputError("Several lists in --input go in step, so they must be equally long. Give each row its shapes.")
    calls = [tuple(shapes[row % len(shapes)] for shapes in arguments.values()) for row in range(longest)]
    specs = [spec_of(text) for text in calls[0]]
    is_alike = len({(len(spec.shape), spec.dtype, spec.name) for spec in specs}) == 1 and len(set(specs)) > 1
    return ([(text,) for text in calls[0]], True) if is_alike and longest == 1 else (list(dict.fromkeys(calls)), False)


def _shapes(text: str) -> list[str]:
    """1,3,224,224 is one shape, and 1x128,1x256 are two. The first's name and the last's dtype hold for all."""
    parts = [part.strip() for part in _outside_brackets(text)]
    if len(parts) == 1 or not all(_TIMES.search(part) or _BRACKETED.search(part) for part in parts):
        spec_of(text)
        return [text]
    _check_commas(text, "--input")
    specs = [spec_of(part) for part in parts]
    name, dtype = specs[0].name, specs[-1].dtype
    if any(spec.name not in (None, name) for spec in specs):
        raise InputError(f"--input {text} names several inputs. Commas sweep one input; give each its own --input.")
    return [
        f"{f'{name}=' if name and not spec.name else ''}{part}{f':{dtype}' if dtype and not spec.dtype else ''}"
        for part, spec in zip(parts, specs, strict=True)
    ]
