"""A weight-free run: everything that is switched on for it, and what it adds to a session's report."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from flopwatch.capture import (
    EAGER,
    MODULE_CALL,
    Observer,
    Patch,
    Proceed,
    Scope,
    Session,
    is_counting,
    launches_withheld,
)
from flopwatch.hardware.gpus import Gpu, gpu_of
from flopwatch.overriding import overriding
from flopwatch.progress import Progress
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.state.snapshot import Snapshot
from flopwatch.state.walker import tensors_of
from flopwatch.torch_internals.compiler import import_compiler
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, meta, without_modes
from flopwatch.torch_internals.sharding import drop_meta_copies, is_data_parallel
from flopwatch.torch_internals.tensors import handles_its_operators, has_storage
from flopwatch.weight_free import assumptions, attention, autocast, bitsandbytes_scratch, composites, torch_functions
from flopwatch.weight_free.errors import NeedsRealRunError, explained, warn_the_user
from flopwatch.weight_free.executor import Executor
from flopwatch.weight_free.known_values import CPU
from flopwatch.weight_free.twins import Twins

T = TypeVar("T")

ONES = "Ids and masks that were given on the meta device are assumed to be all ones: no padding, no special tokens."
_NO_GPU = "{} is no GPU, so the operators are those that a CPU would run."
_ASSUMED_GPU = '{} is taken for an NVIDIA GPU with its dtypes. To be exact, give its architecture, such as "sm90".'
_OBJECTS_PER_COLLECTION = 200_000


class _PerThread(threading.local):
    run: WeightFree | None = None


_local = _PerThread()


def current_weight_free() -> WeightFree | None:
    """The innermost run that is open on this thread."""
    return _local.run


@contextmanager
def _collecting_only_new_garbage() -> Iterator[None]:
    if gc.get_freeze_count():  # The program manages this itself.
        yield
        return
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _OBJECTS_PER_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _current_gpu() -> Gpu | None:
    return None if _local.run is None else _local.run.executor.gpu


_GPU_KERNELS = Patch(
    partial(composites.following_gpus, _current_gpu),
    "The meta kernels of dropout, softmax, batch norm, RMS norm and the recurrent layers",
    during="A weight-free run with `hardware`",
    why="They run as on that GPU.",
)
_SCRATCH = bitsandbytes_scratch.patches(lambda: None if _local.run is None else _local.run.executor)
_MOVES = torch_functions.gpu_patches(lambda: None if _local.run is None else _local.run.executor)
_AUTOCAST = Patch(
    partial(autocast.casting, lambda: None if _local.run is None else _local.run.executor.autocast),
    "Kernels under an autocast key that no backend uses, and Transformers' `maybe_autocast`",
    during="Autocast in a weight-free run",
    why="torch's own kernels leave meta tensors alone.",
)
_PATCHES = (
    *torch_functions.patches(lambda: None if _local.run is None else _local.run.executor),
    Patch(
        partial(composites.fusing_attention, lambda: _local.run is not None, _current_gpu),
        "The meta kernel of `scaled_dot_product_attention`",
        during=torch_functions.DURING,
        why="Attention is fused, as on a GPU.",
    ),
    Patch(
        _collecting_only_new_garbage,
        "`gc.freeze` and `gc.set_threshold`",
        during=torch_functions.DURING,
        why="Collections over all that torch, a model library and the run hold would add a third to it.",
    ),
)


class WeightFree(Scope, Observer):
    """In the block, this thread's operators work on shapes alone, and every tensor that they make is a meta tensor.

    `models` are modules, functions that use modules, or optimizers. Until the block ends they hold meta twins of their
    real tensors, so no other thread should use them. Any other module gets twins when it is first called.
    All of them are put back at the end. A run inside another shares its known values.
    Operators run as `hardware` would run them, or without it as in the run around this one, or else on a CPU.
    """

    def __init__(self, *models: Any, hardware: Hardware | None = None) -> None:
        self._models = models
        self._hardware = hardware
        self.notes: list[str] = []
        """Afterwards: what could not be put back."""

    def _set_up(self, undo: ExitStack) -> None:
        outer = _local.run
        self.executor: Executor = Executor() if outer is None else outer.executor
        if outer is None:
            self._start_executor(undo)
        undo.callback(setattr, _local, "run", outer)
        _local.run = self
        if self._hardware is not None:
            self._follow(gpu_of(self._hardware), undo)
        elif outer is not None:
            self._hardware = outer._hardware
        self._snapshot, self._twins = Snapshot(saves_tensors=False), Twins(self.executor)
        self._refused: set[int] = set()
        undo.callback(self._put_back)
        undo.enter_context(MODULE_CALL.listening(self._call_module))
        self._adopt(*self._models)
        for model in self._models:
            self._refuse_wrapper(model)

    def __exit__(self, *exception: Any) -> None:
        error = exception[1]
        clearer = None if error is None else explained(error, self.executor.models)
        super().__exit__(*exception)
        if clearer is not None:
            raise clearer from error

    def adopt(self, inputs: T) -> T:
        """Inputs with meta twins for their real tensors. Containers change in place, until the block ends."""
        values = self.executor.values
        with _own_work():
            for tensor in tensors_of(inputs):
                if _looks_like_ids(tensor) and values.known(tensor) is None:
                    whole = tensor.new_empty(0).set_(tensor.untyped_storage())  # Labels may be a view of the ids.
                    ones = partial(torch.ones, whole.shape, dtype=whole.dtype, device=CPU)
                    values.derive(ones, (), {}, whole, assumption=ONES)
            self._adopt(inputs)
            return self._twins.of(inputs)  # type: ignore[no-any-return]

    def start(self, session: Session, undo: ExitStack) -> None:
        self._adopt(session.inventory.model)

    def kernel_runner(self) -> Executor | None:
        # Another session between this one and the executor has to see each call.
        return None if is_counting() else self.executor

    def around_composite(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        return composites.decompose(self.executor.gpu, proceed, operator, args, kwargs)

    def more_facts(self, operator: Operator) -> Callable[[], dict[str, Any]] | None:
        if operator.name not in attention.BACKWARD_KERNELS or self.executor.gpu is not None:
            return None
        return lambda: attention.facts_on_cpu() if self.executor.device in (None, CPU) else {}

    def finish(self, report: Report) -> Report:
        """Say that the run was weight-free, and what it assumed."""
        notes = list(self.executor.values.notes)
        if self.executor.refusals:
            notes.append(f"The model caught this error, and may have run otherwise: {self.executor.refusals[0]}")
        if report.active_params < report.params:
            notes.append(assumptions.BALANCED)
        if self.executor.autocast.met_cuda_block:
            notes.append(autocast.ON_CUDA)
        gpu, name = self.executor.gpu, self._hardware.name if self._hardware else ""
        if name and (gpu is None or gpu.is_assumed):
            notes.append((_NO_GPU if gpu is None else _ASSUMED_GPU).format(name))
        run = replace(report.run, weight_free=True, dispatched_as=name if gpu else "")
        return with_notes(replace(report, run=run), *notes)

    def _follow(self, gpu: Gpu | None, undo: ExitStack) -> None:
        is_in_block, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
        executor, backend = self.executor, "CPU" if gpu is None else "CUDA"
        undo.enter_context(overriding(vars(executor), gpu=gpu))
        undo.enter_context(overriding(vars(executor.autocast), backend=backend))
        undo.enter_context(overriding(vars(meta), backend=backend))
        if gpu is not None:
            for patch in (_GPU_KERNELS, *_SCRATCH, *_MOVES):
                undo.enter_context(patch)
            executor.autocast.met_cuda_block = False
            if is_in_block:
                undo.enter_context(torch.autocast("cpu", dtype))

    def _call_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if _local.run is self:
            if not self._snapshot.has_seen(module):
                self._adopt(module)
            if self._refused:
                self._refuse_wrapper(module)
            # Some layers compare their input's device with their weights' before any operator runs.
            for arg in args:
                if type(arg) is torch.Tensor and not arg.is_meta and arg.is_floating_point():
                    args = tuple(self.adopt(each) if isinstance(each, torch.Tensor) else each for each in args)
                    break
        return proceed(module, *args, **kwargs)

    def _adopt(self, *roots: Any) -> None:
        if roots := tuple(root for root in roots if root is not None and not self._snapshot.has_seen(root)):
            with _own_work():
                found = self._snapshot.save(*roots)
                wrappers = filter(is_data_parallel, found.modules) if self._snapshot.wrappers else ()
                self._refused.update(id(each) for each in wrappers if not all(w.is_meta for w in each.parameters()))
                self._twins.put_into(found)
            self.executor.models += found.modules

    def _refuse_wrapper(self, module: Any) -> None:
        if id(module) in self._refused:
            raise NeedsRealRunError(
                f"{type(module).__name__} manages real weights, and a weight-free run would upset it. Count the "
                "module before it is wrapped or sharded, build it on the meta device, or count it in a real run."
            )

    def _start_executor(self, undo: ExitStack) -> None:
        import_compiler()  # Meta kernels would, and it would then note the replaced functions as torch's own.
        undo.callback(self._finish_executor)
        self.executor.autocast.met_cuda_block = torch.is_autocast_enabled("cuda")
        self.executor.progress = undo.enter_context(Progress())
        for patch in (EAGER, *_PATCHES):
            undo.enter_context(patch)
        self.executor.autocast.start(_AUTOCAST, undo)
        undo.enter_context(launches_withheld(self._forget))
        undo.callback(self.executor.survivors.collect_garbage)
        undo.enter_context(self.executor)

    def _forget(self, tensor: torch.Tensor) -> None:
        if not handles_its_operators(tensor):
            with _own_work():
                self.executor.values.forget(self.executor.values.twin_of(tensor))

    def _put_back(self) -> None:
        try:
            drop_meta_copies([each for each in self._snapshot.wrappers if id(each) not in self._refused])
        finally:
            self.notes += self._snapshot.restore()
        del self._twins

    def _finish_executor(self) -> None:
        executor = self.executor
        with without_modes():
            executor.survivors.make_real(executor.values, executor.device)
        executor.values.clear()
        executor.models.clear()
        executor.survivors.empty_caches()
        self.notes += executor.survivors.notes()
        if executor.autocast.met_cuda_block:
            warn_the_user(autocast.ON_CUDA)


@contextmanager
def _own_work() -> Iterator[None]:
    with without_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def _looks_like_ids(tensor: torch.Tensor) -> bool:
    """Lengths and counts have fewer dimensions. Assuming those would make up the amount of work."""
    is_plain = tensor.is_meta and not handles_its_operators(tensor) and has_storage(tensor)
    return is_plain and tensor.ndim >= 2 and not tensor.is_floating_point()
