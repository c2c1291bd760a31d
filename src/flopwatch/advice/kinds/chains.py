"""Runs of memory-bound operators in eager code, which a compiler would make into one kernel each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from flopwatch.advice.finding import Finding, name_of, place_of, short_name, time_of
from flopwatch.advice.kinds.attention import unfused_attention
from flopwatch.advice.step import Step
from flopwatch.advice.work import FUSED_PASSES, Work, neighbours
from flopwatch.render import units
from flopwatch.report import paths

_NOT_FUSED = re.compile("embedding|sort|topk|scatter|index_(put|add)|pool|unique|fft|linalg|_foreach|_fused_[as]|cum")
_COPIES = ("aten::_to_copy", "aten::clone", "aten::copy_")
"""Autocast and autograd add these to any model. They fuse, and do not make a run."""
_SLOW_ON_CPU = re.compile(r"aten::_?(exp|log|sin|cos|tan|erf|sigmoid|gelu|silu|mish|soft|bernoulli)(?!.*backward)")
_REDUCES = re.compile("aten::(sum|mean|var|std|var_mean|a?max|a?min|linalg_vector_norm)")
_SHORTEST = 3
_NAMED = 6


def fusible_chains(step: Step) -> Iterator[Finding]:
    runs = list(_runs(step))
    forward = [(run, repeats) for run, repeats in runs if run[0].row.phase == "forward"]
    patterns = {each.pattern for run, _ in forward for each in run}
    saves: dict[Work, float] = {}
    for run, repeats in runs:
        if patterns.intersection(each.pattern for each in run):
            largest = max(each.row.bytes / each.row.calls for each in run)
            # A GPU keeps a row in registers. A CPU's kernel goes over it again after each reduction.
            reductions = sum(each.row.calls for each in run if _REDUCES.fullmatch(each.row.op)) * (not step.is_on_gpu)
            passes = FUSED_PASSES[run[0].row.phase] * repeats + reductions
            share = 1 - passes * largest / sum(each.row.bytes for each in run)
            if share > 0:
                saves.update(dict.fromkeys(run, share) if step.is_on_gpu else _on_cpu(step, run, share))
    if not any(each.row.phase == "forward" for each in saves):
        return
    gains = {each: each.seconds * share for each, share in saves.items()}
    worst = max((run for run, _ in forward), key=lambda run: sum(each.seconds for each in run if each in saves))
    names = list(dict.fromkeys(map(short_name, worst)))
    listed = ", ".join(names[:_NAMED]) + (" and more" if names[_NAMED:] else "")
    where = place_of({each: each.seconds * (not _is_sum(each)) for each in worst})
    kinds = {module.type for module in step.report.modules if module.path in where}
    place = name_of(where) + (f" ({min(kinds)})" if len(kinds) == 1 and all(kinds) else "")
    yield Finding(
        kind="fusible-chain",
        title="Compile the runs of small operators",
        evidence=(
            f"{sum(each.row.calls for each in saves):,} memory-bound calls stand in runs. They move "
            f"{units.size(sum(each.row.bytes for each in saves))}, and take {time_of(step, saves)}. The costliest run"
            f"{f', in {place},' if any(where) else ''} is {listed}."
        ),
        change="model = torch.compile(model)",
        remark="Compiling only that module works too, as may one of torch's own, such as F.gelu or F.rms_norm.",
        numerics="It changes rounding only.",
        basis="A fused run is taken to move 1.5 times what its largest operator does, and in backward twice."
        + " Each reduction adds a pass, and functions such as exp and tanh keep their time." * (not step.is_on_gpu),
        modules=place_of({each: gain * (not _is_sum(each)) for each, gain in gains.items()}),
        op=max(worst, key=lambda each: each.seconds).row.op,
        saves=step.with_overhead(saves),
    )


def _on_cpu(step: Step, run: list[Work], share: float) -> dict[Work, float]:
    """There these functions are bound by arithmetic. A compiler works them out again in backward, to keep less."""
    slow = [each for each in run if _SLOW_ON_CPU.match(each.row.op)]
    rest = sum(each.seconds for each in run if each not in slow)
    again = sum(each.seconds for each in slow if each.row.phase == "forward") * step.trains
    return {each: 0.0 if each in slow or not rest else share - again / rest for each in run}


def _runs(step: Step) -> Iterator[tuple[list[Work], int]]:
    """Each with how often it ran. Calls of one row are apart if a product of the same module ran as often."""
    kernels = [each for each in step.work if each.runs_a_kernel and not each.is_update]
    entered = {module.path: module.calls for module in step.report.modules}
    breaks: dict[tuple[str, str], int] = {}
    for each in kernels:
        if each.row.macs:
            key = (each.pattern, each.row.phase)
            breaks[key] = max(breaks.get(key, 0), each.row.calls)
    # A block's residual sums are one row too, and the products of its submodules stand between them.
    blocks = {outer for pattern, _ in breaks for outer in paths.lineage(pattern)[1:]}

    def repeats_of(each: Work) -> int:
        calls = sum(entered.get(row.module) or 1 for row in each.rows)
        return min(each.row.calls, max(calls, breaks.get((each.pattern, each.row.phase), 0)))

    on_scores = {each for finding in unfused_attention(step) for each in finding.saves}  # That has a better cure.
    for stretch in neighbours(kernels, lambda each: _can_fuse(step, each) and each not in on_scores):
        size = _usual_size(stretch)
        run = [each for each in stretch if _elements(each) <= 2 * size and not _casts_a_weight(each)]
        large = [each for each in run if 2 * _elements(each) >= size]
        repeats = max(map(repeats_of, large), default=1)
        computing = [each for each in large if each.row.op not in _COPIES]
        length = sum(1 if each.pattern in blocks and _is_sum(each) else each.row.calls / repeats for each in computing)
        is_varied = len({each.row.op for each in computing}) > 1  # Else it may be a loop over a list of tensors.
        if is_varied and length >= _SHORTEST:
            yield run, repeats


def _usual_size(run: list[Work]) -> int:
    """That of the tensors with the most traffic. A wider neighbour, such as the sum for a bias, is no part of a run."""
    moved: dict[int, int] = defaultdict(int)
    for each in run:
        moved[_elements(each)] += each.row.bytes * (not _casts_a_weight(each))
    return max(moved, key=lambda size: moved[size])


def _is_sum(work: Work) -> bool:
    return work.row.op in ("aten::add", "aten::add_") and sum(each.ndim > 1 for each in work.tensors[:2]) == 2


def _can_fuse(step: Step, work: Work) -> bool:
    row = work.row
    is_plain = row.op.startswith("aten::") and row.bytes > 0 and not (row.macs or row.uncounted or row.is_transfer)
    return is_plain and not work.reads_a_value and not _NOT_FUSED.search(row.op) and not step.is_compiled(work)


def _casts_a_weight(work: Work) -> bool:
    """Autocast casts a layer's weight, bias and input one after the other, and none feeds the next."""
    return work.row.op == "aten::_to_copy" and bool(work.tensors) and work.tensors[0].ndim < 3


def _elements(work: Work) -> int:
    return max((each.stored_numel for each in work.tensors), default=0)
