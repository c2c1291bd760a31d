"""Runs the Python blocks of a Markdown page, as a reader who pastes them in order would."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """Each fenced block of that language, with the number of lines above it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    fences = re.finditer(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [(text.count("\n", 0, fence.start(1)), fence[1]) for fence in fences]


def run_page(page, shares_names=True):
    """Returns the names that the code defined. A traceback gives the line on the page.

    With `shares_names=False`, each block must stand alone.
    """
    found = blocks(page, "python")
    assert found, f"{page} has no Python block"
    names = {}
    for lines_above, code in found:
        if not shares_names or not names:
            names = {"__name__": "__main__"}
        exec(compile("\n" * lines_above + code, str(ROOT / page), "exec"), names)
    return names
