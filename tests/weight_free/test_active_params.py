import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.weight_free.small_models import causal, mixtral, switch, text

both_ways = pytest.mark.parametrize("weight_free", [False, True], ids=["real", "weight-free"])


class Mixture(nn.Module):
    """Five experts of 8 x 8 + 8 parameters, and a router of 5 x 8."""

    def __init__(self, choose, stacked=False):
        super().__init__()
        self.choose, self.stacked = choose, stacked
        self.router = nn.Linear(8, 5, bias=False)
        if stacked:
            self.weight, self.bias = nn.Parameter(torch.ones(5, 8, 8)), nn.Parameter(torch.ones(5, 8))
        else:
            self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(5))

    def forward(self, x):
        chosen, out = self.choose(self.router(x)), torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = (chosen == number).any(-1)
            out[rows] += (
                x[rows] @ self.weight[number] + self.bias[number] if self.stacked else self.experts[number](x[rows])
            )
        return out


@both_ways
@pytest.mark.parametrize("stacked", [False, True], ids=["listed", "stacked"])
@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    ("choose", "k"),
    [
        (lambda scores: scores.topk(2).indices, 2),
        (lambda scores: scores.argmax(-1, keepdim=True), 1),
        (lambda scores: scores.argsort(descending=True)[:, :3], 3),
    ],
    ids=["topk", "argmax", "sort"],
)
def test_hand_written_mixtures(choose, k, tokens, stacked, weight_free):
    report = fw.count(Mixture(choose, stacked), torch.randn(tokens, 8), weight_free=weight_free)

    assert (report.params, report.active_params) == (40 + 5 * 72, 40 + k * 72)


@both_ways
@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_every_way_to_run_experts(experts, weight_free):
    report = fw.count(mixtral(experts), text(), weight_free=weight_free)

    expert = 3 * 32 * 48
    assert report.params - report.active_params == 2 * (4 - 2) * expert
    assert report.module("model.layers.0.mlp.experts").active_params == 2 * expert


@both_ways
def test_experts_in_a_dictionary(weight_free):
    report = fw.count(*switch(), weight_free=weight_free)

    assert report.params - report.active_params == (4 - 1) * 2 * 32 * 48


@both_ways
def test_a_dense_model_is_all_active_whatever_it_picks(weight_free):
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    language = causal("llama").eval()

    classifier = fw.count(lambda x: layers(x).topk(2), torch.ones(3, 4), weight_free=weight_free)
    generator = fw.count(language.generate, {**text(padded=False), "max_new_tokens": 2}, weight_free=weight_free)

    assert classifier.active_params == classifier.params == 80
    assert generator.active_params == generator.params


def test_a_counter_finds_them_too():
    model = Mixture(lambda scores: scores.topk(2).indices)
    with fw.Counter(model) as counter:
        model(torch.randn(7, 8)).sum().backward()

    assert counter.report.active_params == 40 + 2 * 72
