import csv
import json
from pathlib import Path

import pytest
import torch

import flopwatch as fw
from tests.cli.commands import refusal, report_of, run

SMALL_GPT = "example:gpt --set layers=2 --set width=16 --set heads=2 --set vocab=50"
H100_BF16 = 989e12


def gpt_macs(tokens, pairs=None, layers=2, width=16, vocab=50):
    # Attention has four square matrices, and the gated block three of three times the width.
    return layers * (tokens * 13 * width**2 + 2 * width * (pairs or tokens**2)) + tokens * width * vocab


def test_the_example_needs_no_flags():
    report = report_of("count example:gpt")

    assert report.macs == gpt_macs(256, layers=6, width=384, vocab=8192)
    assert (report.run.model, report.run.mode, report.run.weight_free) == ("example:gpt", "eval", True)


@pytest.mark.parametrize("how", ["--real", "--weight-free"])
def test_a_training_step(how):
    report = report_of(f"count {SMALL_GPT} {how} --batch 3 --seq 10 --optimizer sgd")

    assert (report.run.mode, report.run.samples, report.run.tokens) == ("train", 3, 30)
    assert report.run.weight_free == (how == "--weight-free")
    assert report.phase("forward").macs == 3 * gpt_macs(10)
    assert report.phase("backward").macs == 2 * 3 * gpt_macs(10)
    assert report.phase("optimizer").flops == 2 * report.params


def test_the_convnet_counts_the_same_with_weights():
    free, real = (report_of(f"count example:convnet --input 2x3x32x32 {how}") for how in ("", "--real"))

    assert free.module("stem").macs == 2 * 8 * 8 * 48 * 3 * 4 * 4
    assert (free.macs, free.params) == (real.macs, real.params)


def test_masked_attention():
    assert report_of(f"count {SMALL_GPT} --seq 10 --attention masked").macs == gpt_macs(10, pairs=55)


def test_checkpointing_trades_memory_for_recomputation():
    line = f"count {SMALL_GPT} --set layers=4 --seq 64 --memory"
    plain, saving = report_of(f"{line} --backward"), report_of(f"{line} --checkpointing")

    assert saving.phase("backward").macs == plain.phase("backward").macs
    assert saving.module("layers.0.mlp.up").phase("recompute").macs == 64 * 16 * 48
    assert saving.peak_bytes < plain.peak_bytes


def test_hardware_gives_a_bound_and_a_verdict():
    report = report_of(f"count {SMALL_GPT} --dtype bf16 --hardware h100-sxm")

    assert {row.dtype for row in report.rows if row.macs} == {"bfloat16"}
    assert report.memory.parameters == 2 * report.params
    assert "lower bound" in str(report) and "Fits" in str(report)


def test_a_whole_training_run():
    result = run(f"count {SMALL_GPT} --seq 8 --dtype bf16 --tokens 15T --mfu 40% --hardware h100-sxm -o r.json")

    flops = 2 * 3 * gpt_macs(8) / 8 * 15e12
    for text in (result.out, " ".join(fw.load("r.json").run.notes)):
        assert f"{flops:.3e} FLOPs" in text
        assert f"{flops / (0.4 * H100_BF16) / 3600:.3g} on NVIDIA H100" in text


def test_a_cost_per_token_needs_tokens():
    assert "token ids" in refusal("count example:convnet --input 2x3x32x32 --tokens 1B")


def test_a_sweep_is_one_table():
    files = " ".join(f"-o sweep.{extension}" for extension in ("json", "csv", "md", "txt", "html"))
    result = run(f"count {SMALL_GPT} --seq 16,1k,128k --hardware fp32=1T,bandwidth=1TB/s,memory=8MiB {files}")

    lengths = [16, 1024, 131_072]
    rows = json.loads(Path("sweep.json").read_text())["rows"]
    assert [(row["seq"], row["macs"]) for row in rows] == [(seq, gpt_macs(seq)) for seq in lengths]
    assert [row["fits"] for row in rows] == [True, True, False]
    assert rows[2]["least_seconds"] >= 2 * gpt_macs(131_072) / 1e12
    written = csv.DictReader(Path("sweep.csv").read_text().splitlines())
    assert [int(row["macs"]) for row in written] == [gpt_macs(seq) for seq in lengths]
    for text in (result.out, *(Path(f"sweep.{extension}").read_text() for extension in ("md", "txt"))):
        assert text.count("Peak memory") == 1 and "131,072" in text
    page = Path("sweep.html").read_text()
    assert page.count("Peak memory</th>") == 1 and "131,072" in page


def test_counting_leaves_the_random_state():
    before = torch.get_rng_state()

    report_of(f"count {SMALL_GPT} --seq 4 --real")

    assert torch.equal(torch.get_rng_state(), before)


BAD_TARGETS = {
    "example:gtp": "Did you mean 'gpt'?",
    "exmaple:gpt": "Did you mean 'example:gpt'?",
    "resnet50": "'torchvision:resnet50'",
    "openai-community/gpt2": "Did you mean 'hf:openai-community/gpt2'?",
    "hf:": "Give a model's name",
    "missing.pt2": "no file missing.pt2",
    "example:gpt --set layer=2": "Did you mean 'layers'?",
    "example:gpt --set layers=1000000000": "10,000",
    "example:gpt --set heads=5": "multiple",
    "example:gpt --seq 1000m": "limit",
    "example:gpt --set width=1200000 --real": "more than this machine's memory",
    "example:gpt --backward --optimizer adamm": "Did you mean 'adam",
    "example:gpt --prefill": "no KV cache",
    "example:convnet --seq 8": "--seq needs token ids",
    "example:convnet --input 1x4x32x32": "stem.conv",
    "example:convnet --input 1x4x32x32 --real": "stem.conv",
    "example:convnet --input 1x3x32x32 --input 1x3": "positional argument",
    "example:convnet --input 99999x3x99999x99999 --real": "memory",
}


@pytest.mark.parametrize("line", BAD_TARGETS)
def test_bad_targets_are_refused_and_spare_the_output(line):
    Path("old.json").write_text("precious")

    assert BAD_TARGETS[line] in refusal(f"count {line} -o old.json")
    assert Path("old.json").read_text() == "precious"
