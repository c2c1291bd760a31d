"""What an optimizer costs for each byte of weights, from a count of its real code on one layer."""

from __future__ import annotations

from functools import cache

import torch
from torch import nn

from flopwatch.counting.count import count
from flopwatch.planning.forecasts.training.job import Update

_WIDTH = 4096


@cache
def update_of(optimizer: str, dtype: str) -> Update:
    """`dtype` is that of the weights that it updates."""
    with torch.device("meta"):
        layer = nn.Linear(_WIDTH, _WIDTH, bias=False, dtype=getattr(torch, dtype))
        token = torch.empty(1, _WIDTH, dtype=layer.weight.dtype)
    report = count(layer, token, optimizer=optimizer, weight_free=True, hardware="h100-sxm")
    assert report.memory is not None
    parts, size = report.memory.by_part, layer.weight.nbytes
    moved = sum(row.bytes for row in report.rows if row.phase == "optimizer")
    return Update(parts["optimizer_state"] / size, parts["optimizer_temporaries"] / size, moved / size)
