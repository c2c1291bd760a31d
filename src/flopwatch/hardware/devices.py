"""The rated devices of `devices.json`, and how their names are matched."""

from __future__ import annotations

import json
import re
from functools import cache
from importlib import resources
from typing import Any

from flopwatch.report.records import Hardware

# Drivers differ in whether they put these before a name. No other word may be dropped: a suffix is another part.
_BRANDS = {"nvidia", "tesla", "geforce", "amd", "instinct", "google"}


def known_devices() -> dict[str, Hardware]:
    """The rated devices, by the short name that `--hardware` takes."""
    return {short_name: _hardware(entry) for short_name, entry in _table()["devices"].items()}


def find_rated(name: str) -> Hardware | None:
    """The device with this short name, full name, or name from its driver. Never one whose name is merely close."""
    wanted = _words(name)
    for short_name, entry in _table()["devices"].items():
        if any(_words(known) == wanted for known in (short_name, entry["name"], *entry["reported_as"])):
            return _hardware(entry)
    return None


def variants_of(name: str) -> list[str]:
    """The short names that hold every word of `name`, as "h100-sxm" and "h100-pcie" do for "H100"."""
    wanted = set(_words(name))
    return [short_name for short_name in _table()["devices"] if wanted and wanted <= set(_words(short_name))]


def _words(name: str) -> list[str]:
    words = re.findall(r"[^\s_-]+", name.lower())
    while words and words[0] in _BRANDS:
        del words[0]
    return words


def _hardware(entry: dict[str, Any]) -> Hardware:
    sources = "; ".join(_table()["sources"][key] for key in entry["sources"])
    return Hardware(
        name=entry["name"],
        peak_flops={name: float(round(tflops * 1e12, -6)) for name, tflops in entry["dense_tflops"].items()},
        bandwidth=entry["gb_per_second"] * 1e9,
        memory_bytes=entry["memory_gib"] * 2**30,
        origin="rated",
        source=f"{sources}. {entry.get('note', '')}".strip(),
    )


@cache
def _table() -> Any:
    return json.loads(resources.files(__package__).joinpath("devices.json").read_text(encoding="utf-8"))
