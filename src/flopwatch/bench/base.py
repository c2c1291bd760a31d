"""BenchmarkOperator: the class that an operator's file extends."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from flopwatch.bench import accuracy
from flopwatch.bench.gradients import backward_of
from flopwatch.bench.implementation import Implementation
from flopwatch.bench.registry import Backend, marked
from flopwatch.bench.result import BenchmarkOperatorResult
from flopwatch.bench.settings import PRECISION_DTYPE_MAPPING, PRECISIONS, Mode, completed, names_in, one_of
from flopwatch.errors import InputError


class BenchmarkOperator:
    """Define `get_input_iter`, and mark each implementation with `register_benchmark`.

    Two more methods are optional: `flops(self, fn_name, example_inputs, metrics)` and `bytes`, with the same arguments.
    They give the work of one call in the current mode. Without them it is found by counting the baseline.
    """

    DEFAULT_METRICS: Sequence[str] = ["latency"]
    DEFAULT_PRECISION = "bypass"
    is_compute_bound = True
    use_cuda_graphs = False
    reset_dynamo = False
    """Forget compiled code before each input, so that every size is compiled for itself."""

    name: str
    output: BenchmarkOperatorResult
    example_inputs: Any = None
    prod_shapes = False
    add_production_shapes = False
    _cur_input_id: int | None = None

    def __init__(self, tb_args: Namespace | None = None, extra_args: Sequence[str] | None = None) -> None:
        """`tb_args` holds any of the command's flags, and `extra_args` the words that it did not know."""
        self.tb_args = flags = completed(tb_args)
        self.extra_args = list(extra_args or ())
        self.name = name_of(type(self))
        self.mode = Mode(flags.mode)
        self.requires_grad = self.mode is not Mode.FWD_NO_GRAD
        self.device: str = flags.device
        if flags.precision == "bypass":
            flags.precision = self.DEFAULT_PRECISION
        self.dtype = PRECISION_DTYPE_MAPPING.get(one_of("precision", flags.precision, PRECISIONS))
        self.use_cuda_graphs = flags.cudagraph or self.use_cuda_graphs

        defaults = list(self.DEFAULT_METRICS)
        if self.DEFAULT_METRICS is BenchmarkOperator.DEFAULT_METRICS or hasattr(type(self), "flops"):
            defaults.append("tflops")
        self.required_metrics = names_in(flags.metrics or defaults)

    def get_input_iter(self) -> Iterable[Any]:
        """One tuple of arguments, or dictionary of keyword arguments, for each row of the table."""
        raise InputError(f"{self.name} has no inputs. Define get_input_iter(self), and yield a tuple for each size.")

    def get_x_val(self, example_inputs: Any) -> Any:
        """The row's first cell."""
        return self._cur_input_id

    def get_bwd_fn(self, fwd_fn: Callable[[], Any]) -> Callable[[], Any]:
        """The callable that runs the backward pass, any number of times. By default, of all the outputs."""
        return backward_of(fwd_fn())

    def get_grad_to_none(self, args: Any) -> Iterable[torch.Tensor] | None:
        """Tensors, beside the inputs, whose `.grad` is cleared before each call."""
        return None

    def accuracy(self, fn: Implementation, baseline_fn: Implementation) -> bool:
        """Whether results and gradients match, within a tolerance that suits the dtype."""
        return accuracy.difference(fn, accuracy.outcome_of(baseline_fn)) is None

    def run(self, warmup: float | None = None, rep: float | None = None) -> None:
        """Measure, and leave the result in `self.output`, also after an exception.

        `warmup` and `rep` are milliseconds for each implementation and input: 25 and 100, unless flags say otherwise.
        """
        # Late, since counting imports Triton, which reads TRITON_INTERPRET only then.
        from flopwatch.bench.runner import Runner

        Runner(self, warmup, rep).run()


def name_of(operator: type) -> str:
    """The name that it was given, else its class's. A class called Operator is named after its file."""
    given = [getattr(operator, "name", None), *(mark.operator_name for mark in marked(operator, Backend).values())]
    if name := next((name for name in given if isinstance(name, str)), None):
        return name
    file = getattr(sys.modules.get(operator.__module__), "__file__", None)
    if operator.__name__ != "Operator" or file is None:
        return operator.__name__
    path = Path(file).absolute()
    return path.parent.name if path.stem in ("operator", "__init__") else path.stem
