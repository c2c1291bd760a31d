"""Counts one call after its step, by running it again without weights."""

from __future__ import annotations

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from flopwatch.capture import MODULE_CALL, Options, Patch, Proceed, Scope, muted
from flopwatch.counting.counter import session_for
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.state.walker import Walker, map_tensors, tensors_of
from flopwatch.torch_internals.compiler import FLEX_DEVICE_CHECK
from flopwatch.torch_internals.dispatch import Args, Kwargs
from flopwatch.torch_internals.modules import parallel_devices, unwrapped
from flopwatch.torch_internals.sharding import as_gathered
from flopwatch.training.dependence import Work
from flopwatch.training.model_calls import FunctionCall, Gradients, ModelCall, results_of
from flopwatch.training.modes import Buffer, ModeReader, Modes
from flopwatch.weight_free.errors import NeedsRealRunError
from flopwatch.weight_free.run import WeightFree, current_weight_free

REPLAYED = (
    "The monitor counts this model's calls by a weight-free replay. Other than matmuls, work outside the model is left "
    "out: the optimizer, and the collectives of DDP and FSDP."
)
CUT_SHORT = "the replay of a compiled function ended where it read a value, after its backward pass"


def _unless_weight_free(check: Proceed) -> Proceed:
    def checking(*args: Any) -> Any:
        return None if current_weight_free() else check(*args)

    return checking


_FLEX_ON_META = Patch.replacing(
    *FLEX_DEVICE_CHECK,
    _unless_weight_free,
    during="The Monitor's replay",
    why="FlexAttention would refuse the meta device.",
    is_optional=True,
)


def replay(model: nn.Module, call: ModelCall, options: Options) -> tuple[Report, str, list[Buffer]]:
    """Run the call again on meta tensors. Nothing real runs or changes.

    Also returns why its work may vary, and the buffers that decide on it.
    """
    model, modes, device = unwrapped(model), call.modes, call.modes.device
    module = call.module if parallel_devices(call.module) > 1 else unwrapped(call.module)
    functions = [call.rerun.function] if isinstance(call.rerun, FunctionCall) else []
    if functions and _reaches_an_iterator(*functions, call.arguments):
        raise NeedsRealRunError("The compiled function holds an iterator, from which a replay might take a batch.")
    with (
        Scope(),
        warnings.catch_warnings(),
        muted(),
        _in_modes(call.module, modes, device.type),
        as_gathered(model),
        _FLEX_ON_META,
        MODULE_CALL.listening(partial(_without_wrappers, threading.get_ident()), leads=True),
    ):
        warnings.simplefilter("ignore")  # The real call has given the model's own.
        with WeightFree(model, module, *functions, hardware=_gpu(device)) as run:
            if device.type != "meta":  # Gathered twins hide the device, which decides attention's kernel.
                run.executor.device = device
            args, kwargs = run.adopt(map_tensors(partial(_as_input, module, modes), call.arguments))
            work = Work(options)
            with session_for(model, options, work) as session:
                try:
                    varies = _run(call, module, args, kwargs, work)
                except Exception:
                    # A whole training step often ends by reading its loss.
                    if not (functions and run.executor.refusals and "backward" in session.report().by_phase()):
                        raise
                    varies = CUT_SHORT
                    run.executor.refusals.clear()
            del args, kwargs
            work.raise_error()
            report = session.report()
    report = replace(report, run=replace(report.run, device=str(device), tf32=modes.tf32, dispatched_as=""))
    return with_notes(report, REPLAYED), varies, work.dependence.deciding_buffers


def _gpu(device: torch.device) -> Hardware | None:
    """Only as much of it as decides its kernels."""
    if device.type != "cuda":
        return None
    found = torch.cuda.get_device_properties(device)
    architecture = "gfx" if torch.version.hip else f"sm{found.major}{found.minor}"
    return Hardware(name=found.name, peak_flops={"bfloat16": 1.0}, bandwidth=1.0, architecture=architecture)


def _run(call: ModelCall, module: nn.Module, args: Args, kwargs: Kwargs, work: Work) -> str:
    work.dependence.begin_call(module, tensors_of((args, kwargs)))
    results = results_of(call.rerun(module, *args, **kwargs))
    varies = work.dependence.end_call(results, is_replay=True)
    _differentiate(results, call.gradients)
    return varies


def _reaches_an_iterator(*roots: Any) -> bool:
    closed = Walker().walk(*roots).closed
    return any(isinstance(each, Iterator) and not isinstance(each, io.IOBase) for each in closed)


def _without_wrappers(thread: int, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """DDP would communicate. DataParallel's shares run one after the other, on this thread."""
    if threading.get_ident() != thread or not isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return proceed(module, *args, **kwargs)
    if (devices := parallel_devices(module)) == 1:
        return module.module(*args, **kwargs)
    split = partial(torch.chunk, chunks=devices, dim=module.dim)
    shares = min((len(split(tensor)) for tensor in tensors_of((args, kwargs))), default=1)
    inputs = [map_tensors(lambda tensor, i=i: split(tensor)[i], (args, kwargs)) for i in range(shares)]  # type: ignore[misc]
    outputs = [module.module(*own_args, **own_kwargs) for own_args, own_kwargs in inputs]
    parts = {id(each[0]): each for each in zip(*map(tensors_of, outputs), strict=True)}
    return map_tensors(lambda first: torch.cat(torch.atleast_1d(parts[id(first)]), module.dim), outputs[0])


@contextmanager
def _in_modes(module: nn.Module, modes: Modes, device_type: str) -> Iterator[None]:
    """The step may have gone on to freeze weights, or to leave an autocast block."""
    reader = ModeReader(module)
    now = reader.read(module)
    autocast = torch.autocast("cuda" if device_type == "cuda" else "cpu", modes.autocast, bool(modes.autocast))
    with torch.inference_mode(False), torch.set_grad_enabled(modes.grad), autocast:
        reader.write(modes)
        try:
            yield
        finally:
            reader.write(now)


def _as_input(module: nn.Module, modes: Modes, tensor: torch.Tensor) -> torch.Tensor:
    """Cut from the real graph. Autocast and FSDP's mixed precision would have matched it with the weights."""
    dtype = next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), tensor.dtype)
    is_mixed = modes.autocast is not None or modes.dtype not in (None, dtype)
    copy = tensor.detach().to(dtype) if is_mixed and tensor.is_floating_point() else tensor.detach()
    return copy.requires_grad_() if tensor.requires_grad else copy


def _differentiate(results: list[torch.Tensor], gradients: Gradients) -> None:
    left = [max(position, ~position) for position in gradients]
    left = [position for position in left if results[position].requires_grad]
    while left:
        positions = set(left)
        for position in positions:
            left.remove(position)
        roots = [results[position] for position in positions]
        with muted():
            seeds = [torch.ones_like(root) for root in roots]
        torch.autograd.backward(roots, seeds, retain_graph=bool(left))
