import pytest
import torch
from torch.ao.nn import quantized

from tests.rules.costs import F32, I64, check, counted, ints, rand

pytestmark = pytest.mark.filterwarnings("ignore:.*quantize.*deprecated")
ops = torch.ops.quantized


def quantize(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)


# name: (operator, function of a quantized tensor of 2 x 3 x 4 x 6 = 144 elements, FLOPs, bytes)
CASES = {
    "dequantize": ("dequantize", torch.dequantize, 2 * 144, 144 * (1 + F32)),
    "quantize": ("quantize_per_tensor", lambda q: quantize(q.dequantize()), 4 * 144, 144 * (F32 + 1)),
    "add and relu": ("quantized::add_relu", lambda q: ops.add_relu(q, q, 0.1, 0), 2 * 144, 3 * 144),
    "cat": ("quantized::cat", lambda q: ops.cat([q, q], 0, 0.1, 0), 0, 4 * 144),
    "hardswish": ("quantized::hardswish", lambda q: ops.hardswish(q, 0.1, 0), 4 * 144, 2 * 144),
    "max pool": ("quantized_max_pool2d", lambda q: torch.max_pool2d(q, 2), 36 * 4, 144 + 36),
    "batch norm": (
        "quantized::batch_norm2d_relu",
        lambda q: ops.batch_norm2d_relu(q, *rand(4, 3), 1e-5, 0.1, 0),
        5 * 144,
        2 * 144 + 12 * F32,
    ),
    "layer norm": (
        "quantized::layer_norm",
        lambda q: ops.layer_norm(q, [6], *rand(2, 6), 1e-5, 0.1, 0),
        7 * 144,
        2 * 144 + 12 * F32,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_cost(name):
    op, function, flops, moved = CASES[name]

    check(op, function, [quantize(rand(2, 3, 4, 6))], flops, moved)


def test_fake_quantization():
    report = counted(
        "_fake_quantize_learnable_per_tensor_affine",
        torch._fake_quantize_learnable_per_tensor_affine,
        rand(3, 5),
        torch.ones(1),
        torch.zeros(1),
        0,
        255,
    )

    assert report.flops == 6 * 15


def test_a_quantized_embedding_reads_only_the_rows_it_takes():
    report = counted("quantized::embedding_byte", quantized.Embedding(100, 8), ints(4, 9, 7))

    assert (report.flops, report.bytes) == (2 * 24, 3 * I64 + 24 + 24 * F32)
