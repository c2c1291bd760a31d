"""FBGEMM's tables, sparse features and jagged tensors."""

import pytest

from tests.rules.recorded import charged, f32, figures, i32, i64, u8

LOOKUP = "split_embedding_codegen_lookup_rowwise_adagrad_function"
INDEX_BYTES = 8 * (30 + 7)


def lookup(total_width, widest, pooling=0, weights=None, rows=1000):
    """Two tables of 8,000 numbers in all, and 30 indices in 2 x 3 bags."""
    tables = (f32(0), f32(8000), f32(0), f32(0, 0), i32(2), i64(2), i32(3), total_width, widest, i64(3), None)
    return (*tables, i64(30), i64(7), pooling, weights, None, i32(0), None, None, None, f32(rows), f32(0))


FEATURES = (i32(4, 5), i64(50))
PRICED = [
    (LOOKUP, lookup(16, 8), (30 * 8, INDEX_BYTES + 30 * 8 * 4 + 6 * 8 * 2)),
    (LOOKUP, lookup(None, None, None), (30 * 8, INDEX_BYTES + 30 * 8 * 4 + 6 * 8 * 2)),
    (LOOKUP, lookup(16, 12), (30 * 8, INDEX_BYTES + 30 * 4 * 4 + 6 * 8 * 2)),
    (LOOKUP, lookup(16, 8, weights=f32(30)), (2 * 30 * 8, INDEX_BYTES + 120 + 30 * 8 * 4 + 6 * 8 * 2)),
    (LOOKUP, lookup(16, 8, pooling=2), (0, INDEX_BYTES + 30 * 8 * (4 + 2))),
    (
        "dense_embedding_codegen_lookup_function",
        (f32(80), i64(2), i32(3), 16, 8, i64(3), 4, i64(30), i64(7), 0, None),
        (30 * 8, INDEX_BYTES + 80 * 4 + 6 * 8 * 2),
    ),
    ("bounds_check_indices", (i64(2), i64(30), i64(7), 1, i64(1), f32(30)), (2 * 37, INDEX_BYTES + 16)),
    ("asynchronous_complete_cumsum", (i32(9),), (9, 4 * (9 + 10))),
    ("permute_sparse_features", (i32(4), *FEATURES, f32(50)), (0, 16 + 2 * (80 + 50 * 12))),
    ("permute_2D_sparse_data", (i32(2), *FEATURES, None, 20), (0, 8 + 2 * (40 + 20 * 8))),
    ("permute_pooled_embs", (f32(6, 10), i64(3), i64(2), i64(3), i64(2)), (0, 480 + 80)),
    ("FP8RowwiseQuantizedToFloat", (u8(6, 24), True, 0), (2 * 96, 144 + 4 * 96)),
    ("FP8RowwiseQuantizedToFloat", (u8(6, 24), True, 5), (2 * 96, 144 + 2 * 96)),
    ("jagged_2d_to_dense", (f32(7, 4), i64(4), 5), (0, 112 + 32 + 3 * 5 * 16)),
    ("jagged_to_padded_dense", (f32(70, 4), (i64(4),), (5,), 0.0), (0, 32 + 2 * 3 * 5 * 16)),
    ("dense_to_jagged", (f32(3, 5, 4), (i64(4),), 7), (0, 32 + 2 * 112)),
    ("jagged_dense_elementwise_mul", (f32(7, 4), (i64(4),), f32(3, 5, 4)), (28, 3 * 112)),
]


@pytest.mark.parametrize(("op", "args", "expected"), PRICED, ids=[op for op, *_ in PRICED])
def test_an_operator_has_no_macs_and_touches_only_what_it_takes(op, args, expected):
    assert figures(f"fbgemm::{op}", *args) == (0, *expected)


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        (LOOKUP, lookup(None, None, rows=900), "width"),
        ("split_embedding_codegen_lookup_sgd_function", lookup(None, None), "width"),
        ("permute_2D_sparse_data", (i32(2), *FEATURES, None, None), "how many values"),
        ("dense_to_jagged", (f32(3, 5, 4), (i64(4),), None), "total_L"),
    ],
)
def test_a_size_that_is_not_recorded_is_not_guessed(op, args, reason):
    assert reason in charged(f"fbgemm::{op}", *args).uncounted
