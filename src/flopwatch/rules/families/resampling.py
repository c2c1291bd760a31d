"""Resizing and sampling on a grid.

A tap is one input value that is weighted and added: 2 FLOPs. Working out the weights is left out.
"""

from __future__ import annotations

import math

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, Shape
from flopwatch.rules.families.sizes import bytes_like, required, work
from flopwatch.rules.table import builtin

TAP_FLOPS = 2

_TAPS_PER_AXIS = {"linear": 2, "cubic": 4, "lanczos": 6}
_INTERPOLATING = "upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
_ANTIALIASED = "_upsample_bilinear2d_aa _upsample_bicubic2d_aa _upsample_lanczos2d_aa"
_NEAREST = " ".join(f"upsample_nearest{dims}d _upsample_nearest_exact{dims}d" for dims in (1, 2, 3))
_PER_OUTPUT = "Taps per element of the resized tensor: 2 (linear), 4 (bilinear), 8 (trilinear) or 16 (bicubic)."
_PER_PASS = "A pass per axis, of 2 (bilinear), 4 (bicubic) or 6 (Lanczos) taps, times the factor by which it shrinks."

# By interpolation_mode: bilinear, nearest, bicubic.
_GRID_TAPS_PER_AXIS = (2, 0, 4)


def _backwards(names: str) -> list[str]:
    return [f"{name}_backward" for name in names.split()]


def _resize_flops(op: str, original: Shape, resized: Shape) -> int:
    if "nearest" in op:
        return math.prod(resized) if op.endswith("backward") else 0
    taps = next(count for kind, count in _TAPS_PER_AXIS.items() if kind in op)
    if "_aa" not in op:
        return TAP_FLOPS * math.prod(resized) * math.prod(taps for _ in resized[2:])
    (height, width), (new_height, new_width) = original[2:], resized[2:]
    across = height * max(width, new_width)
    down = new_width * max(height, new_height)
    return TAP_FLOPS * taps * math.prod(resized[:2]) * (across + down)


@builtin(_NEAREST, formula="No FLOPs: a gather.")
@builtin(_INTERPOLATING, formula=_PER_OUTPUT)
@builtin(_ANTIALIASED, formula=_PER_PASS, estimate=True)
def resize(call: Call) -> Cost:
    source = call.args[0]
    resized = call.outputs[0].shape if call.outputs else (*source.shape[:2], *required(call, 1, "output_size"))
    written = math.prod(resized) * source.itemsize
    reads = min(source.nbytes, written) if "nearest" in call.op else None
    return work(call, _resize_flops(call.op, source.shape, resized), reads=reads, writes=written)


@builtin(*_backwards(_NEAREST), formula="1 per element of the resized tensor.")
@builtin(*_backwards(_INTERPOLATING), formula=_PER_OUTPUT)
@builtin(*_backwards(_ANTIALIASED), formula=_PER_PASS, estimate=True)
def resize_backward(call: Call) -> Cost:
    gradient, original = call.args[0], required(call, 2, "input_size")
    flops = _resize_flops(call.op, original, gradient.shape)
    return work(call, flops, writes=math.prod(original) * gradient.itemsize)


def _grid_taps(call: Call, mode_position: int) -> int:
    """cuDNN's operators are always bilinear."""
    mode = 0 if "cudnn" in call.op else call.arg(mode_position, "interpolation_mode", 0)
    return math.prod(_GRID_TAPS_PER_AXIS[mode] for _ in call.args[0].shape[2:])


@builtin(
    "grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback cudnn_grid_sampler",
    formula="Taps per element of the result: 4 (bilinear), 8 (trilinear), 16 (bicubic) or none (nearest).",
)
def grid_sample(call: Call) -> Cost:
    source, grid = call.args[:2]
    samples, taps = source.shape[1] * math.prod(grid.shape[:-1]), _grid_taps(call, 2)
    reads = grid.nbytes + min(source.nbytes, samples * max(taps, 1) * source.itemsize)
    return work(call, TAP_FLOPS * taps * samples, reads=reads, writes=samples * source.itemsize)


@builtin(
    "grid_sampler_2d_backward grid_sampler_3d_backward _grid_sampler_2d_cpu_fallback_backward",
    "cudnn_grid_sampler_backward",
    formula="The forward's taps once for the input and once per axis for the grid. Nearest: 1 per element.",
)
def grid_sample_backward(call: Call) -> Cost:
    if "cudnn" in call.op:
        source, grid, gradient = call.args[:3]
    else:
        gradient, source, grid = call.args[:3]
    for_input = call.arg(6, "output_mask", (True, True))[0]
    per_element = TAP_FLOPS * _grid_taps(call, 3) * (for_input + grid.shape[-1]) or int(for_input)
    return work(call, per_element * gradient.numel, writes=for_input * bytes_like(source) + bytes_like(grid))


@builtin(
    "affine_grid_generator cudnn_affine_grid_generator cudnn_affine_grid_generator_backward",
    formula="2 per point and entry of the affine matrix.",
)
def affine_grid(call: Call) -> Cost:
    size = call.args[1:5] if "cudnn" in call.op else required(call, 1, "size")
    points, dims = size[0] * math.prod(size[2:]), len(size) - 2
    written = (size[0] * (dims + 1) if call.op.endswith("backward") else points) * dims * call.args[0].itemsize
    return work(call, 2 * points * dims * (dims + 1), writes=written)
