"""The `flops_profiler` block, in a plain loop and with a real engine."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import flopwatch as fw
from flopwatch.compat.deepspeed import ConfiguredProfiler, FlopsProfiler
from tests.compat.checks import leaving_nothing, summary
from tests.compat.models import mlp

CONFIG_FILE = Path(__file__).with_name("ds_config.json")
CONFIG = json.loads(CONFIG_FILE.read_text())
# Each layer's weight gradient, and the second layer's input gradient.
BACKWARD_MACS = f"{64 + 32 + 32} MACs"


@pytest.fixture
def start_engine(real_deepspeed, tmp_path, monkeypatch):
    """One rank, in this process, on the loopback interface."""
    import deepspeed

    # A single rank has no use for the shared-memory extension, which takes a minute to compile.
    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, "deepspeed_shm_comm", False)
    monkeypatch.setattr(deepspeed.comm.comm, "cdb", None)
    monkeypatch.setattr(deepspeed.utils.groups, "_WORLD_GROUP", None)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    with mock.patch.dict(os.environ, LOCAL_RANK="0", GLOO_SOCKET_IFNAME=loopback):
        torch.distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
        yield lambda model, config: deepspeed.initialize(model=model, config=config)[0]
        torch.distributed.destroy_process_group()


def train(engine, x):
    engine.backward(engine(x).sum())
    engine.step()


@pytest.mark.parametrize("profiles_the_engine", [False, True])
def test_one_step_of_a_real_engine(start_engine, capsys, profiles_the_engine):
    model, (x,) = mlp()
    engine = start_engine(model, {**CONFIG, "gradient_accumulation_steps": 1, "flops_profiler": {}})
    profiler = FlopsProfiler(engine if profiles_the_engine else model, ds_engine=engine)
    train(engine, x)

    profiler.start_profile()
    train(engine, x)
    profiler.stop_profile()
    profiler.print_model_profile()
    profiler.end_profile()

    lines = summary(capsys.readouterr().out)
    assert (profiler.macs, profiler.params) == (96, 58)
    assert (lines["world size"], lines["batch size per GPU"], lines["bwd MACs per GPU"]) == ("1", "2", BACKWARD_MACS)
    assert lines["step latency"] != "0 s"
    assert float(lines["samples/second"]) > 0


def test_an_engine_made_from_the_same_file_prints_one_profile(start_engine, capsys):
    model, (x,) = mlp()
    engine = start_engine(model, str(CONFIG_FILE))
    profiler, own = ConfiguredProfiler(model, CONFIG_FILE, ds_engine=engine), engine.flops_profiler

    printed = []
    for _ in range(7):
        with profiler.step():
            train(engine, x)
        printed.append(capsys.readouterr().out)

    assert [text.count("Profile Summary at step 2") for text in printed] == [0, 0, 0, 0, 0, 1, 0]
    assert summary(printed[5])["bwd MACs per GPU"] == BACKWARD_MACS
    assert engine.flops_profiler is own


def printed_by_step(config, capsys):
    model, (x,) = mlp()
    profiler, printed = ConfiguredProfiler(model, config), []
    with leaving_nothing(model):
        for _ in range(4):
            with profiler.step():
                model(x).sum().backward()
            printed.append(capsys.readouterr().out)
    return printed


@pytest.mark.parametrize("config", [CONFIG_FILE, str(CONFIG_FILE), CONFIG, CONFIG["flops_profiler"]])
def test_a_plain_loop_prints_at_the_configured_step(config, capsys):
    first, second, profile, last = printed_by_step(config, capsys)

    assert first == second == last == ""
    assert summary(profile)["fwd MACs per GPU"] == "96 MACs"
    assert "Top 3 modules" in profile
    assert "depth 0:" in profile
    assert "depth 1:" not in profile
    assert "Detailed" not in profile


@pytest.mark.parametrize("config", [{}, {"profile_step": 1}, {"train_batch_size": 8, "fp16": {"enabled": True}}])
def test_it_is_off_unless_enabled(config, capsys):
    assert not any(printed_by_step(config, capsys))


def test_output_file(tmp_path, capsys):
    path = tmp_path / "logs" / "profile.txt"

    assert not any(printed_by_step({"enabled": True, "output_file": str(path)}, capsys))
    assert "Profile Summary at step 1" in path.read_text()
    assert "Detailed Profile" in path.read_text()


def test_an_exception_in_the_step_leaves_nothing():
    model, _ = mlp()
    profiler = ConfiguredProfiler(model, {"enabled": True, "profile_step": 0})
    with leaving_nothing(model), pytest.raises(KeyboardInterrupt), profiler.step():
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"enabeld": True}, "no key 'enabeld'. Did you mean 'enabled'"),
        ({"flops_profiler": {"colour": 1}}, "no key 'colour'. The keys are enabled"),
        ({"flop_profiler": {}}, "'flop_profiler'. Did you mean 'flops_profiler'"),
        ({"flops_profiler": True}, "must be an object"),
        ({"enabled": "true"}, "enabled must be true or false, not 'true'"),
        ({"profile_step": True}, "profile_step must be a whole number"),
        ({"module_depth": -2}, "module_depth must be a whole number of -1 or more, not -2"),
        ({"top_modules": 1.5}, "top_modules must be"),
        ({"output_file": 3}, "output_file must be a file name"),
        ({"recompute_fwd_factor": "auto"}, "recompute_fwd_factor must be a number"),
        ([1], "must be a dict"),
        ("missing.json", "Cannot read missing.json"),
        (__file__, "not valid JSON"),
    ],
)
def test_a_mistake_is_named(config, message):
    with pytest.raises(fw.InputError, match=message):
        ConfiguredProfiler(mlp()[0], config)
