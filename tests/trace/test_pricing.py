"""Compiled kernels, and the operators of serving and recommendation libraries, as traces have them."""

import pytest

import flopwatch as fw
from flopwatch.rules import table
from tests.trace.kineto import launched, operator, write

pytestmark = pytest.mark.filterwarnings("ignore::flopwatch.UncountedWarning")


def kernel(name, *inputs):
    return [operator(name, 0, 10, *inputs, id=1), *launched(name, 1, 100, 5, 1, id=1)]


def test_a_compiled_kernel_is_priced_from_its_name_and_its_buffers(tmp_path):
    events = kernel("triton_poi_fused__unsafe_view_mul_silu_2", (2, 3, 5), (6, 5), (6, 5), "30")

    report = fw.read_trace(write(tmp_path, events), strict=True)

    assert (report.macs, report.flops, report.bytes) == (0, (1 + 2) * 30, 3 * 30 * 2)
    assert report.seconds == pytest.approx(5e-6)


@pytest.mark.parametrize("name", ["triton::triton_poi_fused_cos_7", "triton::triton_poi_fused_cos_*"])
def test_a_users_rule_wins_over_the_pattern(tmp_path, monkeypatch, name):
    monkeypatch.setattr(table, "_USERS", {})
    fw.rule(name)(lambda call: fw.Cost(other_flops=7 * call.args[-1]))

    report = fw.read_trace(write(tmp_path, kernel("triton_poi_fused_cos_7", (30,), "30")))

    assert report.flops == 7 * 30


def test_a_wrapper_without_a_rule_has_its_reason_and_keeps_the_products_inside_it(tmp_path):
    events = [
        operator("vllm::moe_forward", 0, 50, (3, 4), (3, 8), None, id=1),
        operator("aten::mm", 10, 10, (3, 4), (4, 5), id=2),
        *launched("gemm", 11, 100, 2, 1, id=2),
        *launched("experts", 30, 110, 8, 2, id=1),
    ]

    report = fw.read_trace(write(tmp_path, events))

    (gap,) = (row for row in report.rows if row.uncounted)
    assert report.macs == 3 * 4 * 5
    assert (gap.op, gap.seconds) == ("vllm::moe_forward", pytest.approx(8e-6))
    assert "weights" in gap.uncounted


def test_an_old_convolutions_gradient_is_priced_inside_the_operator_that_calls_it(tmp_path):
    x, gradient, weight = (2, 3, 8, 8), (2, 5, 3, 3), (5, 3, 3, 3)
    events = [
        operator("aten::cudnn_convolution_backward", 0, 50, x, gradient, weight, *[None] * 8, id=1),
        operator("aten::cudnn_convolution_backward_input", 10, 10, None, gradient, weight, *[None] * 7, id=2),
        *launched("dgrad", 11, 100, 2, 1, id=2),
    ]

    report = fw.read_trace(write(tmp_path, events), strict=True)

    assert report.macs == (2 * 3 * 3) * (5 * 3 * 3 * 3)
