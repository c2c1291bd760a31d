"""What all forecasts share when they are printed or saved, for training and for serving. Needs no torch."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from flopwatch.errors import InputError
from flopwatch.files import PathLike, format_of, write_text
from flopwatch.hardware.cluster import MOST_GPUS, Cluster
from flopwatch.planning.forecasts.checked import Errors
from flopwatch.render import units
from flopwatch.render.document import Block, Fact, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS, csv_text
from flopwatch.render.memory import PART_NAMES

TOP = 8
"""The rows of a table, where no number is given."""

_JOB = "The job and the cluster"
_FORMATS = (".json", ".csv", ".md", ".txt", ".html")
_PART_NAMES: dict[Any, str] = {**PART_NAMES, "kv_cache": "KV cache", "buffers": "Weights and gradients in transit"}  # type: ignore[dict-item]


def check_plan_file(file: PathLike) -> str:
    return format_of(file, _FORMATS, "a plan")


class Shown(ABC):
    """Prints, shows in a notebook and saves itself. A dataclass that derives from it needs `repr=False`."""

    @abstractmethod
    def sections(self, top: int = TOP) -> list[Section]:
        """The first one's title is that of the whole."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Exact figures, as in the .json file."""

    @abstractmethod
    def _records(self) -> list[dict[str, Any]]:
        """The lines of the .csv file: at least one, all with the same keys."""

    def _page(self, top: int) -> str:
        from flopwatch.render.html import sections_page  # Jinja2 is slow to load.

        first, *others = self.sections(top)
        return sections_page(str(first.title), [first._replace(title=_JOB), *others])

    def save(self, file: PathLike, top: int = TOP) -> None:
        """As .json or .csv, with every figure exact, or as .md, .txt or .html, with `top` rows in a table."""
        extension = check_plan_file(file)
        if type(top) is not int or top < 1:
            raise InputError(f"top takes a whole number of 1 or more, not {top!r:.80}.")
        writers: dict[str, Callable[[], str]] = {
            ".json": lambda: json.dumps(self.to_dict(), indent=2) + "\n",
            ".csv": lambda: _csv(self._records()),
            ".html": lambda: self._page(top),
        }
        text = writers[extension]() if extension in writers else SECTION_FORMATS[extension](self.sections(top))
        write_text(file, text)

    def __repr__(self) -> str:
        return SECTION_FORMATS[".txt"](self.sections()).rstrip()

    def _repr_markdown_(self) -> str:
        return SECTION_FORMATS[".md"](self.sections())


def _csv(records: list[dict[str, Any]]) -> str:
    return csv_text([list(records[0]), *(record.values() for record in records)])


def caveats(errors: Errors, warnings: Iterable[str], notes: Iterable[str]) -> Section:
    """Every view of a forecast has this."""
    facts = [*(Fact("Warning", each) for each in warnings), *(Fact("Note", each) for each in notes)]
    return Section("How far to trust it", [Text(str(errors), "strong"), *([facts] if facts else [])])


def caveat_cells(errors: Errors, warnings: Iterable[str], notes: Iterable[str]) -> dict[str, str]:
    """The same, for a line of a .csv file."""
    return {"errors": str(errors), "warnings": " ".join(warnings), "notes": " ".join(notes)}


def caveat_dict(errors: Errors, warnings: Iterable[str]) -> dict[str, Any]:
    """Those of one forecast, for a .json file."""
    return {"errors": {**errors._asdict(), "text": str(errors)}, "warnings": list(warnings)}


def marked_warnings(rows: Sequence[Sequence[str]]) -> list[str]:
    """From the warnings of each row of a table: the first row's, and then those that only others have."""
    others = dict.fromkeys(text for row in rows for text in row if text not in rows[0])
    return [*rows[0], *(f"For the rows marked *: {each}" for each in others)]


def around_plots(sections: Sequence[Section]) -> tuple[Section, list[Section]]:
    """Those above a page's plots and below. The errors stand above, so that nobody takes a dot for a measurement."""
    job, *others, trust = sections
    return job._replace(title=_JOB, blocks=[*job.blocks, *trust.blocks]), others


def settings_words(settings: object, words: Mapping[str, tuple[str, str]]) -> list[str]:
    """`words` has those for a setting that is on, and for one that is off."""
    return [text for name, (on, off) in words.items() if (text := on if getattr(settings, name) else off)]


def cures(smallest_cluster: int | None, others: str, flags: Sequence[str]) -> list[Block]:
    """Where nothing fits. `others` is what else would help."""
    if smallest_cluster:
        cure = f"The smallest cluster found on which a layout fits has {smallest_cluster:,} such GPUs."
    else:
        cure = f"No cluster of up to {MOST_GPUS:,} such GPUs was found on which a layout fits."
    without = f", or without {' '.join(flags)}" if flags else ""
    return [Text(cure, "strong"), f"{'Or try' if smallest_cluster else 'Try'} it with {others}{without}."]


def memory_table(parts: Mapping[str, int]) -> Table:
    whole = sum(parts.values())
    rows = [
        (_PART_NAMES.get(part) or part.replace("_", " ").capitalize(), units.size(size), units.share(size, whole))
        for part, size in parts.items()
    ]
    return Table(("Memory", "At the peak", "Share"), rows)


def cluster_dict(cluster: Cluster) -> dict[str, Any]:
    return asdict(cluster) | {"device": cluster.device.name}
