"""What a report says and in which order, for the terminal, Markdown and notebooks alike."""

from __future__ import annotations

from flopwatch.errors import InputError
from flopwatch.render.document import Section
from flopwatch.render.sections import memory, modules, operators, overview, roofline
from flopwatch.render.tree import module_tree
from flopwatch.report.report import Report


def report_sections(report: Report, *, depth: int | None = None, top: int | None = None) -> list[Section]:
    """A section appears only when the report has its data."""
    for name, limit in (("depth", depth), ("top", top)):
        if limit is not None and limit < 0:
            raise InputError(f"{name} must be 0 or more, not {limit}.")
    tree = module_tree(report)
    sections = [
        overview.what_ran(report),
        overview.totals(report, tree.totals),
        overview.uncounted(report, top),
        overview.time(report, tree.totals),
        roofline.roofline(report, top),
        memory.memory(report, tree, top),
        modules.modules(report, tree, depth),
        modules.leaders(report, tree, depth, top),
        operators.operators(report, tree.totals, top),
        operators.collectives(report),
    ]
    return [section for section in sections if section is not None]
