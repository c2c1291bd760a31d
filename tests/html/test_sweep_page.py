"""The page of a sweep, in real Chromium."""

# ruff: noqa: F811
from dataclasses import replace

import pytest

from flopwatch.planning.budget import SweepTable
from flopwatch.report.records import Memory, Run
from tests.html import pages
from tests.html.browser import PHONE, chromium, open_page  # noqa: F401
from tests.html.test_layout import COLUMNS, COVERED


def at_length(seq):
    """A million MACs for each pair of tokens, and a tenth of a MiB for each token."""
    rows = (pages.linear("a", 10**6 * seq**2, None),)
    memory = Memory(activations=seq * pages.MIB // 10)
    return replace(pages.flat(["a"]), rows=rows, timing=None, memory=memory, run=Run(model="<b>Net"))


def test_it_has_a_title_units_and_axes_that_fit(open_page, tmp_path):
    SweepTable({seq: at_length(seq) for seq in (1000, 100, 10_000)}).save(str(tmp_path / "sweep.html"))

    page = open_page((tmp_path / "sweep.html").read_text(encoding="utf-8"), PHONE)

    assert page.inner_text("h1") == "<b>Net, by sequence length"
    assert page.locator("h2").all_text_contents() == ["Work", "Memory", "Least time", "By sequence length, in tokens"]
    for plot, words in {"work": "1 TFLOPs", "memory": "Usable: 1.00 GiB", "time": "100 ms"}.items():
        assert {words, "Sequence length, in tokens", "1,000"} <= set(page.locator(f"#{plot} text").all_text_contents())
    # Each length is ten times the last, and its work a hundred times: even steps on logarithmic axes.
    dots = page.eval_on_selector_all("#work .dot", "all => all.map(d => [d.cx.baseVal.value, d.cy.baseVal.value])")
    for first, middle, last in zip(*sorted(dots), strict=True):
        assert middle - first == pytest.approx(last - middle, abs=0.01)
        assert abs(last - first) > 100
    assert page.evaluate(COVERED) == []
    assert page.evaluate(COLUMNS) == [{"unreached": [], "cut": []}]
