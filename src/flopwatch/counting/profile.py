"""profile: counts one step of a model, times it in further passes, and leaves no trace."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from flopwatch.capture import Options
from flopwatch.counting.count import Backward, count_step, described, options_for
from flopwatch.counting.counter import announce_uncounted
from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.hardware import detect, resolve
from flopwatch.hardware.roofline import peaks_needed, raised_to_run
from flopwatch.progress import Progress
from flopwatch.report.records import Attention, Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.state.step import Step
from flopwatch.state.walker import tensors_of
from flopwatch.timing.data_wait import LoaderLeftOut
from flopwatch.timing.passes import Passes
from flopwatch.torch_internals.dispatch import fake_mode, without_modes
from flopwatch.weight_free.run import current_weight_free

_NOTHING_TO_TIME = (
    "A run without weights does no arithmetic, so there is nothing to time. Put the model and its inputs on a real "
    'device, or get the least possible time from count(...).roofline("h100-sxm").'
)
# Two threads that time at once would slow each other.
_one_at_a_time = threading.RLock()


def profile(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: Backward = False,
    optimizer: Optimizer | str | None = None,
    attention: Attention = "dense",
    weight_free: bool = False,
    memory: bool = False,
    strict: bool = False,
    hardware: Hardware | PathLike | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    precision: str | None = None,
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
) -> Report:
    """Count one step of `model` as `count` does, then time it: whole, by module and by operator.

    Args:
        hardware: The limits to hold the times against. By default, those of the device that the step runs on.
        warmup: Steps to run before any is timed. By default 2 to 10.
        repeats: Whole steps to time. By default 3 or more, until their median is settled or 2 seconds are spent.

    The other arguments are those of `count`, except that a run without weights cannot be timed. `report.seconds` is
    the median step. All that the step changes is put back, between the repeats too.
    """
    options = options_for(
        None,  # The step runs where it is. `hardware` only gives the limits.
        precision,
        accumulate=accumulate,
        optimizer_in_backward=optimizer_in_backward,
        backward=backward,
        optimizer=optimizer,
        attention=attention,
        weight_free=weight_free,
        memory=memory,
        strict=strict,
    )
    return profile_with(model, args, kwargs, options, hardware, warmup, repeats)


def profile_with(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: Options,
    hardware: Hardware | PathLike | None,
    warmup: int | None,
    repeats: int | None,
) -> Report:
    _check_count("warmup", warmup, least=0)
    _check_count("repeats", repeats, least=1)
    if options.weight_free or current_weight_free() is not None or fake_mode() is not None:
        raise InputError(_NOTHING_TO_TIME)
    if hardware is not None:
        resolve(hardware, ())

    step = Step(model, args, kwargs, options)
    weights = () if step.module is None else step.module.parameters()
    if any(tensor.is_meta for tensor in (*tensors_of((step.args, step.kwargs)), *weights)):
        raise InputError(_NOTHING_TO_TIME)
    # A Counter around this call would otherwise be in the times.
    with _one_at_a_time, without_modes(), Progress() as progress, step:
        progress.update("Counting")
        counted = count_step(step, lambda: [LoaderLeftOut()])
        if counted.run.device == "meta":
            raise InputError(_NOTHING_TO_TIME)
        if options.strict:
            announce_uncounted(counted, strict=True)
        report = Passes(step, counted, progress).timed_report(warmup, repeats)
    announce_uncounted(report, options.strict, stacklevel=4)
    return with_hardware(described(report, step), hardware)


def with_hardware(report: Report, hardware: Hardware | PathLike | None = None) -> Report:
    """The report with the device that it ran on, unless another is named, so that it can say what time was lost."""
    dtypes = peaks_needed(report)
    with without_modes():
        if hardware is not None:
            return replace(report, hardware=raised_to_run(resolve(hardware, dtypes), report))
        try:
            return replace(report, hardware=raised_to_run(detect(report.run.device or "cpu", dtypes), report))
        except InputError as error:  # The times are worth having without a roofline.
            return with_notes(report, str(error))


def _check_count(name: str, value: object, least: int) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
        raise InputError(f"{name} must be a whole number of {least} or more, or None to choose one, not {value!r}.")
