"""A plan for training as a page: each layout's speed against its memory, and then the figures. Needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flopwatch.planning.forecasts.training.views import speed_of, title_of, varied
from flopwatch.planning.forecasts.views import around_plots
from flopwatch.render import units
from flopwatch.render.html import plots_page
from flopwatch.render.html.axes import value_axis
from flopwatch.render.html.plots import Dot, Line, Plot

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.training.forecast import Forecast
    from flopwatch.planning.forecasts.training.plan import Plan

_MOST_DOTS = 300
_KINDS = {"No tensor parallelism or pipeline": 0, "Tensor parallelism": 1, "A pipeline": 2, "Both": 3}


def page_of(plan: Plan, top: int) -> str:
    lead, others = around_plots(plan.sections(top))
    shown = [plan.closest] if plan.closest is not None else varied(plan, _MOST_DOTS)
    return plots_page(
        title_of(plan.setup), lead, {"layouts": ("Speed against memory", _plot(shown, len(plan)))}, others
    )


def _kind(forecast: Forecast) -> str:
    layout = forecast.layout
    return [*_KINDS][(layout.tp > 1) + 2 * (layout.pp > 1)]


def _plot(forecasts: Sequence[Forecast], fitting: int) -> Plot:
    best = forecasts[0]
    limit, counted = best.setup.fits_up_to, speed_of(best)[1]
    dots = [
        Dot(
            each.peak_bytes,
            speed_of(each)[0],
            _KINDS[_kind(each)],
            str(each.layout),
            f"{units.count(speed_of(each)[0])} {counted}/s, MFU {units.share(each.mfu, 1)}, "
            f"{units.size(each.peak_bytes)}: {each.verdict}",
            radius=7 if each is best else 3.5,
        )
        for each in forecasts
    ]
    # Only the ends are given, so both axes start at zero however far the layouts spread.
    across = value_axis("Allocated on the worst rank", [0, limit, *(dot.x for dot in dots)], units.size, is_binary=True)
    up = value_axis(f"{counted.capitalize()} a second, forecast", [0, dots[0].y], units.count)
    line = Line([(limit, up.low), (limit, up.high)], None, f"Fits up to {units.size(limit)}", dashed=True)
    kinds = set(map(_kind, forecasts))
    legend = [(name, series) for name, series in _KINDS.items() if name in kinds]
    hint = "Point at a dot, or use the arrow keys." + " The large one is the fastest." * (len(dots) > 1)
    hint += f" These are {len(dots):,} of the {fitting:,} layouts that fit." * (len(dots) < fitting)
    return Plot(x=across, y=up, lines=[line], dots=dots, legend=legend, hint=hint)
