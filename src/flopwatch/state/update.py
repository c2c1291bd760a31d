"""What a training step does with its gradients: where it keeps them, and when and how it updates the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from flopwatch.capture import Options
from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.state.optimizers import optimizer_named
from flopwatch.torch_internals.error_texts import refuses_weights

_NO_WEIGHTS = "The optimizer has no parameter to update. Pass a module with trainable parameters."
_IN_BACKWARD = "optimizer_in_backward (--optimizer-in-backward)"
_BY_NAME = 'Give the optimizer by name, such as "adamw".'


class Update:
    """With a master copy it works as Megatron-LM does: each gradient is added to a float32 one, which stays."""

    def __init__(self, options: Options) -> None:
        given = options.optimizer
        if not isinstance(given, str | None) and not hasattr(given, "param_groups"):
            raise InputError(f'optimizer must be an optimizer instance or a name such as "adamw", not {given!r:.80}.')
        self.named = optimizer_named(given) if isinstance(given, str) else None
        self.optimizer = None if isinstance(given, str) else given
        self.kind = self.named.kind if self.named else None if given is None else type(given)
        self.needs_closure = self.kind is not None and issubclass(self.kind, LBFGS)
        self.has_master = options.precision is not None and PRECISIONS[options.precision].has_master
        self._is_in_backward = options.optimizer_in_backward
        self._widens = self.has_master and options.trains
        self._wide_gradients: dict[Tensor, Tensor] = {}
        self._own_optimizers: dict[Tensor, Optimizer] = {}
        self._check(options)

    @property
    def lacks_state(self) -> bool:
        """The next run will make tensors that later ones keep."""
        if self.optimizer is not None:
            return not self.optimizer.state
        return (self.named is not None or self._widens) and not (self._own_optimizers or self._wide_gradients)

    def backward(self, loss: Tensor, weights: Callable[[], Iterable[Tensor]]) -> None:
        if not self._is_in_backward and not self._widens:
            loss.backward()
            return
        take = self._update_one if self._is_in_backward else self._widen
        with ExitStack() as hooks:
            for weight in weights():
                if weight.requires_grad and not is_lazy(weight):
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(take))
            loss.backward()

    def after_backward(self, weights: Iterable[Tensor]) -> None:
        if self._is_in_backward:
            if not self._own_optimizers:
                raise InputError(_NO_WEIGHTS)
        elif self.kind is not None:
            trained = (each for each in weights if each.grad is not None or each in self._wide_gradients)
            self.optimizer = self.optimizer or self._make(trained)
            for master in _masters_of(self.optimizer):
                master.grad = self._wide_gradients[weight_behind(master)]
            _step(self.optimizer)

    def with_closure(self, closure: Callable[[], Any], weights: Iterable[Tensor]) -> None:
        self.optimizer = self.optimizer or self._make(each for each in weights if each.requires_grad)
        self.optimizer.step(closure)

    def close(self) -> None:
        """In a weight-free run these hold meta tensors."""
        self.optimizer, self._wide_gradients, self._own_optimizers = None, {}, {}

    def _widen(self, weight: Tensor) -> None:
        if weight.grad is not None and self._needs_master(weight):
            if weight not in self._wide_gradients:
                self._wide_gradients[weight] = torch.zeros_like(weight, dtype=torch.float32)
            self._wide_gradients[weight].add_(weight.grad)
            weight.grad = None

    def _update_one(self, weight: Tensor) -> None:
        if weight.grad is None:
            return
        if weight not in self._own_optimizers:
            self._own_optimizers[weight] = self._make([weight])
        optimizer = self._own_optimizers[weight]
        [updated] = optimizer.param_groups[0]["params"]
        if updated is not weight:
            updated.grad, weight.grad = weight.grad.float(), None
        _step(optimizer)
        updated.grad = None

    def _make(self, weights: Iterable[Tensor]) -> Optimizer:
        assert self.named is not None
        updated = [_master_copy(each) if self._needs_master(each) else each for each in weights]
        if not updated:
            raise InputError(_NO_WEIGHTS)
        optimizer = self.named.make(updated)
        if self.has_master:  # As hooks, they are part of the optimizer's phase.
            optimizer.register_step_post_hook(_copy_back)
            if not self._is_in_backward:
                optimizer.register_step_post_hook(_zero_wide_gradients)
        return optimizer

    def _needs_master(self, weight: Tensor) -> bool:
        return self.has_master and weight.is_floating_point() and weight.itemsize < torch.float32.itemsize

    def _check(self, options: Options) -> None:
        if self._is_in_backward:
            if self.kind is None:
                raise InputError(f"{_IN_BACKWARD} needs an optimizer. Name one, such as adamw.")
            if self.named is None:
                raise InputError(f"{_IN_BACKWARD} makes one optimizer for each weight. {_BY_NAME}")
            if self.needs_closure:
                raise InputError(f"LBFGS needs all gradients at once. Leave out {_IN_BACKWARD}, or choose adamw.")
            if options.accumulate > 1:
                raise InputError(f"{_IN_BACKWARD} frees the gradients that accumulate adds up. Leave one of them out.")
        if self.has_master and self.optimizer is not None:
            raise InputError(f"{options.precision} updates a master copy, which your optimizer lacks. {_BY_NAME}")
        if self.has_master and self.needs_closure:
            raise InputError(f"LBFGS cannot work on the master copy of {options.precision}. Choose bf16-mixed.")


def check_update(options: Options) -> None:
    """Refuses what no model could be trained with, before one is built."""
    Update(options)


def weight_behind(tensor: Tensor) -> Tensor:
    """The weight that this is the master copy of, or else itself."""
    return vars(tensor).get("master_copy_of", tensor)  # type: ignore[no-any-return]


def _master_copy(weight: Tensor) -> Tensor:
    master = weight.detach().float()
    vars(master)["master_copy_of"] = weight
    return master


def _masters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if weight_behind(each) is not each]


def _copy_back(optimizer: Optimizer, *_: Any) -> None:
    with torch.no_grad():
        for master in _masters_of(optimizer):
            weight_behind(master).copy_(master)


def _zero_wide_gradients(optimizer: Optimizer, *_: Any) -> None:
    for master in _masters_of(optimizer):
        if master.grad is not None:
            master.grad.zero_()


def _step(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except RuntimeError as error:
        if not refuses_weights(error):
            raise
        cause = str(error).rstrip(".")
        raise InputError(
            f"{type(optimizer).__name__} refuses this model: {cause}. Choose another optimizer; plain SGD takes any."
        ) from None
