"""Lines for standard error. Results go to standard output, so that they can be piped."""

from __future__ import annotations

import sys


def say(text: str) -> None:
    """Print a message. Control characters, which may come from a file or a model, are shown rather than obeyed."""
    print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text), file=sys.stderr)
