"""The Snapshot: saves all that the walker finds, and what a run turns out to touch beyond that, and puts it back."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer

from flopwatch.capture import Observer, Proceed
from flopwatch.state import own_state
from flopwatch.state.holders import Variables, changed_among, contents_of, refill
from flopwatch.state.lasting import Lasting
from flopwatch.state.saved_tensors import SavedTensors, node_of
from flopwatch.state.walker import MAX_ITEMS, Found, Walker, tensors_of
from flopwatch.torch_internals import autograd, sharding
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, flat_tensors, without_modes
from flopwatch.torch_internals.modules import hooks_of, own_buffers, own_parameters
from flopwatch.torch_internals.tensors import as_plain_tensors, has_storage, inner_tensors, storage_key

NOT_PUT_BACK = "Not put back after the step: {}."
_FLATTENED = "the attributes of modules whose weights FSDP or ZeRO manages"
_UNSEEN_WRITE = "a tensor that another thread or an extension wrote"
_OLD_GRAPH = "an autograd graph from before the step, which it differentiated or wrote into"


class Snapshot(Observer):
    """As a session's observer it also saves what the walker could not reach, just before the run changes it.

    Buffers, and an optimizer's weights and state, are copied ahead, since an extension may write them unseen. Other
    tensors are copied when an operator is about to write them. `saves_tensors=False` is for a run that can write no
    real one.
    """

    def __init__(self, *, saves_tensors: bool = True) -> None:
        self.lazy_modules: list[Any] = []
        self.wrappers: list[nn.Module] = []
        """DDP and FSDP."""
        self.backward_passes = 0
        self.clears_gradients = False
        """Backward would add to the gradients that are there, so they are set aside for each run."""
        self._saves_tensors = saves_tensors
        self._walker = Walker(self._leave_to_wrapper if sharding.is_distributed() else None)
        self._found: list[Found] = []
        self._tensors = SavedTensors()
        self._undo: dict[object, own_state.Undo] = {}
        self._room_for_arrays = own_state.MAX_ARRAY_BYTES
        self._caches: list[tuple[Any, Any]] = []
        self._closed: list[tuple[Any, list[Any]]] = []
        self._gaps: dict[str, None] = {}
        self._lasting = Lasting(self._gaps)
        self._new_storages: set[int] = set()
        self._first_node = autograd.next_node_number()
        self._sharded_storages: set[int] | None = None
        """Of the tensors that were found, where a sharding wrapper is among the modules."""
        self._optimizers: dict[int, tuple[Optimizer, bool]] = {}
        """With whether each came without state."""
        self._modes_set_by_step: list[tuple[Any, Any]] = []
        # The ids of what is not saved, and of what `rewind` leaves alone.
        self._left: set[int] = set()
        self._built: set[int] = set()
        with without_modes():
            self._undo[None] = own_state.saved_random_state()

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._walker.seen

    def save(self, *roots: Any, callbacks: tuple[Any, ...] = ()) -> Found:
        """Returns what is new, with the holders that will be put back."""
        with _on_plain_tensors():
            found = self._walker.walk(*roots, *callbacks)
            self._drop_what_wrappers_manage(found)
            self._found.append(found)
            tensor_hooks = self._tensors.add(found.tensors if self._saves_tensors else ())
            for value in found.with_own_state:
                if type(value) is own_state.LRU_CACHE:
                    self._caches.append((value, value.cache_info()))
                elif (size := own_state.bytes_of(value)) <= self._room_for_arrays:
                    self._room_for_arrays -= size
                    self._undo[id(value)] = own_state.saved_state(value)
                else:
                    found.closed.append(value)
        modules = found.modules
        self._copy(_present(map(own_buffers, modules)) if self._saves_tensors else [])
        if any(issubclass(kind, LazyModuleMixin) for kind in set(map(type, modules))):
            lazy: list[Any] = [module for module in modules if isinstance(module, LazyModuleMixin)]
            self.lazy_modules += [module for module in lazy if module.has_uninitialized_params()]
        self._lasting.add_callbacks((*callbacks, *hooks_of(modules)))
        self._closed += [(value, own_state.progress_of(value)) for value in found.closed]
        for holder in found.unsearched:
            self._gaps[f"any change inside the items of a {type(holder).__name__} of over {MAX_ITEMS:,}"] = None
        if tensor_hooks and self._sharded_storages is None:
            self.save(callbacks=tuple(tensor_hooks))
        return found

    def parameters(self) -> Iterable[nn.Parameter]:
        """In a model's own order, on which the peak memory of an update depends."""
        weights: dict[nn.Parameter, None] = {}
        covered: set[int] = set()
        for module in (each for found in self._found for each in found.modules):
            if id(module) not in covered or not _lists_all_parameters(type(module)):
                weights.update(dict.fromkeys(module.parameters()))
                covered.update(map(id, module.modules() if _lists_all_parameters(type(module)) else ()))
        return weights

    def save_optimizer(self, optimizer: Optimizer) -> None:
        """Before its step."""
        if id(optimizer) not in self._optimizers:
            self._optimizers[id(optimizer)] = (optimizer, not optimizer.state)
            self.save(optimizer)
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            trained = [weight for weight in weights if weight.requires_grad or weight.grad is not None]
            self._copy([*trained, *tensors_of(optimizer.state)])

    def clear_gradients(self) -> None:
        if self.clears_gradients:
            self._tensors.clear_gradients()

    def keep_what_first_runs_make(self) -> bool:
        """From now on `rewind` leaves lazy modules built, and new optimizer state in place. True if there was any."""
        optimizers = [each for each, is_fresh in self._optimizers.values() if is_fresh and each.state]
        made = {id(each): each for each in (*optimizers, *self.lazy_modules) if id(each) not in self._built}
        if made:
            walker = Walker()  # It must not go on into the model, to which an optimizer may refer.
            walker.seen = {id(each): each for found in self._found for each in found.modules if id(each) not in made}
            found = walker.walk(*made.values())
            built = _present(own(module) for module in self.lazy_modules for own in (own_parameters, own_buffers))
            self._built.update(made, map(id, (*built, *found.empty, *(holder for holder, _ in found.holders))))
        return bool(made)

    def lost_progress(self) -> list[str]:
        """What has moved on, and cannot be turned back."""
        moved = (value for value, progress in self._closed if own_state.has_moved_on(value, progress))
        return [own_state.described(value) for value in moved]

    def rewind(self, stays_warm: bool = False) -> None:
        """Between runs of a step, so that each does the same work. Timed ones keep what was tuned or memoized."""
        self._put_back(self._built, stays_warm)

    def restore(self) -> list[str]:
        """Once, at the end. Returns a note of what is not as it was, if anything."""
        gaps = self._gaps
        with ExitStack() as rest:
            rest.callback(vars(self).clear)  # A traceback may keep the snapshot alive.
            rest.callback(self._tensors.close)
            rest.callback(self._put_back, set(), stays_warm=False)
            gaps.update(dict.fromkeys(self.lost_progress()))
            with without_modes():
                sharding.reshard(self.wrappers if self._saves_tensors else ())
        return [NOT_PUT_BACK.format("; ".join(gaps))] if gaps else []

    def other_module(self, module: nn.Module) -> None:
        if self.has_seen(module) or autograd.in_function_transform():
            return
        found = self.save(module)
        # It was met in the middle of the step, which may have given it another mode, or other weights.
        ids = {id(vars(each)) for each in found.modules}
        self._modes_set_by_step += [entry for entry in found.holders if id(entry[0]) in ids]
        if any(frame.f_code.co_name.endswith("functional_call") for frame, _ in traceback.walk_stack(None)):
            ids |= {id(own(each)) for each in found.modules for own in (own_parameters, own_buffers)}
            found.holders = [entry for entry in found.holders if id(entry[0]) not in ids]
        for tensor in found.tensors if self.clears_gradients else ():
            if tensor.requires_grad and node_of(tensor) is None:
                tensor.grad = None

    def new_tensors(self, result: Any) -> None:
        # A storage from before the run keeps its address, so none of these can be one.
        if type(result) is Tensor and has_storage(result):
            self._new_storages.add(storage_key(result))
        else:
            self._new_storages.update(map(_memory_key, flat_tensors(result)))

    def before_write(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        for name in operator.changed:
            argument = operator.argument(name, args, kwargs)
            if not isinstance(argument, torch.Generator):
                self._copy([tensor for tensor in flat_tensors(argument) if not self._is_a_wrappers(tensor)])
            elif (key := autograd.identity_of(argument)) not in self._undo:
                with without_modes():
                    self._undo[key] = own_state.saved_state(argument)

    def before_gradient(self, leaf: Tensor) -> None:
        if id(leaf) not in self._tensors.attributes and self._is_old(leaf) and self._sharded_storages is None:
            with _on_plain_tensors():
                self._tensors.add([leaf])

    def around_backward(self, proceed: Proceed, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.backward_passes += 1
        with_nodes = (saved for saved in self._tensors.attributes.values() if saved.node is not None)
        # A module that the step builds, such as a parametrization, may hold the step's own results.
        old_nodes = [saved.node for saved in with_nodes if _memory_key(saved.tensor) not in self._new_storages]
        made = range(self._first_node, autograd.next_node_number())  # Among those results are views of old weights.
        old_nodes = [node for node in old_nodes if node is NotImplemented or autograd.node_number(node) not in made]
        if old_nodes and not autograd.nodes_behind(roots).isdisjoint(old_nodes):
            self._gaps[_OLD_GRAPH] = None
        return proceed(roots, *args, **kwargs)

    def _is_old(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors.attributes or _memory_key(tensor) not in self._new_storages

    def _copy(self, tensors: list[Tensor]) -> None:
        if old := list(filter(self._is_old, tensors)):
            with _on_plain_tensors():
                self._tensors.add([*map(autograd.base_of, old), *old])
                for tensor in old:
                    self._tensors.copy_values(tensor)

    def _is_a_wrappers(self, tensor: Tensor) -> bool:
        """A sharding wrapper frees and refills buffers of its own. Their old bytes are not wanted back."""
        return self._sharded_storages is not None and _memory_key(tensor) not in self._sharded_storages

    def _leave_to_wrapper(self, module: nn.Module) -> None:
        """A wrapper keeps its own record of what its modules hold, and that record must stay true."""
        if sharding.is_data_parallel(module):
            self.wrappers.append(module)
            if isinstance(module, nn.parallel.DistributedDataParallel):
                self._left.add(id(vars(module)))
                return
            self._sharded_storages = self._sharded_storages or set()
            if id(own_parameters(module)) not in self._left:
                self._left.update(id(own_parameters(part)) for part in module.modules())
            sharding.reshard([module] if self._saves_tensors else ())

    def _drop_what_wrappers_manage(self, found: Found) -> None:
        left = self._left
        if any(sharding.is_flattened(tensor) for tensor in found.tensors if tensor.__dict__):
            self._sharded_storages = self._sharded_storages or set()
            self._gaps[_FLATTENED] = None
            left.update(id(own(module)) for module in found.modules for own in (vars, own_parameters))
        if self._sharded_storages is not None:
            held = [tensor for tensor in found.tensors if not sharding.is_flattened(tensor)]
            held += [tensor.grad for tensor in held if node_of(tensor) is None and tensor.grad is not None]
            self._sharded_storages.update(storage_key(inner) for tensor in held for inner in inner_tensors(tensor))
        if left:
            modes = [Variables.among(vars(each), ["training"]) for each in found.modules if id(vars(each)) in left]
            found.holders = [entry for entry in found.holders if id(entry[0]) not in left]
            found.holders += [(holder, contents_of(holder)) for holder in modes]
            found.empty = [holder for holder in found.empty if id(holder) not in left]

    def _put_back(self, kept: set[int], stays_warm: bool) -> None:
        """In the reverse of this order, so that the earliest save wins. One part's failure does not stop the others."""
        for attributes, contents in self._modes_set_by_step:
            contents["training"] = attributes.get("training")
        with _on_plain_tensors(), ExitStack() as parts:
            if not stays_warm:
                parts.callback(self._empty_caches)
            parts.callback(self._restore_tensors, kept)
            parts.callback(self._restore_objects, kept)
            parts.callback(self._refill, kept, stays_warm)
            for undo in (*self._undo.values(), self._tensors.restore_values):
                parts.callback(undo)
            if not stays_warm and self._sharded_storages is None and self._tensors.any_written_unseen():
                self._gaps[_UNSEEN_WRITE] = None

    def _restore_tensors(self, kept: set[int]) -> None:
        for key, saved in self._tensors.attributes.items():
            if key not in kept and not saved.restore():
                self._gaps[_OLD_GRAPH] = None

    def _refill(self, kept: set[int], stays_warm: bool) -> None:
        changed = [entry for found in self._found for entry in changed_among(found.holders, found.empty)]
        changed = [entry for entry in changed if id(entry[0]) not in kept]
        variables = [each for found in self._found for each in found.globals]
        with suppress(Exception):  # A mapping of the user's may refuse to be read. Then everything goes back.
            changed = changed and list(self._lasting.wanted(changed, variables, stays_warm))
        with ExitStack() as holders:
            for holder, contents in changed:
                holders.callback(refill, holder, contents)

    def _restore_objects(self, kept: set[int]) -> None:
        for value, kind, attributes in (entry for found in reversed(self._found) for entry in found.objects):
            if type(value) is not kind and id(value) not in kept:
                object.__setattr__(value, "__class__", kind)
            if value.__dict__ is not attributes:
                object.__setattr__(value, "__dict__", attributes)

    def _empty_caches(self) -> None:
        """An `lru_cache` cannot drop single entries."""
        for cache, before in self._caches:
            if cache.cache_info().misses != before.misses and tensors_of(own_state.entries_of(cache), in_objects=True):
                cache.cache_clear()
                if before.currsize:
                    self._gaps[f"the earlier entries of the lru_cache on {cache.__qualname__}, which is empty"] = None


@contextmanager
def _on_plain_tensors() -> Iterator[None]:
    with without_modes(), as_plain_tensors():
        yield


def _lists_all_parameters(kind: type[nn.Module]) -> bool:
    """Then its submodules have none to add."""
    return kind.parameters is nn.Module.parameters and kind.named_parameters is nn.Module.named_parameters


def _present(tables: Iterable[Any]) -> list[Tensor]:
    return [tensor for table in tables if table for tensor in table.values() if tensor is not None]


def _memory_key(tensor: Tensor) -> int:
    return storage_key(tensor) if has_storage(tensor) else id(tensor)
