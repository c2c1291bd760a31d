"""A report as text."""

from __future__ import annotations

from typing import IO

from flopwatch.render.console import print_sections, text_of
from flopwatch.render.sections import report_sections
from flopwatch.report.report import Report


def plain_text(report: Report) -> str:
    return text_of(report_sections(report))


def print_report(
    report: Report, *, depth: int | None = None, top: int | None = None, file: IO[str] | None = None
) -> None:
    """`depth` is the levels of modules to show, and `top` the length of rankings. By default both suit a screen."""
    print_sections(report_sections(report, depth=depth, top=top), file)
