"""Reads a large trace with `flopwatch trace`, beside `json.load`, which is how most trace tools begin.

    python benchmarks/trace.py [--megabytes 500] [--annotate]

The file repeats one real training step of a small Transformer. It is written to the temporary folder, and deleted.
The targets: under 1 GB of memory, a time per megabyte that does not grow, progress on a terminal, and the right MACs.
Needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import json
import os
import pty
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import NamedTuple

MB = 10**6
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


class Usage(NamedTuple):
    cpu_seconds: float
    peak_bytes: int
    progress_updates: int


def run(*arguments: object) -> Usage:
    """Runs Python with a terminal as its standard error. This process stays small, as a child inherits its peak."""
    terminal, child_end = pty.openpty()
    process = Popen([sys.executable, *map(str, arguments)], stdout=DEVNULL, stderr=child_end)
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


def write_trace(path: Path, events: list[dict], size: int) -> int:
    """Repeats the step until the file has the size. Returns the number of steps."""
    start = min(event["ts"] for event in events)
    period = max(event["ts"] + event.get("dur", 0) for event in events) - start + 100
    # All of an event but its time is the same in every step.
    texts = [(event["ts"] - start, json.dumps({k: v for k, v in event.items() if k != "ts"})[1:]) for event in events]
    steps = 0
    with path.open("w") as file:
        file.write('{"deviceProperties": [], "traceEvents": [{"ph": "M", "name": "process_name"}')
        while file.tell() < size:
            file.writelines(f',\n{{"ts": {steps * period + time:.3f}, {text}' for time, text in texts)
            steps += 1
        file.write("]}")
    return steps


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--annotate", action="store_true", help="also time --annotate at the full size")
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
        usages, is_exact = [], True
        for size in (options.megabytes / 4, options.megabytes):
            steps = write_trace(trace, events, int(size * MB))
            if not usages:  # At the full size, json.load would need gigabytes.
                peer = run("-c", "import json, sys; json.load(open(sys.argv[1]))", trace)
                show("json.load", size, peer)
            usages.append(run("-m", "flopwatch", "trace", trace, "-o", report))
            show("flopwatch trace", size, usages[-1])
            is_exact &= json.loads(report.read_text())["totals"]["macs"] == steps * recorded["macs"]
        if options.annotate:
            show("  with --annotate", size, run("-m", "flopwatch", "trace", trace, "--annotate", annotated))

    small, large = usages
    growth = large.cpu_seconds / small.cpu_seconds / 4
    print(
        f"\nBeside json.load: {small.cpu_seconds / peer.cpu_seconds:.2f}x the time, "
        f"{small.peak_bytes / peer.peak_bytes:.2f}x the memory."
    )
    checks = {
        f"Peak memory {large.peak_bytes / MB:.0f} MB, under 1 GB": large.peak_bytes < MEMORY_TARGET,
        f"Time per MB {growth:.2f}x at 4x the size, under {GROWTH_TARGET}x": growth < GROWTH_TARGET,
        f"Progress shown {large.progress_updates} times": large.progress_updates > 1,
        "MACs equal the steps times FlopCounterMode's count of one": is_exact,
    }
    for name, is_met in checks.items():
        print(f"{'met   ' if is_met else 'MISSED'} {name}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
