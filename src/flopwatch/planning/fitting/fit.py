"""fit: loads a target in each of the usual ways, and fills the table's rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flopwatch.capture import Options
from flopwatch.counting.count import options_for
from flopwatch.errors import FlopwatchError, InputError
from flopwatch.hardware import resolve
from flopwatch.hardware.precisions import PRECISIONS, has_dtype, unless_it_has
from flopwatch.planning.budget import known_room
from flopwatch.planning.fitting.passes import Bounds, Passes, PastCeiling, Runner, TooLong
from flopwatch.planning.fitting.recipes import Setup, command_for, setups
from flopwatch.planning.fitting.search import Levels, largest
from flopwatch.planning.fitting.table import FitRow, FitTable, Limit
from flopwatch.planning.inference import prompt_of
from flopwatch.progress import Progress
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.state.optimizers import optimizer_named
from flopwatch.state.walker import tensors_of
from flopwatch.targets.checkpointing import OWN_SWITCH
from flopwatch.targets.chunked_loss import OWN_LOSS, has_head
from flopwatch.targets.failures import summary_of
from flopwatch.targets.measuring import is_library, measure_target, positions_in
from flopwatch.targets.next_token_loss import next_token_loss, returns_only_logits
from flopwatch.targets.preparing import prepare
from flopwatch.targets.target import MAX_TOKENS, Inputs, Request, Target, make_request
from flopwatch.targets.user_models import is_transformers_model

MAX_BATCH = 2**16
"""Where the search ends. A user's example inputs are real tensors, at every batch."""
MAX_OPERATORS = 20_000
"""A run of the search may make this many calls, or twice those of the first run. A loop over tokens makes more."""

_Found = tuple[Report, list[FitRow]]

_SAVERS = {"checkpointing": "checkpointing", "chunked_loss": "chunked loss"}
_NO_BFLOAT16 = (
    "{} has no bfloat16, so float16 stands in. The weights that train stay in float32, since AdamW underflows in "
    "float16. Scale the loss in every row.{}"
)
_NEXT_TOKEN = "The model returns only logits, so it trains on the next token's cross-entropy, in float32."
_IF_ONLY_LOGITS = "A model that returns only logits trains on the next token's cross-entropy."
_ENDED = {"batch": "a batch ends at {:,}, which fits", "seq": "a context ends at {:,} tokens, which fit"}
_TOO_LONG = " The model makes more calls as that grows, so the search would take long. Try more with --{}."
_PREFILL = "Inference reads the whole prompt into the KV cache at once. A server that reads it in chunks fits more."
_NO_POSITIONS = "This model names no limit on its positions, so it may not serve a context as long as memory allows."


def fit(
    target: str,
    *,
    hardware: Hardware | str,
    seq: int | str | None = None,
    batch: int | str | None = None,
    inputs: Sequence[str] | str = (),
    settings: Mapping[str, Any] | None = None,
    lora: int = 16,
    lora_targets: Sequence[str] | str | None = (),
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
    # Mistakes are refused now, and not as a row.
    asked = make_request(settings=None, dtype=None, seq=seq, batch=batch, lora=lora, lora_targets=lora_targets)
    if asked.lora is None:
        raise InputError("lora takes the adapters' rank, such as 16, not None.")
    model: dict[str, Any]
    model = {"inputs": [inputs] if isinstance(inputs, str) else list(inputs), "settings": dict(settings or {})}
    model |= {"batch": asked.batch, "seq": asked.seq, "trust_remote_code": trust_remote_code}
    half = "bf16" if has_dtype(device, "bfloat16") else "16"
    with Progress(is_alone=True) as progress:
        fitter = _Fitter(target, model, hardware, device, progress)
        if half == "16":
            fitter.notes.append(_NO_BFLOAT16.format(device.name, unless_it_has(device, "bfloat16")))
        return fitter.table(setups(half, asked.lora, asked.lora_targets), chunked_loss)


class _Fitter:
    def __init__(
        self, name: str, model: dict[str, Any], named: Hardware | str, device: Hardware, progress: Progress
    ) -> None:
        self._name, self._model, self._device, self._progress = name, model, device, progress
        self._room = known_room(device)
        self._device_name = named if isinstance(named, str) else device.name
        self._stage = ""
        self._runner = Runner()
        self._has_loaded = False
        self._has_only_logits: bool | None = None
        self._trainable: int | None = None
        self._reports: list[Report] = []
        self._errors: list[Exception] = []
        self.notes: list[str] = []

    def table(self, ways: list[Setup], chunked_loss: bool) -> FitTable:
        if chunked_loss:
            ways = [way.adding(chunked_loss=True) if way.trains else way for way in ways]
            self.notes.append("Every way of training has a chunked loss.")
        if not is_library(self._name):
            ways = [way.adding(mode="train" if way.trains else "eval", weight_free=True) for way in ways]
        # Plain inference goes first: it is quick, and what stops its loading is wrong with the target itself.
        order = sorted(range(len(ways)), key=lambda index: ways[index].trains)
        rows: dict[int, list[FitRow]] = {}
        for index in order:
            self._stage = f"Model {len(rows) + 1} of {len(ways)}"
            rows[index] = self._rows_of(ways[index])
        if not self._reports:
            raise self._errors[0]
        first = self._reports[0]
        tokens, samples = first.run.tokens, first.run.samples
        notes = [*self.notes, *(note for report in self._reports for note in report.run.notes)]
        notes = [note for note in (*first.verdict_caveats, *notes) if note != OWN_LOSS]
        return FitTable(
            target=self._name,
            device=self._device,
            params=first.params,
            trainable_params=self._trainable,
            precision=ways[-1].options["precision"],
            seq=self._model["seq"] or (tokens // samples if tokens and samples else None),
            rows=tuple(row for index in sorted(rows) for row in rows[index]),
            notes=tuple(dict.fromkeys(notes)),
        )

    def _rows_of(self, setup: Setup) -> list[FitRow]:
        choices = dict(setup.options)
        precision, trains = choices.pop("precision", None), setup.trains
        choices |= {"hardware": self._device, "weight_free": True}
        choices |= {"dtype": PRECISIONS[precision].weights} if precision else {}
        request = make_request(**self._model, **choices, train=trains)
        options = options_for(self._device, precision, memory=True, weight_free=True, backward=trains)
        rows: list[FitRow] = []

        def measure(loaded: Target, made: Inputs) -> Report:
            if not self._has_loaded and loaded.recipe:  # Nothing was asked for.
                self.notes.append(f"Rows without NF4 keep the config's own quantization: {'; '.join(loaded.recipe)}.")
            self._has_loaded = True
            report, rows[:] = (self._train if trains else self._infer)(setup, loaded, made, request, options)
            return replace(report, rows=self._runner.rows or ())  # They tell which parts of the model ran.

        self._progress.update(f"{self._stage}: loading for {next(iter(setup.names.values()))}")
        try:
            self._reports.append(measure_target(self._name, request, measure))
        except Exception as error:
            if not self._has_loaded:
                raise
            self._errors.append(error)
            return [self._row(setup, optimizer, reason=_reason(error)) for optimizer in setup.names]
        return rows

    def _train(self, setup: Setup, loaded: Target, made: Inputs, request: Request, options: Options) -> _Found:
        """The model is changed as it goes: first to checkpointing, and then perhaps to a chunked loss."""
        if self._has_only_logits is None:
            self._has_only_logits = self._returns_only_logits(loaded, made, request)
            self.notes += [_NEXT_TOKEN] * self._has_only_logits
        if self._has_only_logits and not request.chunked_loss:
            setup = setup.adding(next_token_loss=True)
        rows: list[FitRow] = []
        usable = []
        for optimizer in map(str, setup.names):
            try:
                optimizer_named(optimizer)
                usable.append(optimizer)
            except InputError as error:
                rows.append(self._row(setup, optimizer, reason=_reason(error)))
        plain = replace(request, lora=None, lora_targets=(), quantize="none", chunked_loss=False)

        def add_rows(target: Target, optimizers: list[str], savers: dict[str, bool]) -> Passes:
            needs_loss = "next_token_loss" in setup.options and "chunked_loss" not in savers
            runs = self._runs(_recipe(setup, optimizers[0], savers), target, request, options, optimizers, needs_loss)
            first = runs.first(made)
            rows.extend(self._row(setup, each, savers, **self._figures(runs, first, made, each)) for each in optimizers)
            return first

        first = last = add_rows(loaded, usable, {})
        if request.lora is None:
            self._trainable = first.report.trainable_params
        savers: dict[str, bool] = {}
        for saver, words in _SAVERS.items():
            optimizers = usable if saver == "checkpointing" else self._helped_by_chunks(loaded, request, last, usable)
            if not optimizers:
                break
            change: dict[str, Any] = {saver: True}
            try:
                changed = prepare(replace(loaded, notes=()), replace(plain, **change))
            except InputError as error:
                rows += [self._row(setup, each, savers | change, reason=_reason(error)) for each in optimizers]
                continue
            savers |= change
            try:
                last = add_rows(changed, optimizers, savers)
            except Exception as error:
                rows += [self._row(setup, each, savers, reason=_reason(error)) for each in optimizers]
                break
            self.notes += [f"Rows with {words}: {note}" for note in changed.notes if note not in (OWN_SWITCH, OWN_LOSS)]
        return first.report, sorted(rows, key=lambda row: list(setup.names).index(row.options["optimizer"]))

    def _returns_only_logits(self, loaded: Target, made: Inputs, request: Request) -> bool:
        if request.chunked_loss:  # It has that loss already, and may have had its own.
            self.notes += [_IF_ONLY_LOGITS] * (OWN_LOSS in loaded.notes)
            return False
        return returns_only_logits(loaded.model, made)

    def _helped_by_chunks(self, target: Target, request: Request, passes: Passes, optimizers: list[str]) -> list[str]:
        """A chunked loss gets a row where it may decide: the step does not fit, though its update does."""
        if request.chunked_loss or not has_head(target.model):
            return []
        limit = self._room.fits_up_to
        return [each for each in optimizers if passes.update_peak(each) <= limit < max(passes.levels(each).values())]

    def _infer(self, setup: Setup, loaded: Target, made: Inputs, request: Request, options: Options) -> _Found:
        has_cache = _has_cache(loaded, made)
        if has_cache:
            loaded, made = replace(loaded, make_inputs=partial(_made_prompt, loaded)), _prompt(loaded, made)
            self.notes.append(_PREFILL)
        runs = self._runs(setup.names[None], loaded, request, options, [])
        first = runs.first(made)
        figures = self._figures(runs, first, made, None)
        if tokens := made.tokens or first.report.run.tokens:
            figures |= self._context(runs, first, figures["batch"], tokens, positions_in(loaded.model))
        return first.report, [self._row(setup, None, {"stage": "prefill"} if has_cache else {}, **figures)]

    def _runs(
        self,
        recipe: str,
        target: Target,
        request: Request,
        options: Options,
        optimizers: list[str],
        needs_loss: bool = False,
    ) -> _Runs:
        def run(inputs: Inputs, size: str, bounds: Bounds) -> Passes:
            self._progress.update(f"{self._stage}: {recipe}{size}")
            own = replace(options, backward=next_token_loss(target.model, inputs)) if needs_loss else options
            passes = self._runner.run(target, inputs, own, optimizers, bounds)
            if not size:  # The search's runs are of steps that the table does not show.
                self.notes += passes.report.run.notes
            return passes

        return _Runs(run, target, request, self._room.fits_up_to)

    def _figures(self, runs: _Runs, first: Passes, made: Inputs, optimizer: str | None) -> dict[str, Any]:
        batch, peak = _batch_of(made), max(first.levels(optimizer).values())
        tokens = made.tokens or first.report.run.tokens or 0
        most = max(batch, min(MAX_BATCH, MAX_TOKENS // max(1, tokens // batch)))
        size, limit = self._largest(runs, first, optimizer, "batch", batch, most)
        verdict = self._room.verdict(peak)
        return {"batch": batch, "peak_bytes": peak, "verdict": verdict, "largest_batch": size, "batch_limit": limit}

    def _context(self, runs: _Runs, first: Passes, batch: int, tokens: int, positions: int | None) -> dict[str, Any]:
        most = min(positions or MAX_TOKENS, MAX_TOKENS // batch)
        size, limit = self._largest(runs, first, None, "seq", max(1, tokens // batch), most, positions)
        if positions is None and size and limit != "error":
            self.notes.append(_NO_POSITIONS)
        return {"longest_context": size, "context_limit": limit}

    def _largest(
        self,
        runs: _Runs,
        first: Passes,
        optimizer: str | None,
        flag: str,
        start: int,
        most: int,
        positions: int | None = None,
    ) -> tuple[int, Limit]:
        state = first.updates[optimizer].state
        calls, end, tried = max(MAX_OPERATORS, 2 * first.operators), most, start

        def levels_at(size: int, may_stop: bool) -> Levels:
            nonlocal tried
            tried, ceiling = size, self._room.fits_up_to - state if may_stop else math.inf
            return runs.levels(flag, optimizer, size, Bounds(ceiling, calls if size > start else math.inf))

        search = partial(largest, levels_at, start=start, limit=self._room.fits_up_to, fixed=first.at_start + state)
        while True:
            try:
                size, error = search(most=end)
                break
            except TooLong:  # Calls mostly grow in proportion to the size. If they grow faster, the range is halved.
                end = min(start * calls // first.operators, (start + tried) // 2)
        if error is not None:
            self.notes.append(f"* --{flag} {size + 1} cannot be counted: {summary_of(error)}.")
            return size, "error"
        if size < end:
            return size, "memory"
        if size == positions:
            self.notes.append(f"* The model has positions for {size:,} tokens, and they all fit.")
            return size, "positions"
        self.notes.append(f"* The search for {_ENDED[flag].format(size)}.{_TOO_LONG.format(flag) * (end < most)}")
        return size, "search"

    def _row(
        self, setup: Setup, optimizer: str | None, more: Mapping[str, Any] | None = None, **figures: Any
    ) -> FitRow:
        options = setup.options | ({"optimizer": optimizer} if optimizer else {}) | dict(more or {})
        if "chunked_loss" in options:
            options.pop("next_token_loss", None)
        command = command_for(self._name, self._model | {"hardware": self._device_name} | options)
        recipe = _recipe(setup, optimizer, more or {})
        return FitRow(recipe=recipe, trains=optimizer is not None, options=options, command=command, **figures)


class _Runs:
    """One model's runs, by the size that differs from its request. Optimizers share them."""

    def __init__(
        self, run: Callable[[Inputs, str, Bounds], Passes], target: Target, request: Request, limit: int
    ) -> None:
        self._run, self._target, self._request, self._limit = run, target, request, limit
        self._done: dict[tuple[str, int | None], Passes] = {}

    def first(self, inputs: Inputs) -> Passes:
        passes = self._run(inputs, "", Bounds())
        self._done["batch", _batch_of(inputs)] = self._done["seq", self._request.seq] = passes
        return passes

    def levels(self, flag: str, optimizer: str | None, size: int, bounds: Bounds) -> Levels:
        if (flag, size) not in self._done:
            change: dict[str, Any] = {flag: size}
            inputs = self._target.make_inputs(replace(self._request, **change))
            try:
                self._done[flag, size] = self._run(inputs, f", {flag} {size:,}", bounds)
            except PastCeiling:
                return {"at least": self._limit + 1}
        return self._done[flag, size].levels(optimizer)


def _recipe(setup: Setup, optimizer: str | None, more: Mapping[str, Any]) -> str:
    return " + ".join([setup.names[optimizer], *(words for key, words in _SAVERS.items() if key in more)])


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, FlopwatchError) else f"It fails: {summary_of(error)}."


def _batch_of(inputs: Inputs) -> int:
    """The size that `--batch` would change."""
    sizes = (len(tensor) for tensor in tensors_of((inputs.args, inputs.kwargs)) if tensor.dim())
    return inputs.samples or next(sizes, 1) or 1


def _prompt(target: Target, inputs: Inputs) -> Inputs:
    return replace(inputs, args=(), kwargs=prompt_of(target.model, inputs.args, inputs.kwargs))


def _made_prompt(target: Target, request: Request) -> Inputs:
    return _prompt(target, target.make_inputs(request))


def _has_cache(target: Target, inputs: Inputs) -> bool:
    """Some encoders take a cache, and never fill it."""
    try:
        prompt_of(target.model, inputs.args, inputs.kwargs)
    except InputError:
        return False
    return not is_transformers_model(target.model) or target.model.can_generate()  # type: ignore[attr-defined]
