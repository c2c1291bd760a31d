"""Takes an operator through its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from flopwatch.bench.base import BenchmarkOperator
from flopwatch.bench.gradients import ask_for_gradients
from flopwatch.bench.notes import Notes
from flopwatch.bench.plan import plan_for
from flopwatch.bench.proton import Profile
from flopwatch.bench.registry import XLabel, marked
from flopwatch.bench.result import BenchmarkOperatorResult
from flopwatch.bench.settings import allowing_tf32, placed, seeded
from flopwatch.bench.timing import Timer, timer_on
from flopwatch.bench.trial import Trial
from flopwatch.errors import InputError
from flopwatch.files import check_writable
from flopwatch.hardware import resolve
from flopwatch.hardware.local import find_device
from flopwatch.progress import Progress

_SEED = 0


class Runner:
    def __init__(self, operator: BenchmarkOperator, warmup: float | None, rep: float | None) -> None:
        """Refuses bad flags, before any slow work."""
        if not hasattr(operator, "tb_args"):
            raise InputError(f"{type(operator).__name__}.__init__ must call super().__init__(tb_args, extra_args).")
        flags = operator.tb_args
        self._operator = operator
        self._device = torch.device(operator.device)
        self._budgets = (flags.warmup if warmup is None else warmup, flags.iter if rep is None else rep)
        self._notes = Notes()
        self._plan = plan_for(operator, self._notes)
        if flags.cudagraph and self._device.type != "cuda":
            raise InputError(f"--cudagraph needs a CUDA device, and this run is on {operator.device}. Leave it out.")
        if flags.hardware is not None:
            resolve(flags.hardware, ())
        if self._plan.wants("proton"):
            check_writable(flags.proton_output)

    def run(self) -> None:
        operator, flags = self._operator, self._operator.tb_args
        with ExitStack() as stack:
            timer = stack.enter_context(timer_on(self._device, *self._budgets, operator.use_cuda_graphs))
            stack.enter_context(seeded(_SEED))
            if flags.precision == "tf32":
                stack.enter_context(allowing_tf32())
            progress = stack.enter_context(Progress())
            operator.output = output = self._empty_result(timer)
            stack.callback(lambda: output.notes.extend(self._notes.texts()))
            profile = stack.enter_context(Profile(operator, self._notes)) if self._plan.wants("proton") else None

            for index in self._each_input():
                progress.update(f"Benchmarking {operator.name}, input", index + 1)
                self._measure(timer, profile)
            if not output.result:
                after = f" from --input-id {flags.input_id} on" if flags.input_id else ""
                raise InputError(
                    f"{operator.name} has no inputs{after}: get_input_iter() must yield one for each size."
                )

    def _each_input(self) -> Iterator[int]:
        """Sets `example_inputs`, and lets go of one input before the next is made."""
        operator, flags = self._operator, self._operator.tb_args
        end = None if flags.num_inputs is None else flags.input_id + flags.num_inputs
        index = flags.input_id
        for inputs in itertools.islice(operator.get_input_iter() or (), flags.input_id, end):
            inputs = _as_arguments(placed(inputs, operator.device, flags.precision))
            if operator.mode.has_backward:
                ask_for_gradients(inputs)
            operator.example_inputs, operator._cur_input_id = inputs, index
            yield index
            operator.example_inputs = inputs = None
            index += 1

    def _measure(self, timer: Timer, profile: Profile | None) -> None:
        operator, shown = self._operator, self._plan.shown
        if operator.reset_dynamo:
            torch.compiler.reset()
        x_val = operator.get_x_val(operator.example_inputs)
        self._notes.at = label = operator.output.label_for(x_val)
        trial = Trial(operator, self._plan, timer, self._notes)
        trial.run()
        if profile is not None:
            for name in filter(trial.working.__contains__, shown):
                profile.add(label, trial.working[name], trial.metrics[name], timer.clock)
        operator.output.add_row(x_val, {name: trial.metrics[name] for name in shown})

    def _empty_result(self, timer: Timer) -> BenchmarkOperatorResult:
        operator = self._operator
        labels = [label.text for label in marked(type(operator), XLabel).values()]
        return BenchmarkOperatorResult(
            op_name=operator.name,
            op_mode=operator.mode.value,
            x_label=labels[-1] if labels else "x_val",
            columns=self._plan.columns(),
            precision=operator.tb_args.precision,
            device=f"{operator.device} ({find_device(operator.device).name})",
            method=timer.method,
        )


def _as_arguments(inputs: Any) -> Any:
    """A tensor by itself is one argument, and not a tuple of its rows."""
    return inputs if isinstance(inputs, tuple | list | Mapping) else (inputs,)
