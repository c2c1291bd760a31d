"""Goes through a graph in order, works out each shape, and turns each node into calls.

The `onnx` package infers one node at a time. Exports compute their shapes inside the graph, so small values that follow
from constants and sizes are evaluated on the way, and handed to the inference.
"""

from __future__ import annotations

import warnings
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import InferenceError, infer_node_outputs

from flopwatch.importers.onnx.file import MOST_NODES
from flopwatch.importers.onnx.nodes import MOST_VALUES, SHAPE_LOST, Node, Value, attributes_of, shaped
from flopwatch.importers.onnx.operators import EVALUATED, TRANSLATIONS
from flopwatch.importers.onnx.runtime_operators import STANDARD_FORMS
from flopwatch.importers.onnx.scopes import Scopes
from flopwatch.report.call import Call, CannotPriceError
from flopwatch.rules import table

Scope = MutableMapping[str, Value]

MOST_SIZES = 64
"""The elements of a list of sizes, pads or splits."""
_MOST_UNROLLED = 50_000
"""The nodes of all loops whose turns differ."""
_CONSTANT_TYPES = {"value_int": "int64", "value_ints": "int64", "value_float": "float32", "value_floats": "float32"}
_MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError, AttributeError)


class MisfitError(Exception):
    """A node cannot run on the shapes that reach it."""


class Step(NamedTuple):
    node: Node
    calls: tuple[Call, ...]
    times: int = 1


class Walk:
    """`sizes` are those of the named dimensions. With `has_open_sizes`, the file leaves some of its inputs' open."""

    def __init__(
        self, model: onnx.ModelProto, sizes: Mapping[str, int], has_open_sizes: bool, counts_masks: bool
    ) -> None:
        self.steps: list[Step] = []
        self.scopes = Scopes()
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._opsets.setdefault("", self._opsets.get("ai.onnx", 1))
        self._imports = [helper.make_opsetid(*each) for each in self._opsets.items()]
        self._sizes, self._has_open_sizes, self._counts_masks = sizes, has_open_sizes, counts_masks
        self._visits = self._unrolled = 0

    def graph(self, graph: onnx.GraphProto, given: Mapping[str, Value], outer: Scope, module: str = "") -> list[Value]:
        own = {each.name: Value.of_tensor(each, each.name, True) for each in graph.initializer}
        for sparse in graph.sparse_initializer:
            own[sparse.values.name] = Value(helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims))
        scope = ChainMap({**own, **given}, outer)
        declared = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        for proto in graph.node:
            self._visits += 1
            if self._visits > 2 * MOST_NODES:
                raise CannotPriceError("its loops are too long to follow")
            results = self._node(proto, scope, declared, module)
            scope.update(zip(proto.output, results, strict=False))
        return [_find(scope, each.name) for each in graph.output]

    def _node(self, proto: onnx.NodeProto, scope: Scope, declared: Mapping[str, Any], outer: str) -> list[Value]:
        op = f"{'onnx' if proto.domain in ('', 'ai.onnx') else proto.domain}::{proto.op_type}"
        attributes = attributes_of(proto)
        if op == "onnx::Constant":
            return [_constant(proto.output[0], attributes)]
        inputs = [_find(scope, name) if name else None for name in proto.input]
        node = Node(op, attributes, inputs, [Value() for _ in proto.output], counts_masks=self._counts_masks)
        node.module = self.scopes.module_of(proto, node) or outer
        if op in ("onnx::If", "onnx::Loop", "onnx::Scan"):
            self._control_flow(node, scope)
            self._take_declared(node, proto, declared)
            return node.outputs
        self._infer(node, proto)
        self._evaluate(node, proto)
        if op not in TRANSLATIONS:
            self._take_declared(node, proto, declared)
        calls = _calls(node)
        _trace_origins(node, proto)
        self.steps.append(Step(node, () if _computes_sizes(node) else calls))
        return node.outputs

    def _infer(self, node: Node, proto: onnx.NodeProto) -> None:
        domain, inputs, version = proto.domain, node.inputs, self._opsets.get(proto.domain, 1)
        if node.op in STANDARD_FORMS and not node.get("channels_last"):
            name, taken = STANDARD_FORMS[node.op]
            domain, inputs, version = "", inputs[taken], onnx.defs.onnx_opset_version()
            standard = helper.make_node(name, proto.input[taken], proto.output)
            known = onnx.defs.get_schema(name).attributes
            standard.attribute.extend(each for each in proto.attribute if each.name in known)
            proto = standard
        elif domain in ("", "ai.onnx"):
            domain, version = "", self._opsets[""]
        given = {name: value for name, value in zip(proto.input, inputs, strict=True) if value is not None}
        if not onnx.defs.has(proto.op_type, version, domain) or not all(
            each.type.ByteSize() for each in given.values()
        ):
            return
        types = {name: value.type for name, value in given.items()}
        is_quantized = node.op in STANDARD_FORMS and node.kind.startswith("QLinear")
        if is_quantized:  # The standard form takes floats.
            dtype = next(iter(types.values())).tensor_type.elem_type
            types = {name: _with_dtype(each, onnx.TensorProto.FLOAT) for name, each in types.items()}
        data = {
            name: numpy_helper.from_array(value.data)
            for name, value in given.items()
            if value.data is not None and value.data.ndim <= 1
        }
        schema = onnx.defs.get_schema(proto.op_type, version, domain)
        try:
            found = infer_node_outputs(schema, proto, types, data, opset_imports=self._imports)
        except (InferenceError, onnx.checker.ValidationError, RuntimeError, *_MALFORMED) as error:
            # A runtime allows more dtypes and attributes than the standard does. No runtime allows other shapes.
            is_about_shapes = "[ShapeInferenceError]" in str(error) and "type mismatch" not in str(error)
            if is_about_shapes and all(value.spec for value in given.values()):
                raise _misfit(node, proto, str(error).rpartition("Error] ")[2]) from None
            return
        for position, name in enumerate(proto.output):
            if name in found:
                node.outputs[position] = Value(_with_dtype(found[name], dtype) if is_quantized else found[name])
        _check_sizes(node, proto)

    def _evaluate(self, node: Node, proto: onnx.NodeProto) -> None:
        given = {name: value for name, value in zip(proto.input, node.inputs, strict=True) if value is not None}
        first = next(iter(given.values()), Value())
        if node.op in ("onnx::Shape", "onnx::Size"):
            if first.spec is not None:
                sizes = first.spec.shape[node.get("start") : node.get("end")]
                with suppress(OverflowError):
                    node.outputs = [
                        Value.holding(numpy.array(sizes if node.kind == "Shape" else first.spec.numel, "int64"))
                    ]
            return
        data = {name: value.data for name, value in given.items()}
        if node.op == "onnx::CastLike" and (like := node.inputs[1]) and like.spec and first.data is not None:
            data[proto.input[1]] = numpy.zeros((), helper.tensor_dtype_to_np_dtype(like.type.tensor_type.elem_type))
        if node.op not in EVALUATED or any(each is None for each in data.values()):
            return
        if node.kind != "NonZero" and not all(each.spec and each.spec.numel <= MOST_VALUES for each in node.outputs):
            return
        # The evaluator raises what NumPy does. The values then stay unknown, and what needs them is uncounted.
        with suppress(Exception), warnings.catch_warnings(), numpy.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            names = [[helper.make_empty_tensor_value_info(name) for name in each] for each in (data, proto.output)]
            evaluator = ReferenceEvaluator(helper.make_graph([proto], "", *names), opsets=self._opsets)
            for position, result in enumerate(evaluator.run(None, data)):
                inferred = node.outputs[position]
                if inferred.spec is None:
                    node.outputs[position] = Value.holding(numpy.asarray(result))
                else:
                    dtype = helper.tensor_dtype_to_np_dtype(inferred.type.tensor_type.elem_type)
                    inferred.data = numpy.asarray(result, dtype).reshape(inferred.spec.shape)

    def _take_declared(self, node: Node, proto: onnx.NodeProto, declared: Mapping[str, onnx.TypeProto]) -> None:
        """The shapes that the file states. Plain numbers beside open inputs may be left from the export's example."""
        for position, name in enumerate(proto.output):
            if node.outputs[position].spec is None and name in declared:
                stated = onnx.TypeProto()
                stated.CopyFrom(declared[name])
                named = [dim for dim in stated.tensor_type.shape.dim if dim.dim_param in self._sizes]
                for dim in named:
                    dim.dim_value = self._sizes[dim.dim_param]
                if named or not self._has_open_sizes:
                    node.outputs[position] = Value(stated, is_data=True, module=node.module)

    def _control_flow(self, node: Node, scope: Scope) -> None:
        """Counts a body where it is certain how often it runs."""
        start = len(self.steps)
        try:
            node.outputs = {"If": self._branch, "Loop": self._loop, "Scan": self._scan}[node.kind](node, scope)
        except CannotPriceError as error:
            self._repeat(start, 0)
            self.steps.append(Step(node, (_uncounted(node, str(error)),)))
            for each in node.outputs:
                each.is_data = True

    def _repeat(self, start: int, times: int) -> None:
        """With 0 the steps stay, since their weights are still parameters."""
        self.steps[start:] = [step._replace(times=step.times * times) for step in self.steps[start:]]

    def _body(self, node: Node, name: str, inputs: Sequence[Value], scope: Scope) -> list[Value]:
        body = node.attributes[name]
        return self.graph(body, dict(zip([each.name for each in body.input], inputs, strict=True)), scope, node.module)

    def _branch(self, node: Node, scope: Scope) -> list[Value]:
        if condition := node.values(0):
            return self._body(node, "then_branch" if condition[0] else "else_branch", (), scope)
        with suppress(MisfitError):  # The branch that is not taken need not fit.
            one, other = (self._body(node, name, (), scope) for name in ("then_branch", "else_branch"))
            node.outputs = [
                Value(a.type) if a.spec == b.spec and a.spec else Value() for a, b in zip(one, other, strict=True)
            ]
        raise CannotPriceError("which branch runs depends on the data")

    def _loop(self, node: Node, scope: Scope) -> list[Value]:
        limit, condition, *optional = (*node.inputs, None)[: max(len(node.inputs), 2)]
        carried = [each or Value() for each in optional]
        trips, yes = (node.values(0) or [None])[0], Value.holding(numpy.array(True))

        def turn(number: Value, state: list[Value]) -> tuple[Any, list[Value], list[Value]]:
            goes_on, *results = self._body(node, "body", [number, yes, *state], scope)
            return True if condition is None else goes_on.data, results[: len(state)], results[len(state) :]

        def unknown(value: Value) -> Value:
            return replace(value, data=None)

        # First with no values: if that settles everything, all turns are alike.
        start, goes_on = len(self.steps), (condition or yes).data
        again, state, stacked = turn(unknown(Value.holding(numpy.array(0, "int64"))), list(map(unknown, carried)))
        is_steady = all(a.spec and a.spec == b.spec for a, b in zip(carried, state, strict=True))
        is_priced = not any("uncounted" in each.facts for step in self.steps[start:] for each in step.calls)
        if trips is not None and goes_on and again and is_steady and is_priced:
            self._repeat(start, max(trips, 0))
            return [*map(unknown, state), *(_stacked([each], max(trips, 0)) for each in stacked)]
        self._repeat(start, 0)
        turns: list[list[Value]] = []
        while (limit is None or trips is not None) and goes_on is not None:
            if not goes_on or (trips is not None and len(turns) >= trips):
                return [*carried, *(_stacked([each[at] for each in turns], len(turns)) for at in range(len(stacked)))]
            self._unrolled += len(node.attributes["body"].node) + 1
            if self._unrolled > _MOST_UNROLLED:
                raise CannotPriceError("it has too many turns to follow")
            goes_on, carried, results = turn(Value.holding(numpy.array(len(turns), "int64")), carried)
            turns.append(results)
        raise CannotPriceError("how often it runs depends on the data")

    def _scan(self, node: Node, scope: Scope) -> list[Value]:
        if self._opsets[""] < 9:
            raise CannotPriceError("its form before operator set 9 is not followed")
        count, start = node.attributes["num_scan_inputs"], len(self.steps)
        state, scanned = node.tensors[:-count], node.tensors[-count:]
        axes = [axis % each.ndim for axis, each in zip(node.get("scan_input_axes", [0] * count), scanned, strict=True)]
        slices = [shaped(each, each.shape[:at] + each.shape[at + 1 :]) for at, each in zip(axes, scanned, strict=True)]
        results = self._body(
            node, "body", [replace(Value.like(each), is_data=True) for each in (*state, *slices)], scope
        )
        turns, stacked = scanned[0].shape[axes[0]], results[len(state) :]
        self._repeat(start, turns)
        places = node.get("scan_output_axes", [0] * len(stacked))
        return results[: len(state)] + [_stacked([each], turns, at) for each, at in zip(stacked, places, strict=True)]


def _find(scope: Scope, name: str) -> Value:
    if name not in scope:
        raise KeyError(f"nothing makes {name!r} before it is used")
    return scope[name]


def _constant(name: str, attributes: Mapping[str, Any]) -> Value:
    if "value" in attributes:
        return Value.of_tensor(attributes["value"], name, False)
    key = next((key for key in attributes if key in _CONSTANT_TYPES), None)
    return Value() if key is None else Value.holding(numpy.array(attributes[key], _CONSTANT_TYPES[key]))


def _with_dtype(kind: onnx.TypeProto, dtype: int) -> onnx.TypeProto:
    changed = onnx.TypeProto()
    changed.CopyFrom(kind)
    changed.tensor_type.elem_type = dtype
    return changed


def _stacked(turns: Sequence[Value], count: int, axis: int = 0) -> Value:
    specs = {each.spec for each in turns}
    if len(specs) != 1 or (spec := specs.pop()) is None:
        return Value(is_data=True)
    axis %= spec.ndim + 1
    return replace(Value.like(shaped(spec, (*spec.shape[:axis], count, *spec.shape[axis:]))), is_data=True)


def _misfit(node: Node, proto: onnx.NodeProto, why: str) -> MisfitError:
    shapes = ", ".join(str(each.spec) for each in node.inputs if each is not None)
    return MisfitError(f"{proto.name or node.kind} gets {shapes} ({why.strip().rstrip('.'):.160})")


def _check_sizes(node: Node, proto: onnx.NodeProto) -> None:
    """What a runtime refuses, and the inference lets pass."""
    if node.kind not in ("Reshape", "Conv", "MaxPool", "AveragePool"):
        return
    with suppress(CannotPriceError):
        if node.kind == "Reshape" and node[0].numel != node.result.numel:
            raise _misfit(node, proto, f"it cannot be reshaped to {node.result}")
        if node.kind == "Conv" and node[0].shape[1] != node[1].shape[1] * node.get("group", 1):
            raise _misfit(node, proto, "the channels differ")
    sizes = node.outputs[0].type.tensor_type.shape.dim[2:]
    if node.kind != "Reshape" and any(each.HasField("dim_value") and each.dim_value < 1 for each in sizes):
        raise _misfit(node, proto, "the input is smaller than the window")


def _uncounted(node: Node, reason: str) -> Call:
    return Call(node.op, tuple(each and each.spec for each in node.inputs), facts={"uncounted": reason})


def _calls(node: Node) -> tuple[Call, ...]:
    try:
        if table.find(node.op) is None and node.op in TRANSLATIONS:
            return tuple(TRANSLATIONS[node.op](node))
        if table.find(node.op) is None:
            return (_uncounted(node, table.NO_RULE),)
        # A rule of the user's gets the inputs in their order, and the attributes by name.
        plain = {name: value for name, value in node.attributes.items() if _is_plain(value)}
        results = tuple(each.spec for each in node.outputs)
        return (
            Call(node.op, tuple(map(node.optional, range(len(node.inputs)))), plain, results if all(results) else None),
        )
    except CannotPriceError as error:
        return (_uncounted(node, str(error) or SHAPE_LOST),)
    except _MALFORMED:
        return (_uncounted(node, "its inputs or attributes are not those of a known release"),)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _trace_origins(node: Node, proto: onnx.NodeProto) -> None:
    given = [each for each in node.inputs if each is not None]
    reads_sizes = node.op in ("onnx::Shape", "onnx::Size")
    is_data = not reads_sizes and any(each.is_data for each in given[: 1 if node.kind == "CastLike" else None])
    sources = given if node.kind == "Concat" else given[:1]
    stored = () if is_data or reads_sizes else tuple(dict.fromkeys(each for value in sources for each in value.stored))
    if node.op == "onnx::Identity" and len(stored) == 1 and stored[0].name == proto.input[0]:
        # The TorchScript exporter stores weights with equal values once, and names the others like this.
        stored = (replace(stored[0], name=proto.output[0]),)
    for each in node.outputs:
        each.is_data, each.stored, each.module = is_data, stored, node.module if is_data else None


def _computes_sizes(node: Node) -> bool:
    """In PyTorch that is Python's work, and no operator's."""
    tensors = [each for each in (*node.inputs, *node.outputs) if each is not None]
    if node.op in ("onnx::Shape", "onnx::Size"):
        return True
    return all(each.data is not None and each.data.ndim <= 1 and each.data.size <= MOST_SIZES for each in tensors)
