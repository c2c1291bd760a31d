"""Times a sweep of MACs over 100 lengths of Llama-3-70B beside one count of it.

    python benchmarks/sweep.py

All build their models. Imports are not timed: a model of one layer is swept first. Counts run before and after the
sweeps, and their median is taken. It exits with 1 if a sweep misses the target, or differs from a direct count.
"""

import statistics
import sys
import time
from pathlib import Path

import flopwatch as fw

TARGET = f"hf:{Path(__file__).parent.parent / 'examples' / 'configs' / 'llama-3-70b'}"
LENGTHS = range(80, 8001, 80)
MOST_COUNTS = 6
COUNTED = (LENGTHS[7], LENGTHS[40], LENGTHS[66], LENGTHS[-1])


def timed(function, *args, **options):
    start = time.process_time()
    result = function(*args, **options)
    return time.process_time() - start, result


def by_compare(**options):
    return {row["seq"]: row["macs"] for row in fw.compare(TARGET, seq=LENGTHS, columns="macs", **options).rows}


def by_formula(**options):
    formula = fw.formula(TARGET, **options)
    return {seq: formula.macs(seq=seq) for seq in LENGTHS}


def main():
    by_compare(settings={"num_hidden_layers": 1})
    counts = {seq: timed(fw.count_target, TARGET, seq=seq) for seq in COUNTED[:2]}
    sweeps = {"fw.compare": timed(by_compare), "fw.formula": timed(by_formula)}
    counts |= {seq: timed(fw.count_target, TARGET, seq=seq) for seq in COUNTED[2:]}

    times = [seconds for seconds, _ in counts.values()]
    one = statistics.median(times)
    print(f"One count   {one:6.2f} CPU seconds (from {min(times):.2f} to {max(times):.2f})")
    is_missed = False
    for name, (seconds, macs) in sweeps.items():
        is_exact = all(macs[seq] == report.macs for seq, (_, report) in counts.items())
        print(
            f"{name}  {seconds:6.2f} CPU seconds for {len(macs)} lengths, {seconds / one:.1f} times one count "
            f"(target: under {MOST_COUNTS}); {'equal to' if is_exact else 'DIFFERS from'} {len(counts)} direct counts"
        )
        is_missed |= seconds / one >= MOST_COUNTS or not is_exact
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
