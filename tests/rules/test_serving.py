"""The operators of vLLM, SGLang and aiter."""

import pytest

from tests.rules.recorded import bf16, charged, f32, figures, fp8, i8, i32, i64, u8

X, W, Q = bf16(6, 10), bf16(10), fp8(6, 10)
KEYS, OUT = bf16(6, 2, 5), bf16(6, 7)
EXPERTS = (X, bf16(8, 14, 10), bf16(8, 10, 7), f32(6, 2), i32(6, 2))


def prefill(tokens, longest_query, longest_key, causal=True):
    tensors = (bf16(tokens, 4, 8), bf16(900, 2, 8), bf16(900, 2, 8), i32(3), i32(3), i32(50))
    return (*tensors, longest_query, longest_key, 0.0, 0.3, 0.0, False, causal, -1, -1)


PRICED = [
    ("_C::rms_norm", (X, X, W, 1e-5), (0, 4 * 60, 260)),
    ("aiter::rms_norm", (X, W, 1e-5), (0, 4 * 60, 260)),
    ("_C::fused_add_rms_norm", (X, X, W, 1e-5), (0, 5 * 60, 4 * 120 + 20)),
    ("aiter::add_rmsnorm", (X, X, X, X, W, 1e-5), (0, 5 * 60, 4 * 120 + 20)),
    ("_C::rms_norm_static_fp8_quant", (Q, X, W, f32(), 1e-5), (0, 8 * 60, 204)),
    ("_C::rms_norm_dynamic_per_token_quant", (Q, X, W, f32(6), 1e-5, None, X), (0, 11 * 60, 60 + 360 + 20 + 24)),
    ("sgl_kernel::silu_and_mul", (X, bf16(6, 20)), (0, 3 * 60, 360)),
    ("_C::gelu_tanh_and_mul", (X, bf16(6, 20)), (0, 6 * 60, 360)),
    ("_C::silu_and_mul_quant", (Q, bf16(6, 20), f32()), (0, 7 * 60, 304)),
    ("_C::gelu_new", (X, X), (0, 5 * 60, 240)),
    # 6 tokens with 4 + 1 heads, of which half is rotated.
    ("_C::rotary_embedding", (i64(6), bf16(6, 32), bf16(6, 8), 8, bf16(999, 4), True), (0, 3 * 120, 48 + 48 + 480)),
    ("_C::rotary_embedding", (i64(6), bf16(6, 32), None, 8, bf16(999, 8), True), (0, 3 * 192, 48 + 96 + 768)),
    ("sglang::store_cache", (X, X, bf16(999, 10), bf16(999, 10), i64(6), 20, 0), (0, 0, 48 + 480)),
    ("_C_cache_ops::reshape_and_cache_flash", (KEYS, KEYS, u8(99, 2, 5), u8(99, 2, 5), i64(4)), (0, 4 * 80, 272)),
    ("_C_cache_ops::concat_and_cache_mla", (X, bf16(6, 2), bf16(99, 16, 12), i64(6)), (0, 0, 48 + 4 * 72)),
    ("_C::static_scaled_fp8_quant", (Q, X, f32()), (0, 4 * 60, 184)),
    ("sgl_kernel::sgl_per_token_quant_fp8", (X, Q, f32(6)), (0, 6 * 60, 204)),
    ("_moe_C::topk_softmax", (f32(6, 3), i32(6, 3), i32(6, 3), f32(6, 8)), (0, (5 + 2) * 48, 4 * (54 + 48))),
    ("_moe_C::moe_sum", (bf16(6, 2, 10), X), (0, 120, 360)),
    ("_C::cutlass_scaled_mm", (OUT, Q, fp8(10, 7), f32(), f32(), bf16(7)), (420, 2 * 42, 84 + 130 + 8 + 14)),
    ("_C::cutlass_scaled_fp4_mm", (OUT, u8(6, 5), u8(7, 5), fp8(6), fp8(7), f32()), (420, 42, 84 + 65 + 17)),
    ("sgl_kernel::int8_scaled_mm", (i8(6, 10), i8(10, 7), f32(6), f32(7), 15, None), (420, 42, 130 + 52 + 84)),
    ("aiter::gemm_a8w8_ck", (Q, fp8(7, 10), f32(6), f32(7), OUT, None, 0), (420, 42, 130 + 52 + 84)),
    ("_C::awq_gemm", (X, i32(10, 2), bf16(1, 16), i32(1, 2), 8), (960, 320, 120 + 80 + 32 + 8 + 192)),
    ("_C::gptq_gemm", (bf16(6, 16), i32(2, 8), i32(1, 1), bf16(1, 8)), (768, 256, 192 + 64 + 4 + 16 + 96)),
    ("_C::marlin_gemm", (X, None, i32(1, 9), bf16(7), bf16(1, 7), 4, 6, 7, 10, True), (420, 42 + 140, 268)),
    ("_rocm_C::wvSplitK", (bf16(7, 10), X, None, 304), (420, 0, 344)),
    ("sgl_kernel::dsv3_router_gemm", (f32(6, 7), X, bf16(7, 10)), (420, 0, 428)),
    ("vllm::inplace_fused_experts", EXPERTS, (12 * 3 * 70, 12 * (3 * 7 + 20), 240 + 96 + 2 * 420)),
]


@pytest.mark.parametrize(("op", "args", "expected"), PRICED, ids=[op for op, *_ in PRICED])
def test_an_operator_costs_what_its_arithmetic_does(op, args, expected):
    assert figures(op, *args) == expected


def test_a_prefill_of_equal_sequences_reads_only_their_pages():
    macs, _, moved = figures("aiter::mha_batch_prefill", *prefill(10, 5, 5))

    assert macs == 2 * 4 * 5 * 5 * (8 + 8)
    assert moved == 2 * 10 * (4 + 2 + 2 + 4) * 8


def test_the_dtype_is_that_of_the_arithmetic_and_not_of_the_result():
    assert charged("_C::cutlass_scaled_mm", OUT, Q, fp8(10, 7), f32(), f32(), None).dtype == "float8_e4m3fn"
    assert charged("_C::static_scaled_fp8_quant", Q, X, f32()).dtype == "bfloat16"


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("aiter::mha_batch_prefill", prefill(9, 5, 5), "lengths"),
        ("aiter::mha_batch_prefill", prefill(10, 5, 7), "lengths"),
        ("aiter::mha_batch_prefill", prefill(10, 5, 5, causal=False), "lengths"),
        ("vllm::unified_attention_with_output", (KEYS,) * 4, "lengths"),
        ("vllm::inplace_fused_experts", (*EXPERTS, None, 32, i32(32)), "this rank's experts"),
        ("vllm::inplace_fused_experts", (X, i8(8, 14, 10), i8(8, 10, 7), *EXPERTS[3:]), "int8"),
        ("_C::silu_and_mul", (bf16(6, 20), X), "known release"),
        ("_C::marlin_gemm", (X, None, i32(1, 9), None, None, None), "known release"),
    ],
)
def test_what_the_arguments_leave_open_is_uncounted(op, args, reason):
    assert reason in charged(op, *args).uncounted


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("_C_custom_ar::all_reduce", (1, X, X, 0, 0)),
        ("aiter::reduce_scatter", (1, X, bf16(3, 10), u8(9999))),
        ("aiter::all_gather_unreg", (1, bf16(3, 10), u8(9999), X)),
    ],
)
def test_a_collectives_payload_is_the_whole_tensor(op, args):
    assert charged(op, *args).communicated_bytes == 120
