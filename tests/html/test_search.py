"""The module table's search, in real Chromium."""

# ruff: noqa: F811
from dataclasses import replace

from flopwatch.render.html import html_page
from tests.html import pages
from tests.html.browser import chromium, open_page  # noqa: F401
from tests.html.test_page import names
from tests.html.test_trace_page import traced


def matches(page, query):
    page.fill("input[type=search]", query)
    return page.eval_on_selector_all("#modules tr.match td.text", "all => all.map(cell => cell.title)")


def test_words_wildcards_and_ranges(open_page):
    page = open_page(html_page(pages.timed()))
    page.uncheck("#modules .merge")

    for query, expected in {
        "HEAD": ["Net", "head"],
        "32x777": ["Net", "head", "aten::mm"],
        "blocks.1": ["Net", "blocks", "1"],
        "blocks.*.proj linear": ["Net", "blocks", "0", "proj", "1", "proj", "2", "proj"],
        "blocks.0-2.proj linear": ["Net", "blocks", "0", "proj", "1", "proj", "2", "proj"],
        "blocks.0,2.proj": ["Net", "blocks", "0", "proj", "2", "proj"],
        "blocks.1,...,30.proj": ["Net", "blocks", "1", "proj", "2", "proj"],
        "blocks.10-12": [],
        "[(0-2\\": [],
        "[(": [],
    }.items():
        page.fill("input[type=search]", query)
        assert names(page) == expected
    assert page.inner_text("[role=status]") == "Nothing matches."


def test_it_finds_names_as_the_page_prints_them(open_page):
    page = open_page(html_page(pages.layered()))

    for query, expected in {
        "layers.0-5.attention": ["layers.0-5.attention"],
        "layers.0-5.attention \u00d76 aten::mm \u00b7 forward": ["layers.0-5.attention aten::mm"] * 2,
        "...0-5.mlp": ["layers.0-5.mlp"],
        "(overhead)": ["layers.0-5.attention (overhead)"],
        "overhead": ["layers.0-5.attention (overhead)"],
        "head": [],
        "(root) aten::add": ["(own) aten::add"],
        "Net": ["Net"],
        "6 alike": ["layers.0-5"],
    }.items():
        assert matches(page, query) == expected


def test_blocks_stay_merged_unless_the_search_picks_some(open_page):
    page = open_page(html_page(pages.layered(12)))

    assert matches(page, "mlp") == matches(page, "layers.0-40.mlp") == ["layers.0-11.mlp"]
    assert matches(page, "layers.1") == ["layers.1"]
    assert matches(page, "layers.0-1") == ["layers.0", "layers.1"]
    assert "not merged" in page.inner_text("[role=status]")


def test_a_sort_ranks_matches_that_have_different_parents(open_page):
    page = open_page(html_page(pages.layered(2)))
    page.uncheck("#modules .merge")
    page.click('#modules th:has-text("Time")')

    matches(page, "aten::mm")

    times = page.locator("#modules tbody td:nth-child(2)").all_text_contents()
    assert times == [f"{ms}.00 ms" for ms in (5, 5, 4, 3, 3, 1)]
    assert names(page)[2] == "layers.0.mlp aten::mm"


def test_a_kernel_is_found_in_its_own_section(open_page):
    page = open_page(html_page(replace(traced(), hardware=None)))

    assert matches(page, "softmax") == []
    assert page.get_attribute("#modules [role=status] a", "href") == "#kernels"
