"""Holds each tool's MACs against the closed forms of the test suite, and prints the table for the docs.

    python -m benchmarks.accuracy

It exits with 1 unless flopwatch is exact on every case.
"""

import multiprocessing
import sys
import warnings

import torch

from benchmarks.peers import TOOLS
from tests.capture.closed_forms import CASES

NEAR = 0.05


def share_counted(tool, name):
    """The tool's figure over the true one, or None if it raises."""
    case = CASES[name]()
    try:
        macs = TOOLS[tool](case.model, case.args, case.kwargs, backward=case.backward is not None)
    except Exception:
        return None
    return macs / (case.forward + (case.backward or 0))


def cell(share):
    return "error" if share is None else "exact" if share == 1 else f"{share:.3f}" if share else "0"


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    share_counted("flopwatch", "linear")  # The slow imports, once.
    # A process for each count: a tool that fails may leave torch patched, and so spoil later ones.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        shares = {tool: pool.starmap(share_counted, [(tool, name) for name in CASES], chunksize=1) for tool in TOOLS}
    exact = [sum(share == 1 for share in column) for column in shares.values()]
    near = [sum(share is not None and abs(share - 1) <= NEAR for share in column) for column in shares.values()]
    rows = [
        ["Case", *TOOLS],
        ["---", *["--:"] * len(TOOLS)],
        [f"**Exact, of {len(CASES)}**", *(f"**{count}**" for count in exact)],
        ["**Within 5 %**", *(f"**{count}**" for count in near)],
        *([name.replace("_", " "), *map(cell, row)] for name, *row in zip(CASES, *shares.values(), strict=True)),
    ]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return int(exact[0] < len(CASES))


if __name__ == "__main__":
    sys.exit(main())
