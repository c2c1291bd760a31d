"""What the families share: size arithmetic, and memory traffic for rules that cannot rely on the default."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from flopwatch.report.call import Call, CannotPriceError, Cost, Shape, TensorSpec

INDEX_BYTES = 8
OTHER_SCHEMA = "its arguments are not those of a known release"

# A trace gives a dtype as its number in torch's ScalarType.
_DTYPE_BY_NUMBER = (
    *("uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"),
    *("complex32", "complex64", "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16"),
)


def read_bytes(call: Call) -> int:
    return sum(tensor.nbytes for tensor in call.input_tensors)


def work(call: Call, flops: int = 0, *, macs: int = 0, reads: int | None = None, writes: int = 0) -> Cost:
    """The cost of a call, where `flops` is its arithmetic beside the `macs`.

    `reads` is the bytes read, where that is not all of every input. `writes` stands in for the outputs in a trace.
    """
    written = writes if call.outputs is None else nbytes(*call.output_tensors)
    return Cost(macs=macs, other_flops=flops, bytes=(read_bytes(call) if reads is None else reads) + written)


def nbytes(*values: Any) -> int:
    """The bytes of those values that are tensors."""
    return sum(value.nbytes for value in values if isinstance(value, TensorSpec))


def elements(tensor: TensorSpec) -> int:
    """The elements that an operator visits: of a sparse tensor, only the stored ones."""
    return tensor.stored_numel if tensor.is_sparse else tensor.numel


def bytes_like(tensor: TensorSpec) -> int:
    """The bytes of a new tensor of the same shape, which is more than `nbytes` for an expanded one."""
    return elements(tensor) * tensor.itemsize


def broadcast(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        longer, shorter = (shape, result) if len(shape) > len(result) else (result, shape)
        lead = len(longer) - len(shorter)
        result = longer[:lead] + tuple(b if a == 1 else a for a, b in zip(longer[lead:], shorter, strict=True))
    return result


def length(tensor: TensorSpec, dim: int) -> int:
    """A scalar counts as a vector of one."""
    return tensor.shape[dim] if tensor.shape else 1


def slices(tensor: TensorSpec, dims: int | Sequence[int] | None) -> int:
    """How many values are left when `dims` are reduced. No dims means all of them."""
    if not tensor.shape or not (dims or dims == 0):
        return 1
    reduced = {dim % tensor.ndim for dim in ((dims,) if isinstance(dims, int) else dims)}
    return math.prod(size for dim, size in enumerate(tensor.shape) if dim not in reduced)


def per_dimension(value: int | Sequence[int], count: int) -> Shape:
    """A kernel size, stride or padding may be given once for all dimensions."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * count if len(values) == 1 else values


def ceil_log2(count: int) -> int:
    return max(count - 1, 0).bit_length()


def required(call: Call, position: int, name: str) -> Any:
    value = call.arg(position, name)
    if value is None:
        raise CannotPriceError(f"the trace does not record its {name}")
    return value


def by_position(call: Call, order: str) -> dict[str, Any]:
    """The leading arguments under the given names, whatever the schema calls them."""
    return dict(zip(order.split(), call.args, strict=False))


def tensor_list(call: Call, position: int) -> Sequence[TensorSpec]:
    tensors = call.arg(position, "tensors")
    if not isinstance(tensors, tuple) or not all(isinstance(tensor, TensorSpec) for tensor in tensors):
        raise CannotPriceError("the trace does not record the shapes in its list of tensors")
    return tensors


def results_of(call: Call) -> tuple[Any, ...]:
    """The outputs, for a rule that cannot tell their sizes from the inputs."""
    if call.outputs is None:
        raise CannotPriceError("the trace does not record the size of its result")
    return call.outputs


def itemsize_argument(call: Call, position: int, default: int, name: str = "dtype") -> int:
    """The width of the `dtype` argument."""
    dtype = call.arg(position, name)
    if type(dtype) is int and 0 <= dtype < len(_DTYPE_BY_NUMBER):
        dtype = _DTYPE_BY_NUMBER[dtype]
    return TensorSpec((), dtype).itemsize if isinstance(dtype, str) else default


def contraction(call: Call, operand: TensorSpec, products: int, results: int, other_flops: int = 0) -> Cost:
    """`products` multiply-adds in `operand`'s dtype that give `results` elements. A complex one is four."""
    if operand.is_complex:
        products, other_flops = 4 * products, 2 * other_flops
    return work(call, other_flops, macs=products, writes=results * operand.itemsize)


def without_idle_groups(cost: Cost, rows: int, *weights: TensorSpec) -> Cost:
    """A row meets one group, so with fewer rows than groups, as in a decode step, the other groups are not read."""
    stacked = [weight for weight in weights if weight.ndim == 3 and rows < weight.shape[0]]
    idle = sum(weight.nbytes * (weight.shape[0] - rows) // weight.shape[0] for weight in stacked)
    return Cost(macs=cost.macs, other_flops=cost.other_flops, bytes=(cost.bytes or 0) - idle)


def row_count(tensor: TensorSpec) -> int:
    """The vectors along the last dimension."""
    return tensor.numel // tensor.shape[-1] if tensor.shape[-1] else 0


def within(namespace: str, names: str) -> str:
    """Several operators of one namespace, as `builtin` takes them."""
    return " ".join(f"{namespace}::{name}" for name in names.split())


def count_tensors(*values: Any) -> int:
    return sum(isinstance(value, TensorSpec) for value in values)
