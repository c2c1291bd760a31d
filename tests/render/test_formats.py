import csv
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from flopwatch.errors import InputError
from flopwatch.render.formats import check_output, save
from flopwatch.report.records import ModuleRecord
from flopwatch.report.report import Report
from tests.render.reports import AWKWARD_NAMES, everything, flat, stack

EXTENSIONS = [".json", ".csv", ".md", ".txt", ".hatchet", ".html"]
SPELLED_OUT = [name.replace("\x1b", r"\x1b").replace("\n", r"\n") for name in AWKWARD_NAMES]


class Parsed(HTMLParser):
    """What a browser would make of a fragment: its tags, and its runs of text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture
def saved(tmp_path):
    def text_of(report, extension, **limits):
        save(report, tmp_path / f"report{extension}", **limits)
        return (tmp_path / f"report{extension}").read_text(encoding="utf-8")

    return text_of


@pytest.mark.parametrize("extension", [*EXTENSIONS, "notebook"])
def test_every_rendering_shows_uncounted_operators_the_convention_and_the_notes(saved, extension):
    text = everything()._repr_html_() if extension == "notebook" else saved(everything(), extension)

    for words in ("mylib::scan", "uncounted", "masked", "routing is taken to be balanced"):
        assert words in text.lower()


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_an_empty_report_saves_with_its_convention(saved, extension):
    assert "dense" in saved(Report(), extension)


def test_csv_columns_add_up(saved):
    lines = list(csv.DictReader(saved(everything(), ".csv").splitlines()))

    def total(column):
        return sum(float(line[column] or 0) for line in lines)

    assert (total("macs"), total("flops"), total("calls")) == (31e9, 62e9 + 30_400, 15)
    assert (total("params"), total("trainable_params"), total("communicated_bytes")) == (9000, 8000, 16_000)
    assert total("seconds") == pytest.approx(0.5)


def test_no_csv_cell_is_a_formula(saved):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1"]

    lines = list(csv.DictReader(saved(flat(dict.fromkeys([*formulas, 'a,"b"', "\t=1"], 1)), ".csv").splitlines()))

    assert {line["module"] for line in lines} == {*(f"'{formula}" for formula in formulas), 'a,"b"', r"\t=1"}


def test_names_stay_text_in_markdown(saved):
    markdown = saved(flat(dict.fromkeys(AWKWARD_NAMES, 1)), ".md")

    page = Parsed(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    assert {f"{name} (Linear)" for name in SPELLED_OUT} <= set(page.texts)
    assert not page.tags & {"b", "em", "code", "a", "script"}


def test_names_stay_text_in_a_notebook():
    page = Parsed(flat(dict.fromkeys(AWKWARD_NAMES, 1))._repr_html_())

    assert set(SPELLED_OUT) <= set(page.texts)
    assert not page.tags & {"b", "script"}


def test_depth_shapes_markdown(saved):
    assert "layers.0-3 x4" in saved(stack(), ".md")
    assert "layers.0-3" not in saved(stack(), ".md", depth=1)


def test_hatchet_metrics_are_exclusive_and_listed_at_the_root(saved):
    root, _devices = json.loads(saved(everything(), ".hatchet"))

    def total(node, metric):
        return node["metrics"].get(metric, 0) + sum(total(child, metric) for child in node["children"])

    assert root["metrics"] == dict.fromkeys(["count", "flops", "flops16", "bytes", "time (ns)"], 0)
    assert total(root, "flops") == total(root, "flops16") == 62 * 10**9 + 30_400
    assert total(root, "time (ns)") == pytest.approx(5e8)


def test_proton_viewer_opens_a_saved_report_and_prints_its_rate(tmp_path):
    viewer = shutil.which("proton-viewer", path=Path(sys.executable).parent)
    if not viewer:
        pytest.skip("needs Triton")
    pytest.importorskip("hatchet")
    everything().save(tmp_path / "step.hatchet")

    command = [viewer, "-m", "time/ms,tflop/s", tmp_path / "step.hatchet"]
    output = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout

    # 62 GFLOPs in half a second, of which the head does 2 in 40 ms.
    assert "500.000 0.124 ROOT" in output
    assert "40.000 0.050 head" in output


def test_a_tree_too_deep_for_hatchet_is_refused_and_still_prints(tmp_path, monkeypatch):
    chain = Report(modules=tuple(ModuleRecord(".".join("a" * depth), "M", params=1) for depth in range(1200)))
    # The C encoder's limit differs between Python releases.
    monkeypatch.setattr("json.encoder.c_make_encoder", None)

    with pytest.raises(InputError, match="nested too deeply"):
        chain.save(tmp_path / "deep.hatchet")
    assert "1,200" in str(chain)


@pytest.mark.parametrize(
    ("name", "cause"), [("r.xlsx", r"\.json, .*\.csv"), ("r", r"\.json"), ("no/r.json", "no folder")]
)
def test_an_unusable_output_is_refused_and_nothing_is_left(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        check_output(tmp_path / name)

    assert not list(tmp_path.iterdir())


def test_the_extension_may_be_in_capitals(saved):
    assert json.loads(saved(stack(), ".JSON"))["version"] == 1
