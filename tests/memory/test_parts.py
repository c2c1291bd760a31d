"""What the peak is made of. Sizes are worked out from the shapes."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.memory.curve import MAX_POINTS
from flopwatch.report.records import HeldTensors

both_ways = pytest.mark.parametrize("weight_free", [False, True], ids=["real", "weight-free"])
TOKENS, WIDTH, VOCABULARY = 64, 8, 500
LOGITS = TOKENS * VOCABULARY
IDS = torch.zeros(TOKENS, dtype=torch.long)


class Speller(nn.Module):
    """No name here says which layer is the head."""

    def __init__(self, loss=None, inner=16):
        super().__init__()
        self.a = nn.Embedding(VOCABULARY, WIDTH)
        self.b = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH)) for _ in range(3)))
        self.c = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.loss = loss

    def forward(self, ids):
        scores = self.c(self.b(self.a(ids))).float()
        return scores if self.loss is None else self.loss(scores, ids)


def check_adds_up(memory):
    levels = [sum(parts) for parts in zip(*memory.curve_by_part.values(), strict=True)]
    assert levels == [level for _, level in memory.curve]
    at_the_peak = {part: each[levels.index(max(levels))] for part, each in memory.curve_by_part.items()}
    assert {**dict.fromkeys(memory.by_part, 0), **at_the_peak} == memory.by_part
    assert sum(memory.by_part.values()) == memory.peak_bytes
    assert min(map(min, memory.curve_by_part.values())) >= 0


def logits_of(memory):
    return {(each.op, each.dtype) for each in memory.largest if each.part == "logits" and each.bytes >= LOGITS}


@both_ways
def test_a_loss_peaks_with_its_log_probabilities_and_two_gradients(weight_free):
    memory = fw.count(
        Speller(functional.cross_entropy), IDS, backward=True, memory=True, weight_free=weight_free
    ).memory

    assert memory.by_part["logits"] == pytest.approx(3 * LOGITS * 4, abs=16)  # And a few scalars.
    assert {op for op, _ in logits_of(memory)} == {
        "aten::_log_softmax",
        "aten::nll_loss_backward",
        "aten::_log_softmax_backward_data",
    }
    assert memory.by_part["activations"] == TOKENS * (WIDTH + 3 * (16 + WIDTH)) * 4
    check_adds_up(memory)


@both_ways
@pytest.mark.parametrize("inner", [16, VOCABULARY], ids=["narrow", "as wide as the vocabulary"])
def test_without_a_loss_the_heads_output_and_its_float32_copy_are_logits(weight_free, inner):
    memory = fw.count(Speller(inner=inner).bfloat16(), IDS, memory=True, weight_free=weight_free).memory

    assert memory.by_part["logits"] == LOGITS * (2 + 4)
    assert logits_of(memory) == {("aten::mm", "bfloat16"), ("aten::_to_copy", "float32")}
    assert sum(map(bool, memory.curve_by_part["logits"])) == 2  # After the head, and after the cast.
    check_adds_up(memory)


def test_logits_that_were_freed_before_the_loss_are_named_on_the_curve():
    layer = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def capped(x):
        return functional.cross_entropy(torch.tanh(layer(x) / 30) * 30, IDS)

    memory = fw.count(capped, torch.ones(TOKENS, WIDTH), memory=True).memory

    assert "activations" not in memory.curve_by_part
    check_adds_up(memory)


def test_a_loss_under_a_checkpoint_is_named_in_its_second_run():
    layer = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def step(x):
        return checkpoint(lambda x: functional.cross_entropy(layer(x), IDS), x, use_reentrant=False)

    memory = fw.count(step, torch.ones(TOKENS, WIDTH), backward=True, memory=True).memory

    assert memory.by_part["logits"] == pytest.approx(3 * LOGITS * 4, abs=16)


def test_the_gradient_of_another_term_of_the_loss_is_no_logit():
    layer = nn.Linear(WIDTH, 2)

    def step(x):
        return functional.cross_entropy(layer(x[:, :WIDTH]), IDS) + x.square().mean()

    memory = fw.count(step, torch.ones(TOKENS, 1000, requires_grad=True), backward=True, memory=True).memory

    assert max(memory.curve_by_part["logits"]) < 4 * TOKENS * 2 * 4
    assert memory.by_part["backward_temporaries"] >= TOKENS * 1000 * 4


def test_like_tensors_of_like_layers_are_one_entry():
    memory = fw.count(Speller(functional.cross_entropy), IDS, backward=True, memory=True).memory

    made = {"op": "aten::addmm", "module": "b.0-2.0", "count": 3, "bytes": 3 * TOKENS * 16 * 4}
    assert HeldTensors(part="activations", shape=(TOKENS, 16), dtype="float32", **made) in memory.largest
    weight = {"shape": (VOCABULARY, WIDTH), "dtype": "float32", "bytes": VOCABULARY * WIDTH * 4}
    assert HeldTensors(part="parameters", module="c", **weight) in memory.largest
    assert [each.bytes for each in memory.largest] == sorted((each.bytes for each in memory.largest), reverse=True)


def test_the_list_is_bounded_and_keeps_the_largest_single_tensor():
    def step():
        return [torch.ones(size) for size in range(100, 200) for _ in range(5)], torch.ones(300)

    memory = fw.count(step, memory=True).memory

    assert [(each.shape, each.count) for each in memory.largest] == [
        *(((size,), 5) for size in range(199, 191, -1)),
        ((300,), 1),
    ]


def test_a_view_stands_for_its_whole_storage():
    memory = fw.count(torch.neg, torch.ones(10, 10)[0], memory=True).memory

    assert [(each.shape, each.op) for each in memory.largest] == [((100,), ""), ((10,), "aten::neg")]


@both_ways
def test_autocasts_copies_of_the_weights_are_named(weight_free):
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))

    memory = fw.count(model, torch.ones(1, 100), precision="bf16-mixed", memory=True, weight_free=weight_free).memory

    assert memory.by_part["weight_copies"] == 2 * 100 * 100 * 2
    assert memory.activations == memory.by_part["weight_copies"] + memory.by_part["activations"]


def test_an_optimizers_temporaries_are_named():
    model = nn.Sequential(*(nn.Linear(100, 100, bias=False) for _ in range(60)))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    memory = fw.count(model, torch.ones(1, 100), optimizer=optimizer, memory=True).memory

    # The square roots of all second moments.
    assert memory.by_part["optimizer_temporaries"] == memory.by_part["gradients"] == 60 * 100 * 100 * 4
    assert len(memory.curve) < MAX_POINTS < len(model) * 10  # So the curve has been thinned.
    check_adds_up(memory)


def test_the_parts_are_saved_and_checked(tmp_path):
    report = fw.count(Speller(functional.cross_entropy), IDS, optimizer="adamw", memory=True)
    report.save(path := tmp_path / "report.json")
    assert fw.load(path).memory == report.memory
    assert "Logits and loss" in str(report) and "from aten::_log_softmax, in (root)" in str(report)

    text = path.read_text()
    for field, part, value in [("by_part", "logits", 1), ("by_part", "lost", 0), ("curve_by_part", "logits", [1])]:
        document = json.loads(text)
        document["memory"][field][part] = value
        path.write_text(json.dumps(document))
        with pytest.raises(fw.InputError, match=f"memory.{field}"):
            fw.load(path)
