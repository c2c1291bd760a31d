"""What forecasts were checked on: the error for each kind of run, and warnings for the rest. Needs no torch.

`python -m benchmarks.calibration` writes `errors.json`.
"""

from __future__ import annotations

import json
from functools import cache
from importlib import resources
from typing import NamedTuple

from flopwatch.hardware.precisions import has_dtype
from flopwatch.planning.forecasts.layout import Layout, Trainer
from flopwatch.planning.forecasts.times import Group, Times
from flopwatch.planning.forecasts.work import Work

_CHECKED_ARCHITECTURES = ("sm80", "sm90", "sm100")
_MOST_GPUS = 3072


class Errors(NamedTuple):
    """Relative errors against published runs, each with constants that were set without that run's family."""

    kind: str
    runs: int
    median: float
    """Of the time, as is the next."""
    ninetieth_percentile: float
    allocated: float | None = None
    """The median over all training runs that give this memory, as is the next."""
    reserved: float | None = None

    def __str__(self) -> str:
        text = (
            f"This is a forecast, not a measurement. On {self.runs} published runs of {self.kind}, its time was off by "
            f"{self.median:.0%} at the median, and by {self.ninetieth_percentile:.0%} or less in nine of ten."
        )
        if self.allocated is not None and self.reserved is not None:
            text += (
                f" Memory was off by {self.allocated:.0%} allocated and {self.reserved:.0%} reserved, at the median."
            )
        return text


@cache
def errors_for(kind: str) -> Errors:
    table = json.loads(resources.files(__package__).joinpath("errors.json").read_text(encoding="utf-8"))
    return Errors(kind, **table[kind])


def kind_of(layout: Layout) -> str:
    if layout.ep > 1:
        return "training with expert parallelism"
    if layout.cp > 1:
        return "training with context parallelism"
    if layout.tp * layout.pp > 1:
        return "training with tensor or pipeline parallelism"
    return "data-parallel training" if layout.dp > 1 else "training on one GPU"


def cluster_warnings(times: Times, tp: int, ep: int, communicates: bool) -> list[str]:
    """Those that training and serving share. `communicates`: the layout's GPUs exchange anything at all."""
    cluster, found = times.cluster, []
    if cluster.device.architecture not in _CHECKED_ARCHITECTURES or cluster.device.origin != "rated":
        found.append(f"Forecasts were checked on A100, H100, H200 and B200 only, not on {cluster.device.name}.")
    if not has_dtype(cluster.device, "bfloat16"):
        found.append("This GPU is too old for today's attention kernels, and is given the first FlashAttention's rate.")
    if cluster.link_name.startswith("PCIe") and communicates:
        found.append("No checked run joined its GPUs by PCIe, where the host's layout decides the rate.")
    if times.nodes_of(Group(tp)) > 1:
        found.append("Tensor parallelism crosses nodes here. Published runs that did so took up to four times as long.")
    if times.nodes_of(Group(ep, tp)) > 1:
        found.append("Expert parallelism crosses nodes here, which no checked run did.")
    return found


def warnings_for(layout: Layout, times: Times, trainer: Trainer, work: Work, dtype: str) -> tuple[str, ...]:
    """`dtype` is that of the products."""
    found = cluster_warnings(times, layout.tp, layout.ep, layout.gpus > 1)
    if not work.tokens:
        found.append("Every checked run was of a language model, so the error for this model is not known.")
    elif work.stacks > 1:
        found.append("Every checked run was of one stack of blocks, with no encoder or tower beside it.")
    elif trainer.attention_kernel != "unfused" and not work.attends_in_each_block:
        found.append("Every checked run had the assumed attention in each block, and some of this model's do not.")
    if dtype == "float32":
        found.append("No checked run multiplied in float32.")
    if layout.cp > 1 and not work.attends_in_each_block:
        found.append(
            "Some blocks have no attention, and their tokens are taken to divide among the context-parallel ranks "
            "with no traffic. A recurrent layer would need some."
        )
    if layout.tp > 1 and work.experts:
        found.append("No checked run had both experts and tensor parallelism.")
    elif layout.ep == 1 and work.experts:
        found.append("No checked run had experts without expert parallelism, so the error may be larger.")
    if layout.gpus > _MOST_GPUS:
        found.append(f"The largest checked run had {_MOST_GPUS:,} GPUs. Failures and slow ranks are not forecast.")
    if layout.sharding in ("zero3", "hsdp"):
        found.append(f"No checked run used {layout.sharding}. It is forecast with the constants of FSDP.")
    if trainer.offload_activations:
        found.append("Copies of activations to the host are taken to be hidden behind compute.")
    return tuple(found)
