import pytest

from tests.cli.commands import report_of
from tests.cli.test_count import SMALL_GPT, gpt_macs

# Given peaks spare the test a measurement of this machine.
QUICK = "--seq 8 --warmup 1 --repeats 3 --hardware fp32=1T,bf16=1T,bandwidth=1TB/s"


def test_profile_counts_and_times_a_real_step():
    report = report_of(f"profile {SMALL_GPT} {QUICK} --backward --device cpu")

    assert report.phase("forward").macs == gpt_macs(8)
    assert (report.run.model, report.run.device, report.run.weight_free) == ("example:gpt", "cpu", False)
    assert len(report.timing.repeats) == 3
    assert report.module("layers.0").phase("backward").seconds > 0


def test_autocast_lowers_the_matmuls_and_keeps_module_names():
    report = report_of(f"profile {SMALL_GPT} {QUICK} --backward --autocast bf16")

    assert {row.dtype for row in report.rows if row.macs} == {"bfloat16"}
    assert report.module("head").macs == 3 * 8 * 16 * 50
    assert report.module("head").seconds > 0


@pytest.mark.gpu
def test_profile_on_a_gpu():
    report = report_of(f"profile {SMALL_GPT} {QUICK} --device cuda --autocast")

    assert report.run.device.startswith("cuda")
    assert report.macs == gpt_macs(8)
