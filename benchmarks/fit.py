"""Times the whole table of `flopwatch fit` for Llama-3-8B beside one count of a training step.

    python benchmarks/fit.py [--hardware DEVICE] [--seq N]

Both build their models. Imports are not timed: a model of one layer goes through `fit` first. Counts run before and
after the table, and their median is taken. It exits with 1 if the target is missed.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import flopwatch as fw

TARGET = f"hf:{Path(__file__).parent.parent / 'examples' / 'configs' / 'llama-3-8b'}"
MOST_COUNTS = 15
COUNTS = 3


def timed(function, **options):
    start = time.process_time()
    result = function(TARGET, **options)
    return time.process_time() - start, result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--hardware", default="rtx-4090")
    parser.add_argument("--seq", type=int, default=4096)
    options = vars(parser.parse_args())

    fw.fit(TARGET, hardware="t4", settings={"num_hidden_layers": 1}, seq=8192)
    counts = [timed(fw.count_target, optimizer="adamw", **options)[0] for _ in range(COUNTS)]
    seconds, table = timed(fw.fit, **options)
    counts += [timed(fw.count_target, optimizer="adamw", **options)[0] for _ in range(COUNTS)]
    one = statistics.median(counts)
    print(table, end="\n\n")
    print(f"One count with AdamW  {one:6.2f} CPU seconds (from {min(counts):.2f} to {max(counts):.2f})")
    print(f"The table of {len(table.rows):2} rows  {seconds:6.2f} CPU seconds")
    print(f"{seconds / one:.1f} times one count (target: under {MOST_COUNTS})")
    return int(seconds / one >= MOST_COUNTS)


if __name__ == "__main__":
    sys.exit(main())
