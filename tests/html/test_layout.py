"""What stays in view and what can be reached, on a laptop and on a phone. In real Chromium."""

# ruff: noqa: F811
from dataclasses import replace

import pytest

from flopwatch.render.document import Code, Section
from flopwatch.render.html import html_page, sections_page
from flopwatch.report.records import Row
from tests.html import pages
from tests.html.browser import LAPTOP, PHONE, chromium, open_page  # noqa: F401
from tests.html.test_trace_page import traced

# For each table: its headings, those that some choice of columns shows, and the cells that stick out of it.
COLUMNS = """() => [...document.querySelectorAll("table")].map((table) => {
  const menu = table.closest(table.role ? "section" : ".scroll").querySelector("select");
  const headers = [...table.querySelectorAll("th:not(.gauge)")];
  const [seen, cut] = [new Set(), []];
  for (let index = 0; index < Math.max(menu.hidden ? 1 : menu.length, 1); index++) {
    if (!menu.hidden) {
      menu.selectedIndex = index;
      menu.dispatchEvent(new Event("change"));
    }
    for (const header of headers) if (header.offsetWidth) seen.add(header);
    const edge = table.parentNode.getBoundingClientRect().right + 1;
    cut.push(...[...table.querySelectorAll("td")].filter((cell) => cell.getBoundingClientRect().right > edge));
  }
  const texts = (cells) => cells.map((cell) => cell.textContent);
  return { unreached: texts(headers.filter((header) => !seen.has(header))), cut: texts(cut) };
})"""

COVERED = """() => [...document.querySelectorAll(".plot svg")].flatMap((svg) => {
  const dots = [...svg.querySelectorAll(".dot")].map((dot) => dot.getBoundingClientRect());
  const isCovered = (text) => {
    const at = text.getBoundingClientRect();
    return dots.some((dot) => dot.left < at.right && at.left < dot.right && dot.top < at.bottom && at.top < dot.bottom);
  };
  return [...svg.querySelectorAll("text")].filter(isCovered).map((text) => text.textContent);
})"""

ON_TOP = """(node) => {
  const at = node.getBoundingClientRect();
  return node.contains(document.elementFromPoint(at.x + at.width / 2, at.y + at.height / 2));
}"""


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_the_header_and_the_parents_path_stay_in_view(open_page, viewport):
    page = open_page(html_page(pages.layered(12)), viewport)
    page.uncheck("#modules .merge")
    page.click("#unfold")

    row = page.locator('#modules tr:has([title="layers.3.attention aten::mm"])').first
    row.evaluate("row => scrollBy(0, row.getBoundingClientRect().top - 100)")
    row.evaluate(
        "row => scrollBy(0, row.getBoundingClientRect().top - row.closest('table').rows[0].cells[0]"
        ".getBoundingClientRect().bottom)"
    )

    page.wait_for_selector("#modules .parents:has-text('Net \u203a layers \u203a 3 \u203a attention')", timeout=5000)
    assert page.locator("#modules .parents").evaluate(ON_TOP)
    assert page.locator("#modules th").first.evaluate(ON_TOP)
    row.press("ArrowUp")
    assert page.locator("tr:focus .name").evaluate(ON_TOP)


@pytest.mark.parametrize("report", [replace(pages.layered(), memory=pages.memory()), traced()], ids=["run", "trace"])
def test_on_a_phone_no_figure_is_cut_and_every_column_can_be_reached(open_page, report):
    page = open_page(html_page(report), PHONE)
    page.click("#unfold")

    assert "Time" in page.locator("#operators th:visible").all_text_contents()
    tables = page.evaluate(COLUMNS)

    assert len(tables) > 3
    assert [table for table in tables if table["unreached"] or table["cut"]] == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
@pytest.mark.parametrize("dots", [2, 60])
def test_no_dot_covers_a_label(open_page, viewport, dots):
    """Untimed products lie on the roof, where its label is."""
    report = pages.flat([f"layer{number}" for number in range(dots)])
    rows = tuple(
        Row(row.module, "forward", "aten::mm", "", "float32", macs=10**9, bytes=int(10**9 * 0.001 ** (number / dots)))
        for number, row in enumerate(report.rows)
    )

    page = open_page(html_page(replace(report, rows=rows, timing=None)), viewport)

    assert "float32: 1.00 TFLOP/s" in page.text_content("#roofline .plot")
    assert page.evaluate(COVERED) == []


def test_a_phone_folds_code_between_words_only(open_page):
    line = "flopwatch count hf:some/model --precision bf16-mixed --checkpointing --chunked-loss --optimizer adamw8bit"
    page = open_page(sections_page("Title", [Section("Run", [Code(line)])]), PHONE)

    page.click("code")

    assert page.evaluate("getSelection().toString()").strip() == line
    heights = page.eval_on_selector_all("code span", "all => all.map(word => word.offsetHeight)")
    assert len(set(heights)) == 1 and page.locator("code").bounding_box()["height"] > 2 * heights[0]
