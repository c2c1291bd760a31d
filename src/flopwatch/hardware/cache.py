"""Keeps measured rates on disk. A cache that is damaged or cannot be written only means measuring again."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import sys
from pathlib import Path

from flopwatch.errors import InputError
from flopwatch.files import write_text

# Spares a process whose disk cache is unwritable from measuring at every call.
_UNSAVED: dict[Path, dict[str, float]] = {}


def path_for(key: str) -> Path:
    return _folder() / f"peaks-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:16]}.json"


def read(path: Path) -> dict[str, float]:
    if path in _UNSAVED:
        return dict(_UNSAVED[path])
    try:
        rates = json.loads(path.read_bytes())
        return {name: rate for name, rate in rates.items() if isinstance(rate, float) and 0 < rate < math.inf}
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


def write(path: Path, rates: dict[str, float]) -> None:
    _UNSAVED[path] = dict(rates)
    with contextlib.suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(rates))
        _UNSAVED.pop(path, None)


def _folder() -> Path:
    if chosen := os.environ.get("FLOPWATCH_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache"), "flopwatch")
