"""For timing: the live profiler's raw events, which keep what `events()` merges or drops, and a busy GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.profiler import DeviceType

_CYCLES_PER_SECOND = 2e9


def recorded_cycle(profile: Any) -> Any:
    """What a `torch.profiler.profile` recorded in its latest finished cycle. None before there is one."""
    return None if profile.profiler is None else profile.profiler.kineto_results


def chrome_events(cycle: Any) -> Iterator[dict[str, Any]]:
    """A cycle's operators and kernels, laid out as in an exported trace. An External id is an event's `id`."""
    for event in cycle.events():
        args: dict[str, Any] = {}
        if event.device_type() != DeviceType.CPU:
            category = "gpu_memcpy" if event.name().startswith(("Memcpy", "Memset")) else "kernel"
            args["External id"] = event.linked_correlation_id()
        elif _is_python_call(event) or event.linked_correlation_id():  # The latter is a launch.
            continue
        else:
            category = "cpu_op"
            args = {"External id": event.correlation_id(), **_inputs(event)}
        if event.is_user_annotation():
            category = "user_annotation"
        yield {
            "ph": "X",
            "cat": category,
            "name": event.name(),
            "tid": event.start_thread_id(),
            "ts": (event.start_ns() - cycle.trace_start_ns()) / 1000,
            "dur": event.duration_ns() / 1000,
            "args": args,
        }


def _is_python_call(event: Any) -> bool:
    """Older releases list none."""
    return hasattr(event, "is_python_function") and bool(event.is_python_function())


def _inputs(event: Any) -> dict[str, Any]:
    values = ["" if isinstance(value, str) else str(value) for value in event.concrete_inputs()]
    inputs = {"Input type": event.dtypes(), "Concrete Inputs": values}
    if not hasattr(event, "structured_input_shapes"):  # Older releases give neither strides nor lists of tensors.
        return {**inputs, "Input Dims": event.shapes()}
    return {**inputs, "Input Dims": event.structured_input_shapes(), "Input Strides": event.structured_input_strides()}


def is_torch_profiler_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def can_keep_busy(device: torch.device) -> bool:
    return device.type == "cuda"


def keep_busy(device: torch.device, seconds: float) -> None:
    """Queue a kernel that spins for about this long in the device's current stream."""
    with torch.cuda.device(device):
        torch.cuda._sleep(round(seconds * _CYCLES_PER_SECOND))
