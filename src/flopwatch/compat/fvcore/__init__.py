"""In place of `fvcore.nn`. As there, one "flop" is one multiply-add. See docs/migrating.md for what differs."""

from flopwatch.compat.fvcore.activation_count import ActivationCountAnalysis, activation_count
from flopwatch.compat.fvcore.flop_count import FlopCountAnalysis, flop_count
from flopwatch.compat.fvcore.jit_handles import get_shape
from flopwatch.compat.fvcore.parameter_count import parameter_count, parameter_count_table
from flopwatch.compat.fvcore.print_model_statistics import flop_count_str, flop_count_table

__all__ = [
    "ActivationCountAnalysis",
    "FlopCountAnalysis",
    "activation_count",
    "flop_count",
    "flop_count_str",
    "flop_count_table",
    "get_shape",
    "parameter_count",
    "parameter_count_table",
]
