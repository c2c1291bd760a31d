"""What a PyTorch model costs: FLOPs, parameters, bytes, memory and time, per module and per operator."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from flopwatch.errors import FlopwatchError, InputError, UncountedError, UncountedWarning
from flopwatch.report.call import Call, Cost, Part, TensorSpec
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.rules.table import rule
from flopwatch.version import __version__

if TYPE_CHECKING:
    from flopwatch.advice import Advice, advise
    from flopwatch.counting.count import count
    from flopwatch.counting.counter import Counter, Profiler
    from flopwatch.counting.declare import declare
    from flopwatch.counting.profile import profile
    from flopwatch.importers.comparing import diff
    from flopwatch.importers.trace import read_trace
    from flopwatch.importers.trace.ranks import read_traces
    from flopwatch.planning.budget import TrainingCost, fits, training_cost
    from flopwatch.planning.comparing.compare import compare
    from flopwatch.planning.comparing.table import Comparison
    from flopwatch.planning.fitting.fit import fit
    from flopwatch.planning.forecasts.plan import plan
    from flopwatch.planning.forecasts.serving.forecast import ServingForecast
    from flopwatch.planning.forecasts.serving.plan import ServingPlan
    from flopwatch.planning.forecasts.training.forecast import Forecast
    from flopwatch.planning.forecasts.training.plan import Plan
    from flopwatch.planning.formulas.deriving import formula
    from flopwatch.planning.formulas.formula import Formula
    from flopwatch.planning.inference import decode, prefill
    from flopwatch.planning.targets import count_target, sweep
    from flopwatch.report.saved import load
    from flopwatch.targets.onnx_file import read_onnx
    from flopwatch.training.monitor import Monitor

__all__ = [
    "Advice",
    "Call",
    "Comparison",
    "Cost",
    "Counter",
    "FlopwatchError",
    "Forecast",
    "Formula",
    "Hardware",
    "InputError",
    "Monitor",
    "Part",
    "Plan",
    "Profiler",
    "Report",
    "ServingForecast",
    "ServingPlan",
    "TensorSpec",
    "TrainingCost",
    "UncountedError",
    "UncountedWarning",
    "__version__",
    "advise",
    "compare",
    "count",
    "count_target",
    "declare",
    "decode",
    "diff",
    "fit",
    "fits",
    "formula",
    "load",
    "plan",
    "prefill",
    "profile",
    "read_onnx",
    "read_trace",
    "read_traces",
    "rule",
    "sweep",
    "training_cost",
]

# Imported on first use, so that `import flopwatch` does not import torch.
_HOMES = {
    "advise": "advice",
    "Advice": "advice",
    "count": "counting.count",
    "Counter": "counting.counter",
    "declare": "counting.declare",
    "profile": "counting.profile",
    "Profiler": "counting.counter",
    "diff": "importers.comparing",
    "load": "report.saved",
    "read_onnx": "targets.onnx_file",
    "read_trace": "importers.trace",
    "read_traces": "importers.trace.ranks",
    "Monitor": "training.monitor",
    "count_target": "planning.targets",
    "sweep": "planning.targets",
    "compare": "planning.comparing.compare",
    "Comparison": "planning.comparing.table",
    "prefill": "planning.inference",
    "decode": "planning.inference",
    "fit": "planning.fitting.fit",
    "plan": "planning.forecasts.plan",
    "Plan": "planning.forecasts.training.plan",
    "Forecast": "planning.forecasts.training.forecast",
    "ServingPlan": "planning.forecasts.serving.plan",
    "ServingForecast": "planning.forecasts.serving.forecast",
    "formula": "planning.formulas.deriving",
    "Formula": "planning.formulas.formula",
    "fits": "planning.budget",
    "training_cost": "planning.budget",
    "TrainingCost": "planning.budget",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'flopwatch' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"flopwatch.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
