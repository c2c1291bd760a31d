"""Mistakes that leave a device waiting: for launches, for the host's reads, for batches and for other ranks."""

import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import flopwatch as fw
from flopwatch.report.records import Row, Timing
from tests.advice.models import GPU, Model, ids, large, of_kind, places, small
from tests.trace.kineto import launched, operator, span, write

pytestmark = pytest.mark.filterwarnings("ignore::flopwatch.errors.UncountedWarning")

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
ALL_GATHER = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def product(number, at, start, length):
    """Launched at `at`, it runs from `start`. Times are in microseconds."""
    call = operator("aten::mm", at, 4, (64, 64), (64, 64), id=number)
    return [call, *launched("gemm", at + 1, start, length, number, id=number)]


def products(count, every, length):
    return [event for n in range(count) for event in product(n + 1, n * every, max(every, length) * n + 3, length)]


def traced(tmp_path, events):
    return fw.read_trace(write(tmp_path, events))


# launch-bound


def test_short_kernels_in_a_trace(tmp_path):
    [advice] = fw.advise(traced(tmp_path, products(100, every=20, length=2)))

    assert advice.kind == "launch-bound"
    assert advice.saves_seconds == pytest.approx((99 * 18 - 100) * 1e-6)  # A graph leaves 1 us for each kernel.


def test_a_device_that_is_kept_busy(tmp_path):
    assert fw.advise(traced(tmp_path, products(100, every=20, length=50))) == []


def test_a_small_batch_and_a_loop_over_time_steps():
    cell, steps = nn.GRUCell(32, 32), torch.ones(20, 4, 32)

    def recur(steps):
        state = None
        for x in steps:
            state = cell(x, state)

    assert fw.advise(large(batch=1, seq=16))[0].kind == "launch-bound"
    assert fw.advise(fw.count(recur, steps), GPU)[0].kind == "launch-bound"


def test_a_cpu_launches_nothing():
    report = fw.profile(Model(), ids(), warmup=0, repeats=1, hardware="float32=1e11,bandwidth=1e10")

    assert not {each.kind for each in fw.advise(report)} & {"launch-bound", "host-sync", "unaligned-shape"}
    assert "measured" in str(report).partition("What to change")[2][:200]


# host-sync

READS = {
    ".item()": lambda x: x.sum().item(),
    "float": lambda x: float(x.max()),
    "`if tensor:`": lambda x: 1 if (x > 1000).any() else 0,
    ".tolist()": lambda x: x.sum(1).tolist(),
    ".numpy()": lambda x: x.detach().cpu().numpy(),
    "x[mask]": lambda x: x[x > 0],
    "nonzero": lambda x: torch.where(x > 0),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_in_each_layer_of_a_real_run(name):
    [advice] = of_kind(small(check=lambda x, ids: READS[name](x.detach())), "host-sync", GPU)

    assert advice.module == "blocks.0-1"
    assert f"in 2 calls, such as {name.replace('float', '.item()')}" in advice.evidence


@pytest.mark.parametrize("name", READS)
def test_a_read_in_each_layer_of_a_weight_free_run(name):
    def check(x, ids):
        READS[name](ids.to(x.device))

    [advice] = of_kind(large(batch=1, seq=64, check=check), "host-sync")

    assert advice.module == "blocks.0-1"
    assert "in 2 calls" in advice.evidence


def test_a_copy_to_the_host_in_a_weight_free_run():
    [advice] = of_kind(large(batch=1, seq=64, check=lambda x, ids: x.detach().cpu()), "host-sync")

    assert "such as .cpu()" in advice.evidence


@pytest.mark.parametrize(
    "check", [lambda x, ids: x.sum(), lambda x, ids: bool(torch.rand([]) < 0.1), lambda x, ids: x[ids[0, :2]]]
)
def test_what_waits_for_no_device(check):
    assert of_kind(small(check=check), "host-sync", GPU) == []


@pytest.mark.parametrize(("is_early", "found"), [(True, [""]), (False, [])])
def test_the_loss_is_read_before_backward_or_after_the_update(is_early, found):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)

    with fw.Counter(model) as counter:
        loss = model(torch.ones(4, 8)).sum()
        if is_early:
            loss.item()
        loss.backward()
        optimizer.step()
        if not is_early:
            loss.item()

    assert places(counter.report, "host-sync", GPU) == found


def test_tolist_and_numpy_cost_nothing_and_are_left_as_they_were():
    x, methods = torch.arange(3.0), (torch.Tensor.tolist, torch.Tensor.numpy)

    with torch.device("cpu"), fw.Counter() as counter:
        values = x.tolist()

    assert values == [0, 1, 2]
    assert [(row.op, row.calls, row.flops, row.bytes) for row in counter.report.rows] == [("Tensor.tolist", 1, 0, 0)]
    assert (torch.Tensor.tolist, torch.Tensor.numpy) == methods


def reading(name, copies):
    """Ten times: a product of 100 us, a read that waits for it, and 50 us until the next launch."""
    events = []
    for n in range(10):
        start, id = 160 * n, 100 + n
        events += [*product(n + 1, start, start + 3, 100), operator(name, start + 10, 100, (1,), id=id)]
        if copies:
            events += launched(
                "Memcpy DtoH (Device -> Pinned)", start + 11, start + 103, 2, id, id=id, category="gpu_memcpy"
            )
        events.append(span("cuda_runtime", "cudaStreamSynchronize", start + 20, 86))
    return events


@pytest.mark.parametrize("name", ["aten::_local_scalar_dense", "aten::_to_copy"])
def test_reads_in_a_trace(name, tmp_path):
    [advice] = of_kind(traced(tmp_path, reading(name, copies=True)), "host-sync")

    assert advice.saves_seconds == pytest.approx(9 * 58e-6)


def test_a_traced_read_that_copied_nothing_was_of_the_hosts_tensor(tmp_path):
    assert of_kind(traced(tmp_path, reading("aten::_local_scalar_dense", copies=False)), "host-sync") == []


# data-wait


class Indexed(Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return ids()[0]


class Streamed(IterableDataset):
    def __iter__(self):
        time.sleep(0.2)
        yield ids()[0]


@pytest.mark.parametrize("dataset", [Indexed(0.2), Streamed()])
def test_a_slow_loader(dataset):
    model = Model()
    with fw.Profiler(model) as profiler:
        for batch in DataLoader(dataset):
            model(batch)

    [advice] = of_kind(profiler.report, "data-wait")
    assert 0.1 <= advice.saves_seconds <= profiler.report.data_wait
    assert "num_workers=" in advice.change
    assert of_kind(profiler.report.module("head"), "data-wait") == []


def test_a_loader_is_given_more_workers_than_it_has():
    model = Model()
    with fw.Profiler(model) as profiler:
        for batch in DataLoader(Indexed(0.2), num_workers=2):
            model(batch)

    [advice] = of_kind(profiler.report, "data-wait")
    assert "It has 2 workers now" in advice.remark
    assert int(advice.change.rpartition("num_workers=")[2].rstrip(")")) > 2
    assert profiler.report.module("head").data_wait is None


def test_a_step_without_a_loader():
    model = Model()
    with fw.Profiler(model) as profiler:
        model(ids())

    assert of_kind(profiler.report, "data-wait") == []


@pytest.mark.parametrize(("length", "gains"), [(900, [800e-6]), (5000, [])])
def test_a_loader_in_a_trace_counts_while_the_device_is_idle(length, gains, tmp_path):
    loading = span("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 50, 1653)
    events = [*product(1, 0, 3, length), loading, *product(2, 1703, max(1706, length + 3), 900)]

    found = of_kind(traced(tmp_path, events), "data-wait")

    assert [each.saves_seconds for each in found] == pytest.approx(gains)


# exposed-communication


def training(collective, start):
    backward = span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 9, 10)
    work = [*product(1, 0, 100, 500), backward, *product(2, 10, 600, 500)]
    return [*work, *launched(collective, 30, start, 400, 3, stream=9)]


@pytest.mark.parametrize(("collective", "change"), [(ALL_REDUCE, "no_sync"), (ALL_GATHER, "prefetch")])
def test_a_collective_after_the_compute(collective, change, tmp_path):
    [advice] = fw.advise(traced(tmp_path, training(collective, start=1100)))

    assert advice.kind == "exposed-communication"
    assert advice.saves_seconds == pytest.approx(400e-6)
    assert change in advice.change


def test_a_collective_beside_the_compute(tmp_path):
    assert fw.advise(traced(tmp_path, training(ALL_REDUCE, start=650))) == []


@pytest.mark.parametrize(("length", "changes"), [(100, []), (900, ["tensor_parallel_size //= 2"])])
def test_inference_takes_fewer_ranks_only_for_a_large_gain(length, changes, tmp_path):
    events = [*product(1, 0, 100, 1000), *launched(ALL_REDUCE, 30, 1100, length, 3, stream=9)]

    assert [each.change for each in fw.advise(traced(tmp_path, events))] == changes


def test_compute_hides_no_more_than_its_own_length(tmp_path):
    events = [*product(1, 0, 100, 300), *launched("ncclDevKernel_SendRecv(x)", 30, 400, 1000, 3, stream=9)]

    [advice] = fw.advise(traced(tmp_path, events))

    assert advice.saves_seconds == pytest.approx(300e-6)


def test_a_collective_in_a_timed_run():
    rows = (
        Row("", "backward", "aten::mm", "8x8, 8x8", "float32", macs=512, bytes=768, seconds=0.7),
        Row("", "backward", "c10d::allreduce_", "64", "float32", bytes=512, communicated_bytes=256, seconds=0.3),
    )

    [advice] = fw.advise(fw.Report(rows=rows, timing=Timing(method="")))

    assert (advice.kind, advice.saves_seconds) == ("exposed-communication", pytest.approx(0.3))
    assert "no_sync" in advice.change
