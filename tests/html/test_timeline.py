"""The timeline in real Chromium. Most tests use `pages.device_time`, whose ten milliseconds its docstring lays out."""

# ruff: noqa: F811
import random
import statistics
from dataclasses import replace

import pytest

from flopwatch import Report
from flopwatch.render.html import html_page
from flopwatch.report.device_time import Gap, KernelTime
from tests.html import pages
from tests.html.browser import PHONE, chromium, open_page  # noqa: F401

# Compute, communication and copies, as shell.css gives them.
LIGHT = [(0x2F, 0x6F, 0xE0), (0xD9, 0x7B, 0x0A), (0x12, 0x92, 0x77)]
DARK = [(0x6B, 0xA1, 0xFF), (0xF5, 0xAB, 0x47), (0x3C, 0xC9, 0xA8)]

# From a copy, since Chromium warns of a canvas that is read often.
_PIXELS = """(canvas, place) => {
    const pen = new OffscreenCanvas(place == null ? canvas.width : 1, canvas.height).getContext("2d");
    pen.drawImage(canvas, -Math.floor((place ?? 0) * canvas.width), 0);
    return pen.getImageData(0, 0, pen.canvas.width, canvas.height).data.join();
}"""


@pytest.fixture
def show(open_page):
    def show_(time=None, **options):
        page = open_page(html_page(Report(device_time=time or pages.device_time())), **options)
        page.wait_for_selector(".timeline:not([aria-busy])")
        page.locator(".timeline").scroll_into_view_if_needed()
        return page

    return show_


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def canvas(page, name):
    return page.locator(f'.lane:has(span:text-is("{name}")) canvas')


def rgba(page, name, place=None):
    settle(page)
    return list(map(int, canvas(page, name).evaluate(_PIXELS, place).split(",")))


def painted(page, name):
    return statistics.mean(rgba(page, name)[3::4]) / 255


def column(page, name, place):
    """The colours of one column of pixels, from below. None is unpainted, which shows as idle."""
    values = rgba(page, name, place)
    return [tuple(values[at : at + 3]) if values[at + 3] else None for at in range(0, len(values), 4)][::-1]


def tenths(page, name):
    """The lowest pixel in the middle of each tenth, below any kernel's name."""
    return [column(page, name, (tenth + 0.5) / 10)[0] for tenth in range(10)]


def spot(page, name, place):
    box = canvas(page, name).bounding_box()
    return box["x"] + place * box["width"], box["y"] + box["height"] / 2


def point(page, name, place):
    page.mouse.move(*spot(page, name, place))
    return page.inner_text("#timeline .readout").splitlines()


def in_view(page):
    settle(page)
    return page.inner_text(".in-view")


def texts_drawn(page, selector, action):
    page.evaluate("""() => {
        const { fillText } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
            (this.canvas.texts ??= []).push([text, x / this.canvas.clientWidth]);
            fillText.call(this, text, x, y);
        };
    }""")
    page.click(action)
    settle(page)
    return dict(page.eval_on_selector(selector, "canvas => canvas.texts"))


def test_each_stream_has_a_lane_and_the_device_shows_what_is_exposed(show):
    page = show()
    compute, communication, copy = LIGHT

    assert page.locator(".lane span").all_text_contents() == ["Device", "stream 7", "stream 20", "stream 9"]
    assert page.locator(".lane small").all_text_contents() == [f"{share}.0% busy" for share in (70, 40, 30, 20)]
    assert tenths(page, "Device") == [*[compute] * 2, *[communication] * 2, copy, *[None] * 3, *[compute] * 2]
    assert tenths(page, "stream 20") == [None, *[communication] * 3, *[None] * 6]
    assert tenths(page, "stream 9") == [*[None] * 3, *[copy] * 2, *[None] * 5]
    split = "40.0% compute, 20.0% exposed communication, 10.0% exposed copies, 30.0% idle"
    assert in_view(page) == f"10.0 ms in view: {split}."


def test_events_that_share_a_pixel_are_drawn_by_their_shares(show):
    # In every 100 ns, 8 of compute and then 20 of communication. A pixel holds about a hundred such periods.
    periods = range(0, 10**7, 100)
    streams = (
        pages.stream("7", [(start, 8, 0) for start in periods]),
        pages.stream("20", [(start + 8, 20, 2) for start in periods]),
    )

    page = show(replace(pages.device_time(), streams=streams))

    pixels = column(page, "Device", 0.5)
    assert len(pixels) == 50
    assert (pixels[:3], pixels[5:13], pixels[15:]) == ([LIGHT[0]] * 3, [LIGHT[1]] * 8, [None] * 35)
    assert painted(page, "Device") == pytest.approx(0.28, abs=0.002)
    assert painted(page, "stream 7") == pytest.approx(0.08, abs=0.002)
    assert "this pixel holds more" in point(page, "stream 7", 0.5)[1]


def test_overlapping_streams_agree_with_a_count_of_every_nanosecond(show):
    chance, covered = random.Random(0), {0: set(), 2: set(), 3: set()}
    lanes = [
        sorted((chance.randrange(960), chance.randrange(40), chance.choice([0, 2, 3])) for _ in range(12))
        for _ in range(5)
    ]
    for start, length, kernel in (event for events in lanes for event in events):
        covered[kernel].update(range(start, start + length))
    streams = tuple(pages.stream(f"{number}", events) for number, events in enumerate(lanes))

    page = show(replace(pages.device_time(unit=100), streams=streams))

    compute, communication, copies = covered.values()
    parts = {
        "compute": compute,
        "exposed communication": communication - compute,
        "exposed copies": copies - communication - compute,
        "idle": set(range(1000)) - copies - communication - compute,
    }
    split = ", ".join(f"{len(part) / 10}% {name}" for name, part in parts.items())
    assert in_view(page) == f"1.00 us in view: {split}."


def test_pointing_names_the_kernel_or_the_gap(show):
    page = show()

    assert point(page, "stream 7", 0.85) == ["softmax norm, on stream 7", "1.00 ms, from 8.0 ms"]
    assert point(page, "Device", 0.15) == ["gemm matmul, on stream 7", "2.00 ms, from 0 · beside nccl_sum"]
    assert point(page, "Device", 0.45) == ["Memcpy HtoD copy, on stream 9", "2.00 ms, from 3.0 ms"]
    assert point(page, "Device", 0.6) == [
        "Idle (loading data) while the host was in next_batch",
        "3.00 ms, from 5.0 ms",
    ]
    assert point(page, "stream 20", 0.6) == ["Idle on stream 20", "6.00 ms, from 4.0 ms"]


def test_a_kernel_is_found_again_after_one_that_ran_inside_it(show):
    streams = (pages.stream("7", [(0, 10**7, 0), (2 * 10**6, 10**6, 1)]),)

    page = show(replace(pages.device_time(), streams=streams))

    assert [point(page, "stream 7", place)[0].split()[0] for place in (0.1, 0.25, 0.5)] == ["gemm", "softmax", "gemm"]


def test_times_beyond_32_bits(show):
    page = show(pages.device_time(unit=5 * 10**9))

    assert point(page, "stream 7", 0.85) == ["softmax norm, on stream 7", "5.00 s, from 40.0 s"]


def test_the_axis_the_steps_and_wide_kernels_are_labelled(show):
    page = show()

    ticks = texts_drawn(page, ".axis canvas", "[data-reset]")
    steps = texts_drawn(page, ".steps canvas", "[data-reset]")
    kernels = texts_drawn(page, ".stream canvas", "[data-reset]")

    assert ticks == pytest.approx({"0": 0} | {f"{tick} ms": tick / 10 for tick in range(1, 10)}, abs=0.006)
    assert steps == pytest.approx({"Step 3": 0, "Step 4": 0.8}, abs=0.006)
    assert kernels == pytest.approx({"softmax": 0.8, "gemm": 0.9}, abs=0.006)


def test_buttons_and_keys_zoom_and_move(show):
    page = show()

    page.click("[aria-label='Zoom in']")  # 2.5 to 7.5 ms
    assert in_view(page) == "5.00 ms in view: 30.0% exposed communication, 20.0% exposed copies, 50.0% idle."
    page.press(".timeline", "ArrowRight")  # 3.75 to 8.75 ms
    assert in_view(page).endswith("15.0% compute, 5.0% exposed communication, 20.0% exposed copies, 60.0% idle.")
    page.press(".timeline", "+")  # 5 to 7.5 ms
    assert in_view(page) == "2.50 ms in view: 100% idle."
    for _ in range(20):
        page.keyboard.press("ArrowLeft")
    assert in_view(page) == "2.50 ms in view: 80.0% compute, 20.0% exposed communication."
    page.keyboard.press("-")
    assert in_view(page).startswith("5.00 ms")
    page.keyboard.press("Escape")
    assert in_view(page).startswith("10.0 ms")
    for _ in range(30):
        page.keyboard.press("+")
    assert in_view(page).startswith("100 ns")
    page.click("[data-reset]")
    assert in_view(page).startswith("10.0 ms")


def test_the_wheel_zooms_only_with_ctrl_and_a_drag_moves(show):
    page = show(viewport={"width": 1280, "height": 400})
    page.mouse.move(*spot(page, "Device", 0.9))

    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    # A quarter of the span, with 9 ms still under the pointer: 6.75 to 9.25 ms.
    page.locator(".in-view", has_text="2.50 ms").wait_for()
    assert tenths(page, "Device") == [None] * 5 + [LIGHT[0]] * 5

    page.mouse.move(*spot(page, "Device", 0.1))
    page.mouse.down()
    page.mouse.move(*spot(page, "Device", 0.9), steps=3)
    page.mouse.up()
    assert tenths(page, "Device") == [LIGHT[2]] + [None] * 9  # 4.75 to 7.25 ms

    top = page.evaluate("scrollY")
    page.mouse.wheel(0, 50)
    page.wait_for_function("top => scrollY > top", arg=top)
    assert in_view(page).startswith("2.50 ms")


def test_a_pinch_zooms(show):
    page = show(viewport=PHONE)
    x, y = map(round, spot(page, "Device", 0.5))
    touch = page.context.new_cdp_session(page)

    for kind, apart in [("touchStart", 30), ("touchMove", 60), ("touchMove", 120), ("touchEnd", 0)]:
        fingers = [{"x": x - apart, "y": y}, {"x": x + apart, "y": y}] if apart else []
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})

    assert in_view(page).startswith("2.50 ms")


def test_a_step_a_gap_or_a_kernel_can_be_jumped_to(show):
    page = show()

    page.select_option("[name=step]", "Step 4")
    assert in_view(page) == "5.00 ms in view: 40.0% compute, 60.0% idle."
    assert "2.00 ms, from 8.0 ms · after 3.00 ms" in page.inner_text("#timeline .readout")

    page.select_option("[name=gap]", "3.00 ms: loading data")  # With half as much again around it: 4.25 to 8.75 ms.
    assert in_view(page) == "4.50 ms in view: 16.7% compute, 16.7% exposed copies, 66.7% idle."
    assert "(loading data) while the host was in next_batch" in page.inner_text("#timeline .readout")
    assert page.input_value("[name=step]") == "Steps"

    page.mouse.dblclick(*spot(page, "stream 7", 0.95))  # softmax: 7.75 to 9.25 ms
    assert in_view(page) == "1.50 ms in view: 83.3% compute, 16.7% idle."


def test_the_colours_follow_the_theme(show):
    page = show(color_scheme="dark")
    assert tenths(page, "Device")[0:5:2] == DARK

    page.click("#theme")
    assert tenths(page, "Device")[0:5:2] == LIGHT


def test_a_hundred_streams_on_two_devices_scroll_in_line_on_a_phone(show):
    streams = [pages.stream(f"{n}", [(n * 10**4, 10**6 - n, 0)], device=str(n % 2)) for n in range(100)]

    page = show(replace(pages.device_time(), streams=tuple(streams)), viewport=PHONE)
    last = canvas(page, "stream 99, device 1")
    last.scroll_into_view_if_needed()

    assert tenths(page, "stream 99, device 1") == [None, LIGHT[0], *[None] * 8]
    assert page.locator(".timeline").bounding_box()["height"] < PHONE["height"] / 2
    assert last.bounding_box()["width"] == canvas(page, "All devices").bounding_box()["width"]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_names_stay_text(show):
    odd = "</script><b>" + "x" * 300
    time = replace(
        pages.device_time(),
        kernels=(KernelTime(name=odd, kind="<b>", calls=1, seconds=0.005),),
        streams=(pages.stream("<b>", [(0, 5 * 10**6, 0)]),),
        idle_by_cause={odd: 0.005},
        gaps=(Gap(start=0.005, seconds=0.005, cause=odd, during="<b>"),),
    )

    page = show(time, viewport=PHONE)

    assert point(page, "stream <b>", 0.2)[0] == f"{odd} <b>, on stream <b>"
    assert point(page, "Device", 0.7)[0] == f"Idle ({odd}) while the host was in <b>"
    assert page.locator("b:not(.name)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


@pytest.mark.parametrize(
    "damage", [{"packed": "AAAA"}, {"events": 2}, {"packed": pages.stream("", [(0, 1, 9)]).packed}]
)
def test_damaged_events_get_a_message_and_leave_the_rest_of_the_page(open_page, damage):
    time = replace(pages.device_time(), streams=(replace(pages.stream("7", [(0, 1, 0)]), **damage),))

    page = open_page(html_page(replace(pages.timed(), device_time=time)))

    assert "cannot be read" in page.inner_text("#timeline .alert")
    assert "stem" in page.inner_text("#modules")
