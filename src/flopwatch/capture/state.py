"""Saves what a run may change, and puts it back: weights, buffers, gradients, optimizer state, random state."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from flopwatch.capture.nesting import tensors_of
from flopwatch.torch_internals import autograd
from flopwatch.torch_internals.dispatch import Operator, without_modes
from flopwatch.torch_internals.modules import is_managed, own_buffers, own_parameters, walk
from flopwatch.torch_internals.sharding import reshard


class SavedState:
    """Buffers are copied at once, since batch norm writes them unannounced. Weights are copied only when written."""

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.parameters: list[nn.Parameter] = []
        self._undo = ExitStack()
        self._layouts: dict[int, tuple[nn.Module, dict[str, Any], dict[str, Any], dict[str, Any]]] = {}
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._data: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copied: set[int] = set()
        self._inputs: list[torch.Tensor] = []
        self._by_storage: dict[int, list[torch.Tensor]] | None = None

    def save_random_state(self) -> None:
        self._undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            self._undo.callback(numpy_random.set_state, numpy_random.get_state())
        with without_modes():
            self._undo.callback(torch.set_rng_state, torch.get_rng_state())
            if (accelerator := torch.accelerator.current_accelerator()) is not None:
                backend = torch.get_device_module(accelerator)
                # Asking a device that is not in use would start it.
                if getattr(backend, "is_initialized", backend.is_available)():
                    for index in range(backend.device_count()):
                        self._undo.callback(backend.set_rng_state, backend.get_rng_state(index), index)
        # Casts cached without grad would cut the weights out of the user's next step in the same autocast block.
        torch.clear_autocast_cache()
        self._undo.callback(torch.clear_autocast_cache)

    def save_inputs(self, inputs: Iterable[torch.Tensor]) -> None:
        self._inputs += inputs
        self.save_gradients(tensor for tensor in self._inputs if tensor.requires_grad)

    def save_module(self, root: nn.Module) -> None:
        if id(root) in self._layouts:
            return
        self._by_storage = None
        with without_modes():
            modules = [module for _, module in walk(root)]
            reshard(modules)
            for module in modules:
                if id(module) not in self._layouts:
                    self._save_own(module)

    def save_gradients(self, leaves: Iterable[torch.Tensor]) -> None:
        """Sets them aside: backward would add to them in place."""
        for leaf in leaves:
            if id(leaf) not in self._gradients:
                self._gradients[id(leaf)] = (leaf, leaf.grad)
                leaf.grad = None

    def clear_gradients(self) -> None:
        for leaf, _ in self._gradients.values():
            leaf.grad = None

    def save_optimizer(self, optimizer: Optimizer) -> None:
        with without_modes():
            for group in optimizer.param_groups:
                self._undo.callback(_refill, group, dict(group))
                self.save_gradients(group["params"])
                for parameter in group["params"]:
                    self._copy(parameter)
            self._undo.callback(_refill, vars(optimizer), dict(vars(optimizer)))
            self._undo.callback(_refill, optimizer.state, dict(optimizer.state))
            optimizer.state.update({key: copy.deepcopy(state) for key, state in optimizer.state.items()})

    def before_write(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Copy a weight, a tensor attribute or an input that `operator` is about to write."""
        if self._by_storage is None:
            self._by_storage = self._index_storages()
        for position, name in operator.written:
            for target in tensors_of(args[position] if position < len(args) else kwargs.get(name)):
                for tensor in self._by_storage.pop(_storage_address(target), ()):
                    with without_modes():
                        self._copy(tensor)

    def restore(self) -> None:
        with without_modes():
            reshard(self.modules)
            for layout in self._layouts.values():
                _restore_layout(*layout)
            self._undo.close()
            for parameter, data in self._data:
                if parameter.data_ptr() != data.data_ptr():
                    parameter.data = data
            for leaf, gradient in self._gradients.values():
                leaf.grad = gradient
        self.__init__()  # type: ignore[misc]

    def _save_own(self, module: nn.Module) -> None:
        parameters, buffers = dict(own_parameters(module).items()), dict(own_buffers(module).items())
        self.modules.append(module)
        self._layouts[id(module)] = (module, vars(module).copy(), parameters, buffers)
        for parameter in parameters.values():
            if parameter is None or id(parameter) in self._gradients:
                continue
            self.parameters.append(parameter)
            gradient = parameter.grad if parameter.is_leaf else None
            self._gradients[id(parameter)] = (parameter, gradient)
            if gradient is not None:
                parameter.grad = None
            if type(parameter) is nn.Parameter and parameter.layout is torch.strided and not is_managed(parameter):
                self._data.append((parameter, parameter.data))
        for buffer in buffers.values():
            if buffer is not None and is_lazy(buffer):
                self._undo.callback(_reset_statistics, module)
            elif buffer is not None:
                self._copy(buffer)

    def _index_storages(self) -> dict[int, list[torch.Tensor]]:
        attributes = [value for _, own, _, _ in self._layouts.values() for value in own.values()]
        index: dict[int, list[torch.Tensor]] = {}
        for value in (*self.parameters, *self._inputs, *attributes):
            if isinstance(value, torch.Tensor) and not is_managed(value) and (address := _storage_address(value)):
                index.setdefault(address, []).append(value)
        return index

    def _copy(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._copied and not is_lazy(tensor) and not tensor.is_meta:
            self._copied.add(id(tensor))
            with torch.no_grad():
                data = tensor.data
                self._undo.callback(partial(_restore_values, tensor, data, data.clone(), autograd.version_of(tensor)))


def _storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor with no storage of its own."""
    try:
        return 0 if is_lazy(tensor) else tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):
        return 0


def _restore_values(tensor: torch.Tensor, data: torch.Tensor, values: torch.Tensor, version: int | None) -> None:
    was_written = autograd.version_of(tensor) != version
    is_plain = type(data) is torch.Tensor and data.layout is torch.strided and not data.is_nested
    if is_plain and (tensor.shape != data.shape or tensor.data_ptr() != data.data_ptr()):
        tensor.data = data
    # Writing only what changed leaves read-only memory, such as a mapped file, alone.
    if not torch.equal(data, values) if is_plain else was_written or type(data) is not torch.Tensor:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            (data if is_plain else tensor).copy_(values)
    if version is not None:
        autograd.set_version(tensor, version)


def _restore_layout(
    module: nn.Module, attributes: dict[str, Any], parameters: dict[str, Any], buffers: dict[str, Any]
) -> None:
    """Undo `self.buffer = ...`. Plain attributes go back with it, since they often describe it: a cached length."""
    if "training" in attributes:
        vars(module)["training"] = attributes["training"]
    for live, saved in ((own_parameters(module), parameters), (own_buffers(module), buffers)):
        if not saved and not live:
            continue
        now = dict(live.items())
        if len(now) == len(saved) and all(map(is_, now.values(), saved.values())):
            continue
        if any(tensor is not None and is_managed(tensor) for tensor in (*saved.values(), *now.values())):
            continue
        if isinstance(live, dict):
            _refill(live, saved)
            _refill(vars(module), attributes)
        else:  # TorchScript
            for name, tensor in saved.items():
                live[name] = tensor


def _reset_statistics(module: Any) -> None:
    """A lazy norm layer makes its running statistics and updates them in the same call."""
    if hasattr(module, "reset_running_stats") and not any(map(is_lazy, module.buffers())):
        module.reset_running_stats()


def _refill(live: Any, saved: dict[Any, Any]) -> None:
    live.clear()
    live.update(saved)
