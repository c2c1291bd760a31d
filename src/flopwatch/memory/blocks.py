"""What is known of one storage, and the list of the largest ones."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from flopwatch.report.paths import merged_path, pattern_of
from flopwatch.report.records import PARTS, HeldTensors, Part

Kind = Literal["parameters", "gradients", "optimizer_state", "activations", "other"]

BEFORE_THE_RUN = -1

_GROUPS_OF_A_PART = 8


@dataclass(slots=True)
class Block:
    """One storage at one size. Its kind, part and module may be corrected, as when it turns out to be a gradient."""

    size: int
    kind: Kind
    part: Part
    module: str
    born: int
    finalizer: weakref.ref[torch.UntypedStorage] | None = None
    op: str = ""
    shape: tuple[int, ...] = ()
    """That of the first tensor met, which may be a view of only a piece."""
    dtype: torch.dtype = torch.uint8
    last_seen: int | None = None
    """Once it is freed: the last operator at which it was alive."""
    product: int = 0
    """The number of the product whose result it is, or is made from. 0 for none."""

    @property
    def numel(self) -> int:
        return self.size // self.dtype.itemsize

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return tuple(self.shape) if torch.Size(self.shape).numel() == self.numel else (self.numel,)


def largest(blocks: Iterable[Block], final_path: Callable[[str], str]) -> tuple[HeldTensors, ...]:
    """Like tensors of like layers are one entry. Each part keeps its first entries, and that of its largest tensor."""
    groups: dict[tuple[Part, str, tuple[int, ...], torch.dtype, str], list[tuple[int, str]]] = defaultdict(list)
    for block in blocks:
        path = final_path(block.module)
        key = (block.part, block.op, block.whole_shape, block.dtype, pattern_of(path))
        groups[key].append((block.size, path))
    entries = [
        HeldTensors(
            part=part,
            shape=shape,
            dtype=str(dtype).removeprefix("torch."),
            op=op,
            module=merged_path({path for _, path in members}),
            count=len(members),
            bytes=sum(size for size, _ in members),
        )
        for (part, op, shape, dtype, _), members in groups.items()
    ]
    entries.sort(key=lambda entry: (-entry.bytes, PARTS.index(entry.part), entry.module, entry.op))
    kept: set[HeldTensors] = set()
    for part in PARTS:
        if own := [entry for entry in entries if entry.part == part]:
            kept.update(own[:_GROUPS_OF_A_PART], [max(own, key=lambda entry: entry.bytes // entry.count)])
    return tuple(entry for entry in entries if entry in kept)
