"""Finds the traces among other files, by their first bytes."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from flopwatch.errors import InputError
from flopwatch.files import PathLike, check_name

RANK_IN_NAME = re.compile(r"rank[-_=. ]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)

_HEAD_BYTES = 2**20
_GZIP = b"\x1f\x8b"
_ENDINGS = (".json", ".json.gz")
_TRACE_KEY = re.compile(r'"(traceEvents|deviceProperties|distributedInfo)"\s*:|"ph"\s*:\s*"')
_OWN_FORMAT = re.compile(r'\s*\{\s*"format"\s*:\s*"flopwatch-')


class Found(NamedTuple):
    files: list[str]
    """The traces, and what may be damaged ones. Each is here once, whatever its names."""
    others: list[str]
    """The names of a folder's JSON files of another kind."""


def find_traces(paths: PathLike | Iterable[PathLike]) -> Found:
    """A file that is named is taken for a trace. A folder gives those that lie in it, or else in its ranks' folders."""
    given = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not given or not all(isinstance(path, str | os.PathLike) for path in given):
        raise InputError(f"Give a folder of traces, or a list of trace files, not {given!r:.100}.")
    files: dict[str, str] = {}
    others = []
    for path in [os.fspath(path) for path in given]:
        check_name(path, "read")
        found = _in_folder(path) if os.path.isdir(os.path.expanduser(path)) else Found([path], [])
        for file in found.files:
            files.setdefault(os.path.realpath(os.path.expanduser(file)), file)
        others += found.others
    return Found(list(files.values()), others)


def is_trace(path: PathLike) -> bool:
    """False for a pipe, which can be read only once."""
    return os.path.isfile(os.path.expanduser(path)) and _has_trace_keys(_head(path))


def unpacked_bytes(path: PathLike) -> int:
    """An estimate, and 0 for a file that cannot be read."""
    name = os.path.expanduser(path)
    if os.path.isfile(name):
        with suppress(OSError), open(name, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if stream.read(2) != _GZIP:
                return size
            stream.seek(-4, os.SEEK_END)
            # gzip's own size field wraps around at 4 GiB, and deflate shrinks nothing more than 1,032 times.
            stated = min(int.from_bytes(stream.read(4), "little"), 1032 * size)
            return stated if size < 10**8 else max(stated, 20 * size)
    return 0


def in_natural_order(name: str) -> list[tuple[str, int]]:
    """A key that sorts rank2 before rank10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]


def _in_folder(folder: str) -> Found:
    found, folders = _listed(folder)
    if not found.files:
        for inner in folders:
            if RANK_IN_NAME.fullmatch(os.path.basename(inner)):
                files, others = _listed(inner)[0]
                found = Found(found.files + files, found.others + others)
    if not found.files:
        cure = f"Give the folder that holds them, such as {folders[-1]}" if folders else "Give the folder of the traces"
        if len(folders) > 1:
            cure += f", or {os.path.join(folder, '*')} if each rank has its own"
        raise InputError(f"{folder} holds no traces: no .json or .json.gz file of torch.profiler's. {cure}.")
    return found


def _listed(folder: str) -> tuple[Found, list[str]]:
    """What lies directly in it, and its subfolders."""
    try:
        names = sorted(os.listdir(os.path.expanduser(folder)), key=in_natural_order)
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror or error}. Check the path.") from None
    found, folders = Found([], []), []
    for name in names:
        path = os.path.join(folder, name)
        if name.startswith("."):
            continue
        if os.path.isdir(os.path.expanduser(path)):
            folders.append(path)
        elif name.lower().endswith(_ENDINGS):
            head = _head(path)
            if not _is_other_json(head):
                found.files.append(path)
            elif not _OWN_FORMAT.match(head):
                found.others.append(name)
    return found, folders


def _has_trace_keys(head: str) -> bool:
    return not _OWN_FORMAT.match(head) and _TRACE_KEY.search(head) is not None


def _is_other_json(head: str) -> bool:
    """What is no JSON at all may be a damaged trace, and must not be passed over in silence."""
    text = head.lstrip()
    if _has_trace_keys(head) or not text.startswith(("{", "[")):
        return False
    try:
        json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return len(head) >= _HEAD_BYTES // 4  # It goes on beyond the head.
    return True


def _head(path: PathLike) -> str:
    """The start of the text. Empty if there is none to be had, which the reader will explain."""
    name = os.path.expanduser(path)
    if os.path.isfile(name):
        with suppress(OSError, zlib.error), open(name, "rb") as stream:
            head = stream.read(_HEAD_BYTES)
            if head.startswith(_GZIP):
                head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
            return head.decode(json.detect_encoding(head), "replace")
    return ""
