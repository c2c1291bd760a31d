"""Predictions against what was measured: errors by family, and how well sweeps are ranked."""

import statistics
import sys
from collections import defaultdict

from benchmarks.published_runs import serving, training

RANKING_ONLY = ("ultrascale",)
"""Runs of one layout differ severalfold there, as when the allocator runs out and tries again."""

TARGETS = {"time": 0.12, "allocated": 0.05, "reserved": 0.15, "ranking": 0.05}


def predict(row, changed=None):
    """It is given the configuration alone."""
    configuration = {name: row[name] for name in row.keys() - {"id", "measured", "family", "source", "sweep"}}
    return (training if row["kind"] == "train" else serving).predict(configuration, changed)


def predict_all(rows):
    """Pairs of an id and its prediction. A run that cannot be forecast does not lose the rest."""
    found = []
    for row in rows:
        try:
            found.append((row["id"], predict(row)))
        except Exception as error:
            print(f"{row.get('id')} has no forecast: {error!r}", file=sys.stderr)
    return found


def measured_seconds(row):
    """Of a step. For a whole batch of requests that is its time over the tokens of one, and for a prefill its time."""
    measured = row.get("measured") or {}
    if measured.get("step_seconds"):
        return measured["step_seconds"]
    if row.get("stage") == "prefill":
        return measured.get("time_to_first_token_seconds")
    if row["kind"] != "train" and (rate := measured.get("tokens_per_second_per_gpu")):
        return row["batch"] / (rate * row["gpus"])
    return None


def measured_memory(row):
    """In GiB, by kind. What is "active" is allocated, and not yet free for another stream."""
    measured = row.get("measured") or {}
    kind = {"active": "allocated"}.get(measured.get("memory_kind"), measured.get("memory_kind"))
    found = {"reserved": measured.get("peak_reserved_gib"), kind: measured.get("peak_memory_gib")}
    return {name: found[name] for name in ("allocated", "reserved") if found.get(name)}


def ratios(rows, predictions):
    """Predicted over measured: for "time", "allocated" and "reserved", a list for each family."""
    found = {name: defaultdict(list) for name in ("time", "allocated", "reserved")}
    for row in rows:
        if (predicted := predictions.get(row["id"])) is None:
            continue
        family = row.get("family") or "all"
        if seconds := measured_seconds(row):
            found["time"][family].append(predicted.step_seconds / seconds)
        for kind, size in measured_memory(row).items():
            if estimate := getattr(predicted, f"{kind}_gib"):
                found[kind][family].append(estimate / size)
    return found


def median_error(values):
    return statistics.median(abs(each - 1) for each in values)


def regrets(rows, predictions):
    """For each sweep: how much slower the run that was predicted fastest was than the fastest."""
    sweeps = defaultdict(list)
    for row in rows:
        if row.get("sweep") and measured_seconds(row) and row["id"] in predictions:
            sweeps[row["sweep"]].append((predictions[row["id"]].step_seconds, measured_seconds(row)))
    # Of runs that are predicted alike, the slowest counts.
    chosen = {name: min(runs, key=lambda run: (run[0], -run[1]))[1] for name, runs in sweeps.items()}
    return {name: chosen[name] / min(each for _, each in runs) - 1 for name, runs in sweeps.items() if runs[1:]}


def summary(rows, predictions):
    """The figure for each of `TARGETS` that the rows allow."""
    found = ratios(rows, predictions)
    times = [median_error(each) for family, each in found["time"].items() if family not in RANKING_ONLY]
    figures = {"time": statistics.mean(times)} if times else {}
    for kind in ("allocated", "reserved"):
        if values := [each for family in found[kind].values() for each in family]:
            figures[kind] = median_error(values)
    if lost := regrets(rows, predictions):
        figures["ranking"] = statistics.median(lost.values())
    return figures


def table(rows, predictions):
    """As lines of Markdown."""
    found, figures = ratios(rows, predictions), summary(rows, predictions)
    if not figures:
        return []
    lines = ["| Family | Runs | Time | Bias | Allocated | Reserved |", "| --- | --: | --: | --: | --: | --: |"]
    for family, times in found["time"].items():
        memory = [found[kind].get(family) for kind in ("allocated", "reserved")]
        cells = [f"{median_error(times):.1%}", f"{statistics.median(times) - 1:+.1%}"]
        cells += [f"{median_error(each):.1%}" if each else "" for each in memory]
        lines.append(f"| {family}{' (ranking only)' * (family in RANKING_ONLY)} | {len(times)} | {' | '.join(cells)} |")
    lines += ["", *(f"{name}: {figure:.1%} (target {TARGETS[name]:.0%})" for name, figure in figures.items())]
    return lines
