"""Reads large traces with `flopwatch trace`, beside `json.loads`, which is how most trace tools begin.

    python benchmarks/trace.py [--megabytes 500] [--annotate] [--hta PYTHON]

The files repeat one real training step of a small Transformer: as a CPU recorded it, and with a launch and a kernel
added to each innermost operator that moves data, as on a GPU. They are written to the temporary folder, and deleted.
PYTHON is an interpreter with HolisticTraceAnalysis, whose temporal breakdown is then run on the GPU's layout too.
The targets: at most 1.5 times the time of `json.loads`, under 1 GB of memory, a time per megabyte that does not grow,
progress on a terminal, and the right MACs. Each figure is that of a whole process. Needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import json
import os
import pty
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import NamedTuple

MB = 10**6
SPEED_TARGET = 1.5
MEMORY_TARGET = 1000 * MB
# Quadratic growth would give 4, since the sizes are a factor of 4 apart.
GROWTH_TARGET = 1.5

RECORD = """
import sys, torch
from torch.utils.flop_counter import FlopCounterMode
model = torch.nn.Transformer(32, 2, 2, 2, 64, batch_first=True)
step = lambda: model(torch.ones(2, 9, 32), torch.ones(2, 7, 32)).sum().backward()
with FlopCounterMode(display=False) as counter:
    step()
with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profiler:
    step()
    profiler.add_metadata_json("macs", str(counter.get_total_flops() // 2))
profiler.export_chrome_trace(sys.argv[1])
"""

HTA = """
import os, sys
from hta.trace_analysis import TraceAnalysis
folder, name = os.path.split(sys.argv[1])
TraceAnalysis({0: name}, folder).get_temporal_breakdown(visualize=False)
"""
IDS = re.compile(r'("(?:External id|correlation)": )(\d+)')
LAUNCHING = (
    "aten::mm",
    "aten::addmm",
    "aten::bmm",
    "aten::add",
    "aten::mul",
    "aten::div",
    "aten::copy_",
    "aten::fill_",
)


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    progress_updates: int


def run(*arguments: object, python: str = sys.executable) -> Usage:
    """Runs Python with a terminal as its standard error. This process stays small, as a child inherits its peak."""
    terminal, child_end = pty.openpty()
    process = Popen([python, *map(str, arguments)], stdout=DEVNULL, stderr=child_end)
    os.close(child_end)
    shown = b""
    with suppress(OSError):  # Linux says so when the child has ended.
        while text := os.read(terminal, 4096):
            shown += text
    os.close(terminal)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(shown.decode(errors="replace"))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, peak, shown.count(b"Reading the trace"))


def with_kernels(events: list[dict]) -> list[dict]:
    added = []
    for event in (event for event in events if event["name"] in LAUNCHING):
        ids = {"External id": event["args"]["External id"], "correlation": 500_000 + len(added)}
        host = {key: event[key] for key in ("pid", "tid", "ts")}
        device = {"pid": 0, "tid": 7, "ts": event["ts"] + 5}
        geometry = {"device": 0, "stream": 7, "registers per thread": 32, "grid": [64, 1, 1], "block": [128, 1, 1]}
        name = f"void at::native::vectorized_elementwise_kernel<4, {event['name'][6:]}_functor<float>>(int, float*)"
        added += [
            {"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", **host, "dur": 0.2, "args": ids},
            {"ph": "X", "cat": "kernel", "name": name, **device, "dur": 1.5, "args": ids | geometry},
            {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": len(added), **host},
            {"ph": "f", "cat": "ac2g", "name": "ac2g", "id": len(added), **device, "bp": "e"},
        ]
    return events + added


def write_trace(path: Path, events: list[dict], size: int) -> int:
    """Repeats the step until the file has the size. Returns the number of steps."""
    start = min(event["ts"] for event in events)
    period = max(event["ts"] + event.get("dur", 0) for event in events) - start + 100
    # All of an event but its time and its ids is the same in every step. An id gets the step's number before it.
    texts = [(event["ts"] - start, json.dumps({k: v for k, v in event.items() if k != "ts"})[1:]) for event in events]
    texts = [(time, IDS.sub(lambda found: f"{found[1]}\0{int(found[2]):06}", text)) for time, text in texts]
    steps = 0
    with path.open("w") as file:
        file.write('{"distributedInfo": {"rank": 0}, "traceEvents": [{"ph": "M", "name": "process_name"}')
        while file.tell() < size:
            steps += 1
            step = "".join(f',\n{{"ts": {steps * period + time:.3f}, {text}' for time, text in texts)
            file.write(step.replace("\0", str(steps)))
        file.write("]}")
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--annotate", action="store_true", help="also time --annotate at the full size")
    parser.add_argument("--hta", metavar="PYTHON")
    options = parser.parse_args()

    def show(name: str, size: float, usage: Usage) -> None:
        print(
            f"{name:<22}{size:>7.0f}{usage.cpu_seconds:>9.1f}{1000 * usage.cpu_seconds / size:>9.1f}"
            f"{usage.peak_bytes / MB:>10.0f}{usage.progress_updates:>10}",
            flush=True,
        )

    with tempfile.TemporaryDirectory(prefix="flopwatch-trace-") as folder:
        step, trace, report, annotated = (Path(folder, f"{name}.json") for name in ("step", "trace", "report", "out"))
        run("-c", RECORD, step)
        recorded = json.loads(step.read_text())
        events = [event for event in recorded["traceEvents"] if event.get("cat") in ("cpu_op", "fwdbwd")]

        print(f"{'':<22}{'MB':>7}{'CPU s':>9}{'ms/MB':>9}{'peak MB':>10}{'progress':>10}")
        checks = {}
        for layout, repeated in {"CPU": events, "GPU": with_kernels(events)}.items():
            usages, is_exact = [], True
            for size in (options.megabytes / 4, options.megabytes):
                steps = write_trace(trace, repeated, int(size * MB))
                if not usages:  # At the full size, these would need gigabytes.
                    peer = run("-c", "import json, sys; json.loads(open(sys.argv[1], 'rb').read())", trace)
                    show(f"{layout}: json.loads", size, peer)
                    if options.hta and layout == "GPU":
                        show(f"{layout}: HTA", size, run("-c", HTA, trace, python=options.hta))
                usages.append(run("-m", "flopwatch", "trace", trace, "-o", report))
                show(f"{layout}: flopwatch trace", size, usages[-1])
                is_exact &= json.loads(report.read_text())["totals"]["macs"] == steps * recorded["macs"]
            if options.annotate:
                show("  with --annotate", size, run("-m", "flopwatch", "trace", trace, "--annotate", annotated))
            small, large = usages
            speed, growth = small.cpu_seconds / peer.cpu_seconds, large.cpu_seconds / small.cpu_seconds / 4
            checks |= {
                f"{layout}: {speed:.2f}x the time of json.loads, at most {SPEED_TARGET}x": speed <= SPEED_TARGET,
                f"{layout}: peak memory {large.peak_bytes / MB:.0f} MB, under 1 GB": large.peak_bytes < MEMORY_TARGET,
                f"{layout}: time per MB {growth:.2f}x at 4x the size, under {GROWTH_TARGET}x": growth < GROWTH_TARGET,
                f"{layout}: progress shown {large.progress_updates} times": large.progress_updates > 1,
                f"{layout}: MACs equal the steps times FlopCounterMode's count of one": is_exact,
            }
    print()
    for name, is_met in checks.items():
        print(f"{'met   ' if is_met else 'MISSED'} {name}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
