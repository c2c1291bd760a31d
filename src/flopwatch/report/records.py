"""The plain records that a report is made of. Their fields are the saved format: see `saved.py` before changing one."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from flopwatch.report.call import Call, Phase, Shape, TensorSpec

Place = tuple[str, Phase]
"""A module's path, and a phase."""

Shapes = tuple[Shape, ...]
"""Those of the tensors among a module's arguments, or in its result."""

MOST_SHAPED_CALLS = 8

Attention = Literal["dense", "masked"]

Verdict = Literal["fits", "tight", "does not fit"]

Part = Literal[
    "parameters",
    "gradients",
    "optimizer_state",
    "weight_copies",
    "activations",
    "logits",
    "backward_temporaries",
    "optimizer_temporaries",
    "other",
]
"""What a tensor is for. "logits" takes in the loss, and the gradients of both."""
PARTS: tuple[Part, ...] = get_args(Part)

OVERHEAD = "(overhead)"
"""The `op` of rows that hold a module's time between operators: Python, dispatch, an idle device."""

TOLIST_READ, NUMPY_READ = "Tensor.tolist", "Tensor.numpy"
"""The `op` of rows for these methods, which read values with no operator."""

HOST_COPY = "host_copy"
"""The fact of a call whose kernels only copied between host and device."""


class Row(NamedTuple):
    """Calls of one operator with the same shapes and cost, in one module and phase. Figures are their totals."""

    module: str
    phase: Phase
    op: str
    inputs: str = ""
    """The shapes of the tensor arguments, such as "4x128, 128x256". Empty for views."""
    dtype: str = ""
    """The dtype that the arithmetic ran in."""
    calls: int = 1
    macs: int = 0
    other_flops: int = 0
    bytes: int = 0
    communicated_bytes: int = 0
    """The payload of a collective."""
    uncounted: str | None = None
    """Why these calls have no price. None if they have one."""
    seconds: float | None = None
    call: Call | None = None
    """The arguments, with None where the calls differ. A view has none, and time between operators has no call."""

    @property
    def flops(self) -> int:
        return 2 * self.macs + self.other_flops

    @property
    def is_transfer(self) -> bool:
        """Whether a link sets its time: it is a collective, or in a trace a copy between host and device."""
        crosses = self.communicated_bytes or (self.call is not None and HOST_COPY in self.call.facts)
        return bool(crosses) and not self.flops


class ModuleRecord(NamedTuple):
    """One module. Figures leave its submodules out, and a tied weight belongs to its first owner."""

    path: str
    type: str
    calls: int = 0
    params: int = 0
    trainable_params: int = 0
    tied_params: int = 0
    """Elements that this module uses, and that are counted under an earlier one."""
    active_params: int | None = None
    """The elements that one token meets, where routing makes that fewer than `params`."""
    shaped_calls: tuple[tuple[Shapes, Shapes], ...] = ()
    """The input and output shapes of its first calls that differ in them, `MOST_SHAPED_CALLS` at most."""

    @property
    def input_shapes(self) -> Shapes:
        """Of its first call: the positional arguments, then those by keyword."""
        return self.shaped_calls[0][0] if self.shaped_calls else ()

    @property
    def output_shapes(self) -> Shapes:
        return self.shaped_calls[0][1] if self.shaped_calls else ()


@dataclass(frozen=True, kw_only=True)
class Run:
    """What ran, and under which conventions."""

    model: str = ""
    inputs: str = ""
    input_specs: tuple[tuple[str, TensorSpec], ...] = ()
    """The tensors among the arguments, each with its keyword. That is empty for a positional one."""
    mode: str = ""
    """"train" or "eval"; empty if there was no module."""
    device: str = ""
    attention: Attention = "dense"
    weight_free: bool = False
    tf32: tuple[str, ...] = ()
    """Where PyTorch's settings let float32 work use TF32: "matmul", "convolution"."""
    samples: int | None = None
    tokens: int | None = None
    model_parallel: int = 1
    """The most ranks over which a DTensor splits an input, or a weight as it is computed with. FSDP gathers its own."""
    cache_bytes: int | None = None
    """The size of the key-value cache, for a prefill or decode step."""
    notes: tuple[str, ...] = ()
    """Assumptions and limits that every rendering shows."""
    torch_version: str = ""
    recipe: str = ""
    """How the step was run, in words: its precision, adapters, quantization, optimizer and so on."""
    dispatched_as: str = ""
    """The GPU whose kernels a weight-free run followed. Empty where it followed a CPU."""
    estimated: tuple[str, ...] = ()
    """The operators whose `other_flops` are an estimate. MACs never are."""
    compiled: tuple[str, ...] = ()
    """The outermost modules that run as compiled code. Their counts are those of the eager code."""
    masked_positions: int | None = None
    """The size of the batch's padding mask. None if it has none that can be read."""
    padding_tokens: int | None = None
    """How many of those positions the mask hides."""


@dataclass(frozen=True, kw_only=True)
class Timing:
    """How the rows' seconds were measured."""

    method: str
    """One sentence for the reader."""
    repeats: tuple[float, ...] = ()
    """The seconds of each timed step. The rows add up to their median."""
    breakdown: Literal["operator", "module", "phase"] = "operator"
    """The finest level that has times of its own."""
    between_steps: float = 0.0
    """The seconds of a loop's turn that are in no row. With the rows' they make the whole turn."""
    data_wait: float | None = None
    """The seconds of that turn spent waiting for batches. None if that was not watched."""
    loader_workers: int = 0
    """The most worker processes that one of its loaders was seen to have."""


@dataclass(frozen=True, kw_only=True)
class HeldTensors:
    """Tensors that are alive at the peak, and differ only in the number of their layer."""

    part: Part
    shape: tuple[int, ...]
    dtype: str
    op: str = ""
    """The operator that made them. Empty if they were there before the step."""
    module: str = ""
    """A path, or several in one name, such as "layers.0-31.mlp"."""
    count: int = 1
    bytes: int = 0
    """Of all of them together."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Live tensor storage at its peak, in bytes. The first five fields add up to it, and so does `by_part`."""

    parameters: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0
    other: int = 0
    by_module: dict[str, int] = field(default_factory=dict)
    """What each module holds at the peak, submodules left out."""
    curve: tuple[tuple[Phase, int], ...] = ()
    """Live bytes over the step, in program order, thinned so that the peak stays."""
    by_part: dict[Part, int] = field(default_factory=dict)
    """The peak, with logits, copies of weights and temporaries set apart from `activations` and `other`.

    It has every part, or in a report that was saved without them only the five fields above.
    """
    curve_by_part: dict[Part, tuple[int, ...]] = field(default_factory=dict)
    """Each part's bytes at the points of `curve`. One that never has any is left out."""
    largest: tuple[HeldTensors, ...] = ()
    """The largest tensors of each part at the peak, the most bytes first."""

    def __post_init__(self) -> None:
        if not self.by_part:
            object.__setattr__(self, "by_part", {part: getattr(self, part) for part in PARTS if hasattr(self, part)})

    @property
    def peak_bytes(self) -> int:
        return self.parameters + self.gradients + self.optimizer_state + self.activations + self.other


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The limits of one device."""

    name: str
    peak_flops: dict[str, float]
    """Dense matmul FLOP/s by dtype name: "float64", "float32", "tf32", "bfloat16", "float16", "fp8", "int8", "fp4"."""
    bandwidth: float
    """Bytes per second."""
    memory_bytes: int | None = None
    origin: Literal["rated", "measured", "given"] = "given"
    source: str = ""
    raised_from: dict[str, float] = field(default_factory=dict)
    """The measured peaks, and "bandwidth", that a timed run exceeded. The figures above are then the run's."""
    architecture: str = ""
    """Such as "sm90", "gfx942" or "tpu". It decides the kernels of a weight-free run."""
