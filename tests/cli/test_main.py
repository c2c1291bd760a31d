import os
import subprocess
import sys
from pathlib import Path

import pytest

import flopwatch as fw
from flopwatch.cli import COMMANDS
from flopwatch.report.records import ModuleRecord, Row
from tests.cli.commands import refusal, run


def save(path, macs=1000, params=100, uncounted=None):
    rows = [Row("fc", "forward", "aten::mm", dtype="bfloat16", macs=macs, bytes=64)]
    if uncounted:
        rows.append(Row("fc", "forward", uncounted, uncounted="no rule"))
    modules = (ModuleRecord("", "Net"), ModuleRecord("fc", "Linear", params=params))
    fw.Report(rows=tuple(rows), modules=modules).save(path)


def test_version_and_help():
    assert run("--version") == (0, f"flopwatch {fw.__version__}\n", "")
    assert all(f"\n  {name} " in run("--help").out for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    result = run(f"{name} --help")

    assert result.status == 0
    assert result.out.startswith(f"usage: flopwatch {name}")


@pytest.mark.parametrize("name", ["count", "profile", "show", "diff", "compare", "plan"])
def test_every_flag_is_documented(name):
    page = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    flags = {word.strip("[],;:.)") for word in run(f"{name} --help").out.split() if word.lstrip("[").startswith("--")}

    assert [flag for flag in flags if flag not in page] == []


BAD_LINES = {
    "": "Give a command",
    "cuont example:gpt": "Did you mean 'count'?",
    "--verbose": "unrecognized",
    "count": "TARGET",
    "count example:gpt --backwards": "Did you mean '--backward'?",
    "count example:gpt --depth -1": "whole number",
    "count example:gpt --batch 0": "--batch",
    "count example:gpt --seq 4,096": "commas separate",
    "count example:gpt --dtype fp8": "bfloat16",
    "count example:gpt --hardware h1000": "Did you mean",
    "count example:gpt -o missing/report.json": "no folder",
    "count example:gpt -o report.pdf": ".html",
    "count example:gpt --seq 1k,2k -o report.hatchet": "sweep",
    "count example:gpt --mfu 0.4": "needs --tokens and --hardware",
    "count example:gpt --tokens 1T --hardware h100-sxm --mfu 40": "such as 0.4",
    "count example:gpt --prefill --decode": "not allowed",
    "count example:gpt --decode --backward": "inference",
    "profile example:gpt --seq 1k,2k": "flopwatch count",
    "profile example:gpt --device tpu": "only cpu",
    "profile example:gpt --autocast fp32": "bfloat16, float16",
    "show missing.json": "missing.json",
    "diff a.json b.json --fail-above 5": "such as 5%",
    "diff a.json b.json --fail-above=-5%": "such as 5%",
}


@pytest.mark.parametrize("line", BAD_LINES)
def test_bad_input_gets_one_line_and_status_2(line):
    assert BAD_LINES[line] in refusal(line)


def test_a_message_carries_no_terminal_escape():
    assert "\x1b" not in refusal("show '\x1b[2Jmissing.json'")


@pytest.mark.parametrize("content", ["", '{"format": "flopwatch', '{"traceEvents": []}', "[1]"])
def test_show_refuses_what_is_no_report(content):
    Path("report.json").write_text(content)

    assert "report.json" in refusal("show report.json")


def test_show_prints_and_converts():
    save("report.json", macs=123_456)

    result = run("show report.json --hardware h100-sxm -o a.md -o b.csv")

    assert result.status == 0
    assert "123,456" in result.out and "lower bound" in result.out
    assert result.err == "Wrote a.md\nWrote b.csv\n"
    assert "123,456" in Path("a.md").read_text() and "123456" in Path("b.csv").read_text()


def test_strict_prints_the_report_and_keeps_the_old_file():
    save("report.json", uncounted="mylib::mystery")
    Path("old.md").write_text("precious")

    result = run("show report.json --strict -o old.md")

    assert result.status == 1
    assert "mylib::mystery" in result.out and "mylib::mystery" in result.err
    assert Path("old.md").read_text() == "precious"
    assert run("show report.json").status == 0


@pytest.mark.parametrize(
    ("new", "status", "said"),
    [
        ({"macs": 1050}, 0, "within the budget of 5%"),
        ({"macs": 500}, 0, "within the budget of 5%"),
        ({"macs": 1051}, 1, "FLOPs +5.1%"),
        ({"params": 110}, 1, "parameters +10.0%"),
    ],
)
def test_diff_holds_a_budget(new, status, said):
    save("old.json")
    save("new.json", **new)

    result = run("diff old.json new.json --fail-above 5%")

    assert result.status == status
    assert "fc" in result.out
    assert said in (result.err if status else result.out)
    assert run("diff old.json new.json").status == 0


def test_help_show_and_diff_do_not_import_torch():
    save("a.json")
    lines = ["--help", "--version", "count --help", "profile --help", "diff a.json a.json --fail-above 1%"]
    lines.append("show a.json --hardware h100-sxm -o a.html")
    program = (
        "import sys; from flopwatch.cli import main;"
        f"statuses = [main(line.split()) for line in {lines}];"
        "sys.exit(any(statuses) or 'torch' in sys.modules)"
    )

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.returncode == 0, result.stderr


def test_a_closed_pipe_is_quiet_and_costs_no_file():
    save("a.json")
    reader, writer = os.pipe()
    os.close(reader)

    command = [sys.executable, "-m", "flopwatch", "show", "a.json", "-o", "a.md"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)

    assert (result.returncode, result.stderr) == (141, "")
    assert Path("a.md").exists()


def test_a_huge_config_is_refused_before_the_slow_imports(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 1000000000}')
    code = "import sys; from flopwatch.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"

    result = subprocess.run([sys.executable, "-c", code, "count", f"hf:{tmp_path}"], capture_output=True, text=True)

    assert (result.stdout.split(), "past the limit" in result.stderr) == (["2", "False"], True)
