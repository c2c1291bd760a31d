"""Sections as an HTML fragment for a notebook cell. It has no script, and takes its colours from the notebook."""

from __future__ import annotations

import html
from collections.abc import Sequence

from flopwatch.render.document import Block, Cell, Section, Table, Text, as_text
from flopwatch.render.sections import report_sections
from flopwatch.report.report import Report

_STYLES = {"strong": "font-weight:600", "faint": "opacity:.65", "alert": "font-weight:600;color:#e5484d"}


def notebook_html(report: Report) -> str:
    return html_of(report_sections(report))


def html_of(sections: Sequence[Section]) -> str:
    parts = []
    for section in sections:
        parts.append(f'<h4 style="margin:1em 0 .3em">{_inline(section.title)}</h4>')
        parts += map(_block, section.blocks)
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return "\n".join(['<div class="tex2jax_ignore mathjax_ignore">', *parts, "</div>"])


def _block(block: Block) -> str:
    if isinstance(block, list):
        rows = [(Text(fact.label, "faint"), fact.text) for fact in block]
        block = Table(("", ""), rows, text_columns=(0, 1), show_headers=False)
    if not isinstance(block, Table):
        return f'<p style="margin:.3em 0">{_inline(block)}</p>'
    head = f"<thead>{_row(block, block.headers, 'th')}</thead>" if block.show_headers else ""
    body = "\n".join(_row(block, row, "td") for row in block.rows)
    return f'<table style="margin:.3em 0;font-variant-numeric:tabular-nums">{head}<tbody>{body}</tbody></table>'


def _row(table: Table, cells: Sequence[Cell], tag: str) -> str:
    parts = []
    for index, cell in enumerate(cells):
        setting = "left;white-space:pre-wrap" if index in table.text_columns else "right;white-space:nowrap"
        parts.append(f'<{tag} style="padding:.15em .7em;text-align:{setting}">{_inline(cell)}</{tag}>')
    return f"<tr>{''.join(parts)}</tr>"


def _inline(cell: Cell) -> str:
    text, tone, aside = as_text(cell)
    words = html.escape(text) if tone == "plain" else f'<span style="{_STYLES[tone]}">{html.escape(text)}</span>'
    return f"{words} {_inline(Text(aside, 'faint'))}" if aside else words
