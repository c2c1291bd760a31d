"""What a weight-free run must not ask of this machine: a GPU's driver, or memory for indices."""

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.weight_free.known_values import Derivation

MOVES = [
    lambda x: x.cuda(),
    lambda x: x.cuda(0, non_blocking=True),
    lambda x: x.to("cuda"),
    lambda x: x.to(torch.device("cuda:0"), torch.float32),
    lambda x: x.to(device="cuda", non_blocking=True),
]


@pytest.mark.parametrize("move", MOVES)
def test_a_move_to_the_gpu_that_the_run_follows(move):
    layer = nn.Linear(4, 8)
    report = fw.count(lambda x: layer(move(x)), torch.ones(2, 4), weight_free=True, hardware="t4", backward=True)

    assert report.macs == 2 * (2 * 4 * 8)  # Forward, and the weight's gradient.
    assert layer.weight.device.type == "cpu" and "to" not in vars(torch.Tensor)


@pytest.mark.skipif(torch.cuda.is_available(), reason="A machine with a GPU can make the tensor.")
@pytest.mark.parametrize(("work", "hardware"), [(lambda x: x + torch.ones(4, device="cuda"), "t4"), (MOVES[0], None)])
def test_other_calls_for_a_gpu_get_a_cure(work, hardware):
    with pytest.raises(fw.InputError, match=r'asks for the device "cuda".*device=x\.device'):
        fw.count(work, torch.ones(4), weight_free=True, hardware=hardware)


def test_relative_positions_are_not_computed_to_check_them(monkeypatch):
    table, computed, run = nn.Embedding(32, 1), [0], Derivation.run

    def watched(derivation):
        computed.extend(size for *_, size in derivation.results)
        run(derivation)

    def bias(x):
        positions = torch.arange(len(x), device=x.device)
        return table((positions[:, None] - positions).abs().clamp(max=31))

    monkeypatch.setattr(Derivation, "run", watched)
    fw.count(bias, torch.ones(2048), weight_free=True)

    assert max(computed) < 2048**2
