"""DDP's work on its buckets belongs to the root. A gloo group of one rank runs all of it."""

import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from tests.timing.scripts import SETUP
from tests.timing.simulated import SPEND, Net, seconds_of, wait

ROOT = ("", "backward")
X = torch.ones(3, 4)


@pytest.fixture(autouse=True)
def group(tmp_path, monkeypatch):
    if not distributed.is_gloo_available():
        pytest.skip("needs gloo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def places(report, op):
    return {(row.module, row.phase) for row in report.op(op).rows}


def counted(step, model=None):
    with fw.Counter(model) as counter:
        step()
    return counter.report


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_cap_mb": 1e-6},
        {"find_unused_parameters": True},
        {"static_graph": True},
        {"gradient_as_bucket_view": True},
    ],
    ids=str,
)
def test_buckets_are_reduced_at_the_root(options):
    model = DistributedDataParallel(layers(), **options)

    for given in (model, model.module, None):  # The first step differs from later ones.
        report = counted(lambda: model(X).sum().backward(), given)

        assert places(report, "c10d::allreduce_") == {ROOT}
        assert report.module("0").phase("backward").macs == 3 * 4 * 8


def test_a_layer_costs_what_it_does_without_ddp():
    def rows(model):
        report = counted(lambda: [model(X).sum().backward() for _ in range(2)], model)
        return [row for row in report.rows if row.module]

    assert rows(DistributedDataParallel(layers())) == rows(layers())


def test_a_hooks_casts_and_the_copies_back_are_the_roots():
    model = DistributedDataParallel(layers())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    report = fw.count(model, X, backward=True)

    assert report.communicated_bytes == 2 * (5 * 8 + 9 * 2)
    assert [places(report, op) for op in ("c10d::allreduce_", "aten::_to_copy", "aten::copy_")] == [{ROOT}] * 3


def test_a_bucket_may_be_completed_by_an_output_that_the_loss_ignores():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.ignored, self.used = nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, x):
            return self.ignored(x), self.used(x)

    model = DistributedDataParallel(TwoHeads(), find_unused_parameters=True)

    assert places(counted(lambda: model(X)[1].sum().backward(), model), "c10d::allreduce_") == {ROOT}


def test_a_bucket_may_be_completed_inside_a_reentrant_checkpoint():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=True)

    model = DistributedDataParallel(Checkpointed(layers()))

    report = counted(lambda: model(X.clone().requires_grad_()).sum().backward(), model)

    assert places(report, "c10d::allreduce_") == places(report, "aten::copy_") == {ROOT}


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_weights_own_hook_stays_with_its_layer(register):
    model = DistributedDataParallel(layers())
    getattr(model.module[0].weight, register)(lambda tensor: distributed.broadcast(tensor.detach(), 0))

    assert places(fw.count(model, X, backward=True), "c10d::broadcast_") == {("0", "backward")}


def test_no_hook_and_no_place_is_left_behind_by_a_backward_that_fails():
    def fail(state, bucket):
        raise OSError

    model = DistributedDataParallel(layers())
    model.register_comm_hook(None, fail)

    with fw.Counter(model) as counter:
        with pytest.raises(OSError):
            model(X).sum().backward()
        X.sin()

    assert places(counter.report, "aten::sin") == {("", "forward")}
    assert all(weight._post_accumulate_grad_hooks is None for weight in model.parameters())


def test_the_monitor_has_the_all_reduce_at_the_root():
    model = DistributedDataParallel(layers())
    monitor = fw.Monitor(model, 1e12)

    with monitor.step():
        model(X).sum().backward()

    assert places(monitor.report, "c10d::allreduce_") == {ROOT}


def slowly_reduced():
    """Starting the all-reduce takes 100, and waiting for it at the end of backward 200."""

    def reduce(state, bucket):
        wait(100)
        torch.autograd.Variable._execution_engine.queue_callback(lambda: wait(200))
        return default_hooks.allreduce_hook(None, bucket)

    model = DistributedDataParallel(Net())
    model.register_comm_hook(None, reduce)
    return model


@pytest.mark.parametrize("tool", ["profile", "Profiler", "run"])
def test_the_time_of_a_bucket_is_the_roots(tool, run, simulated_time):
    if tool == "profile":
        report = fw.profile(slowly_reduced(), X, backward=True, warmup=2, repeats=2)
    elif tool == "Profiler":
        with fw.Profiler(model := slowly_reduced()) as profiler:
            model(X).sum().backward()
        report = profiler.report
    else:
        code = """
        from tests.timing.test_buckets import slowly_reduced
        model = slowly_reduced()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(5):
            model(batch()).sum().backward()
            optimizer.step()
        """
        _, report = run(SETUP, code)

    backward = report.phase("backward")
    assert seconds_of(backward.op(SPEND).by_module()) == {"first": 40, "block.0": 5}
    assert sum(row.seconds for row in backward.rows if not row.module) == pytest.approx(300)
    assert places(report, "c10d::allreduce_") == {ROOT}
