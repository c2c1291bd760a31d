"""Sets sections in lines of a given width, and prints them: in colour on a terminal, and as bare text anywhere else."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import IO

from rich.cells import cell_len, chop_cells

from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text, as_text

Line = list[Text]

_GAP = 2
_WIDEST_PROSE = 100
_NARROWEST_TEXT = 14
_ROOM_FOR_NAMES = 36
_SHORTEST_ASIDE = 8

_STYLES = {"plain": "", "strong": "bold", "faint": "dim", "alert": "bold red", "code": "cyan"}
_NARROWEST = 40


@dataclass
class _Column:
    cells: list[Text]
    is_text: bool
    width: int


@dataclass(frozen=True)
class Layout:
    """Adds only ASCII to the text, and spells out what `encoding` cannot hold."""

    width: int = 80
    encoding: str = "utf-8"

    def lines(self, sections: Sequence[Section]) -> Iterator[Line]:
        for index, section in enumerate(sections):
            if index:
                yield []
            yield from self._heading(self._text(section.title))
            for position, block in enumerate(section.blocks):
                if position and (isinstance(block, Table) or (isinstance(block, Text) and block.tone == "strong")):
                    yield []
                yield from self._block(block)

    def _block(self, block: Block) -> Iterator[Line]:
        if isinstance(block, Table):
            return self._table(block)
        return self._facts(block) if isinstance(block, list) else self._prose(self._text(block))

    def _text(self, cell: Cell) -> Text:
        text, tone, aside = as_text(cell)
        text, aside = (part.encode(self.encoding, "backslashreplace").decode(self.encoding) for part in (text, aside))
        return Text(text, tone, aside)

    def _heading(self, title: Text) -> Iterator[Line]:
        width = min(self.width, _WIDEST_PROSE)
        for line in _wrapped(title.text, width) if title.text else ():
            rule = f" {'-' * (width - cell_len(line) - 1)}".rstrip()
            yield [Text(line, "strong" if title.tone == "plain" else title.tone), Text(rule, "faint")]

    def _prose(self, text: Text) -> Iterator[Line]:
        lines = text.text.split("\n") if text.tone == "code" else _wrapped(text.text, min(self.width, _WIDEST_PROSE))
        return ([Text(line, text.tone)] for line in lines)

    def _facts(self, facts: list[Fact]) -> Iterator[Line]:
        labels = [self._text(fact.label).text for fact in facts]
        indent = max(map(cell_len, labels), default=0) + _GAP
        room = max(min(self.width, _WIDEST_PROSE) - indent, _NARROWEST_TEXT)
        for label, fact in zip(labels, facts, strict=True):
            text, tone, _ = self._text(fact.text)
            if tone == "code" and indent + cell_len(text) > self.width:
                # Code stays whole. A terminal folds a line that is still too long, and copies it as one.
                yield from ([Text(label, "faint")], [Text(text, tone)])
                continue
            for start, line in zip_longest([label], [text] if tone == "code" else _wrapped(text, room), fillvalue=""):
                yield [Text(start + " " * (indent - cell_len(start)), "faint"), Text(line, tone)]

    def _table(self, table: Table) -> Iterator[Line]:
        columns = []
        for index, header in enumerate(table.headers):
            cells = [self._text(Text(header, "faint"))] if table.show_headers else []
            cells += [self._text(row[index]) for row in table.rows]
            widest = max((cell_len(cell.text + _fitted_aside(cell.aside, self.width)) for cell in cells), default=0)
            columns.append(_Column(cells, index in table.text_columns, widest))

        kept = dict(enumerate(columns))
        for header in table.optional:
            spare = max(columns[0].width - _ROOM_FOR_NAMES, 0)
            if header in table.headers and _span([column.width for column in kept.values()]) - spare > self.width:
                del kept[table.headers.index(header)]

        for index, panel in enumerate(self._panels(list(kept.values()))):
            if index:
                yield []
            widths = self._squeezed(panel)
            for row in zip(*(column.cells for column in panel), strict=True):
                yield from self._row(row, panel, widths)

    def _panels(self, columns: list[_Column]) -> list[list[_Column]]:
        """A table too wide for the line goes on below, with its first column repeated."""
        panels = [columns[:2]]
        for column in columns[2:]:
            if _span([_least_width(member) for member in (*panels[-1], column)]) > self.width:
                panels.append(columns[:1])
            panels[-1].append(column)
        return panels

    def _squeezed(self, columns: list[_Column]) -> list[int]:
        """Widths that fit the line, taken from the widest columns of text."""
        widths = [min(column.width, self.width) if column.is_text else column.width for column in columns]
        while _span(widths) > self.width:
            loose = [index for index, column in enumerate(columns) if widths[index] > _least_width(column)]
            if not loose:
                break
            widths[max(loose, key=widths.__getitem__)] -= 1
        return widths

    def _row(self, cells: Sequence[Text], columns: list[_Column], widths: list[int]) -> Iterator[Line]:
        if cell_len(cells[0].text) > widths[0]:
            # A long name takes a line of its own, so that it can still be read, searched for and copied whole.
            name = cells[0].text.lstrip()
            indent = " " * min(len(cells[0].text) - len(name), self.width // 2)
            yield from ([Text(indent + part, cells[0].tone)] for part in _wrapped(name, self.width - len(indent)))
            cells = [Text(""), *cells[1:]]
            if not any(cell.text for cell in cells):
                return
        parts = [_wrapped(cell.text, width) for cell, width in zip(cells, widths, strict=True)]
        for position, texts in enumerate(zip_longest(*parts, fillvalue="")):
            line: Line = []
            for text, cell, column, width in zip(texts, cells, columns, widths, strict=True):
                aside = "" if position else _fitted_aside(cell.aside, width - cell_len(text))
                padding = Text(" " * (width - cell_len(text + aside)))
                content = [Text(text, cell.tone), Text(aside, "faint")]
                line += [*content, padding] if column.is_text else [padding, *content]
                line.append(Text(" " * _GAP))
            while line and not line[-1].text.strip():
                line.pop()
            yield line


def _span(widths: list[int]) -> int:
    return sum(widths) + _GAP * (len(widths) - 1)


def _least_width(column: _Column) -> int:
    return min(column.width, _NARROWEST_TEXT) if column.is_text else column.width


def _fitted_aside(aside: str, room: int) -> str:
    room -= _GAP
    if aside and cell_len(aside) <= room:
        return " " * _GAP + aside
    return " " * _GAP + chop_cells(aside, room - 2)[0] + ".." if aside and room >= _SHORTEST_ASIDE else ""


def _wrapped(text: str, width: int) -> list[str]:
    """Unlike `textwrap`, this knows that some characters take two cells."""
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for word in text.split():
        if lines and cell_len(lines[-1]) + 1 + cell_len(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines += chop_cells(word, width)
    return lines


def text_of(sections: Sequence[Section], layout: Layout | None = None) -> str:
    """With no colour. By default 80 columns wide, and safe to `print` whatever the console's encoding."""
    lines = (layout or Layout(encoding=_encoding_of(sys.stdout))).lines(sections)
    return "\n".join("".join(part.text for part in line) for line in lines)


def print_sections(sections: Sequence[Section], file: IO[str] | None = None) -> None:
    file = file or sys.stdout
    layout = Layout(max(_width_of(file), _NARROWEST), _encoding_of(file))
    if not file.isatty() or os.environ.get("NO_COLOR"):
        print(text_of(sections, layout), file=file)
        return

    # Imported here because it is slow to load, and a pipe does not need it.
    from rich.console import Console
    from rich.text import Text as RichText

    lines = [RichText.assemble(*((part.text, _STYLES[part.tone]) for part in line)) for line in layout.lines(sections)]
    Console(file=file, force_jupyter=False).print(RichText("\n").join(lines), soft_wrap=True)


def _width_of(file: IO[str]) -> int:
    """A pipe gets the same text in any window, unless COLUMNS asks for another width."""
    return shutil.get_terminal_size().columns if file.isatty() or "COLUMNS" in os.environ else Layout.width


def _encoding_of(file: IO[str] | None) -> str:
    return getattr(file, "encoding", None) or "utf-8"
