"""Text and tables for a paper. They compile with pdfLaTeX and need no package but booktabs, in any font encoding."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from flopwatch.render.document import Cell, Table, as_text, printable

_ROWS_ON_A_PAGE = 35
# Only LaTeX knows the paper's font and columns, so it measures the table, which is in box 0.
_FITTED = r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
_CAPITALS = "Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
_SYMBOLS = {
    **{each: f"\\{each}" for each in "_%&#${}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\`{}",
    '"': "''",
    # After the \\ that ends a row, these would be read as its arguments.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\u00d7": r"$\times$",
    "\u00b1": r"$\pm$",
    "\u00b7": r"$\cdot$",
    "\u00b2": r"\textsuperscript{2}",
    "\u00b3": r"\textsuperscript{3}",
    "\u2020": r"\dag{}",
    "\u2013": "--",
    "\u2014": "---",
    "\u2018": "`",
    "\u2019": "'",
    "\u201c": "``",
    "\u201d": "''",
    "\u00df": r"\ss{}",
    "\u00e6": r"\ae{}",
    "\u00c6": r"\AE{}",
    "\u00f8": r"\o{}",
    "\u00d8": r"\O{}",
    "\u0142": r"\l{}",
    "\u0141": r"\L{}",
    **{
        unicodedata.lookup(
            f"GREEK {'SMALL' if name.islower() else 'CAPITAL'} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}"
        ): f"$\\{name}$"
        for name in f"{_GREEK} omega {_CAPITALS}".split()
    },
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


class Math(str):
    """A cell of flopwatch's own making, which is set in math mode as it is."""


def escape(text: str) -> str:
    """Prints as it reads. A character that LaTeX's own fonts lack is spelled out, as [U+6A21]."""
    # Two hyphens would be set as a dash.
    apart = re.split(r"(?<=-)(?=-)", unicodedata.normalize("NFC", printable(text)))
    return "{}".join("".join(map(_character, part)) for part in apart)


def _character(character: str) -> str:
    if character in _SYMBOLS or character.isascii():
        return _SYMBOLS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFKD", character))
    if not marks and letter != character:
        return _character(letter)
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"


def table_of(table: Table, caption: str, label: str, notes: Sequence[str] = ()) -> str:
    """A floating booktabs table, for `\\input`, or several where a page would not hold it. The notes end it."""
    setting = "".join("l" if index in table.text_columns else "r" for index in range(len(table.headers)))
    safe_label = re.sub(r"[^A-Za-z0-9:_-]+", "-", label)
    lines = [r"% Needs \usepackage{booktabs}. With \usepackage{graphicx}, a table wider than the text shrinks to fit."]
    for start in range(0, len(table.rows), _ROWS_ON_A_PAGE):
        is_last = start + _ROWS_ON_A_PAGE >= len(table.rows)
        captions = [f"  \\caption{{{escape(caption)}}}", f"  \\label{{{safe_label}}}"]
        lines += [
            r"\begin{table}",
            r"  \centering\small",
            *([f"  \\caption{{Table~\\ref{{{safe_label}}}, continued.}}"] if start else captions),
            r"  \medskip",
            r"  \setlength{\tabcolsep}{4pt}\sbox0{%",
            f"  \\begin{{tabular}}{{{setting}}}",
            r"    \toprule",
            _line(table.headers),
            r"    \midrule",
            *map(_line, table.rows[start : start + _ROWS_ON_A_PAGE]),
            r"    \bottomrule",
            r"  \end{tabular}}",
            f"  {_FITTED}",
        ]
        if notes and is_last:
            lines += [r"  \par\medskip\footnotesize\raggedright", *(f"  {escape(note)}\\par" for note in notes)]
        lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def _line(cells: Sequence[Cell]) -> str:
    texts = (f"${cell}$" if isinstance(cell, Math) else escape(as_text(cell).text) for cell in cells)
    return f"    {' & '.join(texts)} \\\\"
