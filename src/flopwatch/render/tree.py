"""The module tree with inclusive totals. Built without recursion, in time linear in the report.

Repeated blocks can be folded into one node each, whose figures cover them all.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from flopwatch.render.totals import Totals, sum_of
from flopwatch.report import paths
from flopwatch.report.records import ModuleRecord, Row, Shapes
from flopwatch.report.report import Report

OWN = paths.own_name("")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})")
_FEWEST_NAMED = 4
"""fc1 and fc2 are two layers with names of their own, where block0 to block11 are a stack."""


@dataclass(slots=True, eq=False)
class ModuleNode:
    """A module, a parent's own work, or a fold of repeated blocks. Its children add up to it."""

    name: str
    """Relative to the parent: "conv1", "(own)", or "0-31" for a fold. The root goes by its type."""
    path: str
    """What `Report.module` takes. A fold has the range in place of the number."""
    type: str = ""
    calls: int = 0
    """How often the module was called."""
    totals: Totals = field(default_factory=Totals)
    rows: list[Row] = field(default_factory=list)
    """The operators. Only leaves have any: a parent's are in its last child, "(own)"."""
    children: list[ModuleNode] = field(default_factory=list)
    is_own: bool = False
    repeats: int = 1
    """How many siblings were folded into this node. The totals cover them all."""
    members: Sequence[ModuleNode] = ()
    """In a folded tree, the nodes of the full one that it stands for."""
    shaped_calls: Sequence[tuple[Shapes, Shapes]] = ()
    """A fold has none: its members have."""


def module_tree(report: Report) -> ModuleNode:
    """The root of the report's modules."""
    held = report.memory.by_module if report.memory else {}
    records = {report.root: ModuleRecord(report.root, "")} | {module.path: module for module in report.modules}
    nodes = {
        path: ModuleNode(path.rpartition(".")[2], path, module.type, module.calls) for path, module in records.items()
    }
    root = nodes[report.root]
    root.name = report.root or root.type or report.run.model or "model"

    for path, node in nodes.items():
        node.totals.add_module(records[path])
        node.totals.held_bytes = held.get(path, 0)
        node.shaped_calls = records[path].shaped_calls
        if node is not root:
            nodes[paths.parent_of(path)].children.append(node)
    for row in report.rows:
        node = nodes[row.module]
        node.rows.append(row)
        node.totals.add_row(row)

    for node in reversed(nodes.values()):
        if node.children:
            _sum_children(node)
    return root


def walk(root: ModuleNode) -> Iterator[tuple[int, ModuleNode]]:
    """Each node with its depth below `root`, parents before their children."""
    stack = [(0, root)]
    while stack:
        depth, node = stack.pop()
        yield depth, node
        stack.extend((depth + 1, child) for child in reversed(node.children))


def _sum_children(parent: ModuleNode) -> None:
    if parent.rows or parent.totals != Totals():
        own = ModuleNode(OWN, paths.own_name(parent.path), totals=parent.totals, rows=parent.rows, is_own=True)
        parent.children.append(own)
    parent.totals, parent.rows = sum_of(child.totals for child in parent.children), []


def fold_repeats(root: ModuleNode) -> ModuleNode:
    """A copy of the tree in which numbered siblings of one build and one MAC count are a single node."""
    builds = _builds(root)
    folded = replace(root, members=[root])
    pending = [(folded, root.path, [root])]
    while pending:
        parent, parent_path, sources = pending.pop()
        parent.children = []
        for group in _repeats(_namesakes(sources), builds):
            members = [member for namesakes in group for member in namesakes]
            name = paths.merged_path(namesakes[0].name for namesakes in group)
            child = ModuleNode(
                name,
                paths.own_name(parent_path) if members[0].is_own else paths.join(parent_path, name),
                members[0].type,
                sum(member.calls for member in members),
                sum_of(member.totals for member in members),
                [row for member in members for row in member.rows],
                is_own=members[0].is_own,
                repeats=len(group),
                members=members,
            )
            parent.children.append(child)
            pending.append((child, child.path, members))
    return folded


def _builds(root: ModuleNode) -> dict[ModuleNode, int]:
    """A number for each node, which is equal where types, names and parameter counts are, all the way down."""
    numbers: dict[Hashable, int] = {}
    builds: dict[ModuleNode, int] = {}
    for _, node in reversed(list(walk(root))):
        inside = tuple((child.name, builds[child]) for child in node.children if not child.is_own)
        builds[node] = numbers.setdefault((node.type, node.totals.params, inside), len(numbers))
    return builds


def _namesakes(parents: list[ModuleNode]) -> list[list[ModuleNode]]:
    """The children of blocks that are being folded together, gathered by name."""
    by_name: dict[tuple[str, bool], list[ModuleNode]] = {}
    for parent in parents:
        for child in parent.children:
            by_name.setdefault((child.name, child.is_own), []).append(child)
    return list(by_name.values())


def _repeats(siblings: list[list[ModuleNode]], builds: dict[ModuleNode, int]) -> list[list[list[ModuleNode]]]:
    """Blocks fold across a gap, as two kinds of layer may alternate. Plain layers fold only with their neighbours."""

    def likeness(namesakes: list[ModuleNode]) -> Hashable:
        first = namesakes[0]
        numbered = _NUMBERED.fullmatch(first.name)
        if not numbered:
            return first
        totals = sum_of(node.totals for node in namesakes)
        # Sums of gradients land unevenly on equal blocks, so other arithmetic decides only where it is all there is.
        return numbered[1], builds[first], totals.macs or totals.flops, totals.uncounted_calls

    keys = [
        key if namesakes[0].children else position
        for position, (key, neighbours) in enumerate(groupby(siblings, likeness))
        for namesakes in neighbours
    ]
    sizes = Counter(keys)
    groups: dict[Hashable, list[list[ModuleNode]]] = {}
    for key, namesakes in zip(keys, siblings, strict=True):
        folds = namesakes[0].name.isdigit() or sizes[key] >= _FEWEST_NAMED
        groups.setdefault(key if folds else namesakes[0], []).append(namesakes)
    return list(groups.values())
