"""A layout as the settings of torchtitan and of Megatron-LM. Needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from flopwatch.render.document import Section

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.training import Forecast

LAUNCHERS: dict[str, str] = {}


def launch_section(framework: str, forecasts: Sequence[Forecast]) -> Section:
    raise KeyError(framework)
