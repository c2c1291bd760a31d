"""Reads an ONNX file without its weights. Those inside it are stepped over, and external ones are never opened."""

from __future__ import annotations

import mmap
import os
from functools import cache

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from flopwatch.errors import InputError
from flopwatch.files import will_read

MOST_NODES = 500_000

_LARGEST_FILE = 2**31
_LARGEST_GRAPH = 2**28
_LARGEST_KEPT = 2**17
"""The bytes of a tensor whose values are kept, since they may decide a shape."""
_MOST_FIELDS = 2_000_000
_DEEPEST = 64

# The ways from a model to its tensors, by the field numbers of onnx.proto.
_INSIDE: dict[str, dict[int, str]] = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_TENSOR_DATA = {4, 5, 6, 7, 9, 10, 11}
_VARINT, _WITH_LENGTH = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}

_OTHER_FILES = {
    b"version https://git-lfs": "is a Git LFS pointer, and not the model. Fetch the model with `git lfs pull`.",
    b"PK\x03\x04": "is a zip archive, as PyTorch's own files are. Unpack it, or export the model to ONNX.",
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"<": "is a web page, and not the model. Download the model's raw file.",
}


class _TooLargeError(Exception):
    pass


def load(path: str) -> onnx.ModelProto:
    will_read(path, "the model file")
    where = os.path.expanduser(path)
    if not os.path.isfile(where):
        raise InputError(
            f"{path} is not a file." if os.path.exists(where) else f"There is no file {path}. Check the path."
        )
    try:
        with open(where, "rb") as file:
            _check_start(path, file.read(64), os.fstat(file.fileno()).st_size)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = onnx.ModelProto.FromString(_Skimmer(data).message("model", 0, len(data), 0))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _TooLargeError:
        raise InputError(f"{path} is too large to count, even without its weights. Count a part of it.") from None
    except (DecodeError, IndexError):
        raise damaged(path) from None
    # The operator sets come last, so a file that is cut between two fields lacks them.
    if not model.graph.output or not (model.opset_import or 0 < model.ir_version < 3):
        raise damaged(path)
    return model


def damaged(path: str) -> InputError:
    return InputError(f"{path} is cut short, damaged, or no ONNX model. Download or export it again.")


def _check_start(path: str, start: bytes, size: int) -> None:
    if not size:
        raise InputError(f"{path} is empty. Download or export it again.")
    for mark, what in _OTHER_FILES.items():
        if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(mark):
            raise InputError(f"{path} {what}")
    if size >= _LARGEST_FILE:
        raise InputError(
            f"{path} has {size / 2**30:.1f} GiB, and an ONNX file holds less than 2. A larger model keeps its weights "
            "in a second file: give the small one that has the graph."
        )


class _Skimmer:
    """Copies protobuf messages, less the values of large tensors. The library's own parser would load them all."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._fields = self._bytes = 0

    def message(self, kind: str, at: int, end: int, depth: int) -> bytes:
        kept = []
        while at < end:
            start = at
            tag, after_tag = self._varint(at)
            field, form = tag >> 3, tag & 7
            if not field or depth > _DEEPEST or form not in (_VARINT, _WITH_LENGTH, *_FIXED_BYTES):
                raise DecodeError
            number, content = (0, after_tag) if form in _FIXED_BYTES else self._varint(after_tag)
            at = content + (number if form == _WITH_LENGTH else _FIXED_BYTES.get(form, 0))
            if at > end:
                raise DecodeError
            self._fields += 1
            if at - content > _LARGEST_KEPT and field in _INSIDE[kind]:
                inner = self.message(_INSIDE[kind][field], content, at, depth + 1)
                kept += [self._data[start:after_tag], _as_varint(len(inner)), inner]
            elif kind != "tensor" or field not in _TENSOR_DATA:
                self._bytes += at - start
                if self._bytes <= _LARGEST_GRAPH:
                    kept.append(self._data[start:at])
            if self._fields > _MOST_FIELDS or self._bytes > _LARGEST_GRAPH:
                raise _TooLargeError
        return b"".join(kept)

    def _varint(self, at: int) -> tuple[int, int]:
        number = 0
        for place in range(10):
            byte = self._data[at + place]
            number |= (byte & 127) << 7 * place
            if byte < 128:
                return number, at + place + 1
        raise DecodeError


def _as_varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _as_varint(number >> 7)


def inlined(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """With each call of one of its own functions replaced by the function's nodes."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}

    @cache
    def called(key: tuple[str, str, str]) -> int:
        return size(functions[key]) if key in functions else 1

    def size(body: onnx.GraphProto | onnx.FunctionProto) -> int:
        nested = sum(size(each.g) for node in body.node for each in node.attribute if each.HasField("g"))
        return nested + sum(called((node.domain, node.op_type, node.overload)) for node in body.node)

    try:
        nodes = size(model.graph)
    except RecursionError:
        raise InputError(f"{name} has a function that calls itself, which ONNX forbids. Export it again.") from None
    if nodes > MOST_NODES:
        raise InputError(f"{name} has {nodes:,} nodes, and at most {MOST_NODES:,} are counted. Count a part of it.")
    if not functions:
        return model
    try:
        return onnx.inliner.inline_local_functions(model)
    except (RuntimeError, onnx.checker.ValidationError):
        return model  # Its calls are then unknown nodes, and listed as uncounted.
