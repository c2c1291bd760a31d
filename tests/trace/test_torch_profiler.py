"""The drop-in for torch.profiler."""

import gzip
import inspect
import json

import pytest
import torch
from torch.nn import functional

import flopwatch as fw
from flopwatch.compat import torch_profiler
from flopwatch.compat.torch_profiler import ProfilerActivity, profile, schedule, tensorboard_trace_handler
from tests.trace.recording import MODELS, NESTINGS, build, custom_operator

CPU = [ProfilerActivity.CPU]


def profiled(work, **options):
    with profile(activities=CPU, **{"with_flops": True, **options}) as profiler:
        work()
    return profiler


def total(events):
    return sum(event.flops for event in events)


def exported_flops(path):
    content = path.read_bytes()
    events = json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)["traceEvents"]
    return sum(event.get("args", {}).get("flops", 0) for event in events)


@pytest.mark.parametrize("name", MODELS)
def test_events_tables_and_exports_add_up_to_a_live_count(name, tmp_path):
    model, args = build(name)
    live = fw.count(model, args, backward=True)

    profiler = profiled(lambda: model(*args).sum().backward())
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    assert total(profiler.key_averages()) == pytest.approx(live.flops, rel=0.02)
    assert total(profiler.events()) == total(profiler.key_averages()) == exported_flops(tmp_path / "trace.json")


@pytest.mark.parametrize("name", [name for name in NESTINGS if NESTINGS[name][3] is not None])
def test_work_is_counted_once_where_events_nest(name):
    function, shapes, macs, other_flops = NESTINGS[name]
    args = [torch.ones(shape) for shape in shapes]

    assert total(profiled(lambda: function(*args)).events()) == 2 * macs + other_flops


@pytest.mark.parametrize("with_stack", [False, True])
def test_the_table_groups_by_shape_and_sorts_by_flops(with_stack):
    def work():
        with torch_profiler.record_function("block"):
            for length in (10, 20, 10):
                functional.conv1d(torch.ones(1, 5, length), torch.ones(100, 5, 1))

    averages = profiled(work, with_stack=with_stack).key_averages(group_by_input_shape=True)
    lines = averages.table(sort_by="flops", row_limit=2).splitlines()

    assert lines[1].split()[-2:] == ["Total", "KFLOPs"]
    assert [(line.split()[0], line.split()[-1]) for line in lines[3:5]] == [("aten::convolution", "20.000")] * 2


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize(("acc_events", "rows"), [(False, [3 + 4, 7 + 8]), (True, [3 + 4, 3 + 4 + 7 + 8])])
def test_each_cycle_of_a_schedule_is_priced(acc_events, rows, tmp_path):
    seen, export = [], tensorboard_trace_handler(str(tmp_path), use_gzip=True)

    def ready(profiler):
        export(profiler)
        seen.append(total(profiler.key_averages()))

    cycles = schedule(wait=1, warmup=1, active=2, repeat=2)
    with profile(activities=CPU, with_flops=True, schedule=cycles, on_trace_ready=ready, acc_events=acc_events) as p:
        for step in range(1, 9):
            torch.mv(torch.ones(step, 5), torch.ones(5))
            p.step()

    assert seen == [2 * 5 * count for count in rows]
    assert [exported_flops(path) for path in sorted(tmp_path.iterdir())] == [2 * 5 * 7, 2 * 5 * 15]


def test_accumulated_cycles_are_priced_though_nobody_looked_in_between():
    cycles = schedule(wait=0, warmup=1, active=1, repeat=3)
    with profile(activities=CPU, with_flops=True, schedule=cycles, acc_events=True) as profiler:
        for _ in range(6):
            torch.mv(torch.ones(3, 5), torch.ones(5))
            profiler.step()

    assert total(profiler.events()) == 3 * 2 * 15


def test_it_records_the_same_events_as_torch():
    model, args = build("lstm")
    with torch.profiler.profile(activities=CPU, with_flops=True) as theirs:
        model(*args)

    ours = profiled(lambda: model(*args))

    assert [event.name for event in ours.events()] == [event.name for event in theirs.events()]
    assert inspect.signature(profile) == inspect.signature(torch.profiler.profile)
    assert set(torch.profiler.__all__) <= set(torch_profiler.__all__)


def test_without_with_flops_nothing_is_added(tmp_path):
    profiler = profiled(lambda: torch.ones(3, 3) @ torch.ones(3), with_flops=False, record_shapes=True)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    assert total(profiler.events()) == exported_flops(tmp_path / "trace.json") == 0


def test_uncounted_operators_are_warned_about_once(tmp_path):
    op = custom_operator("copy", torch.clone)
    profiler = profiled(lambda: op(torch.cat([torch.ones(3)] * 40)))

    with pytest.warns(fw.UncountedWarning, match=r"leave out trace_tests::copy \(no rule\)\.") as caught:
        profiler.key_averages()
        profiler.events()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))

    assert len(caught) == 1


def test_a_trace_that_cannot_be_annotated_is_still_exported(tmp_path):
    with pytest.warns(UserWarning, match="carries no FLOPs"):
        profiled(lambda: None).export_chrome_trace(str(tmp_path / "trace.json"))

    assert "traceEvents" in json.loads((tmp_path / "trace.json").read_text())


@pytest.mark.gpu
def test_on_a_gpu():
    model, args = build("lstm")
    model, args = model.cuda(), tuple(arg.detach().cuda().requires_grad_() for arg in args)
    live = fw.count(model, args, backward=True)

    with profile(with_flops=True) as profiler:
        model(*args).sum().backward()

    assert total(profiler.events()) == pytest.approx(live.flops, rel=0.02)
