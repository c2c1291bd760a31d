"""Each recipe's peak, against the CPU allocator's record of a training loop that is written out here."""

import copy
from contextlib import nullcontext
from functools import cache, partial
from itertools import accumulate

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.targets.chunked_loss import chunk_loss
from tests.weight_free.small_models import causal, checkpointed, text

DTYPES = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}
COPIES_ON_A_CPU = ("bitsandbytes::optimizer_update", "add to float32")
"""A CPU's kernels first copy one weight's state or gradient to float32. CUDA's convert each element as they read it."""


@cache
def llama():
    """Without grouped queries, for which a GPU has no fused attention in float32."""
    sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4}
    return causal("llama", **sizes).train()


def loss_in_pieces(model, ids):
    def summed(hidden, labels):
        return functional.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

    hidden = model.model(input_ids=ids, use_cache=False).last_hidden_state.flatten(0, 1)
    labels = functional.pad(ids[:, 1:], (0, 1), value=-100).flatten()
    pieces = zip(hidden.chunk(8), labels.chunk(8), strict=True)
    return sum(checkpoint(summed, *piece, use_reentrant=False) for piece in pieces) / ids[:, 1:].numel()


def adamw(name, foreach):
    if name == "adamw8bit":
        return pytest.importorskip("bitsandbytes").optim.AdamW8bit
    return partial(torch.optim.AdamW, **({"fused": True} if name == "adamw-fused" else {"foreach": foreach}))


def plain_update(weights, make):
    optimizer = make(weights)

    def update():
        optimizer.step()
        optimizer.zero_grad()

    return update


def master_update(weights, make):
    """As in Megatron-LM: a hook adds each gradient to a float32 one."""
    masters = {weight: weight.detach().float() for weight in weights}

    def hand_over(weight):
        with torch.profiler.record_function("add to float32"):
            masters[weight].grad.add_(weight.grad)
        weight.grad = None

    for weight, master in masters.items():
        master.grad = torch.zeros_like(master)
        weight.register_post_accumulate_grad_hook(hand_over)
    optimizer = make(list(masters.values()))

    def update():
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        for weight, master in masters.items():
            weight.detach().copy_(master)

    return update


def update_in_backward(weights, make):
    updates = {weight: plain_update([weight], make) for weight in weights}
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda weight: updates[weight]())
    return lambda: None


def allocator_peak(model, ids, recipe, foreach):
    """Of two steps, so that the optimizer has its state. `COPIES_ON_A_CPU` are left out."""
    stem, way = recipe.get("precision", "32-true").split("-")
    model = copy.deepcopy(model).to(torch.float32 if way == "mixed" else DTYPES[stem])
    block = partial(torch.autocast, "cpu", DTYPES[stem]) if way == "mixed" else nullcontext
    set_up = master_update if way == "master" else plain_update
    set_up = update_in_backward if recipe.get("optimizer_in_backward") else set_up
    make = adamw(recipe["optimizer"], foreach)

    with torch.profiler.profile(profile_memory=True) as profiler:
        update = set_up(list(model.parameters()), make)
        for _ in range(2):
            for _ in range(recipe.get("accumulate", 1)):
                with block():
                    if recipe.get("chunked_loss"):
                        loss = loss_in_pieces(model, ids)
                    else:
                        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
                loss.backward()
            update()

    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    scratch = [(each.start_ns(), each.end_ns()) for each in events if each.name().startswith(COPIES_ON_A_CPU)]
    changes = [each for each in events if each.name() == "[memory]"]
    levels = zip(changes, accumulate(each.nbytes() for each in changes), strict=True)
    allocated = max(level for each, level in levels if not any(a <= each.start_ns() <= b for a, b in scratch))
    return allocated + sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), ids))


# With few tokens the peak lies in the update, and with many among the activations.
FEW, MANY = (1, 4), (4, 64)
RECIPES = [
    (FEW, {"precision": "32-true"}),
    (MANY, {"precision": "32-true"}),
    (FEW, {"precision": "bf16-true"}),
    (MANY, {"precision": "16-true"}),
    (MANY, {"precision": "bf16-mixed"}),
    (FEW, {"precision": "16-mixed"}),
    (FEW, {"precision": "bf16-master"}),
    (MANY, {"precision": "bf16-master"}),
    (FEW, {"optimizer": "adamw-fused"}),
    (FEW, {"optimizer": "adamw-fused", "precision": "bf16-master"}),
    (FEW, {"optimizer": "adamw8bit"}),
    (FEW, {"optimizer_in_backward": True}),
    (MANY, {"accumulate": 4}),
    (MANY, {"chunked_loss": True}),
    (MANY, {"checkpointing": True}),
    (MANY, {"precision": "bf16-mixed", "accumulate": 2, "chunked_loss": True, "checkpointing": True}),
]


@pytest.mark.parametrize(("size", "recipe"), RECIPES, ids=str)
def test_the_peak_is_the_allocators(size, recipe):
    """A GPU's default is `foreach=True`. Its other kernels keep what a CPU's do in this model, which has no dropout."""
    recipe = {"optimizer": "adamw", **recipe}
    model, ids = copy.deepcopy(llama()), text(*size)["input_ids"]
    if recipe.pop("checkpointing", False):
        checkpointed(model)
    one_at_a_time, all_at_once = (allocator_peak(model, ids, recipe, foreach) for foreach in (False, True))
    if recipe.pop("chunked_loss", False):
        chunk_loss(model)

    count = partial(fw.count, model, {"input_ids": ids, "labels": ids, "use_cache": False}, memory=True, **recipe)

    assert count().peak_bytes == pytest.approx(one_at_a_time, rel=0.03)
    assert count(weight_free=True).peak_bytes == pytest.approx(one_at_a_time, rel=0.03)
    assert count(weight_free=True, hardware="h100-sxm").peak_bytes == pytest.approx(all_at_once, rel=0.03)
