"""The modules of a run: their paths, calls and parameters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from flopwatch.capture.shapes import can_read_shapes, shapes_in
from flopwatch.capture.weights import LogicalWeights, is_plain
from flopwatch.report import paths
from flopwatch.report.records import MOST_SHAPED_CALLS, ModuleRecord, Shapes
from flopwatch.torch_internals import modules as internals
from flopwatch.torch_internals.dispatch import flat_tensors
from flopwatch.torch_internals.flat_parameters import is_flat_wrapper
from flopwatch.torch_internals.graphs import GRAPH_MODULES
from flopwatch.torch_internals.tensors import handles_its_operators, has_storage


class Inventory:
    """With no model, it adopts the modules that are called at the top level, each under its class's name."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = model
        self.path_of: dict[int, str] = {}
        """By `id`. `members` keeps the modules alive, so ids stay unique."""
        self.members: list[tuple[str, nn.Module]] = []
        self.calls: dict[str, int] = {}
        self._shaped_calls: dict[str, list[tuple[Shapes, Shapes]]] = {}
        self.notes: list[str] = []
        """The limits of the parameter counts that `records` last gave."""
        self._has_outsiders = False
        self._outer_wrappers: set[nn.Module] = set()
        """FSDP1 around the model. Only it knows the shapes of the weights that it has flattened."""
        self._attached: list[tuple[nn.Module, str, nn.Module]] = []
        """The parent, the name and the child, for what has become a submodule of a member during the run."""
        self._adopted: dict[str, nn.Module] = {}
        self._namesakes: Counter[str] = Counter()
        self._inlined_types: dict[str, str] = {}
        self._inlined_weights: dict[str, list[torch.Tensor]] = {}
        self._owners: dict[int, str] = {}
        self._known_owners = 0
        if model is not None:
            self._add(model, "")

    @property
    def has_adopted_root(self) -> bool:
        return len(self._adopted) == 1

    @property
    def main(self) -> nn.Module | None:
        """The model, or else the only module that was adopted."""
        return next(iter(self._adopted.values())) if self.has_adopted_root else self.model

    def note_submodule(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and id(parent) in self.path_of:
            self._attached.append((parent, name, child))

    def admit(self, other: nn.Module, caller: str) -> str:
        """The path to charge for a module that is no member: its caller's, unless it has become one or is adopted."""
        self._add_attached()
        if id(other) in self.path_of:
            return self.path_of[id(other)]
        self._has_outsiders = self._has_outsiders or bool(internals.own_parameters(other))
        if is_flat_wrapper(other):
            self._outer_wrappers.add(other)
        if self.model is not None or caller:
            return caller
        if not (internals.has_parts(other) or isinstance(other, GRAPH_MODULES) or not is_plain(other)):
            return caller
        *_, unwrapped = (module for path, module in internals.walk(other) if not path)
        name = path = _type_name(unwrapped)
        while path in self._adopted:
            self._namesakes[name] += 1
            path = f"{name}_{self._namesakes[name] + 1}"
        self._adopted[path] = other
        self._add(other, path)
        return path

    def note_call(self, module: nn.Module, given: Shapes, result: Any) -> None:
        if (path := self.path_of.get(id(module))) is not None and can_read_shapes():
            calls = self._shaped_calls.setdefault(path, [])
            if len(calls) < MOST_SHAPED_CALLS and (call := (given, shapes_in((result,)))) not in calls:
                calls.append(call)

    def add_inlined(self, path: str, type_name: str, weights: Iterable[Any] = ()) -> None:
        """A module that lives on only as a name in an exported or frozen graph."""
        self._inlined_types[path] = type_name
        self._inlined_weights[path] = flat_tensors(list(weights))

    def owner_of(self, parameter: torch.Tensor) -> str | None:
        for path, module in self.members[self._known_owners :]:
            for own in internals.own_parameters(module).values():
                self._owners.setdefault(id(own), path)
        self._known_owners = len(self.members)
        return self._owners.get(id(parameter))

    def final_path(self, path: str) -> str:
        """The only adopted module becomes the root."""
        return path.partition(".")[2] if len(self._adopted) == 1 else path

    def weights(self) -> LogicalWeights:
        return LogicalWeights(chain(map(itemgetter(1), self.members), self._outer_wrappers))

    def records(self) -> list[ModuleRecord]:
        """One for each module, parents before children. A wrapper and its content have the same path."""
        if self._has_outsiders and self.model is not None:
            self._add(self.model, "")  # Some containers take a new module without telling.
        seen: dict[object, torch.Tensor] = {}
        weights = self.weights()
        records = [self._record(path, _type_name(each), weights.of(each).values(), seen) for path, each in self.members]
        if any(record.tied_params for record in records):
            # A module that came and went, as a passing parametrization does, only borrowed a weight.
            roots = self._adopted.values() if self.model is None else [self.model]
            kept = {id(each) for root in roots for _, each in internals.walk(root)}
            pairs = zip(records, self.members, strict=True)
            records = [record if id(each) in kept else record._replace(tied_params=0) for record, (_, each) in pairs]
        self.notes = weights.notes(lambda module: self.final_path(self.path_of[id(module)]))
        inlined = self._inlined_types.items()
        return records + [self._record(path, name, self._inlined_weights[path], seen) for path, name in inlined]

    def _record(
        self, path: str, type_name: str, weights: Iterable[torch.Tensor | None], seen: dict[object, torch.Tensor]
    ) -> ModuleRecord:
        params = trainable = tied = 0
        for weight in weights:
            if weight is None:
                continue
            size = weight.numel()
            # A graph that was loaded from a file has a tensor of its own for each holder of a tied weight.
            has_address = self._inlined_types and has_storage(weight) and not handles_its_operators(weight)
            identity = (weight.data_ptr() or id(weight), size) if has_address else id(weight)
            if identity in seen:
                tied += size
            else:
                seen[identity] = weight
                params += size
                trainable += size if weight.requires_grad else 0
        name = self.final_path(path) if self._adopted else path
        shaped = tuple(self._shaped_calls.get(path, ()))
        return ModuleRecord(name, type_name, self.calls.get(path, 0), params, trainable, tied, None, shaped)

    def _add_attached(self) -> None:
        attached, self._attached = self._attached, []
        for parent, name, child in attached:
            if internals.children_of(parent).get(name) is child:
                path = self.path_of[id(parent)]
                self._add(child, path if name in paths.WRAPPED else paths.join(path, name))

    def _add(self, root: nn.Module, prefix: str) -> None:
        members = [entry for entry in internals.walk(root, prefix) if id(entry[1]) not in self.path_of]
        self.members += members
        self.path_of.update({id(module): path for path, module in members})


def _type_name(module: nn.Module) -> str:
    kind = type(module)
    return str(module.original_name) if issubclass(kind, torch.jit.ScriptModule) else kind.__name__
