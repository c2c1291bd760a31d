"""Checks the flags against the operator, and settles which implementations run and which columns are shown."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from flopwatch.bench.metrics import BUILT_IN, COLUMN_RULES
from flopwatch.bench.notes import Notes
from flopwatch.bench.registry import Backend, Metric, marked
from flopwatch.bench.result import Column
from flopwatch.bench.settings import names_in, one_of
from flopwatch.errors import InputError

if TYPE_CHECKING:
    from flopwatch.bench.base import BenchmarkOperator


@dataclass(frozen=True)
class Plan:
    methods: dict[str, str]
    """The method behind each implementation's name."""
    backends: dict[str, Backend]
    shown: list[str]
    """The baseline comes first, if it is one of them."""
    baseline: str | None
    metrics: dict[str, Metric]

    def wants(self, *metrics: str) -> bool:
        return any(metric in self.metrics for metric in metrics)

    def metrics_of(self, name: str) -> list[str]:
        """Those that have a cell for this implementation."""
        return [
            metric
            for metric, rule in self.metrics.items()
            if metric != "proton" and not rule.x_only and not (rule.skip_baseline and name == self.baseline)
        ]

    def columns(self) -> list[Column]:
        shared = [Column(metric) for metric in sorted(self.metrics) if self.metrics[metric].x_only]
        return shared + [
            Column(metric, name, self.backends[name].label or name)
            for name in self.shown
            for metric in self.metrics_of(name)
        ]


def plan_for(operator: BenchmarkOperator, notes: Notes) -> Plan:
    flags, marks = operator.tb_args, marked(type(operator), Backend)
    methods = {mark.func_name or method: method for method, mark in marks.items()}
    backends = {name: marks[method] for name, method in methods.items()}
    if not backends:
        raise InputError(f"{operator.name} has no implementation. Mark a method with @register_benchmark().")

    def named(flag: str | None) -> list[str]:
        labelled = {mark.label: name for name, mark in backends.items() if mark.label not in backends}
        return [one_of("implementation", labelled.get(name, name), backends) for name in names_in(flag)]

    only, skipped = named(flags.only), named(flags.skip)
    usable = [
        name
        for name, mark in backends.items()
        if name in only or (mark.enabled and not (mark.fwd_only and operator.mode.has_backward))
    ]
    baselines = named(flags.baseline) or [name for name in usable if backends[name].baseline]
    baseline = baselines[-1] if baselines else None
    shown = sorted((name for name in only or usable if name not in skipped), key=lambda name: name != baseline)
    if not shown:
        raise InputError(
            f"No implementation of {operator.name} is left to run in mode {operator.mode.value}: each is skipped, "
            "disabled or fwd_only. See --list-backends."
        )
    plan = Plan(methods, backends, shown, baseline, _metrics(operator, notes))
    if baseline is None and plan.wants("speedup", "accuracy"):
        notes.add("Speedup and accuracy need a baseline. Mark one with baseline=True, or name it with --baseline.")
    return plan


def _metrics(operator: BenchmarkOperator, notes: Notes) -> dict[str, Metric]:
    known = dict.fromkeys(BUILT_IN, Metric()) | marked(type(operator), Metric) | COLUMN_RULES
    asked = names_in(operator.tb_args.metrics)
    metrics = {}
    for name in operator.required_metrics:
        if name in known or name in asked:
            metrics[name] = known[one_of("metric", name, known)]
        else:
            notes.add(f"The default metric {name!r} is left out: it is neither built in nor registered.")
    if metrics.keys() <= {"proton"}:
        metrics |= {"latency": known["latency"], "tflops": known["tflops"]}
    return metrics
