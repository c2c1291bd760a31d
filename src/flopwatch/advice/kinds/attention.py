"""Attention that writes its scores to memory: a product, a softmax over its result, and a product with that."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from flopwatch.advice.finding import Finding, modules_at, time_of
from flopwatch.advice.step import Step
from flopwatch.advice.work import Work
from flopwatch.hardware.rates import Product, rates
from flopwatch.render import units
from flopwatch.report import paths

_SOFTMAX = re.compile(r"aten::_?(safe_|masked_)?softmax|aten::exp2?_?")
_DROPOUT = re.compile("bernoulli|dropout")
_FELL_BACK = "aten::_safe_softmax"
"""Only scaled_dot_product_attention calls it."""
_FEWEST_KEYS = 8
_BACKWARD_WORK = 1.25
"""A fused backward pass finds the scores again: five products where there were four."""


class _Scores(NamedTuple):
    shape: Product
    softmax: Work
    pattern: str
    """Of the module that holds all three steps."""


def unfused_attention(step: Step) -> Iterator[Finding]:
    by_place: dict[str, list[_Scores]] = defaultdict(list)
    # Inductor knows some spellings, and calls the fused kernel for them itself.
    kernels = step.report.compilation.kernels if step.report.compilation else ()
    is_replaced = any("scaled_dot_product" in each.name for each in kernels)
    for scores in _found(step):
        if not (is_replaced and step.is_compiled(scores.softmax)):
            by_place[scores.pattern].append(scores)
    for pattern, found in by_place.items():
        inside = (each for each in step.work if paths.is_within(each.pattern, pattern))
        work = [each for each in inside if any(_handles(each, scores.shape) for scores in found)]
        heaviest = max(found, key=lambda each: each.softmax.seconds)
        # A CPU has no fused kernel with dropout, and runs scaled_dot_product_attention as plain products then.
        needs_no_change = not step.is_on_gpu or (step.has_a_cpus_kernels and heaviest.softmax.row.op == _FELL_BACK)
        if not (needs_no_change and any(_DROPOUT.search(each.row.op) for each in work)):
            yield _fused(step, found, work)


def _found(step: Step) -> Iterator[_Scores]:
    forward = [each for each in step.work if each.row.phase == "forward"]
    layers = {module.path for module in step.report.modules if module.type == "Linear"}
    products = [(at, each, each.product) for at, each in enumerate(forward) if each.product]
    products = [(at, each, shape) for at, each, shape in products if each.row.module not in layers]
    for position, softmax in enumerate(forward):
        if not _SOFTMAX.fullmatch(softmax.row.op):
            continue
        makers = [(each, shape) for at, each, shape in products if at < position and _gives(shape, softmax)]
        for first, shape in makers[-1:]:
            # The second product has the first one's row if their shapes are the same.
            later = ((each, other) for at, each, other in products if at > position or _runs_twice(each, softmax))
            sizes = (shape.batch * shape.rows, shape.columns)
            users = (
                each
                for each, other in later
                if sizes == (other.batch * other.rows, other.depth) or other == _turned(shape, other)
            )
            shared = [set(paths.lineage(first.pattern)) & set(paths.lineage(each.pattern)) for each in users]
            if shared:
                yield _Scores(shape, softmax, max(set().union(*shared), key=len))


def _gives(shape: Product, softmax: Work) -> bool:
    """A lone matrix must be square, or a router's or a classifier's would pass. A sink adds a column."""
    if not softmax.tensors or shape.columns < _FEWEST_KEYS:
        return False
    if shape.batch == 1 and shape.rows != shape.columns:
        return False
    return softmax.tensors[0].numel in (shape.batch * shape.rows * (shape.columns + sink) for sink in (0, 1))


def _runs_twice(product: Work, softmax: Work) -> bool:
    return product.row.calls >= 2 * softmax.row.calls and product.row.op != "aten::addmm"


def _turned(scores: Product, other: Product) -> Product | None:
    """Some write the values first, and so multiply by the scores from the right."""
    fits = {other.depth, other.columns} == {scores.rows, scores.columns} and other.batch == scores.batch > 1
    return other if fits else None


def _handles(work: Work, scores: Product) -> bool:
    if work.is_update:
        return False
    if (shape := work.product) is not None:
        pairs = ({shape.rows, shape.depth}, {shape.rows, shape.columns}, {shape.depth, shape.columns})
        return shape.batch == scores.batch and {scores.rows, scores.columns} in pairs
    sizes = {scores.batch * scores.rows * (scores.columns + sink) for sink in (0, 1)}
    # A wide layer's activations can be as many as the scores.
    sides = {scores.rows, scores.columns, scores.columns + 1}
    squares = (each for each in work.tensors if each.ndim > 1 and each.numel in sizes)
    return not work.row.macs and any(each.shape[-1] in sides or sides.issuperset(each.shape[-3:-1]) for each in squares)


def _fused(step: Step, found: list[_Scores], work: list[Work]) -> Finding:
    scores = max(found, key=lambda each: each.softmax.seconds)
    shape, fell_back = scores.shape, scores.softmax.row.op == _FELL_BACK
    moved = units.size(sum(each.row.bytes for each in work))
    evidence = (
        f"Scores such as {shape.batch:,} x {shape.rows:,} x {shape.columns:,} are written to memory and read back. "
        f"The {sum(each.row.calls for each in work):,} calls on them move {moved}, and take {time_of(step, work)}."
    )
    if fell_back and step.has_a_cpus_kernels:
        evidence += " That is how a CPU runs it, and a GPU may do better by itself."
    if step.is_compiled(scores.softmax):
        evidence += " The calls are those of the eager code."
        evidence += "" if step.report.compilation else " The compiler may have replaced them, which a profile shows."
    return Finding(
        kind="unfused-attention",
        title="Let attention use a fused kernel" if fell_back else "Fuse the attention",
        evidence=evidence,
        change=(
            "with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):"
            if fell_back
            else "F.scaled_dot_product_attention(q, k, v, attn_mask=mask)"
        ),
        remark=(
            "scaled_dot_product_attention ran as plain products. Inside this block a GPU runs the fused kernel, or "
            "says why it cannot. A CPU has none with dropout."
            if fell_back
            else "The mask is bool, and True lets a query see a key; for a causal one, pass is_causal=True instead. "
            'Pass your scale= and dropout_p= too. In Transformers, set attn_implementation="sdpa"; in '
            "nn.MultiheadAttention, need_weights=False. For a bias or a cap on the scores, there is flex_attention."
        ),
        numerics="It changes rounding only.",
        basis=(
            "The products keep their time, backward has one more, and the rest of the work on the scores goes."
            if step.model is None or not step.is_on_gpu
            else f"A fused kernel is taken to run the products at {rates().attention_share:.0%} of the peak, and the "
            "rest of the work on the scores goes. If the mask is causal, it saves more."
        ),
        modules=modules_at(scores.pattern, [each.softmax for each in found]),
        op=scores.softmax.row.op,
        saves=step.with_overhead({each: _share_saved(step, each) for each in work}),
    )


def _share_saved(step: Step, work: Work) -> float:
    """What a CPU's products gain by keeping the scores in cache, they lose to the exponentials."""
    row = work.row
    if not row.macs:
        return 1.0
    more = _BACKWARD_WORK if row.phase == "backward" else 1.0
    if step.model is None or not step.is_on_gpu:
        return 1 - more
    macs = int(row.macs * more)
    return step.share_saved(work, step.model.seconds(row._replace(op="attention", macs=macs, bytes=0)))
