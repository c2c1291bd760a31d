"""What `fit` returns: its rows, its advice, and the ways to print and save them. Needs no torch."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from flopwatch.files import PathLike, format_of, write_text
from flopwatch.hardware.room import Room
from flopwatch.planning.budget import known_room
from flopwatch.render import units
from flopwatch.render.document import Block, Cell, Code, Fact, Section, Table, Text, Tone, broken_lines
from flopwatch.render.formats import SECTION_FORMATS, csv_text
from flopwatch.render.memory import room_facts
from flopwatch.report.records import Hardware, Verdict

Limit = Literal["memory", "positions", "search", "error"]

_FORMATS = (".json", ".csv", ".md", ".txt", ".html")
_TONES: dict[str, Tone] = {"fits": "strong", "tight": "plain", "does not fit": "faint"}
_RECIPES = {
    "bf16-true": "with AdamW, and in bf16-true unless they name a precision; QLoRA has NF4 weights",
    "16-true": "with AdamW; Full in 16-mixed; float32 adapters, on float16 weights in LoRA and NF4 ones in QLoRA",
}


@dataclass(frozen=True, kw_only=True)
class FitRow:
    recipe: str
    trains: bool
    options: Mapping[str, Any]
    """The keywords of `count_target` that make this recipe."""
    command: str
    """The `flopwatch count` that gives this row's peak."""
    batch: int | None = None
    peak_bytes: int | None = None
    verdict: Verdict | None = None
    largest_batch: int | None = None
    """The largest whose verdict is "fits". 0 if there is none."""
    batch_limit: Limit | None = None
    """What stops it: memory, the end of the search, or an error at the next size."""
    longest_context: int | None = None
    """For inference on tokens, at `batch`."""
    context_limit: Limit | None = None
    reason: str = ""
    """Why the recipe does not apply. Its figures are then None."""


def check_fit_file(file: PathLike) -> str:
    return format_of(file, _FORMATS, "the table of recipes")


@dataclass(frozen=True, kw_only=True, repr=False)
class FitTable:
    target: str
    device: Hardware
    params: int
    trainable_params: int | None
    """Those that the rows of a full fine-tune train. None if none of them could be counted."""
    precision: str
    """Of inference."""
    seq: int | None
    rows: tuple[FitRow, ...]
    """The ways to train, from the one that changes training least, and then those of inference."""
    notes: tuple[str, ...]

    @property
    def hardware(self) -> str:
        return self.device.name

    @property
    def room(self) -> Room:
        return known_room(self.device)

    @property
    def best(self) -> FitRow | None:
        """The first way to train that fits."""
        return self._first("fits")

    def sections(self, breaks_lines: bool = True) -> list[Section]:
        """With `breaks_lines`, a long command is broken as a shell allows, and not wherever a terminal would."""
        parts = [("Training", True), ("Inference", False)]
        tables = [Section(title, _table([row for row in self.rows if row.trains is kind])) for title, kind in parts]
        notes = [*self._reasons(), *self.notes]
        return [
            Section(self._title(), [self._facts()]),
            *tables,
            *([Section("Notes", [[Fact("Note", note) for note in notes]])] if notes else []),
            Section("What to do", self._advice(breaks_lines)),
        ]

    def save(self, file: PathLike) -> None:
        """As .json or .csv, with exact figures, or as .md, .txt or .html."""
        from flopwatch.render.html import sections_page  # Jinja2 is slow to load.

        extension = check_fit_file(file)
        first, *others = sections = self.sections(breaks_lines=extension == ".txt")
        writers: dict[str, Callable[[], str]] = {
            ".json": lambda: json.dumps(self._document(), indent=2) + "\n",
            ".csv": self._csv,
            ".html": lambda: sections_page(self._title(), [first._replace(title="The step and the device"), *others]),
        }
        write_text(file, writers[extension]() if extension in writers else SECTION_FORMATS[extension](sections))

    def __repr__(self) -> str:
        return SECTION_FORMATS[".txt"](self.sections()).rstrip()

    def _repr_markdown_(self) -> str:
        return SECTION_FORMATS[".md"](self.sections(breaks_lines=False))

    def _title(self) -> str:
        return f"{self.target} on {self.hardware}"

    def _first(self, verdict: Verdict) -> FitRow | None:
        return next((row for row in self.rows if row.trains and row.verdict == verdict), None)

    def _facts(self) -> list[Fact]:
        params = units.count(self.params)
        if self.trainable_params not in (None, self.params):
            params += f', of which the "Full" rows train {units.count(self.trainable_params or 0)}: the rest are frozen'
        batch, *others = dict.fromkeys(row.batch for row in self.rows if row.batch is not None)
        other = f" ({others[-1]:,} in inference)" if others else ""
        tokens = f", {self.seq:,} tokens a sample" if self.seq else ""
        return [
            Fact("Parameters", params),
            Fact("Peaks at", f"batch {batch:,}{other}{tokens}; live tensors of a weight-free run"),
            Fact("Recipes", _RECIPES[self.precision]),
            *room_facts(self.device),
        ]

    def _reasons(self) -> list[str]:
        recipes: dict[str, list[str]] = {}
        for row in self.rows:
            if row.reason:
                recipes.setdefault(row.reason, []).append(row.recipe)
        return [f"{'; '.join(names)}: {reason}" for reason, names in recipes.items()]

    def _advice(self, breaks_lines: bool) -> list[Block]:
        counted = [row for row in self.rows if row.trains and row.peak_bytes is not None]
        if not counted:
            return ["No way of training applies to this model. The notes say why."]
        if (row := self.best) is not None:
            batch = "1" if row.largest_batch == 1 else f"up to {row.largest_batch:,}"
            text = f'Train with "{row.recipe}", the first recipe that fits, at a batch of {batch}.'
        elif (row := next((each for each in counted if each.largest_batch), None)) is not None:
            text = (
                f'No recipe fits a batch of {row.batch:,}. Train with "{row.recipe}" at a batch of '
                f"{row.largest_batch:,} or less. Adding up the gradients of several takes more: check --accumulate."
            )
        elif (row := self._first("tight")) is not None:
            text = f'No recipe is sure to fit. "{row.recipe}" is tight: try it, or choose smaller inputs.'
        else:
            row = min(counted, key=lambda each: each.peak_bytes or 0)
            smaller = "a shorter --seq" if self.seq else "smaller inputs"
            text = (
                f'No recipe fits. The smallest is "{row.recipe}", at {units.size(row.peak_bytes or 0)}. Choose '
                f"{smaller}, a smaller model or a larger device."
            )
        command = _broken(row.command) if breaks_lines else [row.command]
        return [Text(text, "strong"), "To see what fills that recipe's memory, run:", *map(Code, command)]

    def _document(self) -> dict[str, Any]:
        room = self.room
        return {
            "format": "flopwatch-fit",
            "version": 1,
            **self._shared(),
            "params": self.params,
            "trainable_params": self.trainable_params,
            "usable_bytes": room.usable_bytes,
            "usable_basis": room.basis,
            "tight_up_to": room.tight_up_to,
            "best": self.best and self.best.recipe,
            "rows": [asdict(row) for row in self.rows],
            "notes": self.notes,
        }

    def _shared(self) -> dict[str, Any]:
        return {"target": self.target, "hardware": self.hardware, "seq": self.seq, "fits_up_to": self.room.fits_up_to}

    def _csv(self) -> str:
        records = [self._shared() | asdict(row) | {"notes": None} for row in self.rows]
        records[0]["notes"] = " ".join(self.notes)
        columns = [name for name in records[0] if name != "options"]
        return csv_text([columns, *([record[name] for name in columns] for record in records)])


def _broken(command: str) -> list[str]:
    """Before flags only."""
    lines = [""]
    for word in map(shlex.quote, shlex.split(command)):
        if word.startswith("--"):
            lines.append(word)
        else:
            lines[-1] = f"{lines[-1]} {word}".lstrip()
    return broken_lines(lines)


def _table(rows: list[FitRow]) -> list[Block]:
    batch = next((row.batch for row in rows if row.longest_context is not None), None)
    headers = ["Recipe", "Peak", "Verdict", "Largest batch", "Longest context"]
    cells = [_cells(row) for row in rows]
    if batch is None:
        return [Table(headers[:-1], [each[:-1] for each in cells], text_columns=(0,))]
    basis = Text(f"The longest context is in tokens a sample, at a batch of {batch:,}.", "faint")
    return [Table(headers, cells, text_columns=(0,)), basis]


def _cells(row: FitRow) -> list[Cell]:
    _, plus, savers = row.recipe.partition(" + ")
    name = f"  + {savers}" if plus else row.recipe  # It stands below the row that it adds to.
    if row.peak_bytes is None or row.verdict is None:
        return [Text(name, "faint"), "", Text("see notes", "faint"), "", ""]
    sizes = [_size(row.largest_batch, row.batch_limit), _size(row.longest_context, row.context_limit)]
    return [name, units.size(row.peak_bytes), Text(row.verdict, _TONES[row.verdict]), *sizes]


def _size(size: int | None, limit: Limit | None) -> str:
    return "" if size is None else "none" if not size else f"{size:,}" + ("" if limit == "memory" else "*")
