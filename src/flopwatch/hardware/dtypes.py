"""Which of a device's peaks a dtype runs at."""

from __future__ import annotations

from functools import cache

from flopwatch.report.records import Hardware

PEAK_NAMES = ("float64", "float32", "tf32", "bfloat16", "float16", "fp8", "int8", "fp4")

_OTHER_NAMES = {
    "fp64": "float64",
    "fp32": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    # A complex multiply-add is counted as four real ones, of half the width.
    "complex128": "float64",
    "complex64": "float32",
    "complex32": "float16",
    "uint8": "int8",
    "qint8": "int8",
    "quint8": "int8",
}


def peak_name(dtype: object) -> str:
    """The key in `Hardware.peak_flops` for a dtype or its name. One that no device is rated for keeps its own name."""
    return _peak_name(str(dtype))


def peak_for(hardware: Hardware, dtype: object) -> float | None:
    """The dense matmul FLOP/s of a dtype, or None if it is not known.

    Ask for "tf32" where a float32 matmul may use TF32: a device without that format runs it at the float32 rate.
    """
    name = peak_name(dtype)
    if name == "tf32" and name not in hardware.peak_flops:
        name = "float32"
    return hardware.peak_flops.get(name)


@cache
def _peak_name(dtype: str) -> str:
    name = dtype.lower().removeprefix("torch.")
    if name.startswith(("float8", "float4")):
        return f"fp{name[len('float')]}"
    return _OTHER_NAMES.get(name, name)
