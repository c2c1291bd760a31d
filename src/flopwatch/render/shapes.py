"""Each module's input and output shapes: as words, and as the section that `--shapes` adds."""

from __future__ import annotations

from flopwatch.render import units
from flopwatch.render.document import Block, Cell, Section, Table, Text
from flopwatch.render.module_tables import Outline, outline
from flopwatch.render.tree import ModuleNode, fold_repeats, walk
from flopwatch.report.call import listing, shape_words
from flopwatch.report.records import MOST_SHAPED_CALLS, Shapes

TITLE = "Shapes"
_CALLS_BY_A_NAME = 2
_NONE = "This report has none. A trace does not record them, and neither did earlier releases."


def shapes_text(shapes: Shapes) -> str:
    return listing(list(map(shape_words, shapes)))


def calls_of(node: ModuleNode) -> list[tuple[str, str]]:
    """The input and the output of each distinct call, of all the blocks that a fold stands for."""
    calls = (call for each in node.members or [node] for call in each.shaped_calls)
    return [(shapes_text(given), shapes_text(returned)) for given, returned in dict.fromkeys(calls)]


def calls_text(node: ModuleNode) -> str:
    """Short enough to stand beside a name, where every step of a generation has shapes of its own."""
    calls = calls_of(node)
    shown = [f"{given or '()'} -> {returned or '()'}" for given, returned in calls[:_CALLS_BY_A_NAME]]
    return "; ".join([*shown, "and others"] if len(calls) > len(shown) else shown)


def section(tree: ModuleNode, depth: int | None) -> Section:
    if not any(node.shaped_calls for _, node in walk(tree)):
        return Section(TITLE, [Text(_NONE, "faint")])
    folded = fold_repeats(tree)
    # A layer that does no work, such as a Flatten, still changes shapes.
    shown = Outline(folded, outline(folded, depth).depth, brief=False)
    entries = [entry for entry in shown.entries() if not entry.node.is_own]
    rows: list[list[Cell]] = []
    for indent, label, node, _ in entries:
        name = "  " * indent + label + (f" x{node.repeats}" if node.repeats > 1 else "")
        first, *later = calls_of(node) or [("", "")]
        rows.append([Text(name, aside=node.type * (node.type != label)), *first, units.count(node.totals.params)])
        rows += [[Text(f"{'  ' * indent}  (also)", "faint"), *call, ""] for call in later]
    blocks: list[Block] = [Table(("Module", "Input", "Output", "Params"), rows, (0, 1, 2), optional=("Params",))]
    notes = {
        "(also): a later call, or a like block, with other shapes.": len(rows) > len(entries),
        f"Only the first {MOST_SHAPED_CALLS} distinct calls of a module are kept.": any(
            len(each.shaped_calls) == MOST_SHAPED_CALLS for entry in entries for each in entry.node.members
        ),
        "A module without shapes was not called from Python.": any(not calls_of(each.node) for each in entries),
        "An empty cell: no tensor, or only those inside other objects, such as a cache.": any(
            not all(call) for each in entries for call in calls_of(each.node)
        ),
        f"Hidden: levels below {shown.depth}. See --depth.": any(
            not each.is_open and shown.children_of(each.node) for each in entries
        ),
    }
    return Section(TITLE, blocks + [Text(note, "faint") for note, applies in notes.items() if applies])
