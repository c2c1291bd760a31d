"""The saved form of a report: versioned JSON that holds every field of the records.

A new field with a default needs nothing here. Any other change to the records needs the next `VERSION` and an entry
in `_MIGRATIONS`, so that every file ever saved still loads.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import reprlib
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.report import paths
from flopwatch.report.call import Call, Cost, TensorSpec
from flopwatch.report.decoding import MismatchError, decoder_for
from flopwatch.report.device_time import MOST_EVENTS
from flopwatch.report.records import PARTS, Memory
from flopwatch.report.report import Report
from flopwatch.version import __version__

FORMAT = "flopwatch-report"
VERSION = 1
LARGEST_FILE_BYTES = 512 * 2**20

Document = dict[str, Any]

_MIGRATIONS: dict[int, Callable[[Document], Document]] = {}
"""By version: the function that turns a document of that version into one of the next."""

COUNTS = (
    "macs",
    "matmul_flops",
    "model_flops",
    "flops",
    "bytes",
    "params",
    "trainable_params",
    "active_params",
    "communicated_bytes",
)
_MAX_DEPTH = 32
_TABLES = ("modules", "rows")
_SAVE_AGAIN = "Save the report again, with -o report.json or report.save('report.json')."


def to_json(report: Report) -> str:
    """The whole report. Its tables come last, with a line for each entry, which suits `head`, `grep` and `git diff`."""
    head = {"format": FORMAT, "version": VERSION, "flopwatch_version": __version__, "totals": _totals(report)}
    head |= {
        field.name: getattr(report, field.name) for field in dataclasses.fields(report) if field.name not in _TABLES
    }
    members = [json.dumps(head, indent=2, default=dataclasses.asdict).removesuffix("\n}")]
    calls = {id(row.call): row.call for row in report.rows if row.call is not None}
    numbers = {key: number for number, key in enumerate(calls)}
    tables = {
        "modules": (module._asdict() for module in report.modules),
        "calls": map(_encode_call, calls.values()),
        "rows": ({**row._asdict(), "call": numbers.get(id(row.call))} for row in report.rows),
    }
    for name, records in tables.items():
        lines = ",".join(f"\n    {json.dumps(record)}" for record in records)
        members.append(f'  "{name}": [{lines}\n  ]')
    return ",\n".join(members) + "\n}\n"


def load(path: PathLike) -> Report:
    """Read a report that was saved as JSON, by this or any earlier release."""
    document = _parse(_read(path), path)
    try:
        return _report_of(_upgraded(document, path))
    except MismatchError as error:
        raise InputError(f"{path} is damaged: {error}. {_SAVE_AGAIN}") from None


def _totals(report: Report) -> Document:
    totals = {name: getattr(report, name) for name in (*COUNTS, "uncounted", "attention", "seconds", "peak_bytes")}
    totals["phases"] = {
        name: {figure: getattr(phase, figure) for figure in ("macs", "matmul_flops", "flops", "bytes", "seconds")}
        for name, phase in report.by_phase().items()
    }
    return totals


def _read(path: PathLike) -> bytes:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            # A pipe has no size, so the read is bounded too.
            if os.fstat(stream.fileno()).st_size <= LARGEST_FILE_BYTES:
                content = stream.read(LARGEST_FILE_BYTES + 1)
                if len(content) <= LARGEST_FILE_BYTES:
                    return content
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Give the path of a report saved as .json.") from None
    raise InputError(
        f"{path} is larger than {LARGEST_FILE_BYTES // 2**20} MiB, the limit for a report. "
        "If it is a profiler trace, use `flopwatch trace`; else save a part, such as report.module(name)."
    )


def _parse(content: bytes, path: PathLike) -> Document:
    encoding = json.detect_encoding(content)
    text = content.decode(encoding, errors="replace")
    if not text.strip():
        raise InputError(f"{path} is empty. {_SAVE_AGAIN}")
    document = None
    # Searching first spares parsing a large file of another kind.
    if FORMAT in text:
        try:
            document = json.loads(content)
        except json.JSONDecodeError as error:
            is_cut = error.pos >= len(error.doc) or (error.pos and not text.rstrip().endswith("}"))
            fault = "is cut short" if is_cut else f"is not valid JSON at line {error.lineno}"
            raise InputError(f"{path} is damaged: it {fault}. {_SAVE_AGAIN}") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is damaged: it is not valid {encoding.upper()} text. {_SAVE_AGAIN}") from None
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be a flopwatch report. {_SAVE_AGAIN}") from None
        except ValueError:
            raise InputError(f"{path} is damaged: it holds a number of thousands of digits. {_SAVE_AGAIN}") from None
    if isinstance(document, dict) and document.get("format") == FORMAT:
        return document
    if '"flopwatch-ranks"' in text[:100]:
        raise InputError(
            f"{path} is a table of ranks, not a report. To see the table, give `flopwatch trace` the traces again. "
            "For a report, give it one rank's trace."
        )
    if '"flopwatch-diff"' in text[:100]:
        raise InputError(f"{path} is a diff, not a report. To see it again, give `flopwatch diff` the two reports.")
    if '"traceEvents"' in text:
        raise InputError(f"{path} is a profiler trace, not a flopwatch report. Read it with `flopwatch trace`.")
    raise InputError(f"{path} is not a flopwatch report in JSON. Make one with -o report.json or report.save().")


def _upgraded(document: Document, path: PathLike) -> Document:
    version = document.get("version")
    if type(version) is float and version.is_integer():
        version = int(version)
    if type(version) is not int or version < 1:
        raise MismatchError(f"should be a whole number from 1, not {reprlib.repr(version)}", "version")
    if version > VERSION:
        raise InputError(
            f"{path} was saved by a newer flopwatch: its format is version {reprlib.repr(version)}, "
            f"and this release reads up to {VERSION}. Upgrade flopwatch."
        )
    for old in range(version, VERSION):
        document = _MIGRATIONS[old](document)
    return document


def _report_of(document: Document) -> Report:
    for name in ("run", *_TABLES):
        if name not in document:
            raise MismatchError("is missing", name)
    report: Report = decoder_for(Report)(_with_calls_in_rows(document))
    _check_modules(report)
    if report.hardware and not all([report.hardware.bandwidth, *report.hardware.peak_flops.values()]):
        raise MismatchError("has a peak of 0", "hardware")
    _check_streams(report)
    if report.memory is not None:
        _check_parts(report.memory)
    totals = document.get("totals", {})
    if not isinstance(totals, dict):
        raise MismatchError("should be an object", "totals")
    for name in (*COUNTS, "uncounted"):
        if name in totals and totals[name] != getattr(report, name):
            raise MismatchError("is not what the file adds up to (after an edit, delete the totals)", f"totals.{name}")
    return report


def _check_parts(memory: Memory) -> None:
    for name, parts in (("by_part", memory.by_part), ("curve_by_part", memory.curve_by_part)):
        if unknown := parts.keys() - set(PARTS):
            raise MismatchError(f"has the unknown part {reprlib.repr(min(unknown))}", f"memory.{name}")
    if sum(memory.by_part.values()) != memory.peak_bytes:
        raise MismatchError("does not add up to the peak (after an edit, delete it)", "memory.by_part")
    if any(len(levels) != len(memory.curve) for levels in memory.curve_by_part.values()):
        raise MismatchError("should have a figure for each point of the curve", "memory.curve_by_part")


def _check_streams(report: Report) -> None:
    """The page unpacks them as they are."""
    if (time := report.device_time) is None:
        return
    events, most = 0, min(sum(kernel.calls for kernel in time.kernels), MOST_EVENTS)
    for index, stream in enumerate(time.streams):
        events += stream.events
        try:
            if events > most:
                raise ValueError
            waits, lengths, kernels = stream.columns()
            if min(*map(min, (waits, lengths, kernels))) < 0 or max(kernels) >= len(time.kernels):
                raise ValueError
        except ValueError:
            raise MismatchError("is no stream of events", f"device_time.streams[{index}]") from None


def _check_modules(report: Report) -> None:
    """Selections and renderings rely on the modules forming one tree that holds every row."""
    known: set[str] = set()
    for index, module in enumerate(report.modules):
        if module.path in known:
            raise MismatchError(f"repeats the path {reprlib.repr(module.path)}", f"modules[{index}]")
        parent = paths.parent_of(module.path)
        if module.path != report.root and parent != report.root and parent not in known:
            raise MismatchError(f"comes without its parent {reprlib.repr(parent)} before it", f"modules[{index}]")
        known.add(module.path)
    known.add(report.root)
    for index, row in enumerate(report.rows):
        if row.module not in known:
            raise MismatchError(f"names the unknown module {reprlib.repr(row.module)}", f"rows[{index}]")


# Each call stands once, in `calls`, and rows give its number.


def _encode_call(call: Call) -> Document:
    named = {name: {key: _encode(item) for key, item in getattr(call, name).items()} for name in ("kwargs", "facts")}
    names = {"names": call.names} if call.names else {}
    return {"op": call.op, "args": _encode(call.args), "outputs": _encode(call.outputs), **named, **names}


def _with_calls_in_rows(document: Document) -> Document:
    """Whatever is no number of a call is left for the rows' decoder to refuse."""
    listed, rows = document.get("calls", []), document["rows"]
    if type(listed) is not list:
        raise MismatchError("should be a list", "calls")
    calls = {}
    for number, entry in enumerate(listed):
        try:
            calls[number] = _decode_call(entry)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, MismatchError):
            raise MismatchError("is no operator call", f"calls[{number}]") from None
    for row in rows if type(rows) is list else ():
        if type(row) is dict and type(row.get("call")) in (int, float):
            row["call"] = calls.get(row["call"], row["call"])
    return document


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, TensorSpec | Cost):
        members = ((field.name, getattr(value, field.name), field.default) for field in fields(value))
        return {name: item for name, item, default in members if item != default}
    # JSON has no such numbers.
    if isinstance(value, complex):
        return {"complex": str(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _decode_call(entry: dict[str, Any]) -> Call:
    args, outputs = _decode(entry.get("args", [])), _decode(entry.get("outputs"))
    if not isinstance(args, tuple) or not isinstance(outputs, tuple | None):
        raise TypeError
    kwargs, facts = ({key: _decode(item) for key, item in entry.get(name, {}).items()} for name in ("kwargs", "facts"))
    names = decoder_for(tuple[str, ...])(entry.get("names", []))
    return Call(decoder_for(str)(entry["op"]), args, kwargs, outputs, facts, names)


def _decode(value: Any, depth: int = _MAX_DEPTH) -> Any:
    if not depth:
        raise ValueError
    if type(value) is list:
        return tuple(_decode(item, depth - 1) for item in value)
    if type(value) is not dict:
        return value
    if value.get("float") == "nan":
        return math.nan
    if "complex" in value or "float" in value:
        return complex(value["complex"]) if "complex" in value else float(value["float"])
    return decoder_for(TensorSpec if "shape" in value else Cost)(value)
