"""A device that waits for its host: for the next launch, or after the host has read a value."""

from __future__ import annotations

from collections.abc import Iterator

from flopwatch.advice.finding import Finding, place_of, short_name, time_in
from flopwatch.advice.step import LAUNCHING, READING, Step
from flopwatch.hardware.rates import rates
from flopwatch.render import units

_GAP_IN_A_GRAPH = 1e-6
"""Seconds between two kernels of a replayed graph."""
_CURES = {
    "aten::_local_scalar_dense": (
        "total += value.detach()",
        "Call .item() once, after many steps. float(), int() and `if tensor:` read a value too; to choose between "
        "results, use torch.where.",
    ),
    "aten::equal": ("torch.where((a == b).all(), x, y)", "Or check once, outside the step."),
}
_FOR_SIZES = (
    "torch.where(mask, x, 0)",
    "The size of x[mask], nonzero() or unique() depends on values, so the host has to wait for it.",
)


def launch_bound(step: Step) -> Iterator[Finding]:
    idle, device = step.pieces.get(LAUNCHING, 0.0), step.report.device_time
    kernels = [each for each in step.work if each.runs_a_kernel and not each.row.is_transfer]
    if not idle or (not step.is_measured and any(map(step.is_compiled, kernels))):
        return
    launches = sum(each.calls for each in device.kernels) if device else sum(each.row.calls for each in kernels)
    busy = device.compute if device else sum(each.seconds for each in kernels)
    if not launches or idle <= launches * _GAP_IN_A_GRAPH:
        return
    each_launch = f"A launch is taken to cost the host {units.seconds(rates().launch_seconds)}. "
    yield Finding(
        kind="launch-bound",
        title="Launch fewer kernels, or larger ones",
        evidence=(
            f"The device waits for the next launch for {time_in(step, idle)}. Its {launches:,} kernels take "
            f"{units.seconds(busy / launches)} each, on average."
        ),
        change='model = torch.compile(model, mode="reduce-overhead")',
        remark="That replays the kernels as a CUDA graph, which needs steady shapes. A larger batch helps too.",
        numerics="It changes rounding only.",
        basis=(
            f"{'' if step.is_measured else each_launch}A graph is taken to leave {units.seconds(_GAP_IN_A_GRAPH)} "
            f"between kernels.{' The profiler slows the host, so an unwatched run gains less.' if device else ''}"
        ),
        saves={LAUNCHING: 1 - launches * _GAP_IN_A_GRAPH / idle},
    )


def host_syncs(step: Step) -> Iterator[Finding]:
    reads = [each for each in step.work if each.reads_a_value]
    if not reads or not (idle := step.pieces.get(READING, 0.0)) or _only_at_the_end(step):
        return
    commonest = max(reads, key=lambda each: each.row.calls)
    change, remark = _CURES.get(commonest.row.op, _FOR_SIZES)
    name = ".item()" if commonest.row.op == "aten::_local_scalar_dense" else short_name(commonest)
    yield Finding(
        kind="host-sync",
        title="Keep values on the device",
        evidence=(
            f"The host waits for the device in {units.plural(sum(each.row.calls for each in reads), 'call')}, such as "
            f"{name}. The device then has nothing queued, and is idle for {time_in(step, idle)}."
        ),
        change=change,
        remark=remark,
        basis=(
            "It is the idle time from each wait to the next launch."
            if step.report.device_time
            else f"The step's launches are played through with and without the reads, each of which is taken to cost "
            f"{units.seconds(rates().read_seconds)} and to be of a tensor on the device."
        ),
        modules=place_of({each: each.row.calls for each in reads}),
        op=commonest.row.op,
        saves={READING: 1.0},
    )


def _only_at_the_end(step: Step) -> bool:
    """Reading the loss or the result once all is done holds nothing up."""
    first = next(position for position, each in enumerate(step.work) if each.reads_a_value)
    is_repeated = step.work[first].row.calls > max(
        len(step.report.device_time.steps) if step.report.device_time else 0, 1
    )
    return not is_repeated and not any(each.row.macs or each.row.phase == "optimizer" for each in step.work[first:])
