"""The traces of many ranks: who waits for whom, and the folders in which such traces really lie."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import flopwatch as fw
from flopwatch.importers.trace import workers
from tests.cli.commands import refusal, run
from tests.trace.jobs import GEMM, TRANSFER, Job, data_parallel
from tests.trace.kineto import document, operator, span

US = 1e-6


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(job, **options):
    job.write(Path(), **options)
    return fw.read_traces(".")


def waits(ranks):
    return [None if row.waited is None else round(row.waited / US) for row in ranks.rows]


def words(text):
    return " ".join(str(text).split())


def table(text):
    return [re.split(r" {2,}", line.strip()) for line in str(text).splitlines() if re.match(r" *(\d+|Rank)  ", line)]


def test_a_rank_that_computes_longer_whatever_the_clocks_say():
    ranks = read(data_parallel(slow={2: 300}))

    assert (ranks.straggler, waits(ranks)) == (2, [600, 600, 0, 600])
    assert [report.macs for report in ranks.reports.values()] == [120] * 4
    assert words(ranks).startswith("4 ranks")
    assert ranks.verdict == (
        "The straggler is rank 2: the others waited 600 us longer (median), and it came last in 2 of 2 collectives. "
        "Its device computes 600 us longer."
    )
    header, first, _, late, _ = table(ranks)
    assert header == ["Rank", "Span", "Compute", "Exposed comm.", "Idle", "Waited", "Came last"]
    assert first == ["0", "2.80 ms", "2.00 ms", "800 us", "0 s", "600 us", "0"]
    assert late == ["2", "2.80 ms", "2.60 ms", "200 us", "0 s", "0 s", "2"]
    assert "straggler is rank 2" in ranks._repr_html_()


def test_a_rank_that_waits_for_its_data():
    job = Job(3)
    job.compute(1000)
    job.load_data(1, 5000)
    job.compute(1000)
    job.collective()

    ranks = read(job)

    assert (ranks.straggler, waits(ranks)) == (1, [5000, 0, 5000])
    assert "Its device is idle 5.00 ms longer, mostly while the host loads data." in ranks.verdict


def test_the_straggler_s_partner_comes_last_in_its_other_group_and_is_not_blamed():
    job = Job(4)
    job.compute(1000, slow={3: 400})
    job.collective([0, 1], "tensor0")
    job.collective([2, 3], "tensor1")
    job.collective([0, 2], "data0")
    job.collective([1, 3], "data1")

    ranks = read(job)

    assert (ranks.straggler, waits(ranks)) == (3, [400, 400, 400, 0])
    assert [row.came_last for row in ranks.rows] == [0, 0, 1, 2]

    # Without rank 3's trace, rank 2's wait for it cannot be measured.
    partial = fw.read_traces(["rank0.json", "rank1.json", "rank2.json"])
    assert partial.straggler is None
    assert "could not be matched" in partial.verdict


@pytest.mark.parametrize(("extra", "straggler"), [(0, None), (10, None), (12, 1)])
def test_a_margin_under_a_hundredth_of_the_span_names_nobody(extra, straggler):
    ranks = read(data_parallel(slow={1: extra}))

    assert ranks.straggler == straggler
    assert ranks.verdict.startswith("No straggler") == (straggler is None)


@pytest.mark.parametrize(("extra", "straggler", "remark"), [(300, 2, "leave out"), (0, 0, "rests on")])
def test_a_profiler_that_starts_late_is_told_from_a_rank_that_is_always_late(extra, straggler, remark):
    job = Job(3)
    job.now[0] = 9000
    for _ in range(8):
        job.compute(1000, slow={2: extra})
        job.collective()

    ranks = read(job)

    assert ranks.straggler == straggler and f"{remark} the first 3 collectives" in ranks.verdict
    assert waits(ranks) == ([1500, 1500, 0] if extra else [0, 9000, 9000])


def test_a_near_tie_is_mentioned():
    ranks = read(data_parallel(6, slow={1: 490, 4: 500, 5: 200}))

    assert ranks.straggler == 4
    assert "Nearly as late: rank 1." in ranks.verdict


def late_in_steps(*delays):
    """Four ranks. Each step has its own slow ones."""
    job = Job(4)
    for number, slow in enumerate(delays):
        with job.step(number):
            job.compute(1000, slow)
            job.collective()
    return read(job)


def test_ranks_that_take_turns_are_not_healthy():
    ranks = late_in_steps(*({rank: 2000} for rank in range(4)))

    # Each waits 3 x 2,000 of 4 x 3,100.
    assert ranks.straggler is None
    assert "take turns to be late, and each waits for the others for 6.00 ms or more, 48.4%" in ranks.verdict


def test_turns_that_cost_more_than_the_straggler():
    ranks = late_in_steps(*({step % 4: 2000 + 300 * (step % 4 == 1)} for step in range(12)))

    assert ranks.straggler == 1 and "take turns to be late: even this one waited 18.0 ms" in ranks.verdict


def test_a_stall_in_one_step_is_told_from_the_rank_that_is_always_late():
    ranks = late_in_steps({1: 300}, {1: 300}, {1: 300, 2: 5000}, {1: 300})

    assert ranks.straggler == 2
    assert "one step of 4, ProfilerStep#2. In the rest, rank 1 is the latest, by 900 us." in ranks.verdict


@pytest.mark.parametrize(
    ("delays", "is_thin"),
    [([{0: 30}] * 3, True), ([{0: 30}] * 10, False), ([{0: 300}] * 3, False), ([{0: 300}, {0: 300}, {1: 200}], True)],
)
def test_thin_evidence_is_called_so(delays, is_thin):
    ranks = late_in_steps(*delays)

    assert ranks.straggler == 0 and ("evidence is thin" in ranks.verdict) == is_thin


def test_ranks_that_tie_all_come_last():
    assert [row.came_last for row in late_in_steps({2: 500, 3: 500}, {}).rows] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "loading", "cause"),
    [
        ("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", "5.00 ms", "4.90 ms longer loading data."),
        ("logging", "0 s", "No DataLoader accounts for that."),
    ],
)
def test_the_cause_without_a_gpu(name, loading, cause):
    for rank, before in enumerate([100, 5000]):
        events = [
            span("user_annotation", name, 0, before),
            operator("aten::mm", before, 10, (3, 4), (4, 5)),
            span("user_annotation", "gloo:all_reduce", before + 10, 5090 - before, tid=9),
        ]
        Path(f"rank{rank}.json").write_text(
            json.dumps(document([span("user_annotation", "ProfilerStep#1", 0, 5100), *events]))
        )

    ranks = fw.read_traces(".")

    assert ranks.straggler == 1 and cause in ranks.verdict
    assert table(ranks)[0][:4] == ["Rank", "Span", "Loading data", "In collectives"]
    assert table(ranks)[2][:4] == ["1", "5.10 ms", loading, "90.0 us"]


def test_unrelated_traces_point_to_diff():
    job = Job(2)
    job.compute(1000, slow={1: 300})

    assert "`flopwatch diff`" in read(job, name="run{}.json", states_rank=False).verdict


def test_a_subfolder_for_each_rank():
    for name in ("rank0", "rank1"):
        Path(name).mkdir()
    data_parallel(2, slow={1: 300}).write(Path(), "rank{}/trace.json", states_rank=False)

    assert fw.read_traces(".").straggler == 1
    for rank in range(2):
        Path(f"rank{rank}").rename(f"host{rank}")
    assert f"or {os.path.join('.', '*')} if each rank has its own" in refusal("trace .")


def test_other_commands_say_what_a_folder_and_a_table_of_ranks_are():
    data_parallel(2).write(Path())
    run("trace . -o table.json")

    assert re.search("folder of traces.*such as .*rank0.json", refusal("diff . ."))
    assert "table.json is a table of ranks" in refusal("show table.json")


def test_the_root_of_a_broadcast_does_not_come_last():
    job = Job(3)
    for rank, length in enumerate([20, 40, 40]):
        job.call(rank, length, kind="broadcast")
    job.compute(1000, slow={1: 500})
    job.collective()

    ranks = read(job)

    assert (ranks.straggler, [row.came_last for row in ranks.rows]) == (1, [0, 1, 0])


@pytest.mark.parametrize(
    ("kind", "payloads", "matched"),
    [
        ("allreduce", ([8, 8], [8, 8]), 2),
        ("allreduce", ([8, 8], [8]), 0),
        ("allreduce", ([8, 16], [16, 8]), 0),
        ("allreduce", ([8, 4, 16], [8, 16, 2]), 2),
        ("all_to_allv", ([8, 16], [24, 32]), 2),
        ("send", ([8], [8]), 0),
    ],
)
def test_calls_are_paired_only_beyond_doubt(kind, payloads, matched):
    job = Job(2)
    for rank, own in enumerate(payloads):
        for elements in own:
            job.call(rank, 500 - 300 * rank, kind=kind, elements=elements)

    ranks = read(job)

    assert [row.matched for row in ranks.rows] == [matched] * 2
    assert (ranks.straggler, waits(ranks)) == ((1, [600, 0]) if matched else (None, [None, None]))
    assert f"{2 * matched} of the ranks' {sum(map(len, payloads))} communication calls were matched" in words(ranks)


def test_all_to_alls_are_not_paired_by_order_where_other_calls_are_missing():
    job = Job(2)
    job.call(0, 900, kind="all_to_allv", elements=8)
    job.call(1, 100, kind="all_to_allv", elements=16)
    job.call(0, 100, elements=4)
    job.call(0, 100)
    job.call(1, 150)

    ranks = read(job)

    assert (ranks.straggler, waits(ranks)) == (None, [0, 50])


def test_a_rank_that_recorded_fewer_steps_does_not_seem_to_wait_less():
    data_parallel(3, slow={2: 300}, steps=(1, 2, 3)).write(Path())

    ranks = read(data_parallel(3, slow={2: 300}, steps=(3,)), ranks=[0])

    assert (ranks.straggler, waits(ranks)) == (2, [300, 300, 0])
    assert "The steps of rank 0 are not those of the rest" in words(ranks)


def test_a_collective_from_before_the_recording_is_not_paired():
    job = Job(2)
    job.call(0, 9000)
    job.events[0] = [event for event in job.events[0] if event.get("cat") == "kernel"]
    job.now[1] = job.now[0]
    job.compute(1000, slow={0: 500})
    job.collective()

    assert waits(read(job)) == [0, 500]


def test_the_verdict_on_some_ranks_says_so():
    ranks = read(data_parallel(128, slow={9: 300, 70: 900}), ranks=[0, 9])

    assert (ranks.straggler, ranks.world_size, list(ranks.reports)) == (9, 128, [0, 9])
    assert "2 of 128 ranks" in str(ranks) and "among these 2 ranks" in ranks.verdict


def test_hundreds_of_ranks_show_the_telling_ones():
    data_parallel(200, slow={150: 300, 77: -200}).write(Path())

    usual, two = run("trace . -o all.csv").out, run("trace . --top 2").out

    assert len(table(usual)) == 1 + 16 and max(map(len, usual.splitlines())) <= 80
    assert [row[0] for row in table(two)[1:]] == ["77", "150"]
    assert len(Path("all.csv").read_text().splitlines()) == 1 + 200


def test_other_files_in_the_folder_and_a_file_given_twice():
    paths = data_parallel(3, slow={1: 300}).write(Path(), "node_{}.1700000000.pt.trace.json.gz")
    fw.read_trace(paths[0], annotate="annotated.json").save("report.json")
    for name, text in {"notes.txt": "", "config.json": '{"lr": 1}', "._node.json": "\0\5", ".x.json": ""}.items():
        Path(name).write_text(text)
    Path("old.json").mkdir()

    for _ in range(2):  # The second run finds the first one's output.
        result = run(f"trace . {paths[1]} -o ranks.json")

        assert result.status == 0, result.err
        assert [Path(row["file"]) for row in json.loads(Path("ranks.json").read_text())["rows"]] == paths
        assert "copies of other traces: annotated.json." in words(result.out)
        assert "no traces: config.json." in words(result.out)


def test_a_folder_with_one_trace_is_that_trace():
    (path,) = data_parallel(4).write(Path(), ranks=[2])

    alone = run(f"trace {path} -o report.json")

    assert alone.status == 0
    assert run("trace .").out == run(f"trace {path} ./{path}").out == alone.out
    assert list(fw.read_traces(".").reports) == [2]
    assert run("trace . --annotate copy.json").status == 0


def test_several_cycles_give_the_latest_that_all_ranks_have_or_the_step_that_is_asked_for():
    data_parallel(3, slow={0: 300}, steps=(2, 3)).write(Path(), "host_{}.900.pt.trace.json")
    data_parallel(3, slow={1: 300}, steps=(6, 7)).write(Path(), "host_{}.1000.pt.trace.json")
    data_parallel(3, slow={2: 300}, steps=(10, 11)).write(Path(), "host_{}.1100.pt.trace.json", ranks=[0, 2])

    latest, picked = fw.read_traces("."), fw.read_traces(".", step=3)

    assert waits(latest) == [600, 0, 600] and "8 traces of 3 ranks" in words(latest)
    assert waits(picked) == [0, 300, 300] and not picked.unread
    assert "has ProfilerStep#4. Choose a step from 2 to 3, 6 to 7 or 10 to 11." in refusal("trace . --step 4")


def test_the_cycles_of_one_process_are_not_ranks():
    for time, steps in ((900, (1,)), (1000, (5, 6))):
        data_parallel(1, steps=steps).write(Path(), f"host_77.{time}.pt.trace.json", states_rank=False)

    result = run("trace . -o report.json")

    assert "2 traces of 1 rank" in words(result.out)
    assert fw.load("report.json").macs == 2 * 60


@pytest.mark.parametrize(
    ("name", "straggler", "note"),
    [("run7_rank-{}.json", 10, "from the file's name"), ("worker{}.json", 2, "from worker1.json as rank 0")],
)
def test_traces_that_do_not_state_their_ranks(name, straggler, note):
    job = data_parallel(12, slow={10: 300, 2: 20})

    ranks = read(job, name=name, ranks=[1, 2, 10], states_rank=False)

    assert ranks.straggler == straggler and note in words(ranks)


@pytest.mark.parametrize("states_rank", [True, False])
def test_traces_of_different_jobs_are_refused(states_rank):
    data_parallel(2).write(Path())
    data_parallel(4).write(Path(), "other{}.json", ranks=[3], states_rank=states_rank)

    assert re.search("different jobs.*other3.json", refusal("trace ."))


def test_a_folder_without_traces():
    assert "holds no traces" in refusal("trace .")
    Path("iteration_10").mkdir()
    assert "such as ./iteration_10" in refusal("trace .")
    for wrong in ([], None, [1]):
        with pytest.raises(fw.InputError, match="Give a folder"):
            fw.read_traces(wrong)


@pytest.mark.parametrize("name", ["rank{}.json", "rank{}.json.gz"])
@pytest.mark.parametrize("kept_bytes", [0, 12, 400])
def test_a_damaged_file_is_named_and_the_rest_are_kept(name, kept_bytes):
    damaged = data_parallel(slow={2: 300}).write(Path(), name)[1]
    damaged.write_bytes(damaged.read_bytes()[:kept_bytes])

    result = run("trace . -o ranks.md")

    assert result.status == 2 and damaged.name in result.err
    assert "among these 3 ranks is rank 2" in result.out and damaged.name in Path("ranks.md").read_text()
    with pytest.warns(RuntimeWarning, match=damaged.name):
        assert list(fw.read_traces(".").reports) == [0, 2, 3]
    with pytest.raises(fw.InputError, match=damaged.name):
        fw.read_traces(".", strict=True)


def test_every_format_has_the_verdict_and_names_stay_text():
    data_parallel(2, slow={1: 300}).write(Path(), "=<b>{}.json")
    names = [f"out.{extension}" for extension in ("json", "csv", "html", "md", "txt")]

    result = run("trace '=<b>0.json' '=<b>1.json' --hardware a100-sxm-80gb " + " ".join(f"-o {n}" for n in names))

    assert result.status == 0, result.err
    assert all("straggler is rank 1" in Path(name).read_text() for name in names)
    assert "=<b>" not in Path("out.html").read_text()
    first, second = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert (first["file"], second["is_straggler"]) == ("'=<b>0.json", "True")
    assert float(first["exposed_communication"]) == pytest.approx(2 * (300 + TRANSFER) * US)
    assert float(first["least_seconds"]) == fw.read_trace("=<b>0.json").roofline("a100-sxm-80gb").least_seconds


def test_outputs_that_cannot_be():
    data_parallel(2).write(Path())
    before = Path("rank1.json").read_bytes()

    assert "would replace the trace" in refusal("trace . -o rank1.json")
    assert "--annotate writes one trace" in refusal("trace . --annotate copy.json")
    assert "a table of ranks is saved as" in refusal("trace . -o out.hatchet")
    assert Path("rank1.json").read_bytes() == before and len(os.listdir()) == 2


def with_custom_operators():
    job = data_parallel(3, slow={1: 300})
    for rank in job.ranks:
        job.kernel(rank, "mylib::scan", "scan_kernel", 50, (7, rank + 1))
        job.kernel(rank, "mylib::fails", GEMM, 50, (2,))
    return job.write(Path())


def test_uncounted_work_warns_once_or_fails_strict():
    with_custom_operators()

    with pytest.warns(fw.UncountedWarning, match="mylib::scan") as caught:
        fw.read_traces(".")
    with pytest.raises(fw.UncountedError):
        fw.read_traces(".", strict=True)

    assert len(caught) == 1
    assert run("trace . --strict -o out.csv").status == 1 and not Path("out.csv").exists()


@pytest.fixture
def processes(monkeypatch):
    """Even small files go to two workers. Their processes are listed."""
    started, start = [], subprocess.Popen
    monkeypatch.setattr(workers, "worker_count", lambda *_: 2)
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **more: started.append(start(*args, **more)) or started[-1])
    monkeypatch.setattr("flopwatch.rules.table._USERS", {})
    return started


@pytest.mark.filterwarnings("ignore::flopwatch.UncountedWarning")
def test_workers_give_the_same_reports_with_the_user_s_rules(processes):
    paths = with_custom_operators()
    fw.rule("mylib::scan")(lambda call: fw.Cost(macs=call.args[0].numel))
    fw.rule("mylib::fails")(lambda call: 1 / 0)

    ranks = fw.read_traces(".")

    assert [report.macs for report in ranks.reports.values()] == [120 + 7, 120 + 14, 120 + 21]
    assert list(ranks.reports.values()) == list(map(fw.read_trace, paths))
    assert [process.poll() is None for process in processes] == [False, False]


def test_ctrl_c_ends_the_workers(processes, heeding_ctrl_c):
    with_custom_operators()
    fw.rule("mylib::scan")(lambda call: signal.raise_signal(signal.SIGINT))

    assert run("trace .") == (130, "", "")
    assert [process.poll() is None for process in processes] == [False, False]


@pytest.mark.filterwarnings("ignore::flopwatch.UncountedWarning")
def test_a_worker_that_is_killed_costs_only_its_file(processes):
    with_custom_operators()

    @fw.rule("mylib::scan")
    def kill_the_first_worker(call):
        if call.args[0].shape == (7, 1):
            processes[0].kill()
            processes[0].wait()
        return fw.Cost()

    with Path("rank0.json").open("a") as largest:
        largest.write(" " * 1000)
    with pytest.warns(RuntimeWarning, match="rank0.json was ended"):
        assert list(fw.read_traces(".").reports) == [1, 2]


@pytest.mark.parametrize("interpreter", ["absent", shutil.which("false")])
def test_files_are_read_in_turn_where_no_worker_starts(processes, monkeypatch, interpreter):
    monkeypatch.setattr(sys, "executable", interpreter)

    assert read(data_parallel(slow={2: 300})).straggler == 2


def test_a_script_needs_no_main_guard_and_no_torch():
    for path in data_parallel(slow={2: 300}).write(Path()):
        with path.open("a") as stream:
            stream.write(" " * 5_000_000)
    Path("script.py").write_text("import flopwatch as fw\nprint('once', fw.read_traces('.').straggler)\n")
    Path("torch.py").write_text("raise SystemExit('torch was imported')\n")

    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)

    assert (done.stdout, done.stderr) == ("once 2\n", "")


@pytest.mark.parametrize(
    ("sizes", "cores", "free", "count"),
    [([1e5] * 8, 8, 64e9, 1), ([1e8] * 8, 3, 64e9, 3), ([1e9] * 8, 8, 16e9, 3), ([2e9] * 2, 8, 1e9, 1)],
)
def test_workers_are_bounded_by_the_work_the_cores_and_the_memory(sizes, cores, free, count):
    assert workers.worker_count(sizes, cores, free) == count


def test_real_processes_of_which_one_sleeps(tmp_path):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("sleeping_rank.py")
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", *rendezvous, script, tmp_path],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]

    latest, earlier = fw.read_traces(tmp_path), fw.read_traces(tmp_path, step=3)

    assert (latest.straggler, earlier.straggler) == (2, 1)
    assert [row.matched for row in latest.rows] == [2, 2, 2]
    # Forward, and the weight's gradient.
    assert [report.macs for report in earlier.reports.values()] == [2 * 4 * 16 * 8] * 3
