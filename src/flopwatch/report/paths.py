"""Dotted module paths, as `named_modules()` gives them. The root is the empty path."""

from __future__ import annotations

import re
from collections.abc import Iterable

_OWN = "(own)"
_SHOWN_RANGES = 3
_ELLIPSIS = "..."
_LAYER_NUMBER = re.compile(r"(?<![^._])[0-9]{1,9}(?![^.])")
ANY_NUMBER = "\0"

WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""What torch.compile, checkpoint_wrapper and FSDP call the module that they wrap. Paths leave these out."""


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent and name else parent or name


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def lineage(path: str) -> list[str]:
    """The path itself, then its ancestors up to the root."""
    names = path.split(".") if path else []
    return [".".join(names[:depth]) for depth in range(len(names), -1, -1)]


def depth_of(path: str) -> int:
    return path.count(".") + 1 if path else 0


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def own_name(path: str) -> str:
    """The name of the row that holds a parent's work beside its submodules."""
    return f"{path} {_OWN}" if path else _OWN


def owner_named(name: str) -> str | None:
    """The inverse of `own_name`; None for any other name."""
    return name.removesuffix(_OWN).removesuffix(" ") if name.endswith(_OWN) else None


def without_wrappers(path: str) -> str:
    return ".".join(name for name in path.split(".") if name not in WRAPPED)


def pattern_of(path: str) -> str:
    """What like layers share: the path with `ANY_NUMBER` for the 3 of "layers.3.mlp", or of "Block_3"."""
    return _LAYER_NUMBER.sub(ANY_NUMBER, path)


def merged_path(paths: Iterable[str]) -> str:
    """One name, such as "layers.0-31.mlp", for paths or names that differ only in the numbers that end their parts.

    The page's search (search.js) reads it back.
    """
    levels = zip(*(path.split(".") for path in paths), strict=True)
    return ".".join(_range_name(set(names)) for names in levels)


def _range_name(names: set[str]) -> str:
    """Such as "0-31", "block1-4", "0-2,4-6" or "0,2,...,30"."""
    if len(names) == 1:
        return min(names)
    stem = min(names).rstrip("0123456789")
    numbers = {int(name.removeprefix(stem)) for name in names}
    starts, ends = (sorted(numbers - {number + step for number in numbers}) for step in (1, -1))
    ranges = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    if len(ranges) > _SHOWN_RANGES:
        ranges[2:-1] = ["..."]
    return stem + ",".join(ranges)


def shortened(path: str, width: int) -> str:
    """With as many of its last names as fit, which say most. The last one is always whole."""
    names = path.split(".")
    if len(path) <= width or len(names) < 3:
        return path
    kept = [names.pop()]
    while len(names) > 1 and len(".".join([names[-1], *kept])) + len(_ELLIPSIS) <= width:
        kept.insert(0, names.pop())
    return _ELLIPSIS + ".".join(kept)
