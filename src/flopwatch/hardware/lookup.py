"""Turns what a user names, or the device at hand, into a Hardware record.

The rated devices are in `devices.json`. A user's own figures are a record, a JSON file, or one line for a command.
"""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from decimal import Decimal
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from flopwatch.errors import InputError, did_you_mean
from flopwatch.files import PathLike, will_read
from flopwatch.hardware.dtypes import PEAK_NAMES, peak_name
from flopwatch.report.decoding import MismatchError, decoder_for
from flopwatch.report.records import Hardware

# Drivers differ in whether they put these before a name. No other word may be dropped: a suffix is another part.
_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "google"}

USUAL_DTYPES = ("float32", "bfloat16", "float16")

_LOCAL_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")

_SCALED = re.compile(r"((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?0*\d{1,4})?)\s*([a-z]*)")

INLINE_EXAMPLE = "bf16=400T,bandwidth=2TB/s,memory=48GiB"
_FILE_EXAMPLE = '{"peak_flops": {"bfloat16": 400e12}, "bandwidth": 2e12}'

_UNIT = re.compile(r"(b|flops?|ops?)?(/s)?$", re.IGNORECASE)
_SCALES = {"": 1} | {
    prefix + binary: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for binary, base in (("", 1000), ("i", 1024))
}
_LEAST_PLAUSIBLE = 1e6
_LARGEST_FILE = 2**20


def known_devices() -> dict[str, Hardware]:
    """The rated devices, by the short name that `--hardware` takes."""
    return {short_name: _rated_hardware(entry) for short_name, entry in _table()["devices"].items()}


def find_rated(name: str) -> Hardware | None:
    """The device with this short name, full name, or name from its driver. Never one whose name is merely close.

    Where a driver has one name for several parts, the record's name says which was taken, so that every report does.
    """
    wanted = _words(name)
    for short_name, entry in _table()["devices"].items():
        for shared, caveat in entry.get("shared_names", {}).items():
            if _words(shared) == wanted:
                return replace(_rated_hardware(entry), name=f"{entry['name']} ({caveat})")
        if any(_words(known) == wanted for known in (short_name, entry["name"], *entry["reported_as"])):
            return _rated_hardware(entry)
    return None


class ListedMemory(NamedTuple):
    bytes: int
    usable_bytes: int | None
    """What such a card has reported to PyTorch, where a source gives it."""
    architecture: str


def listed_memory(name: str) -> ListedMemory | None:
    """What the table has for the name of a rated record, which an earlier release may have saved."""
    for entry in _table()["devices"].values():
        if _is_record_of(name, entry):
            usable = round(entry["usable_gib"] * 2**30) if "usable_gib" in entry else None
            return ListedMemory(round(entry["memory_gib"] * 2**30), usable, entry["architecture"])
    return None


def listed_node(name: str) -> dict[str, Any] | None:
    """The usual node of a rated record, with its source in full."""
    table = _table()
    for node in table["nodes"]:
        if any(_is_record_of(name, table["devices"][each]) for each in node["devices"]):
            return {**node, "source": table["sources"][node["source"]]}
    return None


def _is_record_of(name: str, entry: dict[str, Any]) -> bool:
    """A record's name may end in the caveat of a name that several parts share."""
    return name == entry["name"] or name.startswith(f"{entry['name']} (")


def variants_of(name: str) -> list[str]:
    """The short names that hold every word of `name`, as "h100-sxm" and "h100-pcie" do for "H100"."""
    wanted = set(_words(name))
    return [short_name for short_name in _table()["devices"] if wanted and wanted <= set(_words(short_name))]


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\s_-]+", name.lower())
    while words and words[0] in _BRANDS:
        del words[0]
    return words


def _rated_hardware(entry: dict[str, Any]) -> Hardware:
    sources = "; ".join(_table()["sources"][key] for key in entry["sources"])
    return Hardware(
        name=entry["name"],
        peak_flops={name: float(round(tflops * 1e12, -6)) for name, tflops in entry["dense_tflops"].items()},
        bandwidth=entry["gb_per_second"] * 1e9,
        memory_bytes=round(entry["memory_gib"] * 2**30),
        origin="rated",
        architecture=entry["architecture"],
        source=f"{sources}. {entry.get('note', '')}".strip(),
    )


@cache
def _table() -> Any:
    return json.loads(resources.files(__package__).joinpath("devices.json").read_text(encoding="utf-8"))


def resolve(spec: Hardware | PathLike, dtypes: Iterable[object] = USUAL_DTYPES) -> Hardware:
    """A checked Hardware record for whatever `--hardware` or `Report.roofline` was given.

    That is a record, a known device's name, a JSON file, inline figures, or a device of this machine such as "cpu".
    Only the last imports torch, and only there do `dtypes` matter.
    """
    if isinstance(spec, Hardware):
        return _checked(spec)
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f'Hardware is a name such as "h100-sxm", a JSON file or a flopwatch.Hardware, not {spec!r}.')
    text = os.fspath(spec)
    if not isinstance(spec, str) or text.lower().endswith(".json"):
        return _from_file(Path(os.path.expanduser(text)))
    if "=" in text:
        return _from_inline(text)
    if _LOCAL_DEVICE.fullmatch(text):
        return detect(text, dtypes)
    if rated := find_rated(text):
        return rated
    if len(variants := variants_of(text)) > 1:
        raise InputError(f"{text!r} is several devices, with different limits. Choose one: {', '.join(variants)}.")
    raise InputError(
        f"There is no known device {text!r}.{did_you_mean(text.lower(), variants or known_devices())} "
        f"`flopwatch hardware` lists them. Or give your own figures, as in {INLINE_EXAMPLE}."
    )


def detect(device: object = "cpu", dtypes: Iterable[object] = USUAL_DTYPES, *, remeasure: bool = False) -> Hardware:
    """A device of this machine: rated if its name is known exactly, else measured for `dtypes` and cached."""
    from flopwatch.hardware import local

    found = local.find_device(device)
    rated = None if found.device.type == "cpu" else find_rated(found.name)
    if rated:
        return replace(rated, memory_bytes=found.memory_bytes or rated.memory_bytes)
    return local.measured_hardware(found, dtypes, remeasure=remeasure)


def split_scaled(text: str, scales: Mapping[str, int]) -> tuple[Decimal, int] | None:
    """The number in 8k, 1.4e12 or 3.35 T and its suffix's scale; None unless `scales` has the suffix, in lower case."""
    parts = _SCALED.fullmatch(text.strip().lower())
    return (Decimal(parts[1]), scales[parts[2]]) if parts and parts[2] in scales else None


class _Figures(NamedTuple):
    """As they were written, such as "989T", "3.35TB/s" or "80GiB"."""

    name: str
    peak_flops: dict[str, str]
    bandwidth: str
    memory_bytes: str | None = None
    architecture: str = ""


def _checked(hardware: Hardware) -> Hardware:
    """The same device with its peaks under their standard names, or an InputError that names the bad figure."""
    if not isinstance(hardware.name, str):
        raise InputError(f"A device's name must be text, not {hardware.name!r}.")
    if not isinstance(hardware.peak_flops, Mapping) or not hardware.peak_flops:
        raise InputError('A device needs peak_flops, in FLOP/s by dtype, such as {"bfloat16": 400e12}.')
    peaks: dict[str, float] = {}
    for dtype, rate in hardware.peak_flops.items():
        name = peak_name(dtype)
        if name not in PEAK_NAMES:
            hint = did_you_mean(name, [*PEAK_NAMES, "bandwidth", "memory"]) or f" Use {', '.join(PEAK_NAMES)}."
            raise InputError(f"A device has no peak called {dtype!r}.{hint}")
        if name in peaks:
            raise InputError(f"The {name} peak is given twice. Keep one.")
        peaks[name] = _positive(f"{dtype} peak", rate)
    memory = None if hardware.memory_bytes is None else math.ceil(_positive("memory", hardware.memory_bytes))
    return replace(
        hardware, peak_flops=peaks, bandwidth=_positive("bandwidth", hardware.bandwidth), memory_bytes=memory
    )


def _from_inline(text: str) -> Hardware:
    """Comma-separated `key=value` pairs: a dtype's peak, `bandwidth`, and maybe `memory`, `name`, `architecture`."""
    figures: dict[str, str] = {}
    for pair in text.split(","):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals or key.lower() in figures:
            raise InputError(f"Cannot read {pair!r} in the hardware figures. Give each once, as in {INLINE_EXAMPLE}.")
        figures[key.lower()] = value
    if "bandwidth" not in figures or not figures.keys() - {"name", "bandwidth", "memory", "architecture"}:
        raise InputError(f"Hardware figures need a dtype's peak and the bandwidth, as in {INLINE_EXAMPLE}.")
    name, bandwidth, memory = figures.pop("name", "your device"), figures.pop("bandwidth"), figures.pop("memory", None)
    architecture = figures.pop("architecture", "")
    return _hardware(_Figures(name, figures, bandwidth, memory, architecture), source=text)


def _from_file(path: Path) -> Hardware:
    """A JSON object with the fields of `Hardware`."""
    will_read(path, "the hardware file")
    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            raise InputError("there is no such file, or it is too large to describe a device")
        content = path.read_bytes()
        # A number is kept as text too, so that 4e14 and "400T" take one way.
        data = json.loads(content, parse_int=str, parse_float=str, parse_constant=str)
        figures = decoder_for(_Figures)({"name": path.stem, **data} if isinstance(data, dict) else data)
        known = [field.name for field in fields(Hardware)]
        if unknown := [key for key in data if key not in known]:
            raise InputError(f"there is no field {unknown[0]!r}.{did_you_mean(unknown[0], known)}")
        return _hardware(figures, source=str(json.loads(content).get("source") or path.name))
    except (MismatchError, OSError, ValueError, RecursionError) as error:
        cure = f". It must look like {_FILE_EXAMPLE}" if isinstance(error, MismatchError) else ""
        raise InputError(f"Cannot read hardware figures from {path}: {error}{cure}") from None


def _hardware(figures: _Figures, source: str) -> Hardware:
    memory = figures.memory_bytes
    return _checked(
        Hardware(
            name=figures.name,
            peak_flops={dtype: _quantity(f"{dtype} peak", rate) for dtype, rate in figures.peak_flops.items()},
            bandwidth=_quantity("bandwidth", figures.bandwidth),
            memory_bytes=None if memory is None else math.ceil(_quantity("memory", memory)),
            source=source,
            architecture=figures.architecture.lower(),
        )
    )


def _quantity(what: str, written: str) -> float:
    parts = split_scaled(_UNIT.sub("", written.strip()), _SCALES)
    amount = _positive(what, float(parts[0]) * parts[1] if parts else written)
    if amount < _LEAST_PLAUSIBLE:
        raise InputError(f"The {what} {written!r} lacks its scale. Write it as in {amount:g}T or {amount:g}G.")
    return amount


def _positive(what: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 1e-30 < value < 1e30:
        raise InputError(f"A device's {what} must be a number above 0, not {value!r}.")
    return float(value)
