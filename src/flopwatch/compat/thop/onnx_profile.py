"""OnnxProfile: THOP's figures for an ONNX model. The `onnx` package is imported on first use."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from flopwatch.counting.counter import announce_uncounted
from flopwatch.errors import InputError

if TYPE_CHECKING:
    from flopwatch.importers.onnx.nodes import Node


def _softmax(node: Node) -> int:
    """3n - 1 for each row of n."""
    x = node[0]
    return 3 * x.numel - x.numel // max(x.shape[int(node.get("axis", -1))], 1)


# What THOP adds to the MACs of contractions. They are not those of its `profile`.
_WEIGHTS: dict[str, Callable[[Node], int]] = {
    **dict.fromkeys(("Mul", "Div", "Pow", "Sqrt"), lambda node: node.result.numel),
    **dict.fromkeys(("BatchNormalization", "InstanceNormalization"), lambda node: 2 * node[0].numel),
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), lambda node: node.result.numel if node.optional(2) else 0),
    "AveragePool": lambda node: node[0].numel,
    "Softmax": _softmax,
}


class OnnxProfile:
    """Both methods take what `onnx.load` returns. The weights need not be loaded."""

    def calculate_params(self, model: Any) -> int:
        """The elements of all initializers, as in THOP. That takes in running statistics and constants."""
        return sum(math.prod(each.dims) for each in _checked(model).graph.initializer)

    def calculate_macs(self, model: Any) -> Any:
        """A float64 array of no dimensions. Open sizes get the defaults of `read_onnx`, with a warning."""
        import numpy

        from flopwatch.importers.onnx.counting import count_model
        from flopwatch.importers.onnx.inputs import ASSUMED, Sizes

        report, steps = count_model(_checked(model), "The model", Sizes())
        announce_uncounted(report, strict=False)
        if any(note.startswith(ASSUMED) for note in report.run.notes):
            warnings.warn(f"The model leaves sizes open, and is counted on {report.run.inputs}.", stacklevel=2)
        priced = (step for step in steps if step.calls and "uncounted" not in step.calls[0].facts)
        added = sum(times * _WEIGHTS[node.kind](node) for node, _, times in priced if node.kind in _WEIGHTS)
        return numpy.array(float(report.macs + added))


def _checked(model: Any) -> Any:
    if type(model).__name__ != "ModelProto":
        raise InputError(f"OnnxProfile takes a model, as from onnx.load(path), not a {type(model).__name__}.")
    return model
