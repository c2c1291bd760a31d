"""Adds to what a report says about its own assumptions. Needs no torch."""

from __future__ import annotations

from dataclasses import replace

from flopwatch.report.report import Report


def with_notes(report: Report, *notes: str) -> Report:
    return replace(report, run=replace(report.run, notes=(*report.run.notes, *notes)))
