"""Views, factories, copies, gathers, scatters and embeddings."""

import pytest
import torch
import torch.nn.functional as F

from tests.rules.costs import F32, I64, backward_of, check, counted, ints, rand

X = rand(3, 5)
TABLE = rand(100, 8)
ROWS = ints(4, 9, 7)
MASK = torch.arange(100) < 6

# name: (operator, function, inputs, FLOPs, bytes)
CASES = {
    "view": ("view", lambda x: x.view(15), [X], 0, 0),
    "transpose": ("t", torch.t, [X], 0, 0),
    "expand": ("expand", lambda x: x.expand(7, 3, 5), [X], 0, 0),
    "empty": ("empty", lambda: torch.empty(3, 5), [], 0, 0),
    "empty_like": ("empty_like", torch.empty_like, [X], 0, 0),
    "zeros": ("zeros", lambda: torch.zeros(3, 5, dtype=torch.float64), [], 0, 15 * 8),
    "full": ("full", lambda: torch.full((3, 5), 7.0), [], 0, 15 * F32),
    "template is not read": ("ones_like", lambda x: torch.ones_like(x, dtype=torch.half), [X], 0, 15 * 2),
    "new_zeros": ("new_zeros", lambda x: x.new_zeros(7), [X], 0, 7 * F32),
    "arange": ("arange", lambda: torch.arange(3, 14, 2), [], 0, 6 * I64),
    "fill": ("fill_", lambda x: x.clone().fill_(3), [X], 0, 15 * F32),
    "random fill": ("normal_", lambda x: x.clone().normal_(), [X], 0, 15 * F32),
    "draws": ("bernoulli", torch.bernoulli, [X], 0, 2 * 15 * F32),
    "multinomial": ("multinomial", lambda x: torch.multinomial(x, 2), [X], 2 * 15, 15 * F32 + 6 * I64),
    "clone": ("clone", torch.clone, [X], 0, 2 * 15 * F32),
    "clone of an expanded tensor": ("clone", torch.clone, [X.expand(7, 3, 5)], 0, (15 + 7 * 15) * F32),
    "cast": ("_to_copy", lambda x: x.half(), [X], 0, 15 * (F32 + 2)),
    "destination is not read": ("copy_", lambda x: torch.empty(7, 3, 5).copy_(x), [X], 0, (15 + 7 * 15) * F32),
    "cat": ("cat", lambda x, y: torch.cat([x, y]), [X, rand(2, 5)], 0, 2 * 25 * F32),
    "repeat": ("repeat", lambda x: x.repeat(2, 3), [X], 0, (15 + 6 * 15) * F32),
    "pad": ("constant_pad_nd", lambda x: F.pad(x, (1, 2, 0, 1)), [X], 0, (15 + 4 * 8) * F32),
    "pad backward": (
        "reflection_pad1d_backward",
        backward_of(lambda x: F.pad(x, (1, 2), "reflect")),
        [X],
        24,
        (24 + 15) * F32,
    ),
    "slice backward": ("slice_backward", backward_of(lambda x: x[1:]), [X], 0, (10 + 15) * F32),
    "fold": ("col2im", lambda x: F.fold(x, (3, 4), 2), [rand(1, 8, 6)], 48, (48 + 2 * 12) * F32),
    "item": ("_local_scalar_dense", lambda x: x[0, 0].item(), [X], 0, F32),
    "embedding": ("embedding", F.embedding, [ROWS, TABLE], 0, 3 * I64 + 2 * 24 * F32),
    "a row is read once": ("embedding", F.embedding, [ints(0, 1, 0, 1), rand(2, 8)], 0, 4 * I64 + (16 + 32) * F32),
    "embedding backward": (
        "embedding_dense_backward",
        backward_of(F.embedding),
        [ROWS, TABLE],
        24,
        3 * I64 + (24 + 800) * F32,
    ),
    "index": ("index", lambda x, i: x[i], [TABLE, ROWS], 0, 3 * I64 + 2 * 24 * F32),
    "index columns": ("index", lambda x, i: x[:, i], [TABLE, ints(1, 2)], 0, 2 * I64 + 2 * 200 * F32),
    "index_select": ("index_select", lambda x, i: x.index_select(0, i), [TABLE, ROWS], 0, 3 * I64 + 2 * 24 * F32),
    "gather": ("gather", lambda x, i: x.gather(0, i), [TABLE, ROWS[None]], 0, 3 * I64 + 2 * 3 * F32),
    "scatter in place": (
        "scatter_",
        lambda x, i: x.clone().scatter_(0, i, x),
        [TABLE, ROWS[None]],
        0,
        3 * I64 + 2 * 3 * F32,
    ),
    "scatter into a copy": (
        "scatter",
        lambda x, i: x.scatter(0, i, x),
        [TABLE, ROWS[None]],
        0,
        3 * I64 + (3 + 1600) * F32,
    ),
    "scatter_add": (
        "scatter_add_",
        lambda x, i: x.clone().scatter_add_(0, i, x),
        [TABLE, ROWS[None]],
        3,
        3 * I64 + 3 * 3 * F32,
    ),
    "index_add": (
        "index_add_",
        lambda x, i: x.clone().index_add_(0, i, x[:3], alpha=3),
        [TABLE, ROWS],
        2 * 24,
        3 * I64 + 3 * 24 * F32,
    ),
    "index_copy": (
        "index_copy_",
        lambda x, i: x.clone().index_copy_(0, i, x[:3]),
        [TABLE, ROWS],
        0,
        3 * I64 + 2 * 24 * F32,
    ),
    "index_put broadcasts": (
        "index_put_",
        lambda x, i: x.clone().index_put_((i,), x[0]),
        [TABLE, ROWS],
        0,
        3 * I64 + (8 + 24) * F32,
    ),
    "index_put under a mask": (
        "index_put_",
        lambda x, m: x.clone().index_put_((m,), x[:6], True),
        [TABLE, MASK],
        48,
        100 + 3 * 48 * F32,
    ),
}

# The size of the result is a value, which a trace does not have.
LIVE_BYTES = {
    "mask": ("index", lambda x, m: x[m], [TABLE, MASK], 0, 100 + 2 * 48 * F32),
    "nonzero": ("nonzero", torch.nonzero, [MASK], 100, 100 + 6 * I64),
    "copy of a view": ("slice_copy", lambda x: torch.slice_copy(x, 0, 0, 2), [TABLE], 0, 2 * 16 * F32),
    "to sparse": ("_to_sparse", lambda x: x.to_sparse(), [torch.eye(5)], 0, (25 + 5) * F32),
    "to dense": ("_to_dense", lambda x: x.to_dense(), [torch.eye(5).to_sparse()], 0, (5 + 25) * F32),
}


@pytest.mark.parametrize("name", CASES)
def test_cost(name):
    check(*CASES[name])


@pytest.mark.parametrize("name", LIVE_BYTES)
def test_cost_where_values_decide_the_size(name):
    check(*LIVE_BYTES[name], bytes_in_trace=False)


def test_embedding_bag_adds_and_reads_only_the_rows_it_takes():
    def bag(indices, table, weights):
        return F.embedding_bag(indices, table, ints(0, 2), mode="sum", per_sample_weights=weights)

    forward = counted("_embedding_bag", backward_of(bag), ROWS, TABLE, rand(3))
    backward = counted("_embedding_bag_backward", backward_of(bag), ROWS, TABLE, rand(3))

    assert forward.flops == backward.flops == 2 * 3 * 8
    assert (24 + 16) * F32 < forward.bytes < TABLE.nbytes < backward.bytes
