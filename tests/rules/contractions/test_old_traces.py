"""Convolutions in traces that record shapes and no scalars."""

import pytest

from tests.rules.recorded import charged, f32, figures


def without_scalars(x, weight, transposed=None):
    return (x, weight, None, None, None, None, transposed, None, None)


@pytest.mark.parametrize(
    ("x", "weight", "transposed", "result", "positions"),
    [
        (f32(2, 3, 8, 8), f32(5, 3, 3, 3), None, f32(2, 5, 4, 4), 2 * 16),
        (f32(2, 5, 4, 4), f32(5, 3, 3, 3), None, f32(2, 3, 8, 8), 2 * 16),  # Only a transposed one fits.
        (f32(2, 4, 8, 8), f32(4, 4, 3, 3), None, f32(2, 4, 8, 8), 2 * 64),  # Both cost the same.
        (f32(2, 4, 8, 8), f32(4, 4, 3, 3), False, f32(2, 4, 4, 4), 2 * 16),
        (f32(6, 8), f32(4, 3, 3), None, f32(4, 6), 6),  # Two groups, and no batch.
    ],
)
def test_the_result_stands_in_for_stride_and_padding(x, weight, transposed, result, positions):
    macs, _, moved = figures("aten::convolution", *without_scalars(x, weight, transposed), outputs=(result,))

    assert (macs, moved) == (positions * weight.numel, x.nbytes + weight.nbytes + result.nbytes)


@pytest.mark.parametrize(
    ("outputs", "reason"), [(None, "stride"), ((f32(2, 7, 4, 4),), "stride"), ((f32(2, 4, 4, 4),), "transposed")]
)
def test_shapes_that_leave_the_work_open_are_uncounted(outputs, reason):
    args = without_scalars(f32(2, 4, 8, 8), f32(4, 4, 3, 3))

    assert reason in charged("aten::convolution", *args, outputs=outputs).uncounted


def test_a_weights_gradient_needs_the_weights_size():
    op, gradient, x, weight = "aten::cudnn_convolution_backward_weight", f32(2, 5, 4, 4), f32(2, 3, 8, 8), (5, 3, 3, 3)

    assert figures(op, weight, gradient, x)[0] == 2 * 16 * 135
    assert figures(op, None, gradient, x, outputs=(f32(*weight),))[0] == 2 * 16 * 135
    assert figures("aten::cudnn_convolution_transpose_backward_weight", weight, x, gradient)[0] == 2 * 16 * 135
    assert "size of its weight" in charged(op, None, gradient, x).uncounted
