"""Times the search of `flopwatch plan` beside one weight-free count, and finds its memory on a large model.

    python benchmarks/plan.py

The search for Llama-3-70B on 1,024 GPUs builds and counts the model, as the count beside it does. Imports are not
timed: a model of two layers goes through `plan` first. DeepSeek-V3 on 2,048 GPUs is planned by the command, in a
process of its own. It exits with 1 if a target is missed.
"""

import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import flopwatch as fw

CONFIGS = Path(__file__).parent.parent / "examples" / "configs"
LLAMA, DEEPSEEK = (f"hf:{CONFIGS / name}" for name in ("llama-3-70b", "deepseek-v3"))
MOST_COUNTS, MOST_BYTES = 5, 2e9
ROUNDS = 3


def timed(function, **options):
    start = time.process_time()
    result = function(LLAMA, seq=8192, **options)
    return time.process_time() - start, result


def counts_in_a_search():
    fw.plan(LLAMA, hardware="8xh100-sxm", seq=8192, settings={"num_hidden_layers": 2})
    counts, searches = [], []
    for _ in range(ROUNDS):  # In turns, since a machine's speed drifts.
        counts.append(timed(fw.count_target, hardware="h100-sxm", precision="bf16-true", backward=True)[0])
        seconds, plan = timed(fw.plan, hardware="1024xh100-sxm", global_batch=2048)
        searches.append(seconds)
    count, search = statistics.median(counts), statistics.median(searches)
    print(f"Llama-3-70B on 1,024 GPUs: {len(plan):,} layouts fit, and the fastest is {plan[0].layout}")
    print(f"  One count of forward and backward {count:6.2f} CPU seconds")
    print(f"  The whole search                  {search:6.2f} CPU seconds")
    print(f"  {search / count:.1f} times one count (target: at most {MOST_COUNTS})")
    return search / count


def bytes_of_a_large_search():
    flags = ["--hardware", "2048xh100-sxm", "--seq", "4096", "--global-batch", "8192"]
    command = [sys.executable, "-m", "flopwatch", "plan", DEEPSEEK, *flags]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    found = next(line.rstrip("- ") for line in printed.splitlines() if "layouts fit" in line)
    print(f"DeepSeek-V3 on 2,048 GPUs: {found}, in {usage.ru_utime + usage.ru_stime:.0f} CPU seconds with its imports")
    print(f"  {peak / 1e9:.2f} GB of resident memory at most (target: under {MOST_BYTES / 1e9:.0f})")
    return peak


def main():
    # The child comes first: on Linux its peak includes what this process holds as it starts it.
    peak = bytes_of_a_large_search()
    return int(counts_in_a_search() > MOST_COUNTS or peak >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
