"""Writes files whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from flopwatch.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> Path:
    """Refuse an output path now, before slow work is spent on it. Returns the file that will be written."""
    target = Path(os.path.realpath(os.path.expanduser(path)))
    if os.path.isdir(target):
        raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
    if not os.path.isdir(target.parent):
        raise InputError(f"Cannot write {path}: there is no folder {target.parent}. Create it, or choose another.")
    if os.path.exists(target) and not os.path.isfile(target):
        raise InputError(f"Cannot write {path}: it is not a regular file. Choose another name.")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise InputError(f"Cannot write {path}: the file is read-only. Choose another name.")
    # Only trying tells: os.access knows nothing of read-only mounts and quotas.
    draft = _draft_of(target)
    try:
        draft.touch()
        draft.unlink()
    except OSError as error:
        raise _refusal(path, error) from None
    return target


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` only if the block ends without an error."""
    target = check_writable(path)
    draft = _draft_of(target)
    try:
        with draft.open("xb") as stream:
            yield stream
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise _refusal(path, error) from None
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode("utf-8", errors="backslashreplace"))


def _draft_of(target: Path) -> Path:
    return target.with_name(f".flopwatch-{secrets.token_hex(6)}.tmp")


def _refusal(path: PathLike, error: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.")
