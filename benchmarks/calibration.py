"""Sets the forecasts' constants on the published runs, and checks them by leaving out each family in turn.

    python -m benchmarks.calibration [--write]

Each constant of `hardware/rates.json` that has a "prior" starts there, and is drawn back to it. Every family weighs the
same. `--write` puts the values into that file, and the errors of the families that were left out into `errors.json`,
which each forecast quotes. It exits with 1 if those errors miss a target.
"""

import argparse
import json
import sys
from collections import Counter, defaultdict
from importlib import resources

import numpy as np

from benchmarks.published_runs import rows as published
from benchmarks.published_runs import scoring
from flopwatch.hardware.rates import rate_table

PULL = 0.01
"""What a constant at e times its prior costs, as a mean relative error."""
SMOOTH = 0.02
"""Errors past this count by their size and not their square, so that a few odd runs move nothing."""
FEW_RUNS = 10
"""A family with fewer weighs less in proportion."""
NUDGE, ROUNDS = 0.05, 2
MATTERS = 0.02
"""A family sets a constant if a tenth of its runs change by this share of a change in the constant."""


def priors():
    """By name, or as "name.generation"."""
    found = {}
    for name, entry in rate_table().items():
        if isinstance(prior := entry.get("prior"), dict):
            found |= {f"{name}.{generation}": each for generation, each in prior.items()}
        elif prior is not None:
            found[name] = prior
    return found


def most_of(name):
    return rate_table()[name].get("most", 1 if name.endswith("_share") else np.inf)


class Problem:
    """The unknowns are the logarithms of each constant over its prior."""

    def __init__(self, rows):
        self.rows, self.priors = rows, priors()
        self.used = [each for each in rows if each["family"] not in scoring.RANKING_ONLY]
        reserved = [each for each in self.used if "reserved" in scoring.measured_memory(each)]
        self.families = np.array([each["family"] for each in self.used + reserved])
        sizes = Counter(self.families)
        self.weights = np.array([1 / max(sizes[each], FEW_RUNS) for each in self.families])
        self.most = np.log([most_of(name.partition(".")[0]) / prior for name, prior in self.priors.items()])

    def constants(self, unknowns):
        return {name: prior * np.exp(each) for (name, prior), each in zip(self.priors.items(), unknowns, strict=True)}

    def predictions(self, unknowns, rows):
        constants = {name: float(each) for name, each in self.constants(unknowns).items()}
        return {row["id"]: scoring.predict(row, constants) for row in rows}

    def residuals(self, unknowns):
        found = self.predictions(unknowns, self.used)
        times = [found[row["id"]].step_seconds / scoring.measured_seconds(row) for row in self.used]
        sizes = {row["id"]: scoring.measured_memory(row).get("reserved") for row in self.used}
        return np.log(times + [found[name].reserved_gib / size for name, size in sizes.items() if size])

    def linearised(self, unknowns):
        residuals = self.residuals(unknowns)
        nudges = NUDGE * np.eye(len(unknowns))
        slopes = np.stack([(self.residuals(unknowns + each) - residuals) / NUDGE for each in nudges], axis=1)
        return residuals - slopes @ unknowns, slopes

    def solve(self, offsets, slopes, left_out=None):
        """By least squares that are weighted anew in each pass."""
        weights = self.weights * (self.families != left_out)
        weights /= weights.sum()
        unknowns, is_free = np.zeros(slopes.shape[1]), np.full(slopes.shape[1], True)
        for _ in range(50):
            weighted = slopes.T * weights / np.hypot(offsets + slopes @ unknowns, SMOOTH)
            free, rest = weighted[is_free], offsets + slopes[:, ~is_free] @ unknowns[~is_free]
            pull = 2 * PULL * np.eye(is_free.sum())
            unknowns[is_free] = np.linalg.solve(free @ slopes[:, is_free] + pull, -free @ rest)
            is_free &= unknowns < self.most
            unknowns = np.minimum(unknowns, self.most)
        return unknowns

    def set_on(self, slopes):
        found = defaultdict(set)
        for family in set(self.families):
            for name, column in zip(self.priors, np.abs(slopes[self.families == family].T), strict=True):
                if np.quantile(column, 0.9) > MATTERS:
                    found[name.partition(".")[0]].add(str(family))
        return found


def errors_by_kind(rows, predictions):
    memory = scoring.summary(rows, predictions)
    errors = defaultdict(list)
    for row in rows:
        if row["family"] not in scoring.RANKING_ONLY:
            predicted = predictions[row["id"]]
            errors[predicted.kind].append(abs(predicted.step_seconds / scoring.measured_seconds(row) - 1))
    return {
        kind: {
            "runs": len(each),
            "median": rounded(np.median(each)),
            "ninetieth_percentile": rounded(np.quantile(each, 0.9)),
        }
        | {name: rounded(memory[name]) for name in ("allocated", "reserved") if "training" in kind}
        for kind, each in errors.items()
    }


def rounded(value):
    return float(f"{value:.3g}")


def write(constants, set_on, errors):
    table = rate_table()
    for key, value in constants.items():
        name, _, generation = key.partition(".")
        table[name]["value"] = table[name]["value"] | {generation: rounded(value)} if generation else rounded(value)
        table[name]["set_on"] = sorted(set_on[name])
    for path, content in {"hardware/rates.json": table, "planning/forecasts/errors.json": errors}.items():
        resources.files("flopwatch").joinpath(path).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="change rates.json and errors.json")
    options = parser.parse_args()
    rows = published.read()
    problem = Problem(rows)
    unknowns = np.zeros(len(problem.priors))
    print("With the priors alone:", *scoring.table(rows, problem.predictions(unknowns, rows)), sep="\n")
    for _ in range(ROUNDS):
        offsets, slopes = problem.linearised(unknowns)
        unknowns = problem.solve(offsets, slopes)
    print("\nSet on all families:", *scoring.table(rows, problem.predictions(unknowns, rows)), sep="\n")

    unseen = {}
    for family in dict.fromkeys(row["family"] for row in rows):
        own = [row for row in rows if row["family"] == family]
        unseen |= problem.predictions(problem.solve(offsets, slopes, left_out=family), own)
    print("\nEach family with constants that were set without it:", *scoring.table(rows, unseen), "", sep="\n")
    constants = problem.constants(unknowns)
    for name, value in constants.items():
        print(f"{name}: {problem.priors[name]:.3g} to {value:.3g}")
    if options.write:
        write(constants, problem.set_on(slopes), errors_by_kind(rows, unseen))
    return int(any(figure > scoring.TARGETS[name] for name, figure in scoring.summary(rows, unseen).items()))


if __name__ == "__main__":
    sys.exit(main())
