"""Quantities as people read them: three significant digits, a prefix and a unit, in ASCII."""

from __future__ import annotations

import math
from collections.abc import Sequence

NOT_MEASURED = "-"

_DECIMAL = ("", "k", "M", "G", "T", "P", "E", "Z", "Y")
_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_SPOKEN = ("", "K", "M", "B", "T")


def macs(value: float) -> str:
    return _scaled(value, _DECIMAL, "MACs")


def flops(value: float) -> str:
    return _scaled(value, _DECIMAL, "FLOPs")


def count(value: float) -> str:
    """Parameters or tokens, the way that models are named: "70.6 B"."""
    return _scaled(value, _SPOKEN, "")


def size(value: float) -> str:
    """Bytes, in powers of 1,024: "512 MiB"."""
    return _scaled(value, _BINARY, "B", base=1024)


def seconds(value: float | None) -> str:
    if value is None:
        return NOT_MEASURED
    for unit, length in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if 0 < abs(value) < 999.5 * length:
            return f"{number(value / length)} {unit}"
    return f"{number(value)} s"


def flop_rate(per_second: float | None) -> str:
    return NOT_MEASURED if per_second is None else _scaled(per_second, _DECIMAL, "FLOP/s")


def byte_rate(per_second: float | None) -> str:
    """In powers of 1,000, as data sheets give bandwidth."""
    return NOT_MEASURED if per_second is None else _scaled(per_second, _DECIMAL, "B/s")


def ratio(part: float | None, whole: float | None) -> float | None:
    """A rate or a share; None where there is nothing to divide."""
    return part / whole if part is not None and whole else None


def share(part: float | None, whole: float | None) -> str:
    """A percentage that never rounds something to nothing, or a part to the whole."""
    fraction = ratio(part, whole)
    if fraction is None:
        return NOT_MEASURED
    if 0 < fraction < 0.0005:
        return "<0.1%"
    if math.isclose(fraction, 1, rel_tol=1e-12):
        return "100%"
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def plural(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def number(value: float) -> str:
    """Three significant digits, or all the digits before the point. An integer stays one."""
    if isinstance(value, int) or value == 0 or abs(value) >= 99.95 or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:#.3g}"


def _scaled(value: float, prefixes: Sequence[str], unit: str, base: int = 1000) -> str:
    step = 0
    while abs(value) >= 999.5 and step < len(prefixes) - 1:
        value /= base
        step += 1
    return f"{number(value)} {prefixes[step]}{unit}".rstrip()
