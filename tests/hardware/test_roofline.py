from dataclasses import replace

import pytest
import torch

import flopwatch as fw
from flopwatch.report.records import OVERHEAD, ModuleRecord, Row, Run, Timing

TOY = fw.Hardware(name="Toy", peak_flops={"float32": 100.0, "tf32": 400.0, "bfloat16": 1000.0}, bandwidth=10.0)


def report_of(*rows, breakdown="operator", **run):
    prefixes = [".".join(row.module.split(".")[:end]) for row in rows for end in range(row.module.count(".") + 2)]
    timed = any(row.seconds is not None for row in rows)
    return fw.Report(
        rows=rows,
        modules=tuple(ModuleRecord(path, "Layer") for path in dict.fromkeys(prefixes)),
        run=Run(**run),
        timing=Timing(method="Made up.", breakdown=breakdown) if timed else None,
    )


def row(module="", op="aten::mm", dtype="float32", phase="forward", **figures):
    return Row(module, phase, op, dtype=dtype, **figures)


@pytest.mark.parametrize("hardware", ["h100-sxm", None])
def test_a_large_matmul_is_compute_bound_and_a_large_add_memory_bound(hardware):
    side = 1024
    x = torch.ones(side, side)

    by_op = fw.count(lambda x: x @ x + x, x).roofline(hardware).by_op()

    product, addition = by_op["aten::mm"], by_op["aten::add"]
    assert (product.bound, addition.bound) == ("compute", "memory")
    assert (product.intensity, addition.intensity) == pytest.approx((2 * side / (3 * 4), 1 / (3 * 4)))


def test_least_times_are_summed_row_by_row():
    report = report_of(
        row("a", macs=500, bytes=10, seconds=12.0), row("b", "aten::add", other_flops=5, bytes=30, seconds=8.0)
    )

    held = report.roofline(TOY)

    # 1,000 FLOPs at 100 a second, then 30 bytes at 10 a second. Their totals alone would allow 10.05 s.
    assert (held.least_seconds, held.lost_seconds, held.bound, held.intensity) == (13, 7, "compute", 1005 / 40)
    assert held.total.efficiency == 13 / 20
    parts = {name: (each.least_seconds, each.lost_seconds, each.bound) for name, each in held.by_module().items()}
    assert parts == {"a": (10, 2, "compute"), "b": (3, 5, "memory")}
    assert [place.module for place in held.ranking()] == ["b", "a"]
    assert report.module("b").roofline(TOY).least_seconds == 3


@pytest.mark.parametrize(
    ("work", "tf32", "seconds"),
    [
        (row(macs=2000), (), 40),
        (row(macs=2000), ("convolution",), 40),
        (row(macs=2000), ("matmul",), 10),
        (row(op="aten::convolution_backward", macs=2000), ("convolution",), 10),
        (row(op="aten::convolution", macs=2000), ("matmul",), 40),
        (row(op="aten::exp", other_flops=4000), ("matmul", "convolution"), 40),
        (row(dtype="bfloat16", macs=2000), ("matmul",), 4),
        (row(dtype="complex64", macs=2000), (), 40),
        (row(op="aten::exp", dtype="float16", other_flops=4000), (), 40),
        (row(op="aten::add", dtype="int64", other_flops=4000, bytes=20), (), 2),
    ],
)
def test_which_peak_applies(work, tf32, seconds):
    held = report_of(work, tf32=tf32).roofline(TOY)

    assert (held.least_seconds, held.unrated) == (seconds, {})


def test_a_slowly_emulated_matmul_does_not_make_an_add_compute_bound():
    cpu = replace(TOY, peak_flops={"float32": 100.0, "float16": 0.1})

    assert report_of(row(op="aten::add", dtype="float16", other_flops=10, bytes=60)).roofline(cpu).bound == "memory"


def test_an_unknown_peak_is_stated_and_never_guessed():
    held = report_of(row(dtype="float8_e4m3fn", macs=10**6, bytes=50)).roofline(TOY)

    assert (held.least_seconds, held.bound, held.unrated) == (5, "unknown", {"float8_e4m3fn": 2 * 10**6})
    assert "No peak is known for float8_e4m3fn on Toy" in held.notes[0]


def test_time_between_operators_is_lost_and_unpriced_time_is_not():
    held = report_of(
        row(op=OVERHEAD, calls=0, seconds=3.0),
        row(op="mylib::fused", uncounted="no rule", seconds=2.0),
        row(op="c10d::allreduce_", communicated_bytes=8, seconds=1.0),
    ).roofline(TOY)

    assert [place.limit.bound for place in held.places()] == ["overhead", "unknown", "communication"]
    assert [place.op for place in held.ranking()] == [OVERHEAD]
    assert (held.lost_seconds, held.total.unpriced_seconds, held.total.communication_seconds) == (3.0, 2.0, 1.0)
    assert len(held.notes) == 3


def test_beating_the_bound_loses_nothing_and_is_noted():
    held = report_of(row(bytes=100, seconds=5.0)).roofline(TOY)

    assert (held.lost_seconds, held.total.efficiency, held.ranking()) == (0, 2, [])
    assert "beat the bound" in held.notes[0]


def test_times_from_a_cpu_are_not_passed_off_as_a_gpus():
    assert "The times are a CPU's" in report_of(row(seconds=1.0), device="cpu").roofline("l4").notes[0]


def test_merged_layers_are_named_by_their_numbers_at_each_level():
    rows = [row(f"stage_{stage}.{block}.conv", macs=100) for stage in (10, 9) for block in (0, 1, 3)]

    assert [place.module for place in report_of(*rows).roofline(TOY).ranking()] == ["stage_9-10.0-1,3.conv"]


def test_an_untimed_ranking_is_by_least_time_with_equal_layers_merged():
    layers = [row(f"layers.{number}.mlp.0", macs=100) for number in range(3)]
    held = report_of(*layers, row("layers.3.mlp.0", macs=50), row("head", macs=200), row("0", macs=1), row("1", macs=1))

    ranking = held.roofline(TOY).ranking(top=None)

    assert [place.module for place in ranking] == ["layers.0-2.mlp.0", "head", "layers.3.mlp.0", "0", "1"]
    assert (len(ranking[0].modules), ranking[0].limit.least_seconds, ranking[0].limit.lost_seconds) == (3, 6, None)
    assert held.roofline(TOY).places()[0].module == "head"


@pytest.mark.parametrize(("breakdown", "timed"), [("module", "a"), ("phase", "")])
def test_places_are_no_finer_than_the_times(breakdown, timed):
    report = report_of(row("a.inlined", macs=100), row(timed, OVERHEAD, calls=0, seconds=5.0), breakdown=breakdown)

    (place,) = report.roofline(TOY).ranking()

    assert (place.module, place.op, place.limit.lost_seconds, place.limit.bound) == (timed, "", 3, "compute")


def test_the_default_hardware():
    assert replace(report_of(row(), device="meta"), hardware=TOY).roofline().hardware == TOY
    for device in ("meta", ""):
        with pytest.raises(fw.InputError, match="h100-sxm"):
            report_of(row(), device=device).roofline()


def test_a_row_that_beats_its_bound_makes_up_for_no_other_rows_loss():
    device = fw.Hardware(name="toy", peak_flops={"float32": 1e12}, bandwidth=100.0)
    cached = Row("", "forward", "aten::add", dtype="float32", bytes=500, seconds=1.0)
    slow = Row("", "forward", "aten::mul", dtype="float32", bytes=100, seconds=3.0)
    report = fw.Report(rows=(cached, slow), modules=(ModuleRecord("", "Net"),), timing=Timing(method="given"))

    assert report.roofline(device).lost_seconds == 3.0 - 100 / 100.0


MEASURED = replace(TOY, origin="measured")


@pytest.mark.parametrize("op", ["aten::addmm", "aten::convolution", "aten::mkldnn_rnn_layer"])
def test_a_measured_peak_is_raised_to_what_the_run_reached(op, tmp_path):
    report = report_of(row("fast", op, macs=1000, seconds=10.0), row("slow", macs=1000, seconds=25.0))

    held = report.roofline(MEASURED)

    assert held.hardware.peak_flops == pytest.approx({**TOY.peak_flops, "float32": 200})
    assert (held.least_seconds, held.lost_seconds) == pytest.approx((20, 15))
    (note,) = held.notes
    assert "The float32 peak is the run's own best, 2.00 times the measured one" in note
    replace(report, hardware=held.hardware).save(tmp_path / "report.json")
    again = fw.load(tmp_path / "report.json").module("slow").roofline()
    assert (again.least_seconds, again.notes) == (pytest.approx(10), held.notes)


@pytest.mark.parametrize(
    "fast",
    [
        row(op="aten::add", bytes=100, seconds=2.0),
        row(op="aten::_scaled_dot_product_flash_attention_for_cpu", macs=500, seconds=2.0),
        row(macs=500, seconds=0.0),
    ],
    ids=["cached", "skips masked pairs", "too short for the clock"],
)
def test_a_row_that_says_nothing_of_the_peaks_lowers_only_its_own_bound(fast):
    held = report_of(fast, row("slow", bytes=100, seconds=30.0)).roofline(MEASURED)

    assert held.hardware == MEASURED
    assert (held.least_seconds, held.lost_seconds) == pytest.approx((fast.seconds + 10, 20))
    assert f"at {fast.op} in the model. There the least time is the time taken" in held.notes[0]


def test_traffic_that_fits_no_cache_raises_the_bandwidth():
    held = report_of(row(op="aten::add", calls=2, bytes=2**30, seconds=4.0)).roofline(MEASURED)

    assert (held.hardware.bandwidth, held.hardware.raised_from) == (pytest.approx(2**28), {"bandwidth": 10})


def test_compiled_code_is_held_to_its_blocks_time():
    rows = [row("a.fc", macs=1000), row("a.act", "aten::relu", bytes=50), row("a", OVERHEAD, calls=0, seconds=10.0)]

    held = report_of(*rows, breakdown="module").roofline(MEASURED)

    assert held.hardware.peak_flops["float32"] == pytest.approx(200)
    assert 9.99 < held.least_seconds <= 10
    assert "at forward in a. There the least time is the time taken" in held.notes[1]


@pytest.mark.parametrize(
    ("hardware", "device"),
    [
        (TOY, "cpu"),
        (replace(TOY, origin="rated"), "cuda:0"),
        (replace(MEASURED, peak_flops={"float32": 100}), "cuda:0"),
    ],
    ids=["given", "rated", "measured on another device"],
)
def test_other_figures_stay_and_one_beaten_row_is_named(hardware, device):
    rows = [row("fast", macs=1000, seconds=10.0), row("slow", macs=1000, seconds=500.0)]

    held = report_of(*rows, device=device).roofline(hardware)

    assert (held.hardware, held.least_seconds) == (hardware, 40)
    assert "beat the bound at aten::mm in fast." in held.notes[0]
