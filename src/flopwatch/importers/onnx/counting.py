"""From an ONNX model to a report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy
import onnx

from flopwatch.errors import InputError
from flopwatch.importers.onnx import modules
from flopwatch.importers.onnx.file import inlined
from flopwatch.importers.onnx.inputs import Bound, Sizes, bind
from flopwatch.importers.onnx.nodes import SHAPE_LOST, Value
from flopwatch.importers.onnx.walk import MOST_SIZES, MisfitError, Step, Walk
from flopwatch.report.call import CannotPriceError, listing
from flopwatch.report.records import Attention, Run
from flopwatch.report.report import Report
from flopwatch.rules.tally import Tally, estimated_in

_AS_WRITTEN = (
    "This is the ONNX graph as it is written; a runtime may fuse nodes. Its exporter may have folded batch norm into "
    "convolutions, precomputed constants, and merged, copied or dropped weights, so parameters and FLOPs beside the "
    "MACs can differ from the original's."
)
_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
_CACHE_SWITCH = "use_cache_branch"
"""The input by which Optimum's merged decoders choose between a first step and a later one."""


def count_model(
    model: onnx.ModelProto, name: str, chosen: Sizes, attention: Attention = "dense"
) -> tuple[Report, list[Step]]:
    """The report, and the nodes that it is made of."""
    try:
        model = inlined(model, name)
        bound = bind(model.graph, name, chosen)
        inputs = {key: replace(Value.like(spec), is_data=True) for key, spec in bound.specs.items()}
        if _CACHE_SWITCH in inputs:
            has_past = bound.roles.get("past", 0) > 0
            inputs[_CACHE_SWITCH].data = numpy.full(1, has_past)
            bound.notes.append(f"{_CACHE_SWITCH} is taken as {has_past}, since the cache is{' not' * has_past} empty.")
        others = {each.name: Value(each.type, is_data=True) for each in model.graph.input}
        walk = Walk(model, bound.sizes, bool(bound.sizes), counts_masks=attention == "masked")
        outputs = walk.graph(model.graph, inputs, others)
        known = modules.records([step.node for step in walk.steps], walk.scopes.classes, ([*inputs.values()], outputs))
    except InputError:
        raise
    except MisfitError as error:
        cure = "Choose other sizes with --input, --batch, --seq or --size." if bound.sizes else "Export it again."
        raise InputError(f"{name} cannot run on {_shown(bound)}: {error}. {cure}") from None
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, CannotPriceError) as error:
        why = str(error).strip("\"'")
        raise InputError(f"{name} is not a valid ONNX model: {why:.200}. Download or export it again.") from error

    tally = Tally()
    for node, calls, times in walk.steps:
        for each in calls if times else ():
            tally.add(((node.module, "forward"), tally.index_of(each)), times)
    rows = tuple(tally.rows())
    batch, seq = bound.roles.get("batch"), bound.roles.get("seq")
    run = Run(
        model=name,
        inputs=_shown(bound),
        input_specs=tuple(bound.specs.items()),
        attention=attention,
        weight_free=True,
        samples=batch,
        tokens=batch and seq and batch * seq,
        notes=(*bound.notes, _AS_WRITTEN, *_notes(model, walk.steps, attention)),
        estimated=estimated_in(rows),
    )
    return Report(rows=rows, modules=Tally.modules(known, rows), run=run), walk.steps


def _shown(bound: Bound) -> str:
    return listing([f"{name}={spec}" for name, spec in bound.specs.items()])


def _is_external_size(tensor: onnx.TensorProto) -> bool:
    is_small = len(tensor.dims) <= 1 and sum(tensor.dims) <= MOST_SIZES
    return is_small and tensor.data_type == tensor.INT64 and tensor.data_location == tensor.EXTERNAL


def _notes(model: onnx.ModelProto, steps: Sequence[Step], attention: Attention) -> Iterator[str]:
    run = [step for step in steps if step.times]
    lost = [step.node for step in run if any(each.facts.get("uncounted") == SHAPE_LOST for each in step.calls)]
    if lost:
        yield (
            f"Nodes with an unknown shape are uncounted, so the totals are a lower bound. The first is "
            f"{lost[0].kind} in {lost[0].module or 'the top module'}."
        )
        if any(map(_is_external_size, model.graph.initializer)):
            yield (
                "The file keeps even lists of sizes among its external weights, which are not read. Save it again "
                "with onnx.save's default size_threshold."
            )
    unpacked = {node.outputs[0] for node, _, _ in run if node.kind == "DequantizeLinear"}
    if any(node.kind in _PRODUCTS and unpacked.intersection(node.inputs) for node, _, _ in run):
        yield "Products after DequantizeLinear count in floats, as written. A runtime may run them in integers."
    if any(
        node.kind.endswith(("RNN", "GRU", "LSTM")) and any(each.is_data for each in node.inputs[4:5] if each)
        for node, _, _ in run
    ):
        yield "Recurrent layers count every step of every sample, since the samples' lengths depend on the data."
    if any(node.kind == "GroupQueryAttention" and not node.values(6) for node, _, _ in run):
        yield "GroupQueryAttention is taken to use all of its cache, since the used length depends on the data."
    if attention == "masked":
        yield "Only the causal flags and windows of fused attention nodes hide pairs. Mask tensors hide none."
