import re
import shlex

import pytest

from flopwatch.cli import main
from tests.docs.pages import blocks, run_page

TUTORIAL = "docs/tutorial.md"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_readme():
    run_page("README.md", shares_names=False)


def test_migrating():
    run_page("docs/migrating.md")


def test_tutorial(tmp_path, capsys):
    pytest.importorskip("transformers")

    run_page(TUTORIAL)

    printed = capsys.readouterr().out
    # Times and torch's version differ from run to run. All else that the page shows must have been printed.
    shown = [line for _, text in blocks(TUTORIAL, "text") for line in text.splitlines()]
    assert [line for line in shown if line not in printed and not re.search(r" ms\b|torch \d", line)] == []

    (tmp_path / "model.py").write_text(blocks(TUTORIAL, "python")[0][1].replace("hidden=84", "hidden=256"))
    commands = [shlex.split(line) for _, text in blocks(TUTORIAL, "sh") for line in text.splitlines()]
    (tmp_path / "candidate.json").unlink()
    assert [main(command[1:]) for command in commands] == [0, 1]


@pytest.mark.parametrize(
    "page", ["advice.md", "api.md", "compare.md", "counting.md", "fit.md", "formulas.md", "rules.md"]
)
def test_reference_pages(page, monkeypatch):
    """Their examples assert their own figures."""
    monkeypatch.setattr("flopwatch.rules.table._USERS", {})

    run_page(f"docs/{page}")
