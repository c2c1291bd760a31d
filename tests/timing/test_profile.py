"""profile: where the time goes, and that nothing else changes."""

import copy
import statistics
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.report.records import OVERHEAD
from tests.timing.simulated import HARDWARE, SPEND, Net, Slow, SlowOptimizer, seconds_of, spend, wait

X = torch.ones(2, 4)


def profile(*args, **kwargs):
    return fw.profile(*args, **{"hardware": HARDWARE, "warmup": 1, "repeats": 3, **kwargs})


def test_times_by_phase_module_and_operator(simulated_time):
    model = Net()

    report = profile(model, X, optimizer=SlowOptimizer(model.parameters()))

    assert report.timing.repeats == (76, 76, 76)
    assert seconds_of(report.by_phase()) == {"forward": 24, "backward": 45, "optimizer": 7}
    assert seconds_of(report.phase("forward").by_module()) == {"(own)": 3, "first": 1, "block.0": 20}
    assert seconds_of(report.phase("backward").by_module()) == {"first": 40, "block.0": 5}
    assert seconds_of(report.by_op()) == {SPEND: 66, OVERHEAD: 10}
    assert report.roofline().ranking()[0][:3] == ("first", SPEND, "backward")


def test_heavy_layer_comes_first_on_the_real_clock():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 1024), nn.Linear(1024, 1024), nn.Linear(1024, 16))

    report = profile(model, torch.ones(256, 16), backward=True, repeats=5)

    for phase in ("forward", "backward"):
        parts = report.phase(phase).by_module()
        assert max(parts, key=lambda name: parts[name].seconds) == "2"
    for table in (report.by_module(), report.by_op(), report.by_phase()):
        assert sum(part.seconds for part in table.values()) == pytest.approx(statistics.median(report.timing.repeats))


def test_counts_are_those_of_count():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    settings = {"optimizer": "adamw", "memory": True, "attention": "masked"}

    timed, counted = profile(model, torch.ones(3, 2, 8), **settings), fw.count(model, torch.ones(3, 2, 8), **settings)

    assert tuple(row._replace(seconds=None) for row in timed.rows if row.op != OVERHEAD) == counted.rows
    assert (timed.modules, timed.run, timed.memory) == (counted.modules, counted.run, counted.memory)


def test_warm_up_and_outliers_are_not_in_the_time(simulated_time):
    counted, warm_up, timed = [500], [900, 800], [10, 300, 12]
    durations = iter([*counted, *warm_up, *timed])

    report = profile(lambda: wait(next(durations, 50)), warmup=2)

    assert (report.timing.repeats, report.seconds) == ((10, 300, 12), pytest.approx(12))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_recomputation_is_timed(simulated_time, use_reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=use_reentrant)

    report = profile(Checkpointed(Slow(2, 30), Slow(0, 4)), X.clone().requires_grad_(), backward=True)

    assert seconds_of(report.by_phase()) == {"forward": 2, "backward": 34, "recompute": 2}
    assert seconds_of(report.by_module()) == {"0": 34, "1": 4}


def test_a_function_of_several_modules(simulated_time):
    first, second = Net(), Slow(6)

    report = profile(lambda: second(first(X)))

    assert seconds_of(report.by_module(depth=1)) == {"Net": 24, "Slow": 6}


def test_a_fused_layer_shares_its_time_among_its_children():
    layer = nn.TransformerEncoderLayer(16, 2, 64, batch_first=True).eval()

    report = profile(layer, torch.ones(2, 4, 16))

    assert "aten::_transformer_encoder_layer_fwd" in report.by_op()
    assert 0 < report.module("linear1").seconds < report.seconds


def scripted(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(model)


@pytest.mark.parametrize("convert", [scripted, lambda model: torch.export.export(model, (X,))])
def test_graphs_keep_their_breakdown(simulated_time, convert):
    report = profile(convert(nn.Sequential(Slow(1, 40), Slow(20, 5))), X, backward=True)

    assert report.timing.breakdown == "operator"
    assert seconds_of(report.phase("forward").by_module()) == {"0": 1, "1": 20}
    assert seconds_of(report.phase("backward").by_module()) == {"0": 40, "1": 5}


def test_shapes_that_change_between_steps_keep_their_time(simulated_time):
    sizes = iter(range(1, 100))

    report = profile(lambda: spend(torch.ones(next(sizes), 4) @ torch.ones(4, 4), 5.0, 0.0))

    assert seconds_of(report.by_op()) == {SPEND: 5}
    assert any("changes from step to step" in note for note in report.run.notes)


@pytest.mark.parametrize("fails_at", [None, 5, 7, 10])
def test_leaves_no_trace(fails_at):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    calls = []

    def loss(output):
        calls.append(None)
        if len(calls) == fails_at:
            raise KeyboardInterrupt
        return output.square().sum()

    def tensors():
        gradients = [weight.grad for weight in model.parameters()]
        return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()])

    def patches():
        dynamo = torch._dynamo.eval_frame
        return nn.Module.__call__, torch.autograd._engine_run_backward, dynamo._callback_from_stance, dynamo._stance

    tensors_before, patches_before = tensors(), patches()
    if fails_at is None:
        profile(model, X, backward=loss, optimizer=optimizer)
    else:
        with pytest.raises(KeyboardInterrupt):
            profile(model, X, backward=loss, optimizer=optimizer)

    torch.testing.assert_close(tensors(), tensors_before, rtol=0, atol=0)
    assert patches() == patches_before


def test_two_threads_leave_nothing_patched():
    before = torch._dynamo.eval_frame._callback_from_stance

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda width: profile(nn.Linear(4, width), X, repeats=50), [3, 5]))

    assert [report.macs for report in reports] == [2 * 4 * 3, 2 * 4 * 5]
    assert torch._dynamo.eval_frame._callback_from_stance is before


def test_repeated_updates_do_not_pile_up():
    model, seen = nn.Linear(4, 1, bias=False), []
    model.register_forward_hook(lambda module, *_: seen.append(module.weight.tolist()))

    profile(model, X, optimizer="sgd", repeats=5)

    assert len(seen) > 8
    assert all(weights == seen[-1] for weights in seen[2:])


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_key_value_cache_does_not_grow(kind):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    model, ids = transformers.LlamaForCausalLM(config).eval(), torch.ones(1, 5, dtype=torch.int64)
    cache = transformers.StaticCache(config, max_cache_len=6) if kind == "static" else transformers.DynamicCache()
    with torch.no_grad():
        model(ids, past_key_values=cache)

    report = profile(model, {"input_ids": ids[:, :1], "past_key_values": cache})

    assert cache.get_seq_length() == 5
    assert not report.run.notes


def test_a_running_torch_profiler_keeps_its_events():
    with torch.profiler.profile() as theirs:
        X.cos()
        report = profile(nn.Linear(4, 4), X)
        X.sin()

    assert {"aten::cos", "aten::sin"} <= {event.name for event in theirs.events()}
    assert any("torch.profiler" in note for note in report.run.notes)


def test_the_report_keeps_the_machine_it_ran_on(tmp_path):
    fw.profile(nn.Linear(4, 4), X).save(tmp_path / "report.json")

    report = fw.load(tmp_path / "report.json")

    assert report.hardware.origin == "measured"
    assert len(report.timing.repeats) >= 3
    assert report.roofline().lost_seconds > 0


def test_uncounted_work_warns_once_or_raises():
    @torch.library.custom_op("timing_test::unknown", mutates_args=())
    def unknown(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    with pytest.warns(fw.UncountedWarning) as caught:
        profile(unknown, X)
    with pytest.raises(fw.UncountedError):
        profile(unknown, X, strict=True)

    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("cpu", {"weight_free": True}, "nothing to time"),
        ("meta", {}, "nothing to time"),
        ("cpu", {"repeats": 0}, "repeats must be"),
        ("cpu", {"warmup": 1.5}, "warmup must be"),
        ("cpu", {"hardware": "h1000"}, "no known device"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(device, settings, message):
    model = nn.Linear(4, 4, device=device)
    model.register_forward_pre_hook(lambda *_: pytest.fail("The model ran."))

    with pytest.raises(fw.InputError, match=message):
        profile(model, X, **settings)
