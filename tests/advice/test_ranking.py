"""What holds for advice of any kind: its order, its sum, its sources, and that odd reports do not break it."""

import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.advice.step import Step
from flopwatch.hardware import resolve
from flopwatch.render import advice as section
from flopwatch.report.compilation import Compilation, CompiledKernel
from flopwatch.report.records import Row, Timing
from tests.advice import models
from tests.advice.models import GPU, Model, ids, large, of_kind, places
from tests.trace.kineto import launched, operator, write
from tests.trace.recording import record

pytestmark = pytest.mark.filterwarnings("ignore::flopwatch.errors.UncountedWarning")

TESTS = Path(__file__).parents[1]
MISTAKES = {"attend": models.by_matmul, "activation": models.gelu_by_hand}


@pytest.fixture(scope="module")
def slow():
    looping = partial(torch.optim.AdamW, foreach=False)
    return large(batch=4, layers=3, vocabulary=50_257, precision="32-true", optimizer=looping, **MISTAKES)


def test_five_mistakes_are_five_entries_with_the_largest_gain_first(slow):
    advice = [each for each in fw.advise(slow) if each.saves_seconds]

    assert advice[0].kind == "matmul-precision"
    others = ["fusible-chain", "optimizer-loop", "unaligned-shape", "unfused-attention"]
    assert sorted(each.kind for each in advice[1:]) == others
    gains = [each.saves_seconds for each in advice]
    assert gains == sorted(gains, reverse=True)


def test_the_work_on_scores_is_no_part_of_a_chain(slow):
    assert places(slow, "fusible-chain") == ["blocks.0-2.activation"]


def test_like_layers_are_one_entry(slow):
    [advice] = of_kind(slow, "unfused-attention")

    assert advice.module == "blocks.0-2.attention"
    assert advice.modules == ("blocks.0.attention", "blocks.1.attention", "blocks.2.attention")


def test_the_gains_leave_what_the_products_need(slow):
    left = Step(slow, slow.hardware).seconds - sum(each.saves_seconds for each in fw.advise(slow))

    assert left > slow.matmul_flops / 989e12


def test_two_changes_to_the_same_time_gain_it_once(tmp_path):
    """A product of 100 us whose width is odd, and whose dtype is wide."""
    call = operator("aten::mm", 0, 5, (2048, 1001), (1001, 1024), id=1, dtype="float")
    report = fw.read_trace(write(tmp_path, [call, *launched("gemm", 1, 10, 100, 1, id=1)]))

    advice = fw.advise(report)

    assert [each.kind for each in advice] == ["matmul-precision", "unaligned-shape"]
    assert sum(each.saves_seconds for each in advice) < 100e-6 - 2 * 2048 * 1001 * 1024 / 989e12


@pytest.mark.parametrize(("exposed", "found"), [(15, 0), (25, 1)])
def test_what_gains_under_two_percent_is_left_out(exposed, found, tmp_path):
    events = [
        *launched("gemm", 1, 10, 1000 - exposed, 1),
        *launched("ncclKernel_AllReduce", 5, 1010 - exposed, exposed, 2),
    ]

    assert len(fw.advise(fw.read_trace(write(tmp_path, events)))) == found


def test_each_entry_says_all_that_a_user_needs(slow):
    printed = " ".join(str(slow).split())

    for each in fw.advise(slow):
        assert re.search(r"\d", each.evidence)
        assert "\n" not in each.change
        for part in (each.title, each.evidence, each.change, each.numerics, each.gain, each.basis):
            assert part
            assert part in each.text
            assert part in printed
    assert "an estimate of this step on" in printed


def test_the_host_sets_a_floor_under_faster_kernels():
    """Each product takes 43 us in float32, 6 us in bfloat16, and 10 us to launch."""
    with torch.device("meta"):
        model, x = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), torch.empty(1024, 1024)

    printed = " ".join(str(fw.count(model, x, weight_free=True, hardware=GPU)).split())

    assert "matmul-precision" in printed
    assert "Below the 40.0 us that its launches take, it needs CUDA graphs too" in printed


# Sources


def test_a_profile_gains_from_its_measured_times():
    report = fw.profile(Model(**MISTAKES), ids(2, 512), warmup=1, repeats=1, hardware="float32=1e11,bandwidth=1e10")

    [advice] = of_kind(report, "unfused-attention")
    assert advice.module == "blocks.0-1.attention"
    assert advice.saves_seconds < sum(report.module(path).seconds for path in advice.modules)
    assert sum(each.saves_seconds for each in fw.advise(report)) < report.seconds
    assert fw.advise(report, GPU)[0].kind == "launch-bound"


@pytest.mark.parametrize(("kernel", "gains"), [("bmm", True), ("_scaled_dot_product_flash_attention_for_cpu", False)])
def test_compiled_operators_share_their_modules_time(kernel, gains):
    counted = fw.count(Model(**MISTAKES), ids(2, 512))
    seconds = {"blocks.0.attention": 1.0, "blocks.1.attention": 1.0, "head": 8.0}
    times = (Row(path, "forward", "(all operators)", calls=0, seconds=each) for path, each in seconds.items())
    report = replace(
        counted,
        rows=(*counted.rows, *times),
        run=replace(counted.run, compiled=("",)),
        timing=Timing(method="", breakdown="module"),
        compilation=Compilation(kernels=(CompiledKernel(name=kernel),)),
    )

    advice = fw.advise(report, "float32=1e11,bandwidth=1e10")

    assert [(each.kind, each.saves_seconds < 2) for each in advice] == [("unfused-attention", True)] * gains


def test_the_estimate_of_a_compiled_step_takes_its_runs_as_fused():
    """Six operators that each read and write 1 GiB are one and a half."""
    model = models.Applying(lambda x: x.sin().cos().exp().tanh().abs().neg())
    report = fw.count(model, torch.empty(2**28, device="meta"), weight_free=True, hardware=GPU)

    step = Step(replace(report, run=replace(report.run, compiled=("",))), report.hardware)

    assert step.seconds == pytest.approx(1.5 * 2**31 / (0.8 * 3.35e12), rel=0.01)


def test_a_trace_of_a_cpu(tmp_path):
    model = Model(**MISTAKES)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        model(ids()).backward()
        optimizer.step()

    report = fw.read_trace(record(tmp_path / "trace.json", step, with_stack=True))

    assert {"unfused-attention", "fusible-chain", "optimizer-loop"} <= {each.kind for each in fw.advise(report, GPU)}
    assert places(report, "unfused-attention", GPU) == ["Model_0.Block_0-1.Attention_0"]
    assert sum(each.saves_seconds for each in fw.advise(report)) < report.seconds


def test_a_saved_report_gets_the_same_advice_without_torch(slow, tmp_path):
    slow.save(tmp_path / "slow.json")
    code = "import sys, flopwatch as fw; print(*fw.advise(fw.load(sys.argv[1]))); assert 'torch' not in sys.modules"

    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "slow.json"], capture_output=True, text=True, check=True
    )

    assert done.stdout == " ".join(map(str, fw.advise(slow))) + "\n"


@pytest.mark.parametrize("path", sorted(TESTS.glob("*/saved_version_1*.json")), ids=lambda path: path.stem)
def test_the_released_samples(path):
    report = fw.load(path)

    assert all(each.saves_seconds > 0 or each.saves_bytes > 0 for each in fw.advise(report, GPU))


def test_rows_without_calls_get_the_advice_that_needs_no_shapes(slow):
    old = replace(slow, rows=tuple(row._replace(call=None) for row in slow.rows))

    assert {"matmul-precision", "fusible-chain"} <= {each.kind for each in fw.advise(old)}


# Bad input and odd reports


def test_bad_input():
    bare = fw.count(nn.ReLU(), torch.ones(2))

    with pytest.raises(fw.InputError, match="takes a report"):
        fw.advise(nn.ReLU())
    with pytest.raises(fw.InputError, match=r'neither times nor a device.*hardware="h100-sxm"'):
        fw.advise(bare)
    with pytest.raises(fw.InputError, match="no known device"):
        fw.advise(bare, "h1000")
    assert "What to change" not in str(bare)


def odd_work():
    x, empty = torch.ones(16, 16, requires_grad=True), torch.ones(3, 0, 16)
    models.by_einsum(*[empty[None]] * 3)
    (empty @ empty.mT).softmax(-1).sin().cos().exp()
    (x.to_sparse() @ x).softmax(-1) @ x
    (x[0] @ x[1]).exp().sin().cos().item()
    (x.cfloat() @ x.cfloat()).exp() @ x.cfloat()
    x.long() @ x.long()
    torch.nested.nested_tensor([torch.ones(2, 16), torch.ones(3, 16)]).relu().sin().cos()
    torch.ones((2,) * 7).matmul(torch.ones(2)).softmax(0)
    (x @ x).sum().backward()
    x.detach().add_(x.grad).sqrt_().tolist()


@pytest.mark.filterwarnings("ignore:.*(nested|Sparse|complex)")
def test_odd_reports_break_nothing(slow):
    with fw.Profiler() as profiler:
        odd_work()
    odd = profiler.report
    reports = [odd, slow, fw.Report(), replace(odd, timing=None)]
    for change in ({"seconds": 0.0}, {"seconds": None}, {"call": None}, {"calls": 0}, {"bytes": 0}, {"macs": 0}):
        reports += [replace(each, rows=tuple(row._replace(**change) for row in each.rows)) for each in (odd, slow)]
    for whole in (odd, slow):
        reports += [*whole.by_phase().values(), *whole.by_op().values(), *whole.by_module(2).values()]

    for report in reports:
        for hardware in (GPU, "int8=1e12,bandwidth=1e9"):
            step = Step(report, resolve(hardware))
            gains = [each.saves_seconds for each in fw.advise(report, hardware)]
            assert min(gains, default=0) >= 0
            assert sum(gains) <= step.seconds * (1 + 1e-9)


def test_a_fault_in_the_advice_is_said_and_leaves_the_report(slow, monkeypatch):
    monkeypatch.setattr(section, "advice_for", lambda step: 1 / 0)

    printed = " ".join(str(slow).split())

    assert "No advice could be worked out, which is a fault in flopwatch: ZeroDivisionError" in printed
    assert "blocks" in printed


def test_a_slow_loader_hides_no_mistake_of_the_model():
    report = fw.count(Model(**MISTAKES), ids(8, 128), optimizer="adamw")
    waiting = replace(report, timing=Timing(method="", data_wait=0.01, between_steps=0.01))

    kinds = [each.kind for each in fw.advise(waiting, GPU)]

    assert kinds[0] == "data-wait"
    assert set(kinds[1:]) == {each.kind for each in fw.advise(report, GPU)} != set()
