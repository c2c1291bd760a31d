"""Fourier transforms, by the usual convention: the count of a radix-2 transform, whatever the length."""

from __future__ import annotations

import math

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call
from flopwatch.rules.families.sizes import required, work
from flopwatch.rules.table import builtin


@builtin("_fft_c2c prims::fft_c2c", formula="5 N log2 N per transform of N points.", estimate=True)
@builtin(
    "_fft_r2c _fft_c2r prims::fft_r2c prims::fft_c2r", formula="2.5 N log2 N per transform of N points.", estimate=True
)
def transform(call: Call) -> Cost:
    source, dims = call.args[0], required(call, 1, "dim")
    shape = list(source.shape)
    written = source.numel * source.itemsize
    if call.op.endswith("c2r"):
        shape[dims[-1]] = required(call, 3, "last_dim_size")
        written = math.prod(shape) * source.itemsize // 2
    elif call.op.endswith("r2c") and source.numel:
        last = shape[dims[-1]]
        written = 2 * written // last * (last // 2 + 1 if call.arg(3, "onesided", True) else last)
    points = math.prod(shape[dim] for dim in dims)
    per_point = (5 if call.op.endswith("c2c") else 2.5) * math.log2(max(points, 1))
    return work(call, round(per_point * math.prod(shape)), writes=written)
