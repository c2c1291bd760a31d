import subprocess
import sys

import pytest

import flopwatch as fw
from flopwatch.report.records import ModuleRecord, Row

REPORT = fw.Report(
    modules=(
        ModuleRecord("", "Net"),
        ModuleRecord("block", "Block", params=1, trainable_params=1),
        ModuleRecord("block.1", "Linear", params=10, trainable_params=10),
        ModuleRecord("block.10", "Linear", params=100),
        ModuleRecord("head", "Linear", params=1000),
    ),
    rows=(
        Row("", "optimizer", "aten::add_", other_flops=7, bytes=8),
        Row("block", "forward", "aten::bmm", macs=1),
        Row("block.1", "forward", "aten::mm", macs=20, other_flops=3),
        Row("block.1", "backward", "aten::mm", calls=2, macs=40),
        Row("block.10", "forward", "aten::mm", macs=300),
        Row("head", "forward", "mylib::op", calls=3, uncounted="no rule"),
    ),
)


def test_totals():
    assert (REPORT.macs, REPORT.matmul_flops, REPORT.flops, REPORT.bytes) == (361, 722, 732, 8)
    assert (REPORT.params, REPORT.trainable_params, REPORT.active_params) == (1111, 11, 1111)
    assert REPORT.uncounted == {"mylib::op": 3}


def test_a_module_includes_its_descendants_and_no_namesakes():
    assert (REPORT.module("block").macs, REPORT.module("block").params) == (361, 111)
    assert (REPORT.module("block.1").macs, REPORT.module("block.1").uncounted) == (60, {})
    assert REPORT.module("") == REPORT


def test_selections_compose_in_any_order():
    assert REPORT.phase("backward").module("block").macs == REPORT.module("block").phase("backward").macs == 40
    assert REPORT.op("aten::mm").module("block").module("block.1").phase("forward").flops == 43
    assert REPORT.module("block.1").module("block").macs == 60
    assert REPORT.phase("recompute").flops == 0


@pytest.mark.parametrize(
    ("depth", "flops"),
    [
        (0, {"": 732}),
        (1, {"(own)": 7, "block": 725, "head": 0}),
        (None, {"(own)": 7, "block (own)": 2, "block.1": 123, "block.10": 600, "head": 0}),
    ],
)
def test_by_module(depth, flops):
    assert {name: part.flops for name, part in REPORT.by_module(depth).items()} == flops
    assert {name: REPORT.module(name).flops for name in flops} == flops


def test_depth_counts_from_the_selected_module():
    assert list(REPORT.module("block").by_module(1)) == ["block (own)", "block.1", "block.10"]


def test_by_op_puts_the_costliest_first():
    assert [(name, part.calls) for name, part in REPORT.by_op().items()][:2] == [("aten::mm", 4), ("aten::add_", 1)]


def test_dicts_add_up():
    assert sum(row["flops"] for row in REPORT.to_dicts()) == 732


def test_unknown_names():
    with pytest.raises(KeyError, match="Did you mean 'head'"):
        REPORT.module("haed")
    with pytest.raises(ValueError, match="forward, backward, recompute, optimizer"):
        REPORT.phase("fwd")


def test_costs_add_and_are_frozen():
    total = sum([fw.Cost(macs=2, bytes=5), fw.Cost(macs=4e3, other_flops=1)])

    assert (total.macs, total.flops, total.bytes, type(total.macs)) == (4002, 8005, 5, int)
    with pytest.raises(AttributeError):
        total.macs = 0


@pytest.mark.parametrize("value", [-1, 0.5, "3", None, float("nan")])
def test_a_cost_is_a_whole_number(value):
    with pytest.raises(fw.InputError, match="whole number"):
        fw.Cost(macs=value)


def test_importing_flopwatch_does_not_import_torch():
    code = "import sys, flopwatch as fw; fw.load, fw.diff, fw.rule; print('torch' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_every_exported_name_exists():
    assert [name for name in fw.__all__ if not hasattr(fw, name)] == []
