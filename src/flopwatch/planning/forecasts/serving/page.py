"""A plan for serving as a page: each layout's speed against a request's, and against memory. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from flopwatch.planning.forecasts.serving.forecast import ServingForecast
from flopwatch.planning.forecasts.serving.views import title_of
from flopwatch.planning.forecasts.views import around_plots
from flopwatch.render import units
from flopwatch.render.html import plots_page
from flopwatch.render.html.axes import value_axis
from flopwatch.render.html.plots import Dot, Line, Plot

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.serving.plan import ServingPlan

_COLOURS = (0, 1, 2, 3, 5, 6, 7, 8)


def page_of(plan: ServingPlan, top: int) -> str:
    lead, others = around_plots(plan.sections(top))
    curves = [each.by_batch for each in plan[: min(top, len(_COLOURS))]] if plan.closest is None else [(plan.closest,)]
    pace = _plot(curves, lambda each: 1 / each.token_seconds, "Tokens a second for one request", units.count)
    memory = _plot(curves, lambda each: each.peak_bytes, "Memory of the worst rank", units.size)
    plots = {"pace": ("The cluster's speed against a request's", pace), "layouts": ("Speed against memory", memory)}
    return plots_page(title_of(plan), lead, plots, others)


def _plot(
    curves: Sequence[Sequence[ServingForecast]],
    place: Callable[[ServingForecast], float],
    label: str,
    in_words: Callable[[float], str],
) -> Plot:
    coloured = list(zip(curves, _COLOURS, strict=False))
    dots = [
        Dot(
            place(each),
            each.tokens_per_second,
            colour,
            f"{each.layout}, batch {each.batch:,}",
            f"{units.count(each.tokens_per_second)} tokens/s, {units.seconds(each.token_seconds)} a token, the first "
            f"after {units.seconds(each.first_token_seconds)}, {units.size(each.peak_bytes)}: {each.verdict}",
            radius=3.5,
        )
        for curve, colour in coloured
        for each in curve
    ]
    return Plot(
        x=value_axis(label, [0, max(dot.x for dot in dots)], in_words, is_binary=in_words is units.size),
        y=value_axis("Tokens a second in all, forecast", [0, max(dot.y for dot in dots)], units.count),
        lines=[Line([(place(each), each.tokens_per_second) for each in curve], colour) for curve, colour in coloured],
        dots=dots,
        legend=[(str(curve[0].layout), colour) for curve, colour in coloured],
        hint="Each dot is one batch. Point at it, or use the arrow keys.",
    )
