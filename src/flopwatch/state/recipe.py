"""A step in words: its kind, its precision, its optimizer and how that updates."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from torch import Tensor, int32
from torch.nn.parameter import is_lazy

from flopwatch.capture import Options
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.report.report import Report
from flopwatch.state.update import Update
from flopwatch.torch_internals.tensors import inner_tensors

_WAYS = {"aten::_fused_": "fused", "aten::_foreach_": "all weights at once"}
"""By the operators that ran, since an optimizer's default depends on the device and on the weights."""


def has_recipe(options: Options, update: Update) -> bool:
    chosen = (options.hardware, options.precision, options.accumulate > 1, options.optimizer_in_backward)
    return options.says_recipe or any(chosen) or (update.named is not None and not update.named.is_plain)


def precision_words(options: Options, weights: Iterable[Tensor]) -> str:
    """Without a precision, the dtypes that the weights have, the commonest first. Quantized ones have no say."""
    weights = [weight for weight in weights if not is_lazy(weight)]
    plain = [weight for weight in weights if weight.is_floating_point() and not _is_quantized(weight)]
    is_quantized = any(map(_is_quantized, weights))
    words = _plain_words(options, plain)
    return f"{words} where not quantized" if words and is_quantized else words


def _is_quantized(weight: Tensor) -> bool:
    """A subclass may show a float dtype, and hold codes."""
    return any(part.itemsize == 1 or part.dtype is int32 for part in inner_tensors(weight))


def _plain_words(options: Options, weights: list[Tensor]) -> str:
    if options.precision is not None:
        precision = PRECISIONS[options.precision]
        words = precision.words
        if precision.has_master and options.optimizer is None:  # Only an optimizer makes the master copy.
            words = f"{precision.weights} weights{', float32 gradients' * options.trains}"
        return f"{words} ({options.precision})"
    sizes: Counter[str] = Counter()
    for weight in weights:
        sizes[str(weight.dtype).removeprefix("torch.")] += weight.numel()
    return f"{' and '.join(dtype for dtype, _ in sizes.most_common())} weights" if sizes else ""


def recipe_words(kind: str, precision: str, options: Options, update: Update, report: Report) -> str:
    """`kind` names a step that does not differentiate."""
    rows = [row for row in report.rows if row.phase != "forward"]
    operators = {row.op for row in rows if row.phase == "optimizer"}
    if operators or update.kind is not None:
        kind = "training step"
    elif rows:
        kind = "forward and backward, with no optimizer"
    parts = [kind, precision]
    if operators or update.kind is not None:
        name = "its own optimizer" if update.kind is None else update.kind.__name__
        ways = [words for start, words in _WAYS.items() if any(op.startswith(start) for op in operators)][:1]
        if options.optimizer_in_backward:
            ways = [*(way for way in ways if way == "fused"), "each weight inside backward"]
        parts.append(", ".join([name, *(ways or ["one weight at a time"])]))
    if options.accumulate > 1:
        parts.append(f"gradients of {options.accumulate:,} batches added up")
    return "; ".join(filter(None, parts))
