"""The modules of a walked graph: their parameters, and the shapes that enter and leave them.

A file does not mark its parameters. They are told from sizes, masks, scales and statistics by how they are used.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from flopwatch.importers.onnx.nodes import Node, Stored, Value
from flopwatch.importers.onnx.operators import VIEWS
from flopwatch.importers.onnx.scopes import owner_in
from flopwatch.report import paths
from flopwatch.report.records import ModuleRecord, Shapes

# The positions of weights and biases. What is stored at any other is no parameter.
_WEIGHTS_AT = {
    kind: positions
    for kinds, positions in (
        ("MatMul MatMulInteger FusedMatMul TransposeMatMul", (0, 1)),
        ("Gemm FusedGemm Einsum", (0, 1, 2)),
        ("Conv ConvTranspose FusedConv BatchNormalization InstanceNormalization GroupNormalization", (1, 2)),
        ("LayerNormalization RMSNormalization SimplifiedLayerNormalization QAttention", (1, 2)),
        ("ConvInteger PRelu MatMulBnb4 BiasGelu FastGelu", (1,)),
        ("RNN GRU LSTM DynamicQuantizeLSTM", (1, 2, 3, 7)),
        ("QLinearMatMul QLinearAdd QLinearMul", (0, 3)),
        ("QLinearConv", (3, 8)),
        ("QGemm", (3, 6)),
        ("DynamicQuantizeMatMul", (1, 4)),
        ("MatMulIntegerToFloat", (1, 6)),
        ("MatMulNBits", (1, 5)),
        ("GatherBlockQuantized", (0,)),
        ("MultiHeadAttention", (3,)),
        ("EmbedLayerNormalization QEmbedLayerNormalization", (2, 3, 4, 5, 6)),
        ("GroupQueryAttention RotaryEmbedding Attention Resize Upsample Where Pad Clip Pow STFT GridSample", ()),
        ("QuantizeLinear DequantizeLinear QLinearConcat QLinearSigmoid QLinearSoftmax Shape Size CastLike", ()),
    )
    for kind in kinds.split()
}
_QUANTIZED = ("int8", "uint8", "int4", "uint4")
_MOST_SHAPES = 16


def records(
    nodes: Sequence[Node], classes: Mapping[str, str], ends: tuple[list[Value], list[Value]]
) -> list[ModuleRecord]:
    """`ends` are the graph's inputs and outputs."""
    known = {"": None} | dict.fromkeys(path for node in nodes for path in reversed(paths.lineage(node.module)))
    owned, tied = _parameters(nodes, known)
    shapes = _shapes(nodes, *ends)
    return [
        ModuleRecord(
            path,
            classes.get(path, ""),
            1,
            owned[path],
            0,
            tied[path],
            shaped_calls=(shapes[path],) if path in shapes else (),
        )
        for path in known
    ]


def _parameters(nodes: Sequence[Node], modules: Mapping[str, None]) -> tuple[Counter[str], Counter[str]]:
    sizes: dict[Stored, int] = {}
    users: dict[Stored, dict[str, None]] = defaultdict(dict)
    scores = {node.inputs[0] for node in nodes if node.kind == "Softmax" and node.inputs}
    # A layer's result on constants, as of a position embedding, still stems from its weight, and is no second use.
    applied: dict[Value | None, set[Stored]] = {}
    for node in nodes:
        earlier = {weight for value in node.inputs for weight in applied.get(value, ())}
        own = {weight: size for weight, size in _weights_of(node) if weight not in earlier}
        applied |= {value: earlier | own.keys() for value in node.outputs if value.stored}
        for weight, size in own.items():
            is_on_scores = node.kind == "Add" and weight.spec.ndim > 2 and scores.intersection(node.outputs)
            if is_on_scores and weight.spec.shape[-2] > 1 and not owner_in(weight.name):
                continue  # An attention mask that the exporter worked out.
            sizes[weight] = size
            users[weight][node.module] = None
    quantized = {each.name.removesuffix("_quantized") for each in sizes if each.name.endswith("_quantized")}
    owned: Counter[str] = Counter()
    tied: Counter[str] = Counter()
    for weight, size in sizes.items():
        if weight.name.endswith("_scale") and weight.name.removesuffix("_scale") in quantized:
            continue
        first, *others = users[weight]
        named = owner_in(weight.name)
        owner = named if named and named in modules else first
        owned[owner] += size
        tied.update({path: size for path in (first, *others) if others and path != owner})
    return owned, tied


def _weights_of(node: Node) -> Iterator[tuple[Stored, int]]:
    positions = (1, 2) if node.op == "com.microsoft::Attention" else _WEIGHTS_AT.get(node.kind)
    if positions is None and node.kind in VIEWS:  # It hands its input on.
        return
    is_constant = not any(each.is_data for each in node.inputs if each is not None)
    for position, value in enumerate(node.inputs):
        for each in value.stored if value is not None else ():
            spec = each.spec
            holds_weights = "float" in spec.dtype or spec.dtype in _QUANTIZED
            if positions is not None:
                is_weight = position in positions and (holds_weights or spec.dtype == "int32") and spec.ndim > 0
            else:
                is_named = bool(owner_in(each.name))
                is_table = node.kind == "Gather" and not is_constant
                is_weight = holds_weights and (spec.numel > 1 or is_named) and (each.is_initializer or is_table)
                is_weight = is_weight and not (is_constant and node.kind in ("Cast", "Concat"))
            if is_weight:
                yield each, _unpacked(node, position) or spec.numel


def _unpacked(node: Node, position: int) -> int:
    """The weights in a tensor of packed bytes; 0 for any other."""
    if node.kind in ("MatMulNBits", "MatMulBnb4") and position == 1:
        return int(node.get("K", 0) * node.get("N", 0))
    if node.kind == "GatherBlockQuantized" and node[0].dtype == "uint8":
        return int(node[0].numel * 8 // (node.get("bits") or 4))
    return 0


def _shapes(nodes: Iterable[Node], inputs: list[Value], outputs: list[Value]) -> dict[str, tuple[Shapes, Shapes]]:
    entering: dict[str, dict[Value, None]] = defaultdict(dict, {"": dict.fromkeys(inputs)})
    leaving: dict[str, dict[Value, None]] = defaultdict(dict, {"": dict.fromkeys(outputs)})
    uses = [(node.module, each) for node in nodes for each in node.inputs if each is not None and each.is_data]
    for user, value in [*uses, *(("", each) for each in outputs)]:
        if user != value.module:
            around_user, around_maker = set(paths.lineage(user)), set(paths.lineage(value.module or ""))
            for path in around_user - around_maker:
                entering[path][value] = None
            for path in around_maker - around_user:
                leaving[path][value] = None

    def listed(values: Iterable[Value]) -> Shapes:
        return tuple(each.spec.shape for each in values if each.spec is not None)[:_MOST_SHAPES]

    return {path: (listed(entering[path]), listed(leaving[path])) for path in {*entering, *leaving}}
