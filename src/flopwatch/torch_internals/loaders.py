"""The iterator of a DataLoader."""

from __future__ import annotations

from typing import NamedTuple

from torch.utils.data.dataloader import _BaseDataLoaderIter

NEXT_BATCH = ("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")


class Workers(NamedTuple):
    number: int = 0
    batches_ahead: int = 0
    """How many batches they may have ready."""


def workers_of(source: object) -> Workers:
    """There are none for anything but a DataLoader's iterator."""
    if not isinstance(source, _BaseDataLoaderIter):
        return Workers()
    return Workers(source._num_workers, source._num_workers * (getattr(source, "_prefetch_factor", 0) or 0))
