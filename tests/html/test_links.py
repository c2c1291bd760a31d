"""Links to a figure, the way back from them, and the advice that has them. In real Chromium."""

# ruff: noqa: F811
from dataclasses import replace
from urllib.parse import quote

import pytest

import flopwatch as fw
from flopwatch.render.html import html_page
from flopwatch.report.records import Timing
from tests.html import pages
from tests.html.browser import LAPTOP, PHONE, chromium, open_page  # noqa: F401
from tests.html.test_page import names
from tests.html.test_trace_page import traced


def pointed_out(page):
    """The figure, which must be on the screen and in the row that has the focus."""
    mark = page.locator("tr:focus mark")
    assert mark.evaluate(
        "m => { const at = m.getBoundingClientRect(); return document.elementFromPoint(at.x + 4, at.y + 4) === m; }"
    )
    return mark.inner_text()


def times(page):
    return page.locator("#modules tbody td:nth-child(2)").all_text_contents()


def go_back(page):
    page.evaluate("new Promise(done => { addEventListener('popstate', () => setTimeout(done, 50)); history.back(); })")


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_a_place_of_the_ranking_opens_with_its_own_figure(open_page, viewport):
    page = open_page(html_page(pages.layered()), viewport)

    page.click("#ranking a >> nth=0")

    # Six layers with two shapes each take 3 ms and 5 ms, where 2 GFLOPs need 2 ms.
    assert pointed_out(page) == "24.0 ms"
    assert names(page) == ["layers.0-5.attention aten::mm", "8x32, 32x64", "8x16, 16x32"]


def test_a_place_that_was_timed_as_a_whole_module_opens_too(open_page):
    report = pages.layered()
    rows = [row._replace(seconds=None) if row.macs else row for row in report.rows]
    rows = [row._replace(seconds=0.01) if not row.calls else row for row in rows]
    page = open_page(html_page(replace(report, rows=tuple(rows), timing=Timing(method="", breakdown="module"))))

    page.click("#ranking a >> nth=0")

    assert pointed_out(page) == "36.0 ms"  # 6 x (10 ms less 4 ms)


def test_an_operator_leads_to_its_heaviest_shapes_and_their_modules(open_page):
    page = open_page(html_page(pages.layered()))

    page.click("#operators >> text=aten::mm")
    assert pointed_out(page) == "57.0 ms"
    page.click("#modules >> text=8x32, 32x64")

    assert names(page) == ["aten::mm", "8x32, 32x64", "layers.0-5.attention", "layers.0-5.mlp", "8x16, 16x32"]
    assert times(page) == ["57.0 ms", "39.0 ms", "30.0 ms", "9.00 ms", "18.0 ms"]
    page.keyboard.press("Escape")
    assert names(page)[0] == "Net"


def test_the_lightest_of_many_parts_are_one_row(open_page):
    page = open_page(html_page(pages.flat([f"layer{number}" for number in range(60)])))

    page.click("#operators >> text=aten::mm")
    page.click("#unfold")

    assert (names(page)[2], names(page)[-1], times(page)[-1]) == ("layer59", "(10 others)", "10.0 ms")


def test_a_module_that_holds_memory_leads_to_its_row(open_page):
    """The root's "(own)" is also a part of other names."""
    held = {"": 70 * pages.MIB} | {f"layers.{number}": 10 * pages.MIB for number in range(6)}
    page = open_page(html_page(replace(pages.layered(), memory=replace(pages.memory(), by_module=held))))
    page.uncheck("#modules .merge")

    for name, figure in {"(own)": "70.0 MiB", "layers.0-5 (own)": "60.0 MiB"}.items():
        page.click(f"#memory a:text-is('{name}')")
        assert pointed_out(page) == figure


def test_back_returns_to_the_link_and_to_the_table_as_it_was(open_page):
    page = open_page(html_page(pages.layered()))
    page.fill("input[type=search]", "mlp")
    link = page.locator("#ranking a").first
    link.scroll_into_view_if_needed()
    before = names(page), link.bounding_box()

    link.click()
    opened = names(page)
    go_back(page)

    assert (names(page), link.bounding_box()) == before
    assert page.input_value("input[type=search]") == "mlp"
    assert link.evaluate("link => link === document.activeElement")
    page.go_forward()
    page.reload()
    assert (names(page), pointed_out(page)) == (opened, "24.0 ms")


def test_names_stay_text_in_the_address(open_page):
    odd = ['"><b>&find=x#y', "100%+a b", "__proto__"]
    html = html_page(pages.flat(odd))
    page = open_page(html)

    for name in odd:
        page.locator("#ranking a").filter(has_text=name).click()
        assert names(page)[0] == f"{name} aten::mm"
    assert names(open_page(html, fragment=page.evaluate("location.hash")))[0] == "__proto__ aten::mm"
    assert names(open_page(html, fragment="#find=" + quote(odd[0], safe=""))) == ["Net", odd[0]]
    assert page.locator("b:not(.name)").count() == 0
    assert "no such figure" in open_page(html, fragment="#show=constructor&column=%3Cb%3E%").inner_text(".selected")


def test_advice_is_on_the_first_screen_and_leads_to_its_operator(open_page):
    report = pages.layered()
    rows = tuple(row._replace(seconds=None) for row in report.rows if row.calls)
    rows = tuple(row._replace(dtype="bfloat16") if row.module.endswith("mlp") else row for row in rows)
    device = replace(pages.DEVICE, peak_flops={"float32": 1e12, "bfloat16": 1e13})
    report = replace(report, rows=rows, timing=None, hardware=device)
    (advice,) = fw.advise(report)

    page = open_page(html_page(report))

    gain = page.locator("#changes .gain")
    assert gain.bounding_box()["y"] < LAPTOP["height"] / 2
    assert " ".join(gain.inner_text().split()) == f"saves {advice.gain.replace(',', '', 1)}"
    text = page.text_content("#changes")
    assert all(part in text for part in (advice.title, advice.evidence, advice.numerics, advice.basis, "estimate"))
    page.click("#changes code.line")
    assert page.evaluate("getSelection().toString()").strip() == advice.change
    page.click("#changes a:text-is('layers.0-5.attention')")
    assert (names(page)[:2], pointed_out(page)) == (["layers.0-5.attention", "aten::mm"], "24.0 ms")


def test_a_traces_advice_leads_to_the_sections_that_show_it(open_page):
    page = open_page(html_page(traced()))

    links = page.eval_on_selector_all(
        "#changes li",
        "all => all.map(li => [li.querySelector('h3 span').innerText, [...li.querySelectorAll('a')].map(a => a.hash)])",
    )

    assert dict(links)["data-wait"] == ["#idle", "#timeline"]
    assert dict(links)["exposed-communication"] == ["#collectives", "#timeline"]
