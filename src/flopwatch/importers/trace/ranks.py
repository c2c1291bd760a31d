"""Reads the traces of a job's ranks, and settles which file is which rank's."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from flopwatch.errors import InputError, UncountedError, UncountedWarning
from flopwatch.files import PathLike
from flopwatch.importers.trace import left_out
from flopwatch.importers.trace.collectives import CollectiveCall
from flopwatch.importers.trace.file import MAX_GB
from flopwatch.importers.trace.folders import RANK_IN_NAME, Found, find_traces, in_natural_order, unpacked_bytes
from flopwatch.importers.trace.waits import Waits, named_ranks, verdict, waits_by_rank
from flopwatch.importers.trace.workers import ReadTrace, read_all
from flopwatch.render import units
from flopwatch.report.ranks import RankRow, Ranks

_STEPS_OFFERED = re.compile(r"Choose a step from ([0-9]+) to ([0-9]+)\.")
# tensorboard_trace_handler writes WORKER.TIME.pt.trace.json, once for each cycle of the profiler's schedule.
_HANDLER_NAME = re.compile(r"(.+)\.([0-9]+)\.pt\.trace\.json(\.gz)?")
_CLOCK = ("span", "compute", "exposed_communication", "idle")
_NAMED_FILES = 3
# A late start reaches all ranks through one collective of each of their groups.
_OPENING_CALLS = 3


class _Outcome(NamedTuple):
    waits: dict[int, Waits]
    rows: tuple[RankRow, ...]
    straggler: int | None
    verdict: str


def read_traces(
    paths_or_folder: PathLike | Iterable[PathLike],
    *,
    step: int | None = None,
    strict: bool = False,
    max_gb: float = MAX_GB,
) -> Ranks:
    """The report of each rank of a job, and the rank for which the others wait.

    The keywords are those of `read_trace`. A file that cannot be read is left out with a warning; `strict` raises.
    """
    ranks = read_ranks(find_traces(paths_or_folder), step, max_gb)
    reasons = {op: why for report in ranks.reports.values() for op, why in report.uncounted_reasons.items()}
    if ranks.unread:
        if strict:
            raise InputError(unread_message(ranks))
        warnings.warn(unread_message(ranks), RuntimeWarning, stacklevel=2)
    if reasons:
        if strict:
            raise UncountedError(left_out(reasons))
        warnings.warn(left_out(reasons), UncountedWarning, stacklevel=2)
    return ranks


def read_ranks(found: Found, step: int | None, max_gb: float) -> Ranks:
    """It raises only if no file can be read, or if they are not of one job."""
    results = read_all(found.files, step, max_gb)
    traces = [each for each in results.values() if isinstance(each, ReadTrace)]
    errors = {file: str(each) for file, each in results.items() if isinstance(each, InputError)}
    # With several cycles, most files lack any one step.
    elsewhere = [file for file, error in errors.items() if f" has no ProfilerStep#{step}." in error]
    if not traces:
        if len(errors) > 1 and (steps := _steps_offered(errors[file] for file in elsewhere)):
            raise InputError(f"None of the {len(errors):,} files has ProfilerStep#{step}. Choose a step from {steps}.")
        start = f"None of the {len(errors):,} files can be used. " if len(errors) > 1 else ""
        raise InputError(start + next(iter(errors.values())))
    traces, copies = _without_copies(traces)
    world_size = _world_size(traces)
    by_rank, how_numbered = _by_rank(traces, world_size)
    chosen, which_cycle = _one_cycle(by_rank)

    unread = {file: error for file, error in errors.items() if file not in elsewhere}
    is_whole_job = len(chosen) >= world_size if world_size else not unread
    outcome = _outcome(chosen, is_whole_job)
    if outcome.straggler is not None and not any(map(_steps_of, chosen.values())):
        outcome = _allowing_for_the_start(outcome, chosen, is_whole_job)
    notes = (
        _steps_note(chosen, step) if len(chosen) > 1 else "",
        which_cycle,
        how_numbered,
        _matching_note(chosen, outcome.waits),
        *(
            f"Left out, {why}: {_some(files)}."
            for why, files in (
                ("as copies of other traces", copies),
                (f"without ProfilerStep#{step}", elsewhere),
                ("as no traces", found.others),
            )
            if files
        ),
    )
    return Ranks(
        reports={rank: trace.report for rank, trace in chosen.items()},
        rows=outcome.rows,
        straggler=outcome.straggler,
        verdict=outcome.verdict,
        world_size=world_size,
        notes=tuple(filter(None, notes)),
        unread=unread,
    )


def unread_message(ranks: Ranks) -> str:
    first = next(iter(ranks.unread.values()))
    if len(ranks.unread) == 1:
        return f"One file was left out. {first}"
    return f"{len(ranks.unread):,} files were left out: {_some(list(ranks.unread))}. {first}"


def _steps_offered(errors: Iterable[str]) -> str:
    cycles = sorted({(int(found[1]), int(found[2])) for error in errors if (found := _STEPS_OFFERED.search(error))})
    listed = [f"{first} to {last}" if last > first else str(first) for first, last in cycles]
    if len(listed) > 2 * _NAMED_FILES:
        listed[_NAMED_FILES:-1] = ["..."]
    return " or ".join(filter(None, [", ".join(listed[:-1]), *listed[-1:]]))


def _some(files: Sequence[str]) -> str:
    more = f" and {len(files) - _NAMED_FILES:,} more" if len(files) > _NAMED_FILES else ""
    return ", ".join(map(os.path.basename, files[:_NAMED_FILES])) + more


def _rank_in_name(file: str) -> int | None:
    """The file's own name comes before its folder's."""
    folder, name = os.path.split(file)
    found = RANK_IN_NAME.search(name) or RANK_IN_NAME.fullmatch(os.path.basename(folder))
    return int(found[1]) if found else None


def _without_copies(traces: list[ReadTrace]) -> tuple[list[ReadTrace], list[str]]:
    """No two recordings have the same times. Of a trace and its annotated copy, the smaller is the original."""
    alike: dict[object, list[ReadTrace]] = defaultdict(list)
    for trace in traces:
        time = trace.report.device_time
        alike[trace.rank, trace.report.seconds, time and time.span, tuple(trace.calls)].append(trace)
    copies = []
    for group in alike.values():
        group.sort(key=lambda trace: (_rank_in_name(trace.file) is None, unpacked_bytes(trace.file)))
        seen: set[int | None] = set()
        for trace in group:
            named = _rank_in_name(trace.file) if trace.rank is None else None
            if seen and (named is None or named in seen):
                copies.append(trace.file)
            seen.add(named)
    return [trace for trace in traces if trace.file not in copies], copies


def _world_size(traces: Sequence[ReadTrace]) -> int | None:
    """A process that is a job of its own says nothing about the others."""
    sizes = {trace.world_size: trace.file for trace in reversed(traces) if (trace.world_size or 0) > 1}
    if len(sizes) > 1:
        (size, file), (other_size, other_file), *_ = sizes.items()
        raise _different_jobs(f"{file} is of a job of {size:,} ranks, and {other_file} of one of {other_size:,}")
    return next(iter(sizes), None)


def _different_jobs(evidence: str) -> InputError:
    return InputError(
        f"These traces are of different jobs: {evidence}. Give the files of one job, or compare two with "
        "`flopwatch diff`."
    )


def _by_rank(traces: Sequence[ReadTrace], world_size: int | None) -> tuple[dict[int, list[ReadTrace]], str]:
    """With a note, where the traces do not state their ranks."""
    stated = {trace.file: trace.rank for trace in traces if trace.rank is not None and trace.world_size != 1}
    named = {trace.file: rank for trace in traces if (rank := _rank_in_name(trace.file)) is not None}
    ranks = named | stated
    note = "" if len(stated) == len(traces) else "Where a trace does not state its rank, that is from the file's name."
    if nameless := [trace.file for trace in traces if trace.file not in ranks]:
        if stated:
            size = f" of {world_size:,}" if world_size else ""
            file, rank = next(iter(stated.items()))
            raise _different_jobs(f"{file} is of rank {rank}{size}, and {nameless[0]} is of no rank")
        workers = {trace.file: _worker_of(trace.file) for trace in traces}
        order = {worker: n for n, worker in enumerate(sorted(set(workers.values()), key=in_natural_order))}
        ranks = {file: order[worker] for file, worker in workers.items()}
        note = (
            "The traces do not state their ranks, so they are numbered in the order of their names, from "
            f"{os.path.basename(min(ranks, key=ranks.__getitem__))} as rank 0."
        ) * (len(order) > 1)
    by_rank: dict[int, list[ReadTrace]] = defaultdict(list)
    for trace in traces:
        by_rank[ranks[trace.file]].append(trace)
    return dict(sorted(by_rank.items())), note


def _worker_of(file: str) -> str:
    found = _HANDLER_NAME.fullmatch(file)
    return found[1] if found else file


def _steps_of(trace: ReadTrace) -> tuple[int, ...]:
    if trace.report.device_time is not None and trace.report.device_time.steps:
        return tuple(each.number for each in trace.report.device_time.steps)
    return tuple(sorted({call.step for call in trace.calls if call.step is not None}))


def _written_at(trace: ReadTrace) -> tuple[int, tuple[int, ...], int]:
    """Copying a folder changes its files' times, so those come last."""
    found, changed = _HANDLER_NAME.fullmatch(trace.file), 0
    with suppress(OSError):
        changed = os.stat(os.path.expanduser(trace.file)).st_mtime_ns
    return int(found[2]) if found else 0, _steps_of(trace), changed


def _one_cycle(by_rank: dict[int, list[ReadTrace]]) -> tuple[dict[int, ReadTrace], str]:
    """A trace for each rank: of the latest steps that the most ranks have."""
    traces = [trace for own in by_rank.values() for trace in own]
    if len(traces) == len(by_rank):
        return {rank: own[0] for rank, own in by_rank.items()}, ""
    holders = Counter(steps for own in by_rank.values() for steps in set(map(_steps_of, own)))
    steps = _steps_of(max(traces, key=lambda trace: (holders[_steps_of(trace)], _written_at(trace))))
    candidates = {
        rank: sorted([trace for trace in own if _steps_of(trace) == steps] or own, key=_written_at)
        for rank, own in by_rank.items()
    }
    chosen = {rank: own[-1] for rank, own in candidates.items()}
    rank, trace = next(iter(chosen.items()))
    note = (
        f"There are {len(traces):,} traces of {units.plural(len(chosen), 'rank')}, from several cycles or runs. "
        f"This is the latest{' that the ranks share' * (len(chosen) > 1)}: for rank {rank}, "
        f"{os.path.basename(trace.file)}. To pick another, use --step or name its files."
    )
    if len(set(map(len, candidates.values()))) > 1:
        note += " Some ranks have more such traces than others, so these may not have been recorded together."
    return chosen, note


def _outcome(chosen: dict[int, ReadTrace], is_whole_job: bool, skipped: int = 0) -> _Outcome:
    calls = {rank: [call for call in trace.calls if not call.is_earlier][skipped:] for rank, trace in chosen.items()}
    waits = waits_by_rank(calls)
    rows = tuple(_row(rank, trace, calls[rank], waits[rank]) for rank, trace in chosen.items())
    reports = {rank: trace.report for rank, trace in chosen.items()}
    return _Outcome(waits, rows, *verdict(rows, reports, waits, is_whole_job))


def _allowing_for_the_start(whole: _Outcome, chosen: dict[int, ReadTrace], is_whole_job: bool) -> _Outcome:
    """Without a schedule, the ranks' profilers start up as the recording begins, and some take far longer."""
    skipped = min(_OPENING_CALLS, *(row.matched // 2 for row in whole.rows if row.matched))
    later = _outcome(chosen, is_whole_job, skipped)
    if later.straggler == whole.straggler:
        return whole
    first = "first collective" if skipped == 1 else f"first {skipped} collectives"
    doubt = "which may only show whose profiler started last. Record with a schedule that has a warmup step."
    if later.straggler is not None and later.waits[later.straggler].came_last > 1:
        return later._replace(verdict=f"{later.verdict} The waits leave out the {first}, {doubt}")
    return whole._replace(verdict=f"{whole.verdict} That rests on the {first}, {doubt}")


def _row(rank: int, trace: ReadTrace, compared: Sequence[CollectiveCall], waits: Waits) -> RankRow:
    time = trace.report.device_time
    return RankRow(
        rank=rank,
        file=trace.file,
        **({} if time is None else {name: getattr(time, name) for name in _CLOCK}),
        host_span=trace.host_seconds,
        loading=trace.loading_seconds,
        in_collectives=sum(call.nanoseconds for call in trace.calls) / 1e9,
        matched=waits.matched,
        unmatched_seconds=(sum(call.nanoseconds for call in compared) - waits.matched_time) / 1e9,
        waited=waits.waited / 1e9 if waits.matched else None,
        came_last=waits.came_last,
    )


def _steps_note(chosen: dict[int, ReadTrace], step: int | None) -> str:
    if step is not None:
        return f"The figures cover ProfilerStep#{step} alone."
    steps = {rank: _steps_of(trace) for rank, trace in chosen.items()}
    ((usual, _),) = Counter(steps.values()).most_common(1)
    note = f"The figures cover ProfilerStep#{usual[0]}{f' to #{usual[-1]}' * (len(usual) > 1)}." if usual else ""
    if odd := [rank for rank in steps if steps[rank] != usual]:
        note += f" The steps of {named_ranks(odd)} are not those of the rest. To compare one step, use --step."
    return note.strip()


def _matching_note(chosen: dict[int, ReadTrace], waits: dict[int, Waits]) -> str:
    calls, matched = sum(len(trace.calls) for trace in chosen.values()), sum(each.matched for each in waits.values())
    if not calls or len(chosen) < 2:
        return ""
    note = f"{matched:,} of the ranks' {calls:,} communication calls were matched."
    if matched < calls:
        note += (
            " Sends and receives are not, nor calls at the edges of a recording, whose partners were not read, or "
            "whose counts or payloads differ between ranks."
        )
    if any(each.assumed for each in waits.values()):
        note += " Where the traces name no process group, all ranks are taken to be in one."
    return note
