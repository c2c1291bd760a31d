"""Makes a report of a Chrome trace that torch.profiler recorded. Needs no torch."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from operator import attrgetter

from flopwatch.errors import InputError, UncountedError, UncountedWarning
from flopwatch.files import PathLike, check_writable
from flopwatch.hardware.lookup import find_rated
from flopwatch.importers.trace import notes
from flopwatch.importers.trace.annotate import annotation, write_annotated
from flopwatch.importers.trace.arguments import NO_SHAPES
from flopwatch.importers.trace.calls import TimelineCalls, TracedCall
from flopwatch.importers.trace.collectives import Collectives, grouped, recorded
from flopwatch.importers.trace.device import Steps, device_time
from flopwatch.importers.trace.file import MAX_GB, TraceFile
from flopwatch.importers.trace.host import Stretch
from flopwatch.importers.trace.layout import Entry
from flopwatch.importers.trace.old_convolutions import add_results
from flopwatch.importers.trace.timeline import BadEventError, Event, Timeline
from flopwatch.progress import Progress
from flopwatch.render import units
from flopwatch.report.device_time import COMMUNICATION
from flopwatch.report.records import Hardware, Run, Timing
from flopwatch.report.report import Report
from flopwatch.rules.tally import Tally, estimated_in

__all__ = ["read_trace"]

_NAMED_OPERATORS = 8
_ROOTS_AT_ONCE = 20_000


def read_trace(
    path: PathLike,
    *,
    step: int | None = None,
    annotate: PathLike | None = None,
    strict: bool = False,
    max_gb: float = MAX_GB,
) -> Report:
    """The report of a trace file: of all of it, or of the ProfilerStep with the number `step`.

    `annotate` names a file that gets the trace with each operator's FLOPs and FLOP/s. `strict` raises if anything is
    uncounted, where otherwise there is one warning. `max_gb` limits the trace's size after decompression.
    """
    reader = TraceReader(path, step, max_gb, annotate)
    report = reader.report
    if report.uncounted and strict:
        raise UncountedError(left_out(report.uncounted_reasons))
    reader.write_annotated()
    if report.uncounted:
        warnings.warn(left_out(report.uncounted_reasons), UncountedWarning, stacklevel=2)
    return report


class TraceReader:
    """One trace, read and priced. It neither warns nor writes until it is asked to."""

    def __init__(
        self, path: PathLike, step: int | None, max_gb: float, annotate: PathLike | None, quiet: bool = False
    ) -> None:
        if not isinstance(max_gb, int | float) or not max_gb > 0:
            raise InputError(f"The size limit must be a number of gigabytes above 0, not {max_gb!r}.")
        if annotate is not None:
            check_writable(annotate)
        self._annotate = annotate
        self._annotations: dict[int, bytes] = {}
        self._progress = Progress(threading.TIMEOUT_MAX) if quiet else Progress()
        with self._progress:
            self._trace = TraceFile(path, max_gb, self._progress)
            timeline = self._timeline()
            if step is not None and step not in timeline.steps:
                raise InputError(f"{self._trace.name} has no ProfilerStep#{step}. {_steps_in(timeline)}")
            self.report = self._count(timeline, step)

    def write_annotated(self) -> None:
        if self._annotate is not None:
            with self._progress:
                write_annotated(self._trace, self._annotations, self._annotate)

    def _timeline(self) -> Timeline:
        timeline = Timeline(keeps_positions=self._annotate is not None)
        try:
            for entries in self._trace.batches(Entry, "Reading the trace, MB"):
                timeline.add(entries)
        except BadEventError as error:
            raise self._trace.bad_event(*error.args) from None
        if not timeline.has_operators and not timeline.kernels:
            raise InputError(
                f"{self._trace.name} is not a trace of PyTorch operators or of a GPU's kernels: it holds none. "
                "Record one with torch.profiler.profile, with ProfilerActivity.CPU among the activities and "
                "record_shapes=True."
            )
        return timeline

    def _count(self, timeline: Timeline, step: int | None) -> Report:
        steps, roots = Steps(timeline.steps), timeline.nest()
        if timeline.lacks_scalars:
            add_results(roots)
        collectives = Collectives(steps, self._trace.metadata.distributed_info)
        window = None if step is None else timeline.steps[step]
        calls = TimelineCalls(timeline, window, None if self._annotate is None else self._note, collectives)
        for done in range(0, len(roots), _ROOTS_AT_ONCE):
            self._progress.update("Counting events", done, len(roots))
            calls.count(roots[done : done + _ROOTS_AT_ONCE])
        _add_collectives_without_rows(collectives, timeline)
        self.rank, self.world_size = collectives.rank, collectives.world_size
        loading = timeline.host.loading(window)
        self.loading_seconds = sum(end - start for start, end, _ in loading) / 1e9
        self.host_seconds = (_length(timeline, roots, loading) if window is None else window[1] - window[0]) / 1e9
        self.collective_calls = [each for each in collectives.calls if step in (None, each.step)]

        rows = tuple(calls.tally.rows())
        hardware, device_note = self._hardware({kernel.stream[0] for kernel in timeline.kernels})
        working = {steps.at(root.start) for root in roots} | {steps.at(kernel.issued) for kernel in timeline.kernels}
        said = (
            notes.on_steps([number for number in timeline.steps if number in working], step),
            *notes.on_kernels(timeline, rows, step),
            *([] if timeline.kernels else notes.on_waits(self.loading_seconds, self.collective_calls)),
            notes.on_rank(self.rank, self.world_size),
            device_note,
            notes.on_shared_modules(list(calls.places.shared)),
            notes.on_what_is_missing(timeline),
        )
        timing = Timing(method=_method(timeline, self.host_seconds, step), repeats=(calls.nanoseconds / 1e9,))
        if not timeline.kernels:  # A device's time has its own account of the waits.
            between = max(self.host_seconds - timing.repeats[0], 0.0)
            timing = replace(timing, between_steps=between, data_wait=self.loading_seconds or None)
        return Report(
            rows=rows,
            modules=Tally.modules(calls.places.records(), rows),
            # With no `device`, the roofline never takes the peaks of the machine that reads the trace.
            run=Run(
                model=os.path.basename(self._trace.name),
                tf32=tuple(sorted(calls.tf32)),
                notes=tuple(filter(None, said)),
                estimated=estimated_in(rows),
            ),
            timing=timing,
            hardware=hardware,
            device_time=device_time(timeline.kernels, steps, timeline.host, step),
            collectives=grouped(self.collective_calls),
        )

    def _note(self, work: TracedCall) -> None:
        if (position := work.positions[0]) is not None and (figures := annotation(work)):
            self._annotations[position] = figures

    def _hardware(self, devices: set[object]) -> tuple[Hardware | None, str]:
        """A machine's GPUs are listed even where none was used, so the kernels say which count."""
        properties = self._trace.metadata.device_properties
        if not devices:
            return None, "No GPU work was recorded, so the trace names no hardware; a roofline needs --hardware."
        listed = [each for each in properties if isinstance(each, dict)] if isinstance(properties, list) else []
        used = [each for each in listed if each.get("id") in list(devices)] or listed
        names = sorted({str(each["name"]) for each in used if each.get("name")})
        hardware = find_rated(names[0]) if len(names) == 1 else None
        note = f"Recorded on {' and '.join(names) or 'a device that the trace does not name'}."
        if len(devices) > 1:
            note += f" The work of {len(devices)} devices is added up, and they count as busy while any one of them is."
        return hardware, note if hardware else f"{note} Its peaks are not known; a roofline needs --hardware."


def _steps_in(timeline: Timeline) -> str:
    if not timeline.steps:
        return "Steps are marked only when the profiler has a schedule. Leave the step out."
    return f"Choose a step from {min(timeline.steps)} to {max(timeline.steps)}."


def left_out(reasons: Mapping[str, str]) -> str:
    """The message about uncounted operators. A compiled model has hundreds, so it names the first few."""
    listing = "; ".join(f"{op} ({reason})" for op, reason in islice(reasons.items(), _NAMED_OPERATORS))
    more = f", and {len(reasons) - _NAMED_OPERATORS:,} more" if len(reasons) > _NAMED_OPERATORS else ""
    if NO_SHAPES in reasons.values():
        return f"The FLOPs leave out {listing}{more}. Record the trace with record_shapes=True."
    return f"The FLOPs leave out {listing}{more}. An operator can be priced with flopwatch.rule."


def _length(timeline: Timeline, roots: Sequence[Event], loading: Sequence[Stretch]) -> int:
    """From the first event to the last, on any thread or device."""
    events = (*roots, *timeline.kernels, *timeline.cpu_collectives)
    spans = [*((start, end) for start, end, _ in loading), *timeline.steps.values()]
    spans.append((min(map(attrgetter("start"), events)), max(map(attrgetter("end"), events))))
    return max(end for _, end in spans) - min(start for start, _ in spans)


def _method(timeline: Timeline, host_seconds: float, step: int | None) -> str:
    what = "The sum of the GPU's kernels and copies" if timeline.kernels else "The sum of the CPU's events"
    span = f"{'trace' if step is None else 'step'} spans {units.seconds(host_seconds)}"
    return f"{what}, as torch.profiler timed them. On the host's clock, the {span}."


def _add_collectives_without_rows(collectives: Collectives, timeline: Timeline) -> None:
    """Those that were issued before the recording began, or else those that gloo's own threads ran."""
    sending = [kernel for kernel in timeline.kernels if kernel.name.kind == COMMUNICATION]
    for kernel in sending:
        if kernel.issued is None:
            collectives.add(recorded((), kernel), None, kernel.end - kernel.start)
    for event in () if sending else timeline.cpu_collectives:
        collectives.add(recorded([event.label], None), event.start, event.end - event.start)
