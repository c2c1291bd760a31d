"""Lines for standard error. Results go to standard output, so that they can be piped."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from flopwatch.render.document import printable


def say(text: str) -> None:
    """Print a message. Control characters, which may come from a file or a model, are shown rather than obeyed."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


@contextmanager
def working(task: str) -> Iterator[None]:
    """Tells someone at a terminal what has begun, and keeps what the model prints out of the results."""
    if sys.stderr.isatty():
        say(f"{task} ...")
    with redirect_stdout(sys.stderr):
        yield
