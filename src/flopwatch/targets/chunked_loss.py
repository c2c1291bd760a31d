"""A language model's loss, a piece of the tokens at a time, so that its whole logits never exist.

The head returns a stand-in, which notes what the model goes on to do with the logits, such as soft-capping. At the
cross-entropy, each piece runs the head, those steps and the loss under a checkpoint.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from flopwatch.errors import InputError
from flopwatch.state.walker import tensors_of

PIECES = 8
RECIPE = f"loss in {PIECES} chunks"
OWN_LOSS = (
    "A model that only returns logits gets the next token's cross-entropy as its chunked loss. Without --chunked-loss "
    "or --next-token-loss its loss is their sum, which needs less memory than a cross-entropy."
)
_IGNORED = -100
_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
_POINTWISE = ("add", "sub", "mul", "div", "tanh", "sigmoid", "clamp", "float", "to", "type")


def chunk_loss(model: Any) -> list[str]:
    """Changes the model for good. Returns notes for the report."""
    head = _head_of(model)
    if head is None:
        raise InputError(
            "--chunked-loss needs a language model's head, a linear layer onto the vocabulary, and "
            f"{type(model).__name__} has none. Leave the flag out."
        )
    deferred = _DeferredHead(head)
    head.forward = partial(deferred.forward, head.forward)
    model.register_forward_hook(deferred.finish, with_kwargs=True)
    return [] if hasattr(model, "get_output_embeddings") else [OWN_LOSS]


def next_tokens(ids: Tensor) -> Tensor:
    """The labels of a causal language model. A cross-entropy ignores the last."""
    return functional.pad(ids[..., 1:].long(), (0, 1), value=_IGNORED)


def has_head(model: Any) -> bool:
    return _head_of(model) is not None


def _head_of(model: Any) -> Any:
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
        return head if hasattr(head, "out_features") else None
    if not isinstance(model, nn.Module):
        return None
    vocabularies = {each.num_embeddings for each in model.modules() if isinstance(each, nn.Embedding)}
    last = None
    for path, module in model.named_modules():  # An adapter's layers lie inside the one that they adapt.
        if hasattr(module, "out_features") and not (last and path.startswith(f"{last[0]}.")):
            last = path, module
    return last[1] if last and last[1].out_features in vocabularies else None


def _refuse(what: str) -> NoReturn:
    raise InputError(f"--chunked-loss cannot split the loss of this model, which {what}. Leave the flag out.")


class _DeferredHead:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.has_loss = False
        """In the forward pass that is running."""

    def forward(self, original: Callable[[Tensor], Tensor], hidden: Tensor, is_piece: bool = False) -> Any:
        if is_piece:
            return original(hidden)
        return _Logits(
            self, hidden, torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(hidden.shape[:-1])
        )

    def finish(self, model: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if isinstance(output, _Logits):
            ids = next(iter(tensors_of((args, kwargs))), None)
            if ids is None or ids.is_floating_point() or ids.shape != output.tokens.shape:
                _refuse("has no token id for each of its logits")
            output = output.float().cross_entropy(next_tokens(ids))
        if not self.has_loss:
            _refuse("takes no cross-entropy of what its head returns, as when it is given no labels")
        self.has_loss = False
        return output


class _Logits:
    """Logits that have not been worked out. As a dataclass, its tensors would pass for outputs of the model."""

    def __init__(
        self, head: _DeferredHead, hidden: Tensor, tokens: Tensor, steps: tuple[Callable[[Tensor], Tensor], ...] = ()
    ) -> None:
        self.head, self.hidden, self.steps = head, hidden, steps
        self.tokens = tokens
        """The number of the token behind each row. Slices and views apply to this."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.tokens.shape, self.head.module.out_features])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> _Logits:
        start, end = (dim % len(self.shape) for dim in (start_dim, end_dim))
        return self.reshape(*self.shape[:start], self.shape[start : end + 1].numel(), *self.shape[end + 1 :])

    def contiguous(self) -> _Logits:
        return self

    def reshape(self, *sizes: Any) -> _Logits:
        *rows, width = sizes if isinstance(sizes[0], int) else sizes[0]
        if width != self.shape[-1] and (width != -1 or torch.Size(rows).numel() != self.tokens.numel()):
            _refuse("reshapes its logits across the vocabulary")
        return _Logits(self.head, self.hidden, self.tokens.reshape(rows), self.steps)

    view = reshape

    def __getitem__(self, index: Any) -> _Logits:
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice | int) or part is ... for part in parts):
            _refuse("picks among its logits with a tensor")
        if len(parts) == len(self.shape) or ... in parts[:-1]:
            if parts[-1] not in (slice(None), ...):
                _refuse("takes a part of the vocabulary")
            parts = parts[:-1]
        return _Logits(self.head, self.hidden, self.tokens[parts], self.steps)

    def _then(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> _Logits:
        """The same for each token, and so for each piece."""
        for other in (*args, *kwargs.values()):
            if isinstance(other, _Logits) or (isinstance(other, Tensor) and other.shape[:-1].numel() > 1):
                _refuse("combines its logits with another tensor of their size")
        steps = (*self.steps, lambda logits: function(logits, *args, **kwargs))
        return _Logits(self.head, self.hidden, self.tokens, steps)

    __add__ = __radd__ = partialmethod(_then, operator.add)
    __mul__ = __rmul__ = partialmethod(_then, operator.mul)
    __sub__ = partialmethod(_then, operator.sub)
    __truediv__ = partialmethod(_then, operator.truediv)

    def _refuse_use(self, *_: Any) -> NoReturn:
        _refuse("uses its whole logits for more than a cross-entropy")

    __neg__ = __pow__ = __rsub__ = __rtruediv__ = __matmul__ = __setitem__ = _refuse_use
    __lt__ = __le__ = __gt__ = __ge__ = __len__ = __iter__ = _refuse_use

    def __getattr__(self, name: str) -> Any:
        if name in _POINTWISE:
            return partial(self._then, getattr(Tensor, name))
        if not name.startswith("_") and hasattr(Tensor, name):
            _refuse(f"uses `{name}` of its whole logits")
        raise AttributeError(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.cross_entropy:
            given = _CROSS_ENTROPY.bind(*args, **(kwargs or {})).arguments
            return given.pop("input").cross_entropy(**given)
        if function.__name__ not in _POINTWISE or not args or not isinstance(args[0], cls):
            _refuse(f"calls `{function.__name__}` on its whole logits")
        return args[0]._then(function, *args[1:], **(kwargs or {}))

    def cross_entropy(
        self, target: Tensor, ignore_index: int = _IGNORED, reduction: str = "mean", **settings: Any
    ) -> Tensor:
        if target.shape != self.tokens.shape or settings.get("weight") is not None or reduction == "none":
            _refuse("takes another cross-entropy than the mean or the sum over its tokens")
        head, hidden = self.head.module, self.hidden.flatten(0, -2)
        self.head.has_loss = True
        # A token that was sliced away still goes through the head, as it does without chunks.
        labels = target.new_full(hidden.shape[:1], ignore_index).scatter(0, self.tokens.flatten(), target.flatten())
        steps = self.steps

        def loss_of(piece: Tensor, labels: Tensor) -> Tensor:
            logits = head(piece, is_piece=True)
            for step in steps:
                logits = step(logits)
            losses = functional.cross_entropy(logits, labels, ignore_index=ignore_index, reduction="none", **settings)
            return losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))

        pieces = zip(hidden.chunk(PIECES), labels.chunk(PIECES), strict=True)
        total = torch.stack([checkpoint(loss_of, *piece, use_reentrant=False) for piece in pieces]).sum()
        return total / (labels != ignore_index).sum() if reduction == "mean" else total
