"""count: runs one step of a model, counts it, and leaves no trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from flopwatch.capture import run_facts
from flopwatch.capture.recorder import muted
from flopwatch.capture.step import Backward, Step
from flopwatch.capture.watch import Watch, announce_uncounted
from flopwatch.report.records import Attention
from flopwatch.report.report import Report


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
) -> Report:
    """Count one step of `model`, in the train or eval mode that it is in.

    Args:
        model: A module or any callable.
        args: A tuple of positional arguments, a mapping of keyword arguments, or else one argument.
        kwargs: Keyword arguments.
        backward: Also differentiate the output's `loss`, or else the sum of its floating-point tensors.
            A function maps the output to the loss.
        optimizer: An instance, or a name such as "adamw", to take a step with. It implies `backward`.
        attention: "masked" counts only the query-key pairs that masks allow.
        weight_free: Follow shapes only, with no weights and no arithmetic.
        memory: Also find the peak of live tensor storage.
        strict: Raise `UncountedError` where an operator has no price, and do not merely warn.

    Weights, buffers, gradients, optimizer state and random state are put back, also after an exception.
    """
    with Step(model, args, kwargs, backward, optimizer) as step:
        report = count_step(step, attention)
    announce_uncounted(report, strict)
    return report


def count_step(step: Step, attention: Attention) -> Report:
    """Count a step that has been entered, in its steady state."""
    if step.needs_warm_up:
        with muted(), watch_for(step, attention):
            step()
    with watch_for(step, attention) as watch:
        step()
    return watch.report()


def watch_for(step: Step, attention: Attention) -> Watch:
    """A watch that knows the step's inputs, and saves the state of whatever else the step turns out to touch."""
    watch = Watch(step.module, attention)
    watch.run = run_facts.with_inputs(replace(watch.run, model=step.name), step.args, step.kwargs)
    watch.recorder.before_write = step.state.before_write
    watch.inventory.on_stranger = step.state.save_module
    return watch
