"""Published runs as rows, and the model and the cluster that a row describes.

`figures.json` has the runs that the forecasts are checked on, each family with its sources.
"""

import json
import re
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from flopwatch.hardware.cluster import cluster_of
from flopwatch.hardware.lookup import find_rated, listed_node, variants_of
from flopwatch.planning.forecasts.times import Times

FIGURES = Path(__file__).with_name("figures.json")
GIB = 2**30

RATED_WATTS = {"sm80": 400, "sm90": 700, "sm100": 1000}
# For each GPU. The Ultra-Scale Playbook measured all-gathers of 119 GB/s over four H100 nodes, and less over more.
EFA_RATE = 119e9 / 8
# The one H100 with HBM2e and NVLink, which some rows name without its figures.
HBM2E_H100 = "96 GB, 2.4 TB/s, 500 W"


class Prediction(NamedTuple):
    step_seconds: float
    allocated_gib: float
    reserved_gib: float
    kind: str
    """Of run, as a forecast names it."""


def read(path=None):
    """The rows of a JSON Lines file, or else the project's own."""
    if path is not None:
        return [json.loads(line) for line in Path(path).read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    table = json.loads(FIGURES.read_text(encoding="utf-8"))
    rows = []
    for family in table["families"]:
        for values in family["runs"]:
            row = {"measured": {}}
            for name, value in (*family["all"].items(), *zip(family["columns"], values, strict=True)):
                outer, _, inner = name.partition(".")
                if inner:
                    row.setdefault(outer, {})[inner] = value
                else:
                    row[name] = value
            rows.append(row | {"model": table["models"][row["model"]], "source": family["sources"][row["source"]]})
    return rows


@contextmanager
def target_of(config):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config), encoding="utf-8")
        yield f"hf:{folder}"


def rated_device(name):
    """A name that leaves the form open, such as a100-80gb, stands for the SXM part, and the one with most memory."""
    return find_rated(name) or find_rated(max(variants_of(name), key=lambda each: ("sxm" in each, each)))


def times_for(row, changed=None):
    """With what the row says of a device that is not the retail part, and of the network."""
    device, notes, network = rated_device(row["device"]), row.get("device_notes") or "", row.get("network") or ""
    if "HBM2e" in notes and device.architecture == "sm90":
        notes += f" {HBM2E_H100}"
    if memory := re.search(r"(\d+) GB\b(?!/)", notes):
        device = replace(device, memory_bytes=int(memory[1]) * GIB)
    if bandwidth := re.search(r"([\d.]+) TB/s", notes):
        device = replace(device, bandwidth=float(bandwidth[1]) * 1e12)
    gpus, rate = row["gpus"], EFA_RATE if "EFA" in network else None
    per_node = next(each for each in (row.get("gpus_per_node") or 8, 8, 4, 2, 1) if gpus <= each or gpus % each == 0)
    if stated := re.search(r"([\d.]+) ?([GT])([bB])(?:/s|ps)( per node)?", network):
        rate = float(stated[1]) * {"G": 1e9, "T": 1e12}[stated[2]] / (8 if stated[3] == "b" else 1)
        rate /= per_node if stated[4] else 1
    if listed_node(device.name)["gpus"] > 8:  # The links of a rack join its nodes.
        per_node = None
    cluster = replace(cluster_of(rated_device(row["device"]), gpus, per_node, network=rate), device=device)
    watts = re.search(r"(\d+) W\b", notes)
    power = min(int(watts[1]) / RATED_WATTS.get(device.architecture, int(watts[1])), 1) if watts else 1
    return Times(cluster, changed, power)
