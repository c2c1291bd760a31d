"""Monitor: the step time, throughput and utilisation of a training loop. The trainers' callbacks each hold one."""

from __future__ import annotations

import numbers
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from flopwatch.capture import Options
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.render import units
from flopwatch.render.document import Section, Text
from flopwatch.report.records import Attention
from flopwatch.report.report import Report
from flopwatch.state.padding import MaskCount, totals
from flopwatch.timing.clock import Clock, Mark, clock_for, clock_of
from flopwatch.torch_internals.modules import unwrapped
from flopwatch.training.costs import MatmulCost, PeakFlops, Peaks, StepRecord
from flopwatch.training.figures import (
    NO_STEP,
    Averages,
    Beside,
    Figures,
    Job,
    Printable,
    assumptions_of,
    gather_job,
    table_of,
)
from flopwatch.training.loop import Loop, Turn, Waits
from flopwatch.training.notes import Notes
from flopwatch.training.step_counter import StepCounter

_BATCH = 32
_USERS_FRAME = 3  # Above `step` and its context manager.


class _Pending(NamedTuple):
    """A step that the device may not have finished."""

    clock: Clock
    start: Mark
    end: Mark
    step: StepRecord
    given: dict[str, Any]
    turn: Turn
    padding: list[MaskCount]

    def beside(self) -> Beside:
        gap_start, waits = self.turn
        between = None if gap_start is None else self.clock.between(gap_start, self.start)
        wait = None if waits is None else sum(map(Waits.seconds, waits))
        return Beside(between, wait, *totals(self.padding)) if self.padding else Beside(between, wait)


class Monitor(Printable):
    """Counts each kind of step once, and afterwards times it and looks for signs that its work has changed.

    Args:
        model: The module, with or without its torch.compile and DDP wrappers.
        peak_flops: One device's peak. A number in FLOP/s, a mapping of dtype to number, a name such as "h100-sxm"
            or a `Hardware`. By default it is detected, for the dtypes that the matmuls run in.
        attention: "masked" counts only the query-key pairs that masks allow.

    Between steps nothing is attached to the model. DataLoaders are timed for as long as the monitor lives.
    """

    def __init__(self, model: nn.Module, peak_flops: PeakFlops = None, attention: Attention = "dense") -> None:
        if not isinstance(model, nn.Module):
            raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self._model = model
        self._options = Options(attention=attention)
        self._notes = Notes()
        self._peaks = Peaks(peak_flops, self._notes)
        self._is_in_step = False
        self._interval: Averages
        self._loop = Loop(model)
        weakref.finalize(self, self._loop.stop)
        self.reset()

    @contextmanager
    def step(self, *, tokens: int | Tensor | None = None, samples: int | Tensor | None = None) -> Iterator[None]:
        """Around forward, backward and the optimizer. A step that raises is left out of the figures.

        `tokens` and `samples` are this rank's, where the shapes of the model's inputs do not tell them.
        """
        given = {} if tokens is None else {"tokens": _on_host("tokens", tokens)}
        if samples is not None:
            given["samples"] = _on_host("samples", samples)
        if self._is_in_step:
            raise FlopwatchError("This Monitor is already in a step. Put one `with monitor.step():` around all of it.")
        self._is_in_step = True
        try:
            start = self._guarded(self._begin)
            yield
        except BaseException:
            self._loop.forget_gap()
            raise
        finally:
            self._is_in_step = False
            seen = self._guarded(self._counter.close)
        if start is not None:
            self._guarded(self._finish, start, seen, given)
        self._notes.warn(_USERS_FRAME)

    @property
    def last(self) -> Figures | None:
        """The latest step that the device has finished, or None before the first."""
        self._collect()
        return None if self._last is None else Averages().add(*self._last).mean()

    @property
    def running(self) -> Figures | None:
        """The mean training step. Counted steps, which are slow, are left out as soon as there are others.

        Until there is a training step, it is the mean evaluation step.
        """
        self._collect()
        return self._all.mean()

    @property
    def running_eval(self) -> Figures | None:
        """The mean of the steps with no backward."""
        self._collect()
        return self._all.mean(evaluation_only=True)

    @property
    def report(self) -> Report | None:
        """The latest count, by module and operator. One of training is not replaced by one of evaluation."""
        return self._counter.report

    @property
    def notes(self) -> tuple[str, ...]:
        """What the figures assume or leave out, and every warning so far."""
        return tuple(self._notes.by_topic.values())

    def metrics(self) -> dict[str, float]:
        """For a logger: the last step's figures, and the running ones as "running_mfu" and so on."""
        last, running = self.last, self.running
        if last is None or running is None:
            return {}
        return last.metrics() | {f"running_{name}": value for name, value in running.metrics().items()}

    def interval_metrics(self) -> dict[str, float]:
        """For a logger that writes now and then: the mean since the previous call, chosen as `running` is."""
        self._collect()
        figures, self._interval = self._interval.mean(), Averages()
        return {} if figures is None else figures.metrics()

    def gather(self, group: Any = None, *, model_parallel: int = 1) -> Job:
        """The running figures of all ranks, each of which must call this. Nothing else communicates.

        `model_parallel` is the number of ranks that work on the same samples, which are then counted once.
        """
        if not isinstance(model_parallel, int) or model_parallel < 1:
            raise InputError(f"model_parallel is how many ranks share a batch: 1 or more, not {model_parallel!r}.")
        self._collect(wait=True)
        return gather_job(self.running, self.notes, group, model_parallel)

    def reset(self) -> None:
        """Forget all figures and counts: after a warm-up, or a change of work that shows no sign."""
        if self._is_in_step:
            raise FlopwatchError("A Monitor cannot be reset inside a step. Reset it after the `with` block.")
        self._counter = StepCounter(self._model, self._options, self._peaks, self._notes)
        self._clock: Clock | None = None
        self._pending: deque[_Pending] = deque()
        self._latest_step = StepRecord()
        self._last: tuple[StepRecord, float, Beside] | None = None
        self._loop.stop()
        self._all = Averages()
        self._interval = Averages()

    def _sections(self) -> list[Section]:
        title = f"{type(unwrapped(self._model)).__name__}, {self._options.attention} attention"
        last, running, evaluation = self.last, self.running, self.running_eval
        if last is None or running is None:
            return [Section(title, [NO_STEP])]
        columns = {"Last step": last, "Running": running}
        if evaluation is not None and running.training:
            columns["Evaluation"] = evaluation
        devices = f", times {self._peaks.devices} devices" * (self._peaks.devices > 1)
        notes = [f"The peak is {self._peaks.origin}{devices}."] * (running.mfu is not None)
        notes += [*assumptions_of(*columns.values()), *self.notes]
        return [Section(title, [table_of(columns), *(Text(note, "faint") for note in notes)])]

    def _guarded(self, function: Callable[..., Any], *args: Any) -> Any:
        """An error of the monitor's own becomes a warning, and the result None."""
        try:
            return function(*args)
        except Exception as error:
            self._counter.fail(error)
            return None

    def _begin(self) -> tuple[Clock, Mark]:
        if self._clock is None:
            device, weight = self._counter.device, next(self._model.parameters(), None)
            is_the_weights = device is None or (weight is not None and weight.device == device)
            self._clock = clock_of(self._model) if is_the_weights else clock_for(device)
        self._loop.begin_step(self._clock)
        self._counter.begin()
        return self._clock, self._clock.mark()

    def _finish(self, started: tuple[Clock, Mark], seen: Any, given: dict[str, Any]) -> None:
        clock, start = started
        end = clock.mark()
        step = self._guarded(self._counter.finish, seen) or StepRecord()
        self._pending.append(_Pending(clock, start, end, step, given, self._loop.end_step(end), self._counter.padding))
        if step.counted:
            self._clock = None  # The work may have moved to another device.
        # Adding up is cheaper in batches. A step of a new kind is looked at soon, in case it calls for a warning.
        if step is not self._latest_step or len(self._pending) >= _BATCH:
            self._collect(wait=step.counted)
        if step.counted:
            self._loop.restart_gap()  # Pricing a count is no part of the next step.
        self._latest_step = step

    def _collect(self, wait: bool = False) -> None:
        """Take in the steps that the device has finished."""
        while self._pending and (wait or self._pending[0].clock.has_reached(self._pending[0].end)):
            clock, start, end, step, given, *_ = pending = self._pending.popleft()
            if given:
                counts: dict[str, Any] = {name: int(amount) for name, amount in given.items()}
                step = step._replace(**counts)
            seconds = clock.between(start, end)
            self._last = step, seconds, pending.beside()
            self._all.add(*self._last)
            self._interval.add(*self._last)
            if step.cost is not None and step.cost.least_seconds > seconds > 0:
                self._warn_of_the_peak(step.cost, seconds)

    def _warn_of_the_peak(self, cost: MatmulCost, seconds: float) -> None:
        mfu, peak = cost.least_seconds / seconds, cost.matmul_flops / cost.least_seconds / self._peaks.devices
        message = (
            f"An MFU of {mfu:.0%} is over 100%, so check the peak: {units.flop_rate(peak)}, {self._peaks.origin}. "
            "peak_flops is in FLOP/s, as in 989e12, for one device and the dtype that the matmuls run in."
        )
        if self._options.attention == "dense":
            message += ' On long causal sequences, attention="masked" leaves out the pairs that kernels skip.'
        self._notes.add(message, topic="over the peak")


def _on_host(name: str, amount: Any) -> Any:
    """A tensor's copy is read once the device has finished the step, so that nothing waits for it."""
    if isinstance(amount, Tensor) and amount.numel() == 1:
        return amount.detach().to("cpu", non_blocking=True, copy=True)
    if not isinstance(amount, numbers.Real) or float(amount) < 0 or float(amount) % 1:
        raise InputError(f"{name} must be a whole number of 0 or more, or a tensor that holds one, not {amount!r:.80}.")
    return amount


class MonitoringCallback:
    """A step that begins in one hook and ends in another."""

    def __init__(self, peak_flops: PeakFlops = None, attention: Attention = "dense") -> None:
        Monitor(nn.Module(), peak_flops, attention)  # A mistake shows now, and not once the data has loaded.
        self.peak_flops = peak_flops
        self.attention = attention
        self.monitor: Monitor | None = None
        """Made when training begins."""
        self._step = ExitStack()

    def __getstate__(self) -> dict[str, Any]:
        """Trainers pickle their callbacks for other processes, which need a monitor of their own."""
        return {**vars(self), "monitor": None, "_step": ExitStack()}

    def _begin_run(self, model: nn.Module) -> Monitor:
        self._end_run()
        self.monitor = Monitor(model, self.peak_flops, self.attention)
        return self.monitor

    def _end_run(self) -> None:
        self._drop_step()
        if self.monitor is not None:
            self.monitor._loop.stop()

    def _end_evaluation(self) -> None:
        if self.monitor is not None:
            self.monitor._loop.restart_gap()

    def _begin_step(self) -> None:
        self._drop_step()
        if self.monitor is not None:
            self._step.enter_context(self.monitor.step())

    def _end_step(self) -> None:
        self._step.close()

    def _drop_step(self) -> None:
        """End a step that was cut short, and leave it out of the figures."""
        self._step.__exit__(InterruptedError, InterruptedError(), None)
