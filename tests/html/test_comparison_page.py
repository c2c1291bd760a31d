"""The page of a comparison, in real Chromium."""

# ruff: noqa: F811
import pytest

import flopwatch as fw
from tests.html.browser import PHONE, chromium, open_page  # noqa: F401
from tests.html.test_layout import COVERED
from tests.render.test_latex import report

DOTS = "all => all.map(d => [d.cx.baseVal.value, d.cy.baseVal.value])"


def page_of(table, open_page, tmp_path):
    table.save(tmp_path / "table.html")
    return open_page((tmp_path / "table.html").read_text(encoding="utf-8"), PHONE)


def test_models_stand_against_each_other(open_page, tmp_path):
    names = ["</script><b>a", "b", "c"]
    table = fw.compare({name: report(size * 10**9) for name, size in zip(names, (1, 2, 4), strict=True)})

    page = page_of(table, open_page, tmp_path)

    assert set(names) <= set(page.locator("#macs text").all_text_contents())
    first, second, third = (x for x, _ in sorted(page.eval_on_selector_all("#macs .dot", DOTS), key=lambda dot: dot[1]))
    assert third - second == pytest.approx(2 * (second - first), abs=0.01) and second > first + 20
    assert page.evaluate(COVERED) == []


def test_each_model_has_a_line_over_the_swept_size(open_page, tmp_path):
    table = fw.compare("example:gpt", settings={"layers": [1, 2], "width": 16, "heads": 2}, seq=[8, 16, 32])

    page = page_of(table, open_page, tmp_path)

    assert page.locator("#macs .key").all_text_contents() == ["example:gpt, layers 1", "example:gpt, layers 2"]
    assert (page.locator("#macs polyline").count(), page.locator("#macs .dot").count()) == (2, 6)
    assert "Sequence length, in tokens" in page.locator("#macs text").all_text_contents()
