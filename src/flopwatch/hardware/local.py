"""Names the devices of this machine."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

import torch

from flopwatch.errors import InputError

_NAME_ONE = 'Name the hardware instead, as in --hardware h100-sxm or roofline("h100-sxm").'


class LocalDevice(NamedTuple):
    device: torch.device
    name: str
    memory_bytes: int | None


def find_device(wanted: object) -> LocalDevice:
    try:
        device = torch.device(str(wanted))
    except RuntimeError:
        raise InputError(f"{wanted!r} is not a device such as cpu or cuda:0. {_NAME_ONE}") from None
    if device.type == "meta":
        raise InputError(f"A run without weights is on no real device, so it has no peaks. {_NAME_ONE}")
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return LocalDevice(device, f"{_processor()}, {threads} thread{'s' * (threads != 1)}", _system_memory())
    if not any(own.type == device.type and device.index in (None, own.index) for own in accelerators()):
        raise InputError(f"This machine has no device {device}. {_NAME_ONE}")
    backend = torch.get_device_module(device)
    if not hasattr(backend, "get_device_properties"):
        return LocalDevice(device, f"{_processor()} ({device.type})", None)
    properties = backend.get_device_properties(device)
    return LocalDevice(device, properties.name, getattr(properties, "total_memory", None))


def accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())] if kind else []


def _processor() -> str:
    try:
        model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        model = None
    return " ".join(model[1].split()) if model else f"{platform.processor() or platform.machine()} CPU"


def _system_memory() -> int | None:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None
