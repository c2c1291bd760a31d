"""Sections as GitHub-flavoured Markdown, or as an HTML fragment for a notebook cell.

The fragment has no script, and takes its colours from the notebook.
"""

from __future__ import annotations

import html
import re
from collections.abc import Sequence

from flopwatch.render.document import Block, Cell, Code, Fact, Section, Table, Text, as_text

# An underscore inside a word starts no emphasis, so names such as q_proj stay as they are typed.
_MARKUP = re.compile(r"[\\`*\[\]|#]|(?<![^\W_])_|_(?![^\W_])")
# Not every dialect honours a backslash before these. No tag starts with a digit, so <0.1% can stay.
_ENTITY = re.compile(r"[&$~]|[<>](?![0-9]+\.[0-9]%)")

_STYLES = {"strong": "font-weight:600", "faint": "opacity:.65", "alert": "font-weight:600;color:#e5484d"}


def markdown_of(sections: Sequence[Section]) -> str:
    parts = []
    for index, section in enumerate(sections):
        if title := _escaped(as_text(section.title).text):
            parts.append(f"{'##' if index else '#'} {title}")
        parts += map(_markdown_block, section.blocks)
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    if isinstance(block, Table):
        rule = [":--" if index in block.text_columns else "--:" for index in range(len(block.headers))]
        rows = [map(_markdown_cell, block.headers), rule, *(map(_markdown_cell, row) for row in block.rows)]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    if isinstance(block, list):
        return "\n".join(map(_markdown_fact, block))
    if isinstance(block, Code):
        code = as_text(block).text
        return "\n".join([_fence(code, 3), code, _fence(code, 3)])
    return _markdown_cell(block)


def _markdown_fact(fact: Fact) -> str:
    """One without a label goes on with the fact before it."""
    if isinstance(fact.text, Code):
        code = as_text(fact.text).text
        edge = " " if "`" in code else ""
        words = f"{_fence(code, 1)}{edge}{code}{edge}{_fence(code, 1)}"
    else:
        words = _markdown_cell(fact.text)
    return f"- **{_markdown_cell(fact.label)}:** {words}" if fact.label else f"  {words}"


def _fence(code: str, least: int) -> str:
    """Longer than any run of backticks in the code, which therefore cannot end it."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", code))])


def _markdown_cell(cell: Cell) -> str:
    text, tone, aside = as_text(cell)
    words = _escaped(text.strip())
    if tone == "alert" and words:
        words = f"**{words}**"
    indent = "&ensp;" * (len(text) - len(text.lstrip()))
    return indent + words + (f" ({_escaped(aside)})" if aside else "")


def _escaped(text: str) -> str:
    return _ENTITY.sub(lambda found: f"&#{ord(found[0])};", _MARKUP.sub(r"\\\g<0>", text))


def html_of(sections: Sequence[Section]) -> str:
    parts = []
    for section in sections:
        parts.append(f'<h4 style="margin:1em 0 .3em">{_html_cell(section.title)}</h4>')
        parts += map(_html_block, section.blocks)
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _html_block(block: Block) -> str:
    if isinstance(block, list):
        rows = [(Text(fact.label, "faint"), fact.text) for fact in block]
        block = Table(("", ""), rows, text_columns=(0, 1), show_headers=False)
    if not isinstance(block, Table):
        return f'<p style="margin:.3em 0">{_html_cell(block)}</p>'
    head = f"<thead>{_html_row(block, block.headers, 'th')}</thead>" if block.show_headers else ""
    body = "\n".join(_html_row(block, row, "td") for row in block.rows)
    return f'<table style="margin:.3em 0;font-variant-numeric:tabular-nums">{head}<tbody>{body}</tbody></table>'


def _html_row(table: Table, cells: Sequence[Cell], tag: str) -> str:
    parts = []
    for index, cell in enumerate(cells):
        setting = "left;white-space:pre-wrap" if index in table.text_columns else "right;white-space:nowrap"
        parts.append(f'<{tag} style="padding:.15em .7em;text-align:{setting}">{_html_cell(cell)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"


def _html_cell(cell: Cell) -> str:
    text, tone, aside = as_text(cell)
    if tone == "code":
        return f'<code style="white-space:pre-wrap;user-select:all">{html.escape(text)}</code>'
    words = html.escape(text) if tone == "plain" else f'<span style="{_STYLES[tone]}">{html.escape(text)}</span>'
    return f"{words} {_html_cell(Text(aside, 'faint'))}" if aside else words
