"""Tensors and their storages: meta ones, those with no plain shape and strides, and packed weights."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.utils._device
import torch.utils._pytree
from torch.nn.attention import SDPBackend

from flopwatch.torch_internals.dispatch import without_modes

storage_key: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
"""The same number for all tensors on one storage, also on the meta device, for as long as the storage lives."""
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage  # type: ignore[attr-defined]
hidden_from_modes: Callable[[], AbstractContextManager[None]] = torch._C._DisableTorchDispatch  # type: ignore[assignment]
"""Much cheaper than `without_modes`, but tensor subclasses do not work inside it."""
as_plain_tensors: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass  # type: ignore[assignment]
"""A subclass's `__torch_function__` is not asked, as bitsandbytes' would be for `.data`."""

PLAIN_TENSORS = frozenset({torch.Tensor, torch.nn.Parameter})
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


def key_of_storage(storage: torch.UntypedStorage) -> int:
    """The `storage_key` of the tensors on it."""
    return storage._cdata  # type: ignore[no-any-return]


def owns_its_memory(tensor: torch.Tensor) -> bool:
    return has_storage(tensor) and tensor.untyped_storage().resizable()


def is_borrowed(tensor: torch.Tensor) -> bool:
    """Its memory comes from, or has been shown to, another library."""
    return bool(tensor.numel()) and not tensor.is_meta and not owns_its_memory(tensor)


def is_known_to_be_nonzero(tensor: torch.Tensor) -> bool:
    """It waits for the device, which a CUDA graph's capture would not survive."""
    if handles_its_operators(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    with hidden_from_modes(), as_plain_tensors(), torch.no_grad(), suppress(RuntimeError):  # Some dtypes have no `any`.
        return bool(tensor.any())
    return False


def watching_values(tensor: torch.Tensor) -> Callable[[], bool]:
    """What tells later whether its first values are as they are now. True where they cannot be read."""
    if (
        handles_its_operators(tensor)
        or tensor.is_meta
        or not has_storage(tensor)
        or not tensor.untyped_storage().nbytes()
    ):
        return lambda: True
    with hidden_from_modes(), as_plain_tensors():
        first = tensor.detach()[(0,) * (tensor.ndim - 1)][:1024]
        before = first.clone()

    def is_unchanged() -> bool:
        with hidden_from_modes():
            return not is_known_to_be_nonzero(first != before)

    return is_unchanged


def leaves_of(result: Any) -> list[Any]:
    """In containers, and in the output classes that libraries register with torch."""
    return torch.utils._pytree.tree_leaves(result)


def handles_its_operators(tensor: torch.Tensor) -> bool:
    """True for DTensor, FakeTensor and the like. False for plain tensors and for subclasses that only add methods."""
    return type(tensor).__torch_dispatch__ is not _NO_DISPATCH


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors that hold a tensor's data: a DTensor's shard, a sparse tensor's values and indices."""
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]
    if has_storage(tensor):
        return [tensor]
    with hidden_from_modes(), torch.no_grad():
        if tensor.is_sparse:
            return [tensor._values(), tensor._indices()]
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return []


def rewrapped(wrapper: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A wrapper subclass like `wrapper`, around its changed inner tensors."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    parts = {name: change(part) if isinstance(part, torch.Tensor) else part for name, part in parts.items()}
    return type(wrapper).__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())  # type: ignore[no-any-return]


def new_wrapper(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of a wrapper subclass, with no storage of its own."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def as_leaf_like(original: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` with the class, the attributes and the `requires_grad` of `original`."""
    leaf = torch.Tensor._make_subclass(type(original), data, original.requires_grad)
    vars(leaf).update(vars(original))
    return leaf


def returns_only_its_first_argument(function: Any) -> bool:
    schema = function._schema
    if len(schema.returns) != 1 or not schema.arguments:
        return False
    first, result = schema.arguments[0].alias_info, schema.returns[0].alias_info
    return first is not None and result is not None and first.is_write and first.before_set == result.before_set


def result_count(function: Any) -> int | None:
    """How many results an overload has. None if it returns one list."""
    returns = function._schema.returns
    return None if len(returns) == 1 and isinstance(returns[0].type, torch.ListType) else len(returns)


def picks_fused_attention(*args: Any, **kwargs: Any) -> bool:
    """For the arguments of scaled_dot_product_attention, whose values are not read."""
    return bool(torch._fused_sdp_choice(*args, **kwargs) != SDPBackend.MATH.value)


FUSED_OPTIMIZER_DEVICES = ("torch.optim.optimizer", "_get_fused_kernels_supported_devices")
"""The function that lists where `fused=True` is allowed."""
FOREACH_DEVICES = [
    (module, "_get_foreach_kernels_supported_devices")
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils")
]
"""Those that list where optimizers, and the clipping of gradients, take all tensors at once by default."""


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def note_factory_functions() -> None:
    """`with torch.device(...)` lists torch's factories on first use, which must not be while one is replaced."""
    torch.utils._device._device_constructors()


def nested_shapes(tensor: torch.Tensor) -> tuple[tuple[int, ...], ...]:
    with without_modes():
        if tensor.layout is torch.jagged:
            return tuple(tuple(piece.shape) for piece in tensor.unbind())
        sizes = tensor._nested_tensor_size()
        return tuple(map(tuple, sizes.tolist())) if sizes.ndim == 2 else ()


def stored_entries(sparse: torch.Tensor) -> int:
    """The elements that a sparse tensor stores, blocks and dense dimensions included."""
    with without_modes(), torch.no_grad():
        return (sparse._values() if sparse.is_sparse else sparse.values()).numel()


def unpack(packed: Any) -> tuple[Any, ...]:
    """The tensors inside an opaque argument, weights before biases, or the size of a process group. Else empty."""
    kind = packed._type().name()
    with without_modes():
        if kind == "LinearPackedParamsBase":
            return tuple(torch.ops.quantized.linear_unpack(packed))
        if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
            return tuple(packed.unpack())
        if kind == "EmbeddingPackedParamsBase":
            return (torch.ops.quantized.embedding_bag_unpack(packed),)
        if kind == "CellParamsBase":
            _, tensors, _, _, linears = packed.__getstate__()[0]
            weights_and_biases = [unpack(linear) for linear in linears]
            return tuple(part for parts in zip(*weights_and_biases, strict=True) for part in parts) or tuple(tensors)
    if kind == "ProcessGroup":
        return (torch.distributed.ProcessGroup.unbox(packed).size(),)
    return ()
