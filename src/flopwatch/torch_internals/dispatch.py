"""The dispatcher: modes, operators and their schemas."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from flopwatch.report.call import TensorSpec

M = TypeVar("M", bound="Mode")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_stack_size = torch._C._len_torch_dispatch_stack
_mode_at = torch._C._get_dispatch_stack_at
_push = torch._C._push_on_torch_dispatch_stack
_pop = torch._C._pop_torch_dispatch_stack
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_CONJUGATE, _NEGATIVE, _ZERO = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor
_NEEDS_HIGHER_ORDER_RULES = not hasattr(TorchDispatchMode, "supports_higher_order_operators")  # Before torch 2.9.
_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_NESTED_COMPOSITE = DispatchKey.CompositeImplicitAutogradNestedTensor
_TRITON_WRAPPERS = ("higher_order::triton_kernel_wrapper_mutation", "higher_order::triton_kernel_wrapper_functional")
"""They run as the launch that they wrap, also on the meta device."""

_aten = torch.ops.aten
_METHODS: dict[Any, Callable[..., Any]] = {
    _aten.detach.default: torch.Tensor.detach,
    _aten.t.default: torch.Tensor.t,
    _aten.transpose.int: torch.Tensor.transpose,
    _aten.unsqueeze.default: torch.Tensor.unsqueeze,
    _aten.view.default: torch.Tensor.view,
    _aten.mm.default: torch.Tensor.mm,
    _aten.addmm.default: torch.Tensor.addmm,
    _aten.mul.Tensor: torch.mul,
    _aten.add.Tensor: torch.add,
    _aten.cat.default: torch.cat,
    _aten.neg.default: torch.Tensor.neg,
    _aten.rsqrt.default: torch.Tensor.rsqrt,
    _aten.pow.Tensor_Scalar: torch.Tensor.pow,
}
"""Most of a transformer's calls. These read their arguments faster than the operator does, and then call it.

Their kernels are given real values, or read a lazy conjugate themselves.
"""


class Mode(TorchDispatchMode):
    """A dispatch mode that costs as little as one can. Use it while compiled code runs eagerly.

    It leaves torch's process-wide "a mode is active" flags alone, which overlapping threads would leave set.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __enter__(self: M) -> M:
        if _NEEDS_HIGHER_ORDER_RULES:
            for operator in torch._ops._higher_order_ops.values():
                operator.python_key_table.setdefault(type(self), partial(_handle_higher_order, operator))
        _push(self)
        return self

    def __exit__(self, *exception: object) -> None:
        # Profilers with start and stop methods need not stop in the reverse order.
        above = []
        while (top := _pop(None)) is not self:
            above.append(top)
        for mode in reversed(above):
            _push(mode)


def _handle_higher_order(operator: Any, mode: Mode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


_HANDLERS = ("__torch_function__", "__torch_dispatch__")


def only_passes_on(frame: FrameType) -> bool:
    """The frame of a mode's handler, of the wrappers that hide one from the compiler, or of the call that it makes."""
    module = frame.f_globals.get("__name__")
    if module == "torch._ops":
        return frame.f_back is not None and only_passes_on(frame.f_back)
    return frame.f_code.co_name in _HANDLERS or module in ("torch._compile", "torch._dynamo.eval_frame")


def defined_operators() -> int:
    """How many operators have been defined from Python."""
    return len(torch.library._defs)


def active_modes(kind: type[M]) -> list[M]:
    """This thread's modes of one kind. A mode is not among them while its handler runs."""
    return [mode for index in range(_stack_size()) if isinstance(mode := _mode_at(index), kind)]


class StandInMode(TorchDispatchMode):
    """Does nothing. With the key for modes put back and no mode left, every operator would fail."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*args, **(kwargs or {}))


def resync_modes() -> None:
    """`inference_mode` ends by putting the thread's dispatch keys back, though a mode may have begun or ended since."""
    for key in (DispatchKey.Python, DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, _stack_size() > 0)


hide_from_modes: Callable[[bool], None] = partial(_set_excluded, DispatchKey.Python)
"""For a mode's handler. Much cheaper than `without_modes`, but tensor subclasses do not work meanwhile."""


def is_active(mode: Mode) -> bool:
    """Whether `mode` watches this thread now. Threads that torch starts inherit their starter's modes."""
    size = _stack_size()
    return size > 0 and (_mode_at(size - 1) is mode or any(_mode_at(index) is mode for index in range(size - 1)))


fake_mode: Callable[[], object | None] = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)


def honour_lazy_values() -> None:
    """Until the running handler returns, when torch resets these keys.

    A handler runs with them off, so a kernel that conjugates, negates or zeroes a tensor lazily would compute with
    the wrong values.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    _set_excluded(_ZERO, False)


@contextmanager
def without_modes() -> Iterator[None]:
    """For flopwatch's own tensor work, which no mode should see. Tensor subclasses still work."""
    if not _stack_size():
        yield
        return
    with torch.utils._python_dispatch._disable_current_modes():
        yield


def wraps_other_tensors(types: tuple[type, ...]) -> bool:
    """True for DTensor, jagged tensors and the like, which do their work as operators on plain tensors."""
    return any(
        hasattr(kind, "__tensor_flatten__")
        and kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]
        and not issubclass(kind, FakeTensor)
        for kind in types
    )


class _Meta(threading.local):
    backend = "CPU"
    """Whose kernels this thread's meta tensors stand for, so that both give the same count."""


meta = _Meta()


class Operator:
    """What flopwatch needs to know of one overload, or of a higher-order operator."""

    def __init__(self, function: Any) -> None:
        self.function = function
        self.is_higher_order = isinstance(function, torch._ops.HigherOrderOperator)
        self.run: Callable[..., Any] = function._op if type(function) is OpOverload else function
        self.run_plain = _METHODS.get(function, self.run) if type(function) is OpOverload else self.run
        """The same, and quicker, for plain tensors."""
        self.has_method = self.run_plain is not self.run
        self.name: str = f"higher_order::{function.name()}" if self.is_higher_order else function._schema.name
        arguments = [] if self.is_higher_order else function._schema.arguments
        positional = [argument for argument in arguments if not argument.kwarg_only]
        self.argument_names: tuple[str, ...] = tuple(argument.name for argument in arguments)
        self.defaults = tuple(argument.default_value for argument in positional)
        self.out_names = frozenset(argument.name for argument in arguments if argument.is_out)
        self.written: tuple[str, ...] = tuple(
            argument.name
            for argument in arguments
            # Batch norm writes its statistics, though its schema does not say so.
            if (argument.alias_info is not None and argument.alias_info.is_write)
            or argument.name.startswith("running_")
        )
        self.changed = (*self.written, *(argument.name for argument in arguments if "Generator" in str(argument.type)))
        """The names of the arguments that a call writes or draws random numbers from."""
        returns = [] if self.is_higher_order else function._schema.returns
        self.returns_aliases = any(result.alias_info is not None for result in returns)
        """Whether the schema says that a result is, or is a view of, an argument."""
        self.is_pointwise = not self.is_higher_order and torch.Tag.pointwise in function.tags
        self.is_composite = self._has_kernel(_COMPOSITE) or self.name in _TRITON_WRAPPERS
        self._has_nested_composite = self._has_kernel(_NESTED_COMPOSITE)

    def argument(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        """The value of a schema argument in one call; None if this overload has no such argument."""
        if name in kwargs or name not in self.argument_names:
            return kwargs.get(name)
        position = self.argument_names.index(name)
        if position < len(args):
            return args[position]
        return self.defaults[position] if position < len(self.defaults) else None

    def named_arguments(self, args: Args, kwargs: Kwargs) -> Kwargs:
        """In schema order, with defaults filled in. A number that stands for a tensor becomes one, as in a trace."""
        if self.is_higher_order:
            return {str(position): value for position, value in enumerate(args)}
        named = {}
        for position, argument in enumerate(self.function._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
            is_number = isinstance(value, int | float) and str(argument.type) == "Tensor"
            named[argument.name] = TensorSpec((), "float32") if is_number else value
        return named

    def decomposes(self, args: Args) -> bool:
        """Whether torch would run this composite operator as others. With a kernel of its own it would not."""
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(tensor.is_nested for tensor in tensors):
            return not self._has_kernel(f"NestedTensor{_backend(tensors[0])}")
        return not (tensors and self._has_kernel(meta.backend if tensors[0].is_meta else _backend(tensors[0])))

    def run_decomposed(self, args: Args, kwargs: Kwargs) -> Any:
        honour_lazy_values()
        return self.run_composite(args, kwargs)

    def run_composite(self, args: Args, kwargs: Kwargs) -> Any:
        """Not `decompose`, which prefers Python decompositions that round differently."""
        if self.is_higher_order:
            return self.function.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)
        is_nested = self._has_nested_composite and any(getattr(arg, "is_nested", False) for arg in args)
        return self.function._op_dk(_NESTED_COMPOSITE if is_nested else _COMPOSITE, *args, **kwargs)

    def run_with_gradient(self, args: Args, kwargs: Kwargs) -> Any:
        """As on CUDA, where a composite operator has a kernel of its own, and so a backward of its own."""
        return self.function._op_dk(DispatchKey.Autograd, *args, **kwargs)

    def registered_formula(self) -> Callable[..., int] | None:
        """The formula given to `torch.utils.flop_counter.register_flop_formula`, if any."""
        from torch.utils.flop_counter import flop_registry

        return flop_registry.get(getattr(self.function, "_overloadpacket", self.function))

    def _has_kernel(self, key: DispatchKey | str) -> bool:
        try:
            return bool(torch._C._dispatch_has_kernel_for_dispatch_key(self.function.name(), key))  # type: ignore[arg-type]
        except (RuntimeError, TypeError):  # Not a dispatcher operator: prim::device, a higher-order operator.
            return False


@contextmanager
def overriding_autograd(operator: Operator, kernel: Callable[..., Any], backends: tuple[str, ...]) -> Iterator[None]:
    """Process-wide: `kernel` runs in place of a composite operator, above autograd. Others' kernels stay."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for backend in backends:
            if not operator._has_kernel(f"Autograd{backend}"):
                library.impl(operator.function, kernel, f"Autograd{backend}")
        yield


def _backend(tensor: torch.Tensor) -> str:
    return str(torch._C._dispatch_key_for_device(tensor.device.type))


# By id, because an overload hashes in Python. Each entry keeps its overload alive, so ids stay unique.
_OPERATORS: dict[int, Operator] = {}


def operator_of(function: Any) -> Operator:
    operator = _OPERATORS.get(id(function))
    if operator is None:
        operator = _OPERATORS[id(function)] = Operator(function)
    return operator


ATTENTION = operator_of(torch.ops.aten.scaled_dot_product_attention.default)
WRITES_A_LIST = operator_of(torch.ops.aten._foreach_zero_.default)


def flat_tensors(value: Any) -> list[torch.Tensor]:
    """In an operator's arguments or results, which nest in tuples and lists only."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in flat_tensors(item)]
    return []


def mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """An operator's arguments or results, with each instance of `kind` changed."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is tuple or type(value) is list:
        return type(value)([mapped(kind, change, item) for item in value])
    if type(value) is dict:
        return {name: mapped(kind, change, item) for name, item in value.items()}
    return value
