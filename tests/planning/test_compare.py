"""`flopwatch compare` and `fw.compare`: what is swept, what each row holds, and what a failure costs."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.planning.comparing.grid import make_grid, parse_settings
from flopwatch.report.records import Row
from tests.cli.commands import hf, refusal, run
from tests.cli.test_count import SMALL_GPT, gpt_macs

SMALL = {"layers": 2, "width": 16, "heads": 2, "vocab": 50}
MODELS = """
import sys, torch
from torch import nn

def mlp(width=8):
    with open("builds", "a") as log:
        log.write("x")
    return nn.Linear(4, width), torch.ones(1, 4)

class Pair(nn.Module):
    def forward(self, a, b):
        return a @ b

class Optional(nn.Module):
    def forward(self, a, b=None):
        return a @ (a.T if b is None else b)

class Picky(nn.Linear):
    def __init__(self, error):
        super().__init__(4, 8)
        self.error = error

    def forward(self, x):
        if len(x) == 2:
            raise self.error
        return super().forward(x)

pair, optional = Pair(), Optional()
def faulty(): return Picky(ZeroDivisionError("no twos")), torch.ones(1, 4)
def stopped(): return Picky(KeyboardInterrupt()), torch.ones(1, 4)
def exits(): sys.exit("usage: train.py")
"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("nets.py").write_text(MODELS)


def rows_of(line, status=0):
    result = run(f"compare {line} -o table.csv")
    assert result.status == status, result.err
    return list(csv.DictReader(Path("table.csv").read_text().splitlines()))


def column(rows, name):
    return [int(row[name]) if row[name].isdecimal() else row[name] for row in rows]


def linear(batch=1, **options):
    return fw.count(nn.Linear(4, 8), torch.ones(batch, 4), **options)


def test_one_command_gives_torchvisions_published_table():
    models = pytest.importorskip("torchvision.models")
    names = "alexnet vgg16 resnet18 resnet50 resnext50_32x4d inception_v3 mobilenet_v2 efficientnet_b0 convnext_tiny"
    names = [*names.split(), "vit_b_16"]

    rows = rows_of(" ".join(f"torchvision:{name}" for name in names) + " --columns params,macs")

    published = [models.get_model_weights(name).DEFAULT.meta for name in names]
    assert column(rows, "params") == [each["num_params"] for each in published]
    assert [round(macs / 1e9, 3) for macs in column(rows, "macs")] == [each["_ops"] for each in published]


def test_it_sweeps_the_product_and_saves_each_format():
    files = " ".join(f"-o table.{extension}" for extension in ("json", "md", "txt", "tex", "html"))
    rows = rows_of(f"GPT={SMALL_GPT} --set layers=3 --batch 1,4 --seq 16 --seq 1k {files}")

    points = [(layers, batch, seq) for layers in (2, 3) for batch in (1, 4) for seq in (16, 1024)]
    assert list(zip(*(column(rows, name) for name in ("set.layers", "batch", "seq")), strict=True)) == points
    expected = [batch * gpt_macs(seq, layers=layers) for layers, batch, seq in points]
    assert (
        column(rows, "macs") == [row["macs"] for row in json.loads(Path("table.json").read_text())["rows"]] == expected
    )
    assert all(int(row["peak_bytes"]) > 4 * int(row["params"]) and row["model"] == "GPT" for row in rows)
    for extension in ("json", "md", "txt", "tex", "html"):
        text = " ".join(Path(f"table.{extension}").read_text().split())
        assert all(words in text for words in ("multiply-add", "forward step", "float32", "width=16", "dense"))


def test_a_model_is_built_once_for_each_setting():
    table = fw.compare("nets.py:mlp", settings={"width": [8, 16]}, batch=range(1, 4))

    assert [row["macs"] for row in table.rows] == [batch * 4 * width for width in (8, 16) for batch in (1, 2, 3)]
    assert Path("builds").read_text() == "xx"


@pytest.mark.parametrize(
    ("line", "macs"),
    [
        ("nets.py:mlp --input 2x4,3x4", [64, 96]),
        ("nets.py:mlp --input 2x4 --input 3x4", [64, 96]),
        ("nets.py:mlp --input 2,4", [64]),
        ("nets.py:mlp --input (2,4),(3,4)", [64, 96]),
        ("nets.py:pair --input 2x4 --input 4x3", [24]),
        ("nets.py:pair --input 2x4,2x5 --input 4x3,5x3", [24, 30]),
        ("nets.py:optional --input a=2x4 --input b=4x3 --input b=4x5", [24, 40]),
    ],
)
def test_inputs_are_swept_or_go_together(line, macs):
    assert column(rows_of(line), "macs") == macs


def test_commas_in_settings():
    texts = ["a=2,4", "b=[2,4]", "c=[1,2],[3]", 'd="x,y"', "e=gelu,relu", "e=silu"]

    assert parse_settings(texts) == {
        "a": [2, 4],
        "b": [[2, 4]],
        "c": [[1, 2], [3]],
        "d": ["x,y"],
        "e": ["gelu", "relu", "silu"],
    }
    grid = make_grid("ids=1x8,1x16:int32", {"depths": (2, 2)}, None, None, (32, 64))
    assert grid.calls == [("ids=1x8:int32",), ("ids=1x16:int32",)]
    assert (grid.settings, grid.sizes) == ([{"depths": (2, 2)}], [(32, 64)])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("nets.py:optional --input 2x4 --input 4x3", "write --input 2x4,4x3"),
        ("nets.py:pair --input 2x4,2x5 --input 4x3,5x3,6x3", "equally long"),
        ("example:gpt --input 1x32,768x4", "part of a number"),
        ("example:gpt --seq 4,096", "part of one"),
        ("example:convnet --size 1,024", "part of a number"),
        ("example:gpt --set width=1,024", "once for each value"),
        ("example:gpt --set depths=2,2,6,2", "depths=[2, 2, 6, 2]"),
        ("example:gpt --columns mac", "Did you mean 'macs'"),
        ("example:gpt --columns verdict", "--hardware"),
        ("example:gpt --repeats 3", "Add --time"),
        ("example:gpt --time --weight-free", "Leave one out"),
        ("example:gpt --decode --backward", "is inference"),
        ("example:gpt -o table.hatchet", ".tex"),
        ("=example:gpt", "LABEL=TARGET"),
        ("a.json --batch 2", "already counted"),
        ("a.json -o a.json", "which this command reads"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(line, words):
    linear().save("a.json")

    assert words in refusal(f"compare {line}")
    assert fw.load("a.json").macs == 32


def test_rows_are_limited_before_any_work():
    for sizes in ({"seq": range(1, 10**12)}, {"seq": range(1, 41), "batch": range(1, 41)}):
        with pytest.raises(fw.InputError, match="1,000 rows"):
            fw.compare("nets.py:mlp", **sizes)
    assert not Path("builds").exists()


def test_a_failure_costs_only_its_row():
    rows = rows_of("nets.py:faulty nets.py:exits missing.json example:gtp nets.py:mlp --batch 1,2,3", status=1)

    assert column(rows, "macs") == [32, "", 96, *[""] * 7, 32, 64, 96]
    errors = column(rows, "error")
    assert errors[1] == "ZeroDivisionError: no twos" and "usage" in errors[3]
    assert "Cannot read" in errors[6] and "Did you mean 'gpt'" in errors[7]
    with pytest.warns(UserWarning, match="No figures for 1 of 2 rows"):
        assert "no twos" in str(fw.compare("nets.py:faulty", batch=[1, 2]))
    with pytest.raises(ZeroDivisionError):
        fw.compare("nets.py:faulty", batch=2)


def test_ctrl_c_keeps_the_rows_before_it():
    rows = rows_of("nets.py:stopped nets.py:mlp --batch 1,2,3", status=130)

    assert column(rows, "macs") == [32, *[""] * 5]
    assert all("Interrupted" in row["error"] for row in rows[1:]) and not Path("builds").exists()


def test_reports_that_differ_in_convention_say_so():
    plain = linear()
    masked = replace(plain, run=replace(plain.run, attention="masked"))
    gap = replace(plain, rows=(*plain.rows, Row("", "forward", "my::op", calls=3, uncounted="no rule")))

    table = fw.compare({"plain": plain, "trains": linear(2, backward=True), "masked": masked, "gap": gap})

    cells = {line.split("|")[1].strip(): line for line in markdown_of(table).splitlines() if line.startswith("|")}
    assert "forward + backward" in cells["trains"] and "2x4" in cells["trains"] and "backward" not in cells["plain"]
    assert "| masked | 1x4 | forward | masked |" in cells["masked"] and "3 calls" in cells["gap"]
    assert "my::op" in table.caption and "forward" not in table.caption and "Nothing" not in table.caption


def markdown_of(table):
    table.save("table.md")
    return Path("table.md").read_text()


def test_saved_reports_need_no_torch_and_their_names_stay_text():
    Path("lr=0.1").mkdir()
    for batch, file in ((1, "lr=0.1/a.json"), (2, "b.json"), (3, "c.json")):
        linear(batch).save(file)
    line = ["compare", "lr=0.1/a.json", "b.json", "@d=3=c.json", "-o", "t.csv", "-o", "t.html", "-o", "t.tex"]
    code = f"import sys; from flopwatch.cli import main; sys.exit(main({line}) or 'torch' in sys.modules)"

    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)

    rows = list(csv.DictReader(Path("t.csv").read_text().splitlines()))
    assert column(rows, "model") == ["lr=0.1/a.json", "b.json", "'@d=3"]
    assert column(rows, "macs") == [32, 64, 96]


def test_time_is_measured_where_asked():
    table = fw.compare("nets.py:mlp", batch=[1, 2], time=True, warmup=0, repeats=3, backward=True, hardware="t4")

    assert [len(entry.report.timing.repeats) for entry in table.entries] == [3, 3]
    assert all(row["seconds"] > 0 for row in table.rows) and "median" in table.caption
    assert [row["macs"] for row in table.rows] == [2 * 32, 2 * 64]  # The input needs no gradient.


def test_many_lengths_of_macs_come_from_a_formula():
    lengths = range(5, 300, 7)

    table = fw.compare("example:gpt", settings=SMALL, seq=lengths, batch=[1, 3], columns="params,macs")

    assert [row["macs"] for row in table.rows] == [batch * gpt_macs(seq) for batch in (1, 3) for seq in lengths]
    assert f"{2 * len(lengths)} rows come from a formula" in table.caption


def test_rows_from_a_formula_say_where_the_positions_end(tmp_path):
    pytest.importorskip("transformers")

    table = fw.compare(hf(tmp_path), seq=range(56, 76), columns="macs")

    assert "formula" in table.caption
    assert [row["seq"] for row in table.rows if "positions" in row["notes"]] == list(range(65, 76))


def test_an_onnx_file_is_a_row_like_any():
    onnx = pytest.importorskip("onnx")
    make = onnx.helper
    ends = [[make.make_tensor_value_info(name, 1, ["batch", size])] for name, size in (("x.1", 4), ("y", 8))]
    weight = make.make_tensor("w", 1, [4, 8], [0.0] * 32)
    graph = make.make_graph([make.make_node("MatMul", ["x.1", "w"], ["y"])], "net", *ends, [weight])
    onnx.save(make.make_model(graph), "net.onnx")

    rows = rows_of("net.onnx nets.py:mlp --batch 1,2")

    assert column(rows, "macs") == [32, 64, 32, 64]
    assert [bool(row["peak_bytes"]) for row in rows] == [False, False, True, True]
    assert column(rows_of("net.onnx --input x.1=2x4,3x4"), "macs") == [64, 96]
