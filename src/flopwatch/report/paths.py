"""Dotted module paths, as `named_modules()` gives them. The root is the empty path."""

from __future__ import annotations

_OWN = "(own)"

WRAPPED = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
"""What torch.compile, checkpoint_wrapper and FSDP call the module that they wrap. Paths leave these out."""


def join(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent and name else parent or name


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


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
