"""Measures every implementation on one input. Whatever fails gets an error cell, and the rest goes on."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from flopwatch.bench import accuracy
from flopwatch.bench.base import BenchmarkOperator
from flopwatch.bench.implementation import Implementation, bind
from flopwatch.bench.metrics import BUILT_IN, BenchmarkOperatorMetrics
from flopwatch.bench.notes import Notes, described, error_cell
from flopwatch.bench.plan import Plan
from flopwatch.bench.rates import Rates
from flopwatch.bench.registry import Metric, marked
from flopwatch.bench.timing import Timer
from flopwatch.render.units import ratio

_FROM_FLOPS = ("flops", "flops_ratio", "tflops", "roofline", "proton")
_FROM_BYTES = ("bytes", "gbps", "roofline", "proton")


class Trial:
    def __init__(self, operator: BenchmarkOperator, plan: Plan, timer: Timer, notes: Notes) -> None:
        self._operator, self._plan, self._timer, self._notes = operator, plan, timer, notes
        self._own = [name for name in marked(type(operator), Metric) if name not in ("flops", "bytes", "accuracy")]
        self._own += [name for name in ("tflops", "gbps") if hasattr(type(operator), name) and name not in self._own]
        self.working: dict[str, Implementation] = {}
        self.metrics: dict[str, BenchmarkOperatorMetrics] = {}

    def run(self) -> None:
        plan = self._plan
        # A baseline that is not shown still gives the others their speedup, accuracy and FLOPs.
        needs_baseline = plan.wants("speedup", "accuracy", *_FROM_FLOPS, *_FROM_BYTES)
        for name in dict.fromkeys([plan.baseline, *plan.shown] if plan.baseline and needs_baseline else plan.shown):
            self._start(name)
        # Before timing, in which an implementation that works in place changes the inputs.
        if plan.wants("accuracy"):
            self._drop_those_that_fail()
            if plan.baseline in self.working:
                self._compare(self.working[plan.baseline])

        timed = [fn for name, fn in self.working.items() if name in plan.shown or plan.wants("speedup")]
        for name, latency in self._timer.latencies(timed, self._fail).items():
            self.metrics[name].latency = latency

        references = [fn for name, fn in self.working.items() if plan.baseline in (None, name)]
        rates = Rates(self._operator, references, self._notes)
        shown = [self.working[name] for name in plan.shown if name in self.working]
        for fn in shown:
            self._derive(fn, self.metrics[fn], rates)
            self._ask_operator(fn, self.metrics[fn], is_first=fn is shown[0])

    def _start(self, name: str) -> None:
        self.metrics[name] = BenchmarkOperatorMetrics()
        operator = self._operator
        try:
            if self._plan.backends[name].fwd_only and operator.mode.has_backward:
                raise NotImplementedError("it is fwd_only")
            self.working[name] = bind(operator, name, self._plan.methods[name], operator.example_inputs)
        except (Exception, SystemExit) as error:
            self._fail(name, error)

    def _drop_those_that_fail(self) -> None:
        """So that one that cannot run at all is not reported as inaccurate too."""
        for fn in list(self.working.values()):
            try:
                fn()
                self._timer.clock.wait()
            except (Exception, SystemExit) as error:
                self._fail(fn, error)

    def _compare(self, baseline: Implementation) -> None:
        operator, expected = self._operator, None
        own: Callable[..., Any] | None = None
        if type(operator).accuracy is not BenchmarkOperator.accuracy:
            own = operator.accuracy
        elif not operator.mode.has_backward:  # The method's earlier name, which operators use for outputs alone.
            own = getattr(operator, "_get_accuracy", None)

        for fn in self.working.values():
            if fn is baseline:
                continue
            with self._guarding(fn, "accuracy", "accuracy"):
                if own is None:
                    expected = expected or accuracy.outcome_of(baseline)
                    difference = accuracy.difference(fn, expected)
                else:
                    difference = None if own(fn, baseline) else "by the operator's own check"
                self.metrics[fn].accuracy = difference is None
                if difference is not None:
                    self._notes.add(f"{fn} does not match {baseline}.", difference, alert=True)

    def _derive(self, fn: Implementation, metrics: BenchmarkOperatorMetrics, rates: Rates) -> None:
        latency = metrics.latency
        assert latency is not None  # It has been timed, or it would not be working.
        if self._needs("speedup") and (baseline := self._plan.baseline) and baseline != fn:
            metrics.speedup = ratio(self.metrics[baseline].latency, latency)
        if self._needs("walltime"):
            with self._guarding(fn, "walltime", "walltime"):
                metrics.walltime = self._timer.walltime(fn, latency)
        if self._needs(*_FROM_FLOPS):
            with self._guarding(fn, "flops()", *_FROM_FLOPS):
                metrics.flops = rates.flops(fn, metrics)
                metrics.tflops = ratio(metrics.flops, latency * 1e9)
        if self._needs(*_FROM_BYTES):
            with self._guarding(fn, "bytes()", *_FROM_BYTES):
                metrics.bytes = rates.bytes(fn, metrics)
                metrics.gbps = ratio(metrics.bytes, latency * 1e6)
        with self._guarding(fn, "The roofline", "roofline", "hw_roofline"):
            if self._needs("roofline") and metrics.flops is not None and metrics.bytes is not None:
                metrics.roofline = ratio(rates.least_milliseconds(metrics.flops, metrics.bytes), latency)
            if self._needs("hw_roofline"):
                metrics.hw_roofline = rates.peak()

    def _ask_operator(self, fn: Implementation, metrics: BenchmarkOperatorMetrics, is_first: bool) -> None:
        """Its own metrics come last and in the order of their definition, so that they can read the others."""
        cells = self._plan.metrics_of(fn)
        for name in self._own:
            if name in cells or (is_first and name in self._plan.metrics and self._plan.metrics[name].x_only):
                metrics.metric_errors.pop(name, None)
                with self._guarding(fn, f"{name}()", name):
                    metrics.extra_metrics[name] = getattr(self._operator, name)(fn, fn.inputs, metrics)
                if name in BUILT_IN and name != "proton":
                    setattr(metrics, name, metrics.extra_metrics.get(name))

    def _needs(self, *metrics: str) -> bool:
        """Whether one of them is asked for, and left to flopwatch."""
        return self._plan.wants(*(metric for metric in metrics if metric not in self._own))

    def _fail(self, name: str, error: BaseException) -> None:
        self.working.pop(name, None)
        self.metrics[name] = BenchmarkOperatorMetrics(error_msg=error_cell(error))
        self._notes.add(f"{name} did not run.", described(error), alert=not isinstance(error, NotImplementedError))

    @contextmanager
    def _guarding(self, name: str, subject: str, *metrics: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.metrics[name].metric_errors |= dict.fromkeys(filter(self._plan.wants, metrics), error_cell(error))
            self._notes.add(f"{subject} failed.", described(error), alert=True)
