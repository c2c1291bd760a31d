"""A report as text."""

from __future__ import annotations

from flopwatch.render.console import text_of
from flopwatch.render.sections import report_sections
from flopwatch.report.report import Report


def plain_text(report: Report, *, depth: int | None = None, top: int | None = None) -> str:
    return text_of(report_sections(report, depth=depth, top=top))
