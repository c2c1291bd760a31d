"""What is assumed where weights would decide: which experts a token meets, which token comes next."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator
from flopwatch.weight_free.known_values import CPU, KnownValues

BALANCED = (
    "Choices that weights would make (routing, sampling) are assumed to be balanced: every option is taken equally "
    "often."
)
PICKED = "An argmax or a sample of unknown scores is assumed to be balanced, so generation runs to its length limit."
VALID = "Activations are assumed to be finite and in range where the model checks them."
NO_OUTLIERS = "Activations are assumed to have no outliers, so 8-bit layers multiply only in int8. MACs are the same."
NORMS = "The optimizer reads the values of norms. They are assumed to be 0.75, and not to change how much work it does."
RESERVE = "cuDNN's recurrent layers are assumed to keep their gates, cells and outputs for backward."

_ANSWERS = {"aten::isnan": False, "aten::isinf": False, "aten::eq": True, "aten::ne": True, "aten::_is_all_true": True}

Guess = Callable[[KnownValues, Operator, Args, Kwargs, Any], None]


def _balanced(shape: tuple[int, ...], dim: int, options: int) -> torch.Tensor:
    """Successive choices go round the options. They start halfway, as vocabularies keep "stop" near their ends."""
    turns = (torch.arange(math.prod(shape), device=CPU) + options // 2) % max(options, 1)
    if not shape:
        return turns.reshape(())
    dim %= len(shape)
    return turns.reshape(*shape[:dim], *shape[dim + 1 :], shape[dim]).movedim(-1, dim)


def _choose(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> None:
    scores = args[0]
    indices = result[1] if isinstance(result, tuple) else result
    dim = -1 if operator.name == "aten::multinomial" else operator.argument("dim", args, kwargs)
    if indices.is_floating_point() or (dim is None and operator.name in ("aten::max", "aten::min")):
        return
    options = scores.numel() if dim is None or not scores.ndim else scores.shape[dim]
    along = dim if dim is not None and indices.ndim == scores.ndim else -1
    assumed = PICKED if operator.name in ("aten::argmax", "aten::multinomial") else BALANCED
    values.derive(partial(_balanced, tuple(indices.shape), along, options), (), {}, indices, assumption=assumed)


def _order(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Each row's order starts one further on, so that the first k of all rows are balanced, whatever k is."""
    indices = result[1]
    if indices.ndim:
        rotated = partial(_rotations, tuple(indices.shape), operator.argument("dim", args, kwargs))
        values.derive(rotated, (), {}, indices, assumption=BALANCED)


def _rotations(shape: tuple[int, ...], dim: int) -> torch.Tensor:
    dim %= len(shape)
    options = shape[dim]
    starts = _balanced((*shape[:dim], 1, *shape[dim + 1 :]), dim, options).movedim(dim, -1)
    return ((starts + torch.arange(options, device=CPU)) % max(options, 1)).movedim(-1, dim)


def _passes(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs, result: Any) -> None:
    """`isfinite(x)` arrives as `x == x` and `abs(x) != inf`. torch.distributions validates with `_is_all_true`."""
    if operator.name == "aten::eq" and args[0] is not args[1]:
        return
    if operator.name == "aten::ne" and not (isinstance(args[1], float) and args[1] == math.inf):
        return
    answer = partial(torch.full, result.shape, _ANSWERS[operator.name], device=CPU)
    values.derive(answer, (), {}, result, assumption=VALID)


GUESSES: dict[str, Guess] = {
    **{f"aten::{name}": _choose for name in ("topk", "argmax", "argmin", "max", "min", "multinomial")},
    "aten::sort": _order,
    **dict.fromkeys(_ANSWERS, _passes),
}
"""Asked after a call with an unknown input, to give values to some of its results."""
