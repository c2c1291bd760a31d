"""A formula as the terminal's sections, and as files."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from flopwatch.files import PathLike, format_of, write_text
from flopwatch.planning.formulas.piecewise import LETTERS, Piecewise, Place
from flopwatch.planning.formulas.polynomials import Polynomial
from flopwatch.render import latex, summary, units
from flopwatch.render.document import Block, Code, Fact, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS
from flopwatch.render.module_tables import OutlineRow, outline
from flopwatch.render.tree import fold_repeats, module_tree, walk
from flopwatch.report import paths
from flopwatch.report.report import Report

_FORMATS = (".json", ".tex", ".md", ".txt", ".html")
_MEANINGS = {"seq": "the sequence's length", "size": "the side of a square image in pixels"}
_CACHED = "the tokens in the cache"


def check_formula_file(path: PathLike) -> str:
    return format_of(path, _FORMATS, "a formula")


@dataclass(frozen=True)
class FormulaView:
    report: Report
    macs: Piecewise
    notes: tuple[str, ...]
    depth: int | None

    def sections(self) -> list[Section]:
        ending = Text(summary.completeness(self.report), "alert" if self.report.uncounted else "faint")
        lines = [fact for name, part in self._phases() for fact in _lines(name.capitalize(), part)]
        formula: list[Block] = [[*lines, *self._meaning()], ending]
        sections = [Section(summary.title(self.report), [self._facts]), Section("MACs", formula)]
        varies = any(len(piece.sizes) > 1 for piece in self.macs.pieces)
        if varies and (insight := [*self._per_token(), *self._overtaking()]):
            sections.append(Section("Per token" if self._per_token() else "Attention", [insight]))
        if len(self._modules) > 1:
            rows = [
                ["" if index else "  " * entry.indent + entry.label, line]
                for entry, part in self._modules
                for index, line in enumerate(part.lines() if len(part.cases()) > 1 else self._bare(part))
            ]
            sections.append(Section("Modules", [Table(["Module", "MACs"], rows, text_columns=(0, 1))]))
        return sections

    def save(self, path: PathLike) -> None:
        from flopwatch.render.html import sections_page  # Jinja2 is slow to load.

        extension = check_formula_file(path)
        if extension == ".json":
            text = json.dumps(self._document(), indent=2) + "\n"
        elif extension == ".tex":
            text = self._tex()
        elif extension == ".html":
            text = sections_page(f"{summary.title(self.report)}: formula", self.sections())
        else:
            text = SECTION_FORMATS[extension](self.sections())
        write_text(path, text)

    @property
    def _facts(self) -> list[Fact]:
        return [*summary.facts(self.report), *(Fact("Note", note) for note in self.notes)]

    def _bare(self, part: Piecewise) -> list[str]:
        """Without its sizes, which are those of the whole."""
        return [polynomial.text(part.variable or "") for polynomial, _ in part.cases()]

    def _phases(self) -> list[tuple[str, Piecewise]]:
        """The whole, and its phases if there are several."""
        present = {place.phase for piece in self.macs.pieces for place in piece.parts}
        names = [name for name in self.report.by_phase() if name in present and len(present) > 1]
        return [("total", self.macs), *((name, self.macs.select(partial(_is_in_phase, name))) for name in names)]

    def _meaning(self) -> list[Fact]:
        variable, counted = self.macs.variable, self.macs.counted
        batches, sizes = zip(*counted, strict=True)
        reach = f"batches of {min(batches)} to {max(batches)}"
        if len(set(sizes)) > 1:
            reach += f" and a {variable} of {min(sizes):,} to {max(sizes):,}"
        named = f"{variable} is {self._variable_words}. " if variable else ""
        return [
            Fact("LaTeX", Code(self.macs.latex())),
            Fact("Where", f"{named}A MAC is one multiply-add of a product, and two matmul FLOPs."),
            Fact(
                "Proof",
                f"{len(counted)} counts, with {reach}. Each polynomial equals two or more that did not decide it.",
            ),
        ]

    @property
    def _variable_words(self) -> str:
        return _CACHED if self.macs.is_decode else _MEANINGS[self.macs.variable or "seq"]

    def _per_token(self) -> list[Fact]:
        tokens, (batch, length) = self.report.run.tokens, self.macs.default
        if self.macs.variable != "seq" or not tokens or not self.report.params:
            return []
        flops, active = self.report.model_flops / tokens, self.report.active_params
        kind = f"{units.count(active)} {'parameters' if active == self.report.params else 'active parameters'}"
        trains = "backward" in self.report.by_phase()
        times = 6 if trains else 2
        facts = [
            *_lines("Matmul FLOPs", self.macs.per_token(batch, tokens)),
            Fact(f"At {length:,}", f"{units.flops(flops)}, which is {flops / (times * active):.3g} times {times}N"),
            Fact(f"{times}N", f"{units.flops(times * active)}, with N = {kind}"),
        ]
        if not trains and not self.macs.is_decode:
            facts.append(
                Fact("6N", f"{units.flops(6 * active)} is for training. Add --backward to set that beside it.")
            )
        return facts

    def _overtaking(self) -> list[Fact]:
        name, attention = self.macs.variable, self.macs.attention()
        if name is None or not any(piece.total.terms for piece in attention.pieces):
            return []
        if (size := self.macs.attention_overtakes()) is None:
            return [
                Fact("Attention", f"has no more MACs than the rest, up to {name} = {attention.pieces[-1].sizes[-1]:,}")
            ]
        return [Fact("Attention", f"has more MACs than all the rest from {name} = {size:,} on")]

    @cached_property
    def _modules(self) -> list[tuple[OutlineRow, Piecewise]]:
        """Those with MACs, as a report's table folds them."""
        shown = []
        for entry in outline(fold_repeats(module_tree(self.report)), self.depth).entries():
            members = [node for member in entry.node.members for _, node in walk(member)]
            inside = {paths.owner_named(node.path) or "" if node.is_own else node.path for node in members}
            part = self.macs.select(partial(_is_in_modules, inside))
            if any(piece.parts for piece in part.pieces) and self.macs.merged_around(members[0].path) is None:
                shown.append((entry, part))
        return shown

    def _every_module(self) -> Iterator[tuple[str, Piecewise]]:
        """Each with its descendants, in time linear in the tree."""
        parts: dict[str, list[dict[Place, Polynomial]]] = defaultdict(lambda: [{} for _ in self.macs.pieces])
        for index, piece in enumerate(self.macs.pieces):
            for place, part in piece.parts.items():
                for path in paths.lineage(place.module):
                    parts[path][index][place] = part
        for module in self.report.modules:
            if module.path in parts and self.macs.merged_around(module.path) is None:
                pieces = zip(self.macs.pieces, parts[module.path], strict=True)
                yield module.path, replace(self.macs, pieces=tuple(replace(each, parts=own) for each, own in pieces))

    def _document(self) -> dict[str, Any]:
        return {
            "format": "flopwatch-formula",
            "version": 1,
            "model": self.report.run.model,
            "variable": self.macs.variable,
            "params": self.report.params,
            "facts": self._facts,
            "uncounted": self.report.uncounted,
            "sizes": [[each.sizes[0], each.sizes[-1], each.sizes.step] for each in self.macs.pieces],
            "counted": self.macs.counted,
            "attention_overtakes": self.macs.attention_overtakes(),
            "macs": _written(self.macs),
            "phases": {name: _written(part) for name, part in self._phases()[1:]},
            "modules": {path: _written(part) for path, part in self._every_module() if path != self.report.root},
        }

    def _tex(self) -> str:
        variable = self.macs.variable
        letter = f", and {LETTERS[variable]} is {self._variable_words}" if variable else ""
        said = [f"{label}: {text.rstrip('.')}." for label, text in self._facts if label not in ("Inputs", "Run")]
        lead = f"Multiply-adds (MACs) of {summary.title(self.report)}, where b is the batch{letter}."
        parts = [*self._phases(), *((entry.node.path, part) for entry, part in self._modules[1:])]
        table = Table(["Part", "MACs"], [[name, latex.Math(part.latex())] for name, part in parts], (0, 1))
        needs = "% Needs \\usepackage{amsmath}\n" if len(self.macs.pieces) > 1 else ""
        return needs + latex.table_of(table, " ".join([lead, *said, summary.completeness(self.report)]), "tab:formula")


def _is_in_phase(name: str, place: Place) -> bool:
    return place.phase == name


def _is_in_modules(modules: set[str], place: Place) -> bool:
    return place.module in modules


def _lines(label: str, macs: Piecewise) -> list[Fact]:
    return [Fact("" if index else label, Code(line)) for index, line in enumerate(macs.lines())]


def _written(macs: Piecewise) -> dict[str, Any]:
    """`terms` has a list for each piece, of [factor, power of the batch, power of the size]."""
    terms = [[[str(factor), *powers] for powers, factor in piece.total.terms] for piece in macs.pieces]
    return {"text": "\n".join(macs.lines()), "latex": macs.latex(), "terms": terms}
