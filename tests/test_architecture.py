import re
from pathlib import Path

import flopwatch

PACKAGE = Path(flopwatch.__file__).parent


def test_torchs_private_modules_are_named_in_one_package():
    private = re.compile(r"\btorch(\.[a-z]\w*)*\._[A-Za-z]")
    # Operators have underscores too, and are no more private than their schemas.
    offenders = [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for path in PACKAGE.rglob("*.py")
        if "torch_internals" not in path.parts
        for line in path.read_text(encoding="utf-8").splitlines()
        if private.search(re.sub(r"torch\.ops\.[\w.]+", "", line))
    ]

    assert offenders == []
