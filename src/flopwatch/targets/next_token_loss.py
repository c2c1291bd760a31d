"""The loss that a language model trains with, for one that returns only its logits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flopwatch.errors import InputError
from flopwatch.state.step import module_of
from flopwatch.state.walker import tensors_of
from flopwatch.targets.chunked_loss import has_head, next_tokens
from flopwatch.targets.target import Inputs, is_embedding
from flopwatch.torch_internals.graphs import GRAPH_MODULES
from flopwatch.weight_free.run import WeightFree

RECIPE = "the next token's cross-entropy as its loss"
_NO_LOGITS = (
    "--next-token-loss is for a model that takes token ids, and returns logits over its vocabulary for each of them "
    "and no loss. This one does not. Leave the flag out."
)


def next_token_loss(model: Any, inputs: Inputs) -> Callable[[Any], Tensor]:
    """A function of the model's output, as `backward=` takes it."""
    return partial(_loss, _ids_of(inputs), _vocabularies(model))


def returns_only_logits(model: Any, inputs: Inputs) -> bool:
    ids, vocabularies = _ids_of(inputs), _vocabularies(model)
    if ids is None or not vocabularies or "labels" in inputs.kwargs:
        return False
    with WeightFree(model) as run, torch.no_grad():
        args, kwargs = run.adopt((inputs.args, dict(inputs.kwargs)))
        return _logits_in(model(*args, **kwargs), ids, vocabularies) is not None


def _loss(ids: Tensor | None, vocabularies: frozenset[int], output: Any) -> Tensor:
    if ids is None or (logits := _logits_in(output, ids, vocabularies)) is None:
        raise InputError(_NO_LOGITS)
    return functional.cross_entropy(logits.flatten(0, -2).float(), next_tokens(ids.to(logits.device)).flatten())


def _logits_in(output: Any, ids: Tensor, vocabularies: frozenset[int]) -> Tensor | None:
    """None too if there is a loss beside them."""
    found = tensors_of(output) or tensors_of(output, in_objects=True)
    floats = [tensor for tensor in found if tensor.is_floating_point()]
    if any(not tensor.ndim for tensor in floats) or (isinstance(output, Mapping) and output.get("loss") is not None):
        return None
    return next((each for each in floats if each.shape[:-1] == ids.shape and each.shape[-1] in vocabularies), None)


def _ids_of(inputs: Inputs) -> Tensor | None:
    named = (inputs.kwargs.get(name) for name in ("decoder_input_ids", "input_ids"))
    tensors = tensors_of((*named, inputs.args, inputs.kwargs))
    return next((each for each in tensors if each.ndim and each.dtype in (torch.int32, torch.int64)), None)


def _vocabularies(function: Any) -> frozenset[int]:
    """The rows of its embeddings. Without a head, an output as wide as an embedding is taken for hidden states."""
    if (model := module_of(function)) is None:
        return frozenset()
    tables: list[Any] = [each.weight for each in model.modules() if is_embedding(each)]
    if not tables and isinstance(model, GRAPH_MODULES):  # An exported graph has lost its classes.
        tables = [weight for weight in model.parameters() if weight.ndim == 2][:1]
    widths = () if has_head(model) else [table.shape[-1] for table in tables]
    return frozenset(table.shape[0] for table in tables).difference(widths)
