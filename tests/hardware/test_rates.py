"""Estimates of a kernel's time, against published measurements."""

import json
import statistics
from importlib import resources

import pytest

from flopwatch.hardware import resolve
from flopwatch.hardware.rates import KernelModel
from flopwatch.report.records import Hardware, Row, Run

# bfloat16 TFLOP/s of M rows by a K x K weight, from the kernel tables of ai-dynamo/aiconfigurator.
ROWS = (64, 256, 1024, 4096)
MEASURED = {
    ("a100-sxm-80gb", 1024): (17, 64, 120, 139),
    ("a100-sxm-80gb", 4096): (79, 158, 169, 255),
    ("a100-sxm-80gb", 8192): (85, 211, 261, 278),
    ("h100-sxm", 1024): (33, 112, 349, 602),
    ("h100-sxm", 4096): (145, 439, 797, 828),
    ("h100-sxm", 8192): (181, 669, 838, 788),
    ("b200", 1024): (42, 151, 471, 990),
    ("b200", 4096): (237, 817, 1409, 1523),
}
# The best over all shapes, from stas00/ml-engineering.
BEST = {"a100-sxm-80gb": 271, "h100-sxm": 795, "b200": 1745, "mi300x": 668, "mi325x": 785}


def product(rows, width, dtype="bfloat16"):
    moved = 2 * (2 * rows * width + width * width)
    return Row("", "forward", "aten::mm", dtype=dtype, macs=rows * width * width, bytes=moved)


def teraflops(device, rows, width, **options):
    row = product(rows, width)
    return row.flops / KernelModel(resolve(device), Run()).seconds(row, **options) / 1e12


def test_products_of_all_sizes_are_near_their_measured_rates():
    ratios = [
        teraflops(device, rows, width) / rate
        for (device, width), rates in MEASURED.items()
        for rows, rate in zip(ROWS, rates, strict=True)
    ]

    errors = [max(ratio, 1 / ratio) - 1 for ratio in ratios]
    assert statistics.median(errors) < 0.15
    assert max(errors) < 1


@pytest.mark.parametrize("device", BEST)
def test_a_huge_product_is_near_the_best_measured_rate(device):
    assert teraflops(device, 32768, 16384) == pytest.approx(BEST[device], rel=0.2)


def test_only_tensor_cores_mind_alignment():
    model = KernelModel(resolve("h100-sxm"), Run())
    with_tf32 = KernelModel(resolve("h100-sxm"), Run(tf32=("matmul",)))
    wide = product(8192, 8192, "float32")

    assert (model.alignment(product(1, 1)), model.alignment(wide), with_tf32.alignment(wide)) == (8, 1, 4)
    assert model.seconds(wide, is_aligned=False) == model.seconds(wide)
    assert teraflops("h100-sxm", 8192, 8192, is_aligned=False) == pytest.approx(0.4 * 989, rel=0.01)


def test_a_measured_cpu_is_taken_at_its_peaks():
    cpu = Hardware(name="CPU", peak_flops={"float32": 1e11}, bandwidth=1e10, origin="measured")

    assert KernelModel(cpu, Run()).seconds(product(1000, 1000, "float32")) == pytest.approx(2e9 / 1e11)
    assert KernelModel(cpu, Run()).seconds(Row("", "forward", "aten::relu", bytes=10**9)) == pytest.approx(0.1)


def test_each_rate_has_a_source():
    table = json.loads(resources.files("flopwatch.hardware").joinpath("rates.json").read_text(encoding="utf-8"))

    for entry in table.values():
        values = entry["value"].values() if isinstance(entry["value"], dict) else [entry["value"]]
        assert min(values) > 0
        assert entry["source"]
