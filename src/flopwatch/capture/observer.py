"""What a Session tells those that follow its run: memory, time, saved state, a weight-free run, the drop-ins."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from flopwatch.capture.events import Proceed
from flopwatch.report.report import Report
from flopwatch.rules.tally import Entry
from flopwatch.torch_internals.dispatch import Args, Kwargs, Operator

if TYPE_CHECKING:
    from flopwatch.capture.session import Session


class KernelRunner(Protocol):
    call_key: Hashable | None
    """After `run`: what tells the call's arguments from others, if it has worked that out anyway."""

    def run(self, operator: Operator, args: Args, kwargs: Kwargs) -> Any: ...


class Observer:
    """Override the events that you need; the others cost nothing. They come from the session's thread only.

    A session's first observer is its outermost. An `around_` event returns what `proceed` does for its arguments.
    """

    def start(self, session: Session, undo: ExitStack) -> None:
        """Each time that the session is entered. What is put on `undo` runs as it is left."""

    def before_report(self) -> None:
        """The last chance to add to the tally."""

    def finish(self, report: Report) -> Report:
        return report

    # Modules and phases

    def outermost_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A module is called from outside any other."""

    def inner_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A module is called by another, with keyword arguments."""

    def other_module(self, module: nn.Module) -> None:
        """A module that is no part of the model is about to run."""

    def around_module(self, proceed: Proceed, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """The session's place is still the caller's."""

    def before_move(self) -> None:
        """The session's place is about to change."""

    def after_move(self, levels: int) -> None:
        """`levels` is 1 into a module, -1 out of one, and 0 for any other move, as around an optimizer's step."""

    def around_function(self, proceed: Proceed, kind: type, is_backward: bool, /, *args: Any, **kwargs: Any) -> Any:
        """The forward or the backward of an autograd.Function."""

    def around_backward(self, proceed: Proceed, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For `backward` and `grad` alike."""

    def before_gradient(self, leaf: Tensor) -> None:
        """Backward is about to give a leaf its gradient, or has just added to the one that it has."""

    def around_update(self, optimizer: Optimizer) -> None:
        """Told before an optimizer's step, and again after it."""

    def around_loading(self, proceed: Callable[[], Any]) -> Any:
        """A wait for a batch. A session that is timed, or has such an observer, leaves the loader's work out."""

    # Operators

    def around_recording(self, proceed: Callable[[], Any], is_operator: bool) -> Any:
        """All that the session does for one operator, or for one piece of declared work."""

    def around_composite(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """An operator that runs as others, which are told of in their turn."""

    def around_operator(self, proceed: Proceed, operator: Operator, args: Args, kwargs: Kwargs) -> Any:
        """The run of an operator's kernel."""

    def kernel_runner(self) -> KernelRunner | None:
        """What runs operators in the place of their kernels. It is asked once."""

    def more_facts(self, operator: Operator) -> Callable[[], dict[str, Any]] | None:
        """What gives further facts for each call of this operator. It is asked once for each."""

    def before_write(self, operator: Operator, args: Args, kwargs: Kwargs) -> None:
        """An operator is about to change one of its arguments."""

    def new_tensors(self, result: Any) -> None:
        """An operator has returned tensors that are no views of its arguments."""

    def after_call(self, entry: Entry, args: Args, kwargs: Kwargs, result: Any) -> None:
        """A call has been added to the tally."""


def listeners_for(event: Callable[..., Any], observers: tuple[Observer, ...]) -> tuple[Any, ...]:
    """The bound methods of the observers that want an event."""
    name = event.__name__
    return tuple([getattr(each, name) for each in observers if getattr(type(each), name) is not event])
