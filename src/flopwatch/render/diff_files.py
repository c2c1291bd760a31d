"""A diff with its budgets: as sections, and as a file."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from fractions import Fraction

from flopwatch.files import PathLike, check_writable, format_of, write_text
from flopwatch.render import summary
from flopwatch.render.differences import FIGURES, diff_sections, percentage
from flopwatch.render.document import Cell, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS
from flopwatch.report.budgets import Budget, Outcome
from flopwatch.report.differences import Change, Diff

_FORMATS = (".md", ".json", ".html", ".txt")


def check_output(path: PathLike) -> str:
    """Returns the extension."""
    check_writable(path)
    return format_of(path, _FORMATS, "a diff")


def limit_text(budget: Budget) -> str:
    return f"+{float(budget.limit * 100):g}%" if budget.is_growth else FIGURES[budget.figure][1](float(budget.limit))


def budget_section(outcomes: Sequence[Outcome]) -> Section:
    rows: list[list[Cell]] = []
    for each in outcomes:
        label, unit = FIGURES[each.budget.figure]
        result = Text("over", "alert") if each.is_over else Text("within")
        rows.append([label, unit(each.change.new), percentage(each.change), limit_text(each.budget), result])
    return Section("Budgets", [Table(("Figure", "New", "Change", "Budget", "Result"), rows)])


def save(diff: Diff, path: PathLike, outcomes: Sequence[Outcome] = (), top: int | None = None) -> None:
    extension = check_output(path)
    opening, *rest = diff_sections(diff, top=top)
    sections = [opening, *([budget_section(outcomes)] if outcomes else []), *rest]
    writers: dict[str, Callable[[], str]] = {".json": lambda: _json(diff, outcomes), ".html": lambda: _page(sections)}
    write_text(path, writers[extension]() if extension in writers else SECTION_FORMATS[extension](sections))


def _page(sections: list[Section]) -> str:
    from flopwatch.render.html import sections_page  # Jinja2 is slow to load.

    return sections_page("What changed", [sections[0]._replace(title="The two reports"), *sections[1:]])


def _json(diff: Diff, outcomes: Sequence[Outcome]) -> str:
    """Every figure to the last digit, and every row of each ranking."""
    document = {
        "format": "flopwatch-diff",
        "version": 1,
        "old": summary.title(diff.old),
        "new": summary.title(diff.new),
        "warnings": diff.warnings,
        "per_step": diff.is_per_step,
        "budgets": [
            {"figure": figure, "growth" if is_growth else "most": _number(limit), "is_over": each.is_over}
            for each in outcomes
            for figure, limit, is_growth in [each.budget]
        ],
        "totals": _plain(diff.totals),
        "device_time": _plain(diff.device_time),
    }
    for name in ("modules", "operators", "kernel_kinds", "kernels"):
        document[name] = [_plain(each._asdict()) for each in getattr(diff, name)]
    return json.dumps(document, indent=2) + "\n"


def _plain(fields: dict[str, Change]) -> dict[str, object]:
    return {name: value._asdict() if isinstance(value, Change) else value for name, value in fields.items()}


def _number(limit: Fraction) -> float:
    return limit.numerator if limit.denominator == 1 else float(limit)
