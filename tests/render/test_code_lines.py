"""A line of code is copied from every format as it was given."""

import html

import pytest

from flopwatch.render.document import Code, Fact, Section
from flopwatch.render.markup import html_of, markdown_of
from flopwatch.render.terminal import Layout, text_of

LINE = 'sum(checkpoint(loss_of, *h[0], "<b>", use_reentrant=False) for h in chunks)  # a_b'
SECTIONS = [Section("Title", [[Fact("Change", Code(LINE)), Fact("", "And *more*.")], Code(LINE)])]


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_terminal_of_any_width_gets_it_in_one_piece(width):
    assert text_of(SECTIONS, Layout(width)).count(LINE) == 2


def test_markdown_has_it_as_code_without_escapes():
    assert markdown_of(SECTIONS) == f"# Title\n\n- **Change:** `{LINE}`\n  And \\*more\\*.\n\n```\n{LINE}\n```\n"


def test_backticks_and_line_breaks_cannot_end_the_code():
    odd = Code("``` a\n# b")

    text = markdown_of([Section("", [[Fact("Run", odd)], odd])])

    assert text == "- **Run:** ```` ``` a\\n# b ````\n\n````\n``` a\\n# b\n````\n"


def test_a_notebook_has_it_as_code():
    assert html_of(SECTIONS).count(f">{html.escape(LINE)}</code>") == 2
