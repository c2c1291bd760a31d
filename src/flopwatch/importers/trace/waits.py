"""Who waits for whom in collectives.

The clocks of two hosts do not agree, so only durations are compared. The ranks of a collective end together, so the one
whose call is shortest came last, and each other one waited for as long as its call is longer.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from flopwatch.importers.trace.collectives import CollectiveCall
from flopwatch.render import units
from flopwatch.report import device_time as idle
from flopwatch.report.ranks import RankRow
from flopwatch.report.report import Report

# An unknown one may be a send.
_UNPAIRED = ("send", "receive", "send and receive", "unknown")
# A rank that only gives may leave before the others arrive, so the shortest call need not be the last.
_ROOTED = ("broadcast", "scatter", "reduce", "gather")

_LEAST_MARGIN = 0.01
_NOTABLE = 0.05
"""Both of the span."""
_NEAR_TIE = 0.1
_CAUSE = 0.25
"""Both of the straggler's margin."""
_FEW_COLLECTIVES = 10
_NAMED_RANKS = 6

_IDLE_WHEN = {
    idle.LAUNCHING: "while the host launches kernels too slowly to keep it busy",
    idle.HOST_WORK: "while the host does other work and launches nothing",
    idle.LOADING: "while the host loads data",
    idle.COMPILING: "while the host is in torch.compile",
    idle.SYNCHRONISING: "while the host is in a call that waits for the device",
    idle.AFTER_SYNC: "after the host has waited for the device, until its next launch",
    idle.COPYING: "while the host starts copies",
    idle.ALLOCATING: "while the host allocates or frees device memory",
    idle.SLOW_LAUNCH: "in slow launches, as when a kernel is first used",
    idle.QUEUED: "between kernels that were already launched, so the host is not the cause",
    idle.LONG_QUEUED: "with its next kernel launched long before, so it may have run work that the trace lacks",
    idle.NOT_RECORDED: "before kernels whose launches the trace lacks",
}


_Series = list[list[CollectiveCall]]
"""For each member of a group, its calls in order."""


@dataclass
class Waits:
    """Of one rank. Times are in nanoseconds."""

    matched: int = 0
    matched_time: int = 0
    waited: int = 0
    came_last: int = 0
    assumed: int = 0
    """The matched calls whose group the trace does not name."""
    waited_by_step: Counter[int | None] = field(default_factory=Counter)


def waits_by_rank(calls: Mapping[int, Sequence[CollectiveCall]]) -> dict[int, Waits]:
    groups: dict[tuple[str, int | None], dict[int, list[CollectiveCall]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in calls.items():
        for call in own:
            if call.kind not in _UNPAIRED:
                groups[call.group, call.group_size][rank].append(call)
    waits = {rank: Waits() for rank in calls}
    for (_, size), members in groups.items():
        # With more members than its size, it is several groups that the traces do not tell apart.
        if 1 < len(members) <= (size or len(members)):
            for together in _matched(list(members.values())):
                _add(together, [waits[rank] for rank in members])
    return waits


def _matched(members: _Series) -> Iterator[tuple[CollectiveCall, ...]]:
    """The collectives that all of a group's members have. One that lacked some would seem to have waited less."""
    steps: dict[int | None, dict[str, _Series]] = defaultdict(lambda: defaultdict(lambda: [[] for _ in members]))
    for index, own in enumerate(members):
        for call in own:
            steps[call.step][call.kind][index].append(call)
    for kinds in steps.values():
        # Each rank has its own payload in an all-to-all. Order alone pairs those only where no call is missing.
        is_whole = all(_agree(series, by_payload=kind != "all-to-all") for kind, series in kinds.items())
        for series in kinds.values():
            if is_whole or _agree(series) or _agree(series := _of_shared_payloads(series)):
                yield from zip(*series, strict=True)


def _agree(series: _Series, by_payload: bool = True) -> bool:
    if len(set(map(len, series))) > 1:
        return False
    payloads = ({call.payload_bytes for call in together} - {None} for together in zip(*series, strict=True))
    return not by_payload or all(len(each) <= 1 for each in payloads)


def _of_shared_payloads(series: _Series) -> _Series:
    """The calls whose payload every rank has equally often."""
    counts = [Counter(call.payload_bytes for call in own) for own in series]
    shared = {payload for payload, count in counts[0].items() if all(each[payload] == count for each in counts)}
    return [[call for call in own if call.payload_bytes in shared] for own in series]


def _add(together: Sequence[CollectiveCall], waits: Sequence[Waits]) -> None:
    times = [call.nanoseconds for call in together]
    shortest = min(times)
    if not shortest:  # A recording ended before its kernel ran.
        return
    has_last = together[0].kind not in _ROOTED and max(times) > shortest
    for call, own in zip(together, waits, strict=True):
        own.matched += 1
        own.matched_time += call.nanoseconds
        own.waited += call.nanoseconds - shortest
        own.waited_by_step[call.step] += call.nanoseconds - shortest
        own.came_last += has_last and call.nanoseconds == shortest
        own.assumed += call.is_group_assumed or (not call.group and call.group_size != len(together))


def verdict(
    rows: Sequence[RankRow], reports: Mapping[int, Report], waits: Mapping[int, Waits], is_whole_job: bool
) -> tuple[int | None, str]:
    """The straggler, and the sentences that say so.

    It is the rank that waited least. That holds across groups too: a rank that it delays in one has waited there.
    """
    waited = {row.rank: row.waited for row in rows if row.waited is not None}
    if len(waited) < 2:
        return None, f"No straggler can be named: {_why_nothing_matched(rows)}."
    late, *others = sorted((row for row in rows if row.rank in waited), key=lambda row: waited[row.rank])
    least, usual = waited[late.rank], median(waited[row.rank] for row in others)
    span = median(row.span or row.host_span for row in (late, *others))
    margin, noise = usual - least, _LEAST_MARGIN * span
    among = "" if is_whole_job else f" among these {len(waited):,} ranks"
    if len(waited) < len(rows):
        among = f" among the {len(waited):,} ranks whose collectives match"

    # Any of the time that could not be matched may have been waiting, and would then turn the order.
    unmatched = [row.unmatched_seconds for row in (late, *others)]
    if margin <= noise and max(unmatched) - min(unmatched) <= noise:
        if least >= _NOTABLE * span:
            return None, (
                f"No single straggler{among}: the ranks take turns to be late, and each waits for the others for "
                f"{units.seconds(least)} or more, {units.share(least, span)} of the span."
            )
        reason = f"their waits differ by no more than {_LEAST_MARGIN:.0%} of the span"
        if (extra := waited[others[-1].rank] - least) > noise:
            reason = f"most wait about equally long, though rank {others[-1].rank} waited {units.seconds(extra)} longer"
        return None, f"No straggler{among}: {reason}."
    if min(margin, margin + median(unmatched[1:]) - unmatched[0]) <= noise:
        return None, (
            f"No straggler can be named{among}: too much of the difference between their times is in communication "
            "that could not be matched."
        )

    last = f", and it came last in {late.came_last:,} of {units.plural(late.matched, 'collective')}"
    sentences = [
        f"The straggler{among} is rank {late.rank}: the other{'s' * (len(others) > 1)} waited "
        f"{units.seconds(margin)} longer{' (median)' * (len(others) > 1)}{last * bool(late.came_last)}.",
        _cause(late, others, reports, margin),
        _one_step(late.rank, {rank: waits[rank] for rank in waited}, margin, noise)
        or _doubt(late.matched, least, margin, span),
    ]
    if near := [row.rank for row in others if waited[row.rank] - least <= _NEAR_TIE * margin]:
        sentences.append(f"Nearly as late: {named_ranks(near)}.")
    if not is_whole_job:
        sentences.append("A rank that was not read may be later still.")
    return late.rank, " ".join(filter(None, sentences))


def _one_step(late: int, waits: Mapping[int, Waits], margin: float, noise: float) -> str:
    """A stall that happened once is another fault than a rank that is always slow."""

    def lead(rank: int, waited: Mapping[int, int]) -> float:
        return (median(time for other, time in waited.items() if other != rank) - waited[rank]) / 1e9

    steps = [step for step in waits[late].waited_by_step if step is not None]
    # Where the ranks take turns, any of its late steps would seem to be the one.
    if len(steps) < 2 or waits[late].waited / 1e9 > margin:
        return ""
    worst = max(steps, key=lambda step: lead(late, {rank: own.waited_by_step[step] for rank, own in waits.items()}))
    rest = {rank: own.waited - own.waited_by_step[worst] for rank, own in waits.items()}
    if lead(late, rest) > _NEAR_TIE * margin:
        return ""
    text = f"That comes from one step of {len(steps):,}, ProfilerStep#{worst}."
    usual = min(rest, key=rest.__getitem__)
    if usual != late and (by := lead(usual, rest)) > noise:
        text += f" In the rest, rank {usual} is the latest, by {units.seconds(by)}."
    return text


def _doubt(collectives: int, own_wait: float, margin: float, span: float) -> str:
    """The straggler's own wait shows how much the ranks' order varies."""
    if collectives < _FEW_COLLECTIVES and (margin < _NOTABLE * span or own_wait > _CAUSE * margin):
        return (
            f"The evidence is thin: {units.share(margin, span)} of the span, over "
            f"{units.plural(collectives, 'collective')}, may be chance. Record more steps."
        )
    if own_wait > max(margin, _NOTABLE * span):
        return (
            f"More is lost because the ranks take turns to be late: even this one waited {units.seconds(own_wait)}, "
            f"{units.share(own_wait, span)} of the span."
        )
    return ""


def named_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - _NAMED_RANKS:,} more" if len(ranks) > _NAMED_RANKS else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, sorted(ranks)[:_NAMED_RANKS]))}{more}"


def _why_nothing_matched(rows: Sequence[RankRow]) -> str:
    if len(rows) < 2:
        return "that takes the traces of two ranks or more"
    if not any(row.in_collectives for row in rows):
        return "the traces hold no collectives. If they are of separate runs, compare two with `flopwatch diff`"
    return "no collective could be matched across the ranks. The traces may be of different steps or jobs"


def _cause(late: RankRow, others: Sequence[RankRow], reports: Mapping[int, Report], margin: float) -> str:
    own = reports[late.rank].device_time
    rest = [time for row in others if (time := reports[row.rank].device_time)]
    if own is None or not rest:
        loading = late.loading - median(row.loading for row in others)
        if loading >= _CAUSE * margin:
            return f"It spends {units.seconds(loading)} longer loading data."
        return "No DataLoader accounts for that."

    def beyond(name: str) -> float:
        return float(getattr(own, name) - median(getattr(time, name) for time in rest))

    causes = {
        f"computes {units.seconds(beyond('compute'))} longer": beyond("compute"),
        f"copies {units.seconds(beyond('exposed_copies'))} longer": beyond("exposed_copies"),
    }
    host = {
        cause: seconds - median(time.idle_by_cause.get(cause, 0.0) for time in rest)
        for cause, seconds in own.idle_by_cause.items()
    }
    most = max(host, key=host.__getitem__, default="")
    doing = ""
    if most in _IDLE_WHEN:
        doing = f", {'mostly' if host[most] > beyond('idle') / 2 else 'partly'} {_IDLE_WHEN[most]}"
    causes[f"is idle {units.seconds(beyond('idle'))} longer{doing}"] = beyond("idle")
    found = [text for text, seconds in causes.items() if seconds >= _CAUSE * margin]
    return f"Its device {' and '.join(found)}." if found else ""
