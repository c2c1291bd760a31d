"""The sections on where a traced device's time went: the whole span, its steps, its gaps, kernels and collectives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from flopwatch.render import units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.totals import share
from flopwatch.report import device_time as causes
from flopwatch.report.device_time import COMMUNICATION, COPY, Collective, DeviceTime, KernelTime, StepTime
from flopwatch.report.report import Report

_STEPS = 12
_GAPS = 3
_KERNELS = 5
_COLLECTIVES = 8
_WIDEST_NAME = 80
_NOTABLE = 0.1
"""Of the span. The title names idle time and exposed communication from this share on."""

_MEANINGS = {
    causes.LAUNCHING: f"Python and dispatch, under {units.number(round(causes.LONGEST_LAUNCH * 1000))} ms at a time",
    causes.HOST_WORK: "longer stretches without a launch",
    causes.LOADING: "waiting for a batch",
    causes.COMPILING: "in torch.compile",
    causes.SYNCHRONISING: "in a call that waits for the device",
    causes.AFTER_SYNC: "from such a call to the next launch",
    causes.COPYING: "in a call that starts a copy",
    causes.ALLOCATING: "in the driver's malloc or free",
    causes.SLOW_LAUNCH: "as when a kernel is first used; warm up before recording",
    causes.QUEUED: "the next kernel was already queued",
    causes.LONG_QUEUED: "the device may have run work that the trace lacks",
    causes.NOT_RECORDED: "the trace lacks the next kernel's launch",
}


def overview(report: Report) -> Section | None:
    time = report.device_time
    if time is None:
        return None
    parts = [
        ("Span", time.span, "first kernel to last, by the clock"),
        ("  Busy", time.busy, "streams that overlap count once"),
        ("    Compute", time.compute, ""),
        (
            "    Exposed communication",
            time.exposed_communication,
            _in_all(time.communication, time.exposed_communication),
        ),
        ("    Exposed copies", time.exposed_copies, _in_all(time.copies, time.exposed_copies)),
        ("  Idle", time.idle, _main_cause(time)),
    ]
    rows = [
        (name, Text(units.seconds(seconds), "strong"), share(seconds, time.span), Text(remark, "faint"))
        for name, seconds, remark in parts
        if seconds or remark or "Exposed" not in name
    ]
    table = Table(("Part", "Time", "Share", "Meaning"), rows, text_columns=(0, 3))
    facts = [Fact("Unpriced", _unpriced(time))]
    if doubtful := _doubtful_idle(time):
        doubt = (
            f"For {units.seconds(doubtful)} of the idle time, a queued kernel did not start. The device may have been "
            "busy with work that the trace lacks: from before the recording, or of another process."
        )
        facts.append(Fact("Doubtful", doubt))
    if mixed := sum(each.seconds for each in time.kernels if each.kind == causes.OTHER_COMMUNICATION):
        said = f"{units.seconds(mixed)} of the compute time is in kernels whose names say that they also communicate."
        facts.append(Fact("Note", said))
    return Section(f"Device time: {_verdict(time)}", [facts, table])


def _doubtful_idle(time: DeviceTime) -> float:
    seconds = time.idle_by_cause.get(causes.LONG_QUEUED, 0.0)
    return seconds if seconds >= _NOTABLE * time.idle and seconds >= 0.01 * time.span else 0.0


def _verdict(time: DeviceTime) -> str:
    idle = "idle or unrecorded" if _doubtful_idle(time) else "idle"
    losses = {idle: time.idle, "in exposed communication": time.exposed_communication}
    ranked = sorted(losses.items(), key=lambda item: -item[1])
    said = [f"{units.share(part, time.span)} {name}" for name, part in ranked if part >= _NOTABLE * time.span > 0]
    return f"{units.seconds(time.span)}, {', '.join(said) or f'{units.share(time.busy, time.span)} busy'}"


def _main_cause(time: DeviceTime) -> str:
    said = (f"host: {cause} ({units.share(part, time.idle)})" for cause, part in time.idle_by_cause.items())
    return next(said, "")


def _in_all(seconds: float, exposed: float) -> str:
    if not seconds:
        return ""
    return f"of {units.seconds(seconds)} in all" if seconds > 1.001 * exposed else "none is hidden by compute"


def _of(part: float, whole: float) -> str:
    return f"{units.seconds(part)} of {units.seconds(whole)}"


def _unpriced(time: DeviceTime) -> str:
    if not time.unpriced:
        return "None: every compute kernel has a price." if time.compute else "None: no compute kernel ran."
    text = f"{units.share(time.unpriced, time.compute)} of the compute time: {_of(time.unpriced, time.compute)}."
    if time.priced_share:
        text += " FLOPs, rates and time lost cover only the rest."
    if time.launched_earlier:
        also = ", with communication" if time.communication else ""
        text += (
            " What was launched before the recording began has no operator, so it is in no module or phase: "
            f"{units.seconds(time.launched_earlier)} of the busy time{also}."
        )
        text += f" --step {time.steps[-1].number} leaves it out." if time.steps else ""
    return text


def steps(report: Report, top: int | None) -> Section | None:
    """A single step is shown only where it is not the whole span."""
    time = report.device_time
    if time is None or [(step.span, step.idle_before) for step in time.steps] in ([], [(time.span, 0)]):
        return None
    limit = max(top or 0, _STEPS)
    longest = sorted(time.steps, key=lambda step: step.span + step.idle_before)[-limit:]
    columns = {"Idle before": "idle_before", "Span": "span", "Busy": "busy", "Idle": "idle", "Compute": "compute"}
    if time.communication:
        columns |= {"Comm.": "communication", "Exposed": "exposed_communication"}
    rows = [_step_row(step, list(columns.values())) for step in sorted(longest, key=lambda step: step.number)]
    notes = ["A step has the kernels that it launched. Idle before: the gap that its first kernel ends."]
    if len(time.steps) > limit:
        notes.append(f"These are the longest {limit} of {len(time.steps):,}; see --top.")
    table = Table(("Step", *columns), rows, optional=("Busy",))
    return Section("Steps", [table, Text(" ".join(notes), "faint")])


def _step_row(step: StepTime, figures: Sequence[str]) -> list[Cell]:
    return [f"#{step.number}", *(units.seconds(getattr(step, name)) for name in figures)]


def idle(report: Report, top: int | None) -> Section | None:
    time = report.device_time
    if time is None or time.idle < 0.005 * time.span or not time.idle_by_cause:
        return None
    rows = [
        (cause, units.seconds(seconds), share(seconds, time.idle), Text(_MEANINGS.get(cause, ""), "faint"))
        for cause, seconds in time.idle_by_cause.items()
        if seconds >= 0.0005 * time.idle
    ]
    blocks: list[Block] = [Table(("The host", "Time", "Share", "Meaning"), rows, text_columns=(0, 3))]
    gaps = [
        (units.seconds(gap.seconds), units.seconds(gap.start), gap.cause, _tail(gap.during))
        for gap in time.gaps[: _GAPS if top is None else top]
    ]
    if gaps:
        blocks.append(Table(("Longest gaps", "Begins at", "The host", "Inside"), gaps, text_columns=(0, 2, 3)))
    if time.idle_by_cause.get(causes.LAUNCHING, 0.0) >= _NOTABLE * time.span:
        blocks.append(Text("Profiling slows the host, most with with_stack=True, so a plain run idles less.", "faint"))
    return Section(f"What the host did while the device was idle ({units.seconds(time.idle)})", blocks)


def _tail(name: str) -> str:
    """A Python function is named by its file's path, whose end says most."""
    name = name.removeprefix("autograd::engine::evaluate_function: ").partition("#_")[0]
    return name.rpartition("/")[2][:_WIDEST_NAME]


def kernels(report: Report, top: int | None) -> Section | None:
    time = report.device_time
    if time is None or not time.kernels:
        return None
    whole = sum(kernel.seconds for kernel in time.kernels)
    by_kind: dict[str, list[KernelTime]] = defaultdict(list)
    for kernel in time.kernels:
        by_kind[kernel.kind].append(kernel)
    parts = {"Unpriced": "unpriced_seconds", "Replayed": "replayed_seconds"}
    parts = {title: name for title, name in parts.items() if any(getattr(each, name) for each in time.kernels)}

    rows: list[list[Cell]] = []
    for kind, members in sorted(by_kind.items(), key=lambda item: -sum(each.seconds for each in item[1])):
        seconds = sum(each.seconds for each in members)
        shares = [_part(sum(getattr(each, name) for each in members), seconds) for name in parts.values()]
        calls = sum(each.calls for each in members)
        rows.append([kind, f"{calls:,}", units.seconds(seconds), share(seconds, whole), *shares])
    blocks: list[Block] = [Table(("Kind", "Calls", "Time", "Share", *parts), rows)]

    computing = [kernel for kernel in time.kernels if kernel.kind not in (COMMUNICATION, COPY)]
    longest = [
        (
            each.name,
            f"{each.calls:,}",
            units.seconds(each.seconds),
            share(each.seconds, whole),
        )
        for each in computing[: _KERNELS if top is None else top]
    ]
    if longest:
        blocks.append(Table(("Longest compute kernels", "Calls", "Time", "Share"), longest))
    notes = ["A kind is told from the kernel's name."]
    if whole > 1.001 * time.busy:
        notes.append(f"Kernels overlap, so these add up to {units.seconds(whole)}, more than the busy time.")
    if "Replayed" in parts:
        notes.append("Replayed: run by a graph, which records no shapes. To price those, record without graphs.")
    return Section("Kernels by kind", [*blocks, Text(" ".join(notes), "faint")])


def _part(seconds: float, whole: float) -> Cell:
    return units.share(seconds, whole) if seconds else Text(units.NOT_MEASURED, "faint")


def collectives(report: Report, top: int | None) -> Section:
    shown = report.collectives[: max(top or 0, _COLLECTIVES)]
    rows = [_collective_row(each) for each in shown]
    if rest := report.collectives[len(shown) :]:
        calls, seconds = sum(each.calls for each in rest), sum(each.seconds for each in rest)
        rows.append([f"({units.plural(len(rest), 'other')})", "", "", f"{calls:,}", units.seconds(seconds), "", ""])
    notes = [
        "Bus bandwidth is as in NCCL's benchmarks, over all calls; Best is that of the quickest. A call's time "
        "includes its wait for the slowest rank."
    ]
    if any(each.is_group_assumed for each in shown):
        notes.append("?: the trace names no group, so the whole job is assumed.")
    if any(each.payload_bytes is None for each in shown):
        notes.append("-: the trace does not record it with the collective.")
    headers = ("Kind", "Payload", "Group", "Calls", "Time", "Bus bandwidth", "Best")
    return Section("Collectives", [Table(headers, rows), Text(" ".join(notes), "faint")])


def _collective_row(each: Collective) -> list[Cell]:
    return [
        each.kind,
        units.NOT_MEASURED if each.payload_bytes is None else units.size(each.payload_bytes),
        units.NOT_MEASURED if each.group_size is None else f"{each.group_size:,}{'?' * each.is_group_assumed}",
        f"{each.calls:,}",
        units.seconds(each.seconds),
        units.byte_rate(each.bus_bandwidth),
        units.byte_rate(units.ratio(each.bus_bytes or None, each.shortest_seconds)),
    ]
