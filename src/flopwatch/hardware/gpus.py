"""Which kind of GPU a device is, as far as that decides the kernels that PyTorch runs on it."""

from __future__ import annotations

import re
from typing import NamedTuple

from flopwatch.report.records import Hardware


class Gpu(NamedTuple):
    capability: int
    """NVIDIA's compute capability, as in 90 for an H100. On ROCm, that of the NVIDIA GPUs with the same dtypes."""
    is_rocm: bool = False
    is_assumed: bool = False
    """The device does not state its architecture."""


def gpu_of(hardware: Hardware) -> Gpu | None:
    """None for a CPU, a TPU and the like. A device of the user's own is taken for an NVIDIA GPU, by its dtypes."""
    if found := re.fullmatch(r"sm_?(\d{2,3})[a-z]?", hardware.architecture):
        return Gpu(int(found[1]))
    by_dtypes = 89 if "fp8" in hardware.peak_flops else 80 if "bfloat16" in hardware.peak_flops else 70
    if hardware.architecture.startswith("gfx"):
        return Gpu(by_dtypes, is_rocm=True)
    # Every measured GPU has a peak for TF32.
    if hardware.architecture or (hardware.origin == "measured" and "tf32" not in hardware.peak_flops):
        return None
    return Gpu(by_dtypes, is_assumed=True)
