"""Collectives in the layouts of several releases: their rows, payloads, groups and bus bandwidth."""

import json

import pytest

import flopwatch as fw
from tests.trace.kineto import document, launched, operator, span

AUTOGRAD = 4300
GENERIC = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)"


@pytest.fixture
def read(tmp_path):
    def read_events(events, **info):
        (tmp_path / "t.json").write_text(json.dumps(document(events) | {"distributedInfo": info}))
        return fw.read_trace(tmp_path / "t.json")

    return read_events


def described(name, elements_in, elements_out, size=4):
    counts = {"In msg nelems": elements_in, "Out msg nelems": elements_out, "Group size": size}
    return {"Collective name": name, **counts, "dtype": "BFloat16", "Process Group Name": "0"}


def annotation(name, start, shape, **options):
    return {**operator(name, start, 10, shape, **options), "cat": "user_annotation"}


def figures(report):
    return [(each.kind, each.payload_bytes, each.group_size, each.is_group_assumed) for each in report.collectives]


@pytest.mark.parametrize(
    ("name", "elements", "kind", "factor"),
    [
        # The factors are those of NCCL's benchmarks, for 4 ranks.
        ("allreduce", (4000, 4000), "all-reduce", 2 * 3 / 4),
        ("_allgather_base", (1000, 4000), "all-gather", 3 / 4),
        ("reduce_scatter_tensor_coalesced", (4000, 1000), "reduce-scatter", 3 / 4),
        ("all_to_allv", (4000, 3000), "all-to-all", 3 / 4),
        ("broadcast", (4000, 4000), "broadcast", 1),
        ("recv", (4000, 4000), "receive", 1),
    ],
)
@pytest.mark.parametrize("where", ["kernel", "host"])
def test_kind_payload_group_and_bus_bandwidth_need_no_shapes(name, elements, kind, factor, where, read):
    args = described(name, *elements)
    events = [
        span("cpu_op", "record_param_comms", 0, 20, {"External id": 1, **(args if where == "host" else {})}),
        *launched(GENERIC, 5, 100, 8, 7, id=1, **(args if where == "kernel" else {})),
    ]

    report = read(events, rank=0, world_size=16)

    assert figures(report) == [(kind, 8000, 4, False)]
    assert report.collectives[0].bus_bandwidth == pytest.approx(factor * 8000 / 8e-6)
    assert (report.communicated_bytes, report.seconds, report.device_time.unpriced) == (8000, 8e-6, 0)


def test_older_traces_have_the_size_on_the_annotation(read):
    """Their lists of tensors have no shapes, an all-to-all has no operator, and External ids repeat the correlation."""
    events = [
        operator("c10d::allreduce_", 0, 30, [], None, id=2),
        annotation("nccl:all_reduce", 5, (500,), dtype="float"),
        *launched("ncclKernel_AllReduce_RING_LL_Sum_float(ncclWorkElem)", 7, 100, 30, 51, id=51),
        operator("record_param_comms", 40, 30, id=3),
        annotation("nccl:all_to_all", 45, (8, 10), dtype="long"),
        *launched("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t(ncclWorkElem)", 47, 200, 20, 52, id=52),
        operator("c10d::_allgather_base_", 80, 30, (600,), (300,), None, id=4),
        annotation("nccl:_all_gather_base", 85, (300,)),
        *launched("ncclKernel_AllGather_RING_LL_Sum_int8_t(ncclWorkElem)", 87, 300, 10, 53, id=53),
    ]

    report = read(events, rank=0, world_size=8)

    assert figures(report) == [
        ("all-reduce", 2000, 8, True),
        ("all-to-all", 640, 8, True),
        ("all-gather", 1200, 2, False),
    ]
    assert {row.op: row.communicated_bytes for row in report.rows} == {
        "c10d::allreduce_": 2000,
        "c10d::alltoall_base_": 640,
        "c10d::_allgather_base_": 1200,
    }
    assert "the whole job is assumed" in " ".join(str(report).split())


def test_a_size_that_is_not_recorded_is_not_made_up(read):
    events = [annotation("nccl:all_gather", 0, (300,)), *launched(GENERIC, 2, 100, 10, 7)]

    with pytest.warns(fw.UncountedWarning, match="how much it sends"):
        report = read(events)

    assert figures(report) == [("all-gather", None, None, False)]
    assert report.collectives[0].bus_bandwidth is None


def test_a_library_that_calls_nccl_itself(read):
    events = [operator("mylib::all_reduce", 0, 10, (5, 10), None, id=1), *launched(GENERIC, 2, 100, 10, 7, id=1)]

    report = read(events, rank=0, world_size=4, pg_config=[{"pg_size": 4}, {"pg_size": 1}])

    assert (figures(report), report.communicated_bytes) == ([("all-reduce", 100, 4, False)], 100)


@pytest.mark.parametrize(("node", "module"), [("torch::autograd::AccumulateGrad", ""), ("MmBackward0", "Linear_0")])
def test_a_buckets_all_reduce_is_not_charged_to_the_last_layer(node, module, read):
    """One inside a layer's own backward, as under tensor parallelism, stays with the layer."""

    def backward(name, start, numbered):
        args = {"Sequence number": 0} if numbered else {}
        return span("cpu_op", f"autograd::engine::evaluate_function: {name}", start, 50, args, tid=AUTOGRAD)

    events = [
        span("python_function", "nn.Module: Linear_0", 0, 20),
        operator("aten::mm", 5, 10, (3, 4), (4, 5), more={"Sequence number": 0}),
        backward("MmBackward0", 100, True),
        backward(node, 200, bool(module)),
        operator("c10d::allreduce_", 210, 30, [(20,)], None, id=2, tid=AUTOGRAD),
        *launched(GENERIC, 215, 300, 900, 7, id=2, tid=AUTOGRAD),
    ]

    (row,) = read(events).op("c10d::allreduce_").rows

    assert (row.module, row.phase, row.seconds) == (module, "backward", 900e-6)


def test_gloo_has_its_time_on_a_thread_of_its_own(read):
    events = [operator("c10d::allreduce_", 0, 3, [(50,)], None), annotation("gloo:all_reduce", 2, (50,), tid=9)]

    report = read(events, rank=1, world_size=2)

    assert (figures(report), report.collectives[0].seconds) == ([("all-reduce", 100, 2, False)], 10e-6)


def test_the_kernels_of_one_collective_share_its_payload(read):
    kernels = [*launched(GENERIC, 2, 100, 500, 7), *launched(GENERIC, 5, 600, 5, 8)]

    report = read([annotation("nccl:all_reduce", 0, (1000,)), *kernels], rank=0, world_size=2)

    assert [(each.payload_bytes, each.calls, each.shortest_seconds) for each in report.collectives] == [
        (2000, 1, 505e-6)
    ]
    assert report.communicated_bytes == 2000


@pytest.mark.filterwarnings("ignore::flopwatch.errors.UncountedWarning")
@pytest.mark.parametrize(
    ("dtype", "payload"), [("ComplexFloat", 80), ("Float8_e4m3fn", 10), ("Long", 80), ("New", None)]
)
def test_the_payload_follows_the_dtype(dtype, payload, read):
    report = read(launched(GENERIC, 5, 100, 8, 7, **described("allreduce", 10, 10) | {"dtype": dtype}))

    assert report.collectives[0].payload_bytes == payload
