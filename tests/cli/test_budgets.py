"""`flopwatch diff` with budgets of its own for each figure, and its files."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.cli import main

OLD_PEAK, NEW_PEAK = (4 * (100 * width + 10 * 100 + 10 * width) for width in (100, 110))


@pytest.fixture(autouse=True)
def reports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, width, memory in (("old", 100, True), ("new", 110, True), ("bare", 100, False)):
        model = nn.ModuleDict({"<b>x</b>": nn.Linear(100, width, bias=False)})
        with fw.Counter(model, memory=memory) as counter, torch.no_grad():
            model["<b>x</b>"](torch.ones(10, 100))
        counter.report.save(f"{name}.json")


def diff(*flags, old="old.json"):
    return main(["diff", old, "new.json", *flags])


@pytest.mark.parametrize(
    ("within", "over"),
    [
        ("macs=10%", "macs=9.99%"),
        ("macs=110k", "macs=109999"),
        ("FLOPs = 0.22 MFLOPs", "flops=2.19e5"),
        ("macs=0.11MMac", "flops=219kFLOP"),
        ("params=11K", "params=0.000010999B"),
        ("memory=9.2%", "memory=9.1%"),
        (f"memory={NEW_PEAK}", f"memory={NEW_PEAK - 1}B"),
        ("memory=52KiB", "memory=52kB"),
        ("bytes=1MB", "bytes=0%"),
    ],
)
def test_a_budget_is_exact(within, over, capsys):
    assert diff("--budget", within) == 0
    assert "All figures are within" in capsys.readouterr().out
    assert diff("--budget", "params=50%", "--budget", over) == 1
    assert "Over the budget" in capsys.readouterr().err


@pytest.mark.parametrize("budget", ["memory=20G", "memory=20", "flops=5", "flops=1,5T", "flops", "time=5%", "macs=-5%"])
def test_an_unclear_budget_is_refused(budget, capsys):
    assert diff("--budget", budget) == 2
    assert "--budget" in capsys.readouterr().err


def test_a_missing_peak_does_not_pass(capsys):
    assert diff("--budget", "memory=5%", old="bare.json") == 2
    assert "the old report has no peak" in capsys.readouterr().err


def test_files_are_written_though_a_budget_is_passed(capsys):
    flags = ["--fail-above", "20%", "--budget", "memory=50kB", "-o", "d.md", "-o", "d.json", "-o", "d.html"]

    assert diff(*flags) == 1

    document = json.loads(Path("d.json").read_text())
    assert document["totals"]["peak_bytes"] == {"old": OLD_PEAK, "new": NEW_PEAK}
    assert document["modules"][0]["macs"] == {"old": 100_000, "new": 110_000}
    assert [each["is_over"] for each in document["budgets"]] == [False, False, True]
    assert document["budgets"][2] == {"figure": "peak_bytes", "most": 50_000, "is_over": True}
    for text in (Path("d.md").read_text(), Path("d.html").read_text()):
        assert "Budgets" in text and "+10.0%" in text and "<b>x" not in text
    assert main(["show", "d.json"]) == 2
    assert "is a diff" in capsys.readouterr().err


def test_an_output_does_not_replace_a_report():
    before = Path("old.json").read_text()

    assert diff("-o", "old.json") == 2
    assert Path("old.json").read_text() == before


def test_a_diff_is_saved_from_python():
    fw.diff("old.json", "new.json").save("d.json")

    assert json.loads(Path("d.json").read_text())["totals"]["params"] == {"old": 10_000, "new": 11_000}


def test_a_trace_does_not_pass_a_budget_for_parameters(capsys):
    x = torch.ones(4, 4)
    with torch.profiler.profile(record_shapes=True) as profiler:
        x @ x
    profiler.export_chrome_trace("trace.json")

    assert main(["diff", "old.json", "trace.json", "--budget", "params=1M"]) == 2
    assert "a trace holds no parameters" in capsys.readouterr().err
    assert main(["diff", "trace.json", "trace.json", "--fail-above", "5%"]) == 0
    assert "\nFLOPs are within" in capsys.readouterr().out


def test_the_hint_for_the_peak_is_not_another_figure(capsys):
    assert diff("--budget", "peak_bytes=5%") == 2
    assert "Did you mean 'memory'" in capsys.readouterr().err
