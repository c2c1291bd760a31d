"""The Triton kernels that `torch.compile` generates, as a trace records them.

A kernel's name lists the operators that it came from, each once, and may list one whose work another kernel does. Its
arguments are whole buffers and the sizes of its loops. So its FLOPs are an estimate: each listed operator once per step
of the loops. Its MACs are exact, or it is uncounted. Its bytes err on the low side: a buffer that is read and written
counts once, and a table, a cache or a sliced buffer only as far as the kernel must have touched it.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import combinations, pairwise

from flopwatch.report.call import Call, CannotPriceError, Cost, Part, TensorSpec
from flopwatch.rules.families.normalization import (
    LAYER_NORM_FLOPS,
    SOFTMAX_BACKWARD_FLOPS,
    SOFTMAX_FLOPS,
    norm_backward_flops,
)
from flopwatch.rules.families.pointwise import WEIGHTS
from flopwatch.rules.families.sizes import read_bytes, row_count
from flopwatch.rules.families.tagged import POINTWISE
from flopwatch.rules.table import builtin, builtin_rules

_LONGEST_NAME = 8
"""In words."""
_MOST_LOOPS = 3

# FLOPs per element. Names have no underscore at either end, since a kernel's name does not show where those belong.
_WEIGHTS = {
    **{name.strip("_"): 1 for name in POINTWISE.split() if name != "clone"},
    **{name.strip("_"): weight for name, weight in WEIGHTS.items()},
    **dict.fromkeys(("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"), 1),
    **dict.fromkeys(("cumsum", "cumprod", "index_add", "scatter_add", "embedding_dense_backward"), 1),
    **dict.fromkeys(("nll_loss_forward", "nll_loss_backward"), 1),
    **dict.fromkeys(
        ("addmm", "baddbmm", "convolution"), 1
    ),  # Their bias, which is often all that a kernel has of them.
    **dict.fromkeys(("native_dropout", "linalg_vector_norm"), 2),
    **dict.fromkeys(("var", "var_mean", "std", "mse_loss", "mse_loss_backward"), 3),
    **dict.fromkeys(("logsumexp", "fused_rms_norm", "native_batch_norm_legit_no_training"), 4),
    **dict.fromkeys(("avg_pool2d", "max_pool2d_with_indices"), 4),  # The smallest window, as its size does not show.
    # Half of these, since one kernel finds the statistics and another applies them.
    **dict.fromkeys(("native_batch_norm_legit", "native_batch_norm_legit_functional", "native_group_norm"), 4),
    **dict.fromkeys(("native_batch_norm_backward", "native_group_norm_backward"), 6),
    **dict.fromkeys(("softmax", "log_softmax", "safe_softmax"), SOFTMAX_FLOPS),
    **dict.fromkeys(("softmax_backward_data", "log_softmax_backward_data"), SOFTMAX_BACKWARD_FLOPS),
    "native_layer_norm": LAYER_NORM_FLOPS,
    "native_layer_norm_backward": norm_backward_flops(False, None, False),
    "fused_rms_norm_backward": norm_backward_flops(True, None, False),
}
_SLICING = {"slice", "select", "split", "split_with_sizes", "unbind", "narrow", "as_strided", "diagonal"}
_PARTIAL_WORDS = {*_SLICING, "embedding", "index", "gather", "scatter", "take", "nll"}
# Inductor may write these out as a multiplication and a sum.
_DECOMPOSED = {"mm", "bmm", "mv", "addmv", "addr", "dot", "vdot", "matmul", "linear", "einsum", "weight_int8pack_mm"}
_WITH_BIAS = {"addmm", "baddbmm"}
_MATRIX_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "int_mm", "scaled_mm", "matmul", "linear"}
_MAY_MULTIPLY = "it may hold a matrix product, whose size its arguments do not show"


@cache
def _known_operators() -> set[str]:
    aten = (op.removeprefix("aten::").strip("_") for op in builtin_rules() if op.startswith("aten::"))
    return {*aten, *_WEIGHTS, *_SLICING, *_DECOMPOSED}


def _operators(call: Call) -> set[str]:
    """Underscores join both the operators and their words, so the longest known name is taken at each point."""
    words = [word for word in call.op.partition("_fused")[2].split("_") if word]
    found, start = set(), 0
    while start < len(words):
        ends = range(min(start + _LONGEST_NAME, len(words)), start, -1)
        end = next((end for end in ends if "_".join(words[start:end]) in _known_operators()), start + 1)
        found.add("_".join(words[start:end]))
        start = end
    return found


def _flops_per_step(operators: set[str]) -> int:
    return sum(_WEIGHTS.get(operator, 0) for operator in operators)


def _last_integers(call: Call, count: int, at_least: int) -> list[int]:
    """The loops' sizes come last, innermost at the end. Other sizes may stand before them."""
    sizes: list[int] = []
    for argument in reversed(call.args[-count:]):
        if type(argument) is not int or argument < 0:
            break
        sizes.insert(0, argument)
    if len(sizes) < at_least or not call.input_tensors:
        raise CannotPriceError("the trace does not record the sizes of its loops")
    return sizes


def _takes_parts(operators: set[str]) -> bool:
    return any(_PARTIAL_WORDS.intersection(operator.split("_")) for operator in operators)


def _steps(call: Call, operators: set[str], least_loops: int, full_buffers: int) -> int:
    """A tiled kernel has more loops, whose sizes look like those of a dynamic shape. Its buffers tell them apart."""
    sizes = _last_integers(call, _MOST_LOOPS, least_loops)
    *tiled, plain = (math.prod(sizes[start:]) for start in range(len(sizes) - least_loops + 1))
    buffers = [tensor.numel for tensor in call.input_tensors]
    for span in tiled:
        # The last buffer is a result, unless all are written in place.
        if span == buffers[-1] or (buffers.count(span) >= full_buffers and not _takes_parts(operators)):
            return span
    return plain


def _traffic(call: Call, operators: set[str], steps: int, loops: list[int], full_buffers: int) -> int:
    """At each step a kernel touches an element in `full_buffers` of its buffers, if it has that many so large."""
    takes_parts = _takes_parts(operators)
    reads_windows = not takes_parts and "pool" in call.op and "backward" not in call.op
    moved, full, larger = 0, 0, []
    for tensor in call.input_tensors:
        if tensor.stored_numel > steps and not reads_windows:
            larger.append(tensor.itemsize)
        elif not takes_parts or tensor.stored_numel in (steps, *loops):
            moved += tensor.nbytes
            full += tensor.stored_numel >= steps
    return moved + steps * sum(sorted(larger)[: max(full_buffers - full, 0)])


@builtin(
    "triton::triton_poi_fused*",
    formula="The listed operators, per element. Uncounted where it may hold a small matrix product.",
    estimate=True,
)
def pointwise_kernel(call: Call) -> Cost:
    operators, tensors = _operators(call), call.input_tensors
    steps = _steps(call, operators, least_loops=1, full_buffers=2)
    # A product's operands both differ in size from its result. Padding has one such input, and a bias is a vector.
    operands = [tensor for tensor in tensors if tensor.numel not in (steps, 1)]
    if not operators & _DECOMPOSED:
        operands = [tensor for tensor in operands if tensor.ndim > 1 and "addmm" in operators]
    # With square matrices, one operand or both have the result's size.
    is_product = bool(operators & {*_DECOMPOSED, *_WITH_BIAS}) and not _takes_parts(operators)
    is_square = is_product and (not _flops_per_step(operators) or any(tensor.numel > steps for tensor in tensors))
    if len(tensors) > 2 and (len(operands) > 1 or is_square):
        raise CannotPriceError(_MAY_MULTIPLY)
    return Cost(
        other_flops=_flops_per_step(operators) * steps, bytes=_traffic(call, operators, steps, [], full_buffers=2)
    )


@builtin(
    "triton::triton_red_fused* triton::triton_per_fused* triton::triton_spl_fused*",
    formula="The listed operators, per element that is reduced or scanned. A lone product of a matrix and a vector has "
    "its MACs, and any other that lists a product is uncounted.",
    estimate=True,
)
def reduction_kernel(call: Call) -> Cost:
    operators = _operators(call)
    rows, length = _last_integers(call, 2, 2)
    steps = _steps(call, operators, least_loops=2, full_buffers=1)
    *operands, result = (tensor.numel for tensor in call.input_tensors)
    # These are mostly listed for their bias alone. A product's operands have a row for each row and column of it.
    has_operands = "baddbmm" in operators or any(a * b == steps * length for a, b in combinations(operands, 2))
    with_bias = operators & _WITH_BIAS if result == rows and has_operands else set()
    if not (products := operators & _DECOMPOSED | with_bias):
        moved = _traffic(call, operators, steps, [rows, length], full_buffers=1)
        return Cost(other_flops=_flops_per_step(operators) * steps, bytes=moved)
    is_alone = len(products) == 1 and not _flops_per_step(operators - with_bias)
    if not is_alone or (sorted(operands), result) != ([length, steps], rows):
        raise CannotPriceError(_MAY_MULTIPLY)
    return Cost(macs=steps, bytes=read_bytes(call))


@builtin(
    "triton::triton_for_fused*",
    formula="1 per element of its buffers, as its name seldom lists operators.",
    estimate=True,
)
def foreach_kernel(call: Call) -> Cost:
    if not call.input_tensors:
        raise CannotPriceError("the trace does not record its shapes")
    return Cost(other_flops=sum(tensor.stored_numel for tensor in call.input_tensors), bytes=read_bytes(call))


@builtin(
    "triton::triton_tem_fused*",
    formula="The MACs of a matrix product or a forward convolution, where its buffers' shapes fix them, and the other "
    "listed operators per element of the result. Attention and all else is uncounted.",
    estimate=True,
)
def template_kernel(call: Call) -> Part:
    operators, tensors = _operators(call), call.input_tensors
    if "flex" in call.op or "attention" in call.op:
        raise CannotPriceError("the trace does not show which pairs its attention computes")
    kinds = operators & {*_MATRIX_PRODUCTS, "convolution"}
    macs_of = _convolution_macs if kinds == {"convolution"} else _product_macs
    found = {}
    if kinds and not operators & {*_SLICING, "convolution_backward", "grouped_mm", "scaled_grouped_mm"}:
        # The operands are neighbours. The result comes last, or first where it is written in place.
        for position, (left, right) in enumerate(pairwise(tensors)):
            results = (tensors[at] for at in (len(tensors) - 1, 0) if at not in (position, position + 1))
            for result in results:
                if macs := macs_of(left, right, result):
                    found[position] = (macs, left, right, result)
                    break
    # Two pairs of operands with no buffer in common may be two products.
    if len({macs for macs, *_ in found.values()}) != 1 or max(found) - min(found) > 1:
        raise CannotPriceError("its buffers' shapes do not fix the size of its product")
    macs, left, right, result = found[min(found)]
    others = list(tensors)
    others.remove(left)
    others.remove(right)
    moved = left.nbytes + right.nbytes + sum(each.nbytes for each in others if each.numel <= result.numel)
    flops = _flops_per_step(operators - {"convolution"}) * result.numel
    # A narrower operand is widened as it is loaded.
    dtype = (right if right.itemsize > left.itemsize else left).dtype
    return Part(Cost(macs=macs, other_flops=flops, bytes=moved), dtype=dtype)


def _product_macs(left: TensorSpec, right: TensorSpec, result: TensorSpec) -> int:
    """0 unless they fit. A buffer has its shape from before any view, so either operand may be transposed."""
    if min(left.ndim, right.ndim) < 2 or not left.numel * right.numel:
        return 0
    is_batched = min(left.ndim, right.ndim) > 2
    batch = math.prod(left.shape[:-2]) if is_batched else 1
    if is_batched and batch != math.prod(right.shape[:-2]):
        return 0
    depths = {row_count(left) // batch, left.shape[-1]} & {row_count(right) // batch, right.shape[-1]}
    fitting = (depth for depth in depths if left.numel * right.numel == batch * depth**2 * result.numel)
    return result.numel * next(fitting, 0)


def _convolution_macs(x: TensorSpec, weight: TensorSpec, result: TensorSpec) -> int:
    """0 unless they fit. Inductor has no template for a transposed one."""
    if not (x.ndim == weight.ndim == result.ndim > 2 and weight.numel):
        return 0
    fits = result.shape[:2] == (x.shape[0], weight.shape[0]) and x.shape[1] % weight.shape[1] == 0
    return result.numel * math.prod(weight.shape[1:]) if fits else 0
