"""Metadata of tensors that have no plain shape and strides, and of packed weights."""

from __future__ import annotations

from typing import Any

import torch

from flopwatch.torch_internals.dispatch import without_modes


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
