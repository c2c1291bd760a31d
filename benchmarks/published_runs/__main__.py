"""Forecasts published runs from their configurations, and prints the errors where they have measurements.

    python -m benchmarks.published_runs [FILE.jsonl] [--predictions OUT.json]

Without a file it takes the project's own figures, and exits with 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import sys
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.published_runs import rows as published
from benchmarks.published_runs import scoring

MOST_WORKERS, MODELS_FOR_A_WORKER = 4, 8


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published_runs", description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="runs as JSON Lines")
    parser.add_argument("--predictions", type=Path, metavar="OUT.json", help="write each run's forecast there")
    options = parser.parse_args(arguments)
    try:
        rows = published.read(options.file)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {options.file} as JSON Lines: {error}")
    by_model = defaultdict(list)
    for row in rows:
        by_model[json.dumps(row.get("model"))].append(row)
    workers = min(os.cpu_count() or 1, MOST_WORKERS, len(by_model) // MODELS_FOR_A_WORKER)
    with ExitStack() as stack:
        each_of = stack.enter_context(multiprocessing.get_context("spawn").Pool(workers)).imap if workers > 1 else map
        found = dict(pair for pairs in each_of(scoring.predict_all, by_model.values()) for pair in pairs)
    predictions = {row["id"]: found[row["id"]] for row in rows if row.get("id") in found}
    if options.predictions:
        fields = ("step_seconds", "allocated_gib", "reserved_gib")
        written = {name: {field: getattr(each, field) for field in fields} for name, each in predictions.items()}
        options.predictions.write_text(json.dumps(written, indent=1) + "\n", encoding="utf-8")
    print(f"{len(predictions)} of {len(rows)} runs have a forecast.", *scoring.table(rows, predictions), sep="\n")
    is_missed = any(figure > scoring.TARGETS[name] for name, figure in scoring.summary(rows, predictions).items())
    return int(not predictions or (options.file is None and (is_missed or len(predictions) < len(rows))))


if __name__ == "__main__":
    sys.exit(main())
