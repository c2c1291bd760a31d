"""The estimates of the advice on memory are held against a count with the change made."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import flopwatch as fw
from flopwatch.targets.chunked_loss import chunk_loss
from tests.advice.models import GPU, Model, ids, large, of_kind, places

SMALL_GPU = "t4"


def counted(model, x, hardware=GPU):
    return fw.count(model, x, optimizer="adamw-fused", weight_free=True, hardware=hardware, precision="16-true")


def built(kind=Model, **sizes):
    with torch.device("meta"):
        return kind(**sizes)


class WithItsOwnLoss(Model):
    def forward(self, input_ids):
        logits = self.head(self.embedding(input_ids)).float()
        return functional.nll_loss(logits.log_softmax(-1).flatten(0, 1), input_ids.flatten())


def test_logits_that_make_the_peak():
    model, x = built(width=256, vocabulary=128_000), ids(8, 2048)
    before = counted(model, x)
    chunk_loss(model)
    after = counted(model, x)

    [advice] = of_kind(before, "logits-memory")
    assert (advice.module, advice.saves_seconds) == ("head", 0)
    assert advice.saves_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.1)
    assert of_kind(after, "logits-memory") == []


def test_logits_with_a_loss_in_two_steps():
    assert places(counted(built(WithItsOwnLoss, vocabulary=128_000), ids(8, 2048)), "logits-memory") == ["head"]


def test_a_small_vocabulary():
    assert of_kind(large(batch=256, layers=4, vocabulary=256), "logits-memory") == []


def test_activations_of_blocks_that_do_not_fit():
    model, x = built(width=1024, heads=16, layers=8), ids(128, 1024)
    before = counted(model, x, SMALL_GPU)
    for block in model.blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    after = counted(model, x, SMALL_GPU)

    advice = fw.advise(before)[0]
    assert (before.verdict, advice.kind, advice.module) == ("does not fit", "activation-memory", "blocks.0-7")
    assert advice.saves_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.1)
    assert of_kind(after, "activation-memory") == []


def test_activations_of_a_plain_stack_of_layers():
    class Stack(nn.Module):
        segments = 0

        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(layer for _ in range(18) for layer in (nn.Linear(512, 512), nn.GELU())))

        def forward(self, x):
            run = partial(checkpoint_sequential, self.layers, self.segments, use_reentrant=False)
            return (run if self.segments else self.layers)(x).sum()

    model, x = built(Stack), torch.empty(2**19, 512, device="meta")
    before = counted(model, x, SMALL_GPU)
    model.segments = 6
    after = counted(model, x, SMALL_GPU)

    [advice] = of_kind(before, "activation-memory")
    assert "checkpoint_sequential(layers, 6," in advice.change
    assert advice.saves_bytes == pytest.approx(before.peak_bytes - after.peak_bytes, rel=0.2)
    assert of_kind(after, "activation-memory") == []


def test_a_small_real_run_with_its_peak_and_no_device():
    deep = fw.count(Model(layers=6), ids(8, 128), backward=True, memory=True)
    wide = fw.count(Model(layers=1, vocabulary=4096), ids(8, 128), backward=True, memory=True)

    assert [(each.kind, each.module) for each in fw.advise(deep)] == [("activation-memory", "blocks.0-5")]
    assert [(each.kind, each.module) for each in fw.advise(wide)] == [("logits-memory", "head")]


def test_no_checkpointing_where_twice_the_batch_fits():
    report = counted(built(width=1024, heads=16, layers=8), ids(32, 1024))

    assert report.memory.by_part["activations"] > 0.7 * report.peak_bytes
    assert fw.advise(report) == []


def test_inference_keeps_no_activations():
    report = fw.count(built(layers=8, vocabulary=128_000), ids(64, 1024), weight_free=True, hardware=SMALL_GPU)

    assert report.verdict == "does not fit"
    assert not any(each.saves_bytes for each in fw.advise(report))
