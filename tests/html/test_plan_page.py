"""The page of a plan, in real Chromium."""

# ruff: noqa: F811
import pytest

import flopwatch as fw
from tests.html.browser import chromium, open_page  # noqa: F401
from tests.html.test_comparison_page import DOTS, page_of
from tests.html.test_layout import COVERED

NAME = "</script><b>mine"


def plan_on(gibibytes, **options):
    device = fw.Hardware(name=NAME, peak_flops={"bfloat16": 4e14}, bandwidth=2e12, memory_bytes=gibibytes * 2**30)
    settings = {"layers": 2, "width": 4096, "heads": 32}
    return fw.plan("example:gpt", hardware=device, gpus=2, link="100GB/s", seq=128, settings=settings, **options)


def limit_of(page):
    return page.eval_on_selector("#layouts polyline", "line => line.points[0].x")


def test_speed_stands_against_memory_with_the_limit(open_page, tmp_path):
    plan = plan_on(24)
    page = page_of(plan, open_page, tmp_path)

    dots = page.eval_on_selector_all("#layouts .dot", DOTS)
    assert len(dots) == len(plan) > 4
    (left, _), (right, _) = min(dots), max(dots)
    least, most = min(each.peak_bytes for each in plan), max(each.peak_bytes for each in plan)
    expected = left + (right - left) * (plan.setup.fits_up_to - least) / (most - least)
    assert limit_of(page) == pytest.approx(expected, abs=2)
    assert min(dots, key=lambda dot: dot[1])[0] == pytest.approx(
        left + (right - left) * (plan[0].peak_bytes - least) / (most - least), abs=1
    )
    assert NAME in page.locator("h1").inner_text() and "This is a forecast" in page.locator("#run").inner_text()
    assert "--global-batch-size 16" in page.locator("code.line").last.inner_text()
    assert page.evaluate(COVERED) == []


def test_a_layout_that_does_not_fit_is_past_the_limit(open_page, tmp_path):
    page = page_of(plan_on(4), open_page, tmp_path)

    ((x, _),) = page.eval_on_selector_all("#layouts .dot", DOTS)
    assert x > limit_of(page) and "No layout fits" in page.locator("#table").inner_text()
