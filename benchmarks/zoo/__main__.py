"""Counts a fixed list of architectures, in inference and in training, and fails if one crashes or is incomplete.

Run it as `python -m benchmarks.zoo`, with libraries or models as arguments to count only those. It downloads nothing.
"""

import sys
import warnings

from benchmarks.zoo.checks import ZOO, check


def main(chosen):
    warnings.simplefilter("ignore")
    tally = {}
    for library, models in ZOO.items():
        for name in models:
            if chosen and not {library, name} & chosen:
                continue
            try:
                outcome, passed = check(library, name), True
            except Exception as error:
                outcome, passed = f"FAILED {error!r:.300}", False
            print(f"{library + ':' + name:<60} {outcome}", flush=True)
            tally.setdefault(library, []).append(passed)
    if not tally:
        sys.exit(f"No such library or model. The libraries are {', '.join(ZOO)}.")
    tally["all"] = [passed for results in tally.values() for passed in results]
    print()
    for library, results in tally.items():
        print(f"{library:<14} {sum(results)} of {len(results)} with no crash and nothing uncounted")
    return 0 if all(tally["all"]) else 1


sys.exit(main(set(sys.argv[1:])))
