"""Counted steps against the formulas that training frameworks use."""

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.training.models import (
    GPT,
    HEADS,
    LAYERS,
    MATMUL_WEIGHTS,
    PEAK,
    VOCAB,
    WIDTH,
    forward_flops,
    ids,
    train,
    training_flops,
)

BATCH, LENGTH = 3, 10
TOKENS = BATCH * LENGTH
SCORES = 2 * LAYERS * WIDTH * LENGTH * TOKENS
"""The FLOPs of query times key, which a fused attention kernel computes again in backward."""


def step_of(model, **settings):
    return train(fw.Monitor(model, PEAK, **settings), model, ids(BATCH, LENGTH))


def test_a_dense_gpt_matches_the_palm_formula():
    model = GPT()
    # The paper takes every parameter for a matmul's. The embedding and the norms are not.
    n = sum(weight.numel() for weight in model.parameters()) - VOCAB * WIDTH - LAYERS * 4 * WIDTH

    assert step_of(model).matmul_flops == TOKENS * (6 * n + 12 * LAYERS * HEADS * (WIDTH // HEADS) * LENGTH)


def test_masked_attention_matches_megatrons_causal_half_with_its_diagonal():
    step = step_of(GPT(), attention="masked")

    assert step.matmul_flops == TOKENS * (6 * MATMUL_WEIGHTS + 6 * LAYERS * WIDTH * (LENGTH + 1))


def test_checkpointing_keeps_model_flops_and_raises_hardware_flops():
    model = GPT()
    monitor = fw.Monitor(model, PEAK)
    plain = train(monitor, model, ids(BATCH, LENGTH))
    model.gradient_checkpointing = True
    saving = train(monitor, model, ids(BATCH, LENGTH))
    layers = forward_flops(BATCH, LENGTH) - forward_flops(BATCH, LENGTH, layers=0)

    assert plain.matmul_flops == saving.matmul_flops == training_flops(BATCH, LENGTH)
    assert (plain.recompute_flops, saving.recompute_flops) == (SCORES, SCORES + layers)
    assert saving.hfu / saving.mfu == pytest.approx(1 + (SCORES + layers) / training_flops(BATCH, LENGTH))


def test_lora_matches_its_closed_form():
    peft = pytest.importorskip("peft")
    rank = 2
    model = peft.get_peft_model(GPT(), peft.LoraConfig(r=rank, target_modules=["query", "key", "value"]))
    adapters = LAYERS * 3 * 2 * rank * WIDTH
    # Frozen weights get no gradient, and nothing asks for that of the first projections' input.
    per_token = 4 * MATMUL_WEIGHTS + 6 * adapters - 2 * 3 * (WIDTH + rank) * WIDTH + 12 * LAYERS * WIDTH * LENGTH

    assert step_of(model).matmul_flops == TOKENS * per_token


def test_a_mixture_of_experts_matches_its_closed_form():
    experts, chosen = 4, 2

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.router = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, experts)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, VOCAB) for _ in range(experts))

        def forward(self, ids):
            x = self.embedding(ids)
            weights, picks = self.router(x).softmax(-1).topk(chosen)
            output = x.new_zeros(*ids.shape, VOCAB)
            for number, expert in enumerate(self.experts):
                row, column, slot = torch.where(picks == number)
                output[row, column] += expert(x[row, column]) * weights[row, column, slot, None]
            return output

    torch.manual_seed(0)

    assert step_of(Mixture()).matmul_flops == 6 * TOKENS * WIDTH * (experts + chosen * VOCAB)
