"""Tells listeners when modules are called and optimizers step, for as long as anyone listens."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from flopwatch.capture.attribution.position import Position
from flopwatch.capture.patching import Shared, replaced

Proceed = Callable[..., Any]


class Listener(Protocol):
    def __call__(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Runs around each module call on every thread, and must return `proceed(module, *args, **kwargs)`."""


_listeners: list[Listener] = []


def _with_listeners(plain_call: Proceed) -> Proceed:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if len(_listeners) == 1:
            return _listeners[0](plain_call, module, *args, **kwargs)
        proceed = plain_call
        for listener in tuple(_listeners):
            proceed = partial(listener, proceed)
        return proceed(module, *args, **kwargs)

    return __call__


# Global forward hooks would do, but they cost more, miss Ctrl-C, keyword arguments and a module's own hooks, and make
# compiled modules warn. Hooks on the modules themselves turn the Transformer fast path off.
_wrapped_call = Shared(lambda: replaced(nn.Module, "__call__", _with_listeners))


@contextmanager
def around_module_calls(listener: Listener) -> Iterator[None]:
    with _wrapped_call:
        _listeners.append(listener)
        try:
            yield
        finally:
            _listeners.remove(listener)


@contextmanager
def following_optimizers(position: Position, is_watched: Callable[[], bool]) -> Iterator[None]:
    """Moves `position` into the optimizer phase for each step on a thread where `is_watched()`."""
    open_steps: list[bool] = []

    def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_watched():
            return None
        # Steps nest: a wrapper calls the optimizer inside it, and a subclass its base class.
        open_steps.append(position.is_in_optimizer)
        position.start_optimizer()
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": position.outside_optimizer(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], position.outside_optimizer(args[1]), *args[2:]), kwargs
        return None

    def after(*_: Any) -> None:
        if is_watched() and not (open_steps and open_steps.pop()):
            position.end_optimizer()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield
