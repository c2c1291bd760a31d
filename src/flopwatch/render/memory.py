"""The memory peak: whether it fits a device, and what fills it."""

from __future__ import annotations

from collections import Counter

from flopwatch.hardware.room import Room, room_on
from flopwatch.render import summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.totals import amount, phase_totals, share
from flopwatch.render.tree import ModuleNode, fold_repeats, walk
from flopwatch.report.call import shape_words
from flopwatch.report.records import PARTS, Hardware, HeldTensors, Memory, Part, Verdict
from flopwatch.report.report import Report

PART_NAMES: dict[Part, str] = {
    "parameters": "Parameters",
    "gradients": "Gradients",
    "optimizer_state": "Optimizer state",
    "weight_copies": "Cast weights",
    "activations": "Activations",
    "logits": "Logits and loss",
    "backward_temporaries": "Backward temporaries",
    "optimizer_temporaries": "Optimizer temporaries",
    "other": "Other",
}
_ALWAYS_SHOWN = ("parameters", "gradients", "optimizer_state", "activations", "other")

_HEADLINES: dict[Verdict, str] = {"fits": "Fits", "tight": "A tight fit on", "does not fit": "Does not fit"}
_BASES = {
    "reported": "as reported to PyTorch",
    "estimated": "an estimate from its listed memory",
    "given": "as given",
    "listed": "as listed by its maker",
}

HOLDERS_HEADER = "Module holding most"
_HOLDERS = 5
_TENSORS = 8
_LEAST_SHARE = 0.005


def section(report: Report, tree: ModuleNode, top: int | None) -> Section | None:
    if (memory := report.memory) is None:
        return None
    peak = memory.peak_bytes
    parts = [(PART_NAMES[part], amount(size, units.size), share(size, peak)) for part, size in split(memory).items()]
    tables = [
        Table(("Part", "At the peak", "Share"), parts),
        _holders(tree, peak, _HOLDERS if top is None else top),
        _tensors(memory, _TENSORS if top is None else top),
    ]
    return Section(f"Peak memory: {units.size(peak)}", [*verdict(report), *(each for each in tables if each.rows)])


def split(memory: Memory) -> dict[Part, int]:
    """The parts of the peak that a report lists."""
    return {part: memory.by_part.get(part, 0) for part in PARTS if part in _ALWAYS_SHOWN or memory.by_part.get(part)}


def verdict(report: Report) -> list[Block]:
    """Whether the peak fits the report's hardware, with all that this rests on. Empty if either is not known."""
    peak, hardware = report.peak_bytes, report.hardware
    if peak is None or hardware is None or (room := room_on(hardware)) is None:
        return []
    found, caveats = room.verdict(peak), report.verdict_caveats
    doubt = f", subject to the caveat{'s' if len(caveats) > 1 else ''} below" if caveats else ""
    headline = Text(f"{_HEADLINES[found]} {hardware.name}{doubt}.", "strong" if found == "fits" else "alert")
    facts = [
        Fact("Recipe", report.run.recipe or f"{' + '.join(phase_totals(report)) or 'no operator'}, as it ran"),
        Fact("Peak", f"{units.size(peak)} of live tensors"),
        Fact("Usable", usable_words(room)),
        _left(room, peak),
        Fact("Limits", limit_words(room)),
        *(Fact("Caveat", caveat) for caveat in caveats),
    ]
    return [headline, facts]


def usable_words(room: Room) -> str:
    return f"{units.size(room.usable_bytes)}, {_BASES[room.basis]}"


def limit_words(room: Room) -> str:
    if not room.has_margin:
        return "a peak may fill all of it: on so small a device, no room is kept for a runtime"
    return f"a peak fits up to {units.size(room.fits_up_to)}, and is tight up to {units.size(room.tight_up_to)}"


def room_facts(hardware: Hardware) -> list[Fact]:
    room = room_on(hardware)
    return [] if room is None else [Fact("Usable", usable_words(room)), Fact("Limits", limit_words(room))]


def _left(room: Room, peak: int) -> Fact:
    takers = "the context and the allocator" if room.is_gpu else "the runtime and the allocator"
    if peak <= room.usable_bytes:
        need = f", which take {' to '.join(map(units.size, room.overhead(peak)))}" if room.is_gpu else ""
        return Fact("Left", f"{units.size(room.usable_bytes - peak)} for {takers}{need}")
    return Fact("Left", f"nothing for {takers}: the peak alone is {units.size(peak - room.usable_bytes)} too much")


def _holders(tree: ModuleNode, peak: int, top: int) -> Table:
    holders = [node for _, node in walk(fold_repeats(tree)) if node.totals.held_bytes and not node.children]
    holders.sort(key=lambda node: -node.totals.held_bytes)
    rows = [
        (node.path or summary.ROOT_NAME, units.size(node.totals.held_bytes), share(node.totals.held_bytes, peak))
        for node in holders[:top]
    ]
    return Table((HOLDERS_HEADER, "At the peak", "Share"), rows)


def _chosen(memory: Memory, top: int) -> list[HeldTensors]:
    """The parts take turns, or a model's weights and their moments would be all that a short list has."""
    seen: Counter[Part] = Counter()
    turns = []
    for index, held in enumerate(memory.largest):
        seen[held.part] += 1
        turns.append((held.bytes < _LEAST_SHARE * memory.peak_bytes, seen[held.part], index))
    return [memory.largest[index] for index in sorted(index for *_, index in sorted(turns)[:top])]


def _tensors(memory: Memory, top: int) -> Table:
    rows: list[list[Cell]] = []
    for held in _chosen(memory, top):
        name = f"{PART_NAMES[held.part]}: {shape_words(held.shape)} {held.dtype}"
        size, part = units.size(held.bytes), share(held.bytes, memory.peak_bytes)
        rows.append([name, f"{held.count:,}", size, part])
        maker = f"from {held.op}" if held.op else "there before the step"
        rows.append([Text(f"  {maker}, in {held.module or summary.ROOT_NAME}", "faint"), "", "", ""])
    return Table(("Largest tensors", "Count", "At the peak", "Share"), rows, optional=("Share",))
