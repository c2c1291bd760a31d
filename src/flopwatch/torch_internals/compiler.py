"""torch.compile: running compiled models eagerly without touching their compiled code."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch._dynamo  # Slow to import, and must not be imported while a mode or a patch is active.


@contextmanager
def running_eagerly() -> Iterator[None]:
    """Process-wide. A stance takes effect when it is made, so it is made here, on entry."""
    with torch.compiler.set_stance("force_eager"):
        yield
