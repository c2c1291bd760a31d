"""A cluster: a number of like GPUs, their nodes, and the links inside and between those."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from flopwatch.errors import InputError
from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.lookup import listed_node, resolve, split_scaled
from flopwatch.report.records import Hardware

MOST_GPUS = 2**17
GIVEN = "given"
"""The name of a link whose rate is the user's."""

# A space alone follows a count only before a name such as h100, since "3090 ti" is a device.
_COUNT_FIRST = re.compile(
    r"\s*(?P<gpus>\d[\d,_]{0,11})(?:\s*[x\u00d7*]\s*|\s+(?=[a-z]+[- ]?\d))(?P<device>.+)", re.IGNORECASE | re.DOTALL
)
_COUNT_LAST = re.compile(r"(?P<device>.+?)(?: [xX] ?| ?[:*\u00d7] ?)(?P<gpus>\d{1,9}) *")
_RATE = re.compile(r"(.+?)\s*([bB])(?:it|yte)?s?(?:/s|ps)")
_SCALES = {"m": 10**6, "g": 10**9, "t": 10**12}
_PLAUSIBLE = (1e7, 1e14)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    device: Hardware
    gpus: int
    gpus_per_node: int
    link: float
    """Bytes per second from one GPU to the others of its node, in one direction."""
    network: float
    """Bytes per second out of a node, for each of its GPUs."""
    link_name: str = GIVEN
    network_name: str = GIVEN
    peers: int = 0
    """Where GPUs are wired to each other and not to a switch: the links that share that rate."""
    source: str = ""

    @property
    def nodes(self) -> int:
        return -(-self.gpus // self.gpus_per_node)

    def stays_in_a_node(self, ranks: int) -> bool:
        """Whether every group of so many neighbours does."""
        return min(self.gpus, self.gpus_per_node) % ranks == 0

    def __str__(self) -> str:
        return f"{self.gpus:,} x {self.device.name}"


def cluster_of(
    hardware: Hardware | str,
    gpus: int | None = None,
    gpus_per_node: int | str | None = None,
    link: float | str | None = None,
    network: float | str | None = None,
) -> Cluster:
    """From a text such as "64xh100-sxm". The other arguments take the place of the device table's figures."""
    if isinstance(hardware, str) and (counted := _counted(hardware)):
        hardware, named = counted["device"].strip(), int(re.sub("[,_]", "", counted["gpus"]))
        if _counted(hardware):
            raise InputError("The hardware has two counts. Give all GPUs, as in 64xh100-sxm, and --gpus-per-node.")
        if gpus not in (None, named):
            raise InputError(f"The hardware names {named:,} GPUs and gpus is {gpus!r}. Give the number once.")
        gpus = named
    gpus = _whole("The number of GPUs", 1 if gpus is None else gpus)
    device = resolve(hardware)
    if gpu_of(device) is None:
        raise InputError(f"Plans are for GPUs, and {device.name} is none. Choose one, as in 8xh100-sxm.")
    if not device.memory_bytes:
        raise InputError(f"A plan needs the memory of {device.name}. Add it to its figures, as in memory=80GiB.")
    node = (listed_node(device.name) if device.origin == "rated" else None) or {}
    per_node = _whole("--gpus-per-node", node.get("gpus", 8) if gpus_per_node is None else gpus_per_node)
    if gpus > per_node and gpus % per_node and gpus_per_node is None and per_node > 8:
        per_node = max(each for each in range(1, per_node) if gpus % each == 0)  # Racks are rented in part.
    if gpus > per_node and gpus % per_node:
        raise InputError(
            f"{gpus:,} GPUs do not fill nodes of {per_node}: {per_node} does not divide {gpus:,}. "
            "Choose whole nodes, or give --gpus-per-node."
        )
    return Cluster(
        device=device,
        gpus=gpus,
        gpus_per_node=per_node,
        link=_rate("--link", link, node.get("link_gb_per_second"), is_needed=min(gpus, per_node) > 1),
        network=_rate("--network", network, node.get("network_gb_per_second"), is_needed=gpus > per_node),
        link_name=node.get("link", GIVEN) if link is None else GIVEN,
        network_name=node.get("network", GIVEN) if network is None else GIVEN,
        peers=node.get("peers", 0) if link is None else 0,
        source=node.get("source", "") if link is None or network is None else "",
    )


def usual_node(device: Hardware) -> Cluster | None:
    """Two of them, so that it has both its links. None for a device that the table has no node for."""
    node = listed_node(device.name) if device.origin == "rated" else None
    return cluster_of(device, 2 * node["gpus"]) if node else None


def _counted(text: str) -> re.Match[str] | None:
    """A file keeps its name, even one like 8xh100.json."""
    return None if os.path.isfile(text) else _COUNT_FIRST.fullmatch(text) or _COUNT_LAST.fullmatch(text)


def _whole(what: str, value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MOST_GPUS:
        raise InputError(f"{what} must be a whole number from 1 to {MOST_GPUS:,}, not {value!r:.80}.")
    return value


def _rate(flag: str, given: float | str | None, listed: float | None, is_needed: bool) -> float:
    """In bytes per second. Networks are sold in bits and links in bytes, so the unit is never guessed."""
    example = "as in 50GB/s (bytes) or 400Gb/s (bits), for each GPU and in one direction"
    if given is None:
        if listed is None and is_needed:
            raise InputError(f"The device table has no links for this device. Give {flag}, {example}.")
        return (listed or 0.0) * 1e9
    rate = given
    parts = _RATE.fullmatch(given.strip()) if isinstance(given, str) and not given.islower() else None
    if parts and (scaled := split_scaled(parts[1], _SCALES)):
        rate = float(scaled[0]) * scaled[1] / (8 if parts[2] == "b" else 1)
    if not isinstance(rate, int | float) or not _PLAUSIBLE[0] <= rate <= _PLAUSIBLE[1]:
        raise InputError(f"{flag} takes a rate with its unit, {example}, not {given!r:.80}.")
    return float(rate)
