"""An event as torch.profiler writes it, with the fields that are used. The others are skipped without being decoded."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, field

_Microseconds = Annotated[float, Meta(gt=-4e15, lt=4e15)]
_NO_LIST = Raw(b"null")


class Args(Struct, gc=False):
    """Other tools' events may use the same keys for anything, so no type is demanded."""

    external_id: Any = field(default=None, name="External id")
    old_external_id: Any = field(default=None, name="external id")
    correlation: Any = None
    sequence: Any = field(default=None, name="Sequence number")
    forward_thread: Any = field(default=None, name="Fwd thread id")
    hierarchy: Any = field(default="", name="Module Hierarchy")
    kernel_backend: Any = None

    # These stay text, since most calls repeat an earlier one.
    shapes: Raw = field(default=Raw(), name="Input Dims")
    old_shapes: Raw = field(default=Raw(), name="Input dims")
    types: Raw = field(default=_NO_LIST, name="Input type")
    strides: Raw = field(default=_NO_LIST, name="Input Strides")
    values: Raw = field(default=_NO_LIST, name="Concrete Inputs")

    device: Any = None
    stream: Any = None
    copied_bytes: Any = field(default=None, name="bytes")
    mtia_copied_bytes: Any = field(default=None, name="size")

    collective: Any = field(default=None, name="Collective name")
    elements_in: Any = field(default=None, name="In msg nelems")
    elements_out: Any = field(default=None, name="Out msg nelems")
    dtype: Any = None
    group_size: Any = field(default=None, name="Group size")
    group_name: Any = field(default="", name="Process Group Name")
    group_ranks: Any = field(default="", name="Process Group Ranks")


class Entry(Struct, gc=False):
    """One member of "traceEvents"."""

    ph: Any = None
    cat: Any = ""
    name: Any = ""
    pid: Any = None
    tid: Any = None
    ts: _Microseconds | None = None
    dur: _Microseconds | None = 0.0
    args: Args | None = None


def whole_number(value: Any) -> int | None:
    """None for whatever cannot be a size or an id."""
    return value if type(value) is int and 0 <= value < 2**63 else None
