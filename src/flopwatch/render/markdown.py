"""Sections as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from flopwatch.render.document import Block, Cell, Section, Table, as_text

# An underscore inside a word starts no emphasis, so names such as q_proj stay as they are typed.
_MARKUP = re.compile(r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])")
# Not every dialect honours a backslash before these. No tag starts with a digit, so <0.1% can stay.
_ENTITY = re.compile(r"[&$~]|[<>](?![0-9]+\.[0-9]%)")


def markdown_of(sections: Sequence[Section]) -> str:
    parts = []
    for index, section in enumerate(sections):
        if title := _escaped(as_text(section.title).text):
            parts.append(f"{'##' if index else '#'} {title}")
        parts += map(_block, section.blocks)
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Table):
        rule = [":--" if index in block.text_columns else "--:" for index in range(len(block.headers))]
        rows = [map(_cell, block.headers), rule, *(map(_cell, row) for row in block.rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if isinstance(block, list):
        return "\n".join(f"- **{_cell(fact.label)}:** {_cell(fact.text)}" for fact in block)
    return _cell(block)


def _cell(cell: Cell) -> str:
    text, tone, aside = as_text(cell)
    words = _escaped(text.strip())
    if tone == "alert" and words:
        words = f"**{words}**"
    indent = "&ensp;" * (len(text) - len(text.lstrip()))
    return indent + words + (f" ({_escaped(aside)})" if aside else "")


def _escaped(text: str) -> str:
    return _ENTITY.sub(lambda found: f"&#{ord(found[0])};", _MARKUP.sub(r"\\\g<0>", text))
