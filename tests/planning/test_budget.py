from dataclasses import replace

import pytest

import flopwatch as fw
from flopwatch.planning.budget import SweepTable
from flopwatch.render.terminal import text_of
from flopwatch.report.records import Memory, ModuleRecord, Row, Run

DEVICE = fw.Hardware(name="card", peak_flops={"bfloat16": 1000.0, "float32": 1.0}, bandwidth=1.0, memory_bytes=100)
STEP = fw.Report(
    rows=(
        Row("", "forward", "aten::mm", dtype="bfloat16", macs=290),
        Row("", "forward", "aten::mm", dtype="float32", macs=10, other_flops=77),
        Row("", "backward", "aten::mm", dtype="bfloat16", macs=600),
        Row("", "recompute", "aten::mm", dtype="bfloat16", macs=300),
    ),
    modules=(ModuleRecord("", "Net"),),
    run=Run(tokens=10),
)


def test_training_cost_leaves_out_recomputation_and_takes_the_main_dtypes_peak():
    cost = fw.training_cost(STEP, 10_001, mfu=0.5, hardware=DEVICE)

    assert (cost.steps, cost.matmul_flops, cost.dtype) == (1001, 2 * 90 * 10_001, "bfloat16")
    assert cost.device_hours == pytest.approx(2 * 90 * 10_001 / 500 / 3600)
    assert fw.training_cost(STEP, 15e12).matmul_flops == 180 * 15 * 10**12


@pytest.mark.parametrize(
    ("report", "options", "message"),
    [
        (STEP.phase("forward"), {}, "backward=True"),
        (replace(STEP, run=Run()), {}, "token ids"),
        (STEP, {"tokens": float("nan")}, "1 or more"),
        (STEP, {"mfu": 40, "hardware": DEVICE}, "such as 0.4"),
        (STEP, {"mfu": 0.4}, "Name the device"),
        (STEP, {"mfu": 0.4, "hardware": replace(DEVICE, peak_flops={"float32": 1.0})}, "no bfloat16 peak"),
    ],
)
def test_training_cost_never_guesses(report, options, message):
    with pytest.raises(fw.InputError, match=message):
        fw.training_cost(report, **{"tokens": 100, **options})


def test_a_device_too_small_for_a_gpus_context_may_be_filled():
    steps = [replace(STEP, memory=Memory(parameters=size)) for size in (100, 101)]

    assert [fw.fits(step, DEVICE) for step in steps] == [True, False]
    assert not fw.fits(steps[0], replace(DEVICE, architecture="sm80"))


def test_fits_only_where_the_verdict_is_that_it_fits():
    # 24 GiB hold (24 - 2) / 1.093 = 20.1 GiB at worst, and (24 - 0.5) / 1.028 = 22.9 GiB at best.
    card = replace(DEVICE, memory_bytes=24 * 2**30)
    steps = [replace(STEP, memory=Memory(parameters=size * 2**30), hardware=card) for size in (20, 21, 23)]
    table = SweepTable(dict(enumerate(steps, 1)))

    assert [fw.fits(step, card) for step in steps] == [row["fits"] for row in table.rows] == [True, False, False]
    assert [row["verdict"] for row in table.rows] == ["fits", "tight", "does not fit"]
    assert "  tight  " in text_of(table.sections()) and "24.0 GiB, as given" in text_of(table.sections())
    assert fw.fits(steps[2], "h100-sxm")
    with pytest.warns(UserWarning, match="kernels of a CPU"):
        assert fw.fits(replace(steps[0], run=Run(device="cpu")), card)
    with pytest.raises(fw.InputError, match="memory=True"):
        fw.fits(STEP, DEVICE)
