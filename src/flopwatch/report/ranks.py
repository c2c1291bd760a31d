"""The traces of one job's ranks, side by side. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass, field

from flopwatch.files import PathLike
from flopwatch.report.report import Report


@dataclass(frozen=True, kw_only=True)
class RankRow:
    """One rank's figures. The first four times are those of `Report.device_time`, and None without device events."""

    rank: int
    file: str
    span: float | None = None
    compute: float | None = None
    exposed_communication: float | None = None
    idle: float | None = None
    host_span: float = 0.0
    """The length of the trace, or of the chosen step, on the host's clock."""
    loading: float = 0.0
    """The host's time in a DataLoader."""
    in_collectives: float = 0.0
    """The times of its collectives, sends and receives, added up."""
    matched: int = 0
    """How many of those were matched with other ranks' calls."""
    unmatched_seconds: float = 0.0
    """The time of the rest. How much of it was waiting is not known."""
    waited: float | None = None
    """For other ranks, added up over the matched collectives. None if there are none."""
    came_last: int = 0
    """In how many of them it was the last to arrive, alone or with some of the others."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Ranks:
    """What `flopwatch.read_traces` returns."""

    reports: dict[int, Report]
    """By rank, in order."""
    rows: tuple[RankRow, ...]
    straggler: int | None = None
    """The rank for which the others wait. None if no rank stands out, or if the traces cannot tell."""
    verdict: str = ""
    """The same in sentences, with near ties and, where the figures show it, the cause."""
    world_size: int | None = None
    notes: tuple[str, ...] = ()
    """Which files and collectives the figures cover, and what was assumed."""
    unread: dict[str, str] = field(default_factory=dict)
    """By file, why it could not be read."""

    def save(self, path: PathLike) -> None:
        """Write the table, whole or not at all. The extension picks the format."""
        from flopwatch.render.ranks import save

        save(self, path)

    def __repr__(self) -> str:
        straggler = "none named" if self.straggler is None else f"rank {self.straggler}"
        return f"<Ranks: {len(self.rows):,} read, straggler: {straggler}>"

    def __str__(self) -> str:
        from flopwatch.render.ranks import ranks_sections
        from flopwatch.render.terminal import text_of

        return text_of(ranks_sections(self))

    def _repr_html_(self) -> str:
        from flopwatch.render.markup import html_of
        from flopwatch.render.ranks import ranks_sections

        return html_of(ranks_sections(self))
