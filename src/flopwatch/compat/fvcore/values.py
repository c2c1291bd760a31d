"""Stand-ins for the TorchScript values that a handle reads. The method names are TorchScript's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from flopwatch.rules.call import TensorSpec, tensors_in

_KINDS = {TensorSpec: "TensorType", tuple: "ListType", str: "StringType", type(None): "NoneType"}


@dataclass(frozen=True)
class Type:
    content: Any

    def kind(self) -> str:
        kind = type(self.content)
        return _KINDS.get(kind, f"{kind.__name__.capitalize()}Type")

    def sizes(self) -> list[int] | None:
        return list(self.content.shape) if isinstance(self.content, TensorSpec) else None

    def dim(self) -> int | None:
        return self.content.ndim if isinstance(self.content, TensorSpec) else None

    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.content.dtype) if isinstance(self.content, TensorSpec) else None


@dataclass(frozen=True)
class Producer:
    """The node that made a value: a list is made from its items."""

    content: Any

    def inputs(self) -> Iterator[Value]:
        return map(Value, self.content if isinstance(self.content, tuple) else ())


@dataclass(frozen=True)
class Value:
    content: Any
    name: str = ""

    def isCompleteTensor(self) -> bool:
        return isinstance(self.content, TensorSpec)

    def type(self) -> Type:
        return Type(self.content)

    def toIValue(self) -> Any:
        """A constant's value. Tensors, and lists of them, have none."""
        if any(tensors_in([self.content])):
            return None
        return list(self.content) if isinstance(self.content, tuple) else self.content

    def node(self) -> Producer:
        return Producer(self.content)

    def debugName(self) -> str:
        return self.name
