"""Compiled code is timed as compiled, and stays compiled."""

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.timing.simulated import HARDWARE, Slow, seconds_of, wait

X = torch.ones(2, 4)


class Backend:
    """Its graphs take 100 seconds more than eager code, which tells the two apart."""

    def __init__(self):
        torch.compiler.reset()
        self.compilations = 0

    def __call__(self, graph, inputs):
        self.compilations += 1
        return lambda *args: (wait(100), graph(*args))[1]


def in_place(model, backend):
    model.compile(backend=backend)
    return model


def only_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend)
    return model


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Slow(1, 40), Slow(20, 5)

    def forward(self, x):
        return self.second(self.first(x))


WAYS = {
    "wrapped": lambda model, backend: torch.compile(model, backend=backend, fullgraph=True),
    "in place": in_place,
    "forward": only_forward,
    "function": lambda model, backend: torch.compile(lambda x: model(x), backend=backend),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_has_times_by_phase(simulated_time, way):
    backend, model = Backend(), Pair()
    eager = fw.count(model, X, backward=True)
    compiled = WAYS[way](model, backend)

    report = fw.profile(compiled, X, backward=True, repeats=2, hardware=HARDWARE)
    compiled(X)

    assert report.timing.breakdown == "phase"
    assert seconds_of(report.by_phase()) == {"forward": 121, "backward": 45}
    assert report.module("first").seconds is None
    assert report.module("first").flops == eager.module("first").flops
    assert backend.compilations == 1


@pytest.mark.parametrize("way", ["wrapped", "in place", "forward"])
def test_compiled_blocks_have_times_of_their_own(simulated_time, way):
    backend = Backend()
    model = nn.Sequential(WAYS[way](Pair(), backend), Slow(2, 3))
    model(X)

    report = fw.profile(model, X, backward=True, warmup=0, repeats=2, hardware=HARDWARE)

    assert report.timing.breakdown == "module"
    assert seconds_of(report.by_module(depth=1)) == {"0": 166, "1": 5}
    assert report.module("0.first").seconds is None
    assert backend.compilations == 1


def test_a_disabled_block_is_timed_as_eager_beside_a_compiled_twin(simulated_time):
    class Twins(nn.Module):
        def __init__(self):
            super().__init__()
            self.compiled, self.disabled = in_place(Pair(), Backend()), torch.compiler.disable(Pair())

        def forward(self, x):
            return self.compiled(x) + self.disabled(x)

    report = fw.profile(Twins(), X, repeats=2, hardware=HARDWARE)

    assert seconds_of(report.by_module(depth=1)) == {"compiled": 121, "disabled": 21}
