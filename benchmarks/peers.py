"""flopwatch and the tools that it is compared with, each called as its own documentation says.

Every function takes a module with its arguments, and returns MACs.
"""

import contextlib
import io
import logging

import thop
import torch
from deepspeed.profiling.flops_profiler import FlopsProfiler
from fvcore.nn import FlopCountAnalysis
from torch.utils.flop_counter import FlopCounterMode

import flopwatch as fw

logging.disable(logging.WARNING)


def run(model, args, kwargs, backward):
    with torch.set_grad_enabled(backward):
        output = model(*args, **kwargs)
        if backward:
            output.sum().backward()


def flopwatch(model, args, kwargs, backward=False):
    report = fw.count(model, args, kwargs, backward=backward)
    return report.macs - report.phase("recompute").macs if backward else report.macs


def flop_counter_mode(model, args, kwargs, backward=False):
    with FlopCounterMode(display=False) as counter:
        run(model, args, kwargs, backward)
    return counter.get_total_flops() // 2


def torch_profiler(model, args, kwargs, backward=False):
    with torch.profiler.profile(with_flops=True) as profiler:
        run(model, args, kwargs, backward)
    return sum(event.flops for event in profiler.key_averages()) // 2


def deepspeed(model, args, kwargs, backward=False):
    """Its documentation takes backward as twice forward."""
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    try:
        run(model, args, kwargs, backward=False)
        return profiler.get_total_macs() * (3 if backward else 1)
    finally:
        profiler.end_profile()


def thop_profile(model, args, kwargs, backward=False):
    """It has no backward, so that is taken as twice forward, as its users do."""
    with contextlib.redirect_stdout(io.StringIO()):
        return thop.profile(_positional(model, kwargs), args, verbose=False)[0] * (3 if backward else 1)


def fvcore(model, args, kwargs, backward=False):
    """It has no backward, so that is taken as twice forward, as its users do."""
    with torch.no_grad():
        return FlopCountAnalysis(_positional(model, kwargs), args).total() * (3 if backward else 1)


class _WithKeywords(torch.nn.Module):
    def __init__(self, model, kwargs):
        super().__init__()
        self.model, self.kwargs = model, kwargs

    def forward(self, *args):
        return self.model(*args, **self.kwargs)


def _positional(model, kwargs):
    return _WithKeywords(model, kwargs) if kwargs else model


TOOLS = {
    "flopwatch": flopwatch,
    "FlopCounterMode": flop_counter_mode,
    "torch.profiler": torch_profiler,
    "DeepSpeed": deepspeed,
    "THOP": thop_profile,
    "fvcore": fvcore,
}
