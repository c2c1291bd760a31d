"""The fused and quantized operators that ONNX Runtime's tools write. The `onnx` package does not know their shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from flopwatch.importers.onnx.attention import RUNTIME
from flopwatch.importers.onnx.nodes import Node, call, shaped, typed
from flopwatch.importers.onnx.operators import TRANSLATIONS, affine, integer_product, matrix, norm, translates
from flopwatch.report.call import Call, CannotPriceError, TensorSpec
from flopwatch.rules.families.sizes import broadcast

STANDARD_FORMS: dict[str, tuple[str, slice]] = {
    f"{RUNTIME}::{name}": (standard, inputs)
    for names, inputs in (
        ("QLinearAdd QLinearMul", slice(0, 4, 3)),
        ("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearAveragePool QLinearGlobalAveragePool", slice(1)),
        ("QLinearConcat", slice(2, None, 3)),
        ("FusedConv FusedGemm", slice(3)),
        ("QuantizeLinear DequantizeLinear GridSample Trilu", slice(None)),
    )
    for name in names.split()
    for standard in [name.removeprefix("QLinear").removeprefix("Fused")]
}
"""Those that have the shapes of a standard operator: its name, and which of the inputs it takes."""


@translates(*(op.partition("::")[2] for op in STANDARD_FORMS), domain=RUNTIME)
def as_standard(node: Node) -> Iterator[Call]:
    name, inputs = STANDARD_FORMS[node.op]
    yield from TRANSLATIONS[f"onnx::{name}"](replace(node, op=f"onnx::{name}", inputs=node.inputs[inputs]))
    if node.kind == "FusedConv" and node.optional(3):
        yield call("add", node.result, node.result, node[3])
    if activation := node.get("activation"):
        yield from TRANSLATIONS[f"onnx::{activation}"](replace(node, op=f"onnx::{activation}", inputs=node.outputs))


def _product_of(left: TensorSpec, right: TensorSpec, dtype: str) -> TensorSpec:
    columns = right.shape[-1:] if right.ndim > 1 else ()
    return TensorSpec((*broadcast((left.shape[:-2], right.shape[:-2])), *left.shape[-2:-1], *columns), dtype)


@translates("FusedMatMul TransposeMatMul", domain=RUNTIME)
def fused_product(node: Node) -> Iterator[Call]:
    def operand(spec: TensorSpec, letter: str) -> TensorSpec:
        if node.get(f"transBatch{letter}"):
            spec = shaped(spec, (*spec.shape[1:-1], spec.shape[0], spec.shape[-1]))
        return matrix(spec, node.get(f"trans{letter}"))

    left, right = operand(node[0], "A"), operand(node[1], "B")
    node.gives(_product_of(left, right, left.dtype))
    yield call("matmul", node.result, left, right)
    if node.get("alpha", 1) != 1:
        yield call("mul", node.result, node.result)


@translates("DynamicQuantizeMatMul MatMulIntegerToFloat", domain=RUNTIME)
def scaled_product(node: Node) -> Iterator[Call]:
    node.gives(_product_of(node[0], node[1], node[2].dtype))
    return integer_product(node[0], node[1], node.result, node.optional(4 if "Dynamic" in node.kind else 6))


@translates("QGemm", domain=RUNTIME)
def quantized_gemm(node: Node) -> Iterator[Call]:
    left, right = matrix(node[0], node.get("transA")), matrix(node[3], node.get("transB"))
    node.gives(_product_of(left, right, (node.optional(8) or node[1]).dtype))
    yield affine(typed(node.result, left.dtype), left, right, node.optional(6))


@translates("MatMulNBits MatMulBnb4", domain=RUNTIME)
def packed_product(node: Node) -> Iterator[Call]:
    x, columns = node[0], node.attributes["N"]
    if not node.get("transB", 1):
        raise CannotPriceError("its weight is not transposed")
    node.gives(shaped(x, (*x.shape[:-1], columns)))
    packed = shaped(node[1], (columns, node[1].numel // columns))
    scales = (shaped(each, (each.numel,)) for each in (node[2], node.optional(3)) if each)
    yield call("flopwatch_quantized::mm", node.result, x, (packed, *scales), None, None)
    if bias := node.optional(5):
        yield call("add", node.result, node.result, bias)


@translates("GatherBlockQuantized", domain=RUNTIME)
def packed_gather(node: Node) -> Iterator[Call]:
    table, axis = node[0], node.get("gather_axis", 0) % node[0].ndim
    shape = (*table.shape[:axis], *node[1].shape, *table.shape[axis + 1 :])
    per_byte = 8 // node.get("bits", 4) if table.dtype == "uint8" else 1
    node.gives(shaped(node[2], (*shape[:-1], shape[-1] * per_byte)))
    yield call("gather", shaped(table, shape), table, node[1])
    yield call("dequantize", node.result, typed(node.result, table.dtype))


@translates("DynamicQuantizeLSTM", domain=RUNTIME)
def quantized_lstm(node: Node) -> Iterator[Call]:
    x, (directions, hidden, gate_rows) = node[0], node[2].shape
    state = shaped(x, (directions, x.shape[1], hidden))
    node.gives(shaped(x, (x.shape[0], *state.shape)), state, state)
    matrices = [shaped(node[position], (gate_rows, node[position].shape[1])) for position in (1, 2)]
    biases = [shaped(x, (gate_rows,))] * (2 if node.optional(3) else 0)
    yield call("quantized_lstm", node.result, x, None, tuple((matrices + biases) * directions), None)


@translates("Gelu FastGelu BiasGelu QuickGelu", domain=RUNTIME)
def activation(node: Node) -> Iterator[Call]:
    x = node[0]
    node.gives(x)
    if bias := node.optional(1):
        yield call("add", x, x, bias)
    if node.kind == "QuickGelu" and node.get("alpha") != 1:
        yield call("mul", x, x)
    yield call("silu" if node.kind == "QuickGelu" else "gelu", x, x)


@translates("SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=RUNTIME)
def residual_norm(node: Node) -> Iterator[Call]:
    x, is_rms = node[0], "Simplified" in node.kind
    node.gives(x, None, None, x)
    yield from (call("add", x, x, each) for each in (node[1], node.optional(3 if is_rms else 4)) if each)
    yield norm(x, node[2], None if is_rms else node.optional(3), is_rms)


@translates("EmbedLayerNormalization QEmbedLayerNormalization", domain=RUNTIME)
def embeddings_and_norm(node: Node) -> Iterator[Call]:
    ids, is_quantized = node[0], node.kind.startswith("Q")
    x = shaped(node[8 if is_quantized else 2], (*ids.shape, node[2].shape[1]))
    node.gives(x, TensorSpec(ids.shape[:1], "int32"), x)
    tables = [table for table in map(node.optional, (2, 3, 4)) if table]
    for table in tables:
        yield call("embedding", typed(x, table.dtype), table, ids)
        if is_quantized:
            yield call("dequantize", x, typed(x, table.dtype))
    yield from (call("add", x, x, x) for _ in tables[1:])
    yield norm(x, node[5], node.optional(6), is_rms=False)
