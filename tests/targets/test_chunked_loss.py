"""A chunked loss is the same loss, with the same gradients, in less memory."""

import copy
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.nn import functional

import flopwatch as fw
from flopwatch.targets.chunked_loss import chunk_loss
from flopwatch.targets.examples import GPT
from tests.cli.commands import LLAMA, hf, llama_macs, refusal, report_of
from tests.weight_free.small_models import causal, checkpointed, t5, text, with_lora


def labelled(model):
    inputs = text(tokens=13)
    return model, {**inputs, "labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    return transformers.BertForMaskedLM(transformers.BertConfig(num_hidden_layers=1, **sizes)).eval()


class OwnLoss(nn.Module):
    """Takes its loss as `loss` says, and returns the logits with it or not."""

    def __init__(self, loss, returns_logits=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(96, 8), nn.Linear(8, 96)
        self.loss, self.returns_logits = loss, returns_logits

    def forward(self, input_ids):
        logits = self.head(self.embedding(input_ids))
        loss = self.loss(logits, input_ids)
        return (logits, loss) if self.returns_logits else loss


def smoothed(logits, ids):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits[:, :-1].flatten(0, 1) / 2, ids[:, 1:].flatten())


def summed(logits, ids):
    return functional.cross_entropy(logits.view(-1, logits.size(-1)), ids.view(-1), ignore_index=5, reduction="sum")


IDS = {"input_ids": text()["input_ids"]}
MODELS = {
    "Llama": lambda: labelled(causal("llama")),
    "Gemma-2": lambda: labelled(causal("gemma2", head_dim=8, final_logit_softcapping=0.1)),
    "GPT-2": lambda: labelled(causal("gpt2").eval()),
    "T5": lambda: (t5()[0].eval(), t5()[1]),
    "BERT": lambda: labelled(bert()),
    "LoRA": lambda: labelled(with_lora(causal("llama"))),
    "checkpointed": lambda: labelled(checkpointed(causal("llama"))),
    "smoothed": lambda: (OwnLoss(smoothed), IDS),
    "summed": lambda: (OwnLoss(summed), IDS),
}


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def both(model):
    chunked = copy.deepcopy(model)
    chunk_loss(chunked)
    return model, chunked


@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_the_unchunked_ones(name):
    model, inputs = MODELS[name]()
    results = []
    for each in both(model):
        output = each(**inputs)
        loss = getattr(output, "loss", output)
        results.append((loss, gradients(each, loss)))

    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def test_under_autocast():
    model, inputs = MODELS["Llama"]()
    results = []
    for each in both(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = each(**inputs).loss
        results.append((loss, torch.cat([gradient.flatten() for gradient in gradients(each, loss)])))

    (loss, plain), (chunked_loss, chunked) = results
    assert chunked_loss.item() == pytest.approx(loss.item(), rel=1e-5)
    assert (plain - chunked).norm() < 2**-7 * plain.norm()  # bfloat16 keeps 8 bits.


def test_a_model_that_returns_logits_gets_the_next_tokens_loss():
    plain, chunked = both(GPT(layers=1, width=16, heads=2, vocab=96))
    ids = IDS["input_ids"]

    expected = functional.cross_entropy(plain(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss = chunked(ids)

    torch.testing.assert_close((loss, gradients(chunked, loss)), (expected, gradients(plain, expected)))


def test_logits_beside_the_loss_are_no_part_of_it():
    _, alone = both(OwnLoss(summed))
    _, beside = both(OwnLoss(summed, returns_logits=True))

    assert fw.count(beside, IDS, backward=True).flops == fw.count(alone, IDS, backward=True).flops


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, ids: logits.sum(),
        lambda logits, ids: summed(logits, ids) + torch.logsumexp(logits, -1).mean(),
        lambda logits, ids: summed(logits**2, ids),
        lambda logits, ids: summed(logits + torch.ones(2, 12, 96), ids),
        lambda logits, ids: summed(logits[..., :90], ids),
        lambda logits, ids: functional.cross_entropy(logits.flatten(), ids[0, 0]),
        lambda logits, ids: functional.cross_entropy(logits.transpose(1, 2), ids),
        lambda logits, ids: functional.cross_entropy(logits.view(-1, 96), ids.view(-1), reduction="none").mean(),
        lambda logits, ids: ids.float().mean(),
    ],
)
def test_a_loss_that_cannot_be_split_is_refused(loss):
    with pytest.raises(fw.InputError, match="cannot split the loss of this model, which"):
        fw.count(both(OwnLoss(loss))[1], IDS, backward=True)


def test_a_model_without_a_vocabulary_is_refused():
    assert "ConvNet has none" in refusal("count example:convnet --chunked-loss")


@pytest.mark.parametrize("flags", ["", "--real", "--hardware h100-sxm --precision bf16-mixed", "--lora 2"])
def test_only_the_head_is_recomputed(tmp_path, flags):
    pytest.importorskip("transformers")
    pytest.importorskip("peft")
    line = f"count {hf(tmp_path)} --seq 20 --backward {flags}"

    plain, chunked = report_of(line), report_of(f"{line} --chunked-loss")

    assert chunked.model_flops == plain.model_flops
    head = sum(row.macs for row in chunked.rows if (row.module, row.phase) == ("lm_head", "recompute"))
    assert head == chunked.macs - plain.macs == 20 * LLAMA["hidden_size"] * LLAMA["vocab_size"]
    assert "--lora" in flags or chunked.phase("forward").macs == llama_macs(LLAMA, 20)
    assert "loss in 8 chunks" in chunked.run.recipe and "forward and backward" in chunked.run.recipe


def test_an_eighth_of_the_logits_is_alive(tmp_path):
    """Backward holds three float32 tensors of their size: the log-softmax, its gradient, and that of the logits."""
    pytest.importorskip("transformers")
    target, tokens, vocabulary = hf(tmp_path, vocab_size=50_000), 64 * 64, 50_000
    logits = 4 * tokens * vocabulary

    plain, chunked = (
        fw.count_target(target, batch=64, seq=64, backward=True, memory=True, chunked_loss=chunks).memory
        for chunks in (False, True)
    )

    for memory, pieces in ((plain, 1), (chunked, 8)):
        held = sum(each.bytes for each in memory.largest if each.part == "logits")
        assert held == pytest.approx(3 * logits / pieces, rel=1e-4)
    assert plain.peak_bytes - chunked.peak_bytes == pytest.approx(3 * logits * 7 / 8, rel=0.01)


def test_a_model_that_the_caller_holds_is_not_changed(monkeypatch):
    held = ModuleType("held_model")
    held.model = nn.Sequential(nn.Embedding(96, 8), nn.Linear(8, 96))
    monkeypatch.setitem(sys.modules, "held_model", held)

    assert fw.count_target("held_model:model", inputs="2x8", chunked_loss=True).phase("recompute").macs == 16 * 8 * 96
    assert held.model(torch.ones(2, 8, dtype=torch.long)).shape == (2, 8, 96)


@pytest.mark.parametrize(
    ("model", "backward", "is_told"),
    [
        (nn.Sequential(nn.Embedding(96, 8), nn.Linear(8, 96)), True, True),
        (nn.Sequential(nn.Embedding(96, 8), nn.Linear(8, 96)), False, False),
        (nn.Sequential(nn.Embedding(96, 8), nn.Linear(8, 4)), True, False),
        (OwnLoss(summed), True, False),
    ],
)
def test_a_peak_says_if_the_logits_met_no_cross_entropy(model, backward, is_told):
    report = fw.count(model, IDS["input_ids"], backward=backward, memory=True)

    assert ("no cross-entropy" in " ".join(report.run.notes)) == is_told
