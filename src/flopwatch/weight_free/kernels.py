"""Operators whose meta kernel is missing or wrong, mostly because the result's shape depends on values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, flat_tensors, mapped
from flopwatch.weight_free.assumptions import NO_OUTLIERS, NORMS, RESERVE
from flopwatch.weight_free.errors import calling_module, needs_values
from flopwatch.weight_free.known_values import CPU, META, KnownValues

Kernel = Callable[[KnownValues, Operator, Args, Kwargs], Any]
"""It returns NotImplemented to leave the call to torch's meta kernel."""

_KEPT_PER_UNIT = (2, 2, 6, 5)
"""By cuDNN's mode: the gates, what else backward needs of a step, and the output."""
_MOST_INDEX_BYTES = 4 * 2**20
_MASKS = (torch.bool, torch.uint8)


def computed(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Run the call on the CPU now."""
    if operator.written or not values.are_known(flat_tensors((args, tuple(kwargs.values())))):
        raise needs_values(operator.name)
    args, kwargs = mapped(torch.device, lambda _: CPU, mapped(torch.Tensor, values.read, (args, kwargs)))
    return mapped(torch.Tensor, values.holding, operator.run(*args, **kwargs))


def _needed(values: KnownValues, tensor: torch.Tensor, what: str) -> torch.Tensor:
    if values.known(tensor) is None:
        raise needs_values(what)
    return values.read(tensor)


def _index(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source, indices = args
    if not any(index is not None and index.dtype in _MASKS for index in indices):
        # Whisper reads its table of positions this way.
        is_lookup = isinstance(source, torch.nn.Parameter) and len(indices) == 1 and indices[0] is not None
        for index in _extremes(values, indices[0]) if is_lookup else ():
            if not -len(source) <= index < len(source):
                raise IndexError(f"index {index} is out of bounds for dimension 0 with size {len(source)}")
        return NotImplemented
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            expanded.append(index)
        elif index.shape == source.shape[len(expanded) : len(expanded) + index.ndim]:
            mask = _needed(values, index, "a boolean mask used as an index")
            expanded += map(values.holding, mask.nonzero(as_tuple=True))
        else:
            raise IndexError(f"A mask of shape {list(index.shape)} does not fit a tensor of {list(source.shape)}.")
    return operator.run(source, expanded, **kwargs)


def _masked_select(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    source, mask = torch.broadcast_tensors(*args)
    return source.new_empty(int(_needed(values, mask, operator.name).sum()))


def _repeat_interleave(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    return computed(values, operator, args, kwargs) if kwargs.get("output_size") is None else NotImplemented


def _pack_sequences(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The batch sizes stay real, since recurrent layers read them straight from memory."""
    padded, lengths, batch_first = args
    real = _needed(values, lengths, "the lengths of packed sequences")
    _, batch_sizes = operator.run(torch.zeros(padded.shape[:2], device=CPU), real, batch_first)
    return padded.new_empty(int(real.sum()), *padded.shape[2:]), batch_sizes


def _ctc_loss(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    scores, _, _, target_lengths = args[:4]
    if isinstance(target_lengths, torch.Tensor):
        target_lengths = _needed(values, target_lengths, "the lengths of the targets").tolist()
    steps, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * max(target_lengths) + 1)


def _like_second(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    return torch.empty_like(args[1])


def _grouped_mm(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """torch's meta kernel takes only the dtypes of one generation of GPUs."""
    left, right = args[:2]
    if left.dtype != right.dtype or left.shape[-1] != right.shape[-2]:
        return NotImplemented
    groups: tuple[int, ...] = ()
    if left.ndim == right.ndim:
        groups = (len(left if left.ndim == 3 else operator.argument("offs", args, kwargs)),)
    dtype = operator.argument("out_dtype", args, kwargs) or left.dtype
    return torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=dtype, device=META)


def _int4_product(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """torch's meta kernel takes only fake tensors."""
    return args[0].new_empty(len(args[0]), args[3].shape[1])


def _int8_quantize(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The last result of bitsandbytes' operators lists the columns that hold outliers."""
    x, outliers = args[0], None
    if operator.argument("threshold", args, kwargs):
        values.notes[NO_OUTLIERS] = None
        outliers = x.new_empty(0, dtype=torch.int64)
    sizes = (x.shape[:-1].numel(), x.shape[-1])[: 2 if "double" in operator.name else 1]
    quantized = [x.new_empty(x.shape, dtype=torch.int8) for _ in sizes]
    return *quantized, *(x.new_empty(size, dtype=torch.float32) for size in sizes), outliers


def _int8_mixed_product(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    x, quantized, weight = args[:3]
    return x.new_empty(*quantized.shape[:-1], len(weight)), x.new_empty(0)


def _embedding(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """Else a sequence longer than a model's table of positions would get a report, though it cannot run."""
    table = args[0]
    for index in _extremes(values, args[1]):
        if not 0 <= index < len(table):
            raise IndexError(f"index out of range in self: an embedding of {len(table)} rows was given {index}")
    return NotImplemented


def _extremes(values: KnownValues, indices: torch.Tensor) -> tuple[int, ...]:
    """The least and the greatest, if they are known.

    Large indices are not computed just for this: relative positions have one for each pair of tokens.
    """
    known = values.known(indices)
    if known is None or known.derivation.assumptions or not indices.numel():
        return ()
    if known.derivation.storages is None and indices.untyped_storage().nbytes() > _MOST_INDEX_BYTES:
        return ()
    return tuple(map(int, known.compute().aminmax()))


def _scalar(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if values.known(args[0]) is not None:
        return values.read(args[0]).item()
    # Adafactor and the like read norms only to scale their update. LBFGS reads them to decide how much work to do.
    caller = calling_module()
    if args[0].is_floating_point() and caller.startswith("torch.optim.") and not caller.endswith("lbfgs"):
        values.notes[NORMS] = None
        return 0.75
    raise needs_values("item, bool, int or float")


def _histc(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    return args[0].new_empty(operator.argument("bins", args, kwargs))


def _rms_norm(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    x, normalized = args[:2]
    rows = (*x.shape[: x.ndim - len(normalized)], *[1] * len(normalized))
    return x.new_empty(x.shape), x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))


def _recurrent(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    """The weights are views of one buffer on a GPU, so that takes no more memory."""
    named = {name: operator.argument(name, args, kwargs) for name in operator.argument_names}
    x, results = args[0], operator.run(*args, **kwargs)
    kept = 0
    if named["train"]:
        values.notes[RESERVE] = None
        units = x.shape[:-1].numel() * named["hidden_size"] * (1 + named["bidirectional"])
        kept = units * (named["num_layers"] * _KEPT_PER_UNIT[named["mode"]] - 1)
    return *results[:3], x.new_empty(kept * x.itemsize, dtype=torch.uint8), x.new_empty(0)


def _recurrent_backward(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    x, weights, _, _, hidden, cell = args[:6]
    gradients = [torch.empty_like(weight) for weight in weights] if args[-1][3] else []
    return torch.empty_like(x), torch.empty_like(hidden), None if cell is None else torch.empty_like(cell), gradients


def _gru_cell(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    batch, width = args[2].shape
    return args[2].new_empty(batch, width), args[2].new_empty(batch, 5 * width)


def _gru_cell_backward(values: KnownValues, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    (batch, width), new = args[0].shape, args[0].new_empty
    biases = (new(3 * width) if args[2] else None for _ in range(2))
    return new(batch, 3 * width), new(batch, 3 * width), new(batch, width), *biases


KERNELS: dict[str, Kernel] = {
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_cudnn_rnn": _recurrent,
    "aten::_cudnn_rnn_backward": _recurrent_backward,
    "aten::_thnn_fused_gru_cell": _gru_cell,
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::_local_scalar_dense": _scalar,
    "aten::embedding": _embedding,
    "aten::index": _index,
    "aten::masked_select": _masked_select,
    "aten::repeat_interleave": _repeat_interleave,
    "aten::_pack_padded_sequence": _pack_sequences,
    "aten::_ctc_loss": _ctc_loss,
    "aten::_ctc_loss_backward": _like_second,
    "aten::_grouped_mm": _grouped_mm,
    "aten::_weight_int4pack_mm": _int4_product,
    "bitsandbytes::int8_vectorwise_quant": _int8_quantize,
    "bitsandbytes::int8_double_quant": _int8_quantize,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_mixed_product,
    "aten::histc": _histc,
}


SPARSE_KERNELS: dict[str, Callable[..., Any]] = {
    "aten::sparse_mask": lambda source, mask: torch.empty_like(mask, dtype=source.dtype),
    "aten::mul_": lambda target, factor: target,
}
"""For calls with a sparse meta tensor, which has no entries to follow."""


def _count_integers(values: torch.Tensor, *args: Any) -> torch.Tensor:
    return torch.histc(values.double(), *args).to(values.dtype)


CPU_FUNCTIONS: dict[str, Callable[..., Any]] = {"aten::histc": _count_integers}
"""Code takes the meta device for a GPU, and may call what the CPU's kernel refuses."""
