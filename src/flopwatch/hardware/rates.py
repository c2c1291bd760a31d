"""An estimate of a row's time on a device, from the rates that kernels reach. `rates.json` has their sources."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources
from typing import Any, NamedTuple

from flopwatch.hardware.dtypes import peak_for
from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.roofline import row_peak_name
from flopwatch.report.records import Hardware, Row, Run

ALIGNMENT_BYTES = 16
"""Tensor cores load a matrix's rows in pieces of this size."""

_TENSOR_CORE_BYTES = {"tf32": 4, "bfloat16": 2, "float16": 2, "fp8": 1, "int8": 1}
_FACTORS_AT = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm", "aten::_int_mm"), 0),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_", "aten::_addmm_activation"), 1),
}
_ATTENTION = re.compile("attention|attn")


class Rates(NamedTuple):
    matmul_share: float
    matmul_share_on_rocm: float
    unaligned_share: float
    attention_share: float
    bandwidth_share: float
    kernel_seconds: float
    launch_seconds: float
    read_seconds: float


@cache
def rate_table() -> dict[str, dict[str, Any]]:
    """Each constant with its source. Forecasts read more of them than `Rates` has."""
    text = resources.files(__package__).joinpath("rates.json").read_text(encoding="utf-8")
    return dict(json.loads(text))


@cache
def rates() -> Rates:
    return Rates(*(rate_table()[name]["value"] for name in Rates._fields))


class Product(NamedTuple):
    """`batch` products of `rows` x `depth` by `depth` x `columns`."""

    batch: int
    rows: int
    depth: int
    columns: int


def product_of(row: Row) -> Product | None:
    """None for anything but a plain product of dense matrices whose shapes are known."""
    if row.call is None or (first := _FACTORS_AT.get(row.op)) is None:
        return None
    shapes = [each.shape for each in row.call.input_tensors[first : first + 2] if each.layout == "strided"]
    if len(shapes) < 2 or {len(shape) for shape in shapes} not in ({2}, {3}):
        return None
    left, right = shapes
    return Product(left[0] if len(left) == 3 else 1, left[-2], left[-1], right[-1])


class KernelModel:
    """A device that this machine measured is taken at its peaks, since those were reached."""

    def __init__(self, hardware: Hardware, run: Run, may_be_gpu: bool = True) -> None:
        self.hardware, self._run = hardware, run
        self.gpu = gpu_of(hardware) if may_be_gpu else None
        known, is_rated = rates(), hardware.origin != "measured"
        on_rocm = self.gpu is not None and self.gpu.is_rocm
        self.matmul_share = (known.matmul_share_on_rocm if on_rocm else known.matmul_share) if is_rated else 1.0
        self.bandwidth_share = known.bandwidth_share if is_rated else 1.0
        self._kernel_seconds = 0.0 if self.gpu is None else known.kernel_seconds

    def seconds(self, row: Row, is_aligned: bool = True) -> float:
        """Of the row's kernels on the device. A dtype without a known peak costs only its memory traffic."""
        if not row.bytes and not row.flops:
            return 0.0
        share = rates().attention_share if _ATTENTION.search(row.op) else self.matmul_share
        if not is_aligned and self.alignment(row) > 1:
            share *= rates().unaligned_share
        peak = peak_for(self.hardware, row_peak_name(row, self._run)) if row.macs else None
        computing = 2 * row.macs / (share * peak) if peak else 0.0
        moving = row.bytes / (self.bandwidth_share * self.hardware.bandwidth)
        return max(computing, moving) + row.calls * self._kernel_seconds

    def alignment(self, row: Row) -> int:
        """The elements that a product's widths should be a multiple of. 1 where no tensor core runs it."""
        name = row_peak_name(row, self._run)
        if self.gpu is None or name not in _TENSOR_CORE_BYTES or name not in self.hardware.peak_flops:
            return 1
        return ALIGNMENT_BYTES // _TENSOR_CORE_BYTES[name]
