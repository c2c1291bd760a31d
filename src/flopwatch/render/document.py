"""Sections of facts, tables and sentences. Built once, they are drawn as terminal text, Markdown or notebook HTML.

All text here is plain: whatever draws it does the escaping.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Tone = Literal["plain", "strong", "faint", "alert", "code"]


class Text(NamedTuple):
    """A cell or a sentence with some emphasis. Leading spaces in a cell indent it."""

    text: str
    tone: Tone = "plain"
    aside: str = ""
    """Follows the text in a table's first column, where there is room."""


class Code(str):
    """A line to be copied, as a block of its own or as a fact's text. No line break is ever put into it."""


class Listing(Code):
    """Several lines to be copied together, as a block of their own."""


Cell = str | Text


class Fact(NamedTuple):
    label: str
    text: str


@dataclass(frozen=True)
class Table:
    """Figures are set flush right and are never cut or wrapped."""

    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: Collection[int] = (0,)
    """These are set flush left, and give way when the table is too wide."""
    optional: Sequence[str] = ()
    """The headers of columns that a narrow terminal may leave out, the least useful first."""
    show_headers: bool = True


Block = Cell | Table | list[Fact]


class Section(NamedTuple):
    title: Cell
    blocks: Sequence[Block]


def as_text(cell: Cell) -> Text:
    """With line breaks, terminal escapes and other invisible characters spelled out."""
    if isinstance(cell, Listing):
        return Text("\n".join(map(printable, cell.split("\n"))), "code")
    if isinstance(cell, Code):
        cell = Text(str(cell), "code")
    text, tone, aside = Text(cell) if isinstance(cell, str) else cell
    return Text(printable(text), tone, printable(aside))


def broken_lines(pieces: Sequence[str], width: int = 76) -> list[str]:
    """A long command, broken between its pieces as a shell allows."""
    lines = [*pieces[:1]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) < width:
            lines[-1] += f" {piece}"
        else:
            lines[-1:] = [f"{lines[-1]} \\", piece]
    return lines


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode("ascii") for each in text)
