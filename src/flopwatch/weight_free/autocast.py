"""Autocast on the meta device, whose tensors torch's own kernels leave alone.

torch says which operators a backend casts for, and the tables here say how. Whether it is on, and its dtype, are kept
where the CPU's are, whichever device a block names: a checkpoint then restores them for its second run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from flopwatch.capture import Patch, Proceed, replaced
from flopwatch.torch_internals.autocast import above_autograd, autocast_operators, use_kernels, without_kernels
from flopwatch.torch_internals.autograd import base_of
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator, flat_tensors, mapped, operator_of

ON_CUDA = (
    'Autocast for "cuda" does nothing in a run that follows a CPU, so dtypes, bytes and memory are those without it. '
    "Name the GPU, with --hardware or hardware=."
)

_PRODUCTS = """
_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d prelu addmm matmul mm
linalg_vecdot linear addbmm baddbmm bmm scaled_dot_product_attention
"""
_LOWER = {
    "CPU": f"{_PRODUCTS} _addmm_activation _native_multi_head_attention mkldnn_rnn_layer",
    "CUDA": f"""{_PRODUCTS} convolution cudnn_convolution cudnn_convolution_transpose addmv addr einsum mv chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _cudnn_rnn _scaled_dot_product_flash_attention""",
}
_WIDEST = {
    "CPU": "stack cat index_copy",
    "CUDA": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
}
# Their result is float32, with no copy of the input before. Every other operator that is cast runs in float32.
_FLOAT_RESULT = {"CPU": "", "CUDA": "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum"}
_POLICIES = {
    backend: {
        f"aten::{name}": policy
        for policy, names in {"lower": _LOWER, "widest": _WIDEST, "result": _FLOAT_RESULT}.items()
        for name in names[backend].split()
    }
    for backend in ("CPU", "CUDA")
}
_UNSAFE = (
    "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. Use "
    "binary_cross_entropy_with_logits or BCEWithLogitsLoss."
)

_get_dtype, _is_enabled = torch.get_autocast_dtype, torch.is_autocast_enabled


class Autocast:
    """One run's state. It costs nothing until autocast is first switched on."""

    def __init__(self) -> None:
        self.backend = "CPU"
        self.met_cuda_block = False
        """One that was switched on while the run followed a CPU."""
        self.cache: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._install: Callable[[], object] | None = None

    def start(self, patch: Patch, undo: ExitStack) -> None:
        def install() -> None:
            self._install = None
            kernels.enter_context(patch)

        kernels, self._install = undo.enter_context(ExitStack()), install
        undo.callback(self.cache.clear)
        undo.callback(use_kernels, False)
        self.follow_state()

    def follow_state(self) -> None:
        is_on = _is_enabled("cpu")
        if is_on and self._install is not None:
            self._install()
        use_kernels(is_on)

    def device_for(self, device_type: str) -> str:
        """The device whose state stands for this one's."""
        return "cpu" if device_type == "meta" or (device_type == "cuda" and self.backend == "CUDA") else device_type

    def run(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        tensors = list(filter(_is_eligible, flat_tensors((args, tuple(kwargs.values())))))
        policy, lower = _POLICIES[self.backend].get(operator.name), _get_dtype("cpu")
        if not tensors:
            return operator.run(*args, **kwargs)
        if self.backend == "CUDA" and operator.name == "aten::binary_cross_entropy":
            raise RuntimeError(_UNSAFE)
        if self.backend == "CUDA" and operator.name == "aten::norm":
            return torch.ops.aten.norm(*args, *operator.defaults[len(args) :], dtype=torch.float32)
        if policy == "result":
            if tensors[0] is args[0] and operator.argument("dtype", args, kwargs) is None:
                args, kwargs = args[: operator.argument_names.index("dtype")], {**kwargs, "dtype": torch.float32}
            return operator.run(*args, **kwargs)
        is_lower = policy == "lower" or (policy == "widest" and all(each.dtype is lower for each in tensors))
        cast = partial(self._cast, dtype=lower if is_lower else torch.float32)
        # From the last argument to the first, as compilers have the C++ kernels do it.
        kwargs = mapped(torch.Tensor, cast, kwargs)
        args = tuple([mapped(torch.Tensor, cast, arg) for arg in reversed(args)][::-1])
        return operator.run(*args, **kwargs)

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A trainable weight is cast once, and its copy stays until the outermost block ends."""
        if not _is_eligible(tensor) or tensor.dtype is dtype:
            return tensor
        is_weight = (
            tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf and base_of(tensor) is tensor
        )
        if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
            return tensor.to(dtype)
        if id(tensor) not in self.cache:
            with torch.enable_grad():
                self.cache[id(tensor)] = (tensor, tensor.to(dtype))
        return self.cache[id(tensor)][1]


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and tensor.is_floating_point() and tensor.dtype is not torch.float64


@contextmanager
def casting(current: Callable[[], Autocast | None]) -> Iterator[None]:
    """Process-wide. Only a thread with a run comes to the kernels."""

    def kernel(operator: Operator, backends: set[str], *args: Any, **kwargs: Any) -> Any:
        autocast = current()
        if autocast is not None and autocast.backend not in backends:
            return pass_on(operator, args, kwargs)
        with without_kernels():
            return operator.run(*args, **kwargs) if autocast is None else autocast.run(operator, args, kwargs)

    def pass_on(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """The operators inside one that is not cast may be."""
        if operator.is_composite:
            return operator.run_composite(args, kwargs)
        with without_kernels():
            return operator.run(*args, **kwargs)

    backends: dict[Any, set[str]] = {}
    for backend in _POLICIES:
        for overload in autocast_operators(backend):
            backends.setdefault(overload, set()).add(backend)
    with ExitStack() as undo:
        kernels = {overload: partial(kernel, operator_of(overload), each) for overload, each in backends.items()}
        undo.enter_context(above_autograd(kernels))
        for module in _users_of_maybe_autocast():
            undo.enter_context(replaced(module, "maybe_autocast", partial(_meta_as_cpu, current)))
        yield


def _users_of_maybe_autocast() -> list[Any]:
    """Transformers keeps rotary angles in float32 with it, but not on the meta device. Its models import it by name."""
    function = getattr(sys.modules.get("transformers.utils.generic"), "maybe_autocast", None)
    modules = (module for name, module in list(sys.modules.items()) if name != "transformers.utils.generic")
    return [each for each in modules if function and getattr(each, "__dict__", {}).get("maybe_autocast") is function]


def _meta_as_cpu(current: Callable[[], Autocast | None], original: Proceed) -> Proceed:
    def maybe_autocast(device_type: str, *args: Any, **kwargs: Any) -> Any:
        autocast = current()
        return original(device_type if autocast is None else autocast.device_for(device_type), *args, **kwargs)

    return maybe_autocast
