"""A device that waits for its host: for the next launch, or after the host has read a value."""

from __future__ import annotations

from collections.abc import Iterator

from flopwatch.advice.finding import Finding, name_of, place_of, short_name, time_in
from flopwatch.advice.step import LAUNCHING, READING, Step
from flopwatch.advice.work import ITEM, Work
from flopwatch.hardware.rates import rates
from flopwatch.render import units
from flopwatch.report.records import NUMPY_READ, TOLIST_READ

_GAP_IN_A_GRAPH = 1e-6
"""Seconds between two kernels of a replayed graph."""
_FEWEST_KERNELS = 8
_READS_AT_THE_END = 4
"""A step may end by reading its loss and a few more figures."""
_FOR_FIGURES = (
    "total += value.detach()",
    "Read it once, after many steps. .item(), float(), .tolist(), .cpu() and print() all wait for the device.",
)
_FOR_CONDITIONS = (
    "x = torch.where(condition, a, b)",
    "`if tensor:` reads a value. Or check once, outside the step. Transformers reads its attention_mask: pass none if "
    "nothing is padded.",
)
_FOR_SIZES = (
    "x = torch.where(mask, x, 0)",
    "The size of x[mask], nonzero() or unique() depends on values, so the host has to wait for it. A mask keeps the "
    "work on what it hides, so send tokens to experts with a sort and a grouped product.",
)


def launch_bound(step: Step) -> Iterator[Finding]:
    idle, device = step.pieces.get(LAUNCHING, 0.0), step.report.device_time
    kernels = [each for each in step.work if each.runs_a_kernel and not each.row.is_transfer]
    if not idle or (not step.is_measured and any(map(step.is_compiled, kernels))):
        return
    launches = sum(each.calls for each in device.kernels) if device else sum(each.row.calls for each in kernels)
    busy = device.compute if device else sum(each.seconds for each in kernels)
    if launches < _FEWEST_KERNELS or idle <= launches * _GAP_IN_A_GRAPH:
        return
    reads = {each: 1.0 for each in step.work if each.reads_a_value}
    is_split = bool(reads) and not _only_at_the_end(step)
    if is_split and not step.is_measured and any(_named(each)[1] is _FOR_SIZES for each in reads):
        return  # Its shapes follow from values, and no graph can replay that.
    split = f" Reading values, as {name_of(place_of(reads))} does, splits the graph." if is_split else ""
    each_launch = f"A launch is taken to cost the host {units.seconds(rates().launch_seconds)}. "
    yield Finding(
        kind="launch-bound",
        title="Launch fewer kernels, or larger ones",
        evidence=(
            f"The device waits for the next launch for {time_in(step, idle)}. Its {launches:,} kernels take "
            f"{units.seconds(busy / launches)} each, on average."
        ),
        change='model = torch.compile(model, mode="reduce-overhead")',
        remark=f"That replays the kernels as a CUDA graph, which needs steady shapes.{split} A larger batch helps too.",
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
    name, (change, remark) = _named(commonest)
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
        saves={**step.with_overhead(dict.fromkeys(reads, 1.0)), READING: 1.0},
    )


def _named(read: Work) -> tuple[str, tuple[str, str]]:
    """How a user would have written it, and its cure."""
    op = read.row.op
    if op == ITEM:
        return ("`if tensor:`", _FOR_CONDITIONS) if read.row.dtype == "bool" else (".item()", _FOR_FIGURES)
    if op in (TOLIST_READ, NUMPY_READ):
        return f"{op.removeprefix('Tensor')}()", _FOR_FIGURES
    if "copy" in op.lower() or read.row.is_transfer:
        return ".cpu()", _FOR_FIGURES
    if op == "aten::equal":
        return "torch.equal", _FOR_CONDITIONS
    return "x[mask]" if op == "aten::index" else short_name(read), _FOR_SIZES


def _only_at_the_end(step: Step) -> bool:
    """Reading the loss or the result once all is done holds nothing up."""
    report = step.report
    first = next(position for position, each in enumerate(step.work) if each.reads_a_value)
    steps = max(len(report.device_time.steps) if report.device_time else 0, 1)
    rest = step.work[first:]
    if sum(each.row.calls for each in rest if each.reads_a_value) > _READS_AT_THE_END * steps:
        return False
    in_modules = any(each.reads_a_value and each.row.module and each.row.calls > steps for each in rest)
    return not in_modules and not any(each.row.macs or each.row.phase == "optimizer" for each in rest)
