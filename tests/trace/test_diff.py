"""Two traces compared by time. Times are in microseconds."""

import re
from pathlib import Path

import pytest

import flopwatch as fw
from tests.cli.commands import refusal, run
from tests.trace.jobs import GEMM, Job

SOFTMAX, GELU = "softmax_warp_forward", "vectorized_elementwise_kernel"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trace(name, product=100, last=("aten::_softmax", SOFTMAX, 30), steps=1, marks_steps=True, layers=4):
    """A step has a product in each layer, a gap of 50, and one more kernel. Steps are 1,000 apart."""
    job = Job(1)
    for number in range(steps):
        with job.step(number) if marks_steps else job.around("train"):
            for layer in range(layers):
                with job.module(f"Block_{layer}"), job.module(f"Linear_{layer}", depth=2):
                    job.kernel(0, "aten::mm", GEMM, product, (3, 4), (4, 5))
            job.load_data(0, 50)
            job.kernel(0, *last, (3, 5), "1", "False")
            job.load_data(0, 1000)
    return job.write(Path(), name, states_rank=False)[0]


def microseconds(change):
    return tuple(round(seconds * 1e6, 3) for seconds in change)


def listed(changes):
    return [(change.name, change.status, *microseconds(change.seconds)) for change in changes]


def cells(text, start):
    return next(re.split(r" {2,}", line.strip()) for line in str(text).splitlines() if line.startswith(start))


def test_times_by_clock_kind_kernel_module_and_operator():
    changes = fw.diff(trace("old.json"), trace("new.json.gz", product=150, last=("mylib::act", GELU, 10)))

    clock = {name: microseconds(change) for name, change in changes.device_time.items()}
    assert (clock["span"], clock["busy"], clock["idle"]) == ((480, 660), (430, 610), (50, 50))
    assert clock["unpriced"] == (0, 10)
    assert listed(changes.kernels) == [(GEMM, "changed", 400, 600), (SOFTMAX, "removed", 30, 0), (GELU, "added", 0, 10)]
    assert listed(changes.kernel_kinds)[0] == ("matmul", "changed", 400, 600)
    assert [change.name for change in changes.operators] == ["aten::mm", "aten::_softmax", "mylib::act"]
    assert cells(changes, "Span") == ["Span", "480 us", "660 us", "+180 us", "+37.5%"]
    assert cells(changes, "Block_0-3.Linear_0 x4")[1:] == ["400 us", "600 us", "+200 us", "+50.0%"]
    assert cells(changes, SOFTMAX)[1:5] == ["30.0 us", "-", "-30.0 us", "removed"]
    titles = re.findall(r"^(\w.*?) -{3,}", str(changes), re.MULTILINE)
    assert titles[1:6] == [
        "Device time",
        *(f"Time by {by}" for by in ("kind of kernel", "kernel", "module", "operator")),
    ]


def test_long_paths_are_shortened_and_stay_apart():
    def nested(name, length):
        job = Job(1)
        for number, top in enumerate(["TextEncoderWithProjection_0", "VisionEncoderWithProjection_0"]):
            with job.module(top), job.module(f"MultiHeadSelfAttention_{number}", depth=2):
                for leaf in [f"Linear_{number}", "Conv1d_0"][: number + 1]:
                    with job.module(leaf, depth=3):
                        job.kernel(0, "aten::mm", GEMM, length, (3, 4), (4, 5))
        return job.write(Path(), name)[0]

    lines = str(fw.diff(nested("old.json", 100), nested("new.json", 150))).splitlines()

    assert cells("\n".join(lines), "...MultiHeadSelfAttention_0.Conv1d_0")[1:3] == ["100 us", "150 us"]
    assert len({line.split()[0] for line in lines if "Linear_0" in line}) == 2


def test_a_saved_report_compares_as_its_trace_does():
    old, new = trace("old.json"), trace("new.json", product=150)
    fw.read_trace(old).save("saved.json")

    assert run(f"diff saved.json {new}") == run(f"diff {old} {new}") == (0, f"{fw.diff(old, new)}\n", "")


def test_more_steps_are_no_slowdown():
    one, three = trace("one.json"), trace("three.json", steps=3)

    changes = fw.diff(one, three)

    assert changes.is_per_step and "all figures are per step. Old: 1. New: 3" in changes.warnings[0]
    assert microseconds(changes.device_time["span"]) == (480, 480)
    assert (changes.kernels, changes.operators, changes.modules) == ((), (), ())
    assert changes.totals["macs"] == (240, 240)
    assert run(f"diff {one} {three} --fail-above 0").status == 0
    assert run(f"diff {three} {trace('deeper.json', steps=2, layers=5)} --fail-above 5%").status == 1


def test_the_gap_between_steps_is_compared_where_both_have_one():
    changes = fw.diff(trace("two.json", steps=2), trace("three.json", steps=3, product=110))

    assert microseconds(changes.device_time["idle_before"]) == (1000, 1000)
    assert listed(changes.kernels) == [(GEMM, "changed", 400, 440)]


def test_unmarked_steps_get_a_warning():
    one, three = trace("one.json", marks_steps=False), trace("three.json", steps=3, marks_steps=False)

    assert "different numbers of steps: the new one has 3 times the MACs" in fw.diff(one, three).warnings[0]
    assert fw.diff(one, one).warnings == ()
    assert "The new trace marks no steps" in fw.diff(trace("marked.json", steps=3), three).warnings[0]


def test_one_step_of_each():
    two, three = trace("two.json", steps=2), trace("three.json", steps=3, product=110)
    fw.read_trace(two).save("saved.json")

    assert cells(run(f"diff {two} {three} --step 1").out, "Span")[1:3] == ["480 us", "520 us"]
    assert "no ProfilerStep#2" in refusal(f"diff {two} {three} --step 2")
    assert "both sides are reports" in refusal("diff saved.json saved.json --step 1")


def test_hundreds_of_uncounted_operators_make_a_short_warning_and_a_short_table():
    job = Job(1)
    for number in range(300):
        job.kernel(0, f"mylib::op{number}_{'x' * 100}", f"kernel{number}", 20 + number, (3,))
    (many,) = job.write(Path(), "many.json")

    result = run(f"diff {trace('few.json')} {many} --top 2")

    (warning,) = (text for text in fw.diff("few.json", many).warnings if "uncounted" in text)
    assert "too low: mylib::op299_" in warning and "297 more" in warning and len(warning) < 240
    assert max(map(len, result.out.splitlines())) <= 80
    # All but the old product and the longest new kernel: 20 + 21 + ... + 318.
    assert cells(result.out, "(300 others)")[1:3] == ["30.0 us", "50.5 ms"]


def without_shapes(path):
    Path("bare.json").write_text(re.sub('"(Input|Concrete) ', '"Other ', path.read_text()))
    return "bare.json"


@pytest.mark.parametrize("sides", ["bare.json full.json", "full.json bare.json", "bare.json bare.json"])
def test_a_trace_without_shapes_has_times_to_compare_and_no_counts(sides):
    without_shapes(trace("full.json"))

    changes, result = fw.diff(*sides.split()), run(f"diff {sides} --fail-above 5%")

    assert "shapes" in changes.why_no_counts and not {"macs", "flops", "bytes"} & set(changes.totals)
    assert not any(any(module.macs) for module in changes.modules) and "not compared" in repr(changes)
    assert cells(result.out, "Span")[1:3] == ["480 us", "480 us"]
    assert "are not compared" in result.out and "Totals" not in result.out and "Modules:" not in result.out
    assert result.status == 2 and "budget cannot be checked" in result.err


def test_counts_are_compared_only_where_like_shares_are_priced():
    priced = trace("priced.json")
    little, half, most = (trace(f"{time}.json", last=("mylib::act", GELU, time)) for time in (20, 400, 1600))

    assert "100% of the old side's working time, and 50% of the new" in fw.diff(priced, half).why_no_counts
    assert fw.diff(priced, little).totals["macs"] == fw.diff(half, most).totals["macs"] == (240, 240)
    assert "Uncounted calls are not in that" in run(f"diff {half} {most} --fail-above 5%").out


def test_the_notes_of_two_traces_are_not_set_against_each_other():
    full = trace("full.json")

    (note,) = (
        text
        for text in fw.diff(full, without_shapes(full)).warnings
        if "not compared" not in text and "uncounted" not in text
    )

    assert note.startswith("Of the new trace alone: The trace holds no shapes")


def test_a_damaged_trace_is_refused_as_a_trace():
    old, new = trace("old.json"), trace("new.json")
    new.write_bytes(new.read_bytes()[:-300])

    assert "new.json is truncated" in refusal(f"diff {old} {new}")


def test_a_trace_against_a_count_has_no_times():
    changes = fw.diff(fw.Report(), trace("new.json"))

    assert (changes.device_time, changes.kernels, changes.operators) == ({}, (), ())
    assert "Device time" not in str(changes)


def test_counts_are_not_shared_among_steps_that_do_not_hold_them():
    def with_a_kernel_outside(name, steps):
        job = Job(1)
        for number in range(steps):
            with job.step(number):
                job.kernel(0, "aten::mm", GEMM, 100, (3, 4), (4, 5))
        job.load_data(0, 1000)
        job.kernel(0, "aten::mm", GEMM, 100, (30, 4), (4, 5))
        return job.write(Path(), name, states_rank=False)[0]

    changes = fw.diff(with_a_kernel_outside("four.json", 4), with_a_kernel_outside("one.json", 1))

    assert "work outside its steps" in changes.why_no_counts and "macs" not in changes.totals
