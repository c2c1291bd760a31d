"""The wait for batches in `flopwatch run`, `profile` and `Profiler`, with real DataLoaders on a simulated clock."""

import gc
import sys

import pytest
import torch
from torch.utils.data import DataLoader

import flopwatch as fw
from flopwatch.report.records import OVERHEAD
from tests.timing.scripts import SETUP, notes
from tests.timing.simulated import HARDWARE, Net, SlowOptimizer, wait

STEP = 1 + 3 + 20 + 45 + 7
"""The simulated seconds of a Net's forward and backward, and of its optimizer."""
START = f"""{SETUP}
from torch.utils.data import DataLoader
from tests.timing.simulated import Net, SlowOptimizer, wait
from tests.timing.test_data_wait import Slow
model = Net()
optimizer = SlowOptimizer(model.parameters())
loader = DataLoader(Slow(), batch_size=2)
"""


class Slow(torch.utils.data.Dataset):
    """A batch of two takes 500 seconds, and has a product of its own."""

    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        wait(250)
        return torch.ones(4) @ torch.ones(4, 4)


PLACES = {
    "before forward": ("x = fetch()", "", "", 1),
    "before backward": ("", "x = fetch()", "", 1),
    "after backward": ("", "", "x = fetch()", 1),
    "inside accumulation": ("x = fetch()", "", "", 3),
}
FETCHES = {
    "DataLoader": "batches = iter(loader)\nfetch = lambda: next(batches)",
    "function": "def get_batch():\n    wait(500)\n    return torch.ones(2, 4)\nfetch = lambda: get_batch()",
    "method": "class Shards:\n    def next_batch(self):\n        wait(500)\n        return torch.ones(2, 4)\n"
    "fetch = lambda: Shards().next_batch()",
    "accelerate": "from accelerate.data_loader import DataLoaderShard\n"
    "def epochs():\n    while True:\n        yield from DataLoaderShard(Slow(), batch_size=2)\n"
    "batches = epochs()\nfetch = lambda: next(batches)",
    "unknown": "def forever():\n    while True:\n        wait(500)\n        yield torch.ones(2, 4)\n"
    "batches = forever()\nfetch = lambda: next(batches)",
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("loader", FETCHES)
def test_run_sets_the_wait_apart_wherever_the_loader_is_called(run, simulated_time, loader, place):
    first, second, third, passes = PLACES[place]
    code = f"""{FETCHES[loader]}
x = torch.ones(2, 4)
for _ in range(5):
    for _ in range({passes}):
        {first}
        loss = model(x).sum()
        {second}
        loss.backward()
        {third}
    optimizer.step()
    optimizer.zero_grad()
"""

    _, report = run(START, code)

    assert report.seconds == pytest.approx(passes * (STEP - 7) + 7)
    assert report.timing.between_steps == pytest.approx(500 * passes)
    assert "aten::mv" not in report.by_op() and report.op(OVERHEAD).seconds < STEP
    if loader == "unknown":
        assert report.data_wait is None
        assert "No loader that flopwatch knows explains" in notes(report)
    else:
        assert report.data_wait == 500 * passes
        assert "Data wait" in str(report) and "No loader" not in notes(report)


def test_run_shares_out_the_start_of_an_epoch_and_leaves_out_an_evaluation(run, simulated_time):
    code = """
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            wait(300)
            return iter(torch.ones(3, 2, 4))

    for step, x in enumerate(x for _ in range(3) for x in DataLoader(Stream(), batch_size=None)):
        model(x).sum().backward()
        optimizer.step()
        wait(11)
        if step % 3 == 2:
            with torch.no_grad():
                for x in DataLoader(Slow(4), batch_size=2):
                    model(x)
    """

    _, report = run(START, code)

    assert report.data_wait == 2 * 300 / 6  # Steps 3 to 8 are followed by two starts.
    assert report.timing.between_steps == pytest.approx(report.data_wait + 4 * 11 / 6)  # Two lead to an evaluation.


def test_a_function_that_runs_a_model_for_its_batch_is_no_wait(run, simulated_time):
    code = """
    teacher = Net()
    def sample_batch():
        with torch.no_grad():
            teacher(torch.ones(2, 4))
        return torch.ones(2, 4)

    for _ in range(5):
        model(sample_batch()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    _, report = run(START, code)

    assert (report.data_wait, report.seconds) == (None, STEP + 1 + 3 + 20)


def test_a_batch_function_can_still_be_sent_to_another_process(run, simulated_time, tmp_path):
    (tmp_path / "shards_of_a_test.py").write_text(
        "from tests.timing.simulated import wait\ndef load_batch():\n    wait(500)\n"
    )
    code = """
    import functools, pickle
    from shards_of_a_test import load_batch
    def read_batch(number):
        return number
    held = functools.partial(read_batch, 7)
    for _ in range(5):
        load_batch()
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
        assert pickle.loads(pickle.dumps(load_batch)) is load_batch
        assert pickle.loads(pickle.dumps(held))() == 7
    """

    status, report = run(START, code)

    assert (status, report.data_wait) == (0, 500)
    assert not hasattr(sys.modules.pop("shards_of_a_test").load_batch, "__wrapped__")


@pytest.mark.parametrize("loader", ["DataLoader", "function", "unknown"])
def test_a_wait_beside_a_compiled_model(run, simulated_time, loader):
    code = f"""{FETCHES[loader]}
model = torch.compile(torch.nn.Linear(4, 4), backend="aot_eager")
optimizer = SlowOptimizer(model.parameters())
for _ in range(5):
    loss = model(torch.ones(2, 4)).sum()
    fetch()
    loss.backward()
    optimizer.step()
"""

    _, report = run(START, code)

    assert (report.seconds, report.timing.between_steps) == (pytest.approx(7), pytest.approx(500))
    assert report.data_wait == (None if loader == "unknown" else 500)


def test_stop_goes_on_until_the_workers_queue_is_used_up(run):
    code = """
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    for step, x in enumerate(torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1, prefetch_factor=3), 1):
        open("steps", "w").write(str(step))
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    """

    _, report = run(SETUP, code, "--stop")

    with open("steps") as file:  # Three to the timed step, three from the queue, six to measure, and the next begins.
        assert file.read() == "13"
    assert report.data_wait > 0 and "the mean of 6 steps" in notes(report)


def test_profile_and_profiler_set_the_wait_apart(simulated_time):
    model = Net()
    optimizer, loader = SlowOptimizer(model.parameters()), DataLoader(Slow(), batch_size=2)
    gc.collect()  # A monitor of an earlier test may still be timing loaders.
    plain = DataLoader.__iter__

    def step():
        loss = model(torch.ones(2, 4)).sum()
        next(iter(loader))
        loss.backward()
        optimizer.step()

    with fw.Profiler(model) as profiler:
        step()
    for report in (profiler.report, fw.profile(step, hardware=HARDWARE, warmup=1, repeats=2)):
        assert (report.seconds, report.data_wait, report.timing.between_steps) == (pytest.approx(STEP), 500, 500)
        assert report.macs == fw.count(model, torch.ones(2, 4), backward=True).macs
        assert "loader's own work is in no row" in notes(report)
    assert fw.count(step).macs == report.macs + 2 * 16
    assert DataLoader.__iter__ is plain


def test_a_device_waits_only_once_it_has_run_out_of_work(accelerator):
    model, batches = Net(), iter(DataLoader(Slow(), batch_size=2))

    with fw.Profiler(model) as profiler:
        model(torch.ones(2, 4))
        next(batches)

    assert profiler.report.data_wait == pytest.approx(500 - 20, abs=0.1)  # Its last kernel runs meanwhile.


def test_run_adds_up_the_padding_of_an_accumulation(run):
    code = """
    model = torch.nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        for length in (4, 1):
            model(torch.ones(1, 5, 4), src_key_padding_mask=torch.arange(5)[None] >= length).sum().backward()
        optimizer.step()
    """

    _, report = run(SETUP, code)

    assert (report.run.masked_positions, report.run.padding_tokens) == (10, 1 + 4)
