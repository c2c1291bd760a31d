"""The memory section in real Chromium."""

# ruff: noqa: F811
from dataclasses import replace

import pytest

from flopwatch.render.html import html_page
from flopwatch.report.records import HeldTensors, Memory
from tests.html import pages
from tests.html.browser import LAPTOP, PHONE, chromium, open_page  # noqa: F401

GIB = 2**30
HOSTILE = "<img src=x onerror=alert(1)>" + "layer." * 20


def page_for(device_gibibytes):
    memory = Memory(
        parameters=4 * GIB,
        activations=8 * GIB,
        by_module={"head": 12 * GIB},
        curve=(("forward", 4 * GIB), ("forward", 12 * GIB), ("backward", 5 * GIB)),
        by_part={"parameters": 4 * GIB, "activations": 2 * GIB, "logits": 6 * GIB},
        curve_by_part={"parameters": (4 * GIB,) * 3, "activations": (0, 2 * GIB, GIB), "logits": (0, 6 * GIB, 0)},
        largest=(HeldTensors(part="logits", shape=(8, 9), dtype="float32", op="aten::mm", module=HOSTILE, bytes=GIB),),
    )
    device = replace(pages.DEVICE, memory_bytes=device_gibibytes * GIB)
    return html_page(replace(pages.timed(), memory=memory, hardware=device))


@pytest.mark.parametrize(("viewport", "scheme"), [(LAPTOP, "light"), (PHONE, "dark")])
def test_the_parts_are_stacked_under_the_devices_limit(open_page, viewport, scheme):
    page = open_page(page_for(16), viewport, scheme)

    tops = page.eval_on_selector_all("#memory .band, #memory .limit", "all => all.map(each => each.getBBox().y)")
    floor = page.eval_on_selector("#memory .band", "band => band.getBBox().y + band.getBBox().height")
    assert [4 * (floor - top) / (floor - tops[0]) for top in tops] == pytest.approx([4, 6, 12, 16], abs=0.01)
    assert page.locator("#memory .plot .key").all_text_contents() == ["Parameters", "Activations", "Logits and loss"]
    fills = page.eval_on_selector_all("#memory .band", "all => all.map(each => getComputedStyle(each).fill)")
    assert len(set(fills)) == 3
    text = page.inner_text("#memory")
    assert [each for each in ("Fits Toy", "Usable: 16.0 GiB", "8x9 float32", HOSTILE) if each not in text] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]


def test_a_limit_far_above_the_curve_is_said_and_not_drawn(open_page):
    page = open_page(page_for(80))

    assert page.locator("#memory .limit").count() == 0
    assert "usable 80.0 GiB lie far above" in page.inner_text("#memory")
