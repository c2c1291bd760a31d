"""Where a device's time went: the split, the steps, the gaps, the kinds, and traces that hold little."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.importers.trace.kernels import kernel_name
from tests.trace.kineto import BASE, CPU, launched, one_product, operator, span, write
from tests.trace.recording import build, record

pytestmark = pytest.mark.filterwarnings("ignore::flopwatch.errors.UncountedWarning")

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
SAMPLE = Path(__file__).with_name("saved_version_1_with_device_time.json")


def microseconds(record, *names):
    return pytest.approx([getattr(record, name) * 1e6 for name in names], abs=1e-3)


def flat(text):
    return " ".join(str(text).split())


def overlapping():
    """A product from 100 to 140, an unknown kernel to 150, an all-reduce from 130 to 180, a copy from 175 to 200."""
    return [
        operator("aten::mm", 0, 10, (1000, 1000), (1000, 1000), id=1),
        operator("mylib::scan", 20, 10, (3,), id=2),
        *launched("gemm", 2, 100, 40, 11, id=1),
        *launched("scan_kernel", 22, 135, 15, 12, id=2, stream=8),
        *launched(ALL_REDUCE, 40, 130, 50, 13, stream=9),
        *launched("Memcpy DtoH (Device -> Pinned)", 50, 175, 25, 14, category="gpu_memcpy", bytes=64),
        *launched("Memset (Device)", 60, 290, 10, 15, category="gpu_memset", bytes=4),
    ]


def test_streams_that_overlap_count_once(tmp_path):
    report = fw.read_trace(write(tmp_path, overlapping()))

    time = report.device_time
    assert microseconds(time, "span", "busy", "idle", "compute", "unpriced") == [200, 110, 90, 50, 15]
    assert microseconds(time, "communication", "exposed_communication", "copies", "exposed_copies") == [50, 30, 35, 30]
    assert time.priced_share == pytest.approx(35 / 50)
    assert report.phase("forward").device_time is None
    assert [(stream.name, tuple(map(tuple, stream.columns()[:2]))) for stream in time.streams] == [
        ("7", ((0, 75_000, 115_000), (40_000, 25_000, 10_000))),
        ("8", ((35_000,), (15_000,))),
        ("9", ((30_000,), (50_000,))),
    ]


@given(st.lists(st.tuples(st.sampled_from("knc"), st.integers(0, 40), st.integers(1, 15)), min_size=1, max_size=12))
def test_the_split_equals_a_count_of_microseconds(tmp_path_factory, kernels):
    names = {"k": ("gemm", "kernel"), "n": (ALL_REDUCE, "kernel"), "c": ("Memcpy DtoD", "gpu_memcpy")}
    events, ticks = [], {kind: set() for kind in names}
    for number, (kind, start, length) in enumerate(kernels):
        events += launched(names[kind][0], start - 5, start, length, number, category=names[kind][1], stream=number)
        ticks[kind] |= set(range(start, start + length))
    busy = ticks["k"] | ticks["n"] | ticks["c"]

    time = fw.read_trace(write(tmp_path_factory.getbasetemp(), events)).device_time

    expected = [max(busy) + 1 - min(busy), *map(len, (busy, ticks["k"], ticks["n"], ticks["n"] - ticks["k"]))]
    assert microseconds(time, "span", "busy", "compute", "communication", "exposed_communication") == expected
    assert sum(time.idle_by_cause.values()) == pytest.approx(time.idle)


def test_the_devices_time_comes_first_and_rates_are_over_priced_work(tmp_path):
    report = fw.read_trace(write(tmp_path, overlapping()))

    lines = str(report).splitlines()
    assert lines[1] == "Device time: 200 us, 45.0% idle, 15.0% in exposed communication"
    assert lines[2].startswith("Unpriced  30.0% of the compute time: 15.0 us of 50.0 us.")
    assert max(map(len, lines)) <= 80
    # 2 GFLOPs in the 40 us of the product and the 10 us of the memset.
    assert "40.0 TFLOP/s over priced work" in flat(report)
    held = report.roofline()
    assert held.lost_seconds == pytest.approx(50e-6 - held.least_seconds, rel=1e-4)
    assert "mylib::scan" not in [place.op for place in held.ranking(None)]


def test_uncounted_work_is_ranked_by_time(tmp_path):
    often = [event for number in range(5) for event in launched("often", 30 + 3 * number, 100 + number, 1, number)]

    text = str(fw.read_trace(write(tmp_path, [*one_product(), *often, *launched("long", 20, 200, 50, 9)])))

    listed = text[text.index("Uncounted") :]
    assert listed.index("kernel::long") < listed.index("kernel::often")


def test_work_on_the_host_raises_no_rate(tmp_path):
    on_host = operator("aten::mm", 20, 10, (9000, 9000), (9000, 9000), id=2)
    events = [operator("aten::mm", 0, 10, (1000, 1000), (1000, 1000), id=1), on_host, *launched("gemm", 2, 50, 40, 7)]

    text = flat(fw.read_trace(write(tmp_path, events)))

    assert "50.0 TFLOP/s while kernels ran" in text
    assert "beat the bound" not in text
    assert "99.9% of the FLOPs are of operators that launched no kernel" in text


def two_steps():
    """The device lags, so step 1's second kernel runs while the host is in step 2. One is left from the warm-up."""
    return [
        span("user_annotation", "ProfilerStep#1", 0, 100),
        span("user_annotation", "ProfilerStep#2", 100, 300),
        *one_product(),
        launched("gemm", -50, 0, 20, 3)[0],
        *launched("gemm", 2, 20, 30, 11, id=1),
        *launched("relu", 20, 60, 70, 12),
        *launched("gemm", 300, 305, 45, 13),
    ]


def test_a_step_has_the_kernels_that_it_launched(tmp_path):
    path = write(tmp_path, two_steps())

    time, picked = fw.read_trace(path).device_time, fw.read_trace(path, step=2).device_time

    assert microseconds(time, "span", "busy", "launched_earlier", "unpriced") == [350, 165, 20, 135]
    assert [step.number for step in time.steps] == [1, 2]
    assert microseconds(time.steps[0], "start", "idle_before", "span", "busy") == [20, 0, 110, 100]
    assert microseconds(time.steps[1], "start", "idle_before", "span", "busy") == [305, 175, 45, 45]
    assert microseconds(picked, "span", "launched_earlier") == [45, 0]
    assert microseconds(picked.steps[0], "idle_before") == [175]


LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
GAPS = {
    # name: (what the host does, the gap's end, the main cause, the microseconds of each cause)
    "Python": ([], 500, "launching", {"launching": 397}),
    "a pause": ([], 9000, "other host work", {"other host work": 8897}),
    "a loader": (
        [span("user_annotation", LOADER, 120, 300)],
        500,
        "loading data",
        {"loading data": 300, "launching": 97},
    ),
    "an old loader": (
        [span("Operator", LOADER, 120, 300)],
        500,
        "loading data",
        {"loading data": 300, "launching": 97},
    ),
    "a prefetcher": ([span("user_annotation", LOADER, 120, 300, tid=CPU + 1)], 500, "launching", {"launching": 397}),
    "a long wait": (
        [span("cuda_runtime", "cudaEventSynchronize", 110, 300)],
        500,
        "synchronising",
        {"synchronising": 300, "launching": 97},
    ),
    "a read of a value": (
        [span("cuda_runtime", "hipMemcpyWithStream", 20, 85)],
        500,
        "after synchronising",
        {"after synchronising": 392, "synchronising": 5},
    ),
    "pinning in a loader": (
        [span("user_annotation", LOADER, 100, 390), span("cuda_runtime", "cudaHostAlloc", 200, 100)],
        500,
        "loading data",
        {"loading data": 390, "launching": 7},
    ),
    "a first use": (
        [span("cuda_runtime", "hipLaunchKernel", 150, 8000)],
        9000,
        "in a slow launch",
        {"in a slow launch": 8000, "launching": 897},
    ),
    "malloc": ([span("cuda_runtime", "cudaMalloc", 150, 340)], 500, "allocating", {"allocating": 340, "launching": 57}),
}


@pytest.mark.parametrize("name", GAPS)
def test_a_gap_says_what_the_host_was_doing(name, tmp_path):
    """The gap begins at 100. The next launch returns 3 us before its kernel starts."""
    host, end, cause, parts = GAPS[name]
    events = [*one_product(), *launched("gemm", 2, 10, 90, 1), *host, *launched("gemm", end - 5, end, 10, 2)]

    time = fw.read_trace(write(tmp_path, events)).device_time

    assert {key: round(part * 1e6) for key, part in time.idle_by_cause.items()} == {**parts, "ahead of the device": 3}
    assert [(gap.cause, round(gap.start * 1e6), round(gap.seconds * 1e6)) for gap in time.gaps] == [
        (cause, 90, end - 100)
    ]


def test_a_gap_names_the_innermost_event_that_covers_it(tmp_path):
    calls = {"main": (0, 9000), "save_checkpoint": (200, 7000), "write": (300, 2000)}
    frames = [span("python_function", f"app/train.py(7): {name}", *times) for name, times in calls.items()]
    events = [*launched("gemm", 2, 10, 90, 1), *frames, *launched("gemm", 8000, 8005, 10, 2)]

    report = fw.read_trace(write(tmp_path, events))

    assert report.device_time.gaps[0].during == "app/train.py(7): save_checkpoint"
    assert "other host work train.py(7): save_checkpoint" in flat(report)


@pytest.mark.parametrize("around", ["aten::relu", "mylib::runner", None])
def test_a_replayed_kernel_is_never_named_after_an_operator(around, tmp_path):
    """Its External id is that of an operator that has nothing to do with it."""
    events = [
        operator("aten::relu", 0, 10, (3,), id=1),
        *launched("relu_kernel", 2, 100, 1, 5, id=1),
        span("python_function", "nn.Module: Graph_0", 20, 40),
        span("cuda_runtime", "cudaGraphLaunch", 30, 5, {"correlation": 6}),
        launched("nvjet_tst_128x64", 30, 110, 70, 6, id=1)[0],
        launched("flash_fwd_kernel", 30, 180, 20, 6, id=1)[0],
        *([operator(around, *((45, 9) if "aten" in around else (25, 20)), (3,), id=2)] if around else []),
    ]

    report = fw.read_trace(write(tmp_path, events))

    timed = {row.op: (row.module, round(row.seconds * 1e6)) for row in report.rows if row.seconds}
    assert timed == {
        "aten::relu": ("", 1),
        "kernel::nvjet_tst_128x64": ("Graph_0", 70),
        "kernel::flash_fwd_kernel": ("Graph_0", 20),
    }
    assert [(each.kind, round(each.replayed_seconds * 1e6)) for each in report.device_time.kernels] == [
        ("matmul", 70),
        ("attention", 20),
        ("elementwise", 0),
    ]


def without_shapes(events):
    return [{**each, "args": {k: v for k, v in each.get("args", {}).items() if "Input" not in k}} for each in events]


LITTLE = {
    "no shapes": (without_shapes(overlapping()), "record it with record_shapes=True"),
    "the device alone": ([each for each in overlapping() if each["cat"] != "cpu_op"], "ProfilerActivity.CPU"),
    "kernels alone": ([each for each in overlapping() if each["pid"] == 0], "ProfilerActivity.CPU"),
}


@pytest.mark.parametrize("name", LITTLE)
def test_a_trace_that_holds_little_gives_times_and_the_flag_for_more(name, tmp_path, capsys):
    events, cure = LITTLE[name]

    assert (
        main(["trace", str(write(tmp_path, events)), "-o", str(tmp_path / "r.json"), "-o", str(tmp_path / "r.html")])
        == 0
    )

    text, time = flat(capsys.readouterr().out), fw.load(tmp_path / "r.json").device_time
    assert microseconds(time, "span", "busy", "compute", "unpriced") == [200, 110, 50, 50]
    assert cure in text and "matmul 1 40.0 us" in text
    assert "0 MACs" not in text and "FLOP/s" not in text


def test_a_cpus_trace_without_shapes_gives_times(tmp_path):
    model, args = build("cnn")

    report = fw.read_trace(record(tmp_path / "t.json", lambda: model(*args), record_shapes=False))

    assert report.device_time is None and report.uncounted["aten::convolution"] == 3
    assert report.op("aten::convolution").seconds > 0
    assert "record_shapes=True" in flat(report) and "0 MACs" not in str(report)


def test_mtia(tmp_path):
    def on_device(name, start, duration, **args):
        return span("mtia_ccp_events", name, start, duration, {"stream": 101, **args}, pid=17, tid=3536)

    events = [
        span("mtia_runtime", "runFunction", 0, 5, {"correlation": 2}),
        on_device("event_wait", 0, 900),
        on_device("dma_request", 10, 5, size=1024, correlation=2),
        on_device("pe_exe", 20, 30, correlation=2),
    ]

    report = fw.read_trace(write(tmp_path, events, devices=("ARTEMIS",)))

    assert microseconds(report.device_time, "span", "compute", "copies") == [40, 30, 5]
    assert report.bytes == 1024


def test_times_keep_their_nanoseconds_beside_a_large_timestamp(tmp_path):
    events = [*launched("a", 0, 10.001, 0.007, 1), *launched("b", 1, 10.013, 0.002, 2)]

    assert BASE > 7e12
    assert microseconds(fw.read_trace(write(tmp_path, events)).device_time, "span", "busy") == [0.014, 0.009]


KERNELS = {
    "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n": ("matmul", None),
    "sm80_xmma_fprop_implicit_gemm_f16f16": ("convolution", None),
    "void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_nn>(cutlass_80_tensorop_s1688gemm_nn::Params)": (
        "matmul",
        "cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_nn>",
    ),
    "std::enable_if<!(false), void>::type internal::gemvx::kernel<int, float>(Params)": (
        "matmul",
        "internal::gemvx::kernel",
    ),
    "void at::native::vectorized_elementwise_kernel<4, at::native::BinaryFunctor<float, float, float, "
    "at::native::binary_internal::MulFunctor<float> >, std::array<char*, 3ul> >(int, float)": (
        "elementwise",
        "vectorized_elementwise_kernel<MulFunctor>",
    ),
    "_ZN7ck_tile6kentryILi128ENS_12Rmsnorm2dFwdEEEvv": ("normalization", "ck_tile::kentry<Rmsnorm2dFwd>"),
    "void vllm::rotary_embedding_kernel<float, true>(long const*)": ("elementwise", "vllm::rotary_embedding_kernel"),
    "void vllm::cross_device_reduce_1stage<float, 8>(RankData*)": ("communication", "vllm::cross_device_reduce_1stage"),
    "triton_red_fused_addmm_native_layer_norm_3": ("fused reduction", None),
    "void flashinfer::trtllm_allreduce_fusion::kernel(P)": (
        "compute or communication",
        "flashinfer::trtllm_allreduce_fusion::kernel",
    ),
    "triton_poi_fused_all_reduce_0": ("fused elementwise", None),
    "my_own": ("other", None),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernels_kind_and_short_name(name):
    kind, short = KERNELS[name]

    assert kernel_name(name, is_copy=False)[:2] == (short or name, kind)


def test_long_paths_are_shortened(tmp_path):
    names = [
        "LlamaForSequenceClassification",
        "LlamaModelWithAdapters",
        "CheckpointedDecoderLayer",
        "Attention",
        "Linear",
    ]
    modules = [
        span("python_function", f"nn.Module: {name}_0", level - 9, 40 - 2 * level) for level, name in enumerate(names)
    ]

    text = str(fw.read_trace(write(tmp_path, [*modules, *one_product(), *launched("gemm", 2, 50, 9, 7, id=1)])))

    assert "\n...CheckpointedDecoderLayer_0.Attention_0.Linear_0\n" in text
    assert "\n...Attention_0.Linear_0  " in text


def test_the_devices_time_is_saved(tmp_path):
    report = fw.read_trace(write(tmp_path, overlapping() + two_steps()[:2]))
    report.save(tmp_path / "r.json")

    assert fw.load(tmp_path / "r.json") == report


def test_the_order_of_a_files_keys_does_not_matter(tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["device_time"]["idle_by_cause"] = {"allocating": 1e-5, "launching": 8e-5}
    (tmp_path / "r.json").write_text(json.dumps(document))

    assert list(fw.load(tmp_path / "r.json").device_time.idle_by_cause) == ["launching", "allocating"]


def test_a_saved_sample_loads():
    """It is of `overlapping`, and is never written again."""
    report = fw.load(SAMPLE)

    assert microseconds(report.device_time, "span", "idle", "exposed_communication") == [200, 90, 30]
    assert [list(each) for each in report.device_time.streams[2].columns()[:2]] == [[30_000], [50_000]]
    assert (report.device_time.steps[0].number, report.collectives[0].kind) == (1, "all-reduce")


@pytest.mark.parametrize("change", [{"packed": "<script>"}, {"packed": "AAAA"}, {"events": 2}, {"events": 10**30}])
def test_a_damaged_stream_is_refused(change, tmp_path):
    document = json.loads(SAMPLE.read_text())
    document["device_time"]["streams"][0] |= change
    (tmp_path / "r.json").write_text(json.dumps(document))

    with pytest.raises(fw.InputError, match=r"streams\[0\] is no stream of events"):
        fw.load(tmp_path / "r.json")


def test_a_copy_from_the_host_is_not_held_against_the_devices_memory(tmp_path):
    def copy(start, id, direction, duration):
        events = launched(f"Memcpy {direction}", start + 2, 1000 * id, duration, 20 + id, id=id, category="gpu_memcpy")
        events[0]["args"]["bytes"] = 2000
        return [operator("aten::copy_", start, 10, (1000,), (1000,), "False", id=id), *events]

    report = fw.read_trace(write(tmp_path, [*copy(0, 1, "HtoD", 500), *copy(20, 2, "DtoD", 3)]))

    assert [(row.op, row.bytes, row.seconds) for row in report.rows] == [
        ("aten::copy_", 2000, 500e-6),  # Only written here.
        ("aten::copy_", 4000, 3e-6),
    ]
    assert report.roofline().lost_seconds == pytest.approx(3e-6, rel=0.01)


def test_a_kernel_that_stays_queued_casts_doubt_on_the_idle_time(tmp_path):
    events = [*launched("gemm", 2, 10, 90, 1), *launched("gemm", 8, 9000, 1010, 2)]

    report = fw.read_trace(write(tmp_path, events))

    assert report.device_time.idle_by_cause == {"far ahead of the device": pytest.approx(8900e-6)}
    assert "89.0% idle or unrecorded" in str(report) and "work that the trace lacks" in flat(report)


def module(name, start, duration):
    return span("python_function", f"nn.Module: {name}", start, duration)


NOTES = {
    "a kernel without a time": ([{**launched("gemm", 0, 0, 0, 8)[0], "ts": 0}], "1 kernel whose time was not recorded"),
    "another clock": (launched("gemm", 3055, 55, 1, 8), "start up to 3.00 ms before their launches"),
    "a shared module": (
        [module("A_0", 20, 9), module("Rotary_0", 21, 5), module("A_1", 30, 9), module("Rotary_0", 31, 5)],
        "under the first of them: Rotary.",
    ),
    "fused communication": (launched("deep_ep::dispatch", 20, 52, 4, 8), "4.00 us of the compute time is in kernels"),
}


@pytest.mark.parametrize("name", NOTES)
def test_what_affects_a_figure_is_said(name, tmp_path):
    plain, (more, note) = [*one_product(), *launched("gemm", 2, 50, 9, 7, id=1)], NOTES[name]

    assert note not in flat(fw.read_trace(write(tmp_path, plain)))
    report = fw.read_trace(write(tmp_path, plain + more))

    assert note in flat(report)
    assert microseconds(report.device_time, "span") == [9]


def test_a_step_without_work_is_not_counted_among_the_steps(tmp_path):
    path = write(tmp_path, [*two_steps(), span("user_annotation", "ProfilerStep#3", 400, 5)])

    assert "all 2 steps, ProfilerStep#1 to #2." in flat(fw.read_trace(path))
    assert "ProfilerStep#3 alone, which holds no work" in flat(fw.read_trace(path, step=3))


def test_a_cpus_trace_says_how_long_it_loaded_data(tmp_path):
    text = flat(fw.read_trace(write(tmp_path, [span("user_annotation", LOADER, -990, 980), *one_product()])))

    assert "Loading data took 980 us" in text and "the trace spans 1.00 ms" in text
    assert "Data wait 980 us, 98.0% of the span" in text
