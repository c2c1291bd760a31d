"""Derives a Formula from weight-free counts of one built model."""

from __future__ import annotations

import inspect
import re
import tracemalloc
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from flopwatch.errors import InputError, UncountedWarning, did_you_mean
from flopwatch.planning.formulas.formula import Formula
from flopwatch.planning.formulas.piecewise import Piece, Piecewise, Place, Variable
from flopwatch.planning.formulas.polynomials import Point
from flopwatch.planning.formulas.search import LARGE_BATCH, LARGEST_FITTED_BATCH, Counts, Search
from flopwatch.planning.targets import count_target, step_for
from flopwatch.progress import Progress
from flopwatch.report.report import Report
from flopwatch.state.step import split_arguments
from flopwatch.state.walker import tensors_of
from flopwatch.targets.failures import summary_of
from flopwatch.targets.measuring import Measure, built_target, measure_built, positions_in
from flopwatch.targets.notation import PAST_POSITIONS
from flopwatch.targets.resolution import FixedSizeError
from flopwatch.targets.target import MAX_TOKENS, Inputs, Request, Target, image_size
from flopwatch.targets.user_models import target_from
from flopwatch.weight_free.errors import NeedsRealRunError

_LONGEST, _TIMES = 2**18, 16
"""A formula is checked up to this many tokens, and up to this many times its default size."""

_MOST_REAL_BYTES, _SHORT = 2**24, 32
"""No larger size is tried once Python and NumPy take this much more than at a short one."""

_FOR_MODULES = ("batch", "seq", "size", "backward", "optimizer", "stage", "attention", "strict")
"""The other options would change the user's model."""

_ATTENTION = re.compile(r"^(?!.*multi_head).*(attention|attn)")
"""A fused multi-head operator holds its projections too."""


def formula(
    target: str | Callable[..., Any], args: Any = (), kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Formula:
    """MACs as an exact polynomial in the batch, and in the sequence's length or else a square image's side.

    Args:
        target: Any target of the command line, or a module.
        args: With `kwargs`, a module's example inputs, as for `flopwatch.count`.
        options: Those of `count_target`. `batch`, `seq` and `size` are the formula's defaults. For a model that takes
            both text and images, `size` without `seq` asks for the formula in the image's side.
    """
    known = list(inspect.signature(count_target).parameters)[1:] if isinstance(target, str) else _FOR_MODULES
    if unknown := sorted(options.keys() - known):
        hint = did_you_mean(unknown[0], known) or f" It takes {', '.join(known)}."
        raise InputError(f"The formula of this target takes no {unknown[0]!r}.{hint}")
    if options.get("weight_free") is False:
        raise InputError("A formula comes from weight-free runs at very large sizes. Leave out --real.")
    request, measure = step_for(**{**options, "weight_free": True})
    args, kwargs = split_arguments(args, kwargs)
    if not isinstance(target, str):
        if not callable(target) or isinstance(target, type):
            raise InputError('formula takes a module with its inputs, or a name such as "hf:openai-community/gpt2".')
        name = getattr(target, "__name__", type(target).__name__)
        example = Inputs(args=args, kwargs=kwargs) if args or kwargs else None
        given = replace(target_from(name, target, example, request), users_code=True)
        return formula_of_built(name, given, request, measure)
    if args or kwargs:
        raise InputError('A named target makes its own inputs. Give their shapes as in inputs="1x3x224x224".')
    with built_target(target, request) as built:
        return formula_of_built(target, built, request, measure)


def formula_of_built(name: str, target: Target, request: Request, measure: Measure) -> Formula:
    if target.count_steps is not None:
        raise InputError(
            f"{name} is a pipeline, and has no formula. Ask for that of one part, as in hf:FOLDER/unet or "
            "hf:FOLDER/transformer, or list the sizes that you need in `flopwatch compare --size`."
        )
    target, request = replace(target, weight_free=True), replace(request, weight_free=True)
    with Progress(is_alone=True) as progress:
        return _Deriver(name, target, request, measure, progress).formula()


class _Deriver:
    def __init__(self, name: str, target: Target, request: Request, measure: Measure, progress: Progress) -> None:
        self._name, self._target, self._request, self._measure = name, target, request, measure
        self._progress = progress
        try:
            self._first = measure_built(name, target, request, measure)
        except NeedsRealRunError as error:
            raise InputError(f"{name} has no formula, since its work depends on values. {error}") from error
        self._variable, self._size, is_default = _variable_of(target, request)
        self._batch = request.batch or (self._first.run.samples or 1) // request.accumulate or 1
        self._known: dict[Point, Report] = {(self._batch, self._size): self._first} if is_default else {}
        self._calls: dict[Point, int] = {}
        self._refusals: dict[Point, str] = {}
        self._unlike: dict[Point, str] = {}
        self._needs_rebuilding: set[int] = set()
        self._takes_real_memory = False

    def formula(self) -> Formula:
        search = Search(self._counts, self._size)
        if search.at(self._batch, self._size) is None:
            why = (self._refusals | self._unlike)[self._batch, self._size]
            raise InputError(f"{self._name} has no formula in one {self._variable} for all its inputs. {why}")
        positions = positions_in(self._target.model) if self._variable == "seq" else None
        largest = self._size
        if self._variable is not None:
            wanted = self._largest_wanted(search, positions)
            wanted = self._affordable(search, wanted) if self._target.users_code else wanted
            largest = search.largest(wanted, positions and positions - self._request.spare_positions, self._is_refused)
        is_fixed = self._variable is None or (self._variable == "size" and largest == self._size)
        pieces = search.own_piece() if is_fixed else search.pieces(largest)
        if not any(self._size in piece.sizes for piece in pieces):
            why = next((text for (_, size), text in self._refusals.items() if size == self._size), "")
            raise InputError(
                f"{self._name} has no formula: {why or 'its MACs are no polynomial in the batch.'} "
                "Count each size that you need, as `flopwatch compare` does."
            )
        beyond = sorted((size, text) for (_, size), text in self._refusals.items() if size > largest)
        # Such a refusal names the setting that allows its size. A pixel more than the model's own seldom has one.
        with_cure = [each for each in beyond if each[0] in self._needs_rebuilding and each[0] % self._size == 0]
        refusal = (with_cure or beyond)[0][1] if beyond else ""
        counted = tuple(point for point, counts in search.counts.items() if counts is not None)
        default = self._batch, self._size
        macs = Piecewise(
            pieces=tuple(pieces),
            variable=self._variable,
            default=default,
            counted=counted,
            refusal=refusal,
            is_decode=self._request.spare_positions > 0,
        )
        return Formula(self._known[default], self._notes(pieces, refusal, positions), macs)

    def _is_refused(self, size: int) -> bool:
        return any(size == refused for _, refused in self._refusals)

    def _largest_wanted(self, search: Search, positions: int | None) -> int:
        probe = min(LARGE_BATCH, MAX_TOKENS // self._size), max(self._size // 2, 1)
        if search.at(*probe) is not None and self._calls[probe] != self._calls.get((self._batch, self._size)):
            return 2 * self._size  # A loop over tokens or chunks would take hours on a long sequence.
        if self._variable == "size":
            return _TIMES * self._size
        # The default length of a sound is itself near the longest text's.
        longer = min(max(positions or 0, _TIMES * self._size), MAX_TOKENS // LARGEST_FITTED_BATCH)
        return max(_LONGEST, longer, self._size)

    def _affordable(self, search: Search, wanted: int) -> int:
        """Approaches `wanted` in steps, since what the model builds with NumPy is real even in a weight-free run."""
        own = _peak_real_bytes(partial(self._count, 2, min(self._size, _SHORT)))
        size = self._size
        while size < wanted:
            if _peak_real_bytes(partial(search.at, 2, size)) > own + _MOST_REAL_BYTES:
                self._takes_real_memory = True
                return size
            if search.at(2, size) is None and search.at(1, size) is None:
                break
            size *= 4
        return wanted

    def _counts(self, batch: int, size: int) -> Counts | None:
        report = self._known.get((batch, size)) or self._count(batch, size)
        if report is None:
            return None
        if (batch, size) == (self._batch, self._size):
            self._known[batch, size] = report
        counts: Counter[Place] = Counter()
        calls = 0
        for row in report.rows:
            if row.macs:
                counts[Place(row.module, row.phase, bool(_ATTENTION.match(row.op)))] += row.macs
                calls += row.calls
        self._calls[batch, size] = calls
        return counts

    def _count(self, batch: int, size: int) -> Report | None:
        self._progress.update(f"Counting a batch of {batch}" + (f" at {size:,}" if self._variable else ""))
        sizes: dict[str, Any] = {}
        if self._variable is not None:
            sizes[self._variable] = size if self._variable == "seq" else (size, size)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UncountedWarning)  # The first count has said so.
                request = replace(self._request, batch=batch, **sizes)
                report = measure_built(self._name, self._target, request, self._measure)
        except NeedsRealRunError as error:  # A value is too large to work out. That is no limit of the model's.
            self._unlike[batch, size] = str(error)
            return None
        except Exception as error:  # Each model refuses a size in its own way.
            text = str(error) if isinstance(error, InputError) else f"{summary_of(error)}."
            self._refusals[batch, size] = re.sub(r" Check --[^.]*\.", "", text)  # The user chose none of these sizes.
            if isinstance(error, FixedSizeError):
                self._needs_rebuilding.add(size)
            return None
        # Such a count is not of the same kind, as when a mask is too large to read and so counts as dense.
        if new := [text for kind, text in _limits(report).items() if kind not in _limits(self._first)]:
            self._unlike[batch, size] = new[0]
            return None
        return report

    def _notes(self, pieces: list[Piece], refusal: str, positions: int | None) -> tuple[str, ...]:
        notes, variable = [], self._variable
        if variable is None:
            notes.append("Only the batch varies, since there are no token ids and no image among the inputs.")
        elif len(pieces) == 1 and len(pieces[0].sizes) == 1:
            notes.append(f"Only the batch varies. {refusal or f'No polynomial in {variable} fits the counts.'}")
        elif len(pieces) > 1 or pieces[0].sizes.step > 1:
            notes.append(
                f"The MACs are no single polynomial in {variable}, as with a window, a stride or padding to blocks. "
                "Each holds only for the sizes beside it. Count any other size directly."
            )
        if refusal and sum(len(piece.sizes) for piece in pieces) > 1:
            notes.append(f"It holds up to {pieces[-1].sizes[-1]:,}. {refusal}")
        if unlike := next((text for (_, size), text in self._unlike.items() if size > pieces[-1].sizes[-1]), ""):
            notes.append(f"It is checked up to {pieces[-1].sizes[-1]:,} only. A larger count says: {unlike}")
        if self._takes_real_memory:
            notes.append(f"It is checked up to {pieces[-1].sizes[-1]:,} only, since the model takes real memory.")
        if positions and pieces[-1].sizes[-1] > positions:
            notes.append(f"The model has positions for {positions:,} tokens. Past those it runs, but may do poorly.")
        return tuple(notes)


def _peak_real_bytes(work: Callable[[], object]) -> int:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        work()
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()


def _limits(report: Report) -> dict[str, str]:
    """What a count assumed or could not price, by its words without their numbers."""
    notes = [note for note in report.run.notes if not note.startswith(PAST_POSITIONS.partition("{")[0])]
    return {re.sub(r"[\d,]", "", text): text for text in [*notes, *(f"{op} has no price." for op in report.uncounted)]}


def _variable_of(target: Target, request: Request) -> tuple[Variable | None, int, bool]:
    """What varies beside the batch, its default, and whether the request's own inputs have just that size."""
    inputs = target.make_inputs(request)
    tensors = tensors_of((inputs.args, inputs.kwargs))
    ids = [tensor for tensor in tensors if tensor.dim() == 2 and not tensor.is_floating_point()]
    ids = [tensor for name, tensor in inputs.kwargs.items() if name.endswith("input_ids")] or ids
    image = image_size(inputs)
    if image and request.seq is None and (request.size is not None or inputs.size or not ids):
        return "size", image[0], image[0] == image[1]
    if request.seq is not None or ids:
        length = request.seq or ids[0].shape[-1]
        return "seq", length, all(each.shape[-1] == length for each in ids)
    with suppress(InputError):  # The length of a sound is the dimension that --seq changes.
        other = target.make_inputs(replace(request, seq=1))
        for own, changed in zip(tensors, tensors_of((other.args, other.kwargs)), strict=False):
            if lengths := [old for old, new in zip(own.shape, changed.shape, strict=False) if old != new]:
                return "seq", lengths[0], True
    return None, 1, True
