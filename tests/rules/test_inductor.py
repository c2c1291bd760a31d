"""The kernels that torch.compile generates: a name, whole buffers, and the sizes of the loops."""

import pytest

from flopwatch.report.call import Call
from flopwatch.rules.table import NO_RULE, find, price
from tests.rules.recorded import bf16, charged, f32, figures, fp8, i8, i64

X = bf16(6, 10)

PRICED = {
    "each listed operator once": ("poi_fused__to_copy_add_gelu_view_3", (X, bf16(10), X, 60), (0, 6 * 60, 260)),
    "the longest name": ("poi_fused_silu_backward_0", (X, X, 60), (0, 6 * 60, 240)),
    "a copy": ("poi_fused_clone_0", (X, X, 60), (0, 0, 240)),
    "a bias": ("poi_fused_addmm_relu_1", (X, bf16(10), 60), (0, 2 * 60, 140)),
    "a product's padding": ("poi_fused_mm_1", (X, bf16(6, 16), 96), (0, 0, 120 + 192)),
    "tiled": ("poi_fused_add_0", (X, bf16(10, 6), X, 6, 10), (0, 60, 360)),
    "tiled, in place": ("poi_fused_add_0", (X, bf16(10, 6), bf16(10), 6, 10), (0, 60, 260)),
    "a dynamic size is no loop": ("poi_fused_neg_select_0", (bf16(6, 7, 10), X, 7, 60), (0, 60, 240)),
    "nor for two slices": ("poi_fused_add_select_0", (bf16(6, 7, 10), bf16(6, 7, 10), X, 7, 60), (0, 60, 240)),
    "rows of a table": ("poi_fused_embedding_0", (i64(6), bf16(9000, 10), X, 60), (0, 0, 240)),
    "rows of a cache": ("poi_fused_index_put_0", (i64(6), X, bf16(9000, 10), 60), (0, 0, 240)),
    "a small table in part": ("poi_fused_index_mul_0", (X, bf16(20, 2), X, 60), (0, 60, 240)),
    "windows": ("poi_fused_avg_pool2d_0", (bf16(12, 20), X, 60), (0, 4 * 60, 480 + 120)),
    "a norm": ("red_fused_add_mean_mul_pow_rsqrt_0", (X, bf16(10), X, 6, 10), (0, 5 * 60, 260)),
    "a softmax": ("per_fused__log_softmax_0", (X, X, 6, 10), (0, 5 * 60, 240)),
    "a tiled sum": ("red_fused_sum_0", (bf16(3, 6, 10), f32(3, 6), 3, 6, 10), (0, 180, 360 + 72)),
    "no dot": ("per_fused__scaled_dot_product_flash_attention_sum_0", (X, f32(6), 6, 10), (0, 60, 144)),
    "a scan": ("spl_fused_cumsum_0", (X, X, 6, 10), (0, 60, 240)),
    "matrix and vector": ("red_fused_mm_0", (bf16(1, 10), X, bf16(1, 6), 6, 10), (60, 0, 152)),
    "the same, named for its bias": ("per_fused_addmm_5", (bf16(1, 10), X, bf16(1, 6), 6, 10), (60, 0, 152)),
    "a bias before a norm": ("per_fused_addmm_mean_0", (X, bf16(10), X, 6, 10), (0, 2 * 60, 260)),
    "foreach": ("for_fused_0", (X, bf16(7), X, bf16(7)), (0, 134, 268)),
    "mm": ("tem_fused_mm_0", (X, bf16(10, 7), bf16(6, 7), 1, 1, 1), (420, 0, 120 + 140 + 84)),
    "before views": ("tem_fused_mm_t_view_0", (bf16(2, 3, 10), bf16(7, 10), bf16(6, 7)), (420, 0, 344)),
    "a weight's gradient": ("tem_fused_mm_0", (bf16(6, 7), bf16(2, 3, 10), bf16(7, 10)), (420, 0, 344)),
    "an epilogue": ("tem_fused_addmm_relu_0", (bf16(7), X, bf16(7, 10), bf16(6, 7)), (420, 2 * 42, 358)),
    "a residual": ("tem_fused_add_mm_0", (X, bf16(10, 10), X, X), (600, 60, 560)),
    "bmm": ("tem_fused_bmm_0", (bf16(2, 2, 6, 10), bf16(4, 7, 10), bf16(4, 6, 7)), (4 * 420, 0, 4 * 344)),
    "a convolution": (
        "tem_fused_convolution_0",
        (bf16(2, 3, 8, 8), bf16(5, 3, 3, 3), bf16(2, 5, 3, 3)),
        (18 * 135, 0, 2 * (384 + 135 + 90)),
    ),
}


@pytest.mark.parametrize(("name", "args", "expected"), PRICED.values(), ids=PRICED)
def test_a_kernel_is_priced_and_marked_as_an_estimate(name, args, expected):
    assert figures(f"triton::triton_{name}", *args) == expected
    assert find(f"triton::triton_{name}").estimate


SQUARE, HEADS = bf16(8, 8), bf16(1, 2, 8, 8)
UNCOUNTED = {
    "no scalars": ("poi_fused_add_0", (X, X, None), "sizes of its loops"),
    "an outer product": ("poi_fused_mm_0", (bf16(6, 1), bf16(1, 10), X, 60), "matrix product"),
    "one with a bias": ("poi_fused_addmm_0", (bf16(10), bf16(6, 1), bf16(10, 1), X, 60), "matrix product"),
    "two products": ("red_fused_mm_0", (bf16(1, 10), X, X, bf16(6), bf16(6), 6, 10), "matrix product"),
    "a product or a norm": ("red_fused_mean_mm_mul_0", (X, bf16(10), bf16(6), 6, 10), "matrix product"),
    "attention": ("tem_fused_flex_attention_0", (HEADS,) * 4, "pairs"),
    "a nameless template": ("tem_fused_0", (HEADS,) * 4, "do not fix"),
    "sliced operands": ("tem_fused_mm_slice_0", (X, bf16(10, 7), bf16(6, 7)), "do not fix"),
    "a part of a buffer": ("tem_fused_mm_0", (bf16(6, 30), bf16(10, 7), bf16(6, 7)), "do not fix"),
    "a sum of products": ("tem_fused_add_mm_0", (SQUARE,) * 5, "do not fix"),
    "a gradient": ("tem_fused_convolution_backward_0", (HEADS,) * 3, "do not fix"),
    "another kernel": ("unk_fused_sum_0", (X, 6, 10), NO_RULE),
}


@pytest.mark.parametrize(("name", "args", "reason"), UNCOUNTED.values(), ids=UNCOUNTED)
def test_macs_are_never_guessed(name, args, reason):
    assert reason in charged(f"triton::triton_{name}", *args).uncounted


def test_a_template_counts_under_the_dtype_that_it_multiplies_in():
    scaled = charged("triton::triton_tem_fused__scaled_mm_0", fp8(6, 10), fp8(7, 10), f32(), f32(), bf16(6, 7))
    widened = charged("triton::triton_tem_fused__to_copy_mm_0", i8(7, 10), X, bf16(6, 7))

    assert (scaled.macs, scaled.dtype) == (420, "float8_e4m3fn")
    assert (widened.macs, widened.dtype) == (420, "bfloat16")


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("red_fused_addmm_relu_0", (bf16(6), bf16(1, 10), X, bf16(1, 6), 6, 10)),
        ("red_fused_addmm_0", (bf16(2, 10), X, bf16(2, 6), 12, 10)),
        ("poi_fused_bmm_0", (bf16(9, 1, 4), bf16(9, 4, 4), bf16(9, 1, 4), 36)),
        ("poi_fused_bmm_0", (bf16(9, 4, 4), bf16(9, 4, 4), bf16(9, 4, 4), 144)),
    ],
)
def test_a_product_that_is_written_out_never_has_zero_macs(name, args):
    assert "may hold a matrix product" in price(Call(f"triton::triton_{name}", args))[0].uncounted
