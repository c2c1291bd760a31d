import copy
import importlib
import re
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.compat import deepspeed as ours
from flopwatch.compat.deepspeed import FlopsProfiler, get_model_profile
from tests.compat import models
from tests.compat.checks import assert_has_the_same_methods, assert_takes_the_same_arguments, leaving_nothing, summary
from tests.compat.models import Calls, mlp

FORMATTERS = [f"{kind}_to_string" for kind in ("number", "macs", "flops", "bytes", "duration", "params")]


def figures(model, inputs, tool=ours, **options):
    return tool.get_model_profile(model, args=list(inputs), print_profile=False, as_string=False, warm_up=0, **options)


def test_every_name_takes_the_same_arguments(real_deepspeed):
    assert_has_the_same_methods(FlopsProfiler, real_deepspeed.FlopsProfiler)
    submodule = importlib.import_module("flopwatch.compat.deepspeed.profiler")
    for name in [*FORMATTERS, "get_model_profile", "get_module_flops", "get_module_macs", "get_module_duration"]:
        assert_takes_the_same_arguments(getattr(ours, name), getattr(real_deepspeed, name))
        assert getattr(submodule, name) is getattr(ours, name)


@pytest.mark.parametrize("name", FORMATTERS)
def test_formatters_match(real_deepspeed, name):
    for value in (0, 3e-7, 0.0012, 1, 12, 999.999, 1000, 1500, 2048, 11_689_512, 7e9, 1.5e12, 2e15):
        for options in ((), ("M",), ("B",), ("u", 0), (None, 4)):
            assert getattr(ours, name)(value, *options) == getattr(real_deepspeed, name)(value, *options)


@pytest.mark.parametrize("name", models.STANDARD)
def test_agrees_where_the_original_is_right(real_deepspeed, name):
    mine, theirs = (figures(*models.standard(name), tool) for tool in (ours, real_deepspeed))

    assert list(map(type, mine)) == list(map(type, theirs))
    assert mine[1:] == theirs[1:]
    assert mine[0] == pytest.approx(theirs[0], rel=0.005)


def test_each_layer_has_the_original_weight(real_deepspeed):
    others = {"group norm": nn.GroupNorm(2, 4), "sum": Calls(lambda _, x: torch.add(x, x[0]))}
    for name, layer in (models.one_of_each_layer() | others).items():
        mine, theirs = (figures(layer, [torch.ones(2, 4, 8, 8)], tool) for tool in (ours, real_deepspeed))
        assert mine == theirs, name


def test_published_resnet18_figures():
    model, _ = models.standard("resnet18")
    flops = 2 * models.RESNET_MACS + 2 * models.BATCH_NORM + models.RELU + models.MAX_POOL + models.AVERAGE_POOL

    assert figures(model, (), input_shape=(1, 3, 224, 224)) == (flops, models.RESNET_MACS, models.RESNET_PARAMS)
    assert get_model_profile(model, (1, 3, 224, 224), print_profile=False) == ("3.64 G", "1.81 GMACs", "11.69 M")


def test_lenet5():
    model = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(16, 120, 5), nn.Tanh(), nn.Flatten(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, 10)),
        nn.Softmax(1),
    )

    flops, macs, params = figures(model, (), input_shape=(1024, 1, 32, 32))

    assert (macs, params) == (426_516_480, 61_706)
    assert flops == pytest.approx(866_076_672, rel=0.005)


@pytest.mark.parametrize("name", models.HARD)
def test_closed_forms(name):
    model, inputs, macs = models.HARD[name]()

    assert figures(model, inputs)[1:] == (macs, models.distinct_parameters(model))


def test_fused_encoder_layer_costs_what_its_parts_do():
    layer, x = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), torch.ones(2, 5, 16)
    macs = 2 * 5 * (4 * 16 * 16 + 2 * 5 * 16 + 2 * 16 * 24)
    norms, residuals, activation = 2 * 5 * x.numel(), 2 * x.numel(), 2 * 5 * 24

    with torch.no_grad():
        assert figures(layer, [x])[:2] == (2 * macs + norms + residuals + activation, macs)


def test_printout_has_the_original_layout(real_deepspeed, capsys):
    def layout(tool):
        model, inputs = mlp()
        capsys.readouterr()
        tool.get_model_profile(model, args=inputs, module_depth=2, top_modules=2)
        text = re.sub(r"[\d.]+ [mu]?s\b|[\d.]+ \w?FLOPS|[\d.]+% latency", "time", capsys.readouterr().out)
        lines = [
            line.rstrip() for line in text.splitlines() if re.match(r"--|Profile|Top|depth|params [po]|fwd|[ S)]", line)
        ]
        return [line for line in lines if not re.match(r"params of model|    fwd latency|fwd latency \(|fwd,", line)]

    assert layout(ours) == layout(real_deepspeed)
    assert len(layout(ours)) > 20


def test_attributes_are_live_and_match_the_original(real_deepspeed):
    def attributes(tool):
        model, inputs = mlp()
        model.register_forward_hook(lambda module, *_: setattr(module, "__flops__", module.__flops__ + 1000))
        profiler = tool.FlopsProfiler(model)
        profiler.start_profile()
        model(*inputs), model(*inputs)
        names = ("__flops__", "__macs__", "__params__", "__expert_params__", "__model_expert_params__")
        found = [
            [getattr(module, name) for name in names] + [tool.get_module_macs(module)] for module in model.modules()
        ]
        found += [profiler.get_total_flops(), type(profiler.get_total_duration()), profiler.get_total_params(True)]
        profiler.end_profile()
        return found

    assert attributes(ours) == attributes(real_deepspeed)


def test_duration_is_that_of_the_forward_passes():
    model = nn.Sequential(nn.Identity(), Calls(lambda _, x: time.sleep(0.02) or x))
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    start = time.perf_counter()
    model(torch.ones(1))
    elapsed = time.perf_counter() - start
    time.sleep(0.05)
    profiler.stop_profile()

    assert 0.019 < ours.get_module_duration(model[1]) <= profiler.get_total_duration() <= elapsed
    profiler.end_profile()


def test_a_training_step(capsys):
    block = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model = Calls(lambda self, x: checkpoint(self.block, x, use_reentrant=True), block=block)
    twin, x = copy.deepcopy(model), torch.ones(4, 8, requires_grad=True)
    profiler, layer = FlopsProfiler(model, recompute_fwd_factor=7.0), 4 * 8 * 8

    def train(model):
        F.softmax(model(x) @ torch.eye(8, 3), 1)[0, 0].backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    train(twin)
    profiler.start_profile()
    train(model)
    profiler.print_model_profile()
    profiler.end_profile()

    lines = summary(capsys.readouterr().out)
    assert (profiler.macs, profiler.flops, profiler.params) == (2 * layer, 4 * layer, 2 * 8 * 8)
    assert lines["bwd MACs per GPU"] == ours.macs_to_string((2 + 4) * layer)
    assert lines["recomputed flops, which are part of bwd flops"] == ours.number_to_string(4 * layer)
    assert lines["fwd MACs outside calls of the model, not in the figures above"] == f"{4 * 8 * 3} MACs"
    assert lines["step latency"] != "0 s"
    assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_ignored_classes_are_dropped_with_their_submodules():
    model, inputs = mlp()
    assert figures(model, inputs, ignore_modules=[nn.ReLU]) == (2 * 96, 96, 58)
    assert figures(Calls(lambda self, x: self.body(x) @ x, body=model), inputs, ignore_modules=[nn.Sequential])[1] == 16
    with pytest.raises(fw.InputError, match="list of classes"):
        figures(model, inputs, ignore_modules=[model[0]])


def test_generate_and_keyword_arguments():
    model = Calls(lambda self, x: self.layer(x), layer=nn.Linear(4, 4))
    model.generate = lambda x, steps: [model(x) for _ in range(steps)]

    assert figures(model, [torch.ones(4)], kwargs={"steps": 3}, mode="generate")[1] == 3 * 16
    assert not model.training


@pytest.mark.parametrize("options", [{}, {"input_shape": [2, 4]}, {"input_shape": (2, 4), "mode": "train"}])
def test_bad_arguments_are_assertion_errors(options):
    with pytest.raises(AssertionError, match=r"input|mode"):
        get_model_profile(mlp()[0], **options)


def test_output_file(tmp_path, capsys):
    path = tmp_path / "new" / "profile.txt"

    get_model_profile(mlp()[0], (2, 4), output_file=str(path), detailed=False)

    assert capsys.readouterr().out == ""
    assert summary(path.read_text())["params of model = params per GPU * mp_size"] == "58"
    assert "depth 2:" in path.read_text()
    assert "Detailed" not in path.read_text()
    with pytest.raises(fw.InputError, match="Cannot write"):
        get_model_profile(mlp()[0], (2, 4), output_file=path / "below a file")


def test_expert_parameters(capsys):
    model, inputs = mlp()
    model[0].weight.group_name = "ep_size_4"

    assert get_model_profile(model, args=inputs)[2] == "58"
    assert summary(capsys.readouterr().out)["params of model"] == str(58 - 32 + 4 * 32)


def test_uncounted_operators_are_shown(capsys):
    model, inputs = models.with_unknown_operator()

    with pytest.warns(fw.UncountedWarning, match="compat_tests::unknown") as caught:
        get_model_profile(model, args=inputs)

    assert len(caught) == 1
    assert summary(capsys.readouterr().out)["uncounted calls of compat_tests::unknown"] == "1"


@pytest.mark.parametrize(
    ("calls", "macs"),
    [
        ("start run start run", 96),
        ("start run stop run stop", 96),
        ("start run reset run run", 192),
        ("start run stop reset run", 0),
        ("start run stop start run run", 192),
        ("stop end start run", 96),
        ("reset run", 0),
        ("run", None),
        ("start run end end", None),
    ],
)
def test_calls_in_any_order(calls, macs):
    model, inputs = mlp()
    profiler = FlopsProfiler(model)
    with leaving_nothing(model):
        for call in calls.split():
            model(*inputs) if call == "run" else getattr(profiler, f"{call}_profile")()
        if macs is None:
            with pytest.raises(AttributeError, match="after start_profile"):
                profiler.get_total_macs()
        else:
            assert profiler.get_total_macs() == macs
        profiler.end_profile()


def test_a_second_profiler_takes_over_from_an_abandoned_one():
    model, inputs = mlp()
    first, second = FlopsProfiler(model), FlopsProfiler(model)
    with leaving_nothing(model):
        first.start_profile()
        second.start_profile()
        model(*inputs)
        first.end_profile()
        assert second.get_total_macs() == 96
        second.end_profile()


def test_an_exception_in_the_model_ends_the_profile():
    model, _ = mlp()
    profiler = FlopsProfiler(model)
    with leaving_nothing(model), pytest.raises(RuntimeError, match="shapes"):
        profiler.start_profile()
        model(torch.ones(5))
    assert not profiler.started
    with leaving_nothing(model), pytest.raises(RuntimeError, match="shapes"):
        get_model_profile(model, (5,), warm_up=0)
