"""How much of a batch is padding, by the masks among a call's arguments."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flopwatch.report.records import Run
from flopwatch.torch_internals.autograd import in_function_transform
from flopwatch.torch_internals.dispatch import Args, Kwargs, without_modes
from flopwatch.torch_internals.modules import unwrapped

_MARKS_PADDING = {
    "attention_mask": False,
    "decoder_attention_mask": False,
    "key_padding_mask": True,
    "src_key_padding_mask": True,
    "tgt_key_padding_mask": True,
}
"""By a mask's name: whether it is the padding that is not zero. A memory's mask repeats the source's."""
_SMALLEST_SQUARE = 4
"""A larger triangle is a causal mask, and no batch whose lengths happen to be 1, 2, 3 and so on."""
_DEEPEST = 3
_LONGEST_TUPLE = 16
_LARGEST_MAPPING = 64
"""A larger one is a vocabulary or a cache, which the Monitor would go through in every step."""


class MaskCount(NamedTuple):
    length: int
    marked: Tensor
    """A count for each sample. It stays a tensor until it is read, so that taking it waits for nothing."""
    marks_padding: bool


Padding = tuple[MaskCount, ...]


def padding_of(function: Any, args: Args, kwargs: Kwargs, to_host: bool = False) -> Padding:
    """No session sees this. With `to_host`, read the result only once the device has done all that it has by now."""
    masks = _masks_in(_named(function, args, kwargs), _DEEPEST)
    if not masks or in_function_transform() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return ()
    with without_modes():
        return tuple([_count(mask, marks_padding, to_host) for mask, marks_padding in masks])


def totals(padding: Iterable[MaskCount]) -> tuple[int | None, int | None]:
    """The masks' positions, and how many are hidden. A mask that would hide a whole sample has another sense."""
    positions = hidden = 0
    for length, marked, marks_padding in padding:
        with without_modes():
            by_sample = [count if marks_padding else length - count for count in marked.tolist()]
        is_causal = length > _SMALLEST_SQUARE and by_sample == list(range(length - 1, -1, -1))
        if length not in by_sample and not is_causal:
            positions, hidden = positions + length * len(by_sample), hidden + sum(by_sample)
    return (positions, hidden) if positions else (None, None)


def with_padding(run: Run, padding: Iterable[MaskCount]) -> Run:
    positions, hidden = totals(padding)
    return dataclasses.replace(run, masked_positions=positions, padding_tokens=hidden)


def _count(mask: Tensor, marks_padding: bool, to_host: bool) -> MaskCount:
    # An additive mask under the name of one that keeps has nothing above zero, and so is told from it.
    marked = torch.count_nonzero(mask > 0 if mask.is_floating_point() and not marks_padding else mask, 1)
    if to_host and not marked.is_cpu:
        marked = marked.to("cpu", non_blocking=True)
    return MaskCount(mask.shape[1], marked, marks_padding)


def _named(function: Any, args: Args, kwargs: Kwargs) -> list[tuple[Any, Any]]:
    if len(args) < 2:  # A mask is never first.
        return [*(("", arg) for arg in args), *kwargs.items()]
    if isinstance(function, nn.Module):
        names = _parameters_of_forward(type(unwrapped(function)))
    elif inspect.ismethod(function) and inspect.isfunction(function.__func__):
        names = _parameters_of(function.__func__)[1:]
    else:
        names = _parameters_of(function) if inspect.isfunction(function) else ()
    return [*zip((*names, *[""] * len(args)), args, strict=False), *kwargs.items()]


def _parameters_of_forward(kind: type[nn.Module]) -> tuple[str, ...]:
    for each in kind.__mro__:
        if (forward := vars(each).get("forward")) is not None:
            return _parameters_of(forward)[1:] if inspect.isfunction(forward) else ()
    return ()


def _parameters_of(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function) if hasattr(function, "__wrapped__") else function, "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount]


def _masks_in(named: list[tuple[Any, Any]], depth: int) -> list[tuple[Tensor, bool]]:
    """Each with whether it marks the padding."""
    masks = []
    for name, value in named:
        if isinstance(value, Tensor):
            if name in _MARKS_PADDING and _is_readable(value) and _covers_one(value, named):
                masks.append((value, _MARKS_PADDING[name]))
        elif value is not None and depth and (parts := _parts_of(value)):
            masks += _masks_in(parts, depth - 1)
    return masks


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        with suppress(NotImplementedError):
            return list(value.items()) if len(value) <= _LARGEST_MAPPING else []
    if isinstance(value, tuple | list) and len(value) <= _LONGEST_TUPLE:
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=False))
    if dataclasses.is_dataclass(type(value)):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return []


def _is_readable(mask: Tensor) -> bool:
    if type(mask) is not Tensor or mask.is_meta or mask.is_nested or mask.layout is not torch.strided:
        return False
    return mask.ndim == 2 and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _covers_one(mask: Tensor, named: list[tuple[Any, Any]]) -> bool:
    """It has one entry for each token of an input. A square of pairs has not, nor a mask over a cache as well."""
    rows, columns = mask.shape
    for _, other in named:
        is_input = other is not mask and isinstance(other, Tensor) and not other.is_nested
        if is_input and tuple(other.shape)[:2] in ((rows, columns), (columns, rows)):
            return True
    return False
