from flopwatch.render.document import Fact, Section, Table, Text
from flopwatch.render.html import sections_page


def test_a_page_of_sections_holds_every_kind_of_block_as_text():
    blocks = [[Fact("Label", "<b>1")], Table(["<b>2"], [[Text("<b>3", "strong", "<b>4")]]), "<b>5\x1b"]

    page = sections_page("<b>6", [Section("<b>7", blocks)])

    assert "<b>" not in page
    assert all(f"&lt;b&gt;{number}" in page for number in range(1, 8))
    assert "\x1b" not in page
