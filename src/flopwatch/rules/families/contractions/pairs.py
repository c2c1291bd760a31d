"""How many query-key pairs attention visits."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Band:
    """Query i sees the keys from i - before to i + after. None is no limit."""

    before: int | None = None
    after: int | None = None
    from_end: bool = False
    """The last query, not the first, lines up with its key. It matters where the lengths differ."""

    def pairs(self, queries: int, keys: int) -> int:
        shift = keys - queries if self.from_end else 0
        reached = queries * keys if self.after is None else _up_to(shift + self.after, queries, keys)
        passed = 0 if self.before is None else _up_to(shift - self.before - 1, queries, keys)
        return reached - passed


EVERYTHING = Band()
CAUSAL = Band(after=0)


def _up_to(diagonal: int, queries: int, keys: int) -> int:
    """The pairs (i, j) with j <= i + diagonal."""

    def first_rows(rows: int) -> int:
        # Row r of an endless lower triangle, cut at `keys` columns, has min(r + 1, keys) entries.
        rising = min(max(rows, 0), keys)
        return rising * (rising + 1) // 2 + max(rows - keys, 0) * keys

    return first_rows(diagonal + queries) - first_rows(diagonal)
