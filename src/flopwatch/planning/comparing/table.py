"""The table of a comparison, and the files that it is saved as."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from flopwatch.files import PathLike, format_of, write_text
from flopwatch.planning.comparing.caption import caption_of
from flopwatch.planning.comparing.columns import COLUMNS, FIGURES, in_one_unit
from flopwatch.planning.comparing.entry import Entry
from flopwatch.render import latex, summary, units
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text
from flopwatch.render.formats import SECTION_FORMATS, csv_text
from flopwatch.render.markup import html_of
from flopwatch.render.terminal import text_of

FORMATS = (".json", ".csv", ".md", ".txt", ".html", ".tex")

_AXES = {"input": "Input", "batch": "Batch", "seq": "Length", "size": "Size", "steps": "Steps"}
_NAMED_ROWS = 4
_NO_PEAK = "The peak memory is not known. An ONNX file has none, and a saved report only if it was made with --memory."


class Comparison:
    """Prints as a table. `rows` has every figure to the last digit, and `entries` each row's report."""

    _FORMAT, _KIND = "flopwatch-comparison", "a comparison"

    def __init__(
        self,
        entries: Sequence[Entry],
        columns: Sequence[str] | None = None,
        title: str = "",
        on_hardware: bool = False,
        with_memory: bool = False,
    ) -> None:
        """`on_hardware` adds each row's verdict and least time to the usual columns.

        `with_memory` keeps the peak among them even if no row has one.
        """
        self._on_hardware, self._with_memory = on_hardware, with_memory
        self.entries = tuple(entries)
        self.title = title
        self._is_chosen = columns is not None
        self.columns = tuple(columns or self._usual_columns())

    @classmethod
    def format_of(cls, file: PathLike) -> str:
        """The file's extension, if the table can be saved as that."""
        return format_of(file, FORMATS, cls._KIND)

    @property
    def failures(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.cause is not None]

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One dictionary for each row, with the same keys, for `pandas.DataFrame`. None is a figure not known."""
        first = ("params", "macs", "flops", "peak_bytes")
        figures = self.columns if self._is_chosen else dict.fromkeys((*first, *FIGURES))
        settings = [axis for axis in self._values if axis not in _AXES]
        sizes = [axis for axis in _AXES if axis != "steps" or axis in self._values]
        rows = []
        for entry in self.entries:
            run, basis = entry.report and entry.report.run, entry.basis
            row = {"model": entry.model} | {axis: entry.point.get(axis) for axis in (*settings, *sizes)}
            row["input"] = entry.convention.get("input") or row["input"]
            row["batch"] = row["batch"] or (run.samples if run else None)
            row |= {key: entry.figure(key) for key in figures}
            row |= {key: entry.convention.get(key) for key in ("step", "mode", "dtype", "attention", "recipe")}
            row["uncounted_calls"] = sum(basis.uncounted.values()) if basis else None
            row |= {"target": entry.target, "notes": " ".join(self._notes_of(entry)), "error": entry.error}
            rows.append(row)
        return rows

    @cached_property
    def caption(self) -> str:
        """The convention that all rows share. Where they differ in it, the table has a column."""
        shared = {key: values[0] for key, values in self._conventions.items() if len(values) == 1}
        if "input" not in {*shared, *self._differing, *self.axes} and (inputs := self._conventions.get("input")):
            shared["input"] = f"{inputs[0]} in the first row, and resized as each row says"
        given = {axis: values[0] for axis, values in self._values.items() if axis not in self.axes}
        return caption_of(self.entries, self.columns, shared, given)

    @cached_property
    def axes(self) -> list[str]:
        """Those in which rows differ."""
        return [axis for axis in self._values if len({repr(entry.point.get(axis)) for entry in self.entries}) > 1]

    def axis_name(self, axis: str) -> str:
        is_decode = any(entry.convention.get("step") == "decode" for entry in self.entries)
        return "Context" if axis == "seq" and is_decode else _AXES.get(axis) or axis.removeprefix("set.")

    def name_of(self, entry: Entry, without: str = "") -> str:
        """The model, and its place on each axis but one."""
        axes = [axis for axis in self.axes if axis in entry.point and axis != without]
        return ", ".join([entry.model, *(f"{axis.removeprefix('set.')} {entry.point[axis]}" for axis in axes)])

    def sections(self) -> list[Section]:
        blocks: list[Block] = [self._table(), Text(""), self.caption]
        if notes := self._notes():
            blocks.append([Fact("Note", note) for note in notes])
        blocks += [Text(line, "alert") for line in self._errors()]
        return [Section(self.title or "Comparison", blocks)]

    def to_latex(self, label: str = "tab:comparison") -> str:
        """A booktabs table with its caption, and one unit for each column."""
        caption = f"{self.title.rstrip('.')}. {self.caption}" if self.title else self.caption
        return latex.table_of(self._table(one_unit=True), caption, label, [*self._notes(), *self._errors()])

    def save(self, file: PathLike) -> None:
        """Write the table, whole or not at all. The extension picks the format."""
        writers: dict[str, Callable[[], str]] = {
            ".json": lambda: json.dumps({"format": self._FORMAT, "version": 1, **self._document()}, indent=2) + "\n",
            ".csv": lambda: csv_text([self.rows[0], *(row.values() for row in self.rows)]),
            ".tex": lambda: self.to_latex(f"tab:{Path(file).stem}"),
            ".html": self._page,
        }
        extension = self.format_of(file)
        write_text(file, writers[extension]() if extension in writers else SECTION_FORMATS[extension](self.sections()))

    def __str__(self) -> str:
        return text_of(self.sections())

    def __repr__(self) -> str:
        failed = f", {len(self.failures):,} failed" if self.failures else ""
        return f"<{type(self).__name__}: {units.plural(len(self.entries), 'row')}{failed}>"

    def _repr_html_(self) -> str:
        return html_of(self.sections())

    def _document(self) -> dict[str, Any]:
        return {"title": self.title, "caption": self.caption, "rows": self.rows}

    def _page(self) -> str:
        from flopwatch.planning.comparing.page import page_of  # Jinja2 is slow to load.

        return page_of(self, self.title or "Comparison", "Figures", self.columns)

    def _usual_columns(self) -> list[str]:
        reports = [entry.report for entry in self.entries if entry.report]
        wanted = {"params", "macs", "flops", "cache_bytes", "peak_bytes", "seconds"}
        if any(report.active_params != report.params for report in reports):
            wanted.add("active_params")
        if self._on_hardware:
            wanted |= {"verdict", "least_seconds"}
        asked = {"peak_bytes"} if self._with_memory else set()
        return [key for key in FIGURES if key in asked or (key in wanted and self._has(key))]

    def _has(self, key: str) -> bool:
        return any(entry.figure(key) is not None for entry in self.entries)

    @cached_property
    def _values(self) -> dict[str, list[Any]]:
        """Of each axis, settings first."""
        values: dict[str, list[Any]] = defaultdict(list)
        for entry in self.entries:
            for axis, value in entry.point.items():
                values[axis].append(value)
        return dict(sorted(values.items(), key=lambda item: item[0] in _AXES))

    @cached_property
    def _conventions(self) -> dict[str, list[str]]:
        """The distinct values of each part."""
        values: dict[str, dict[str, None]] = defaultdict(dict)
        for entry in self.entries:
            for key, value in entry.convention.items():
                if value or key == "recipe":
                    values[key][value] = None
        if any(entry.like for entry in self.entries) and "input" in values:
            values["input"]["others"] = None
        return {key: list(each) for key, each in values.items()}

    @cached_property
    def _differing(self) -> list[str]:
        """The parts of the convention that need a column."""
        keys = ["step", "mode", "dtype", "attention"]
        keys += ["device"] * bool({"peak_bytes", "seconds"}.intersection(self.columns))
        keys += ["hardware"] * bool({"verdict", "least_seconds"}.intersection(self.columns))
        # The columns of the swept sizes already tell inputs apart that differ in nothing else.
        inputs: dict[tuple[Any, ...], set[str]] = defaultdict(set)
        for entry in self.entries:
            if shapes := entry.convention.get("input"):
                inputs[tuple(entry.point.get(axis) for axis in _AXES)].add(shapes)
        is_unexplained = any(len(each) > 1 for each in inputs.values()) or (
            len(inputs) > 1 and (None,) * len(_AXES) in inputs
        )
        return ["input"] * is_unexplained + [key for key in keys if len(self._conventions.get(key, ())) > 1]

    def _shows_models(self) -> bool:
        return True

    def _table(self, one_unit: bool = False) -> Table:
        entries = self.entries
        columns: list[tuple[str, Sequence[Cell], bool]] = []
        if self._shows_models():
            columns.append(("Model", [entry.model for entry in entries], True))
        for axis in self.axes:
            if axis not in self._differing:
                values = [entry.point.get(axis) for entry in entries]
                columns.append((self.axis_name(axis), list(map(_value_text, values)), str in map(type, values)))
        for key in self._differing:
            words = [entry.convention.get(key) or entry.point.get(key) for entry in entries]
            columns.append((key.capitalize(), list(map(_value_text, words)), True))
        for key in self.columns:
            column, figures = COLUMNS[key], [entry.figure(key) for entry in entries]
            rounded = [units.NOT_MEASURED if figure is None else column.text(figure) for figure in figures]
            header, texts = in_one_unit(column, figures) if one_unit else (column.header, rounded)
            if key == self.columns[0]:
                texts = ["failed" if entry.cause else text for entry, text in zip(entries, texts, strict=True)]
            columns.append((header, [Text(text, "alert") if text == "failed" else text for text in texts], False))
        gaps = [sum(entry.basis.uncounted.values()) if entry.basis else 0 for entry in entries]
        if any(gaps):
            columns.append(
                ("Uncounted", [Text(units.plural(gap, "call"), "alert") if gap else "" for gap in gaps], False)
            )
        headers, cells, are_text = zip(*columns, strict=True)
        return Table(
            headers,
            list(zip(*cells, strict=True)),
            text_columns=[index for index, is_text in enumerate(are_text) if is_text],
            optional=() if self._is_chosen else ("Bytes moved", "All FLOPs"),
        )

    def _notes_of(self, entry: Entry) -> list[str]:
        if (report := entry.basis) is None:
            return []
        notes = [*report.run.notes] if entry.notes is None else [*entry.notes]
        if "seq" in entry.point:  # The row says its context.
            notes = [note for note in notes if not note.startswith("Decode:")]
        if "peak_bytes" in self.columns and entry.figure("peak_bytes") is None:
            notes.append(_NO_PEAK)
        if "flops" in self.columns:
            notes += [f"Estimated: {fact.text}" for fact in summary.facts(report) if fact.label == "Estimated"]
        return [*notes, *(report.verdict_caveats if "verdict" in self.columns else ())]

    def _notes(self) -> list[str]:
        """Each once, after the rows that it is about."""
        about: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            if len(self._conventions.get("recipe", ())) > 1 and (recipe := entry.convention.get("recipe")):
                about[f"Recipe: {recipe}."].append(entry)
            for note in self._notes_of(entry):
                about[note].append(entry)
        counted = len(self.entries) - len(self.failures)
        return [note if len(rows) == counted else f"{self._names(rows)}: {note}" for note, rows in about.items()]

    def _errors(self) -> list[str]:
        about: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in self.failures:
            about[entry.error].append(entry)
        return [f"No figures for {self._names(rows)}: {error}" for error, rows in about.items()]

    def _names(self, some: Sequence[Entry]) -> str:
        """A model's name stands for all its rows."""
        in_part = {entry.model for entry in set(self.entries).difference(some)}
        places: dict[str, list[str]] = defaultdict(list)
        for entry in some:
            places[entry.model].append(self.name_of(entry).removeprefix(f"{entry.model}, "))
        for each in places.values():
            if len(each) > _NAMED_ROWS:
                each[1:-1] = [f"{len(each) - 2:,} more"]
        return ", ".join(f"{name} ({'; '.join(each)})" if name in in_part else name for name, each in places.items())


def _value_text(value: Any) -> str:
    return units.NOT_MEASURED if value is None else f"{value:,}" if type(value) is int else str(value)
