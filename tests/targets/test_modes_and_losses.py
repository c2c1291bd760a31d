"""--mode and --next-token-loss, and the notes that say where a step is not what the model was made for."""

import sys
import types

import pytest
import torch
from torch import nn
from torch.nn import functional

import flopwatch as fw
from flopwatch.targets.examples import GPT
from flopwatch.targets.next_token_loss import next_token_loss, returns_only_logits
from flopwatch.targets.target import Inputs
from tests.cli.commands import hf, refusal, report_of, run

IDS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def holder(monkeypatch):
    module = types.ModuleType("holder")
    monkeypatch.setitem(sys.modules, "holder", module)
    return module


class Twice(nn.Linear):
    def forward(self, x):
        return super().forward(super().forward(x) if self.training else x)


class Returning(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.gpt, self.finish = GPT(layers=1, width=16, heads=2, vocab=96), finish

    def forward(self, ids):
        return self.finish(self.gpt(ids), ids)


def own_loss(logits, ids):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


@pytest.mark.parametrize("name", ["model", "get"])
@pytest.mark.parametrize(("flags", "calls"), [("", 3), ("--mode train", 4), ("--mode eval", 2)])
def test_a_mode_is_set_for_the_count_and_put_back(holder, name, flags, calls):
    holder.model = model = nn.Sequential(Twice(4, 4), Twice(4, 4).eval())
    holder.get = lambda: model

    assert report_of(f"count holder:{name} --input 1x4 {flags}").macs == calls * 16
    assert [module.training for module in model.modules()] == [True, True, False]


def test_fit_leaves_a_model_that_a_function_hands_out_as_it_was(holder):
    exec("import torch\nmodel = torch.nn.Linear(4, 4).eval()\ndef get(): return model", vars(holder))
    table = fw.fit("holder:get", inputs="1x4", hardware="bf16=1T,bandwidth=1TB/s,memory=1MiB")

    assert table.best.options["mode"] == "train"
    assert (holder.model.training, holder.model.weight.dtype) == (False, torch.float32)


def test_a_mode_that_cannot_be_set(holder):
    holder.get = lambda: torch.export.export(nn.Linear(4, 4), (torch.ones(1, 4),))

    assert "cannot be set" in " ".join(report_of("count holder:get --mode eval").run.notes)
    with pytest.raises(fw.InputError, match='"train" or "eval"'):
        fw.count_target("example:gpt", mode="training")


@pytest.mark.parametrize("finish", [lambda logits, _: logits, lambda logits, _: (logits, None), lambda x, _: {"y": x}])
def test_the_loss_is_the_next_tokens_cross_entropy(finish):
    model, inputs = Returning(finish), Inputs(args=(IDS,))

    assert returns_only_logits(model, inputs)
    torch.testing.assert_close(next_token_loss(model, inputs)(model(IDS)), own_loss(model.gpt(IDS), IDS))


@pytest.mark.parametrize("finish", [own_loss, lambda x, ids: (x, own_loss(x, ids)), lambda x, _: x[..., :16]])
def test_other_outputs_get_no_such_loss(holder, finish):
    holder.get = lambda: (Returning(finish), IDS)

    assert not returns_only_logits(Returning(finish), Inputs(args=(IDS,)))
    assert "--next-token-loss is for" in refusal("count holder:get --next-token-loss")


def test_its_peak_is_that_of_a_model_with_its_own_loss(holder):
    holder.plain = lambda: (Returning(lambda logits, _: logits), IDS)
    holder.own = lambda: (Returning(lambda x, ids: functional.cross_entropy(x.flatten(0, 1), ids.flatten())), IDS)
    flags = "--weight-free --hardware t4 --batch 64 --backward"
    summed, given, own = (
        report_of(f"count holder:{each} {flags}") for each in ("plain", "plain --next-token-loss", "own")
    )

    assert given.peak_bytes == pytest.approx(own.peak_bytes, rel=0.01)
    assert given.peak_bytes > 1.1 * summed.peak_bytes
    assert not [row for row in summed.rows if "nll_loss" in row.op]


def test_a_sequence_past_the_positions_has_a_note(tmp_path):
    pytest.importorskip("transformers")
    target, words = hf(tmp_path), "longer than the model's positions (64"

    for flags, is_past in (("--seq 64", False), ("--seq 65", True), ("--seq 64 --decode", True)):
        assert (words in " ".join(report_of(f"count {target} {flags}").run.notes)) == is_past
    assert f"From 128 on: The sequence is {words}" in " ".join(run(f"count {target} --seq 32,128").out.split())


def test_the_loss_scaler_is_named_where_it_is_left_out():
    for precision, backward, is_named in (("16-mixed", True, True), ("16-mixed", False, False), ("32", True, False)):
        report = fw.count(nn.Linear(4, 4), torch.ones(1, 4), precision=precision, backward=backward, weight_free=True)
        assert ("loss scaler" in " ".join(report.run.notes)) == is_named


def test_a_real_run_held_against_a_gpu_says_so_once():
    report = fw.count(nn.Linear(4, 4), torch.ones(1, 4), hardware="t4")

    assert len([text for text in (*report.run.notes, *report.verdict_caveats) if "CPU" in text]) == 1


def test_a_formats_name_and_what_it_trains():
    target = "count example:gpt --set layers=1 --seq 8 --quantize"

    assert report_of(f"{target} FP8").trainable_params == 0
    assert "For 4 bits, choose nf4" in refusal(f"{target} 4bit")
