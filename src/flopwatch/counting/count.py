"""count: runs one step of a model, counts it, and leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from flopwatch.capture import Observer, Options, muted
from flopwatch.counting.counter import announce_uncounted, session_for
from flopwatch.errors import InputError
from flopwatch.hardware import resolve
from flopwatch.hardware.precisions import check_precision, precision_named
from flopwatch.report.records import Attention, Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.state.step import FORWARD, Step
from flopwatch.torch_internals.error_texts import reads_meta_values
from flopwatch.weight_free.errors import UnknownIndexError
from flopwatch.weight_free.list_indices import KnownListIndices
from flopwatch.weight_free.run import WeightFree, current_weight_free

Backward = bool | Callable[[Any], Tensor]

_ON_META = "The model reads a tensor's values, which the meta device does not have. Count it with weight_free=True."
_OUT_OF_BATCHES = (
    "The step ran out of items. It may run more than once, and {} cannot be put back in between. "
    "Fetch the batch first, and pass it as an argument."
)


def count(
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
    hardware: Hardware | str | None = None,
    precision: str | None = None,
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
) -> Report:
    """Count one step of `model`, in the train or eval mode that it is in.

    Args:
        model: A module or any callable. A function may also call backward and step an optimizer by itself.
        args: A tuple of positional arguments, a mapping of keyword arguments, or else one argument.
        kwargs: Keyword arguments.
        backward: Also differentiate the output's `loss`, or else the sum of its floating-point tensors.
            A function maps the output to the loss.
        optimizer: An instance, or a name such as "adamw", "adamw-fused" or "adamw8bit", to take a step with. It
            implies `backward`.
        attention: "masked" counts only the query-key pairs that masks allow.
        weight_free: Follow shapes only, with no arithmetic. The weights may be real, or on the meta device.
        memory: Also find the peak of live tensor storage.
        strict: Raise `UncountedError` where an operator has no price, and do not merely warn.
        hardware: A device such as "h100-sxm" to hold the step against. It implies `memory`. A weight-free run then
            runs the operators that this device would.
        precision: "32-true", "bf16-true", "16-true", "bf16-mixed", "16-mixed" or "bf16-master". Weights and inputs
            are cast for the step.
        accumulate: Run this many batches, and add up their gradients, before the update. It implies `backward`.
        optimizer_in_backward: Update each weight as soon as it has its gradient, and free that.

    All that the step changes is put back, also after an exception or Ctrl-C. The report names what could not be.
    """
    options = options_for(
        hardware,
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
    return count_with(model, args, kwargs, options, stacklevel=4)


def options_for(hardware: Hardware | str | None, precision: str | None, *, memory: bool, **others: Any) -> Options:
    """From a device and a precision as users name them."""
    device = None if hardware is None else resolve(hardware)
    precision = None if precision is None else precision_named(precision)
    check_precision(precision, device)
    return Options(hardware=device, precision=precision, memory=memory or device is not None, **others)


def count_with(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None,
    options: Options,
    stacklevel: int = 3,
    kind: str = FORWARD,
    observers: Callable[[], Iterable[Observer]] = tuple,
) -> Report:
    def attempt(mode: AbstractContextManager[Any]) -> Report:
        step = Step(model, args, kwargs, options, kind)
        with entered(step), mode:
            report = count_step(step, observers)
        return described(report, step)

    report = None
    with suppress(UnknownIndexError):
        report = attempt(nullcontext())
    if report is None:
        report = attempt(KnownListIndices())
    announce_uncounted(report, options.strict, stacklevel)
    return report


@contextmanager
def entered(step: Step) -> Iterator[None]:
    """The step, inside a weight-free run if it is to have one."""
    if not step.options.weight_free and current_weight_free() is None:
        with step:
            yield
        return
    with WeightFree(step.function, step.module, step.optimizer, hardware=step.options.hardware) as run:
        step.args, step.kwargs = run.adopt((step.args, step.kwargs))
        with step:
            yield
    step.notes += run.notes


def described(report: Report, step: Step) -> Report:
    """With what a step that has ended says of itself."""
    hardware = step.options.hardware
    if hardware is not None:
        report = replace(report, hardware=hardware)
    run, batches = report.run, step.options.accumulate
    samples, tokens = (size and size * batches for size in (run.samples, run.tokens))
    positions, hidden = (size and size * batches for size in (run.masked_positions, run.padding_tokens))
    run = replace(run, recipe=step.recipe(report), samples=samples, tokens=tokens)
    run = replace(run, masked_positions=positions, padding_tokens=hidden)
    return with_notes(replace(report, run=run), *step.notes)


def count_step(step: Step, observers: Callable[[], Iterable[Observer]] = tuple) -> Report:
    """Count a step that has been entered, in its steady state. `observers` makes more of them for each counted run."""
    is_warm_up = step.needs_warm_up
    while True:
        options = replace(step.options, memory=False) if is_warm_up else step.options
        session = session_for(step.module, options, *(() if is_warm_up else observers()), step=step)
        try:
            with muted() if is_warm_up else nullcontext(), session:
                step(session)
        except StopIteration as error:
            if lost := step.snapshot.lost_progress():
                raise InputError(_OUT_OF_BATCHES.format(lost[0])) from error
            raise
        except RuntimeError as error:
            if current_weight_free() is None and reads_meta_values(error):
                raise InputError(_ON_META) from error
            if not step.runs_again(error):
                raise
            continue
        if not step.runs_again(is_warm_up=is_warm_up):
            report = session.report()
            return replace(report, run=replace(report.run, model=step.name)) if step.name else report
        is_warm_up = False
