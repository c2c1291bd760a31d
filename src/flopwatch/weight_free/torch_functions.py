"""The few torch functions that pass values between Python and tensors without an operator, or refuse "meta".

They are replaced during any weight-free run, and behave as ever on threads that have none. A function mode would do
without replacing anything, but it would slow every access to a tensor, and miss a checkpoint's second run.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from flopwatch.capture import TO_LIST, TO_NUMPY, Event, Patch, Proceed
from flopwatch.torch_internals.dispatch import fake_mode, mapped
from flopwatch.torch_internals.sharding import META_CHECK
from flopwatch.torch_internals.tensors import (
    FOREACH_DEVICES,
    FUSED_OPTIMIZER_DEVICES,
    handles_its_operators,
    note_factory_functions,
)
from flopwatch.weight_free.errors import NeedsRealRunError
from flopwatch.weight_free.executor import Executor
from flopwatch.weight_free.known_values import CPU, META

DURING = "A weight-free run"
_READABLE = "Known values can be read."


def patches(current_executor: Callable[[], Executor | None]) -> list[Patch]:
    """A replacement takes the thread's executor, the original function, and that function's arguments."""
    wrap = partial(_wrap, current_executor)

    def reading(name: str, event: Event) -> Patch:
        def read(proceed: Proceed, tensor: torch.Tensor, /, **kwargs: Any) -> Any:
            return wrap(partial(_read, what=name), proceed)(tensor, **kwargs)

        return Patch(partial(event.listening, read, leads=True), f"`torch.Tensor.{name}`", during=DURING, why=_READABLE)

    return [
        reading("numpy", TO_NUMPY),
        reading("tolist", TO_LIST),
        *(
            Patch.replacing(module, name, partial(wrap, replacement), during=DURING, why=why, is_optional=True)
            for why, replacements in _REPLACEMENTS.items()
            for module, name, replacement in replacements
        ),
    ]


def gpu_patches(current_executor: Callable[[], Executor | None]) -> list[Patch]:
    during, why = f"{DURING} with `hardware`", "The meta device stands for the GPU, and no driver is asked."
    return [
        Patch.replacing("torch", name, partial(_wrap, current_executor, replacement), during=during, why=why)
        for name, replacement in (("Tensor.cuda", _cuda), ("Tensor.to", _to))
    ]


def _wrap(current_executor: Callable[[], Executor | None], replacement: Proceed, original: Proceed) -> Proceed:
    @wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        executor = current_executor()
        if executor is None or fake_mode() is not None:
            return original(*args, **kwargs)
        return replacement(executor, original, *args, **kwargs)

    note_factory_functions()
    return either


def _cuda(executor: Executor, original: Proceed, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if executor.gpu is None:
        return original(tensor, *args, **kwargs)
    return tensor.to(META, memory_format=kwargs.get("memory_format", torch.preserve_format))


def _to(executor: Executor, original: Proceed, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    if executor.gpu is not None:
        if args and _is_cuda(args[0]):
            args = (META, *args[1:])
        elif _is_cuda(kwargs.get("device")):
            kwargs["device"] = META
    return original(tensor, *args, **kwargs)


def _is_cuda(device: object) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


def _literal(executor: Executor, original: Proceed, data: Any, *args: Any, **kwargs: Any) -> Any:
    """On the meta device torch drops a literal's values at once, so it is made on the CPU and then moved."""
    if isinstance(data, torch.Tensor) or len(args) > 1:
        return original(data, *args, **kwargs)
    device, requires_grad = kwargs.pop("device", None), kwargs.pop("requires_grad", False)
    data = mapped(torch.Tensor, lambda item: executor.read(item, torch.clone, "a tensor made of tensors"), data)
    tensor = original(data, *args, device=CPU, **kwargs)
    if torch.device(torch.get_default_device() if device is None else device) != CPU:
        tensor = tensor.to(META)
    return tensor.requires_grad_() if requires_grad else tensor


def _new_literal(executor: Executor, original: Proceed, like: torch.Tensor, data: Any, **kwargs: Any) -> Any:
    given = {name: value for name, value in kwargs.items() if value is not None}
    return torch.tensor(data, **{"dtype": like.dtype, "device": like.device, **given})


def _read(executor: Executor, original: Proceed, tensor: torch.Tensor, what: str, **kwargs: Any) -> Any:
    if handles_its_operators(tensor):
        return original(tensor, **kwargs)
    return executor.read(tensor, lambda real: original(real, **kwargs), what)


def _format(executor: Executor, original: Proceed, tensor: torch.Tensor, form: str) -> Any:
    """A whole number may be a key, as in f"expert_{index}". A loss that is only printed need not stop the run."""
    if tensor.ndim or type(tensor) is not torch.Tensor:
        return original(tensor, form)
    try:
        return executor.read(tensor, lambda real: format(real.item(), form), "format")
    except NeedsRealRunError:
        if not tensor.is_floating_point():
            raise
        executor.refusals.pop()
        return format(math.nan, form)


def _deep_copy(executor: Executor, original: Proceed, tensor: torch.Tensor, memo: dict[int, Any]) -> Any:
    """torch copies a real tensor's storage, and then finds that the new tensor is on another device."""
    if tensor.is_meta or type(tensor) is not torch.Tensor or not tensor.is_leaf:
        return original(tensor, memo)
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _autocast_state(executor: Executor, original: Proceed, *args: Any, **kwargs: Any) -> Any:
    """For the functions that read or set it. Those that are given no device mean "cuda"."""
    if "device_type" in kwargs:
        args = (kwargs.pop("device_type"), *args)
    device, rest = (args[0], args[1:]) if args and isinstance(args[0], str) else ("cuda", args)
    return original(executor.autocast.device_for(device), *rest, **kwargs)


def _switch_autocast(executor: Executor, original: Proceed, *args: Any, **kwargs: Any) -> None:
    _autocast_state(executor, original, *args, **kwargs)
    executor.autocast.follow_state()


def _make_autocast(
    executor: Executor,
    original: Proceed,
    self: Any,
    device_type: Any,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """Without a GPU, torch would switch a block for "cuda" off. Its dtype is float16, unless one is set around it."""
    autocast = executor.autocast
    device = autocast.device_for(device_type) if isinstance(device_type, str) else device_type
    autocast.met_cuda_block |= device == "cuda" and enabled
    if dtype is None and device_type != "cpu" and autocast.backend == "CUDA" and not torch.is_autocast_enabled("cpu"):
        dtype = torch.float16
    original(self, device, dtype, enabled, cache_enabled)


def _clear_casts(executor: Executor, original: Proceed) -> None:
    executor.autocast.cache.clear()
    original()


def _with_meta_on_gpus(executor: Executor, original: Proceed) -> list[str]:
    return [*original(), *(["meta"] if executor.gpu is not None else [])]


_REPLACEMENTS: dict[str, list[tuple[str, str, Proceed]]] = {
    "A literal keeps its values.": [
        ("torch", "tensor", _literal),
        ("torch", "as_tensor", _literal),
        ("torch", "Tensor.new_tensor", _new_literal),
    ],
    _READABLE: [
        ("torch", "Tensor.__format__", _format),
        ("torch", "Tensor.__deepcopy__", _deep_copy),
    ],
    "Transformers 4 indexes the token ids with a list, which loses their values, only to print a warning.": [
        ("transformers.modeling_utils", "PreTrainedModel.warn_if_padding_and_no_attention_mask", lambda *_, **__: None),
    ],
    'Autocast for "meta", and for "cuda" where the run follows a GPU, is the run\'s own.': [
        ("torch", "is_autocast_enabled", _autocast_state),
        ("torch", "get_autocast_dtype", _autocast_state),
        ("torch", "set_autocast_dtype", _autocast_state),
        ("torch", "set_autocast_enabled", _switch_autocast),
        ("torch", "autocast.__init__", _make_autocast),
        ("torch", "clear_autocast_cache", _clear_casts),
    ],
    "On a GPU, optimizers update all weights at once.": [(*each, _with_meta_on_gpus) for each in FOREACH_DEVICES],
    "They would refuse the meta device.": [
        (*FUSED_OPTIMIZER_DEVICES, lambda executor, original: [*original(), "meta"]),
        (*META_CHECK, lambda executor, original, group: None),
    ],
}
