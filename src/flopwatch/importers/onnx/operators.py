"""What each standard ONNX operator is in the rule table's terms. Prices are the table's alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from flopwatch.importers.onnx.nodes import Node, call, shaped, typed
from flopwatch.report.call import Call, CannotPriceError, TensorSpec
from flopwatch.rules.families.sizes import broadcast

Translation = Callable[[Node], Iterable[Call]]
T = TypeVar("T", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}


def _pairs(text: str) -> dict[str, str]:
    """From "Name" or "Name:aten_name"."""
    return {name: own or name.lower() for name, _, own in (word.partition(":") for word in text.split())}


VIEWS = _pairs(
    "Identity:alias Dropout:alias Reshape:view Flatten:view Squeeze Unsqueeze Transpose:permute Expand Slice Split "
    "Shape:size Size:numel SplitToSequence:split SequenceAt:alias SequenceConstruct:alias SequenceEmpty:alias "
    "SequenceInsert:alias SequenceErase:alias SequenceLength:size Optional:alias OptionalGetElement:alias "
    "OptionalHasElement:size"
)
_POINTWISE = _pairs(
    "Abs Acos Acosh Add And:logical_and Asin Asinh Atan Atanh BitShift:bitwise_left_shift BitwiseAnd:bitwise_and "
    "BitwiseNot:bitwise_not BitwiseOr:bitwise_or BitwiseXor:bitwise_xor Ceil Celu Clip:clamp Cos Cosh Div Elu Equal:eq "
    "Erf Exp Expm1 Floor Gelu Greater:gt GreaterOrEqual:ge HardSigmoid HardSwish IsInf IsNaN LeakyRelu:leaky_relu "
    "Less:lt LessOrEqual:le Log Log1p Mish Mod:remainder Mul Neg Not:logical_not Or:logical_or Pow Reciprocal Relu "
    "PRelu:_prelu_kernel Round Selu:elu Shrink:softshrink Sigmoid Sign Sin Sinh Softplus Sqrt Sub Swish:silu Tan Tanh "
    "ThresholdedRelu:threshold Where Xor:logical_xor"
)
_FOLDS = _pairs("Sum:add Mean:add Max:maximum Min:minimum")
# Their rules read the first input and the result, and no other argument.
_OF_ONE_TENSOR = _pairs(
    "ReduceSum:sum ReduceMean:mean ReduceProd:prod ReduceMax:amax ReduceMin:amin ArgMax ArgMin Hardmax:argmax "
    "ReduceL1:linalg_vector_norm ReduceL2:linalg_vector_norm ReduceSumSquare:linalg_vector_norm GlobalMaxPool:amax "
    "ReduceLogSumExp:logsumexp GlobalAveragePool:mean GlobalLpPool:linalg_vector_norm CumSum CumProd Softmax:_softmax "
    "LogSoftmax:_log_softmax Tile:repeat Pad:constant_pad_nd Trilu:triu DepthToSpace:pixel_shuffle NonZero "
    "SpaceToDepth:pixel_unshuffle ReverseSequence:flip Bernoulli RandomNormalLike:randn_like "
    "RandomUniformLike:rand_like Multinomial"
)
_FILLS = _pairs(
    "ConstantOfShape:full Range:arange EyeLike:eye RandomNormal:randn RandomUniform:rand OneHot:zeros "
    "HannWindow:hann_window HammingWindow:hamming_window BlackmanWindow:blackman_window"
)

EVALUATED = {
    f"onnx::{name}"
    for name in (*VIEWS, *_POINTWISE, *_FOLDS, *_OF_ONE_TENSOR, *_FILLS, "Cast", "CastLike", "Concat")
    if not name.startswith(("Random", "Bernoulli", "Multinomial", "Dropout", "Optional")) and "Sequence" not in name
} | {f"onnx::{name}" for name in ("Gather", "GatherElements", "GatherND", "ScatterND", "ScatterElements")}
"""Cheap and repeatable, so they are run where their inputs are small and known."""


def translates(*names: str, domain: str = "onnx") -> Callable[[T], T]:
    def register(function: T) -> T:
        TRANSLATIONS.update({f"{domain}::{name}": function for name in " ".join(names).split()})
        return function

    return register


@translates(*VIEWS)
def view(node: Node) -> Iterator[Call]:
    if node.kind == "Dropout" and node.values(2) == [True]:  # In training mode.
        yield call("native_dropout", node[0], node[0], (node.values(1) or [0.5])[0], True)
    else:
        yield Call(f"aten::{VIEWS[node.kind]}")


@translates(*_POINTWISE)
def pointwise(node: Node) -> Iterator[Call]:
    yield call(_POINTWISE[node.kind], node.result, *node.tensors)


@translates(*_FOLDS)
def fold(node: Node) -> Iterator[Call]:
    so_far, *others = node.tensors
    for other in others:
        result = shaped(so_far, broadcast((so_far.shape, other.shape)))
        yield call(_FOLDS[node.kind], result, so_far, other)
        so_far = result
    yield call("div", so_far, so_far) if node.kind == "Mean" else Call("aten::alias")


@translates("Softsign")
def softsign(node: Node) -> Iterator[Call]:
    return (call(op, node[0], node[0], 1) for op in ("abs", "add", "div"))


@translates("ReduceLogSum")
def log_of_sum(node: Node) -> Iterator[Call]:
    yield call("sum", node.result, node[0])
    yield call("log", node.result, node.result)


@translates(*_OF_ONE_TENSOR)
def of_one_tensor(node: Node) -> Iterator[Call]:
    yield call(_OF_ONE_TENSOR[node.kind], node.result, node[0])


@translates(*_FILLS)
def fill(node: Node) -> Iterator[Call]:
    yield call(_FILLS[node.kind], node.result, node.result.shape)


@translates("Cast CastLike")
def cast(node: Node) -> Iterator[Call]:
    yield Call("aten::alias") if node[0] == node.result else call("_to_copy", node.result, node[0])


@translates("Concat")
def concat(node: Node) -> Iterator[Call]:
    yield call("cat", node.result, node.tensors)


@translates("ConcatFromSequence")
def concat_sequence(node: Node) -> Iterator[Call]:
    yield call("cat", node.result, (node.result,))


@translates("Gather GatherElements GatherND Compress")
def gather(node: Node) -> Iterator[Call]:
    if node.kind == "Gather" and not node[1].ndim:
        yield Call("aten::select")
    elif node.kind == "Gather" and node[0].ndim == 2 and not node.get("axis"):
        yield call("embedding", node.result, node[0], node[1])
    else:
        yield call("gather", node.result, node[0], node[1])


@translates("Scatter ScatterElements ScatterND")
def scatter(node: Node) -> Iterator[Call]:
    op = "index_copy" if node.get("reduction", "none") == "none" else "index_reduce"
    yield call(op, node.result, node[0], 0, node[1], node[2])


@translates("TopK")
def top(node: Node) -> Iterator[Call]:
    axis = node.get("axis", -1)
    yield call("topk", node.result, node[0], node.result.shape[axis], axis)


@translates("MaxPool AveragePool LpPool")
def pool(node: Node) -> Iterator[Call]:
    kernel = node.attributes["kernel_shape"]
    yield call(f"{'max' if node.kind == 'MaxPool' else 'avg'}_pool{len(kernel)}d", node.result, node[0], kernel)
    if node.kind == "LpPool":
        yield from (call("pow", each, each, node.get("p", 2)) for each in (node[0], node.result))


@translates("Resize Upsample")
def resize(node: Node) -> Iterator[Call]:
    x, mode = node[0], node.get("mode", "nearest")
    changed = [axis for axis in range(x.ndim) if x.shape[axis] != node.result.shape[axis]]
    if mode != "nearest" and changed and changed[0] < 2:
        raise CannotPriceError("it interpolates along the batch or the channels")
    prefix = "" if mode == "nearest" else ("", "bi", "tri")[x.ndim - 3]
    op = f"upsample_{prefix}{mode.removeprefix('bi')}{min(max(x.ndim - 2, 1), 3)}d"
    yield call(f"_{op}_aa" if node.get("antialias") and prefix else op, node.result, x)


@translates("GridSample")
def grid_sample(node: Node) -> Iterator[Call]:
    mode = ("linear", "nearest", "cubic").index(node.get("mode", "linear").removeprefix("bi"))
    yield call(f"grid_sampler_{node[0].ndim - 2}d", node.result, node[0], node[1], mode)


@translates("STFT")
def short_time_transform(node: Node) -> Iterator[Call]:
    window, (batch, frames) = node.optional(2), node.result.shape[:2]
    points = window.numel if window else (node.values(3) or [node[0].shape[1]])[0]
    framed = shaped(node[0], (batch, frames, points))
    if window:
        yield call("mul", framed, framed, window)
    yield call("_fft_r2c" if node[0].shape[-1] == 1 or node[0].ndim == 2 else "_fft_c2c", node.result, framed, (2,))


@translates("BatchNormalization")
def batch_norm(node: Node) -> Iterator[Call]:
    yield call("native_batch_norm", node[0], *node.tensors, bool(node.get("training_mode")))


@translates("InstanceNormalization GroupNormalization")
def group_norm(node: Node) -> Iterator[Call]:
    node.gives(node[0])
    yield call("native_group_norm", node[0], *node.tensors, None, None, None, node.get("num_groups", node[0].shape[1]))


def norm(x: TensorSpec, weight: TensorSpec, bias: TensorSpec | None, is_rms: bool, axis: int = -1) -> Call:
    if is_rms:
        return call("_fused_rms_norm", x, x, x.shape[axis:], weight)
    return call("native_layer_norm", x, x, x.shape[axis:], weight, bias)


@translates("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(node: Node) -> Iterator[Call]:
    node.gives(node[0])
    yield norm(node[0], node[1], node.optional(2), node.kind != "LayerNormalization", node.get("axis", -1))


@translates("LpNormalization")
def unit_norm(node: Node) -> Iterator[Call]:
    x = node[0]
    norms = shaped(x, (x.numel // max(x.shape[node.get("axis", -1)], 1),))
    yield call("linalg_vector_norm", norms, x)
    yield call("div", x, x, norms)


@translates("LRN")
def local_response_norm(node: Node) -> Iterator[Call]:
    """As PyTorch computes it."""
    x = node[0]
    yield call("mul", x, x, x)
    yield call("avg_pool1d", x, x, (node.attributes["size"],))
    yield from (call(op, x, x, node.get("beta", 0.75) if op == "pow" else 1) for op in ("mul", "add", "pow"))
    yield call("div", x, x, x)


@translates("QuantizeLinear")
def quantize(node: Node) -> Iterator[Call]:
    yield call("quantize_per_tensor", node.result, node[0])


@translates("DynamicQuantizeLinear")
def quantize_dynamically(node: Node) -> Iterator[Call]:
    yield call("quantize_per_tensor_dynamic", node.result, node[0])


@translates("DequantizeLinear")
def dequantize(node: Node) -> Iterator[Call]:
    yield call("quantized_decomposed::dequantize_per_tensor", node.result, node[0])


@translates("MatMul MatMulInteger QLinearMatMul")
def product(node: Node) -> Iterator[Call]:
    yield call("matmul", node.result, node[0], node[3 if node.kind == "QLinearMatMul" else 1])


def matrix(spec: TensorSpec, is_transposed: object) -> TensorSpec:
    return shaped(spec, (*spec.shape[:-2], *spec.shape[:-3:-1])) if is_transposed else spec


def affine(result: TensorSpec, left: TensorSpec, right: TensorSpec, bias: TensorSpec | None) -> Call:
    if bias is None:
        return call("matmul", result, left, right)
    return call("addmm", result, bias, left, right)


@translates("Gemm")
def gemm(node: Node) -> Iterator[Call]:
    bias = node.optional(2) if node.get("beta", 1) else None
    yield affine(node.result, matrix(node[0], node.get("transA")), matrix(node[1], node.get("transB")), bias)


@translates("Conv ConvTranspose ConvInteger QLinearConv")
def convolution(node: Node) -> Iterator[Call]:
    x, weight = node[0], node[3 if node.kind == "QLinearConv" else 1]
    bias = None if node.kind == "ConvInteger" else node.optional(8 if node.kind == "QLinearConv" else 2)
    settings = (None, None, None, node.kind == "ConvTranspose", None, node.get("group", 1))
    yield call("convolution", node.result, x, weight, bias, *settings)


@translates("RNN GRU LSTM")
def recurrent(node: Node) -> Iterator[Call]:
    """As the kernel that runs a whole layer on a GPU."""
    weights = tuple(filter(None, (node[1], node[2], node.optional(3))))
    directions, _, hidden = node[2].shape
    mode = {"RNN": 1, "LSTM": 2, "GRU": 3}[node.kind]
    settings = (mode, hidden, 0, 1, bool(node.get("layout")), 0.0, False, directions == 2)
    states = shaped(node[0], (*node[0].shape[:2], directions * hidden))
    yield call("_cudnn_rnn", states, node[0], weights, 2 * len(weights) - 2, None, None, None, *settings)


@translates("Einsum")
def einsum(node: Node) -> Iterator[Call]:
    """From left to right, as torch.einsum does without opt_einsum."""
    terms, arrow, written = node.attributes["equation"].replace(" ", "").partition("->")
    operands = [_labelled(term, spec) for term, spec in zip(terms.split(","), node.tensors, strict=True)]
    kept = set(written if arrow else (label for label in terms if terms.count(label) == 1))

    def tensor(*sizes: int) -> TensorSpec:
        return shaped(node[0], sizes)

    def needed(label: str, *others: dict[str, int]) -> bool:
        return label in kept or label.isdigit() or any(label in other for other in others)

    for position, operand in enumerate(operands):
        others = operands[:position] + operands[position + 1 :]
        operands[position] = {label: size for label, size in operand.items() if needed(label, *others)}
        if operands[position] != operand:
            yield call("sum", tensor(*operands[position].values()), tensor(*operand.values()))
    left, *rest = operands
    while rest:
        right = rest.pop(0)
        result = {label: size for label, size in (left | right).items() if needed(label, *rest)}
        shared = {label: size for label, size in left.items() if label in right}
        inner = math.prod(size for label, size in shared.items() if label not in result)
        batch = math.prod(size for label, size in shared.items() if label in result)
        rows, columns = (math.prod(size for each, size in side.items() if each not in shared) for side in (left, right))
        if shared.keys() <= result.keys():
            yield call("mul", tensor(*result.values()), tensor(*left.values()), tensor(*right.values()))
        else:
            yield call("bmm", tensor(batch, rows, columns), tensor(batch, rows, inner), tensor(batch, inner, columns))
        left = result
    yield Call("aten::permute")


def _labelled(term: str, spec: TensorSpec) -> dict[str, int]:
    """Sizes of 1 broadcast, and are left out. The axes of "..." are numbered from the right."""
    before, _, after = term.partition("...")
    labels = [*before, *map(str, range(spec.ndim - len(before) - len(after), 0, -1)), *after]
    return {label: size for label, size in zip(labels, spec.shape, strict=True) if size != 1}


def integer_product(x: TensorSpec, weight: TensorSpec, result: TensorSpec, bias: TensorSpec | None) -> Iterator[Call]:
    """A product in integers with a float result. A float `x` is quantized first."""
    sums = typed(result, "int32")
    if "float" in x.dtype:
        yield call("quantize_per_tensor_dynamic", typed(x, "uint8"), x)
    yield call("matmul", sums, typed(x, "uint8") if "float" in x.dtype else x, weight)
    yield call("dequantize", result, sums)
    if bias is not None:
        yield call("add", result, result, bias)
