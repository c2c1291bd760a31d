"""fit: loads a target in each of the usual ways, and fills the table's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from flopwatch.capture import Options
from flopwatch.counting.count import count_with, options_for
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.hardware import resolve
from flopwatch.hardware.precisions import PRECISIONS, has_dtype
from flopwatch.hardware.room import Room, room_on
from flopwatch.planning.fitting.recipes import Setup, command_for, setups
from flopwatch.planning.fitting.search import Levels, largest
from flopwatch.planning.fitting.table import FitRow, FitTable, Limit
from flopwatch.planning.fitting.training import Passes, Trainer
from flopwatch.planning.inference import prefill_with, prompt_of
from flopwatch.progress import Progress
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.state.optimizers import optimizer_named
from flopwatch.state.walker import tensors_of
from flopwatch.targets.failures import summary_of
from flopwatch.targets.hf.inputs import positions_of
from flopwatch.targets.measuring import is_library, measure_target
from flopwatch.targets.preparing import prepare
from flopwatch.targets.target import MAX_TOKENS, Inputs, Request, Target, make_request
from flopwatch.targets.user_models import is_transformers_model

MAX_BATCH = 2**16
"""Where the search ends. A user's example inputs are real tensors, at every batch."""

_SAVERS = {"checkpointing": "checkpointing", "chunked_loss": "chunked loss"}
_NO_BFLOAT16 = (
    "{} has no bfloat16, so float16 stands in. Gradients underflow easily in 16-true: keep the weights that train in "
    "float32 if you can."
)
_ONE_PIECE = "The longest context is that of a prompt read in one piece. A server that reads it in chunks holds more."
_NO_POSITIONS = "This model names no limit on its positions, so it may not serve a context as long as memory allows."


def fit(
    target: str,
    *,
    hardware: Hardware | str,
    seq: int | None = None,
    batch: int | None = None,
    inputs: Sequence[str] | str = (),
    settings: Mapping[str, Any] | None = None,
    lora: int = 16,
    lora_targets: Sequence[str] | str = (),
    chunked_loss: bool = False,
    trust_remote_code: bool = False,
) -> FitTable:
    """Try the usual ways to train and to serve the model that `target` names on one device, all weight-free.

    Each row's peak is that of `count_target` with its options, at `batch`. Its largest batch fits, and one more does
    not. `lora` is the adapters' rank, and `chunked_loss` gives every way of training one. The other arguments are
    those of `count_target`.
    """
    if not isinstance(target, str):
        raise InputError('A target is a name, such as "torchvision:resnet50", or "model.py:build" for your own code.')
    if not isinstance(hardware, Hardware | str):
        raise InputError('fit needs a device, as in hardware="rtx-4090". `flopwatch hardware` lists them.')
    device = resolve(hardware)
    if (room := room_on(device)) is None:
        raise InputError(f"The memory of {device.name} is not known. Give it as memory_bytes.")
    names = tuple(lora_targets.replace(",", " ").split() if isinstance(lora_targets, str) else lora_targets)
    if lora is None:
        raise InputError("lora takes the adapters' rank, such as 16, not None.")
    Request(lora=lora, lora_targets=names)  # Refused now, and not as a row.
    model = {"inputs": [inputs] if isinstance(inputs, str) else list(inputs), "settings": dict(settings or {})}
    model |= {"batch": batch, "seq": seq, "trust_remote_code": trust_remote_code}  # type: ignore[dict-item]
    half = "bf16" if has_dtype(device, "bfloat16") else "16"
    with Progress(is_alone=True) as progress:
        fitter = _Fitter(target, model, hardware, device, room, progress)
        if half == "16":
            fitter.notes.append(_NO_BFLOAT16.format(device.name))
        return fitter.table(setups(half, lora, names), chunked_loss)


class _Fitter:
    def __init__(
        self, name: str, model: dict[str, Any], named: Hardware | str, device: Hardware, room: Room, progress: Progress
    ) -> None:
        self._name, self._model, self._device, self._room, self._progress = name, model, device, room, progress
        self._device_name = named if isinstance(named, str) else device.name
        self._stage = ""
        self._has_loaded = False
        self._reports: list[Report] = []
        self._errors: list[Exception] = []
        self.notes: list[str] = []

    def table(self, ways: list[Setup], chunked_loss: bool) -> FitTable:
        if chunked_loss:
            ways = [way if None in way.names else way._replace(options=way.options | _CHUNKED) for way in ways]
            self.notes.append("Every way of training has a chunked loss.")
        # Plain inference goes first: it is quick, and what stops its loading is wrong with the target itself.
        order = sorted(range(len(ways)), key=lambda index: None not in ways[index].names)
        rows: dict[int, list[FitRow]] = {}
        for index in order:
            self._stage = f"Model {len(rows) + 1} of {len(ways)}"
            rows[index] = self._rows_of(ways[index])
        if not self._reports:
            raise self._errors[0]
        first = self._reports[0]
        tokens, samples = first.run.tokens, first.run.samples
        notes = [*self.notes, *(note for report in self._reports for note in report.run.notes)]
        return FitTable(
            target=self._name,
            hardware=self._device.name,
            room=self._room,
            params=first.params,
            seq=self._model["seq"] or (tokens // samples if tokens and samples else None),
            rows=tuple(row for index in sorted(rows) for row in rows[index]),
            notes=tuple(dict.fromkeys(notes)),
        )

    def _rows_of(self, setup: Setup) -> list[FitRow]:
        choices = dict(setup.options)
        precision, trains = choices.pop("precision"), None not in setup.names
        choices["lora_targets"] = tuple(filter(None, choices.get("lora_targets", "").split(",")))
        choices |= {"dtype": PRECISIONS[precision].weights, "hardware": self._device, "weight_free": True}
        request = make_request(**self._model, **choices, train=trains)
        options = options_for(self._device, precision, memory=True, weight_free=True)
        rows: list[FitRow] = []

        def measure(loaded: Target, made: Inputs) -> Report:
            self._has_loaded = True
            rows.clear()  # It is called again if batch norm needs two samples.
            return (self._train if trains else self._infer)(setup, loaded, made, request, options, rows)

        self._progress.update(f"{self._stage}: loading for {next(iter(setup.names.values()))}")
        try:
            self._reports.append(measure_target(self._name, request, measure))
        except Exception as error:
            if not self._has_loaded:
                raise
            self._errors.append(error)
            return [self._row(setup, optimizer, reason=_reason(error)) for optimizer in setup.names]
        return rows

    def _train(
        self, setup: Setup, loaded: Target, made: Inputs, request: Request, options: Options, rows: list[FitRow]
    ) -> Report:
        found: dict[str, list[FitRow]] = {str(optimizer): [] for optimizer in setup.names}
        usable = []
        for optimizer in found:
            try:
                optimizer_named(optimizer)
                usable.append(optimizer)
            except InputError as error:
                found[optimizer].append(self._row(setup, optimizer, reason=_reason(error)))
        trainer, batch = Trainer(options, usable), _batch_of(made)
        plain = replace(request, lora=None, lora_targets=(), quantize="none", chunked_loss=False)

        def add_rows(target: Target, optimizers: list[str], savers: dict[str, bool]) -> list[str]:
            """Returns the optimizers whose step does not fit, though its update alone would."""

            @cache
            def run(size: int) -> Passes:
                self._show(_recipe(setup, optimizers[0], savers), f"batch {size:,}")
                return trainer.run(target, made if size == batch else target.make_inputs(replace(request, batch=size)))

            first = run(batch)
            for each in optimizers:
                levels_at = partial(lambda optimizer, size: run(size).levels(optimizer), each)
                fixed = first.at_start + first.updates[each].state
                figures = self._figures(levels_at, batch, made.tokens or _tokens(trainer.report), fixed)
                found[each].append(self._row(setup, each, savers, **figures))
            limit = self._room.fits_up_to
            return [each for each in optimizers if first.update_peak(each) <= limit < max(first.levels(each).values())]

        short = add_rows(loaded, usable, {})
        savers: dict[str, bool] = {}
        try:
            loaded, savers = prepare(loaded, replace(plain, checkpointing=True)), {"checkpointing": True}
            short = add_rows(loaded, usable, savers)
        except Exception as error:
            for each in usable:
                found[each].append(self._row(setup, each, {"checkpointing": True}, reason=_reason(error)))
        if short and not request.chunked_loss:
            try:
                loaded = prepare(loaded, replace(plain, chunked_loss=True))
                add_rows(loaded, short, savers | _CHUNKED)
            except InputError:
                pass  # Only a language model has such a loss.
        self.notes += loaded.notes
        rows += [row for each in found.values() for row in each]
        assert trainer.report is not None
        return trainer.report

    def _infer(
        self, setup: Setup, loaded: Target, made: Inputs, request: Request, options: Options, rows: list[FitRow]
    ) -> Report:
        has_cache = _has_cache(loaded, made)

        def run(inputs: Inputs) -> Report:
            return (prefill_with if has_cache else count_with)(loaded.model, inputs.args, inputs.kwargs, options)

        def levels_at(name: str, known: int | None, size: int) -> Levels:
            self._show(setup.names[None], f"{name} {size:,}")
            report = first if size == known else run(loaded.make_inputs(replace(request, **{name: size})))  # type: ignore[arg-type]
            return {"peak": report.peak_bytes or 0}

        first, batch = run(made), _batch_of(made)
        assert first.memory is not None
        tokens, fixed = made.tokens or _tokens(first), first.memory.parameters
        figures = self._figures(partial(levels_at, "batch", batch), batch, tokens, fixed)
        if tokens:
            positions = positions_of(loaded.model.config) if is_transformers_model(loaded.model) else None  # type: ignore[attr-defined]
            most = min(positions or MAX_TOKENS, MAX_TOKENS // batch)
            size, limit = self._largest(partial(levels_at, "seq", request.seq), tokens // batch, most, fixed, "context")
            if limit == "search" and size == positions:
                limit = "positions"
            self.notes += {
                "positions": [f"* The model has positions for {size:,} tokens, and they all fit."],
                "search": [f"* The search for a context ends at {size:,} tokens, which fit."],
                "memory": [_ONE_PIECE] if has_cache and size else [],
            }.get(limit, [])
            self.notes += [_NO_POSITIONS] if positions is None and size and limit != "error" else []
            figures |= {"longest_context": size, "context_limit": limit}
        rows.append(self._row(setup, None, {"stage": "prefill"} if has_cache else {}, **figures))
        return first

    def _figures(self, levels_at: Callable[[int], Levels], batch: int, tokens: int, fixed: int) -> dict[str, Any]:
        peak = max(levels_at(batch).values())
        most = max(batch, min(MAX_BATCH, MAX_TOKENS // max(1, tokens // batch)))
        size, limit = self._largest(levels_at, batch, most, fixed, "batch")
        if limit == "search":
            self.notes.append(f"* The search for a batch ends at {size:,}, which fits.")
        verdict = self._room.verdict(peak)
        return {"batch": batch, "peak_bytes": peak, "verdict": verdict, "largest_batch": size, "batch_limit": limit}

    def _largest(
        self, levels_at: Callable[[int], Levels], start: int, most: int, fixed: int, what: str
    ) -> tuple[int, Limit]:
        size, error = largest(levels_at, start=start, most=most, limit=self._room.fits_up_to, fixed=fixed)
        if error is None:
            return size, "search" if size == most else "memory"
        self.notes.append(f"* A {what} of {size + 1:,} cannot be counted: {summary_of(error)}.")
        return size, "error"

    def _row(
        self, setup: Setup, optimizer: str | None, more: Mapping[str, Any] | None = None, **figures: Any
    ) -> FitRow:
        options = setup.options | ({"optimizer": optimizer} if optimizer else {}) | dict(more or {})
        options |= {} if is_library(self._name) else {"weight_free": True}
        command = command_for(self._name, self._model | {"hardware": self._device_name} | options)
        recipe = _recipe(setup, optimizer, more or {})
        return FitRow(recipe=recipe, trains=optimizer is not None, options=options, command=command, **figures)

    def _show(self, recipe: str, size: str) -> None:
        self._progress.update(f"{self._stage}: {recipe}, {size}")


_CHUNKED = {"chunked_loss": True}


def _recipe(setup: Setup, optimizer: str | None, more: Mapping[str, Any]) -> str:
    return " + ".join([setup.names[optimizer], *(words for key, words in _SAVERS.items() if key in more)])


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, FlopwatchError) else f"It fails: {summary_of(error)}."


def _batch_of(inputs: Inputs) -> int:
    """The size that `--batch` would change."""
    sizes = (len(tensor) for tensor in tensors_of((inputs.args, inputs.kwargs)) if tensor.dim())
    return inputs.samples or next(sizes, 1) or 1


def _tokens(report: Report | None) -> int:
    return (report and report.run.tokens) or 0


def _has_cache(target: Target, inputs: Inputs) -> bool:
    """Some encoders take a cache, and never fill it."""
    try:
        prompt_of(target.model, inputs.args, inputs.kwargs)
    except InputError:
        return False
    return not is_transformers_model(target.model) or target.model.can_generate()  # type: ignore[attr-defined]
