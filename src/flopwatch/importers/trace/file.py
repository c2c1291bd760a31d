"""A Chrome trace on disk, read in batches of events. It may be gzipped, start with a BOM, or be a bare array of events.

The limits keep a wrong or damaged file from costing minutes or gigabytes.
"""

from __future__ import annotations

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from flopwatch.errors import InputError
from flopwatch.files import PathLike, will_read
from flopwatch.progress import Progress

T = TypeVar("T")

MAX_GB = 2.0
"""The default limit on a trace's size after decompression."""
MAX_GAP_BYTES = 16 * 10**6
"""The most text in one event, or before, between or after the events."""
MAX_JSON_DEPTH = 64
MAX_EVENT_DEPTH = 256
"""The most operators and modules inside one another."""

_CHUNK_BYTES = 2**18
_MB = 10**6
_EXPORT = "Write one with torch.profiler's export_chrome_trace."

_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)'
_TOKEN = re.compile(_STRING + rb"|[][{}]", re.DOTALL)
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_OBJECTS = re.compile(rb"\}\s*,\s*\{")
_COMMA = re.compile(rb"\s*,")
_NO_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_ONE_BRACKET = bytes.maketrans(b"{}", b"[]")

# Releases of torch have written bare inf and nan, and names with control characters or a Windows path's backslashes.
_STRING_OR_NO_NUMBER = re.compile(rb"(" + _STRING + rb")|-?\b(?:inf|nan|Infinity|NaN)\b", re.DOTALL)
_ESCAPE_OR_CONTROL = re.compile(
    rb'(\\ud[89ab]..\\ud[c-f]..|\\u(?!d[89a-f])[0-9a-f]{4}|\\(?-i:["\\/bfnrt]))|[\\\x00-\x1f]', re.IGNORECASE
)


class Metadata(msgspec.Struct, rename="camel"):
    """What stands beside the events."""

    device_properties: Any = None
    distributed_info: Any = None


class TraceFile:
    """Opening it refuses whatever can be told without parsing: no JSON, too large, cut short."""

    def __init__(self, path: PathLike, max_gb: float, progress: Progress) -> None:
        will_read(path, "the trace")
        self.name = os.fspath(path)
        self.head = self.tail = b""
        """The text before the first event, and after the last. Each is known once the reading has passed it."""
        self.metadata = Metadata()
        self._path = Path(os.path.expanduser(path))
        self._max_gb = max_gb
        self._progress = progress
        self._is_size_checked = False
        if os.path.isdir(self._path):
            raise InputError(f"{self.name} is a folder. Give one of the traces in it, or use read_traces for them all.")
        if os.path.exists(self._path) and not os.path.isfile(self._path):
            raise InputError(f"{self.name} is not a regular file. Save the trace to one first.")
        with self._explaining_errors():
            with self._path.open("rb") as stream:
                self._is_gzip = stream.read(2) == b"\x1f\x8b"
                self._stored_size = stream.seek(0, os.SEEK_END)
                stream.seek(max(self._stored_size - 100, 0))
                self._last_byte = b"" if self._is_gzip else stream.read().rstrip(b" \t\r\n\0")[-1:]
            start, _ = next(self._raw_chunks(), (b"", 0))
            self._encoding = json.detect_encoding(start)
            opening = start.decode(self._encoding, "replace").lstrip()[:1]
            if opening not in ("{", "["):
                raise self._no_trace("it is not JSON" if opening else "it is empty")
            self._is_bare_array = opening == "["

    def batches(self, kind: type[T], stage: str) -> Iterator[list[T]]:
        """The entries of the event array, each decoded as a `kind`."""
        decoder = msgspec.json.Decoder(list[kind], strict=False)  # type: ignore[valid-type]
        with self._explaining_errors():
            chunks = self._chunks(stage)
            text, done, is_closed = self._read_head(chunks), 0, False
            while not is_closed:
                events, text, is_closed = self._take_events(text, decoder, done)
                if events:
                    # This spares the wait for the end of a long file.
                    if not done and self._last_byte not in (b"", b"]" if self._is_bare_array else b"}"):
                        raise self._truncated()
                    done += len(events)
                    yield events
                if not is_closed and len(text) < _CHUNK_BYTES and (chunk := next(chunks, b"")):
                    text += chunk
                elif not is_closed and not events:
                    text = self._longer(text, chunks)
            self._read_tail(text, chunks)
        if not done:
            raise self._no_events()

    def bad_event(self, position: int) -> InputError:
        return InputError(
            f"{self.name} is no torch.profiler trace, or a damaged one: event {position + 1:,} has a missing or "
            "invalid name, time or shape. Export it again with export_chrome_trace."
        )

    def _read_head(self, chunks: Iterator[bytes]) -> bytes:
        """Returns the text that has been read beyond it."""
        text = b""
        while True:
            text = self._longer(text, chunks)
            for token, depth in self._tokens(text, 0):
                opening = token if self._is_bare_array else _EVENTS_KEY.match(text, token.start())
                if opening and depth == 1:
                    self.head = text[: opening.end()]
                    return text[opening.end() :]
                if not depth:
                    raise self._no_events()

    def _take_events(
        self, text: bytes, decoder: msgspec.json.Decoder[list[T]], done: int
    ) -> tuple[list[T], bytes, bool]:
        """The whole events at the start of the text, the text after them, and whether they are the last."""
        if (cut := _likely_cut(text)) and not _may_be_too_deep(text[: cut.start()]):
            # Only a cut between two events leaves valid JSON.
            with suppress(msgspec.DecodeError, RecursionError):
                return decoder.decode(b"[%b}]" % text[: cut.start()]), text[cut.end() - 1 :], False
        end, rest, is_closed = self._exact_cut(text)
        array = _repaired(b"[%b]" % text[:end])
        try:
            return decoder.decode(array), text[rest:], is_closed
        except msgspec.ValidationError:
            entries = enumerate(msgspec.json.decode(array, type=list[msgspec.Raw]), done)
            return [self._decoded_alone(*each, decoder) for each in entries], text[rest:], is_closed

    def _decoded_alone(self, position: int, entry: msgspec.Raw, decoder: msgspec.json.Decoder[list[T]]) -> T:
        """Only spans are read, so any other event may hold what it likes. It stands as an empty one."""
        with suppress(msgspec.ValidationError):
            return decoder.decode(b"[%b]" % entry)[0]
        with suppress(msgspec.ValidationError):
            if bytes(msgspec.json.decode(entry, type=dict[str, msgspec.Raw]).get("ph", b"")) != b'"X"':
                return decoder.decode(b"[{}]")[0]
        if position or bytes(entry).startswith(b"{"):
            raise self.bad_event(position)
        raise self._no_trace("its array holds no events")

    def _exact_cut(self, text: bytes) -> tuple[int, int, bool]:
        """Where the whole events end, where the rest begins, and whether the array ends there."""
        array_depth, end, rest = 1 if self._is_bare_array else 2, 0, 0
        for token, depth in self._tokens(text, array_depth):
            if depth < array_depth:
                return token.start(), token.start(), True
            if depth == array_depth and (comma := _COMMA.match(text, token.end())):
                end, rest = comma.span()
        return end, rest, False

    def _read_tail(self, text: bytes, chunks: Iterator[bytes]) -> None:
        for chunk in chunks:
            # Blank space may follow without end.
            text = text + chunk if chunk.strip() else text
            self._check_gap(text)
        self.head, self.tail = _repaired(self.head), _repaired(text)
        around = self.head + self.tail
        if [depth for _, depth in self._tokens(around, 0)][-1]:
            raise self._truncated()
        if self._is_bare_array:
            msgspec.json.decode(around)
        else:
            self.metadata = msgspec.json.decode(around, type=Metadata)

    def _tokens(self, text: bytes, depth: int) -> Iterator[tuple[re.Match[bytes], int]]:
        """Each string and bracket, with the depth after it. This is exact, and slow."""
        for token in _TOKEN.finditer(text):
            depth += (token[0] in b"[{") - (token[0] in b"]}")
            if depth > MAX_JSON_DEPTH:
                raise self._no_trace(f"its JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
            yield token, depth

    def _longer(self, text: bytes, chunks: Iterator[bytes]) -> bytes:
        """At least twice as long where the file allows, so that scanning it anew each time stays linear."""
        self._check_gap(text)
        longer = text
        for chunk in chunks:
            longer += chunk
            if len(longer) > min(2 * len(text), MAX_GAP_BYTES):
                break
        if len(longer) == len(text):
            raise self._truncated()
        return longer

    def _check_gap(self, text: bytes) -> None:
        if len(text) > MAX_GAP_BYTES:
            raise self._no_trace(f"it runs past the limit of {MAX_GAP_BYTES // _MB} MB without a whole event")

    def _chunks(self, stage: str) -> Iterator[bytes]:
        """The text in UTF-8. torch can write invalid bytes into names; they are replaced."""
        decoder, done = codecs.getincrementaldecoder(self._encoding)("replace"), 0
        for raw, stored in self._raw_chunks():
            done += len(raw)
            expected = done * self._stored_size // stored
            if expected > self._max_gb * 10**9 and not self._is_size_checked:
                self._check_size()
            self._progress.update(stage, done // _MB, expected // _MB)
            if chunk := decoder.decode(raw).encode():
                yield chunk

    def _raw_chunks(self) -> Iterator[tuple[bytes, int]]:
        """Each with the bytes of the file that have been read for it."""
        with self._path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if self._is_gzip else file
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk, file.tell()

    def _check_size(self) -> None:
        """gzip's own size field wraps around, so a file that may be too large is unpacked once without parsing it."""
        size, limit = 0 if self._is_gzip else self._stored_size, self._max_gb * 10**9
        for chunk, _ in self._raw_chunks() if self._is_gzip else ():
            size += len(chunk)
            self._progress.update("Unpacking the trace, MB", size // _MB)
            if size > limit:
                break
        if size > limit:
            raise InputError(
                f"{self.name} is larger than the limit of {self._max_gb:g} GB{' once decompressed' * self._is_gzip}. "
                "Record fewer steps, or raise the limit with --max-gb (max_gb= in Python)."
            )
        self._is_size_checked = True

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except EOFError:
            raise self._truncated() from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{self.name} is a damaged gzip file ({error}). Copy or export it again.") from None
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}. Check the path.") from None
        except msgspec.DecodeError as error:
            cause = re.sub(r"^JSON is malformed: | \(byte \d+\)$", "", str(error))[:100]
            raise InputError(f"{self.name} is no trace, or a damaged one: invalid JSON ({cause}). {_EXPORT}") from None

    def _no_trace(self, cause: str) -> InputError:
        return InputError(f"{self.name} is not a Chrome trace: {cause}. {_EXPORT}")

    def _no_events(self) -> InputError:
        return self._no_trace('it has no events under "traceEvents"')

    def _truncated(self) -> InputError:
        return InputError(
            f"{self.name} is truncated: it ends in the middle. Copy it again, or export it again and let that finish."
        )


def _likely_cut(text: bytes) -> re.Match[bytes] | None:
    """The last place where one object follows another. That is nearly always between two events."""
    end = len(text)
    while (end := text.rfind(b"}", 0, end)) >= 0:
        if cut := _BETWEEN_OBJECTS.match(text, end):
            return cut
    return None


def _may_be_too_deep(text: bytes) -> bool:
    """Each round takes off the innermost level. Brackets in strings can only cost an exact look."""
    brackets = text.translate(_ONE_BRACKET, _NO_BRACKETS)
    for _ in range(8):
        brackets = brackets.replace(b"[]", b"")
    return brackets.count(b"[") > MAX_JSON_DEPTH - 10


def _repaired(text: bytes) -> bytes:
    def repair(token: re.Match[bytes]) -> bytes:
        return _ESCAPE_OR_CONTROL.sub(lambda found: found[1] or b"?", token[1]) if token[1] else b"null"

    return _STRING_OR_NO_NUMBER.sub(repair, text)
