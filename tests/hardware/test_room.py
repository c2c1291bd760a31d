from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.hardware import known_devices, resolve
from flopwatch.hardware.room import room_on
from flopwatch.report.records import Memory, Row, Run

GIB = 2**30
H100 = resolve("h100-sxm")


def peaking_at(gibibytes, hardware=H100, **more):
    run = Run(weight_free=True, dispatched_as=hardware.name, recipe="training step; AdamW")
    return fw.Report(memory=Memory(parameters=int(gibibytes * GIB)), hardware=hardware, run=run, **more)


def words(report):
    return " ".join(str(report).split())


# Of 79.17 GiB, (79.17 - 2) / 1.093 = 70.6 are left at worst, and (79.17 - 0.5) / 1.028 = 76.5 at best.
@pytest.mark.parametrize(
    ("gibibytes", "verdict", "phrases"),
    [
        (70.5, "fits", ["Fits NVIDIA H100 SXM.", "8.67 GiB for the context", "take 2.47 GiB to 8.56 GiB"]),
        (70.7, "tight", ["A tight fit on NVIDIA H100 SXM."]),
        (76.6, "does not fit", ["Does not fit NVIDIA H100 SXM.", "2.57 GiB for the context"]),
        (79.67, "does not fit", ["the peak alone is 512 MiB too much"]),
    ],
)
def test_the_verdict_leaves_room_and_says_what_it_rests_on(gibibytes, verdict, phrases):
    report = peaking_at(gibibytes)

    assert (report.verdict, report.verdict_caveats) == (verdict, ())
    section = words(report).partition("Peak memory:")[2]
    for phrase in [*phrases, "Recipe training step; AdamW", "Usable 79.2 GiB, as reported to PyTorch"]:
        assert phrase in section


def test_there_is_no_verdict_without_a_peak_or_a_size():
    report = peaking_at(1)
    unknown = [report.phase("forward"), replace(report, hardware=None), peaking_at(1, replace(H100, memory_bytes=None))]

    assert [each.verdict for each in unknown] == [None] * 3


def test_usable_memory_is_a_little_under_the_listed_and_names_its_source():
    for name, device in known_devices().items():
        room = room_on(device)
        assert 0.9 * device.memory_bytes < room.usable_bytes <= device.memory_bytes, name
        assert (room.basis == "reported") == ("for usable memory" in device.source), name


def test_an_estimate_is_called_one(capsys):
    assert "an estimate" in words(peaking_at(1, resolve("mi300x")))
    assert main(["hardware", "mi300x"]) == 0
    assert "188 GiB, an estimate" in capsys.readouterr().out  # 98 % of 192.


def test_a_peak_from_other_kernels_has_a_caveat():
    layer, x = nn.Linear(4, 4), torch.ones(1, 4)
    followed = fw.count(layer, x, hardware="h100-sxm", weight_free=True)

    assert followed.verdict_caveats == ()
    for report, kernels in [
        (fw.count(layer, x, hardware="h100-sxm"), "a CPU"),
        (fw.count(layer, x, hardware="tpu-v5e", weight_free=True), "a CPU"),
        (replace(followed, hardware=resolve("t4")), "NVIDIA H100 SXM"),
    ]:
        assert "subject to the caveat below" in words(report)
        assert f"Caveat The peak was found with the kernels of {kernels}." in words(report)


@pytest.mark.parametrize(
    ("row", "caveat"),
    [
        (Row("", "forward", "mylib::fused", uncounted="no rule"), "uncounted"),
        (Row("", "backward", "c10d::allreduce_", communicated_bytes=8), "communication library"),
    ],
)
def test_memory_that_cannot_be_seen_has_a_caveat(row, caveat):
    (found,) = peaking_at(1, rows=(row,)).verdict_caveats

    assert caveat in found


def test_an_optimizers_first_step_has_a_caveat():
    layer = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(layer.parameters())
    said = []
    for _ in range(2):
        with fw.Counter(layer, memory=True) as counter:
            layer(torch.ones(1, 4)).sum().backward()
            optimizer.step()
        said.append("made its state" in " ".join(replace(counter.report, hardware=H100).verdict_caveats))

    assert said == [True, False]


def test_a_report_of_the_first_release_gets_a_verdict():
    report = fw.load(Path(__file__).parents[1] / "report" / "saved_version_1.json")

    assert sum(report.memory.by_part.values()) == report.peak_bytes == 8 * GIB
    assert replace(report, hardware=resolve("rtx-4060")).verdict == "does not fit"
    assert replace(report, hardware=H100).verdict == "fits"
