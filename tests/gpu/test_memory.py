"""The peak of a training step, against the allocator's."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from tests.capture.closed_forms import Fn
from tests.gpu.checks import peak_growth

WAYS = {
    "plain": lambda m, x: m.layers(x),
    "checkpointed": lambda m, x: checkpoint(
        m.layers[1], checkpoint(m.layers[0], x, use_reentrant=False), use_reentrant=False
    ),
    "autocast": lambda m, x: torch.autocast(x.device.type)(m.layers)(x).float(),
}


def peaks(way, device, *, batch=8, dropout=0.0, weight_free=False, **settings):
    """By flopwatch, and by the allocator."""
    width, length = (128, 64) if device == "cpu" else (1024, 512)
    layers = (nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout, batch_first=True) for _ in range(2))
    model = Fn(WAYS[way], layers=nn.Sequential(*layers)).to(device)
    optimizer, x = torch.optim.AdamW(model.parameters(), **settings), torch.randn(batch, length, width, device=device)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # Makes the optimizer's state, and cuBLAS's lasting workspaces.
    lasting = 3 * sum(weight.nbytes for weight in model.parameters()) + x.nbytes
    report = fw.count(model, x, optimizer=optimizer, memory=True, weight_free=weight_free)
    return report.peak_bytes, lasting + peak_growth(step, device)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("way", WAYS)
def test_a_peak_of_activations(way, dropout, device):
    counted, allocated = peaks(way, device, dropout=dropout)

    assert counted == pytest.approx(allocated, rel=0.05)


@pytest.mark.parametrize("settings", [{}, {"foreach": True}, {"foreach": False}, {"fused": True}], ids=str)
def test_a_peak_in_the_optimizer(settings, device):
    counted, allocated = peaks("plain", device, batch=1, **settings)

    assert counted == pytest.approx(allocated, rel=0.05)


def test_a_weight_free_peak(device):
    counted, allocated = peaks("plain", device, weight_free=True, foreach=True)

    assert counted == pytest.approx(allocated, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_weight_free_run_follows_this_gpu(precision):
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True)
    model = nn.Sequential(layer, nn.RMSNorm(1024), nn.BatchNorm1d(512)).cuda()
    x, options = torch.randn(8, 512, 1024, device="cuda"), {"optimizer": "adamw", "precision": precision}

    real, free = (fw.count(model, x, hardware="cuda", weight_free=each, **options) for each in (False, True))

    assert {(row.op, row.dtype) for row in free.rows if row.flops} == {
        (row.op, row.dtype) for row in real.rows if row.flops
    }
    assert free.peak_bytes == pytest.approx(real.peak_bytes, rel=0.03)
