"""Measures a device's peaks: its best square matmul in each dtype, and a copy too large for its caches."""

from __future__ import annotations

import math
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from flopwatch.errors import InputError
from flopwatch.hardware import cache
from flopwatch.hardware.dtypes import peak_name
from flopwatch.hardware.local import LocalDevice
from flopwatch.report.records import Hardware

_MEASURABLE = {
    "float64": torch.float64,
    "float32": torch.float32,
    "tf32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
}
_BANDWIDTH = "bandwidth"
_SIDES = [2**power for power in range(6, 14)]
# The next size takes eight times as long, so a dtype that is emulated stops at a small one.
_LONG_ENOUGH_SECONDS = 0.008


def measured_hardware(local: LocalDevice, dtypes: Iterable[object], *, remeasure: bool = False) -> Hardware:
    device = local.device
    names = {"float32", *map(peak_name, [dtypes] if isinstance(dtypes, str | torch.dtype) else dtypes)}
    if device.type == "cuda":
        names.add("tf32")
    else:
        names.discard("tf32")
    wanted = [name for name in _MEASURABLE if name in names]

    # A CPU's name holds its thread count.
    path = cache.path_for(f"{platform.node()} {device.type} {local.name} {torch.__version__}")
    rates = {} if remeasure else cache.read(path)
    if missing := [name for name in (*wanted, _BANDWIDTH) if name not in rates]:
        print(f"Measuring the peaks of {local.name}: {', '.join(missing)}", file=sys.stderr)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for name in missing:
                if rate := _copy_rate(device) if name == _BANDWIDTH else _matmul_rate(device, name):
                    rates[name] = rate
        cache.write(path, rates)
    if "float32" not in rates or _BANDWIDTH not in rates:
        raise InputError(f"Cannot measure the peaks of {local.name}. Free some of its memory, or give its figures.")
    return Hardware(
        name=local.name,
        peak_flops={name: rates[name] for name in wanted if name in rates},
        bandwidth=rates[_BANDWIDTH],
        memory_bytes=local.memory_bytes,
        origin="measured",
        source=f"The best square matmul and streaming copy under torch {torch.__version__}.",
    )


def _matmul_rate(device: torch.device, name: str) -> float | None:
    """FLOP/s, or None if the device cannot multiply in this dtype."""
    best = None
    with _float32_matmuls(device, use_tf32=name == "tf32"):
        for side in _SIDES:
            try:
                # Constant values leave the random state alone.
                left, right, out = (torch.ones(side, side, dtype=_MEASURABLE[name], device=device) for _ in range(3))
                # Emulated dtypes are many times faster in one layout than in the other.
                calls = [partial(torch.mm, left, layout, out=out) for layout in (right, right.T)]
                times = [_best_seconds(call, device, budget=0.03) for call in calls]
            except (RuntimeError, TypeError):
                break  # The dtype is unsupported, or the memory is full.
            best = max(best or 0.0, 2 * side**3 / min(times))
            if min(times) > _LONG_ENOUGH_SECONDS or max(times) > 4 * _LONG_ENOUGH_SECONDS:
                break
    return best


def _copy_rate(device: torch.device) -> float | None:
    """Bytes read plus bytes written, per second."""
    size = 2**27 if device.type == "cpu" else 2**29
    try:
        source, target = (torch.ones(size // 4, dtype=torch.float32, device=device) for _ in range(2))
    except RuntimeError:
        return None
    return 2 * size / _best_seconds(partial(target.copy_, source), device, budget=0.2)


def _best_seconds(call: Callable[[], object], device: torch.device, budget: float) -> float:
    """The fastest of two or more runs, since other programs can only slow one down."""
    # On an accelerator, several calls in a row hide the cost of launching and of waiting.
    batch = 1 if device.type == "cpu" else 8
    best, runs, deadline = math.inf, 0, time.perf_counter() + budget
    while runs < 2 or (runs < 20 and time.perf_counter() < deadline):
        start = time.perf_counter()
        for _ in range(batch):
            call()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        best, runs = min(best, (time.perf_counter() - start) / batch), runs + 1
    return best


@contextmanager
def _float32_matmuls(device: torch.device, use_tf32: bool) -> Iterator[None]:
    """Sets the precision for a while, so that the user's own setting does not end up in the cache."""
    settings: Any = getattr(torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn, "matmul", None)
    # torch 2.9 brought fp32_precision, and fails if it is mixed with the older switch.
    choices = {"fp32_precision": "tf32" if use_tf32 else "ieee", "allow_tf32": use_tf32}
    switch = next((name for name in choices if hasattr(settings, name)), None)
    # A value that is only inherited would be pinned by writing it back, so one that suits is not touched.
    if switch is None or (getattr(settings, switch) in ("none", "ieee", False) and not use_tf32):
        yield
        return
    before = getattr(settings, switch)
    setattr(settings, switch, choices[switch])
    try:
        yield
    finally:
        setattr(settings, switch, before)
