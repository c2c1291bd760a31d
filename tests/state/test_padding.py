"""Padding is read from the masks among a call's arguments."""

from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.state.padding import padding_of, totals

IDS = torch.ones(2, 5, dtype=torch.long)
KEPT = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, ids=None, attention_mask=None, **others):
        return self.layer(torch.ones(3))


@dataclass
class Fields:
    ids: torch.Tensor
    attention_mask: torch.Tensor


class Pair(NamedTuple):
    ids: torch.Tensor
    attention_mask: torch.Tensor


CALLS = {
    "keyword": ((IDS,), {"attention_mask": KEPT}, (10, 3)),
    "positional": ((IDS, KEPT.bool()), {}, (10, 3)),
    "floats": ((IDS, KEPT.float()), {}, (10, 3)),
    "mapping": (({"ids": IDS, "attention_mask": KEPT},), {}, (10, 3)),
    "dataclass": ((Fields(IDS, KEPT),), {}, (10, 3)),
    "named tuple": ((Pair(IDS, KEPT),), {}, (10, 3)),
    "opposite sense": ((IDS,), {"key_padding_mask": KEPT == 0}, (10, 3)),
    "additive": ((IDS,), {"src_key_padding_mask": KEPT.log()}, (10, 3)),
    "decoder": ((IDS, KEPT), {"labels": IDS[:, :3], "decoder_attention_mask": KEPT[:, :3]}, (16, 4)),
    "no padding": ((IDS, IDS.clone()), {}, (10, 0)),
    "no mask": ((IDS,), {}, (None, None)),
    "a square of pairs": ((IDS, torch.ones(5, 5).tril()), {}, (None, None)),
    "over a cache": ((IDS[:, :1], KEPT), {}, (None, None)),
    "True keeps, as in flash-attn": ((IDS,), {"key_padding_mask": KEPT == 1}, (None, None)),
    "True hides, under a keeping name": ((IDS, KEPT == 0), {}, (None, None)),
    "additive under a keeping name": ((IDS, KEPT.log()), {}, (None, None)),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_way_to_give_a_mask(name):
    args, kwargs, expected = CALLS[name]
    model = Model()

    with fw.Counter(model) as counter:
        model(*args, **kwargs)

    for report in (counter.report, fw.count(model, args, kwargs), fw.count(model, args, kwargs, weight_free=True)):
        assert (report.run.masked_positions, report.run.padding_tokens) == expected
        assert not {"aten::count_nonzero", "Tensor.tolist"} & report.by_op().keys()


def test_a_time_first_layer_and_the_printed_fact():
    layer = nn.TransformerEncoderLayer(4, 1, 8)

    report = fw.count(layer, (torch.ones(5, 2, 4), None, KEPT == 0), accumulate=2)

    assert report.padding == 0.3
    assert "30.0%: the mask hides 6 of 20 positions" in str(report)


def test_a_mask_that_the_model_makes_from_its_ids():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layer = nn.Embedding(2, 4), nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)

        def forward(self, ids):
            return self.layer(self.embedding(ids), src_key_padding_mask=ids == 0)

    assert fw.count(Encoder(), KEPT).padding == 0.3


def test_a_mask_without_values_gives_no_figure():
    assert fw.count(Model(), (IDS.to("meta"), KEPT.to("meta")), weight_free=True).padding is None


def test_a_vocabulary_among_the_arguments_is_not_searched():
    class Vocabulary(dict):
        def items(self):
            raise AssertionError("The Monitor would do this in every step.")

    padding = padding_of(Model(), (IDS, KEPT), {"vocabulary": Vocabulary.fromkeys(range(1000))})

    assert totals(padding) == (10, 3)


def test_a_causal_square_is_no_padding():
    ids = torch.ones(8, 8, dtype=torch.long)

    assert totals(padding_of(None, (), {"input_ids": ids, "attention_mask": ids.tril()})) == (None, None)
    assert totals(padding_of(None, (), {"input_ids": ids, "attention_mask": ids.tril(1)})) == (64, 21)
