"""`flopwatch.diff`, which takes traces as well as reports."""

from __future__ import annotations

import os
from contextlib import suppress

from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.importers.trace.file import MAX_GB
from flopwatch.importers.trace.folders import find_traces, is_trace
from flopwatch.importers.trace.workers import read_all
from flopwatch.report import differences
from flopwatch.report.report import Report


def diff(
    old: Report | PathLike, new: Report | PathLike, *, step: int | None = None, max_gb: float = MAX_GB
) -> differences.Diff:
    """Compare two reports. Either may be the file that it was saved to, or a torch.profiler trace.

    `step` and `max_gb` are those of `read_trace`, for each side that is a trace file.
    """
    for side in (old, new):
        if isinstance(side, str | os.PathLike) and (inside := _traces_in(side)):
            raise InputError(
                f"{side} is a folder of traces, and a diff compares two files. Give one trace of each run, such as "
                f"{inside[0]}. `flopwatch trace` compares the ranks in a folder."
            )
    traces = [os.fspath(side) for side in (old, new) if not isinstance(side, Report) and is_trace(side)]
    if not traces:
        if step is not None:
            raise InputError("A step is picked from a trace file, and both sides are reports. Leave the step out.")
        return differences.diff(old, new)
    reports = {}
    for file, result in read_all(list(dict.fromkeys(traces)), step, max_gb).items():
        if isinstance(result, InputError):
            raise result
        reports[file] = result.report
    old, new = (side if isinstance(side, Report) else reports.get(os.fspath(side), side) for side in (old, new))
    return differences.diff(old, new)


def _traces_in(path: PathLike) -> list[str]:
    with suppress(InputError):
        if os.path.isdir(os.path.expanduser(path)):
            return find_traces(path).files
    return []
