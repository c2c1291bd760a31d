"""`flopwatch.compare`: from targets, reports and sizes to one table."""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from flopwatch.errors import InputError
from flopwatch.files import PathLike, will_read
from flopwatch.hardware import resolve
from flopwatch.planning.comparing.columns import parse_columns
from flopwatch.planning.comparing.entry import Entry
from flopwatch.planning.comparing.grid import MAX_ROWS, Grid, check_rows, make_grid
from flopwatch.planning.comparing.table import Comparison
from flopwatch.render import summary
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.report.saved import load
from flopwatch.targets.onnx_file import count_onnx, is_onnx

if TYPE_CHECKING:
    from flopwatch.planning.comparing.counting import Counting

Source = PathLike | Report
Sizes = int | str | Iterable[int | str] | None

_OF_A_FORMULA = {"params", "macs", "matmul_flops"}
_UNSET = (None, False, "", (), "dense")


def compare(
    targets: Source | Iterable[Source] | Mapping[str, Source],
    *,
    inputs: str | Sequence[str] | Sequence[Sequence[str]] = (),
    settings: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    batch: Sizes = None,
    seq: Sizes = None,
    size: Sizes | Iterable[tuple[int, int]] = None,
    steps: Sizes = None,
    columns: str | Sequence[str] | None = None,
    title: str = "",
    time: bool = False,
    device: str | None = None,
    warmup: int | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Comparison:
    """One table, with a row for each target at each combination of the sizes, and one for each report.

    Args:
        targets: Targets, reports or their .json files. A mapping gives each its label.
        inputs: Shapes as `--input` takes them, or a list of them for each row.
        settings: A list or a range among the values is swept. A tuple is one value. Several mappings are a row each.
        batch: One value or several, and so are `seq`, `size` and `steps`. A tuple is one size: (height, width).
        columns: Such as "params,macs". By default parameters, MACs, all FLOPs and peak memory.
        title: The table's heading, and the first sentence of its caption.
        time: Also measure a step as `flopwatch.profile` does, with its `warmup` and `repeats`, on `device`.
        options: Those of `count_target`, for every target.

    A row that fails keeps its error and gives a warning, and Ctrl-C ends the rows still to come in the same way. The
    error is raised only if no row has figures.
    """
    if isinstance(targets, Mapping):
        labelled: Iterable[tuple[str | None, Source]] = ((str(label), each) for label, each in targets.items())
    else:
        is_one = isinstance(targets, str) or not isinstance(targets, Iterable)
        labelled = ((None, each) for each in ([targets] if is_one else targets))  # type: ignore[misc,list-item,union-attr]
    timing = {"device": device, "warmup": warmup, "repeats": repeats}
    grid = make_grid(inputs, settings, batch, seq, size, steps)
    table = comparison_of(list(islice(labelled, MAX_ROWS + 1)), grid, columns, title, time, timing, options)
    if failures := table.failures:
        first = f"{table.name_of(failures[0])}: {failures[0].error}"
        warnings.warn(f"No figures for {len(failures):,} of {len(table.entries):,} rows. {first}", stacklevel=2)
    return table


def comparison_of(
    labelled: Sequence[tuple[str | None, Source]],
    grid: Grid,
    columns: str | Sequence[str] | None,
    title: str,
    time: bool,
    timing: Mapping[str, Any],
    options: Mapping[str, Any],
    working: Callable[[str], AbstractContextManager[None]] = lambda task: nullcontext(),
) -> Comparison:
    """`working` spans the work on each model."""
    chosen = None if columns is None else parse_columns(columns)
    if chosen and time:
        chosen = tuple(dict.fromkeys((*chosen, "seconds")))
    time = time or "seconds" in (chosen or ())
    if not labelled:
        raise InputError("There is nothing to compare. Give targets, or saved reports.")
    for _, source in labelled:
        if not isinstance(source, str | os.PathLike | Report):
            raise InputError(
                f'compare takes names such as "torchvision:resnet50", and reports, not a {type(source).__name__}. '
                "For a module, give it the report of flopwatch.count(model, inputs)."
            )
    saved = [isinstance(source, Report) or _is_saved(os.fspath(source)) for _, source in labelled]
    check_rows(sum(1 if is_saved else len(grid) for is_saved in saved))
    hardware = None if options.get("hardware") is None else resolve(options["hardware"])
    if not time and (given := [name for name, value in timing.items() if value is not None]):
        raise InputError(f"--{given[0]} is for measuring time. Add --time, or leave it out.")
    if all(saved):
        _check_unused(grid, options)
    elif hardware is None and {"verdict", "least_seconds"}.intersection(chosen or ()):
        raise InputError("A verdict and the least time need a device. Name one, as in --hardware h100-sxm.")
    read = {index: _read(*each, hardware) for index, each in enumerate(labelled) if saved[index]}

    options = {**options, "hardware": hardware}
    builds = any(not is_saved and not is_onnx(str(each)) for (_, each), is_saved in zip(labelled, saved, strict=True))
    counting = _counting(options, chosen, time, timing, working) if builds else None
    of_onnx = partial(_onnx_entries, options={**options, "memory": False, "time": time})
    usual = [read[index].model if saved[index] else label or str(each) for index, (label, each) in enumerate(labelled)]
    entries: list[Entry] = []
    interrupt = None
    for index, label in enumerate(_distinct(usual, labelled, saved)):
        if saved[index]:
            entries.append(replace(read[index], model=label))
            continue
        name = str(labelled[index][1])
        fill = of_onnx if counting is None or is_onnx(name) else counting.entries
        for settings in grid.settings:
            if interrupt is None:
                entries += fill(label, name, grid, settings)
                _let_go(entries)
                interrupt = entries[-1].cause if isinstance(entries[-1].cause, KeyboardInterrupt) else None
            else:
                points = grid.points(settings)
                entries += [Entry(model=label, target=name, point=each.values(), cause=interrupt) for each in points]
    if (cause := interrupt or entries[0].cause) is not None and all(entry.cause for entry in entries):
        raise cause
    return Comparison(entries, chosen, title, hardware is not None, with_memory=bool(options.get("memory")))


def _onnx_entries(
    label: str, name: str, grid: Grid, settings: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[Entry]:
    """A file needs no torch, and has no peak memory."""
    cause: BaseException | None = None
    for point in grid.points(settings):
        report = None
        if not isinstance(cause, KeyboardInterrupt):
            try:
                grid.check_is_sweep()
                report, cause = count_onnx(name, **options, **vars(point)), None
            except (Exception, KeyboardInterrupt) as error:
                cause = error
        yield Entry(model=label, target=name, point=point.values(), report=report, cause=cause)


def _let_go(entries: Sequence[Entry]) -> None:
    """A traceback keeps its model alive while the next is built. Only the first row's error may yet be raised."""
    for entry in entries:
        if entry.cause is not None and entry.cause is not entries[0].cause:
            entry.cause.__traceback__ = entry.cause.__context__ = entry.cause.__cause__ = None


def _is_saved(name: str) -> bool:
    """A config.json is no report, and the loader of targets says what to write for it."""
    is_prefixed = name.startswith("hf:")
    return name.lower().endswith(".json") and not is_prefixed and os.path.basename(name) != "config.json"


def _check_unused(grid: Grid, options: Mapping[str, Any]) -> None:
    given = [axis.partition(".")[0] for axis in grid.points(grid.settings[0])[0].values()]
    given += [
        name.replace("_", "-") if name != "stage" else value
        for name, value in options.items()
        if name not in ("hardware", "memory") and value not in _UNSET and (name, value) != ("accumulate", 1)
    ]
    if given:
        raise InputError(
            f"A report is already counted, so --{given[0]} changes nothing. Leave it out, or give a target."
        )


def _read(label: str | None, source: Source, hardware: Hardware | None) -> Entry:
    file = "" if isinstance(source, Report) else os.fspath(source)
    if file:
        will_read(file, "the report")
    try:
        report = source if isinstance(source, Report) else load(file)
    except InputError as error:
        return Entry(model=label or file, target=file, cause=error)
    report = report if hardware is None else replace(report, hardware=hardware)
    return Entry(model=label or summary.title(report), target=file, report=report)


def _distinct(usual: Sequence[str], labelled: Sequence[tuple[str | None, Source]], saved: Sequence[bool]) -> list[str]:
    """Reports of one model go by their files' names. What is still alike is numbered."""
    uses = Counter(usual)
    names = [
        os.fspath(source) if uses[name] > 1 and is_saved and label is None and not isinstance(source, Report) else name
        for name, (label, source), is_saved in zip(usual, labelled, saved, strict=True)
    ]
    return [f"{name} ({n + 1})" if (n := names[:index].count(name)) else name for index, name in enumerate(names)]


def _counting(
    options: Mapping[str, Any],
    chosen: Sequence[str] | None,
    time: bool,
    timing: Mapping[str, Any],
    working: Callable[[str], AbstractContextManager[None]],
) -> Counting:
    from flopwatch.planning.comparing.counting import Counting, timed  # Reports alone need no torch.

    shows_memory = options.get("memory", True) if chosen is None else {"peak_bytes", "verdict"}.intersection(chosen)
    options = {**options, "memory": bool(shows_memory)}
    by_formula = chosen is not None and _OF_A_FORMULA.issuperset(chosen) and options.get("weight_free") is not False
    return Counting(options=timed(options, **timing) if time else options, by_formula=by_formula, working=working)
