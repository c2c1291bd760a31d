"""Fused attention on the meta device, where torch would otherwise form every score matrix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from flopwatch.hardware.gpus import Gpu
from flopwatch.torch_internals import autograd
from flopwatch.torch_internals.dispatch import Args, Kwargs, mapped
from flopwatch.torch_internals.tensors import hidden_from_modes, picks_fused_attention
from flopwatch.weight_free.known_values import CPU

_aten = torch.ops.aten
_KEEPS_SCORES = "keeps_scores"
_CUDNN, _FLASH, _EFFICIENT, _MATH = "cudnn", "flash", "efficient", "math"
_EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.14"
BACKWARD_KERNELS = tuple(f"aten::_scaled_dot_product_{name}_attention_backward" for name in ("flash", "efficient"))


def note_what_a_cpu_keeps(result: Any, args: Args, kwargs: Kwargs) -> None:
    if result.grad_fn is not None and not _cpu_would_fuse(args, kwargs):
        kernel = result.grad_fn if result.ndim == 4 else result.grad_fn.next_functions[0][0]
        kernel.metadata[_KEEPS_SCORES] = True


def facts_on_cpu() -> dict[str, Any]:
    """Of the running backward kernel. Where a CPU keeps the scores, computing them again is not counted."""
    node = autograd.current_node()
    return {_KEEPS_SCORES: True} if node is not None and _KEEPS_SCORES in node.metadata else {}


def _cpu_would_fuse(args: Args, kwargs: Kwargs) -> bool:
    if not torch.backends.cuda.math_sdp_enabled():  # Asking would raise where the CPU has no kernel.
        return True

    def one_row(tensor: torch.Tensor) -> torch.Tensor:
        step = min(tensor.stride(-1), 2) if tensor.ndim else 0
        strides = [*[0] * (tensor.ndim - 1), step][: tensor.ndim]
        return torch.empty_strided(
            tensor.shape, strides, dtype=tensor.dtype, requires_grad=tensor.requires_grad, device=CPU
        )

    with hidden_from_modes():
        return picks_fused_attention(*mapped(torch.Tensor, one_row, args), **mapped(torch.Tensor, one_row, kwargs))


def fused(
    gpu: Gpu | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The kernel that `gpu` would pick, or else the best of any. None leaves it to torch's math backend or error."""
    if any(tensor.is_nested or tensor.ndim != query.ndim or not tensor.numel() for tensor in (query, key, value)):
        return None
    # Only later releases of torch fuse attention without a batch, or with one head of keys that is broadcast.
    is_unbatched = query.ndim == 3
    is_multi_query = query.ndim == 4 and not enable_gqa and query.shape[1] > key.shape[1] == 1
    if (is_unbatched or is_multi_query) and not _cpu_would_fuse((query, key, key), {"enable_gqa": enable_gqa}):
        return None
    if is_unbatched:
        query, key, value = (tensor.unsqueeze(0) for tensor in (query, key, value))
        result = fused(gpu, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return None if result is None else result.squeeze(0)
    if not _fits_a_fused_kernel(query, key, value, enable_gqa or is_multi_query):
        return None
    switches = torch.backends.cuda
    if (
        gpu is None
        and switches.math_sdp_enabled()
        and not (switches.flash_sdp_enabled() or switches.mem_efficient_sdp_enabled())
    ):
        return None
    if attn_mask is not None and (is_causal or not _broadcasts(attn_mask, (*query.shape[:-1], key.shape[-2]))):
        return None
    # Flash attention aligns a causal mask with the last key, and this function with the first.
    is_aligned = not is_causal or query.shape[-2] == key.shape[-2]
    suits_flash = attn_mask is None and is_aligned and query.shape[-1] == value.shape[-1]
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value))
    backend = _FLASH if suits_flash else _EFFICIENT
    if gpu is not None:
        backend = next(_backends_of(gpu, query, key, value, attn_mask, suits_flash), _MATH)
        trains |= torch.is_grad_enabled() and attn_mask is not None and attn_mask.requires_grad
    if backend == _MATH:
        return None
    if backend == _FLASH:
        # CUDA pads a head to a multiple of 8. That is left out, so that the MACs stay those of the model.
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]

    if gpu is None and (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            hidden = torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=query.device)
            attn_mask = torch.where(attn_mask, 0.0, hidden)
        attn_mask = attn_mask.expand(*query.shape[:-1], key.shape[-2])
    kernel = getattr(_aten, f"_scaled_dot_product_{backend}_attention")
    return kernel(query, key, value, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]


def _backends_of(
    gpu: Gpu, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, suits_flash: bool
) -> Iterator[str]:
    """Those that can take the call, in torch's order of preference. A recent cuDNN is assumed."""
    switches, widths = torch.backends.cuda, (query.shape[-1], value.shape[-1])
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if any(tensor.stride(-1) != 1 and tensor.shape[-1] > 1 for tensor in (query, key, value)):
        return
    is_recent = is_half and gpu.capability >= 80
    suits_cudnn = is_recent and not gpu.is_rocm and switches.cudnn_sdp_enabled() and key.shape[-2] > 1
    suits_cudnn &= all(width % 8 == 0 and width <= 128 for width in widths) and not (
        mask is not None and mask.requires_grad
    )
    if suits_cudnn and gpu.capability // 10 in (9, 10):
        yield _CUDNN
    if suits_flash and is_recent and widths[0] <= 256 and switches.flash_sdp_enabled():
        yield _FLASH
    has_dtype = query.dtype in (torch.float32, torch.float16) or is_recent
    alignment = 8 if is_half and gpu.capability >= 70 else 4 if gpu.capability >= 80 else 1
    takes_heads = query.shape[1] == key.shape[1] or (_EFFICIENT_SHARES_HEADS and not gpu.is_rocm)
    if (
        has_dtype
        and takes_heads
        and not any(width % alignment for width in widths)
        and switches.mem_efficient_sdp_enabled()
    ):
        yield _EFFICIENT
    if suits_cudnn and not switches.math_sdp_enabled():
        yield _CUDNN


def _fits_a_fused_kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool) -> bool:
    if query.ndim != 4:
        return False
    batch, heads, _, width = query.shape
    return (
        query.dtype == key.dtype == value.dtype
        and key.shape[:-1] == value.shape[:-1]
        and (key.shape[0], key.shape[-1]) == (batch, width)
        and (heads % key.shape[1] == 0 if enable_gqa else heads == key.shape[1])
    )


def _broadcasts(mask: torch.Tensor, scores: tuple[int, ...]) -> bool:
    return mask.ndim <= 4 and all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
