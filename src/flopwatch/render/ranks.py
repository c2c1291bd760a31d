"""The table of a job's ranks, in sections and in files."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from typing import Any

from flopwatch.files import PathLike, format_of, write_text
from flopwatch.render import units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS, csv_text
from flopwatch.report.ranks import RankRow, Ranks
from flopwatch.report.report import Report

_FORMATS = (".json", ".csv", ".md", ".txt", ".html")
_ROWS = 16
_NAMED_UNREAD = 5
_CLOCK = {"Span": "span", "Compute": "compute", "Exposed comm.": "exposed_communication", "Idle": "idle"}
_HOST = {"Span": "host_span", "Loading data": "loading", "In collectives": "in_collectives"}


def ranks_sections(ranks: Ranks, *, top: int | None = None) -> list[Section]:
    """`top` is the number of ranks to show."""
    opening: list[Block] = [Text(ranks.verdict, "strong")]
    opening += [Text(f"Left out: {why}", "alert") for why in list(ranks.unread.values())[:_NAMED_UNREAD]]
    if len(ranks.unread) > _NAMED_UNREAD:
        opening.append(Text(f"In all, {len(ranks.unread):,} files could not be read.", "alert"))
    shown = _telling(ranks, _ROWS if top is None else max(top, 1))
    table = _table(ranks, shown)
    return [
        Section(_title(ranks), [*opening, table, *(Text(text, "faint") for text in _legend(ranks, table))]),
        Section("What this covers", [_facts(ranks)]),
    ]


def check_format(path: PathLike) -> str:
    return format_of(path, _FORMATS, "a table of ranks")


def save(ranks: Ranks, path: PathLike, *, top: int | None = None) -> None:
    """`top` shapes Markdown and text. The other formats hold every rank."""
    extension = check_format(path)
    if extension in SECTION_FORMATS:
        write_text(path, SECTION_FORMATS[extension](ranks_sections(ranks, top=top)))
    else:
        write_text(path, {".json": _json, ".csv": _csv, ".html": _page}[extension](ranks))


def _title(ranks: Ranks) -> str:
    if ranks.world_size is not None and ranks.world_size > len(ranks.rows):
        return f"{len(ranks.rows):,} of {ranks.world_size:,} ranks"
    return units.plural(len(ranks.rows), "rank")


def _telling(ranks: Ranks, top: int) -> list[RankRow]:
    """The extremes, in turns: the ranks that waited least and most, and that computed and idled longest."""

    def by(figure: Callable[[RankRow], float | None], sign: int) -> list[int]:
        return [
            row.rank for row in sorted(ranks.rows, key=lambda row: (figure(row) is None, sign * (figure(row) or 0)))
        ]

    orders = [by(lambda row: row.waited, 1), by(lambda row: row.waited, -1)]
    if any(row.span is not None for row in ranks.rows):
        orders += [by(lambda row: row.compute, -1), by(lambda row: row.idle, -1)]
    chosen = set(list(dict.fromkeys(chain.from_iterable(zip(*orders, strict=True))))[:top])
    return [row for row in ranks.rows if row.rank in chosen]


def _table(ranks: Ranks, shown: list[RankRow]) -> Table:
    columns: dict[str, Callable[[RankRow], str]] = {"Rank": lambda row: str(row.rank)}

    def time(name: str) -> Callable[[RankRow], str]:
        return lambda row: units.seconds(getattr(row, name))

    times = _CLOCK if any(row.span is not None for row in ranks.rows) else _HOST
    columns |= {header: time(name) for header, name in times.items()}
    columns["Waited"] = time("waited")
    columns["Came last"] = lambda row: f"{row.came_last:,}" if row.matched else units.NOT_MEASURED
    cells: list[list[Cell]] = [
        [Text(cell(row), "alert" if row.rank == ranks.straggler else "plain") for cell in columns.values()]
        for row in shown
    ]
    return Table(list(columns), cells, text_columns=())


def _legend(ranks: Ranks, table: Table) -> list[str]:
    lines = []
    if len(table.rows) < len(ranks.rows):
        lines.append(f"Only the ranks with extreme figures are shown. --top {len(ranks.rows)} shows all.")
    if any(row.matched for row in ranks.rows):
        lines.append("Waited: how much longer its collectives took than on the last rank to arrive.")
    return lines


def _facts(ranks: Ranks) -> list[Fact]:
    facts = [Fact("Note", note) for note in ranks.notes]
    if uncounted := {op for report in ranks.reports.values() for op in report.uncounted}:
        facts.append(
            Fact("Note", f"The reports' FLOPs leave out {units.plural(len(uncounted), 'uncounted operator')}.")
        )
    row = next((row for row in ranks.rows if row.rank == ranks.straggler), ranks.rows[0])
    return [*facts, Fact("Next", f"For the whole report of rank {row.rank}, read {row.file} alone.")]


def _least_seconds(report: Report) -> float | None:
    return report.roofline().least_seconds if report.hardware and report.flops else None


def _records(ranks: Ranks) -> list[dict[str, Any]]:
    return [
        asdict(row)
        | {"is_straggler": row.rank == ranks.straggler, "macs": report.macs, "flops": report.flops}
        | {"uncounted_calls": sum(report.uncounted.values()), "least_seconds": _least_seconds(report)}
        for row, report in zip(ranks.rows, ranks.reports.values(), strict=True)
    ]


def _json(ranks: Ranks) -> str:
    head = {name: getattr(ranks, name) for name in ("straggler", "verdict", "world_size", "notes", "unread")}
    return json.dumps({"format": "flopwatch-ranks", "version": 1, **head, "rows": _records(ranks)}, indent=2) + "\n"


def _csv(ranks: Ranks) -> str:
    records = [record | {"notes": ""} for record in _records(ranks)]
    records[0]["notes"] = " ".join([ranks.verdict, *ranks.unread.values(), *ranks.notes])
    return csv_text([records[0], *(record.values() for record in records)])


def _page(ranks: Ranks) -> str:
    from flopwatch.render.html import sections_page  # Jinja2 is slow to load.

    table, *rest = ranks_sections(ranks, top=len(ranks.rows))
    return sections_page(_title(ranks), [table._replace(title="Who waits for whom"), *rest])
