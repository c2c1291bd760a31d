"""Times, rates, peaks, and how they are shown."""

import io
import pickle
import warnings

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.training.models import GPT, PEAK, ids, train, training_flops

FLOPS = 4 * 10 * 20 * 50
"""Of a training step below, whose input needs no gradient."""


@pytest.fixture
def model():
    return nn.Linear(20, 50)


def run(monitor, model, device, seconds, *, rows=10, autocast=False, backward=True, **given):
    with monitor.step(**given):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(torch.ones(rows, 20)).sum()
        if backward:
            loss.backward()
        device.now += seconds
    return monitor.last


def test_rates_follow_from_flops_time_and_peak(model, device):
    step = run(fw.Monitor(model, peak_flops=1e6), model, device, 0.5, tokens=torch.tensor(70))

    assert (step.seconds, step.matmul_flops, step.flops_per_second) == (0.5, FLOPS, 2 * FLOPS)
    assert (step.samples_per_second, step.tokens_per_second) == (20, 140)
    assert [step.mfu, step.hfu, step.peak_flops] == pytest.approx([0.08, 0.08, 1e6])


def test_running_figures_leave_out_counted_steps_and_evaluation(model, device):
    monitor = fw.Monitor(model, 1e6)
    run(monitor, model, device, 100)
    assert monitor.running.counted

    run(monitor, model, device, 1)
    run(monitor, model, device, 100, rows=20)
    run(monitor, model, device, 5, rows=20)
    run(monitor, model, device, 50, backward=False)

    running = monitor.running
    assert (running.steps, running.seconds, running.samples, running.counted) == (2, 3, 15, False)
    assert running.mfu == pytest.approx(3 * FLOPS / 6 / 1e6)
    assert (monitor.running_eval.seconds, monitor.running_eval.matmul_flops) == (50, FLOPS // 2)


def test_plain_loops_get_a_dict_of_floats(model, device):
    monitor = fw.Monitor(model, 1e6)
    assert monitor.metrics() == monitor.interval_metrics() == {}
    for seconds in (9, 1, 3):
        run(monitor, model, device, seconds)
    metrics = monitor.metrics()

    assert {type(value) for value in metrics.values()} == {float}
    assert [metrics["mfu"], metrics["running_mfu"]] == pytest.approx([0.04 / 3, 0.02])
    assert "tokens_per_second" not in metrics
    assert monitor.interval_metrics()["step_seconds"] == 2
    run(monitor, model, device, 8)
    assert monitor.interval_metrics()["step_seconds"] == 8


def test_the_host_does_not_wait_for_a_device_that_is_behind(model, device):
    monitor = fw.Monitor(model, 1e6)
    run(monitor, model, device, 1)
    for seconds in (2, 3, 4):
        device.reached = device.now
        assert run(monitor, model, device, seconds).seconds == seconds - 1
        monitor.metrics()

    assert device.waits == 0
    assert monitor.gather().seconds == 3


def test_a_timed_step_runs_no_operator_of_the_monitors_own():
    model = GPT()
    monitor = fw.Monitor(model, PEAK)
    train(monitor, model, ids())

    with fw.Counter(model) as monitored:
        train(monitor, model, ids())
    with fw.Counter(model) as plain:
        train(type("Idle", (), {"step": torch.enable_grad, "last": None}), model, ids())

    assert monitored.report.rows == plain.report.rows


@pytest.mark.parametrize(
    ("peak", "single", "half"),
    [({"fp32": 1e6, "bf16": 8e6}, 1e6, 8e6), ("a100-sxm-80gb", 19.5e12, 312e12), (3e6, 3e6, 3e6)],
)
def test_the_peak_is_that_of_the_dtype_that_the_matmuls_ran_in(model, device, peak, single, half):
    monitor = fw.Monitor(model, peak)
    for _ in range(2):
        assert run(monitor, model, device, 1).mfu == pytest.approx(FLOPS / single)
        assert run(monitor, model, device, 1, autocast=True).mfu == pytest.approx(FLOPS / half)


def test_the_peak_is_detected_when_none_is_given(model, device):
    step = run(fw.Monitor(model), model, device, 1)

    assert step.peak_flops == pytest.approx(fw.hardware.detect("cpu", ["float32"]).peak_flops["float32"])


def test_an_unknown_peak_gives_no_mfu_and_says_why(model, device):
    with pytest.warns(UserWarning, match="float32 peak is not known"):
        step = run(fw.Monitor(model, {"bf16": 1e12}), model, device, 1)

    assert (step.mfu, step.matmul_flops) == (None, FLOPS)


def test_an_mfu_over_100_percent_points_at_the_peak_once(model, device):
    monitor = fw.Monitor(model, peak_flops=989)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        steps = [run(monitor, model, device, seconds) for seconds in (1, 2)]

    (warning,) = caught
    assert "check the peak: 989 FLOP/s" in str(warning.message)
    assert warning.filename == __file__
    assert steps[1].mfu == pytest.approx(FLOPS / 2 / 989)


@pytest.mark.parametrize("peak", [0, -1.0, float("nan"), True, [1e12], "h1000", {"bf61": 1e12}])
def test_a_bad_peak_is_refused(model, peak):
    with pytest.raises(fw.InputError):
        fw.Monitor(model, peak)


def test_other_bad_arguments_are_refused(model):
    with pytest.raises(fw.InputError, match="Module"):
        fw.Monitor(print)
    with pytest.raises(fw.InputError, match="masked"):
        fw.Monitor(model, attention="causal")
    with pytest.raises(fw.InputError, match="tokens"), fw.Monitor(model).step(tokens=-1):
        pass
    with pytest.raises(fw.InputError, match="model_parallel"):
        fw.Monitor(model).gather(model_parallel=0)


def test_the_summary_names_units_and_conventions():
    model = GPT()
    monitor = fw.Monitor(model, PEAK)
    assert "No step" in str(monitor) and "No step" in str(monitor.gather())
    train(monitor, model, ids())
    monitor.print(text := io.StringIO())

    assert f"{training_flops(2, 8) / 1e6:.2f} MFLOPs" in text.getvalue()
    assert "GPT, dense attention" in text.getvalue()
    assert "Slowed by counting" in text.getvalue()


def test_one_process_is_a_job_of_one_rank(model, device):
    monitor = fw.Monitor(model, 1e6)
    step = run(monitor, model, device, 2)
    job = pickle.loads(pickle.dumps(monitor.gather()))

    assert (job.ranks, job.slowest_rank, job.matmul_flops, job.mfu) == ((step,), 0, FLOPS, step.mfu)


@pytest.mark.gpu
def test_steps_on_a_gpu_never_synchronise():
    model, batch = GPT().cuda(), ids().cuda()
    monitor = fw.Monitor(model, PEAK)
    train(monitor, model, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(5):
            train(monitor, model, batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert (monitor.gather().steps, monitor.last.matmul_flops) == (5, training_flops(2, 8))
