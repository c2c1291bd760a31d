"""The page in real Chromium. `open_page` fails a test on any console error or request."""

# ruff: noqa: F811
import math
from dataclasses import replace

import pytest
import torch

import flopwatch as fw
from flopwatch.render.html import html_page
from flopwatch.report.records import ModuleRecord, Row, Run, Timing
from tests.html import pages
from tests.html.browser import PHONE, chromium, open_page  # noqa: F401


def names(page):
    return page.locator("#modules tbody .name").all_text_contents()


def top_level(page):
    return page.locator('#modules tr[aria-level="2"] .name').all_text_contents()


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(each => each.id)")


def focused(page):
    return page.evaluate("(document.activeElement.querySelector('.name') ?? document.activeElement).textContent")


def widths(page):
    """The share of the chart's width, by each block's full name."""
    blocks = page.eval_on_selector_all(".icicle button", "all => all.map(each => [each.ariaLabel, each.offsetWidth])")
    return {label.split(", ")[0]: pytest.approx(width / blocks[0][1], abs=0.005) for label, width in blocks}


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_real_report_is_saved_as_a_page(open_page, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
    fw.count(model, torch.ones(8, 16)).save(tmp_path / "report.html")

    page = open_page((tmp_path / "report.html").read_text(encoding="utf-8"))

    assert f"{8 * 16 * 32 + 8 * 32 * 4:,}" in page.locator(".tiles .exact").all_text_contents()
    assert sections(page) == ["summary", "breakdown", "modules", "operators"]
    assert page.locator("[data-measure]").all_text_contents() == ["FLOPs", "Parameters", "Bytes"]


def test_sections_appear_with_their_data(open_page):
    report = pages.timed()
    more = (
        Row("head", "forward", "mylib::fused", calls=2, uncounted="no rule"),
        Row("", "backward", "c10d::allreduce_", calls=3, communicated_bytes=6 * pages.MIB),
    )
    modules = (*report.modules[:-1], report.modules[-1]._replace(active_params=3000))
    run = Run(cache_bytes=512 * pages.MIB, notes=("Routing is balanced.",))

    page = open_page(
        html_page(replace(report, rows=report.rows + more, modules=modules, run=run, memory=pages.memory()))
    )

    expected = "summary uncounted changes ranking breakdown roofline memory modules operators collectives"
    assert sections(page) == expected.split()
    for section, phrases in {
        "summary": ["512 MiB", "50.0% of them per token", "Routing is balanced."],
        "uncounted": ["mylib::fused", "no rule"],
        "memory": ["Peak memory: 400 MiB", "Fits Toy", "head", "75.0%", "comes in the backward phase"],
        "collectives": ["c10d::allreduce_", "6.00 MiB"],
    }.items():
        text = page.inner_text(f"#{section}")
        assert [phrase for phrase in phrases if phrase not in text] == []
    assert page.locator("#memory .area").count() == 2


def test_reports_with_little_in_them_still_draw(open_page):
    timed = pages.timed()
    untimed = replace(timed, timing=None, rows=tuple(row._replace(seconds=None) for row in timed.rows))
    unrated = replace(untimed, hardware=replace(pages.DEVICE, peak_flops={"bfloat16": 1e12}))
    by_phase = replace(untimed, rows=(*untimed.rows[:-1], timed.rows[-1]), timing=Timing(method="", breakdown="phase"))

    assert sections(open_page(html_page(fw.Report(hardware=pages.DEVICE)))) == ["summary", "ranking", "modules"]
    assert "a lower bound" in open_page(html_page(untimed)).inner_text("#ranking")
    assert "No peak is known for float32" in html_page(unrated)
    assert names(open_page(html_page(timed.module("blocks.1")))) == ["blocks.1", "proj"]
    assert 'data-measure="Time"' not in html_page(by_phase)


def test_the_ranking_leads_with_the_most_lost(open_page):
    page = open_page(html_page(pages.timed()))

    # stem: 50 ms less 1 ms of traffic. blocks: 3 x (10 ms less 2 ms of arithmetic). head: 15 ms less 2 ms.
    assert page.locator("#ranking .name").all_text_contents() == ["stem", "blocks.0-2.proj", "head", "(root)"]
    assert page.locator("#ranking .strong").all_text_contents() == ["49.0 ms", "24.0 ms", "13.0 ms", "5.00 ms"]


def test_sorting(open_page):
    page = open_page(html_page(pages.timed()))
    in_order = ["stem", "blocks", "head", "(own)"]
    assert top_level(page) == in_order

    for header, expected in [
        ("FLOPs", ["blocks", "head", "stem", "(own)"]),
        ("FLOPs", ["(own)", "stem", "head", "blocks"]),
        ("FLOPs", in_order),
        ("Parameters", ["head", "blocks", "stem", "(own)"]),
        ("Name", ["(own)", "blocks", "head", "stem"]),
    ]:
        page.press(f'#modules th button:text-is("{header}")', "Enter")
        assert top_level(page) == expected


def test_folding_and_merging(open_page):
    page = open_page(html_page(pages.timed()))
    assert names(page) == ["Net", "stem", "blocks", "0-2", "proj", "head", "(own)"]

    page.click('#modules .name:text-is("proj")')
    assert "8x16, 16x32 · float32 · 3 calls" in page.inner_text("#modules tr.operator")
    page.click("#fold")
    assert names(page) == ["Net", "stem", "blocks", "head", "(own)"]
    page.uncheck("#modules .merge")
    page.click("#unfold")
    assert names(page).count("aten::mm") == 4


def test_the_icicle_switches_and_zooms(open_page):
    page = open_page(html_page(pages.timed()))
    assert [widths(page)[name] for name in ("stem", "blocks", "head")] == [0.5, 0.3, 0.15]

    page.click("[data-measure=Parameters]")
    assert [widths(page).get(name) for name in ("stem", "blocks", "head")] == [None, 0.25, 0.75]
    page.click('.icicle [aria-label^="blocks,"]')
    assert [widths(page).get(name) for name in ("blocks", "blocks.0-2.proj", "head")] == [1, 1, None]
    page.click(".trail >> text=Net")
    assert widths(page)["head"] == 0.75


def test_escape_zooms_out_wherever_the_focus_is_and_merging_keeps_the_zoom(open_page):
    page = open_page(html_page(pages.timed()))
    trail = page.locator(".trail button").all_text_contents

    page.click('.icicle [aria-label^="blocks.0-2.proj,"]')
    page.uncheck("#breakdown .merge")
    assert trail() == ["Net", "blocks", "0", "proj"]
    press(page, "Escape")  # The focus is on the checkbox.
    assert trail() == ["Net", "blocks", "0"]
    page.click("h1")
    press(page, "Escape")
    assert trail() == ["Net", "blocks"]

    page.click('.icicle [aria-label^="blocks.2,"]')
    page.check("#breakdown .merge")
    assert trail() == ["Net", "blocks", "0-2"]
    page.uncheck("#breakdown .merge")
    assert trail() == ["Net", "blocks", "2"]


def test_the_roofline_is_log_log(open_page):
    page = open_page(html_page(pages.timed()))

    dots = page.eval_on_selector_all("#roofline .dot", "all => all.map(d => [d.cx.baseVal.value, d.cy.baseVal.value])")
    (head_x, head_y), (blocks_x, blocks_y), (stem_x, stem_y) = dots
    assert stem_x < head_x == blocks_x
    # 20 MFLOP/s, 2 GFLOPs in 15 ms, and 2 GFLOPs in 10 ms.
    assert (stem_y - blocks_y) / (head_y - blocks_y) == pytest.approx(math.log(1e4) / math.log(1.5), rel=1e-3)


def test_it_works_by_keyboard(open_page):
    page = open_page(html_page(pages.timed()))

    page.focus("[data-measure=Bytes]")
    press(page, "Tab", "Tab", "ArrowDown", "ArrowRight", "Enter")
    assert page.locator(".trail button").all_text_contents() == ["Net", "blocks"]
    press(page, "Escape")
    assert page.locator(".trail button").all_text_contents() == ["Net"]

    press(page, "Tab", "ArrowRight")
    assert "stem aten::add" in page.inner_text("#roofline .readout")
    assert "memory-bound" in page.inner_text("#roofline .readout")

    press(page, "/", "h", "e", "a", "d")
    assert names(page) == ["Net", "head"]
    page.focus("#modules th:last-child button")
    press(page, "Tab", "ArrowDown", "ArrowRight", "ArrowRight")
    assert focused(page) == "aten::mm"
    press(page, "ArrowLeft", "ArrowLeft")
    assert (focused(page), names(page)) == ("head", ["Net", "head"])


STORED_MS = 1000
"""The browser stores a value in another process, which a reload in the same instant can overtake."""


def test_the_theme_follows_the_system_and_the_switch(open_page):
    page = open_page(html_page(pages.timed()), color_scheme="dark")
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"

    assert page.evaluate(red) < 50
    page.click("#theme")
    assert page.evaluate(red) > 200
    page.wait_for_timeout(STORED_MS)
    page.reload()
    assert (page.evaluate(red) > 200, page.inner_text("#theme")) == (True, "Dark")

    page.click("#theme")  # Back to the system's, which it then follows again.
    page.wait_for_timeout(STORED_MS)
    page.reload()
    assert page.evaluate(red) < 50
    page.emulate_media(color_scheme="light")
    assert page.evaluate(red) > 200


def test_nothing_sticks_out_of_a_phone(open_page):
    report = replace(pages.flat(["a_very_long_name_" * 8, "short"]), memory=pages.memory())

    page = open_page(html_page(replace(report, run=Run(model="long" * 30))), viewport=PHONE)

    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_names_stay_text(open_page):
    odd = ["</script><b>", "=1+1", "<!--<script>", '"><b>', "{{7*7}}", "__proto__", "&amp;"]
    report = pages.flat(odd)
    rows = tuple(row._replace(op=f"<b>{row.module}", inputs="<b>") for row in report.rows)
    rows = (rows[0]._replace(uncounted="<b>"), *rows[1:])
    run = Run(model="</title><b>", inputs="<b>", notes=("<b>",))

    page = open_page(html_page(replace(report, rows=rows, run=run, hardware=replace(pages.DEVICE, name="<b>"))))
    page.click("#unfold")
    page.press("#roofline svg", "ArrowRight")

    assert top_level(page) == odd
    assert page.inner_text("h1") == "</title><b>"
    assert set(odd) <= set(widths(page))
    assert page.locator("b:not(.name)").count() == 0
    assert page.locator("script").count() == 3


def test_counts_beyond_a_double_are_exact(open_page):
    macs = 2**70 + 1
    report = fw.Report(rows=(pages.linear("", macs, None),), modules=(ModuleRecord("", "Net"),))

    page = open_page(html_page(report))

    assert f"{macs:,}" in page.inner_text(".tiles")
    assert page.locator(f'#modules td[title^="{macs:,},"]').first.inner_text() == "1.18 ZMACs"


def test_ten_thousand_modules_keep_the_document_small(open_page):
    page = open_page(html_page(pages.flat([f"layer{number}" for number in range(10_000)])))

    page.click("#unfold")
    assert page.inner_text("[role=status]") == "Rows 1 to 100 of 20,001."
    assert page.evaluate("document.querySelectorAll('*').length") < 3000
    page.press("#modules tbody tr", "End")
    press(page, "ArrowUp")
    assert focused(page) == "layer9999"
    page.fill("input[type=search]", "layer7654")
    assert names(page) == ["Net", "layer7654"]
    for _ in range(2):
        page.locator(".icicle .bundle:not([tabindex='0'])").first.click()
    assert "layer0" in widths(page)
