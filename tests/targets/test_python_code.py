import sys
from pathlib import Path

import pytest
import torch

import flopwatch as fw
from tests.cli.commands import refusal, report_of, run

CODE = """
import sys
import warnings

import torch
from torch import nn

assert len(sys.argv) == 1
print("chatter at import")

net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).eval()
number = 3


def sized(width, out=2):
    return nn.Linear(width, out)


def with_args():
    return nn.Bilinear(3, 4, 5), (torch.ones(2, 3), torch.ones(2, 4))


def with_keywords():
    return net, {"input": torch.ones(5, 4)}


def with_function():
    return (lambda x: x @ x), torch.ones(3, 3)


def on_meta():
    return nn.Linear(10**6, 10**6, device="meta")


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, words, scale=1):
        return self.out(self.table(words)) * scale


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        if self.action == "fail":
            raise ValueError("the shape of my data is off")
        if self.action == "stop":
            raise KeyboardInterrupt
        if self.action == "typo":
            return x.relu_typo()
        if self.action == "warn":
            warnings.warn("take\\n  care")
            return x
        return torch.ops.flopwatch_cli_test.mystery(x)


def mismatched():
    return net, torch.ones(1, 5)


if __name__ == "__main__":
    raise SystemExit("the script's main block ran")
"""


@pytest.fixture(autouse=True)
def _code(_own_folder):
    Path("models.py").write_text(CODE)


MACS = {
    "net --input 3x4": 3 * (4 * 8 + 8 * 2),
    "net --input input=3x4 --batch 7 --dtype bf16": 7 * (4 * 8 + 8 * 2),
    "net --input 3x4 --weight-free": 3 * (4 * 8 + 8 * 2),
    "sized --set width=6 --input 1x6": 6 * 2,
    "with_keywords": 5 * (4 * 8 + 8 * 2),
    "with_keywords --batch 2 --dtype fp64": 2 * (4 * 8 + 8 * 2),
    "with_keywords --input 1x4": 4 * 8 + 8 * 2,
    "with_function": 3**3,
    "on_meta --input 1x1000000": 10**12,
    "Language --input 2x5": 2 * 5 * 4 * 9,
    "Language --input 2x5 --input scale=():float --seq 1k": 2 * 1024 * 4 * 9,
}


@pytest.mark.parametrize("line", MACS)
def test_ways_to_name_a_model(line):
    assert report_of(f"count models.py:{line}").macs == MACS[line]


def test_a_tuple_holds_positional_arguments():
    assert report_of("count models.py:with_args --batch 6").run.inputs == "6x3:float32, 6x4:float32"


def test_own_code_runs_for_real_in_its_own_mode():
    report = report_of("count models.py:net --input 3x4 --backward")

    assert (report.run.mode, report.run.weight_free) == ("eval", False)


def test_a_package_in_the_working_folder():
    Path("zoo_of_mine").mkdir()
    Path("models.py").rename("zoo_of_mine/models.py")

    assert report_of("count zoo_of_mine.models:net --input 1x4 --dtype bf16").macs == 4 * 8 + 8 * 2
    assert sys.modules["zoo_of_mine.models"].net[0].weight.dtype == torch.float32
    for name in ("zoo_of_mine", "zoo_of_mine.models"):
        del sys.modules[name]


def test_a_file_finds_its_neighbours_and_shadows_nothing():
    Path("sub").mkdir()
    Path("sub/neighbour_of_mine.py").write_text("WIDTH = 5")
    Path("sub/json.py").write_text("import neighbour_of_mine, torch\nnet = torch.nn.Linear(neighbour_of_mine.WIDTH, 1)")

    assert report_of("count sub/json.py:net --input 1x5").macs == 5
    assert hasattr(sys.modules["json"], "dumps")


def test_a_file_in_a_package_may_import_relatively():
    Path("parts_of_mine").mkdir()
    Path("parts_of_mine/__init__.py").write_text("WIDTH = 6")
    Path("parts_of_mine/net.py").write_text("import torch\nfrom . import WIDTH\nnet = torch.nn.Linear(WIDTH, 1)")

    assert report_of("count parts_of_mine/net.py:net --input 1x6").macs == 6


def test_what_the_model_prints_stays_out_of_the_results():
    result = run("count models.py:net --input 1x4")

    assert "chatter" in result.err and "chatter" not in result.out


BAD = {
    "model.py:net": "Did you mean 'models.py'?",
    "models.py": "It defines net, sized",
    "models.py:nett": "Did you mean 'net'?",
    "models.py:number": "gives int, not a model",
    "models.py:net": "--input",
    "models.py:net --input 3x5": "in 0 (Linear), mat1 and mat2 shapes cannot be multiplied (3x5 and 4x8)",
    "models.py:net --input 3x4:int64": "dtype",
    "models.py:net --input other=3x4": "keyword argument 'other'",
    "models.py:net --input 3x4 --set width=2": "already built",
    "models.py:net --input 3x4 --checkpointing": "no repeated blocks",
    "models.py:sized": "needs width",
    "models.py:sized --set widht=2": "Did you mean 'width'?",
    "models.py:on_meta --input 1x1000000 --real": "meta device",
    "no_such_package.models:net": "no_such_package",
}


@pytest.mark.parametrize("line", BAD)
def test_bad_input(line):
    Path("models.py").write_text(CODE.replace("print", "str"))

    assert BAD[line] in refusal(f"count {line}")


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("Doing --set action=fail --input 2", ValueError),
        ("Doing --set action=typo --input 2", AttributeError),
        ("mismatched", RuntimeError),
    ],
)
def test_a_fault_in_the_users_model_keeps_its_traceback(line, kind):
    with pytest.raises(kind):
        run(f"count models.py:{line}")


def test_a_failed_import_in_the_users_module_keeps_its_traceback():
    Path("broken_of_mine.py").write_text("import no_such_dependency")

    with pytest.raises(ModuleNotFoundError, match="no_such_dependency"):
        run("count broken_of_mine:net")


def test_ctrl_c_is_quiet():
    assert run("count models.py:Doing --set action=stop --input 2") == (130, "", "chatter at import\n")


def test_a_warning_is_one_line():
    assert run("count models.py:Doing --set action=warn --input 2").err.endswith("\nflopwatch: warning: take care\n")


def test_an_unknown_operator_fails_strict():
    library = torch.library.Library("flopwatch_cli_test", "DEF")
    library.define("mystery(Tensor x) -> Tensor")
    library.impl("mystery", lambda x: x + 1, "CPU")

    lenient, strict = (run(f"count models.py:Doing --set action=op --input 2 {flag}") for flag in ("", "--strict"))

    assert (lenient.status, strict.status) == (0, 1)
    assert "flopwatch_cli_test::mystery" in lenient.out and lenient.out == strict.out
    assert lenient.err.count("warning") == 1


LARGE = """
import torch
from torch import nn


def build(reads_weights=False):
    model, tied = nn.Sequential(), nn.Parameter(torch.ones(8, 8))
    for _ in range(3):
        model.append(nn.Linear(8, 8, bias=False))
    model[0].weight = model[1].weight = tied
    if reads_weights:
        model[2].weight.sum().item()
    print("built on", model[2].weight.device)
    return model, torch.ones(2, 8)
"""


@pytest.mark.parametrize(
    ("limit", "flags", "device"),
    [
        (100, "--weight-free", "meta"),
        (10_000, "--weight-free", "cpu"),
        (100, "", "cpu"),
        (100, "--weight-free --set reads_weights=true", "cpu"),
    ],
)
def test_a_large_model_gets_no_weights_that_nothing_reads(limit, flags, device, tmp_path, monkeypatch):
    monkeypatch.setattr("flopwatch.targets.building.MAX_UNUSED_BYTES", limit)
    (tmp_path / "large.py").write_text(LARGE)
    result = run(f"count {tmp_path}/large.py:build {flags} -o {tmp_path}/large.json")
    report = fw.load(tmp_path / "large.json")
    assert result.err.count("built on") == 1
    assert f"built on {device}" in result.err
    assert (report.params, report.macs) == (2 * 8 * 8, 3 * 2 * 8 * 8)
