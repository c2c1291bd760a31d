"""A small Llama's training step: weight-free against real, and real against the allocator's own record."""

from itertools import accumulate

import pytest
import torch

import flopwatch as fw
from tests.weight_free.small_models import FUSABLE, causal, checkpointed, text, with_lora

VARIANTS = {"plain": lambda model: model, "checkpointed": checkpointed, "LoRA": with_lora}


def allocator_peak(model, inputs):
    """The second of two steps, so that the optimizer has its state. All that the steps allocate is in the record."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    with torch.profiler.profile(profile_memory=True) as profiler:
        for _ in range(2):
            optimizer.zero_grad()
            model(**inputs).loss.backward()
            optimizer.step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    allocated = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    return allocated + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), inputs["input_ids"]))


@pytest.mark.parametrize("name", VARIANTS)
def test_peak_memory_of_a_training_step(name):
    model = VARIANTS[name](
        causal("llama", hidden_size=64, intermediate_size=176, num_hidden_layers=3, **FUSABLE)
    ).train()
    ids = text(batch=8, tokens=64)["input_ids"]
    inputs = {"input_ids": ids, "labels": ids, "use_cache": False}

    weight_free = fw.count(model, inputs, optimizer="adamw", memory=True, weight_free=True).memory
    real = fw.count(model, inputs, optimizer="adamw", memory=True).memory

    assert real.activations > real.parameters
    assert weight_free.peak_bytes == pytest.approx(real.peak_bytes, rel=0.02)
    assert real.peak_bytes == pytest.approx(allocator_peak(model, inputs), rel=0.01)
