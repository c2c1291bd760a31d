"""Ranks what the kinds find, so that no gain counts twice, and leaves out what gains too little."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

from flopwatch.advice.finding import Finding, Kind
from flopwatch.advice.kinds.alignment import unaligned_shapes
from flopwatch.advice.kinds.attention import unfused_attention
from flopwatch.advice.kinds.batches import data_wait, padding
from flopwatch.advice.kinds.chains import fusible_chains
from flopwatch.advice.kinds.communication import exposed_communication
from flopwatch.advice.kinds.host import host_syncs, launch_bound
from flopwatch.advice.kinds.memory import activation_memory, logits_memory
from flopwatch.advice.kinds.optimizer import optimizer_loop
from flopwatch.advice.kinds.precision import matmul_precision
from flopwatch.advice.step import WAITING, Step
from flopwatch.errors import InputError
from flopwatch.files import PathLike
from flopwatch.hardware.lookup import resolve
from flopwatch.hardware.roofline import peaks_needed
from flopwatch.render import units
from flopwatch.report import paths
from flopwatch.report.records import Hardware, Memory
from flopwatch.report.report import Report

LEAST_SHARE = 0.02
"""Of the step as the earlier advice leaves it. A change must also gain half as much of its work as it is."""
_LEAST_SHARE_OF_A_PEAK_THAT_FITS = 1 / 3
"""Memory is bought with time. Where a step fits, only a large saving is worth a word."""
_LEAST_SHARE_OF_A_SMALL_PEAK = 1 / 2
"""On a GPU with room for twice the peak. Checkpointing, which slows the step, is then not named at all."""

_MemoryKind = Callable[[Step, Memory], Iterator[Finding]]
_FOR_TIME = (
    data_wait,
    exposed_communication,
    launch_bound,
    host_syncs,
    optimizer_loop,
    matmul_precision,
    unaligned_shapes,
    unfused_attention,
    fusible_chains,
    padding,
)


@dataclass(frozen=True, kw_only=True)
class Advice:
    """One change. Its gain is an estimate, and is what it adds to the advice before it."""

    kind: Kind
    module: str
    """A path, or like layers in one name, such as "layers.0-5.attention". Empty for the whole model."""
    modules: tuple[str, ...]
    """The paths that `module` stands for."""
    op: str
    """The operator that it is most about, if there is one."""
    title: str
    evidence: str
    change: str
    """One line of code."""
    remark: str
    """What else there is to know about making the change."""
    numerics: str
    """How the change alters results. Empty if it does not."""
    gain: str
    basis: str
    """How the gain was worked out."""
    saves_seconds: float = 0.0
    saves_bytes: int = 0

    @property
    def text(self) -> str:
        """All of it, as one paragraph."""
        place = f" in {self.module}" if self.module else ""
        change = f"Change: `{self.change}`."
        parts = (f"{self.title}{place}.", self.evidence, change, self.remark, self.numerics, f"Gain: {self.gain}.")
        return " ".join(filter(None, [*parts, self.basis]))

    def __str__(self) -> str:
        return self.text


def advise(report: Report, hardware: Hardware | PathLike | None = None) -> list[Advice]:
    """What to change, the largest gain first. Advice on memory leads if the step does not fit, and else comes last.

    `hardware` defaults to the report's own. Where the report has no times on it, they are estimated from the counts.
    """
    if not isinstance(report, Report):
        raise InputError(f"advise takes a report, as count, profile, read_trace and load give, not {report!r:.80}.")
    device = report.hardware if hardware is None else resolve(hardware, peaks_needed(report))
    if device is None and report.timing is None and report.memory is None:
        raise InputError(
            'This report has neither times nor a device, so no gain can be told. Pass hardware="h100-sxm", or use '
            "flopwatch.profile."
        )
    return advice_for(Step(report, device))


def advice_for(step: Step) -> list[Advice]:
    peak, room = step.report.peak_bytes, step.room
    is_short = peak is not None and room is not None and room.verdict(peak) != "fits"
    for_time = list(_by_time(step))
    if step.is_on_gpu and peak is not None and room is not None and 2 * peak <= room.fits_up_to:
        return [*for_time, *_by_memory(step, [logits_memory], _LEAST_SHARE_OF_A_SMALL_PEAK)]
    least = LEAST_SHARE if is_short else _LEAST_SHARE_OF_A_PEAK_THAT_FITS
    for_memory = list(_by_memory(step, [logits_memory, activation_memory], least))
    return for_memory + for_time if is_short else for_time + for_memory


def _by_time(step: Step) -> Iterator[Advice]:
    """Each gain is taken from what the larger ones have left."""
    found = [finding for kind in _FOR_TIME for finding in kind(step)] if step.seconds else []
    left, rest = dict(step.pieces), step.seconds
    working = step.seconds - step.pieces.get(WAITING, 0.0)  # A slow loader hides nothing that is wrong with the model.
    made: list[tuple[Finding, float]] = []

    def gain(finding: Finding, pieces: dict[object, float] = left) -> float:
        return sum(pieces.get(piece, 0.0) * share for piece, share in finding.saves.items())

    while ready := [each for each in found if each.after in (None, *(earlier.kind for earlier, _ in made))]:
        best = max(ready, key=gain)
        found.remove(best)
        seconds = min(gain(best), rest)
        if seconds >= LEAST_SHARE * rest > 0 and gain(best, step.pieces) >= LEAST_SHARE / 2 * working:
            made.append((best, seconds))
            rest -= seconds
            for piece, share in best.saves.items():
                left[piece] = left.get(piece, 0.0) * (1 - share)
    rest = step.seconds
    for finding, seconds in sorted(made, key=lambda each: -each[1]):
        words = f"about {units.seconds(seconds)}, {units.share(seconds, step.seconds)}"
        if seconds < LEAST_SHARE * step.seconds:
            words += f", or {units.share(seconds, rest)} of what is then left"
        rest -= seconds
        yield _advice(finding, words, saves_seconds=seconds)


def _by_memory(step: Step, kinds: list[_MemoryKind], least_share: float) -> Iterator[Advice]:
    """What is freed at the peak lowers it only down to the next highest moment."""
    if (memory := step.report.memory) is None or not memory.curve or not memory.curve_by_part or not step.trains:
        return
    found = [finding for kind in kinds for finding in kind(step, memory)]
    levels = [level for _, level in memory.curve]

    def lowered(finding: Finding) -> list[int]:
        return [level - freed for level, freed in zip(levels, finding.frees, strict=False)]

    while found:
        best = min(found, key=lambda finding: max(lowered(finding)))
        found.remove(best)
        before, after = max(levels), max(lowered(best))
        if before - after >= least_share * before > 0:
            levels = lowered(best)
            verdict = f" ({step.room.verdict(after)})" if step.room else ""
            words = f"about {units.size(before - after)}, to a peak of {units.size(after)}{verdict}"
            yield _advice(best, words, saves_bytes=before - after)


def _advice(finding: Finding, gain: str, saves_seconds: float = 0.0, saves_bytes: int = 0) -> Advice:
    shared = {each.name: getattr(finding, each.name) for each in fields(Advice) if hasattr(finding, each.name)}
    module = paths.merged_path(finding.modules)
    return Advice(**shared, module=module, gain=gain, saves_seconds=saves_seconds, saves_bytes=saves_bytes)
