"""Adds graph breaks and recompilations to a report, each with the modules that ran its code."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from types import CodeType

from flopwatch.report.compilation import Compilation
from flopwatch.report.report import Report, with_notes
from flopwatch.torch_internals import compile_log

Functions = Mapping[CodeType, tuple[str, ...]]
"""The Python functions that a step ran, each with the modules that it ran in."""

_NO_RECORD = (
    "Before 2.9, torch keeps no record of a graph break for which it leaves a whole function eager, as in a loop. "
    "Those are not listed; TORCH_LOGS=graph_breaks shows them."
)
_FORGOTTEN = (
    "The compiler remembers only its last {:,} compilations. An earlier graph break for which it left a whole function "
    "eager is not listed, and earlier recompilations have no time."
)


class CompileHistory:
    def __init__(self) -> None:
        self._failures: dict[CodeType, int] = {}
        self._last_steps: dict[CodeType, int] = {}

    def step_ended(self, number: int) -> None:
        failures = compile_log.failed_guard_counts()
        if failures != self._failures:
            self._last_steps.update((code, number) for code, _ in failures.items() - self._failures.items())
            self._failures = failures

    def added_to(self, report: Report, functions: Functions, is_whole_process: bool) -> Report:
        """Unless the report `is_whole_process`, code that its step did not run is another model's, and is left out."""
        breaks, again = [], []
        keeps_all = is_whole_process or not functions
        for each in compile_log.graph_breaks():
            if (modules := _modules_at(functions, each.file, each.line)) or keeps_all:
                breaks.append(replace(each, modules=modules))
        for code, other in compile_log.recompilations().items():
            if (modules := _modules_at(functions, other.file, other.line)) or keeps_all:
                again.append(replace(other, modules=modules, last_step=self._last_steps.get(code) or None))
        if report.compilation is None and not (functions or breaks or again):
            return report
        again.sort(key=lambda each: -each.count)
        compilation = report.compilation or Compilation()
        compilation = replace(compilation, graph_breaks=(*breaks,), recompilations=(*again,))
        return with_notes(replace(report, compilation=compilation), *_limits())


def _limits() -> list[str]:
    notes = [] if compile_log.records_functions_given_up() else [_NO_RECORD]
    if (kept := compile_log.remembered_compilations()) is not None:
        notes.append(_FORGOTTEN.format(kept))
    return notes


def _modules_at(functions: Functions, file: str, line: int) -> tuple[str, ...]:
    """Those of the innermost function around this line."""
    around = [
        code
        for code in functions
        if code.co_filename == file and code.co_firstlineno <= line <= max(each or 0 for *_, each in code.co_lines())
    ]
    return functions[max(around, key=lambda code: code.co_firstlineno)] if around else ()
