"""Plots as plain data, which `assets/plot.js` draws at the reader's width. A report has two: roofline and memory.

A page puts `dataclasses.asdict(plot)` under a name in its data's "plots", and has `<div class="plot" data-plot=name>`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from flopwatch.hardware.dtypes import peak_for
from flopwatch.hardware.roofline import Limit, Place, Roofline, row_peak_name
from flopwatch.hardware.room import Room
from flopwatch.render import units
from flopwatch.render.document import printable
from flopwatch.render.html.axes import Axis, log_axis, trimmed
from flopwatch.render.memory import PART_NAMES
from flopwatch.report.call import PHASES
from flopwatch.report.records import OVERHEAD, PARTS, Memory, Part

BOUND_SERIES = {"compute": 0, "memory": 1, "communication": 3, "overhead": 4, "unknown": 5}
PART_SERIES: dict[Part, int] = dict(zip(PARTS, (0, 1, 2, 6, 3, 5, 7, 8, 4), strict=True))

# Of the peak. A device's limit above this would flatten the curve.
_HIGHEST_LIMIT = 4

_MOST_DOTS = 300
# Of the longest place's time. Shorter ones would stretch the axes over decades that do not matter.
_SMALLEST_DOT = 0.002
_GREY = 4


@dataclass(frozen=True)
class Line:
    points: Sequence[tuple[float, float]]
    series: int | None
    """A colour of the theme, from 0 to 8. 4 is grey, and None draws a limit."""
    label: str = ""
    dashed: bool = False
    filled: bool = False


@dataclass(frozen=True)
class Band:
    """Lies on top of the bands before it."""

    heights: Sequence[float]
    """At x = 0, 1, 2 and so on."""
    series: int


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    series: int
    name: str
    text: str
    """Shown with the name when the dot is pointed at, or reached by the arrow keys."""
    radius: float = 4


@dataclass(frozen=True, kw_only=True)
class Plot:
    x: Axis
    y: Axis
    bands: Sequence[Band] = ()
    lines: Sequence[Line] = ()
    dots: Sequence[Dot] = ()
    legend: Sequence[tuple[str, int]] = ()
    hint: str = ""
    height: int = 340


def roofline_plot(roofline: Roofline) -> Plot | None:
    """The places that take longest. Where nothing was timed, each lies on the roof that it could reach."""
    is_timed = roofline.total.seconds is not None

    def duration(limit: Limit) -> float:
        if is_timed:
            return limit.priced_seconds or 0.0
        return 0.0 if limit.bound == "unknown" else limit.least_seconds

    places = [place for place in roofline.merged_places() if place.limit.intensity and duration(place.limit)]
    places.sort(key=lambda place: duration(place.limit), reverse=True)
    peaks = _peaks_in_use(roofline)
    if not places or not peaks:
        return None
    longest = duration(places[0].limit)
    drawn = [place for place in places[:_MOST_DOTS] if duration(place.limit) >= _SMALLEST_DOT * longest]
    dots = [_dot(place, duration(place.limit), longest) for place in drawn]

    bandwidth = roofline.hardware.bandwidth
    ridges = [peak / bandwidth for peak in peaks]
    x = log_axis("FLOPs per byte", [*(dot.x for dot in dots), min(ridges) / 3, max(ridges) * 3], _plain)
    rates = [*(dot.y for dot in dots), *peaks]
    y = log_axis("Achieved rate" if is_timed else "Best possible rate", rates, trimmed(units.flop_rate))
    foot = max(x.low, y.low / bandwidth)
    lines = [Line([(foot, foot * bandwidth), (max(ridges), max(peaks)), (x.high, max(peaks))], _GREY, filled=True)]
    for peak, names in peaks.items():
        label = f"{', '.join(names)}: {units.flop_rate(peak)}"
        lines.append(Line([(peak / bandwidth, peak), (x.high, peak)], _GREY, label, dashed=True))

    shown = "" if drawn == places else f" These are the longest {len(drawn)} of {len(places):,}."
    left_out = _left_out(roofline, places[len(drawn) :])
    used = {dot.series for dot in dots}
    return Plot(
        x=x,
        y=y,
        lines=lines,
        dots=dots,
        legend=[(bound_words(bound), series) for bound, series in BOUND_SERIES.items() if series in used],
        hint=f"A dot is an operator in one module and phase, and its area is its {'' if is_timed else 'least '}time."
        f"{shown}{left_out} Point at one, or step through them with the left and right keys.",
    )


def _left_out(roofline: Roofline, too_short: Sequence[Place]) -> str:
    """A sentence on the measured time that has no dot, or else on the calls that have none."""
    total = roofline.total
    if not total.seconds:
        return f" Not drawn: {units.plural(total.uncounted_calls, 'uncounted call')}." if total.uncounted_calls else ""
    no_flops = [place for place in roofline.merged_places() if not place.limit.intensity]
    parts = {
        "unpriced work": total.unpriced_seconds,
        "communication or copies with the host": total.communication_seconds,
        "work without FLOPs": _priced_seconds(place for place in no_flops if place.op != OVERHEAD),
        "overhead": _priced_seconds(place for place in no_flops if place.op == OVERHEAD),
        "shorter places": _priced_seconds(too_short),
    }
    said = [f"{name} ({units.share(seconds, total.seconds)})" for name, seconds in parts.items() if seconds]
    return f" Not drawn, by share of the {units.seconds(total.seconds)} measured: {', '.join(said)}." if said else ""


def _priced_seconds(places: Iterable[Place]) -> float:
    return sum(place.limit.priced_seconds or 0.0 for place in places)


def memory_plot(memory: Memory, room: Room | None = None) -> Plot | None:
    """The parts on top of each other, with a dot on the peak. A report saved without parts is coloured by phase."""
    phases, sizes = [phase for phase, _ in memory.curve], [size for _, size in memory.curve]
    if len(sizes) < 2 or not any(sizes):
        return None
    top, end = max(sizes), len(sizes) - 1
    top_phase = phases[sizes.index(top)]
    parts = [part for part in PARTS if part in memory.curve_by_part]
    lines = [] if parts else _phase_lines(memory)
    legend = [(PART_NAMES[part], PART_SERIES[part]) for part in parts] or [
        (phase, series) for series, phase in enumerate(PHASES) if phase in phases
    ]

    highest, hint = top, f"The peak, {units.size(top)}, comes in the {top_phase} phase."
    if room is not None and (usable := room.usable_bytes) <= _HIGHEST_LIMIT * top:
        lines.append(
            Line([(0, float(usable)), (end, float(usable))], None, f"Usable: {units.size(usable)}", dashed=True)
        )
        highest = max(top, math.ceil(1.05 * usable))  # With room for the label.
    elif room is not None:
        hint += f" The device's usable {units.size(room.usable_bytes)} lie far above the plot."
    step = 2 ** max(math.ceil(math.log2(highest / 6)), 0)
    ticks = [(float(size), units.size(size)) for size in range(0, highest + 1, step)]
    starts = sorted((float(phases.index(phase)), phase) for phase in set(phases) - {"recompute"})
    return Plot(
        x=Axis("The step, in program order", 0, end, starts),
        y=Axis("Live tensors", 0, 1.03 * highest, ticks),
        bands=[Band(memory.curve_by_part[part], PART_SERIES[part]) for part in parts],
        lines=lines,
        dots=[Dot(sizes.index(top), float(top), _GREY, "Peak", f"{top:,} bytes", radius=5)],
        legend=legend,
        hint=hint,
        height=300,
    )


def _phase_lines(memory: Memory) -> list[Line]:
    lines, curve = [], memory.curve
    for phase, stretch in groupby(range(len(curve)), key=lambda position: curve[position][0]):
        positions = list(stretch)
        joined = range(max(positions[0] - 1, 0), positions[-1] + 1)
        lines.append(Line([(each, float(curve[each][1])) for each in joined], PHASES.index(phase), filled=True))
    return lines


def bound_words(bound: str) -> str:
    return f"{bound}-bound" if bound in ("compute", "memory") else bound


def _peaks_in_use(roofline: Roofline) -> dict[float, list[str]]:
    """The roofs that the contractions meet, or else the other arithmetic, each with the dtypes that share it."""
    report = roofline.report
    rows = [row for row in report.rows if row.macs] or [row for row in report.rows if row.flops]
    peaks: dict[float, list[str]] = {}
    for name in sorted({row_peak_name(row, report.run) for row in rows}):
        rated_as = "float32" if name == "tf32" and name not in roofline.hardware.peak_flops else name
        if (peak := peak_for(roofline.hardware, name)) and rated_as not in peaks.setdefault(peak, []):
            peaks[peak].append(rated_as)
    return peaks


def _dot(place: Place, duration: float, longest: float) -> Dot:
    limit = place.limit
    rate = limit.flops / duration
    words = [bound_words(limit.bound), f"{units.number(limit.intensity or 0)} FLOPs per byte", units.flop_rate(rate)]
    if limit.seconds is not None:
        words.append(f"took {units.seconds(duration)}")
    words.append(f"needs at least {units.seconds(limit.least_seconds)}")
    name = printable(" ".join(filter(None, [place.module, place.op, place.phase])))
    radius = round(max(12 * math.sqrt(duration / longest), 3), 1)
    return Dot(limit.intensity or 0, rate, BOUND_SERIES[limit.bound], name, " · ".join(words), radius)


def _plain(value: float) -> str:
    return f"{value:,}" if value >= 1 else f"{value:g}"
