"""Runs a denoiser once for each set of shapes, and gives its later calls that count and that result.

The pipeline's own loop still runs, so the number of calls is the scheduler's, whatever that makes of the steps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from flopwatch.capture import Observer, Options, Session
from flopwatch.counting.counter import session_for
from flopwatch.overriding import overriding
from flopwatch.report.records import Row
from flopwatch.report.report import Report

_FIGURES = ("calls", "macs", "other_flops", "bytes")


@dataclass
class _FirstCall:
    path: str
    report: Report
    result: Any
    repeats: int = 0


class Repeats(Observer):
    def __init__(self, components: Mapping[str, nn.Module], options: Options) -> None:
        self._components = components
        self._options = Options(attention=options.attention)
        self._calls: dict[Hashable, _FirstCall] = {}

    def start(self, session: Session, undo: ExitStack) -> None:
        for path, module in self._components.items():
            undo.enter_context(overriding(vars(module), forward=partial(self._call, path, module.forward)))

    def _call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            key = (path, _shapes((args, kwargs)))
        except TypeError:
            return forward(*args, **kwargs)
        if key in self._calls:
            self._calls[key].repeats += 1
        else:
            session = session_for(self._components[path], self._options)
            with session:
                result = forward(*args, **kwargs)
            self._calls[key] = _FirstCall(path, session.report(), result)
        return self._calls[key].result

    def finish(self, report: Report) -> Report:
        rows = list(report.rows)
        places = {_without_figures(row): place for place, row in enumerate(rows)}
        calls: Counter[str] = Counter()
        for first in (each for each in self._calls.values() if each.repeats):
            for row in first.report.rows:
                row = row._replace(module=f"{first.path}.{row.module}".rstrip("."))
                place = places.setdefault(_without_figures(row), len(rows))
                if place == len(rows):
                    rows.append(row._replace(calls=0, macs=0, other_flops=0, bytes=0))
                old = rows[place]
                sums = {name: getattr(old, name) + first.repeats * getattr(row, name) for name in _FIGURES}
                rows[place] = old._replace(**sums)
            calls.update({f"{first.path}.{each.path}": first.repeats * each.calls for each in first.report.modules})
        modules = tuple(each._replace(calls=each.calls + calls[each.path]) for each in report.modules)
        return replace(report, rows=tuple(rows), modules=modules)


def _without_figures(row: Row) -> Hashable:
    """The cost of one call stays, since it tells rows apart."""
    each = tuple(getattr(row, name) // row.calls for name in _FIGURES)
    return row.module, row.phase, row.op, row.inputs, row.dtype, row.uncounted, each, repr(row.call)


def _shapes(value: Any) -> Hashable:
    """Raises TypeError for an object that may carry state from one call to the next, such as a cache."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    if isinstance(value, dict):
        return _shapes(list(value.items()))
    if isinstance(value, float):  # A time or a strength, and no size.
        return float
    if value is None or isinstance(value, int | str):
        return value
    raise TypeError
