"""Times inside code that Inductor has compiled. Its kernels take a known time on a simulated clock."""

import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.select_algorithm import extern_kernels

import flopwatch as fw
from flopwatch.advice.step import Step
from flopwatch.timing.compiled import KernelTimer
from tests.timing.scripts import SETUP, notes
from tests.timing.simulated import HARDWARE, Slow, Time, seconds_of, wait

X = torch.ones(2, 4)


class Chain(nn.Module):
    """Only library calls, so no C++ is compiled. They all have the same shapes."""

    def __init__(self, *seconds):
        super().__init__()
        self.layers = nn.ModuleList(Spend(*pair) for pair in seconds)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Spend(Slow):
    def __init__(self, forward, backward):
        super().__init__(forward, backward)
        self.weight = nn.Parameter(torch.eye(4))

    def forward(self, x):
        return torch.ops.timing_test.spend(x @ self.weight, self.forward_seconds, self.backward_seconds)


def chain():
    return Chain((1, 40), (20, 5), (300, 600))


def by_place(report):
    return {phase: seconds_of(part.by_module()) for phase, part in report.by_phase().items() if part.seconds}


CHAIN = {
    "forward": {"layers.0": 1, "layers.1": 20, "layers.2": 300},
    "backward": {"layers.0": 40, "layers.1": 5, "layers.2": 600},
}


def profile(model, x=X, **options):
    return fw.profile(model, x, repeats=2, hardware=HARDWARE, **options)


def wrappers():
    return [module for module in PyCodeCache.modules if hasattr(module, "call")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_each_call_goes_to_its_module_also_from_the_cache(simulated_time):
    first = profile(torch.compile(chain()), backward=True)
    torch.compiler.reset()
    hits = counters["inductor"]["fxgraph_cache_hit"]
    model = torch.compile(chain())
    model(X).sum().backward()
    assert counters["inductor"]["fxgraph_cache_hit"] > hits
    graphs, code = counters["stats"]["unique_graphs"], [module.call.__code__ for module in wrappers()]

    cached = profile(model, backward=True, warmup=0)
    model(X).sum().backward()

    assert by_place(first) == by_place(cached) == CHAIN
    assert (cached.seconds, cached.timing.breakdown) == (pytest.approx(966), "module")
    # The first layer's input needs no gradient.
    kernels = [(each.name, each.calls, round(each.seconds)) for each in cached.compilation.kernels]
    assert kernels == [("spend", 6, 966), ("mm", 3 + 5, 0)]
    assert cached.roofline().ranking(1)[0][:3] == ("layers.2", "", "backward")
    assert counters["stats"]["unique_graphs"] == graphs
    assert all(module.call.__code__ is before for module, before in zip(wrappers(), code, strict=True))
    assert sys.getprofile() is None


def test_a_device_s_clock_serves_too(accelerator):
    assert by_place(profile(torch.compile(chain()), backward=True)) == CHAIN


def test_blocks_that_share_one_graph_keep_their_own_names(simulated_time):
    model = nn.Sequential(torch.compile(chain()), Slow(7), torch.compile(chain()))

    report = profile(model)

    inside = {f"{block}.{path}": seconds for block in "02" for path, seconds in CHAIN["forward"].items()}
    assert by_place(report) == {"forward": {**inside, "1": 7}}


@torch.no_grad()
def test_a_fused_kernel_is_shared_by_bytes(simulated_time, monkeypatch):
    class Gate(nn.Module):
        def forward(self, x):
            return x.sin() * x

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)
            self.act, self.gate = nn.ReLU(), Gate()

        def forward(self, x):
            return self.down(self.gate(self.act(self.up(x))))

    def slow(owner, name, seconds):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: (wait(seconds(*args)), plain(*args, **kwargs))[1])

    model = torch.compile(Net())
    model(X)
    slow(extern_kernels, "mm", lambda left, right: right.shape[1])
    for module in wrappers():
        for name in [name for name in vars(module) if name.startswith("cpp_fused")]:
            slow(module, name, lambda *_: 70)

    report = profile(model)

    # relu and sin each read one tensor and write one, and the product reads two.
    assert by_place(report) == {"forward": {"up": 8, "act": 20, "gate": 50, "down": 4}}
    assert "shared among its modules by the bytes" in report.timing.method


SCRIPT = """
from tests.timing.test_inductor import X, chain
from tests.timing.simulated import Time
model = chain()
optimizer = torch.optim.SGD(model.parameters(), lr=0)
forward = torch.compile({})
for step in range({}):
    forward(X).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize("compiled", ["model", "lambda x: model(x)"])
def test_run_times_the_step_and_then_its_kernels(run, simulated_time, compiled):
    _, report = run(SETUP, SCRIPT.format(compiled, 5))

    assert by_place(report) == CHAIN
    assert report.timing.method.startswith("Step 3,")
    assert "kernels were timed in step 4" in report.timing.method
    assert report.run.compiled == ("",)


def test_clocks_at_kernels_are_not_in_the_step_s_time(run, simulated_time, monkeypatch):
    plain = KernelTimer._launch
    monkeypatch.setattr(KernelTimer, "_launch", lambda *args, **kwargs: (wait(9), plain(*args, **kwargs))[1])
    monkeypatch.setattr(Time, "now", 0.0)

    _, report = run(SETUP, SCRIPT.format("model", 5))

    assert report.seconds == pytest.approx(966)


def test_a_script_that_ends_too_soon_has_times_by_phase(run, simulated_time):
    _, report = run(SETUP, SCRIPT.format("model", 3))

    assert (report.timing.breakdown, seconds_of(report.by_phase())) == ("phase", {"forward": 321, "backward": 645})
    assert "one more step" in notes(report)


@torch.no_grad()
def test_a_wrapper_whose_source_is_gone_has_times_by_phase(simulated_time, monkeypatch):
    model = torch.compile(Chain((2, 3)))
    model(X)
    monkeypatch.setattr(wrappers()[-1], "__file__", "gone.py")

    report = profile(model)

    assert (report.timing.breakdown, report.seconds) == ("phase", pytest.approx(2))
    assert "no kernel was seen" in notes(report)


def test_advice_gives_each_module_s_work_that_module_s_time(simulated_time):
    report = profile(torch.compile(chain()), backward=True)

    work = Step(report, HARDWARE).work

    for phase, places in CHAIN.items():
        inside = [each.seconds for each in work if each.pattern and each.row.phase == phase]
        assert sum(inside) == pytest.approx(sum(places.values()))
