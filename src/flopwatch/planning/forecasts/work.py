"""One step of a model as plain data: its kernels in order, and the tensors between them. Needs no torch.

The step is recorded at a batch that is a prime, and that divides no other size of the model. So whatever that prime
divides grows with the tokens of a micro-batch, and the one recording serves every batch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

Kind = Literal["product", "attention", "other"]
Style = Literal["", "columns", "rows"]
"""How tensor parallelism splits a layer: by its outputs, by its inputs, or not at all."""


@dataclass(eq=False, slots=True)
class Weight:
    module: str
    shape: tuple[int, ...]
    numel: int
    bytes: int
    """As it is stored, which for a quantized one includes its scales."""
    is_trained: bool = False
    is_quantized: bool = False
    is_expert: bool = False
    is_split: bool = False
    """Among the tensor-parallel ranks."""
    split_width: int = 0
    """The size that they divide."""


@dataclass(eq=False, slots=True)
class Value:
    """One storage."""

    bytes: int
    grows: bool
    """With the tokens."""
    weight: Weight | None = None
    """The weight that it is, or is a copy of."""
    is_split: bool = False
    is_gathered: bool = False
    """A split layer reads or writes all of it, also under sequence parallelism."""
    stays_whole: bool = False
    """Split experts read it. They save it as it is, and do not gather it again in backward."""
    is_expert: bool = False
    leaves: bool = False
    """Another unit reads it."""
    is_shared: bool = False
    """Another unit's backward reads it, and not as its own input."""


class Access(NamedTuple):
    value: Value
    bytes: int
    """What the kernel touches of it."""


class Exchange(NamedTuple):
    """A collective that a kernel waits for, if the layout has more than one rank on its axis."""

    axis: Literal["tensor", "expert"]
    kind: Literal["reduce", "gather", "gather-again", "gather-output", "sum", "all-to-all"]
    """Without sequence parallelism "reduce" is an all-reduce and "gather" is nothing. With it, a reduce-scatter and an
    all-gather. "gather-again" is for a weight's gradient, if the gathered input was not kept. In both cases
    "gather-output" is an all-gather, and "sum" an all-reduce."""
    bytes: int
    routed_bytes: int = 0
    """Around split experts: its bytes once each token is copied for each expert that it chose."""


@dataclass(eq=False, slots=True)
class Kernel:
    op: str
    module: str
    kind: Kind
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    dtype: str = ""
    macs: int = 0
    repeated_macs: int = 0
    """Those of them that backward does a second time, and that are no part of the model's FLOPs."""
    columns: int = 0
    """Of a product's result."""
    unmasked: float = 1.0
    """The share of an attention's pairs that its kernel works on."""
    keys: int = 0
    """How many keys an attention's query sees at most."""
    sequence: int = 0
    """How many there are, also outside its window."""
    head_width: int = 0
    attended_bytes: tuple[int, int] = (0, 0)
    """Of an attention's queries, and of its keys and values together."""
    is_split: bool = False
    is_expert: bool = False
    exchanges: tuple[Exchange, ...] = ()


def weights_of(kernel: Kernel) -> list[Weight]:
    """Without biases and the like."""
    return [weight for each in kernel.reads if (weight := each.value.weight) and len(weight.shape) > 1]


def listed_experts(modules: Iterable[str]) -> int:
    """How many members of a list of experts these paths lie in. 0 for experts that are stacked in one weight."""
    return sum(map(str.isdigit, {path.partition("experts.")[2].partition(".")[0] for path in modules}))


@dataclass(eq=False, slots=True)
class Unit:
    """A repeated block, or all that comes before the blocks, or after them. Like blocks share one."""

    path: str
    forward: list[Kernel] = field(default_factory=list)
    backward: list[Kernel] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    stream: Value | None = None
    """What the unit before hands to it, and so what crosses between two stages."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Work:
    name: str
    batch: int
    """The prime."""
    tokens: int | None
    """Of one sample. None for a model that takes none."""
    first: Unit
    blocks: tuple[Unit, ...]
    last: Unit
    params: int
    model_flops: int
    """Of one sample."""
    heads: int | None = None
    key_heads: int | None = None
    stacks: int = 1
    """The lists of blocks, as of an encoder and a decoder."""
    experts: int = 0
    experts_chosen: int | None = None
    """By a token in one layer, where the model's config says so."""
    cannot_split: str = ""
    """Why the model has no tensor parallelism. Empty if it has."""
    multiplies_in_fp8: bool = False
    """Its quantized layers do."""
    given: tuple[Value, ...] = ()
    """What was there before the step and is no weight: inputs and buffers."""
    freed: tuple[tuple[Value, Kernel], ...] = ()
    """The kernel after which a value was freed. A variable or an autograd node may hold it past its last use."""
    recipe: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def units(self) -> list[Unit]:
        """Each distinct one."""
        return list(dict.fromkeys((self.first, *self.blocks, self.last)))

    def is_block(self, unit: Unit) -> bool:
        return unit is not self.first and unit is not self.last

    @cached_property
    def experts_run(self) -> float:
        """Those that the model's code runs for a token in one layer. Some run them all, and then weigh most with 0."""
        for unit in self.units:
            if products := [each for each in unit.forward if each.is_expert and each.macs and weights_of(each)]:
                weights = sum(each.numel for each in {weights_of(kernel)[0] for kernel in products})
                return self.experts * sum(each.macs for each in products) / self.batch / (self.tokens or 1) / weights
        return 0.0

    @cached_property
    def attends_in_each_block(self) -> bool:
        return all(any(each.kind == "attention" for each in unit.forward) for unit in set(self.blocks))
