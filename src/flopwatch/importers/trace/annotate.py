"""Writes a trace back out, with each operator's figures added to its `args`, where Perfetto shows them."""

from __future__ import annotations

import gzip
import os
from collections.abc import Mapping
from contextlib import nullcontext

import msgspec
from msgspec import Raw

from flopwatch.files import PathLike, replacing
from flopwatch.importers.trace.calls import TracedCall
from flopwatch.importers.trace.file import TraceFile

_KEYS = {"flops", "macs", "flops_per_second", "uncounted"}
# Values stay text, so every number keeps its digits.
_DECODER = msgspec.json.Decoder(dict[str, Raw] | None)


def annotation(work: TracedCall) -> bytes:
    """What to add to the `args` of the work's event, as JSON. Empty if it has nothing to show."""
    if work.uncounted:
        return msgspec.json.encode({"uncounted": work.uncounted})
    if not work.flops:
        return b""
    figures: dict[str, float] = {"flops": work.flops, "macs": sum(charge.macs for charge in work.charges)}
    if work.nanoseconds:
        figures["flops_per_second"] = work.flops * 1e9 / work.nanoseconds
    return msgspec.json.encode(figures)


def write_annotated(trace: TraceFile, annotations: Mapping[int, bytes], path: PathLike) -> None:
    """Whole or not at all, and gzipped if the name ends in .gz. `annotations` are by position in the event array."""
    is_gzip, done = os.fspath(path).lower().endswith(".gz"), 0
    with replacing(path) as file, gzip.GzipFile("", "wb", 6, file) if is_gzip else nullcontext(file) as stream:
        stream.write(trace.head)
        for events in trace.batches(Raw, "Annotating the trace, MB"):
            texts = (_annotated(event, annotations.get(position)) for position, event in enumerate(events, done))
            stream.write((b",\n" if done else b"\n") + b",\n".join(texts))
            done += len(events)
        stream.write(b"\n" + trace.tail)


def _annotated(event: Raw, figures: bytes | None) -> bytes:
    """The figures of an earlier annotation give way to the new ones."""
    if figures is None:
        return bytes(event)
    members = _members(event)
    args = {key: value for key, value in _members(members.get("args", b"null")).items() if key not in _KEYS}
    return msgspec.json.encode(members | {"args": args | _members(figures)})


def _members(text: Raw | bytes) -> dict[str, Raw]:
    return _DECODER.decode(text) or {}
