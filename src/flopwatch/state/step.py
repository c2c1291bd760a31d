"""The step that `count` and `profile` run: forward, and on request backward and an optimizer's update."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flopwatch.capture import BACKWARD, OPTIMIZER_STEP, Options, Proceed, Scope, Session, deliver_interrupt, run_counted
from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.report.report import Report
from flopwatch.state.accumulation import run_batches
from flopwatch.state.padding import padding_of
from flopwatch.state.precision import after_autocast, autocast_for, cast_inputs, cast_weights
from flopwatch.state.recipe import has_recipe, precision_words, recipe_words
from flopwatch.state.snapshot import Snapshot
from flopwatch.state.update import Update
from flopwatch.state.walker import Walker, map_tensors, mentions, tensors_of
from flopwatch.torch_internals.autograd import base_of
from flopwatch.torch_internals.dispatch import without_modes
from flopwatch.torch_internals.error_texts import needs_grad_enabled
from flopwatch.torch_internals.modules import script_owner

FORWARD = "forward pass"

_FIRST_UPDATE = "This is the optimizer's first step, which also makes its state. Later steps need more memory."
_REPEATED = "Of the {:,} batches, {} ran. The last two did the same work, and each later one is counted as that."
_SYNCHRONIZED = "Every batch synchronizes its gradients. A loop with no_sync() does that only for the last."
_NO_SCALER = (
    "16-mixed needs a loss scaler, which is left out. It reads and writes every gradient once more in a step, and "
    "needs no memory."
)
_NO_MASTER = "This function calls backward by itself, so it has bfloat16 gradients and no master copy."


class Step(Scope):
    """Can be run many times inside `with step:`, which puts all that the runs change back afterwards.

    A function that calls backward by itself runs with grad, and any other without. Its code gives a first guess at
    which kind it is, and `runs_again` corrects that.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Any,
        kwargs: Mapping[str, Any] | None,
        options: Options,
        kind: str = FORWARD,
    ) -> None:
        if isinstance(model, torch.export.ExportedProgram):
            model = model.module()
        if not callable(model) or isinstance(model, type):
            raise InputError(f"The model must be a module or a function, not {model!r:.80}. Pass an instance.")
        self._update = Update(options)
        self.function = model
        self.module = module_of(model)
        self.options = options
        self.args, self.kwargs = split_arguments(args, kwargs)
        self.padding = padding_of(model, self.args, self.kwargs)  # Before a weight-free run takes the values away.
        self.notes: list[str] = []
        """Afterwards: what the report has to say of the step, such as what could not be put back."""
        self.kind = kind
        """What the recipe calls a step that does not differentiate."""
        self._batches_run = options.accumulate
        self._loss_of = options.backward if callable(options.backward) else _default_loss
        self._is_guess = not options.trains
        self._is_steady = self._has_updated = False
        self._use_grad(options.trains or mentions(_code_behind(model), "backward"))

    @property
    def name(self) -> str:
        """Empty for a module, whose class names it."""
        return "" if self.function is self.module else getattr(self.function, "__qualname__", "").rpartition(">.")[2]

    @property
    def needs_warm_up(self) -> bool:
        """The first run will make weights or optimizer state, and so be unlike the later ones."""
        return self._update.lacks_state or bool(self.snapshot.lazy_modules)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._update.optimizer

    def recipe(self, report: Report) -> str:
        """How the step that gave this report was run, in words. Empty if nothing was chosen."""
        if not has_recipe(self.options, self._update):
            return ""
        return recipe_words(self.kind, self._precision_words, self.options, self._update, report)

    def _set_up(self, undo: ExitStack) -> None:
        self._thread = threading.get_ident()
        # An optimizer's step switches it without a `with`, so Ctrl-C can leave it off.
        undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        # Casts cached without grad would cut the weights out of the user's next step in the same autocast block.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        if (precision := self.options.precision) is not None:
            # Before the snapshot, which would undo it at each rewind.
            undo.enter_context(cast_weights(Walker().walk(self.function, self.module, self.optimizer), precision))
            self.args, self.kwargs = cast_inputs((self.args, self.kwargs), precision)
            if PRECISIONS[precision].autocast and not self.options.trains:
                undo.enter_context(BACKWARD.listening(self._own_backward))
        self.snapshot = Snapshot()
        undo.callback(self._finish)
        self.snapshot.save(
            self.function, self.module, self.args, self.kwargs, self.optimizer, callbacks=(self._loss_of,)
        )
        if has_recipe(self.options, self._update):
            self._precision_words = precision_words(self.options, self.snapshot.parameters())
        self._set_gradients_aside()
        undo.enter_context(OPTIMIZER_STEP.listening(self))

    def __call__(self, session: Session | None = None) -> None:
        """With the session that counts it, a weight-free run need not run every batch that it accumulates."""
        deliver_interrupt()
        if not self._has_grad:
            with torch.no_grad():
                self._run_function()
        elif not self.options.trains:
            with torch.inference_mode(False), torch.enable_grad():
                self._run_function()
        elif self._update.needs_closure:
            self._update.with_closure(functools.partial(self._closure, session), self.snapshot.parameters())
        else:
            self._run_batches(session)
            self._update.after_backward(self.snapshot.parameters())

    def runs_again(self, error: Exception | None = None, is_warm_up: bool = False) -> bool:
        """After a watched run: whether it was not the one to count. If so the step has been rewound."""
        if error is not None:
            is_again = is_wrong = self._is_guess and not self._has_grad and needs_grad_enabled(error)
        else:
            # Without grad, a function may skip backward and still step its optimizer.
            is_wrong = self._is_guess and not self.snapshot.backward_passes and (self._has_grad or self._has_updated)
            is_first = not self._is_steady and self.snapshot.keep_what_first_runs_make()
            self._is_steady |= is_first  # A step may make a new optimizer each time.
            if is_first and not is_warm_up and self.snapshot.lost_progress():  # There may be no second batch.
                self.notes.append(_FIRST_UPDATE)
                is_first = False
            is_again = is_wrong or is_first or is_warm_up
        if is_wrong:
            self._is_guess = not self._has_grad and error is None
            self._use_grad(not self._has_grad)
        if is_again:
            self.rewind()
        return is_again

    def autocast(self) -> AbstractContextManager[Any]:
        """The block for the forward pass and the loss."""
        return autocast_for(self.options.precision, self.snapshot.parameters)

    def rewind(self, stays_warm: bool = False) -> None:
        self.snapshot.rewind(stays_warm)
        self._set_gradients_aside()

    def before_update(self, optimizer: Optimizer, closure: object) -> None:
        if threading.get_ident() == self._thread:
            self._has_updated = True
            self.snapshot.save_optimizer(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        pass

    def _run_function(self) -> Any:
        with self.autocast():
            return run_counted(self.function, self.args, self.kwargs)

    def _own_backward(self, proceed: Proceed, /, *args: Any, **kwargs: Any) -> Any:
        """A function that is a whole step is all inside the block, which a training loop leaves before backward."""
        if threading.get_ident() != self._thread:
            return proceed(*args, **kwargs)
        with after_autocast(self.snapshot.parameters()):
            return proceed(*args, **kwargs)

    def _use_grad(self, has_grad: bool) -> None:
        self._has_grad = has_grad
        if has_grad:
            self.args, self.kwargs = _for_backward((self.args, self.kwargs))

    def _set_gradients_aside(self) -> None:
        """But a function that is a whole step, or an optimizer's, goes on from the ones that are there."""
        self.snapshot.clears_gradients = self.options.trains or (self.module is not None and not self._has_grad)
        self.snapshot.clear_gradients()

    def _loss(self) -> torch.Tensor:
        """The rest of the output is freed."""
        with torch.inference_mode(False), torch.enable_grad(), self.autocast():
            loss = self._loss_of(self._run_function())
            if not isinstance(loss, torch.Tensor):
                raise InputError(f"The function given as backward must return the loss as a tensor, not {loss!r:.80}.")
            if not loss.requires_grad:
                raise InputError(_NOTHING_TO_DIFFERENTIATE)
            return _total(loss)

    def _run_batches(self, session: Session | None) -> torch.Tensor:
        """Returns the last loss."""
        losses: list[torch.Tensor] = []

        def run_batch() -> None:
            losses.clear()
            losses.append(self._loss())
            self._update.backward(losses[0], self.snapshot.parameters)

        is_warm_up = session is not None and session.is_muted
        # In a real run values may decide on the work, so that no batch can stand for another.
        repeats_in = session if self.options.weight_free else None
        self._batches_run = run_batches(run_batch, 1 if is_warm_up else self.options.accumulate, repeats_in)
        return losses[0]

    def _closure(self, session: Session | None) -> torch.Tensor:
        self.snapshot.clear_gradients()
        return self._run_batches(session)

    def _finish(self) -> None:
        self.args, self.kwargs = (), {}  # In a weight-free run they hold meta tensors.
        self._update.close()
        if self._batches_run < self.options.accumulate:
            self.notes.append(_REPEATED.format(self.options.accumulate, self._batches_run))
        if self.options.accumulate > 1 and self.snapshot.wrappers:
            self.notes.append(_SYNCHRONIZED)
        if self._update.has_master and not self.options.trains and self.snapshot.backward_passes:
            self.notes.append(_NO_MASTER)
        if self.options.trains and self.options.precision == "16-mixed":
            self.notes.append(_NO_SCALER)
        self.notes += self.snapshot.restore()


_NOTHING_TO_DIFFERENTIATE = (
    "backward has nothing to differentiate: no output was found that requires a gradient. Unfreeze a parameter, "
    "give an input requires_grad=True, or pass backward= a function that maps the output to the loss."
)


def split_arguments(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`args` is a tuple of positional arguments, a mapping of keyword arguments, or else one argument."""
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise InputError(
            f"kwargs must be a mapping, not {type(kwargs).__name__}. Put positional arguments in one tuple."
        )
    if isinstance(args, Mapping):
        return (), {**args, **(kwargs or {})}
    is_positional = isinstance(args, tuple) and not isinstance(args, nn.utils.rnn.PackedSequence)
    return tuple(args) if is_positional else (args,), dict(kwargs or {})


def module_of(function: Any) -> nn.Module | None:
    """The module behind a callable such as `model.generate`."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    return owner if isinstance(owner, nn.Module) else script_owner(function)


def _code_behind(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(getattr(function, "__func__", function)) if inspect.isroutine(function) else None


def _for_backward(arguments: Any) -> Any:
    """Backward must not run on into a graph that the user built before, nor leave one on a view of theirs."""

    @functools.cache  # The same tensor twice stays the same tensor, which attention layers look for.
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_inference():
            return tensor.clone()
        if tensor.is_leaf and (tensor.requires_grad or base_of(tensor) is tensor):
            return tensor
        return tensor.detach().requires_grad_(tensor.requires_grad)

    with without_modes(), torch.inference_mode(False):
        return map_tensors(stand_in, arguments)


def _default_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = tensors_of(loss) or tensors_of(output) or tensors_of(output, in_objects=True)
    terms = [_total(tensor) for tensor in tensors if tensor.requires_grad]
    if not terms:
        raise InputError(_NOTHING_TO_DIFFERENTIATE)
    return functools.reduce(torch.add, terms)


def _total(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_nested:
        tensor = tensor.values()
    total = tensor.sum() if tensor.ndim else tensor
    return total.real if total.is_complex() else total
