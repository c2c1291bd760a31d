"""The iterator of a DataLoader."""

from __future__ import annotations

from torch.utils.data.dataloader import _BaseDataLoaderIter

NEXT_BATCH = ("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")


def batches_ahead(source: object) -> int:
    """How many batches this iterator's workers may have ready. 0 for anything else."""
    if not isinstance(source, _BaseDataLoaderIter):
        return 0
    return source._num_workers * (getattr(source, "_prefetch_factor", 0) or 0)
