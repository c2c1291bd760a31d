"""What the page says of a device's trace, beside its timeline."""

# ruff: noqa: F811
from dataclasses import replace

import pytest

import flopwatch as fw
from flopwatch.render.html import html_page
from flopwatch.report.device_time import KernelTime
from flopwatch.report.records import ModuleRecord, Row, Run, Timing
from tests.html import pages
from tests.html.browser import LAPTOP, PHONE, chromium, open_page  # noqa: F401
from tests.html.test_page import sections
from tests.trace import kineto


def traced(module="Net_0"):
    """10 ms of kernels: 2 GFLOPs in 3 ms, 1 ms of copying, 4 ms without a price, and 2 ms of communication."""
    return fw.Report(
        rows=(
            pages.linear(module, 10**9, 0.003),
            Row(module, "forward", "aten::clone", bytes=pages.MIB, seconds=0.001),
            Row(module, "forward", "mylib::fused", uncounted="no rule", seconds=0.004),
            Row(module, "forward", "c10d::allreduce_", communicated_bytes=pages.MIB, seconds=0.002),
        ),
        modules=(ModuleRecord("", "trace"), ModuleRecord(module, "Net")),
        timing=Timing(method="Made up."),
        hardware=pages.DEVICE,
        device_time=replace(pages.device_time(), unpriced=0.001),
    )


def module_table(page):
    """Each row's cells by their headings."""
    page.click("#unfold")
    headings = page.locator("#modules th").all_text_contents()
    rows = page.eval_on_selector_all(
        "#modules tbody tr", "all => all.map(row => [...row.cells].map(c => c.textContent))"
    )
    return {row[0].split()[0]: dict(zip(headings, row, strict=True)) for row in rows}


def test_the_device_comes_first_with_its_parts_as_a_bar(open_page):
    page = open_page(html_page(traced()))

    expected = "device timeline changes steps idle kernels collectives summary uncounted ranking breakdown roofline"
    assert sections(page) == [*expected.split(), "modules", "operators"]
    assert page.eval_on_selector_all(".bar a", "all => all.map(link => link.hash.slice(1))") == sections(page)
    widths = page.eval_on_selector_all(
        "#device .stack i", "all => all.map(i => i.offsetWidth / i.parentNode.offsetWidth)"
    )
    assert widths == pytest.approx([0.4, 0.2, 0.1, 0.3], abs=0.002)
    assert "25.0% of the compute time" in page.inner_text("#device")
    lane = page.locator(".lane.device").bounding_box()
    assert lane["y"] + lane["height"] < LAPTOP["height"]


def test_escape_resets_the_timeline_from_its_buttons(open_page):
    page = open_page(html_page(traced()))
    page.wait_for_selector(".in-view:has-text('10.0 ms in view')")

    page.click("[data-zoom='2']")
    page.wait_for_selector(".in-view:has-text('5.00 ms in view')")
    page.keyboard.press("Escape")

    page.wait_for_selector(".in-view:has-text('10.0 ms in view')", timeout=5000)


def test_rates_and_time_lost_are_over_priced_work(open_page):
    page = open_page(html_page(traced()))

    tile = page.inner_text(".tiles .card").splitlines()
    assert tile[:3] == ["Kernel time", "10.0 ms", "500 GFLOP/s in priced work"]
    assert "The totals leave out work that took 50.0% of the time" in page.inner_text("#summary")
    table = module_table(page)
    figures = ("Time", "Priced", "FLOPs", "Achieved", "Lost", "Bound")
    # The least time is 2 ms of arithmetic, and 10 us to copy a MiB.
    assert [table["Net_0"][name] for name in figures[:5]] == [
        "10.0 ms",
        "4.00 ms",
        "2.00 GFLOPs",
        "500 GFLOP/s",
        "1.99 ms",
    ]
    assert [table["mylib::fused"][name] for name in figures] == ["4.00 ms", "0", "-", "-", "-", "unknown"]
    assert [table["c10d::allreduce_"][name] for name in figures] == ["2.00 ms", "0", "0", "-", "-", "communication"]
    assert list(table)[2:] == ["mylib::fused", "aten::mm", "c10d::allreduce_", "aten::clone"]
    assert "Parameters" not in table["Net_0"]


def test_a_module_whose_time_is_mostly_unpriced_has_no_known_bound(open_page):
    report = traced()
    quick = (report.rows[0]._replace(seconds=0.0025), *report.rows[1:])

    for rows, bound in [(quick, "unknown"), (quick[:2], "compute")]:
        assert module_table(open_page(html_page(replace(report, rows=rows))))["Net_0"]["Bound"] == bound


def test_the_roofline_says_what_it_does_not_draw(open_page):
    page = open_page(html_page(traced()))
    left_out = (
        "10.0 ms measured: unpriced work (40.0%), communication or copies with the host (20.0%), "
        "work without FLOPs (10.0%)."
    )
    assert left_out in page.inner_text("#roofline .readout")

    page.hover("#roofline .dot")
    assert "667 GFLOP/s · took 3.00 ms" in page.inner_text("#roofline .readout")
    page.hover("#roofline h2")
    assert left_out in page.inner_text("#roofline .readout")

    untimed = replace(traced(), rows=tuple(row._replace(seconds=None) for row in traced().rows), timing=None)
    assert "Not drawn: 1 uncounted call." in html_page(untimed)
    assert "100 ms measured: overhead (5.0%)." in html_page(pages.timed())


def test_estimates_are_marked(open_page):
    estimated = Row("Net_0", "forward", "triton::fused", other_flops=100, bytes=400, seconds=0.001)
    report = replace(traced(), rows=(*traced().rows, estimated), run=Run(estimated=("triton::fused",)))

    table = module_table(open_page(html_page(report)))

    assert [name for name, cells in table.items() if "~ estimated" in cells["Name"]] == ["triton::fused"]


def test_a_trace_without_shapes_has_times_and_no_zeros(open_page, tmp_path):
    events = [
        kineto.span("cpu_op", "aten::mm", 0, 10, {"External id": 1}),
        *kineto.launched("sgemm", 1, 20, 10, correlation=1, id=1),
        *kineto.launched("sgemm", 5, 110, 10, correlation=2, id=1),
    ]

    with pytest.warns(fw.UncountedWarning):
        page = open_page(html_page(fw.read_trace(kineto.write(tmp_path, events))))

    assert "record_shapes=True" in page.inner_text("#device")
    assert page.locator(".in-view:not(:empty)").inner_text() == "100 us in view: 20.0% compute, 80.0% idle."
    assert page.locator(".lane span").all_text_contents() == ["Device", "stream 7"]
    assert list(module_table(page)["aten::mm"]) == ["Name", "Time"]
    assert "FLOP/s" not in page.inner_text("main")


@pytest.mark.parametrize("viewport", [LAPTOP, PHONE])
def test_long_paths_and_kernel_names_stay_inside_their_cards(open_page, viewport):
    names = [f"AVeryLongClassName_{depth}" for depth in range(20)]
    modules = tuple(ModuleRecord(".".join(names[:depth]), "Net") for depth in range(21))
    report = replace(traced(modules[-1].path), modules=modules)
    kernels = tuple(KernelTime(name=f"{number}" * 500, kind="matmul", calls=1, seconds=0.001) for number in range(4))

    page = open_page(html_page(replace(report, device_time=replace(report.device_time, kernels=kernels))), viewport)

    assert page.evaluate("document.documentElement.scrollWidth") == viewport["width"]
    place = page.locator("#ranking .name").first
    assert place.inner_text().startswith("...") and place.inner_text().endswith("AVeryLongClassName_19")
    assert report.rows[0].module in place.get_attribute("title")
