"""The module tree as a table, and the modules that lead at each depth.

An outline chooses the table's rows, so that any model fits a screen or two and each level still adds up.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from flopwatch.render import summary, units
from flopwatch.render.document import Cell, Section, Table, Text
from flopwatch.render.totals import (
    TIME_COLUMNS,
    flops_cell,
    grouped,
    modules_are_timed,
    shown_path,
    sum_of,
    totals_table,
)
from flopwatch.render.tree import ModuleNode, fold_repeats, walk
from flopwatch.report.report import Report, is_trace

_MOST_ROWS = 45
_MOST_SIBLINGS = 24
_INVISIBLE_SHARE = 0.0005

_LEADER_DEPTHS = 5
_WIDEST_PATH = 36
_LEADS = {"time": "seconds", "FLOPs": "flops", "params": "params"}


class OutlineRow(NamedTuple):
    indent: int
    label: str
    node: ModuleNode
    is_open: bool
    """Whether the node's children follow."""


@dataclass(frozen=True)
class Outline:
    """A folded tree down to `depth`. A `brief` one leaves out idle modules and sums up the tail of a long list."""

    root: ModuleNode
    depth: int
    brief: bool

    def entries(self) -> Iterator[OutlineRow]:
        stack = [(0, 0, self.root.name, self.root)]
        while stack:
            indent, level, label, node = stack.pop()
            children = self.children_of(node) if level < self.depth else []
            # "layers" and "0-31" read best as one name.
            named = [
                (f"{label}.{child.name}" if child.name[:1].isdigit() and child.path and level else child.name, child)
                for child in children
            ]
            if level and node.repeats == 1 and len(children) == 1 and children[0].name[:1].isdigit():
                stack.append((indent, level + 1, *named[0]))
                continue
            yield OutlineRow(indent, label, node, bool(children))
            stack.extend((indent + 1, level + 1, name, child) for name, child in reversed(named))

    def children_of(self, node: ModuleNode) -> list[ModuleNode]:
        children = [child for child in node.children if not self._leaves_out(child)]
        if all(child.is_own for child in children):
            return []
        if not self.brief or len(children) <= _MOST_SIBLINGS:
            return children
        ranked = sorted(children, key=lambda child: child.totals.weight, reverse=True)
        rest = set(ranked[_MOST_SIBLINGS - 1 :])
        others = ModuleNode(f"({len(rest):,} smaller rows)", "", totals=sum_of(child.totals for child in rest))
        return [*(child for child in children if child not in rest), others]

    def _leaves_out(self, node: ModuleNode) -> bool:
        if not self.brief:
            return node.is_own and node.totals.is_idle
        # In a timed run, even a container that does no work takes a few microseconds.
        is_quick = (node.totals.seconds or 0) <= _INVISIBLE_SHARE * (self.root.totals.seconds or 0)
        return is_quick and replace(node.totals, seconds=None).is_idle


def outline(root: ModuleNode, depth: int | None) -> Outline:
    """With no `depth`, the deepest outline that stays short."""
    if depth is not None:
        return Outline(root, depth, brief=False)
    best = Outline(root, 1, brief=True)
    while best.depth < _MOST_ROWS and any(
        not entry.is_open and best.children_of(entry.node) for entry in best.entries()
    ):
        deeper = Outline(root, best.depth + 1, brief=True)
        if next(islice(deeper.entries(), _MOST_ROWS, None), None):
            break
        best = deeper
    return best


def modules(report: Report, tree: ModuleNode, depth: int | None) -> Section | None:
    if not tree.children:
        return None
    shown = outline(fold_repeats(tree), depth)
    entries = list(shown.entries())
    parts = [(_label(entry), entry.node.totals) for entry in entries]
    timed = modules_are_timed(report)
    columns = ("Params", "MACs", "FLOPs", "% FLOPs", "Bytes", *(TIME_COLUMNS if timed else ()))
    columns = columns[1:] if timed and is_trace(report) else columns
    table = totals_table("Module", parts, tree.totals, columns, ("Bytes", "MACs", "% FLOPs") if timed else ("Bytes",))
    return Section("Modules", [table, *(Text(note, "faint") for note in _notes(shown, entries))])


def leaders(report: Report, tree: ModuleNode, depth: int | None, top: int | None) -> Section | None:
    """Single modules, not folds: one slow block among its equals shows here."""
    if not modules_are_timed(report):
        return None
    levels: dict[int, list[ModuleNode]] = defaultdict(list)
    for level, node in walk(tree):
        if 0 < level <= (_LEADER_DEPTHS if depth is None else depth) and not node.is_own:
            levels[level].append(node)
    headers = ("Module", "Depth", "Top by", "Time", "FLOPs", *(() if is_trace(report) else ("Params",)))
    rows: list[list[Cell]] = []
    for level, nodes in sorted(levels.items()):
        for node, leads in _leads(nodes, 1 if top is None else top).items():
            totals = node.totals
            flops = flops_cell(totals) if totals.uncounted_calls else units.flops(totals.flops)
            figures = [units.seconds(totals.seconds), flops, units.count(totals.params)]
            top_by = "all three" if len(leads) == len(_LEADS) else ", ".join(leads)
            rows.append([shown_path(report, node.path, _WIDEST_PATH), str(level), top_by, *figures][: len(headers)])
    table = Table(headers, rows, text_columns=(0, 2))
    return Section("Top modules at each depth", [table]) if rows else None


def _leads(nodes: list[ModuleNode], top: int) -> dict[ModuleNode, list[str]]:
    leads: dict[ModuleNode, list[str]] = defaultdict(list)
    for name, figure in _LEADS.items():
        amounts = {node: amount for node in nodes if (amount := getattr(node.totals, figure))}
        for node in heapq.nlargest(top, amounts, key=amounts.__getitem__):
            leads[node].append(name)
    return leads


def _label(entry: OutlineRow) -> Text:
    node = entry.node
    label = "  " * entry.indent + entry.label + (f" x{node.repeats}" if node.repeats > 1 else "")
    kind = _main_operator(node) if node.is_own else "" if node.type == entry.label else node.type
    return Text(f"{label} !", "alert", kind) if _has_gap(entry) else Text(label, aside=kind)


def _main_operator(own: ModuleNode) -> str:
    """Tells a reader that the own work of an attention block, say, is the attention itself."""
    operators = grouped((row for row in own.rows if row.flops or row.bytes or row.uncounted), lambda row: row.op)
    return (
        max(operators, key=lambda op: operators[op].weight, default="").removeprefix("aten::").removeprefix("kernel::")
    )


def _has_gap(entry: OutlineRow) -> bool:
    return bool(entry.node.totals.uncounted_calls) and not entry.is_open


def _notes(shown: Outline, entries: list[OutlineRow]) -> list[str]:
    """A key to the marks that are in the table, and what it leaves out."""
    notes = []
    if repeats := next((entry.node.repeats for entry in entries if entry.node.repeats > 1), None):
        notes.append(f"x{repeats}: {repeats} alike, added up, as are the rows indented under them.")
    if any(entry.node.is_own for entry in entries):
        notes.append("(own): a module's work outside its submodules, and its main operator.")
    if any(map(_has_gap, entries)):
        notes.append("!: has uncounted calls.")
    if shown.root.totals.unrated_seconds and shown.root.totals.flop_rate:
        notes.append(summary.RATE_MEANING)
    hidden = []
    if any(not entry.is_open and shown.children_of(entry.node) for entry in entries):
        hidden.append(f"levels below {shown.depth}")
    if any(entry.is_open and _hides_modules(shown, entry.node) for entry in entries):
        hidden.append("minor modules")
    if hidden:
        deepest = max(level for level, _ in walk(shown.root))
        notes.append(f"Hidden: {' and '.join(hidden)}. See --depth {deepest}, or report.module(name).")
    return notes


def _hides_modules(shown: Outline, parent: ModuleNode) -> bool:
    return any(not child.is_own for child in set(parent.children).difference(shown.children_of(parent)))
