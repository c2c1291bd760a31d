"""Sorting, searching and histograms. A comparison is one FLOP, and logarithms are to base 2, rounded up."""

from __future__ import annotations

from flopwatch.report.cost import Cost
from flopwatch.rules.call import Call, TensorSpec
from flopwatch.rules.families.sizes import INDEX_BYTES, ceil_log2, length, required, slices, work
from flopwatch.rules.table import builtin


def _with_indices(source: TensorSpec, count: int) -> int:
    return count * (source.itemsize + INDEX_BYTES)


def _count(value: object) -> int:
    return value.numel if isinstance(value, TensorSpec) else 1


@builtin("sort", formula="n log n per slice of n.", estimate=True)
def sort(call: Call) -> Cost:
    source = call.args[0]
    # The stable overload has its flag before the dim.
    is_stable_overload = "stable" in call.kwargs or len(call.args) > 3
    dim = call.arg(2 if is_stable_overload else 1, "dim", -1)
    return work(call, source.numel * ceil_log2(length(source, dim)), writes=_with_indices(source, source.numel))


@builtin("mode", formula="n log n per slice of n.", estimate=True)
def mode(call: Call) -> Cost:
    source, dim = call.args[0], call.arg(1, "dim", -1)
    return work(call, source.numel * ceil_log2(length(source, dim)), writes=_with_indices(source, slices(source, dim)))


@builtin("topk", formula="n log (k + 1) per slice of n.", estimate=True)
def topk(call: Call) -> Cost:
    source, k = call.args[0], required(call, 1, "k")
    kept = k * slices(source, call.arg(2, "dim", -1))
    return work(call, source.numel * ceil_log2(k + 1), writes=_with_indices(source, kept))


@builtin("kthvalue median nanmedian", formula="2 per element, as in quickselect.", estimate=True)
def select(call: Call) -> Cost:
    source = call.args[0]
    dim = call.arg(2, "dim", -1) if call.op == "aten::kthvalue" else call.arg(1, "dim")
    written = source.itemsize if dim is None else _with_indices(source, slices(source, dim))
    return work(call, 2 * source.numel, writes=written)


@builtin("_unique _unique2 unique_dim", formula="A sort, and 1 per element.", estimate=True)
def unique(call: Call) -> Cost:
    source = call.args[0]
    items = length(source, call.arg(1, "dim", 0)) if call.op == "aten::unique_dim" else source.numel
    return work(call, source.numel * (ceil_log2(items) + 1))


@builtin("unique_consecutive unique_dim_consecutive bincount", formula="1 per element.")
def one_pass(call: Call) -> Cost:
    return work(call, call.args[0].numel)


@builtin("searchsorted bucketize", formula="log (n + 1) per value, among n boundaries.")
def search(call: Call) -> Cost:
    boundaries, values = call.args[:2] if call.op == "aten::searchsorted" else call.args[1::-1]
    steps = ceil_log2(length(boundaries, -1) + 1)
    return work(call, _count(values) * steps, writes=_count(values) * INDEX_BYTES)


@builtin("isin", formula="A sort of the n test elements, and log (n + 1) per value.", estimate=True)
def isin(call: Call) -> Cost:
    values, tests = map(_count, call.args[:2])
    return work(call, tests * ceil_log2(tests) + values * ceil_log2(tests + 1), writes=values)


@builtin("_histogramdd_bin_edges", formula="2 per element, for the range.")
@builtin(
    "histc histogram _histogramdd_from_bin_cts _histogramdd_from_bin_tensors",
    formula="4 per element, to find its bin and add to it.",
    estimate=True,
)
def histogram(call: Call) -> Cost:
    return work(call, (2 if call.op.endswith("edges") else 4) * call.args[0].numel)
