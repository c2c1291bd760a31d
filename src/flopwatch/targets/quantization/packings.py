"""What each format stores of a weight, and the operator that multiplies by it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flopwatch.targets.quantization.operators import FP8, fill, int4_mm, quantized_mm

_aten = torch.ops.aten
WHOLE = 0
"""As a side of a block: all of the weight's."""


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """Codes of a few bits, and a scale for each block of them."""

    bits: int
    is_fp8: bool = False
    block: tuple[int, int]
    """Outputs and inputs."""
    scale_dtype: torch.dtype
    zero_bits: int = 0
    """Of each block's zero point."""
    has_order: bool = False
    """Each input has the number of its group, in 32 bits."""
    multiplies_in: str = ""
    """The dtype that activations are quantized to, if any."""

    def pack(self, weight: Tensor) -> list[Tensor]:
        *experts, outputs, inputs = weight.shape
        rows, columns = (-(-size // (side or size)) for size, side in zip((outputs, inputs), self.block, strict=True))
        codes = weight.new_empty(
            *experts, outputs, -(-inputs * self.bits // 8), dtype=FP8 if self.is_fp8 else torch.uint8
        )
        parts = [codes, weight.new_empty(*experts, rows, columns, dtype=self.scale_dtype)]
        if self.zero_bits:
            parts.append(weight.new_zeros(*experts, -(-rows * self.zero_bits // 8), columns, dtype=torch.uint8))
        if self.has_order:
            parts.append(weight.new_zeros(*experts, inputs, dtype=torch.int32))
        if not weight.is_meta:
            fill(codes, parts[1], weight, self.bits)
        return parts

    def product(self, x: Tensor, parts: Sequence[Tensor], offsets: Tensor | None) -> Tensor:
        return quantized_mm(x, parts, offsets, self.multiplies_in)  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class Float8(Blocks):
    """One scale for a weight and one for its input, as torchao has by default, with torch's own kernel."""

    bits: int = 8
    is_fp8: bool = True
    block: tuple[int, int] = (WHOLE, WHOLE)
    scale_dtype: torch.dtype = torch.float32
    multiplies_in: str = "float8_e4m3fn"

    def product(self, x: Tensor, parts: Sequence[Tensor], offsets: Tensor | None) -> Tensor:
        codes, scale = parts
        if codes.ndim > 2 or not x.numel():
            return super().product(x, parts, offsets)
        largest = torch.finfo(FP8).max
        own = (torch.linalg.vector_norm(x, torch.inf).float() / largest).clamp_(min=torch.finfo(x.dtype).tiny)
        narrow = (x / own).clamp_(-largest, largest).to(FP8, memory_format=torch.contiguous_format)
        return _aten._scaled_mm(narrow, codes.T, own, scale.view(()), out_dtype=x.dtype)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Int4:
    """A scale and a zero point for each group of inputs, in the layout of torch's own kernel."""

    group: int
    is_for_gpu: bool

    def pack(self, weight: Tensor) -> list[Tensor]:
        outputs, inputs = weight.shape
        dtype, tiles = torch.bfloat16 if self.is_for_gpu else weight.dtype, self.group // 16
        if weight.is_meta:
            shape = (outputs // 8, inputs // self.group, 32, tiles // 2) if self.is_for_gpu else (outputs, inputs // 2)
            codes = weight.new_empty(shape, dtype=torch.int32 if self.is_for_gpu else torch.uint8)
            return [codes, weight.new_empty(inputs // self.group, outputs, 2, dtype=dtype)]
        groups = weight.float().unflatten(1, (-1, self.group))
        low, high = groups.aminmax(dim=2, keepdim=True)
        steps = ((high - low) / 15).clamp(min=1e-6)
        numbers = ((groups - low) / steps).round().flatten(1).int().contiguous()
        if self.is_for_gpu:
            codes = _aten._convert_weight_to_int4pack((numbers[:, ::2] << 4 | numbers[:, 1::2]).byte(), tiles)
        else:
            codes = _aten._convert_weight_to_int4pack_for_cpu(numbers, tiles)
        return [codes, torch.cat([steps, low + 8 * steps], 2).transpose(0, 1).to(dtype).contiguous()]

    def product(self, x: Tensor, parts: Sequence[Tensor], offsets: Tensor | None) -> Tensor:
        return int4_mm(x, *parts)
