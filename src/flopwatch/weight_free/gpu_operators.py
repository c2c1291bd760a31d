"""Composite operators that run as other kernels on a GPU than on a CPU or the meta device.

Each function stands in the place of one, and returns None to leave the call to torch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flopwatch.hardware.gpus import Gpu
from flopwatch.torch_internals.dispatch import Operator, operator_of
from flopwatch.torch_internals.tensors import memory_format_of

_aten = torch.ops.aten
_LARGEST_CUDNN_BATCH = {True: 880_801, False: 65_535}
"""For batch norm, in training and outside it."""
_RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}


def _dropout(gpu: Gpu, x: Tensor, p: float, train: bool) -> Any:
    return _aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 and x.numel() else None


def _softmax(kernel: Any, gpu: Gpu, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """From float16, and only from that, the kernel widens as it reads."""
    return kernel(x, dim, True) if (x.dtype, dtype) == (torch.float16, torch.float32) else None


def _rms_norm(gpu: Gpu, *args: Any, **kwargs: Any) -> Any:
    return operator_of(_aten._fused_rms_norm.default).run_with_gradient(args, kwargs)


def _batch_norm(
    gpu: Gpu,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    uses_cudnn: bool,
) -> Any:
    if not uses_cudnn or gpu.is_rocm or weight is None or bias is None or x.ndim < 3 or not x.numel():
        return None
    expected = torch.float32 if x.dtype is torch.float16 else x.dtype
    if x.dtype is torch.bfloat16 or weight.dtype is not expected or len(x) > _LARGEST_CUDNN_BATCH[training]:
        return None
    if (mean is None) != (variance is None) or (mean is None and not training):
        return None
    x = x.contiguous(memory_format=memory_format_of(x))
    return _aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]


def _recurrent(kind: str, is_packed: bool, gpu: Gpu, x: Tensor, *args: Any) -> Any:
    """ROCm's kernel has the same cost."""
    if not torch.backends.cudnn.enabled or not x.numel():
        return None
    batch_sizes, args = (args[0].tolist(), (*args[1:], False)) if is_packed else ([], args)
    state, weights, _, layers, dropout, train, bidirectional, batch_first = args
    hidden, cell = state if kind == "lstm" else (state, None)
    width = (hidden if cell is None else cell).shape[-1]
    projection = hidden.shape[-1] if hidden.shape[-1] != width else 0
    per_layer = len(weights) // (layers * (1 + bidirectional))
    settings = (_RNN_MODES[kind], width, projection, layers, batch_first, dropout, train, bidirectional, batch_sizes)
    results = _aten._cudnn_rnn(x, weights, per_layer, None, hidden, cell, *settings, None)
    return results[: 2 if cell is None else 3]


def _cell(gpu: Gpu, x: Tensor, state: Tensor | Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    if isinstance(state, Tensor):
        return _aten._thnn_fused_gru_cell(x @ w_ih.t(), state @ w_hh.t(), state, *biases)[0]
    return _aten._thnn_fused_lstm_cell(x @ w_ih.t(), state[0] @ w_hh.t(), state[1], *biases)[:2]


_BY_OVERLOAD: dict[Any, Callable[..., Any]] = {
    _aten.dropout.default: _dropout,
    _aten.softmax.int: partial(_softmax, _aten._softmax),
    _aten.log_softmax.int: partial(_softmax, _aten._log_softmax),
    _aten.batch_norm.default: _batch_norm,
    _aten.lstm_cell.default: _cell,
    _aten.gru_cell.default: _cell,
    **{getattr(_aten, kind).input: partial(_recurrent, kind, False) for kind in _RNN_MODES},
    **{getattr(_aten, kind).data: partial(_recurrent, kind, True) for kind in _RNN_MODES},
}
if hasattr(_aten, "_fused_rms_norm_backward"):  # From torch 2.9.
    _BY_OVERLOAD[_aten._fused_rms_norm.default] = _rms_norm

ON_GPU: dict[Operator, Callable[..., Any]] = {operator_of(each): function for each, function in _BY_OVERLOAD.items()}
