"""Opens the page of a trace with a million kernels in Chromium, and times its timeline.

    python -m benchmarks.timeline [--events 1000000]

The kernels have random lengths and gaps, on 4 streams and then on 100. A frame is a zoom or a move, with the drawing
and the rasterizing that follow, at 1280 pixels and with no GPU.
Needs Playwright, as the tests of the page do.
"""

from __future__ import annotations

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from flopwatch import Report
from flopwatch.report.device_time import COMMUNICATION, COPY, DeviceTime, KernelTime, Stream
from tests.html.browser import LAPTOP, launched

KINDS = ("matmul",) * 198 + (COMMUNICATION, COPY)

# Each key draws at once and not in the next frame, and reading a pixel makes the browser finish a canvas.
FRAMES = """keys => {
    let draw;
    window.requestAnimationFrame = (callback) => (draw = callback, 1);
    const chart = document.querySelector(".timeline");
    const reader = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    return keys.map((key) => {
        const start = performance.now();
        chart.dispatchEvent(new KeyboardEvent("keydown", { key }));
        draw();
        for (const canvas of chart.querySelectorAll("canvas[width]")) reader.drawImage(canvas, 0, 0);
        reader.getImageData(0, 0, 1, 1);
        return (performance.now() - start) / 1000;
    });
}"""


def report_of(events: int, streams: int) -> Report:
    """Only what the timeline reads is filled in."""
    chance, count, span, lanes = random.Random(0), events // streams, 0, []
    for number in range(streams):
        lengths = [chance.randrange(2_000, 50_000) for _ in range(count)]
        waits = [length + chance.randrange(20_000 * streams) for length in (0, *lengths[:-1])]
        lanes.append(Stream.of("0", f"stream {number}", waits, lengths, chance.choices(range(len(KINDS)), k=count)))
        span = max(span, sum(waits) + lengths[-1])
    kernels = tuple(KernelTime(name=f"kernel_{number}", kind=kind) for number, kind in enumerate(KINDS))
    return Report(device_time=DeviceTime(span=span / 1e9, kernels=kernels, streams=tuple(lanes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    events = parser.parse_args().events

    print("| Streams | Page | Written in | Ready in | Median frame | Slowest frame |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as folder, launched() as browser:
        for streams in (4, 100):
            report, path = report_of(events, streams), Path(folder) / f"{streams}.html"
            start = time.perf_counter()
            report.save(path)
            written = time.perf_counter() - start
            page = browser.new_page(viewport=LAPTOP)
            page.goto(path.as_uri())
            page.wait_for_selector(".timeline:not([aria-busy])")
            ready = page.evaluate("performance.now()") / 1000
            frames = page.evaluate(FRAMES, ["+", "ArrowRight", "ArrowLeft"] * 18 + ["-"] * 18)
            page.close()
            frame = statistics.median(frames)
            times = f"{written:.2f} s | {ready:.2f} s | {1000 * frame:.1f} ms | {1000 * max(frames):.1f} ms"
            print(f"| {streams} | {path.stat().st_size / 1e6:.1f} MB | {times} |")


if __name__ == "__main__":
    main()
