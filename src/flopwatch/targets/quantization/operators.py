"""Two operators that stand for the kernels of the many libraries that read packed weights, and how those are packed.

A weight is a list of parts: its codes, with a row for each output, then its scales, then whatever else a format keeps.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

FP8 = torch.float8_e4m3fn
_aten = torch.ops.aten


@torch.library.custom_op("flopwatch_quantized::dequantize", mutates_args=())
def dequantize(parts: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _unpacked(parts, shape).to(dtype).contiguous()


@torch.library.custom_op("flopwatch_quantized::mm", mutates_args=())
def quantized_mm(x: Tensor, parts: Sequence[Tensor], offsets: Tensor | None, multiplies_in: str) -> Tensor:
    """`offsets` end each expert's rows. `multiplies_in` is the dtype that a GPU would quantize `x` to, if any."""
    weight = _unpacked(parts, (*parts[0].shape[:-1], x.shape[-1])).to(x.dtype).mT
    if offsets is None:
        return x @ weight
    return torch.cat([rows @ each for rows, each in zip(x.tensor_split(offsets[:-1].tolist()), weight, strict=True)])


dequantize.register_fake(lambda parts, shape, dtype: parts[0].new_empty(shape, dtype=dtype))
quantized_mm.register_fake(lambda x, parts, *_: x.new_empty(*x.shape[:-1], parts[0].shape[-2]))


def fill(codes: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
    """Rounds to the nearest code. Floats of four bits are stored as integers, which changes no cost."""
    largest = torch.finfo(FP8).max if codes.dtype is FP8 else 2 ** (bits - 1) - 1
    block = _block(scales, weight.shape)
    ranges = functional.max_pool2d(weight.abs().float().reshape(-1, *weight.shape[-2:]), block, ceil_mode=True)
    ranges = functional.pad(ranges, (0, scales.shape[-1] - ranges.shape[-1], 0, scales.shape[-2] - ranges.shape[-2]))
    scales.copy_(ranges.view(scales.shape) / largest)
    scaled = (weight / _spread(scales, weight.shape)).nan_to_num().clamp(-largest, largest)
    if codes.dtype is FP8:
        codes.copy_(scaled)
        return
    stream = _bits_of((scaled.round() + largest).to(torch.uint8), bits)
    codes.copy_(_numbers_of(functional.pad(stream, (0, 8 * codes.shape[-1] - stream.shape[-1])), 8))


def int4_mm(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """By torch's own kernel. A GPU's has its codes in tiles, and takes only bfloat16."""
    kernel = _aten._weight_int4pack_mm_for_cpu if codes.ndim == 2 else _aten._weight_int4pack_mm
    result: Tensor = kernel(x.to(scales.dtype).contiguous(), codes, x.shape[-1] // len(scales), scales)
    return result.to(x.dtype)


def _unpacked(parts: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    codes, scales = parts[:2]
    if codes.ndim != scales.ndim:  # Only the kernel knows its own layout.
        return int4_mm(torch.eye(shape[-1], device=codes.device), codes, scales).T
    if codes.dtype is FP8:
        return codes.float() * _spread(scales, shape)
    bits = 8 * codes.shape[-1] // shape[-1]
    numbers = _numbers_of(_bits_of(codes, 8)[..., : bits * shape[-1]], bits)
    return (numbers.float() - (2 ** (bits - 1) - 1)) * _spread(scales, shape)  # type: ignore[no-any-return]


def _block(scales: Tensor, shape: Sequence[int]) -> tuple[int, int]:
    return -(-shape[-2] // scales.shape[-2]), -(-shape[-1] // scales.shape[-1])


def _spread(scales: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale of each weight."""
    rows, columns = _block(scales, shape)
    return scales.float().repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]


def _bits_of(numbers: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=torch.uint8, device=numbers.device)
    return numbers[..., None].bitwise_right_shift(places).bitwise_and(1).flatten(-2)


def _numbers_of(stream: Tensor, width: int) -> Tensor:
    places = torch.arange(width, dtype=torch.uint8, device=stream.device)
    return torch.sum(stream.unflatten(-1, (-1, width)) << places, -1, dtype=torch.uint8)
