"""What a plan is, for training and for serving: the forecasts that fit, in order. Needs no torch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, overload

from flopwatch.hardware.cluster import Cluster
from flopwatch.planning.forecasts.views import Shown

_Forecast = TypeVar("_Forecast")


@dataclass(frozen=True, kw_only=True, repr=False)
class Ranking(Shown, Sequence[_Forecast]):
    forecasts: tuple[_Forecast, ...]
    flags: tuple[str, ...] = ()
    """Those that fixed a part of the layout."""
    closest: _Forecast | None = None
    """Where nothing fits: the layout that needs least memory."""
    smallest_cluster: int | None = None
    """Where nothing fits: the fewest such GPUs on which something would. None if more would not help."""

    @abstractmethod
    def _job(self) -> tuple[str, Cluster]:
        """The target, and where it runs."""

    @overload
    def __getitem__(self, index: int) -> _Forecast: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[_Forecast]: ...
    def __getitem__(self, index: int | slice) -> _Forecast | Sequence[_Forecast]:
        if not self.forecasts and not isinstance(index, slice):
            target, cluster = self._job()
            cure = f" It needs {self.smallest_cluster:,} such GPUs." if self.smallest_cluster else ""
            raise IndexError(f"No layout of {target} fits on {cluster}.{cure} Print the plan to see why.")
        return self.forecasts[index]

    def __len__(self) -> int:
        return len(self.forecasts)
