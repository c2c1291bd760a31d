"""Pointwise operators, reductions, scans, ordering and optimizers."""

import pytest
import torch
import torch.nn.functional as F

import flopwatch as fw
from tests.rules.costs import F32, I64, backward_of, check, counted, rand

X = rand(3, 5)
WIDE = rand(3, 16)
LIST = [rand(3, 5), rand(7)]

# name: (operator, function, inputs, FLOPs, bytes)
CASES = {
    "add": ("add", torch.add, [X, X], 15, 3 * 15 * F32),
    "broadcast": ("mul", torch.mul, [rand(3, 1), rand(7, 1, 5)], 105, (3 + 35 + 105) * F32),
    "empty broadcast": ("mul", torch.mul, [rand(0, 1), rand(5)], 0, 5 * F32),
    "number": ("mul", lambda x: x * 3, [X], 15, 2 * 15 * F32),
    "number first": ("pow", lambda x: torch.pow(2, x), [X], 15, 2 * 15 * F32),
    "promotion": ("add", torch.add, [X.half(), X.long()], 15, 15 * (2 + I64 + 2)),
    "in place": ("add_", lambda x, y: x.clone().add_(y), [X, rand(5)], 15, (15 + 5 + 15) * F32),
    "alpha": ("add", lambda x: torch.add(x, x, alpha=0.1), [X], 2 * 15, 3 * 15 * F32),
    "addcmul": ("addcmul", lambda x: torch.addcmul(x, x, x, value=0.1), [X], 3 * 15, 4 * 15 * F32),
    "transcendental": ("exp", torch.exp, [X], 15, 2 * 15 * F32),
    "comparison": ("gt", lambda x: x > 0.3, [X], 15, 15 * (F32 + 1)),
    "where": ("where", torch.where, [X > 0.5, X, X], 15, 15 * (1 + 3 * F32)),
    "relu": ("relu", F.relu, [X], 15, 2 * 15 * F32),
    "relu backward": ("threshold_backward", backward_of(F.relu), [X], 15, 3 * 15 * F32),
    "gelu": ("gelu", F.gelu, [X], 5 * 15, 2 * 15 * F32),
    "silu in place": ("silu_", lambda x: F.silu(x.clone(), inplace=True), [X], 2 * 15, 2 * 15 * F32),
    "tanh backward": ("tanh_backward", backward_of(torch.tanh), [X], 3 * 15, 3 * 15 * F32),
    "glu": ("glu", F.glu, [WIDE], 2 * 24, (48 + 24) * F32),
    "dropout": ("native_dropout", lambda x: torch.native_dropout(x, 0.5, True), [X], 2 * 15, 15 * (2 * F32 + 1)),
    "cross": ("linalg_cross", torch.linalg.cross, [rand(5, 3), rand(1, 3)], 5 * 9, (15 + 3 + 15) * F32),
    "foreach": ("_foreach_sqrt", torch._foreach_sqrt, [LIST], 22, 2 * 22 * F32),
    "foreach in place": (
        "_foreach_add_",
        lambda a: torch._foreach_add_(torch._foreach_neg(a), a, alpha=3),
        [LIST],
        2 * 22,
        3 * 22 * F32,
    ),
    "foreach, number first": ("_foreach_pow", lambda a: torch._foreach_pow(2, a), [LIST], 22, 2 * 22 * F32),
    "foreach norm": ("_foreach_norm", torch._foreach_norm, [LIST], 2 * 22, (22 + 2) * F32),
    "sum": ("sum", torch.sum, [X], 15, 16 * F32),
    "sum in a wider dtype": ("sum", lambda x: x.sum(0, dtype=torch.float64), [X], 15, 15 * F32 + 5 * 8),
    "sum of booleans": ("sum", torch.sum, [X > 0.5], 15, 15 + I64),
    "mean of columns": ("mean", lambda x: x.mean(0), [X], 15, (15 + 5) * F32),
    "max": ("max", torch.max, [X], 15, 16 * F32),
    "max of rows": ("max", lambda x: x.max(-1), [X], 15, 15 * F32 + 3 * (F32 + I64)),
    "argmax": ("argmax", lambda x: x.argmax(1), [X], 15, 15 * F32 + 3 * I64),
    "variance": ("var_mean", lambda x: torch.var_mean(x, 1), [X], 3 * 15, (15 + 2 * 3) * F32),
    "norm": ("linalg_vector_norm", lambda x: x.norm(dim=1), [X], 2 * 15, (15 + 3) * F32),
    "trace": ("trace", torch.trace, [X], 3, (3 + 1) * F32),
    "cumsum": ("cumsum", lambda x: x.cumsum(1), [X], 15, 2 * 15 * F32),
    "cummax": ("cummax", lambda x: x.cummax(1), [X], 15, 15 * (2 * F32 + I64)),
    "sort": ("sort", torch.sort, [WIDE], 48 * 4, 48 * (2 * F32 + I64)),
    "stable sort of columns": ("sort", lambda x: x.sort(dim=0, stable=True), [WIDE], 48 * 2, 48 * (2 * F32 + I64)),
    "topk": ("topk", lambda x: x.topk(3), [WIDE], 48 * 2, 48 * F32 + 9 * (F32 + I64)),
    "median": ("median", lambda x: x.median(1), [X], 2 * 15, 15 * F32 + 3 * (F32 + I64)),
    "search": ("searchsorted", torch.searchsorted, [torch.arange(7.0), X], 15 * 3, (7 + 15) * F32 + 15 * I64),
    "bucketize": ("bucketize", torch.bucketize, [X, torch.arange(7.0)], 15 * 3, (7 + 15) * F32 + 15 * I64),
}


@pytest.mark.parametrize("name", CASES)
def test_cost(name):
    check(*CASES[name])


def test_only_the_stored_elements_of_a_sparse_tensor_count():
    sparse = torch.eye(50).to_sparse()

    assert counted("mul", lambda: sparse * 3).flops == 50
    assert counted("sum", sparse.sum).flops == 50
    update = counted("add_", torch.zeros(50, 50).add_, sparse)
    assert (update.flops, update.bytes) == (50, 3 * 50 * F32)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_has_no_padding_to_count():
    nested = torch.nested.nested_tensor([rand(2, 4), rand(7, 4)])

    assert counted("gelu", F.gelu, nested).flops == 5 * 9 * 4
    assert counted("native_layer_norm", F.layer_norm, nested, (4,), rand(4), rand(4)).flops == 7 * 9 * 4


def second_step(optimizer_class, **options):
    parameters = [torch.nn.Parameter(each.clone()) for each in LIST]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = optimizer_class(parameters, lr=0.1, **options)
    optimizer.step()
    with fw.Counter() as counter:
        optimizer.step()
    return counter.report


# name: (optimizer, options, FLOPs per parameter, tensors of each parameter's size read and written, step counters)
FUSED = {
    "_fused_adamw_": (torch.optim.AdamW, {}, 14, 4 + 3, 2),
    "_fused_adam_": (torch.optim.Adam, {"amsgrad": True}, 14, 5 + 4, 2),
    "_fused_sgd_": (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, 6, 3 + 2, 0),
    "_fused_adagrad_": (torch.optim.Adagrad, {}, 7, 3 + 2, 2),
}


@pytest.mark.parametrize("op", FUSED)
def test_fused_optimizer(op):
    optimizer_class, options, flops, passes, counters = FUSED[op]

    step = second_step(optimizer_class, fused=True, **options).op(f"aten::{op}")

    assert (step.flops, step.bytes) == (flops * 22, (passes * 22 + counters) * F32)


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("op", FUSED)
def test_an_unfused_step_has_the_flops_of_the_fused_one(op, foreach):
    optimizer_class, options, flops, _, _ = FUSED[op]

    step = second_step(optimizer_class, foreach=foreach, **options)

    # What is left over is a FLOP or two for each tensor's step counter.
    assert 0 <= step.flops - flops * 22 <= 2 * len(LIST)


def test_loss_scaling():
    gradients = [each.clone() for each in LIST]
    op = "_amp_foreach_non_finite_check_and_unscale_"

    check(op, getattr(torch, op), [gradients, torch.zeros(1), torch.ones(1)], 2 * 22, (2 * 22 + 2) * F32)
