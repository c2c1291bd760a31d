"""What a dispatch mode cannot see: module calls, backward passes, optimizer steps, and the way into compiled code.

Each is one patch, in place while anyone listens. Listeners hear every thread, in the order in which they came.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Generic, Protocol, TypeVar

from torch import nn
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from flopwatch.capture.patches import Patch
from flopwatch.torch_internals import compiler, inductor
from flopwatch.torch_internals.autograd import BACKWARD_ENTRY, FUNCTION_ATTRIBUTES
from flopwatch.torch_internals.compiler import never_compiled, unseen_by_compiler
from flopwatch.torch_internals.dispatch import Mode, active_modes

Proceed = Callable[..., Any]
L = TypeVar("L")

_lock = threading.RLock()


class _Listeners(Generic[L]):
    _patch: Patch
    _leading: tuple[L, ...] = ()
    _others: tuple[L, ...] = ()

    @contextmanager
    def listening(self, listener: L, *, leads: bool = False) -> Iterator[None]:
        """A listener that `leads` is told first. Those that it adds meanwhile still hear of the same call."""
        name = "_leading" if leads else "_others"
        with self._patch:
            with _lock:
                setattr(self, name, (*getattr(self, name), listener))
                self._link()
            try:
                yield
            finally:
                with _lock:
                    setattr(self, name, tuple(other for other in getattr(self, name) if other is not listener))
                    self._link()

    def _link(self) -> None:
        pass

    def _tell(self, *news: Any) -> None:
        for name in ("_leading", "_others"):
            for listener in getattr(self, name):
                listener(*news)


class Event(_Listeners[Proceed]):
    """The calls of a function. A listener gets `proceed` and the arguments, and returns `proceed(the arguments)`."""

    def __init__(self, module: str, name: str, *, during: str, why: str, is_optional: bool = False) -> None:
        self._patch = Patch.replacing(module, name, self._wrap, during=during, why=why, is_optional=is_optional)
        self._chain: list[Proceed] = []

    def _wrap(self, plain: Proceed) -> Proceed:
        # Each wrapper has a chain of its own, so one that somebody keeps only passes calls on.
        chain = self._chain = [plain, plain, plain]
        self._link()

        @wraps(plain)
        @unseen_by_compiler
        def told(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():  # Else the compiled code would depend on who is listening.
                return plain(*args, **kwargs)
            return chain[0](*args, **kwargs)

        return told

    def _link(self) -> None:
        if not (chain := self._chain):
            return

        @unseen_by_compiler
        def to_others(*args: Any, **kwargs: Any) -> Any:
            return chain[1](*args, **kwargs)

        chain[1] = nested(self._others, chain[2])
        chain[0] = nested(self._leading, to_others) if self._leading else chain[1]


def nested(listeners: tuple[Proceed, ...] | list[Proceed], innermost: Proceed) -> Proceed:
    """One function that goes through each listener, the first one outermost."""
    for listener in reversed(listeners):
        innermost = partial(listener, innermost)
    return innermost


class UpdateListener(Protocol):
    def before_update(self, optimizer: Optimizer, closure: Proceed | None) -> Proceed | None:
        """It may return what the optimizer is to call in the place of its closure."""

    def after_update(self, optimizer: Optimizer) -> None:
        """Not told if the step raises."""


class _OptimizerSteps(_Listeners[UpdateListener]):
    """These go by torch's hooks, since a scheduler keeps the `step` that it found, and would miss a wrapper."""

    def __init__(self) -> None:
        self._patch = Patch(
            self._hooked,
            "The global hooks around `Optimizer.step`",
            during="Any session",
            why="The optimizer phase, and the state that an update changes.",
        )

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield

    @never_compiled
    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        closure = given if callable(given) else None
        for name in ("_leading", "_others"):
            for listener in getattr(self, name):
                closure = listener.before_update(optimizer, closure) or closure
        if closure is None or closure is given:
            return None
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    @never_compiled
    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        for listener in reversed((*self._leading, *self._others)):
            listener.after_update(optimizer)


class _CompiledCode(_Listeners[Callable[[bool], None]]):
    """A listener is told whether the code is to run compiled. It may start or stop a session."""

    def __init__(self) -> None:
        self._patch = Patch.replacing(
            *compiler.COMPILED_ENTRY,
            lambda plain: compiler.telling_of_entry(plain, self._tell),
            during="Any count, `profile` and `flopwatch run`",
            why="Notices compiled code as it is entered.",
        )


class _KernelLaunches(_Listeners[Proceed]):
    """A listener gets `proceed`, the site in a wrapper of Inductor's, the kernel, and then its arguments."""

    def __init__(self) -> None:
        self._patch = Patch(
            partial(inductor.launching_through, self._launch),
            "The code of Inductor's generated wrappers",
            during="Timing the modules of compiled code",
            why="A copy puts a clock around each kernel. Nothing is compiled again.",
        )

    def _launch(self, *launch: Any, **kwargs: Any) -> Any:
        return nested(self._others, self._run)(*launch, **kwargs)

    @staticmethod
    def _run(site: inductor.Site, kernel: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)


class _FunctionCalls(_Listeners[Proceed]):
    """A listener gets `proceed`, the autograd.Function and whether this is its backward, and then the arguments."""

    def __init__(self) -> None:
        self._patch = Patch.replacing(
            *FUNCTION_ATTRIBUTES,
            self._wrap,
            during="Any count",
            why="Names the `autograd.Function` whose result no operator wrote, or that a drop-in's handle prices.",
        )

    def _wrap(self, plain: Proceed) -> Proceed:
        def __getattribute__(kind: type, name: str) -> Any:
            found = plain(kind, name)
            # Torch tells by identity which of the three a Function defines.
            if name not in ("forward", "backward", "vjp") or found is plain(Function, name) or not active_modes(Mode):
                return found

            @wraps(found)
            def told(*args: Any, **kwargs: Any) -> Any:
                run = found
                for listener in reversed(self._others):
                    run = partial(listener, run, kind, name != "forward")
                return run(*args, **kwargs)

            return told

        return __getattribute__


class _NewSubmodules(_Listeners[Callable[[nn.Module, str, Any], None]]):
    """A listener is told of the parent, the name and the child, just before they are joined."""

    def __init__(self) -> None:
        self._patch = Patch(
            lambda: register_module_module_registration_hook(self._tell),
            "The global hook for new submodules",
            during="Any count, and building a target",
            why="Names the parts that a model builds as it runs, and bounds the modules of a target.",
        )


# Global forward hooks would do, but they cost more, miss Ctrl-C, keyword arguments and a module's own hooks, and make
# compiled modules warn. Hooks on the modules themselves turn the Transformer fast path off.
MODULE_CALL = Event("torch.nn", "Module.__call__", during="Any session", why="Which module an operator belongs to.")
BACKWARD = Event(
    *BACKWARD_ENTRY,
    during="`count`, anything timed, and any session in a process group",
    why="The gradients that a backward pass will write, the time of each of its nodes, and where DDP works.",
)
TO_NUMPY = Event("torch", "Tensor.numpy", during="Any count", why="Arithmetic in NumPy is listed as uncounted.")
TO_LIST = Event("torch", "Tensor.tolist", during="Any count", why="Values may decide on the work, or stall a GPU.")
FUNCTION_CALL = _FunctionCalls()
OPTIMIZER_STEP = _OptimizerSteps()
COMPILED_CODE = _CompiledCode()
KERNEL_LAUNCH = _KernelLaunches()
NEW_SUBMODULE = _NewSubmodules()

EAGER = Patch(
    partial(compiler.in_stance, "force_eager"),
    'The compiler\'s stance, as `"force_eager"`',
    during="Any count",
    why="Compiled code hides its operators. Its cache is left as it is.",
    module=compiler.COMPILER,
)
