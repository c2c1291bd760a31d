"""The join of kernels to operators, and all else that only a GPU's trace has."""

import pytest

import flopwatch as fw
from flopwatch.importers.trace import read_trace
from tests.trace.kineto import H100, launched, one_product, operator, span, write

AUTOGRAD = 4300
PRODUCT = 512 * 256 * 128


def microseconds(report):
    return pytest.approx(report.seconds * 1e6)


def training_step():
    """The GPU lags far behind the CPU, so no kernel lies in its operator's span. Backward has its own thread."""
    forward, backward = {"Sequence number": 5, "Fwd thread id": 0}, {"Sequence number": 5, "Fwd thread id": 1}
    return [
        span("user_annotation", "ProfilerStep#3", 0, 400, {"External id": 1}),
        operator("aten::linear", 10, 50, (512, 256), (128, 256), (128,), id=2, more=forward),
        operator("aten::t", 11, 3, (128, 256), id=3, more=forward),
        operator("aten::addmm", 20, 35, (128,), (512, 256), (256, 128), "1", "1", id=4, more=forward),
        operator("aten::relu", 70, 20, (512, 128), id=5),
        operator("aten::clamp_min", 72, 15, (512, 128), "0", id=6),
        span("cpu_op", "autograd::engine::evaluate_function: AddmmBackward0", 100, 90, backward, tid=AUTOGRAD),
        operator("AddmmBackward0", 101, 80, (512, 128), id=8, tid=AUTOGRAD, more=backward),
        operator("aten::mm", 110, 30, (128, 512), (512, 256), id=9, tid=AUTOGRAD),
        span("user_annotation", "Optimizer.step#SGD.step", 200, 60, {"External id": 10}),
        operator("aten::_foreach_add_", 210, 30, [(128, 256), (128,)], [(128, 256), (128,)], "-0.1", id=11),
        span("python_function", "nn.Module: Linear_0", 5, 60),
        *launched("Memset (Device)", 25, 1000, 1, 101, id=4, category="gpu_memset", bytes=4),
        *launched("sm90_xmma_gemm_bf16bf16", 30, 1002, 40, 102, id=4),
        *launched("void at::native::vectorized_elementwise_kernel<4>(int)", 75, 1050, 7, 103, id=6),
        *launched("sm90_xmma_gemm_bf16bf16", 115, 1060, 50, 104, tid=AUTOGRAD),
        *launched("splitKreduce_kernel", 125, 1110, 5, 105, tid=AUTOGRAD),
        *launched("multi_tensor_apply_kernel", 215, 1120, 3, 106, id=11),
        span("gpu_user_annotation", "ProfilerStep#3", 1000, 123, {"External id": 1}, pid=0, tid=7),
    ]


@pytest.mark.parametrize("step", [None, 3])
def test_kernel_time_goes_to_the_operator_that_launched_it(step, tmp_path):
    report = read_trace(write(tmp_path, training_step()), step=step)

    assert microseconds(report.op("aten::addmm")) == 1 + 40
    assert microseconds(report.op("aten::relu")) == 7  # Its kernel names the operator inside it.
    assert microseconds(report.op("aten::mm").phase("backward")) == 50 + 5  # These have only a correlation.
    assert microseconds(report.phase("optimizer")) == 3
    assert microseconds(report) == 106
    assert report.module("Linear_0").macs == report.macs == 2 * PRODUCT
    assert report.phase("optimizer").flops == 2 * (128 * 256 + 128)


def test_an_external_id_is_enough(tmp_path):
    events = [event for event in training_step() if event["cat"] != "cuda_runtime" and "splitK" not in event["name"]]
    next(event for event in events if event.get("args", {}).get("correlation") == 104)["args"]["External id"] = 9

    assert microseconds(read_trace(write(tmp_path, events)).op("aten::mm")) == 50


def test_an_external_id_that_repeats_the_correlation_is_not_trusted(tmp_path):
    events = [*one_product(), operator("aten::relu", 20, 10, (3, 5), id=2), *launched("gemm", 3, 50, 9, 2, id=2)]

    assert microseconds(read_trace(write(tmp_path, events)).op("aten::mm")) == 9


def test_the_roofline_is_that_of_the_device_that_ran_the_kernels(tmp_path):
    events = [operator("aten::mm", 0, 10, (8192, 8192), (8192, 8192)), *launched("gemm", 3, 50, 2000, 9, device=1)]

    roofline = read_trace(write(tmp_path, events, devices=("Tesla T4", H100))).roofline()

    assert roofline.least_seconds == pytest.approx(2 * 8192**3 / 989e12, rel=0.001)  # The H100 SXM's data sheet.
    assert roofline.lost_seconds == pytest.approx(0.002 - roofline.least_seconds)


@pytest.mark.parametrize("kernels", [[], launched("gemm", 3, 50, 9, 1, device=1)], ids=["idle GPU", "unknown GPU"])
def test_no_other_devices_peaks_are_used(kernels, tmp_path):
    report = read_trace(write(tmp_path, one_product() + kernels, devices=(H100, "Prototype 9")))

    assert report.hardware is None
    assert any("--hardware" in note for note in report.run.notes)
    with pytest.raises(fw.InputError, match="Name the hardware"):
        report.roofline()


@pytest.mark.parametrize(("kernel", "tf32"), [("sm90_xmma_gemm_f32f32_tf32f32", ("matmul",)), ("ampere_sgemm", ())])
def test_tf32_is_told_from_the_kernel(kernel, tf32, tmp_path):
    events = [operator("aten::mm", 0, 10, (3, 4), (4, 5), dtype="float"), *launched(kernel, 3, 50, 9, 1)]

    assert read_trace(write(tmp_path, events)).run.tf32 == tf32


def test_a_fused_kernels_span_is_counted_once(tmp_path):
    heads, rows = (2, 4, 64, 32), (2, 64, 4, 32)
    events = [
        operator("aten::scaled_dot_product_attention", 0, 60, *[heads] * 3, None, "0.", "True", None, "False"),
        operator("aten::_scaled_dot_product_flash_attention", 5, 50, *[heads] * 3, "0.", "True", "False", "0.17"),
        operator("aten::_flash_attention_forward", 10, 40, *[rows] * 3, None, None, "64", "64", "0.", "True", id=3),
        *launched("flash_fwd_kernel", 20, 100, 11, 77, id=3),
    ]

    report = read_trace(write(tmp_path, events))

    assert (report.macs, report.calls, microseconds(report)) == (2 * 4 * 64 * 64 * (32 + 32), 1, 11)


@pytest.mark.parametrize("layers", [1, 8])
def test_cudnn_lstm(layers, tmp_path):
    weights = [(32, 8), (32, 8), (32,), (32,)] * layers
    listed = weights if len(weights) <= 30 else []  # torch records no longer list.
    state = (layers, 3, 8)
    settings = ("2", "8", "0", str(layers), "False", "0.", "True", "False", "[]", None)
    events = [
        operator("aten::lstm", 0, 50, (5, 3, 8), [state, state], listed, "True", str(layers)),
        operator("aten::_cudnn_rnn", 5, 40, (5, 3, 8), listed, "4", (576 * layers,), state, state, *settings, id=2),
        *launched("LSTM_elementWise_fp", 20, 100, 11, 77, id=2),
    ]

    assert read_trace(write(tmp_path, events)).macs == 5 * 3 * layers * 2 * 32 * 8


def test_kernels_without_a_rule_are_uncounted_and_keep_their_time(tmp_path):
    events = [
        span("cpu_op", "Torch-Compiled Region: 0/0", 0, 100),
        operator("aten::mm", 5, 10, (3, 4), (4, 5), (3, 5), id=2),
        operator("triton_own_kernel", 20, 10, (3, 5), "15", id=3),
        operator("mylib::scan", 40, 20, (3, 5), id=4),
        operator("aten::empty_like", 41, 2, (3, 5), id=5),
        operator("mylib::wrapper", 110, 20, (3, 5), id=6),
        operator("aten::relu", 112, 10, (3, 5), id=7),
        operator("aten::_foreach_sqrt", 140, 10, [], id=8),
        *launched("gemm", 8, 1000, 1, 51, id=2),
        *launched("triton_own_kernel", 22, 1010, 2, 52, id=3),
        *launched("scan_kernel", 50, 1020, 4, 53, id=4),
        *launched("relu_kernel", 115, 1030, 8, 54, id=7),
        *launched("multi_tensor_apply_kernel", 145, 1040, 16, 55, id=8),
        *launched("void (anonymous namespace)::replayed<float>(float*)", 200, 1100, 32, 56),
        *launched("Memcpy HtoD (Pinned -> Device)", 210, 1200, 64, 57, category="gpu_memcpy", bytes=4096),
    ]
    path = write(tmp_path, events)

    with pytest.warns(fw.UncountedWarning):
        report = read_trace(path)

    times = {"triton::triton_own_kernel": 2, "mylib::scan": 4, "aten::_foreach_sqrt": 16, "kernel::replayed": 32}
    assert report.uncounted == dict.fromkeys(times, 1)
    assert {op: microseconds(report.op(op)) for op in times} == times
    assert microseconds(report) == 127
    assert report.op("kernel::Memcpy HtoD").bytes == 4096
    assert report.op("aten::mm").bytes == 2 * (12 + 20 + 15)  # Its `out=` tensor is written, and not read too.
    with pytest.raises(fw.UncountedError, match="mylib::scan"):
        read_trace(path, strict=True)


def test_a_rule_prices_a_compiled_triton_kernel(tmp_path):
    fw.rule("triton::trace_tests_kernel")(lambda call: fw.Cost(other_flops=3 * call.args[0].numel))
    events = [operator("trace_tests_kernel", 0, 10, (3, 5), "15", more={"kernel_backend": "triton"})]

    assert read_trace(write(tmp_path, events)).flops == 45


def test_a_graph_compiled_for_a_cpu_is_uncounted(tmp_path):
    events = [span("user_annotation", "## Call CompiledFxGraph fxyz ##", -5, 30), *one_product()]

    with pytest.warns(fw.UncountedWarning):
        report = read_trace(write(tmp_path, events))

    assert (report.macs, report.uncounted) == (60, {"torch.compile::graph": 1})


def test_kernels_left_over_from_the_warm_up_are_left_out(tmp_path):
    earlier = launched("gemm", -900, 2, 500, 40, id=77)[0]

    report = read_trace(write(tmp_path, [*one_product(), earlier, *launched("gemm", 3, 600, 9, 41, id=1)]))

    assert microseconds(report) == 9
    assert "Left out: 1 kernel launched before the recording began." in report.run.notes


def test_the_backward_threads_sequence_numbers_do_not_mix_with_the_forwards(tmp_path):
    def node(start, sequence):
        args = {"Sequence number": sequence, "Fwd thread id": 1}
        return span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", start, 50, args, tid=AUTOGRAD)

    events = [
        span("python_function", "nn.Module: Linear_0", 0, 20),
        operator("aten::mm", 5, 10, (3, 4), (4, 5), more={"Sequence number": 0}),
        span("python_function", "nn.Module: Linear_1", 30, 20),
        operator("aten::mm", 35, 10, (3, 5), (5, 6), more={"Sequence number": 1}),
        node(100, 1),
        span("python_function", "nn.Module: Linear_1", 102, 20, tid=AUTOGRAD),
        operator("aten::mm", 105, 10, (3, 5), (5, 6), tid=AUTOGRAD, more={"Sequence number": 0}),
        node(200, 0),
        operator("aten::mm", 205, 10, (4, 3), (3, 5), tid=AUTOGRAD),
    ]

    report = read_trace(write(tmp_path, events))

    assert (report.module("Linear_0").phase("backward").macs, report.phase("recompute").macs) == (60, 90)


@pytest.mark.parametrize("stride", [1, 2])
def test_an_old_convolution_is_priced_from_its_gradient(stride, tmp_path):
    x, weight, result = (1, 4, 8, 8), (4, 4, 1, 1), (1, 4, 8 // stride, 8 // stride)
    node = {"Sequence number": 5, "Fwd thread id": 1}
    events = [
        operator("aten::convolution", 0, 20, x, weight, *[None] * 7),
        operator("aten::cudnn_convolution", 2, 15, x, weight, *[None] * 7, more={"Sequence number": 5}),
        operator("CudnnConvolutionBackward", 100, 50, result, tid=AUTOGRAD, more=node),
        operator("aten::cudnn_convolution_backward", 105, 40, x, result, weight, *[None] * 8, tid=AUTOGRAD),
        operator("aten::cudnn_convolution_backward_weight", 110, 20, None, result, x, *[None] * 7, tid=AUTOGRAD),
        *launched("wgrad", 115, 200, 5, 7, tid=AUTOGRAD),
    ]
    for event in events:
        event.get("args", {}).pop("Concrete Inputs", None)

    report = read_trace(write(tmp_path, events))

    assert report.phase("forward").macs == report.phase("backward").macs == (8 // stride) ** 2 * 16


def test_a_convolution_without_its_scalars_is_uncounted_once(tmp_path):
    """Releases before 2.1 recorded no Concrete Inputs."""
    inputs = ((1, 3, 8, 8), (4, 3, 3, 3), (4,), *[None] * 6)
    events = [operator("aten::convolution", 0, 20, *inputs), operator("aten::_convolution", 2, 15, *inputs)]

    with pytest.warns(fw.UncountedWarning, match="stride"):
        assert read_trace(write(tmp_path, events)).uncounted == {"aten::convolution": 1}
