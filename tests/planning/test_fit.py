"""Every figure of the table is held to direct counts, which share none of its short cuts."""

import csv
import json
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import flopwatch as fw
from flopwatch.hardware import resolve
from flopwatch.hardware.room import ALLOCATOR_SHARE, CONTEXT_BYTES, room_on
from flopwatch.planning.fitting.search import largest
from flopwatch.progress import Progress
from tests.cli.commands import refusal, report_of, run

MIB = 2**20
GPT = {"settings": {"layers": 2, "width": 128, "heads": 2, "vocab": 4096}, "seq": 64}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 4096,
    "max_position_embeddings": 2048,
}
OWN = """
import torch
from torch import nn

def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)), torch.ones(4, 3, 64, 64)

class AtMostFive(nn.Conv2d):
    def forward(self, images):
        if len(images) > 5:
            raise ValueError("too many images")
        return super().forward(images)

def limited():
    return AtMostFive(3, 8, 3), torch.ones(1, 3, 8, 8)

class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids):
        return sum(self.table(ids).unbind(1))

def recurrent():
    return Recurrent(), torch.zeros(1, 8, dtype=torch.int64)

class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x).repeat(1, 4096 if self.training else 1)

def in_train_mode():
    return Widening(4, 4), torch.ones(1, 4)

def in_eval_mode():
    return Widening(4, 4).eval(), torch.ones(1, 4)

def frozen():
    return nn.Sequential(nn.Linear(10, 20).requires_grad_(False), nn.Linear(20, 5)), torch.ones(1, 10)

def broken():
    return nn.Linear(3, 3), torch.ones(1, 4)
"""


def device(mib, like="rtx-4090"):
    """One on which a peak of so many MiB fits."""
    memory = CONTEXT_BYTES[1] + int(mib * MIB * (1 + ALLOCATOR_SHARE[1]))
    return replace(resolve(like), name="small", origin="given", memory_bytes=memory)


def check_against_counts(table, target, hardware, **model):
    room = room_on(hardware)

    def peak(row, **change):
        return fw.count_target(target, hardware=hardware, **(model | change), **row.options).peak_bytes

    for row in (row for row in table.rows if not row.reason):
        assert (row.recipe, row.peak_bytes) == (row.recipe, peak(row))
        assert row.verdict == room.verdict(row.peak_bytes)
        sizes = [("batch", row.largest_batch, row.batch_limit), ("seq", row.longest_context, row.context_limit)]
        for name, size, limit in sizes:
            if size:
                assert peak(row, **{name: size}) <= room.fits_up_to, row.recipe
            if limit == "memory":
                assert peak(row, **{name: size + 1}) > room.fits_up_to, row.recipe


def by_name(table):
    return {row.recipe: row for row in table.rows}


@pytest.fixture
def own():
    Path("own.py").write_text(OWN)
    return "own.py"


@pytest.fixture
def llama():
    for library in ("transformers", "peft", "bitsandbytes"):
        pytest.importorskip(library)
    Path("config.json").write_text(json.dumps(LLAMA))
    return "hf:config.json"


def test_a_language_model_agrees_with_direct_counts(llama):
    hardware = device(15)
    table = fw.fit(llama, hardware=hardware, seq=256)
    rows = by_name(table)

    assert not [row for row in table.rows if row.reason]
    assert "LoRA 16 + checkpointing + chunked loss" in rows
    assert {0, 1} < {row.largest_batch for row in table.rows if row.trains}
    assert rows["Inference, bf16-true"].context_limit == "positions"
    assert rows["Inference, bf16-true"].longest_context == LLAMA["max_position_embeddings"]
    assert "positions for 2,048 tokens" in str(table)
    assert "did not run" not in str(table) and "own switch" not in str(table)
    assert "  + checkpointing + chunked loss  " in str(table)
    assert table.best is next(row for row in table.rows if row.peak_bytes <= 15 * MIB)
    check_against_counts(table, llama, hardware, seq=256)


def test_a_context_that_memory_limits_where_attention_is_quadratic(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)  # The rows with adapters are the slowest, and not needed here.
    hardware, model = device(4), {"seq": 16, "settings": {"attn_implementation": "eager", "num_hidden_layers": 1}}
    table = fw.fit(llama, hardware=hardware, **model)
    inference = replace(table, rows=[row for row in table.rows if not row.trains])

    assert [row.context_limit for row in inference.rows] == ["memory", "memory"]
    check_against_counts(inference, llama, hardware, **model)


def test_a_missing_library_is_a_reason_and_the_rest_is_counted(monkeypatch):
    for library in ("peft", "bitsandbytes.optim"):
        monkeypatch.setitem(sys.modules, library, None)
    hardware = device(40)
    table = fw.fit("example:gpt", hardware=hardware, **GPT)
    rows = by_name(table)

    assert "peft" in rows["LoRA 16"].reason and rows["LoRA 16"].peak_bytes is None
    assert "bitsandbytes" in rows["Full, 8-bit AdamW"].reason
    assert rows["Full, bf16-true + checkpointing"].largest_batch > rows["Full, bf16-true"].largest_batch > 1
    assert "names no limit on its positions" in str(table)
    # A cross-entropy's backward holds three float32 tensors of the logits' size.
    assert rows["Full, bf16-true + checkpointing"].largest_batch * 3 * 4 * 64 * 4096 < 40 * MIB
    check_against_counts(table, "example:gpt", hardware, **GPT)


def test_a_users_model_from_a_batch_that_is_too_large_on_a_gpu_without_bfloat16(own):
    hardware = device(0.5, like="t4")
    table = fw.fit(f"{own}:convolutions", hardware=hardware)
    rows = by_name(table)

    assert (rows["Full, 16-mixed"].batch, rows["Full, 16-mixed"].verdict != "fits") == (4, True)
    assert 0 < rows["Full, 16-mixed"].largest_batch < 4
    assert "no repeated blocks" in rows["Full, 16-mixed + checkpointing"].reason
    assert rows["LoRA 16"].reason
    assert rows["Inference, 16-true"].longest_context is None
    text = " ".join(str(table).split())
    assert "float16 stands in" in text and "No recipe fits a batch of 4" in text
    check_against_counts(table, f"{own}:convolutions", hardware)


def test_a_device_of_the_users_with_only_float16_never_trains_float16_weights(llama):
    hardware = "fp16=10T,bandwidth=200GB/s,memory=1MiB"
    table = fw.fit(llama, hardware=hardware, seq="4k", lora_targets=None, settings={"num_hidden_layers": 1})
    rows = by_name(table)

    assert table.seq == 4096 and "Inference, 16-true" in rows
    assert "longer than the model's positions (2,048" in " ".join(table.notes)
    assert {row.options["precision"] for row in table.rows if row.recipe.startswith("Full")} == {"16-mixed"}
    for row in (rows["LoRA 16"], rows["QLoRA 16"]):
        report = report_of(row.command.removeprefix("flopwatch "))
        assert report.peak_bytes == row.peak_bytes
        assert {each.dtype for each in report.rows if each.phase == "optimizer" and each.flops} == {"float32"}
    with pytest.raises(fw.InputError, match="If it does have bfloat16, give that peak"):
        fw.count_target(llama, hardware=hardware, precision="bf16-true")


@pytest.mark.parametrize("name", ["in_train_mode", "in_eval_mode"])
def test_a_users_model_trains_in_train_mode_and_serves_in_eval_mode(own, name):
    rows = by_name(fw.fit(f"{own}:{name}", hardware=device(0.1)))
    widened = 4 * 4096 * 2

    assert rows["Full, bf16-true"].peak_bytes > widened > 100 * rows["Inference, bf16-true"].peak_bytes


def test_the_search_ends_early_where_each_token_makes_more_calls(own, monkeypatch, capsys):
    monkeypatch.setattr("flopwatch.planning.fitting.fit.MAX_OPERATORS", 1_500)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("flopwatch.progress._REDRAW_SECONDS", 0)
    monkeypatch.setattr(Progress.__init__, "__defaults__", (0,))
    table = fw.fit(f"{own}:recurrent", hardware=device(0.5))
    row, text = by_name(table)["Inference, bf16-true"], " ".join(str(table).split())

    assert 500 < row.longest_context < 750 and row.context_limit == "search"  # A token makes a view and a sum.
    assert f"{row.longest_context:,}*" in text and "Try more with --seq" in text
    assert "at a batch of 1." in text.partition("Inference -")[2].partition("Notes -")[0]
    assert all(line.startswith("Model ") for line in capsys.readouterr().err.split("\r") if line.strip())


def test_frozen_weights_are_named(own):
    table = fw.fit(f"{own}:frozen", hardware=device(0.01))

    assert (table.params, table.trainable_params) == (220 + 105, 105)
    assert 'the "Full" rows train 105' in str(table)


def test_the_notes_are_those_of_the_steps_in_the_table(own):
    Path("noted.py").write_text(
        "import torch\n"
        "class Routed(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x)\n"
        "        return y * int(y.argmax(1)[0]) if len(x) > 1 else y\n"
        "def build():\n"
        "    return Routed(4, 4), torch.ones(1, 4)\n"
    )
    of_two = fw.count_target("noted.py:build", batch=2, weight_free=True).run.notes
    table = fw.fit("noted.py:build", hardware=device(0.01))

    assert of_two and table.best.largest_batch > 2
    assert not set(of_two) & set(table.notes)


def test_a_model_that_refuses_a_batch_says_so(own):
    table = fw.fit(f"{own}:limited", hardware="rtx-4090")

    assert (table.best.largest_batch, table.best.batch_limit) == (5, "error")
    assert "--batch 6 cannot be counted" in str(table) and "5*" in str(table)


def test_the_command_its_files_and_the_count_that_it_prints(own):
    files = " ".join(f"-o fit.{kind}" for kind in ("json", "csv", "md", "txt", "html"))
    printed = run(f"fit {own}:limited --hardware t4 --batch 2 {files}")
    saved = json.loads(Path("fit.json").read_text())
    best = next(row for row in saved["rows"] if row["recipe"] == saved["best"])

    assert printed.status == 0
    assert max(map(len, printed.out.splitlines())) <= 80
    shown = printed.out[printed.out.rindex("flopwatch count") :].replace("\\\n", "")
    assert shlex.split(shown) == shlex.split(best["command"])
    for row in (row for row in saved["rows"] if not row["reason"]):
        assert report_of(row["command"].removeprefix("flopwatch ")).peak_bytes == row["peak_bytes"]
    with open("fit.csv", newline="") as stream:
        peaks = [line["peak_bytes"] for line in csv.DictReader(stream)]
    assert peaks == [str(row["peak_bytes"] or "") for row in saved["rows"]]
    for kind in ("md", "txt", "html"):
        assert "Largest batch" in Path(f"fit.{kind}").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("example:gpt", "--hardware"),
        ("example:gpt --hardware rtx-409", "rtx-4090"),
        ("example:gtp --hardware t4", "Did you mean"),
        ("example:gpt --hardware t4 --seq 1k,2k", "--seq"),
        ("example:gpt --hardware t4 --lora 0", "--lora"),
        ("example:gpt --hardware t4 -o fit.hatchet", ".csv"),
        ("example:convnet --hardware t4 --seq 8", "token ids"),
        ("own.py:broken --hardware t4 --batch 2", "cannot run on"),
    ],
)
def test_bad_input(own, line, message):
    assert message in refusal(f"fit {line}")


def test_bad_arguments():
    with pytest.raises(fw.InputError, match="A target is a name"):
        fw.fit(torch.nn.Linear(1, 1), hardware="t4")
    with pytest.raises(fw.InputError, match="needs a device"):
        fw.fit("example:gpt", hardware=None)
    with pytest.raises(fw.InputError, match="memory=48GiB"):
        fw.fit("example:gpt", hardware=replace(device(1), memory_bytes=None))


@pytest.mark.parametrize(
    ("levels", "most_runs"),
    [
        (lambda size: {"peak": 100 + 7 * size}, 3),
        (lambda size: {"update": 9_000, "loss": 100 + 7 * size}, 5),
        (lambda size: {"peak": 100 + size**2}, 20),
        (lambda size: {"peak": 100 + 1_000 * -(-size // 64)}, 30),
        (lambda size: {"peak": 100}, 2),
        (lambda size: {"peak": 10_001}, 1),
    ],
)
def test_the_search_finds_what_trying_every_size_does(levels, most_runs):
    tried = []

    def levels_at(size, may_stop):
        tried.append(size)
        return levels(size)

    fitting = [size for size in range(1, 5_001) if max(levels(size).values()) <= 10_000]

    assert largest(levels_at, start=1, most=5_000, limit=10_000, fixed=100) == (max(fitting, default=0), None)
    assert len(tried) == len(set(tried)) <= most_runs


def test_a_runs_own_progress_does_not_draw_over_the_tables(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr("flopwatch.progress._REDRAW_SECONDS", 0)
    with Progress(0, is_alone=True) as table, Progress(0) as inner:
        table.update("The table")
        inner.update("One run")
    with Progress(0) as later:
        later.update("Afterwards")

    drawn = capsys.readouterr().err
    assert "The table" in drawn and "One run" not in drawn and "Afterwards" in drawn
