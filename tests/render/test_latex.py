"""Tables for a paper, through pdfLaTeX."""

import shutil
import subprocess

import pytest

import flopwatch as fw
from flopwatch.planning.budget import SweepTable
from flopwatch.render.latex import escape
from flopwatch.report.records import ModuleRecord, Row, Run

NAMES = [
    "a_b 5% R&D #1 $x$",
    "^ ~ \\input{x} < > |",
    "[v2]",
    "*new",
    "Gr\u00f6\u00dfe \u03b2 \u6a21 \U0001f600",
    "a\nb",
]


def report(macs, params=1):
    modules = (ModuleRecord("", "Net", params=params),)
    return fw.Report(rows=(Row("", "forward", "aten::mm", macs=macs),), modules=modules, run=Run(notes=("50% & _",)))


def test_a_column_has_one_unit_and_equally_many_decimals():
    reports = {"a": report(56_500_000, 1_400_000), "b": report(4_089_184_256, 25_557_032), "c": report(10**12, 10**9)}

    lines = [line.strip() for line in fw.compare(reports, columns="params,macs").to_latex().splitlines()]

    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")] == [
        r"Model & Params (M) & MACs (G) \\",
        r"\midrule",
        r"a & 1.40 & 0.057 \\",
        r"b & 25.56 & 4.089 \\",
        r"c & 1,000.00 & 1,000.000 \\",
    ]


def test_text_stays_text():
    assert escape("a_b 5% \\x --y \u00e9\u6a21") == r"a\_b 5\% \textbackslash{}x -{}-y \'{e}{[}U+6A21{]}"


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
def test_it_compiles_with_any_name_and_fits_the_page(tmp_path):
    fw.compare({name: report(10**9) for name in NAMES}, title=NAMES[0]).save(tmp_path / "my_names.tex")
    SweepTable({seq: report(seq**3) for seq in range(1, 101)}).save(tmp_path / "long.tex")
    body = r"See \ref{tab:my_names}. \input{my_names} \input{long}"
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )

    for _ in range(2):  # The second pass reads the labels.
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
        assert result.returncode == 0, result.stdout

    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert not [words for words in ("Missing character", "too large", "Overfull", "undefined") if words in log]


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not installed")
@pytest.mark.parametrize(("packages", "overruns"), [("booktabs", True), ("booktabs,graphicx", False)])
def test_a_wide_table_shrinks_in_a_paper_that_has_graphicx(tmp_path, packages, overruns):
    fw.compare({"a long name " * 8: report(10**9)}).save(tmp_path / "wide.tex")
    page = rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{wide}}\end{{document}}"
    (tmp_path / "paper.tex").write_text(page)

    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)

    assert ("Overfull" in (tmp_path / "paper.log").read_text(errors="replace")) == overruns
