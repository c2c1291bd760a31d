"""Show this machine's peak rates, and the devices that --hardware knows.

A device that is not known by name, and any CPU, is measured once and cached.

examples:
  flopwatch hardware
  flopwatch hardware h100-sxm          one device, with the sources of its figures
  flopwatch hardware --remeasure       after a measurement on a busy machine
"""

from __future__ import annotations

import argparse

from flopwatch.cli import show_sections
from flopwatch.errors import InputError
from flopwatch.hardware import detect, known_devices, resolve
from flopwatch.hardware.dtypes import PEAK_NAMES
from flopwatch.hardware.lookup import INLINE_EXAMPLE
from flopwatch.render import units
from flopwatch.render.cluster import node_facts
from flopwatch.render.document import Fact, Section, Table, Text
from flopwatch.render.memory import room_facts
from flopwatch.report.records import Hardware

_HEADERS = ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "int8", "fp4")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("device", nargs="?", metavar="DEVICE", help="show only this; whatever --hardware takes")
    parser.add_argument("--known", action="store_true", help="list the known devices only, and measure nothing")
    parser.add_argument("--remeasure", action="store_true", help="measure this machine again, and replace the cache")


def run(options: argparse.Namespace) -> int:
    if sum((options.device is not None, options.known, options.remeasure)) > 1:
        raise InputError("Give only one of DEVICE, --known and --remeasure.")
    if options.device is not None:
        sections = [_device_section(resolve(options.device, PEAK_NAMES))]
    else:
        sections = [*([] if options.known else _this_machine(options.remeasure)), _known_section()]
    show_sections(sections)
    return 0


def _this_machine(remeasure: bool) -> list[Section]:
    from flopwatch.hardware.local import accelerators, find_device

    devices_by_name: dict[str, list[str]] = {}
    for device in [*map(str, accelerators()), "cpu"]:
        devices_by_name.setdefault(find_device(device).name, []).append(device)
    return [
        _device_section(detect(alike[0], PEAK_NAMES, remeasure=remeasure), prefix=f"{', '.join(alike)}: ")
        for alike in devices_by_name.values()
    ]


def _device_section(hardware: Hardware, prefix: str = "") -> Section:
    facts = [
        *(Fact(name, units.flop_rate(rate)) for name, rate in hardware.peak_flops.items()),
        Fact("Architecture", hardware.architecture),
        Fact("Bandwidth", units.byte_rate(hardware.bandwidth)),
        Fact("Memory", units.size(hardware.memory_bytes) if hardware.memory_bytes else ""),
        *room_facts(hardware),
        Fact("Source", hardware.source),
        *node_facts(hardware),
    ]
    return Section(f"{prefix}{hardware.name} ({hardware.origin})", [[fact for fact in facts if fact.text]])


def _known_section() -> Section:
    rows = [
        [
            name,
            *(_in_units(device.peak_flops.get(dtype), 1e12) for dtype in PEAK_NAMES),
            _in_units(device.bandwidth, 1e9),
            _in_units(device.memory_bytes, 2**30),
        ]
        for name, device in known_devices().items()
    ]
    advice = (
        "A dash is a format that the device lacks, or that no source rates. `flopwatch hardware NAME` gives the "
        f"sources. For another device, write its figures: --hardware {INLINE_EXAMPLE}"
    )
    table = Table(("Device", *_HEADERS, "GB/s", "GiB"), rows)
    return Section("Known devices, in dense TFLOP/s (int8: TOP/s)", [table, "", Text(advice, "faint")])


def _in_units(amount: float | None, unit: float) -> str:
    if amount is None:
        return units.NOT_MEASURED
    return f"{amount / unit:.0f}" if amount >= 100 * unit else f"{amount / unit:.3g}"
