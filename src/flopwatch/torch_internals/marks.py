"""Two operators that do nothing but tell listeners where a graph has got to."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import torch

MARK = "flopwatch::mark"
UNSEEN = "flopwatch::unseen"


class InlinedModule(NamedTuple):
    path: str
    type: str
    weights: list[Any]


class Listener(Protocol):
    def on_mark(self, path: str, is_call: bool) -> None: ...

    def on_unseen(self, op: str) -> None: ...


listeners: list[Listener] = []


def mark(path: str, is_call: bool) -> None:
    for listener in tuple(listeners):
        listener.on_mark(path, is_call)


def _unseen(op: str) -> None:
    for listener in tuple(listeners):
        listener.on_unseen(op)


_library = torch.library.Library("flopwatch", "FRAGMENT")
for _schema, _kernel in (("mark(str path, bool is_call) -> ()", mark), ("unseen(str op) -> ()", _unseen)):
    # Conservative, or the JIT would drop a call that returns nothing.
    _library.impl(_library.define(_schema, alias_analysis="CONSERVATIVE"), _kernel, "CompositeExplicitAutograd")
