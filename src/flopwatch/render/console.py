"""Prints sections and tables: in colour on a terminal, and as bare text anywhere else."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import IO

from flopwatch.render.document import Section, Table
from flopwatch.render.layout import Layout

_STYLES = {"plain": "", "strong": "bold", "faint": "dim", "alert": "bold red"}
_NARROWEST = 40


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
    from rich.text import Text

    lines = [Text.assemble(*((part.text, _STYLES[part.tone]) for part in line)) for line in layout.lines(sections)]
    Console(file=file, force_jupyter=False).print(Text("\n").join(lines), soft_wrap=True)


def print_table(table: Table, title: str = "", file: IO[str] | None = None) -> None:
    print_sections([Section(title, [table])], file)


def _width_of(file: IO[str]) -> int:
    """A pipe gets the same text in any window, unless COLUMNS asks for another width."""
    return shutil.get_terminal_size().columns if file.isatty() or "COLUMNS" in os.environ else Layout.width


def _encoding_of(file: IO[str] | None) -> str:
    return getattr(file, "encoding", None) or "utf-8"
