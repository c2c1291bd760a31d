"""What a model call's arguments say of its size: the tensors among them, and the samples and tokens that they make."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn, optim

from flopwatch.capture import Observer, Session, spec_of
from flopwatch.report.call import TensorSpec, listing
from flopwatch.report.report import Report
from flopwatch.state.padding import Padding, padding_of, with_padding
from flopwatch.state.walker import leaves_of, tensors_of
from flopwatch.torch_internals.autograd import unbatched
from flopwatch.torch_internals.dispatch import Args, Kwargs

_TOKEN_DTYPES = ("int64", "int32")


class Batch(NamedTuple):
    specs: tuple[tuple[str, TensorSpec], ...] = ()
    """Each with its keyword, as in `Run.input_specs`."""
    device: str = ""
    list_length: int | None = None
    """Where the first argument is a list."""

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs, as_data: bool = False) -> Batch:
        """`as_data` is for sizes alone. It also finds arrays, tensors in plain objects, and the batch behind `vmap`."""
        named = [*(("", arg) for arg in args), *kwargs.items()]
        tensors = [(name, tensor) for name, value in named for tensor in tensors_of(value)]
        if as_data:
            tensors = [(name, unbatched(tensor)) for name, tensor in tensors or _held_in_objects(named)]
        if not tensors:
            return cls(_arrays_in(named) if as_data else ())
        specs = tuple([(name, spec_of(tensor)) for name, tensor in tensors])
        return cls(specs, str(tensors[0][1].device), len(named[0][1]) if isinstance(named[0][1], list) else None)

    def size(self, model: nn.Module | None) -> tuple[int | None, int | None]:
        """Samples are the first input's first dimension. Tokens are the elements of a first input that holds ids."""
        if not self.specs:
            return None, None
        first = next((spec for name, spec in self.specs if name == "input_ids"), self.specs[0][1])
        samples = first.shape[0] if first.ndim else None
        if first.ndim == 3 and _takes_time_first(model):
            samples = first.shape[1]
        elif first.ndim == 3 and self.list_length is not None and all(spec.ndim == 3 for _, spec in self.specs[:2]):
            samples = self.list_length  # Images, as detection models take them.
        return samples, first.numel if first.ndim == 2 and first.dtype in _TOKEN_DTYPES else None


def total_size(sizes: Iterable[tuple[int | None, int | None]]) -> tuple[int | None, int | None]:
    """The samples and the tokens of several batches."""
    sizes = list(sizes)
    return sum(samples or 0 for samples, _ in sizes) or None, sum(tokens or 0 for _, tokens in sizes) or None


class FirstBatch(Observer):
    """Puts the inputs into the report: those that it is given, or else those of the first module call."""

    def __init__(self, args: Args = (), kwargs: Kwargs | None = None, padding: Padding = ()) -> None:
        self._batch = Batch.of(args, kwargs or {})
        self._padding = padding

    def start(self, session: Session, undo: object) -> None:
        self._inventory = session.inventory

    def outermost_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not self._batch.specs:
            self._batch = Batch.of(args, kwargs)
        if not self._padding:
            self._padding = padding_of(module, args, kwargs)

    def inner_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A model may make the mask from its ids. One over anything but the first input is not the batch's."""
        mask = kwargs.get("src_key_padding_mask", kwargs.get("key_padding_mask"))
        if mask is None or self._padding or not self._batch.specs or type(mask) is not Tensor:
            return
        if sorted(mask.shape) == sorted(self._batch.specs[0][1].shape[:2]):
            self._padding = padding_of(module, args, kwargs)

    def finish(self, report: Report) -> Report:
        """The device of the weights wins over that of the inputs, which a model may move."""
        batch, run = self._batch, with_padding(report.run, self._padding)
        text = listing([f"{name}{'=' * bool(name)}{spec}:{spec.dtype}" for name, spec in batch.specs])
        samples, tokens = batch.size(self._inventory.main)
        run = replace(run, inputs=text, input_specs=batch.specs, samples=samples, tokens=tokens)
        return replace(report, run=replace(run, device=run.device or batch.device))


def _held_in_objects(named: list[tuple[str, Any]]) -> list[tuple[str, Tensor]]:
    data = [(name, value) for name, value in named if not isinstance(value, optim.Optimizer)]
    return [(name, tensor) for name, value in data for tensor in tensors_of(value, in_objects=True)]


def _arrays_in(named: list[tuple[str, Any]]) -> tuple[tuple[str, TensorSpec], ...]:
    leaves = ((name, leaf) for name, value in named for leaf in leaves_of(value))
    arrays = ((name, leaf) for name, leaf in leaves if hasattr(leaf, "__array_interface__") and hasattr(leaf, "ndim"))
    return tuple([(name, TensorSpec(tuple(array.shape), str(array.dtype))) for name, array in arrays if array.ndim])


def _takes_time_first(model: nn.Module | None) -> bool:
    """PyTorch's sequence layers put the batch second by default. A model that starts with one is taken to do so too."""
    first = model
    while first is not None and not isinstance(first, nn.RNNBase | nn.MultiheadAttention):
        first = next(first.children(), None)
    return first is not None and not first.batch_first
