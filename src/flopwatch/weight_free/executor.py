"""Runs each operator on the meta device, whatever device its arguments are on, and follows the known values.

It remembers the shapes that an operator returned. Many meta kernels are slow Python, and layers repeat.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, strided
from torch.nn.parameter import is_lazy

from flopwatch.capture import is_reading_facts
from flopwatch.hardware.gpus import Gpu
from flopwatch.progress import Progress
from flopwatch.torch_internals import tensors as internals
from flopwatch.torch_internals.dispatch import (
    Args,
    Kwargs,
    Mode,
    Operator,
    fake_mode,
    flat_tensors,
    hide_from_modes,
    mapped,
    operator_of,
    wraps_other_tensors,
)
from flopwatch.torch_internals.error_texts import kernel_needs_values
from flopwatch.torch_internals.tensors import (
    PLAIN_TENSORS,
    handles_its_operators,
    has_storage,
    hidden_from_modes,
    storage_key,
)
from flopwatch.weight_free import assumptions, flash_kernels, kernels
from flopwatch.weight_free.autocast import Autocast
from flopwatch.weight_free.composites import decompose
from flopwatch.weight_free.errors import CannotKnowError, UnknownIndexError, located, needs_values
from flopwatch.weight_free.known_values import CPU, META, Drawing, KnownValues, Layout
from flopwatch.weight_free.survivors import Survivors

SPARSE = (
    "Sparse tensors have no entries in a weight-free run, so work on their entries, and their memory, are left out."
)
_MAX_SHAPES = 50_000
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_OVERWRITES = ("aten::copy_", "aten::fill_", "aten::zero_")
_LIKE = ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
_IGNORES_VALUES = {f"aten::{form}" for name in _LIKE for form in (f"{name}_like", f"new_{name}", f"new_{name}_strided")}

Maker = Callable[[], Any]

_NUMBERS = frozenset({float, bool, complex})
_EXACT = frozenset({int, str, type(None), torch.dtype, torch.layout, torch.memory_format})


class _Traits:
    """What kind of operator this is. It is worked out once, to keep each call cheap."""

    def __init__(self, operator: Operator) -> None:
        name, function = operator.name, operator.function
        self.is_ours = not operator.is_higher_order and not name.startswith(("profiler::", "prim::"))
        tags = set(function.tags) if self.is_ours else set()
        self.is_aten = name.startswith("aten::")
        self.is_literal = name == "aten::lift_fresh"
        self.is_empty = name == "aten::empty"
        self.is_indexing = name in ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
        self.is_copy = name == "aten::_to_copy"
        self.takes_device = "device" in operator.argument_names
        self.changes_layout = torch.Tag.inplace_view in tags or name in ("aten::set_", "aten::resize_")
        aliases = self.is_aten and (operator.returns_aliases or name == "aten::_unsafe_view")
        self.is_view = aliases and not operator.written
        self.take_view = torch.Tensor.view if name == "aten::_unsafe_view" else operator.run_plain
        self.is_in_place = (
            self.is_aten and internals.returns_only_its_first_argument(function) and not self.changes_layout
        )
        self.is_pure = self.is_aten and not operator.written and not self.is_view
        self.kernel = None if operator.written else kernels.KERNELS.get(name)
        if self.kernel is None and not self.is_aten:
            self.kernel = flash_kernels.kernel_for(operator)
        if self.kernel is None and tags & _READS_VALUES:
            self.kernel = kernels.computed
        self.guess = None if operator.written else assumptions.GUESSES.get(name)
        self.ignores_values = name in _IGNORES_VALUES
        self.overwrites = self.is_aten and (name in _OVERWRITES or bool(operator.out_names))
        self.on_cpu = kernels.CPU_FUNCTIONS.get(name, operator.run)
        if torch.Tag.nondeterministic_seeded in tags:
            self.on_cpu = Drawing(self.on_cpu)


class Executor(Mode):
    """It lies beneath the sessions, one of which may call `run` directly to save a second dispatch."""

    def __init__(self) -> None:
        super().__init__()
        self.values = KnownValues()
        self.survivors = Survivors()
        self.device: torch.device | None = None
        """That of the real weights, if there are any. It is what the model means by its tensors' device."""
        self.models: list[nn.Module] = []
        """They give modules their names in errors."""
        self.gpu: Gpu | None = None
        """The device whose kernels the run follows. None for a CPU."""
        self.autocast = Autocast()
        self.refusals: list[str] = []
        """A run that ends well in spite of one has caught it."""
        self.met_unknown_index = False
        self.progress = Progress()
        self.call_key: Hashable | None = None
        self._calls = 0
        self._traits: dict[Operator, _Traits] = {}
        self._shapes: dict[Hashable, Maker | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if types and wraps_other_tensors(types):
            return NotImplemented
        operator = operator_of(func)
        if operator.is_composite and operator.decomposes(args):
            with self:
                return decompose(self.gpu, Operator.run_decomposed, operator, args, kwargs or {})
        return self.run(operator, args, kwargs or {})

    def run(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        try:
            traits = self._traits[operator]
        except KeyError:
            traits = self._traits[operator] = _Traits(operator)
        self.call_key = None
        # Under a fake mode torch is only working out shapes, as DTensor does on its first call.
        if traits.is_ours and fake_mode() is None:
            hide_from_modes(True)
            try:
                if traits.is_view and type(first := args[0]) in PLAIN_TENSORS and first.is_meta:
                    result = traits.take_view(*args, **kwargs)
                else:
                    try:
                        result = self._run_on_meta(traits, operator, args, kwargs)
                    except NotMetaError:
                        result = self._run_on_twins(traits, operator, args, kwargs)
                        self.call_key = None
                if not operator.written:
                    self.survivors.follow(result)
                return result
            except CannotKnowError as cause:
                raise self._refusal(cause) from None
            except SparseError:
                self.values.notes[SPARSE] = None
                if kernel := kernels.SPARSE_KERNELS.get(operator.name):
                    return kernel(*args)
            except ForeignError:
                pass
            finally:
                hide_from_modes(False)
        return operator.run(*args, **kwargs)

    def _refusal(self, cause: CannotKnowError) -> Exception:
        error = located(cause, self.models)
        if not is_reading_facts():
            self.refusals.append(str(error).splitlines()[0])
        return UnknownIndexError(str(error)) if self.met_unknown_index else error

    def read(self, tensor: torch.Tensor, reader: Callable[[torch.Tensor], Any], what: str) -> Any:
        """Give a real copy of any plain tensor to code that reads memory without an operator."""
        with hidden_from_modes(), torch.no_grad():
            twin = self.values.twin_of(tensor)
            if self.values.known(twin) is None:
                raise self._refusal(needs_values(what))
            return reader(self.values.read(twin).clone())

    def _run_on_twins(self, traits: _Traits, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Integers on the CPU stay real where that is free, since torch keeps sizes and lengths in plain memory."""
        values = self.values
        if traits.is_view and not args[0].is_meta and _is_integral(args[0].dtype):
            return operator.run(*args, **kwargs)
        if traits.is_literal:
            return values.holding(args[0])
        if traits.is_empty and kwargs.get("device") == CPU and kwargs.get("dtype") is torch.int64 and len(args[0]) == 1:
            return operator.run(*args, **kwargs)
        originals: dict[int, torch.Tensor] = {}

        def twin_of(tensor: torch.Tensor) -> torch.Tensor:
            if handles_its_operators(tensor):
                raise ForeignError
            twin = values.twin_of(tensor)
            originals[id(twin)] = tensor
            return twin

        twins, options = mapped(torch.device, lambda _: META, mapped(torch.Tensor, twin_of, (args, kwargs)))
        if options.get("pin_memory"):
            options["pin_memory"] = False
        result = self._run_on_meta(traits, operator, twins, options)
        if kwargs.get("device") == CPU and isinstance(result, torch.Tensor) and (known := values.known(result)):
            if traits.is_copy and _is_integral(result.dtype):
                return values.read(result).clone()
            known.derivation.is_for_meta = False
        return mapped(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)

    def _run_on_meta(self, traits: _Traits, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        self._calls += 1
        if not self._calls % 1000:
            self.progress.update("Weight-free run, operators", self._calls)
            self.survivors.drop_dead()
        key: list[Hashable] = [traits, torch.get_default_dtype()]
        tensors: list[torch.Tensor] = []
        _scan(args, key, tensors)
        if kwargs:
            key += kwargs
            _scan(kwargs.values(), key, tensors)
        if not tensors and traits.takes_device and kwargs.get("device") is None:
            kwargs = {**kwargs, "device": META}

        values = self.values
        if traits.is_indexing and values.are_known(tensors[:1]) and not values.are_known(flat_tensors(args[1])):
            self.met_unknown_index = True
        result = NotImplemented if traits.kernel is None else traits.kernel(values, operator, args, kwargs)
        if result is NotImplemented:
            signature = tuple(key)
            make = self._shapes.get(signature)
            if make is None:
                result = self._run_kernel(traits, operator, args, kwargs, signature, tensors)
            elif traits.is_in_place:
                result = args[0]
            else:
                result, self.call_key = make(), make

        if not traits.is_pure:
            self._follow_writes(traits, operator, args, kwargs, tensors, result)
        elif traits.ignores_values:
            example = Layout.of(args[0]) if "_like" in operator.name else Layout(args[0].dtype, (), (), 0)
            if values.are_known(tensors[1:]):
                values.derive(traits.on_cpu, (example, *args[1:]), kwargs, result)
        elif (not tensors or storage_key(tensors[0]) in values.contents) and values.are_known(tensors):
            values.derive(traits.on_cpu, args, kwargs, result)
        elif traits.guess is not None:
            traits.guess(values, operator, args, kwargs, result)
        return result

    def _run_kernel(
        self,
        traits: _Traits,
        operator: Operator,
        args: Args,
        kwargs: Kwargs,
        key: Hashable,
        tensors: list[torch.Tensor],
    ) -> Any:
        try:
            result = operator.run(*args, **kwargs)
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and not kernel_needs_values(error):
                raise
            if traits.is_pure and self.values.are_known(tensors):
                return kernels.computed(self.values, operator, args, kwargs)
            raise CannotKnowError(f"calls {operator.name}, which has no kernel that works from shapes alone") from None
        if key not in self._shapes and len(self._shapes) < _MAX_SHAPES:
            self._shapes[key] = _maker_of(result, tensors) if traits.is_pure else tuple if traits.is_in_place else None
        return result

    def _follow_writes(
        self, traits: _Traits, operator: Operator, args: Args, kwargs: Kwargs, tensors: list[torch.Tensor], result: Any
    ) -> None:
        values = self.values
        if operator.name.startswith("c10d::"):  # Collectives write their arguments without saying so.
            written = tensors
        else:
            written = flat_tensors([operator.argument(name, args, kwargs) for name in operator.written])
        if not written or (traits.changes_layout and "resize" not in operator.name):
            return
        keeps_size = not traits.changes_layout and not operator.out_names
        if traits.is_aten and keeps_size and values.are_known(tensors):
            values.derive(traits.on_cpu, args, kwargs, result, written)
            return
        for tensor in written:
            values.forget(tensor)
        if traits.overwrites and all(map(_fills_its_storage, written)):
            targets = set(map(id, written))
            args, kwargs = mapped(torch.Tensor, lambda t: Layout.of(t) if id(t) in targets else t, (args, kwargs))
            if values.are_known([tensor for tensor in tensors if id(tensor) not in targets]):
                values.derive(traits.on_cpu, args, kwargs, result)


def _is_integral(dtype: torch.dtype) -> bool:
    return not dtype.is_floating_point and not dtype.is_complex


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


class NotMetaError(Exception):
    """An argument is a real tensor or a real device."""


class ForeignError(Exception):
    """An argument is a tensor whose operators are not ours to run."""


class SparseError(ForeignError):
    """An argument is a sparse meta tensor, which has no entries."""


def _scan(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Append all that decides an operator's result to `key`, and its tensors to `tensors`. This runs for every call."""
    for value in values:
        kind = type(value)
        if kind is Tensor or (kind not in _EXACT and isinstance(value, Tensor)):
            if kind not in PLAIN_TENSORS and (handles_its_operators(value) or is_lazy(value)):
                raise ForeignError
            if not value.is_meta:
                raise NotMetaError
            if value.layout is not strided:
                raise SparseError
            key += (value.shape, value.stride(), value.dtype)
            tensors.append(value)
        elif kind in _EXACT:
            key.append(value)
        elif kind is list or kind is tuple:
            key += (list, len(value))
            _scan(value, key, tensors)
        elif kind in _NUMBERS:
            key += (kind, value)  # 1 == 1.0 == True, yet they promote differently.
        elif kind is torch.device:
            if value != META:
                raise NotMetaError
        else:
            key.append(kind)


def _maker_of(result: Any, inputs: list[torch.Tensor]) -> Maker | None:
    """What makes another such result. None unless each of its tensors has a storage to itself, of the least size."""
    outputs = flat_tensors(result)
    if not all(has_storage(tensor) and tensor.is_meta and not tensor.is_conj() for tensor in outputs):
        return None
    storages = set(map(storage_key, outputs))
    if len(storages) < len(outputs) or not storages.isdisjoint(map(storage_key, inputs)):
        return None
    maker = _maker(result)
    for new, old in zip(flat_tensors(maker()), outputs, strict=True):
        if old.storage_offset() or new.untyped_storage().nbytes() != old.untyped_storage().nbytes():
            return None
    return maker


def _maker(result: Any) -> Maker:
    if isinstance(result, torch.Tensor):
        return partial(torch.empty_strided, tuple(result.shape), result.stride(), dtype=result.dtype, device=META)
    if isinstance(result, tuple | list):
        kind, makers = type(result), [_maker(item) for item in result]
        return lambda: kind([make() for make in makers])
    return lambda: result
