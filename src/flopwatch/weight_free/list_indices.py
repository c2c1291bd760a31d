"""Keeps the values of a Python list that indexes a tensor, as in `ids[[0, 2]]`.

On the meta device torch drops them before any operator runs, and only a function mode sees the list. That slows every
use of a tensor, so a step gets one only for a second try, after it has missed such values. Replacing
`Tensor.__getitem__` would leave a trace: Python takes a tensor for a sequence ever after.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class KnownListIndices(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _INDEXING and args[0].is_meta:
            tensor, index, *rest = args
            index = tuple(map(_as_tensor, index)) if isinstance(index, tuple) else _as_tensor(index)
            args = (tensor, index, *rest)
        return func(*args, **(kwargs or {}))


def _as_tensor(index: Any) -> Any:
    if isinstance(index, list | range) and index and all(isinstance(each, int) for each in index):
        return torch.tensor(list(index), device="meta")
    return index
