"""For each trace in a folder: the share of its compute time that has a price, and how long its report takes.

    python benchmarks/priced_share.py FOLDER [--hta PYTHON]

The report, read and set as text, is timed beside `json.loads` of the same text, which only parses it. Both unpack a
gzipped file first. PYTHON is an interpreter with HolisticTraceAnalysis, to time its loading and temporal breakdown too.
Each time is the CPU time of the best of three runs, without imports. The target is 1.5 times `json.loads`.
"""

from __future__ import annotations

import argparse
import gzip
import json
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import flopwatch as fw

TARGET = 1.5

HTA = """
import os, sys, time, timeit
from hta.trace_analysis import TraceAnalysis
from hta.common import trace
folder, name = os.path.split(os.path.abspath(sys.argv[1]))
# One process, so that its CPU time is seen.
parse = trace.Trace.parse_traces
trace.Trace.parse_traces = lambda self, *args, **options: parse(self, use_multiprocessing=False)
run = lambda: TraceAnalysis({0: name}, folder, include_last_profiler_step=True).get_temporal_breakdown(visualize=False)
print(min(timeit.repeat(run, "import gc; gc.enable()", time.process_time, 3, 1)))
"""


def best(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, "import gc; gc.enable()", time.process_time, repeat=3, number=1))


def text_of(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def hta_seconds(python: str | None, path: Path) -> float | None:
    """None where it fails on the trace."""
    done = python and subprocess.run([python, "-c", HTA, path], capture_output=True, text=True)
    return float(done.stdout.split()[-1]) if done and not done.returncode else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hta", metavar="PYTHON")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fw.UncountedWarning)

    print(f"{'':<30}{'MB':>6}{'Priced':>8}{'Earlier':>9}{'Report s':>10}{'/ json':>8}{'/ HTA':>8}")
    ours = parsing = 0.0
    for path in sorted([*options.folder.glob("*.json"), *options.folder.glob("*.json.gz")]):
        try:
            device = fw.read_trace(path).device_time
        except fw.InputError as error:
            print(f"Skipped: {error}", file=sys.stderr)
            continue
        share = None if device is None else device.priced_share
        earlier = device.launched_earlier / device.busy if device and device.busy else 0.0
        seconds = best(lambda path=path: str(fw.read_trace(path)))
        parsed, hta = best(lambda path=path: json.loads(text_of(path))), hta_seconds(options.hta, path)
        ours, parsing = ours + seconds, parsing + parsed
        print(
            f"{path.name.partition('.')[0][:29]:<30}{len(text_of(path)) / 1e6:>6.1f}"
            f"{'-' if share is None else f'{share:.1%}':>8}{f'{earlier:.0%}' if earlier else '':>9}{seconds:>10.3f}"
            f"{seconds / parsed:>8.2f}{f'{seconds / hta:.2f}' if hta else '-':>8}",
            flush=True,
        )
    if not parsing:
        sys.exit(f"There is no trace in {options.folder}.")
    print("\nEarlier: the busy time of kernels that were launched before the recording began. They have no operator.")
    print(f"{'met   ' if ours <= TARGET * parsing else 'MISSED'} All together: {ours / parsing:.2f}x json.loads")
    return int(ours > TARGET * parsing)


if __name__ == "__main__":
    sys.exit(main())
