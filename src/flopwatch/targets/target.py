"""What a target is asked for, what loading one gives, and the tensors that it runs on.

Inputs are made from shapes, or given ones are fitted to a batch size, a length, a dtype and a device.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from flopwatch.errors import InputError
from flopwatch.hardware.local import system_memory
from flopwatch.render import units
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report
from flopwatch.state.walker import map_tensors, tensors_of
from flopwatch.targets.notation import InputSpec, parse_dtype, parse_input, parse_length, parse_size

MAX_TOKENS = 2**24
"""Token ids are real tensors, even in a weight-free run."""

NO_IMAGE = "--size needs an image among the inputs, and there is none. Leave it out, or give sizes with --input."

_INTEGER_NAME = re.compile(r"(^|_)(ids?|idx|index|indices|tokens|labels|positions|lengths|attention_mask)$")
_LARGEST_KEPT = 2**20
"""Past this many elements, a weight-free run's floating-point input gets no values."""


@dataclass(frozen=True, kw_only=True)
class Request:
    """How to build a model and its inputs. None leaves a choice to the target."""

    inputs: tuple[InputSpec, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    batch: int | None = None
    seq: int | None = None
    size: tuple[int, int] | None = None
    """An image's height and width in pixels."""
    steps: int | None = None
    """Of a diffusion pipeline."""
    dtype: torch.dtype | None = None
    train: bool = False
    mode: str | None = None
    """None leaves the user's model as it is, and lets a library's follow `train`."""
    checkpointing: bool = False
    lora: int | None = None
    lora_targets: tuple[str, ...] = ()
    quantize: str | None = None
    chunked_loss: bool = False
    accumulate: int = 1
    """How many times the step runs the inputs."""
    hardware: Hardware | None = None
    weight_free: bool | None = None
    device: torch.device | None = None
    is_timed: bool = False
    trust_remote_code: bool = False
    spare_positions: int = 0
    """How many of the model's positions a default length must leave for tokens still to come."""

    def __post_init__(self) -> None:
        sizes = {"--batch": self.batch, "--seq": self.seq, "--lora": self.lora, "--steps": self.steps}
        for flag, size in sizes.items():
            if size is not None and (not isinstance(size, int) or size < 1):
                raise InputError(f"{flag} takes a whole number of 1 or more, not {size!r}.")
        check_tokens(self.batch or 1, self.seq or 1)
        if self.mode not in (None, "train", "eval"):
            raise InputError(f'--mode takes "train" or "eval", not {self.mode!r:.80}.')
        if isinstance(self.lora, bool):
            raise InputError(f"--lora takes the adapters' rank, such as 16, not {self.lora}.")
        if self.lora_targets and self.lora is None:
            raise InputError("--lora-targets names the layers that LoRA adapts. Give a rank too, as in --lora 16.")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The arguments of one call of a model."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    samples: int | None = None
    """None leaves it to the counter, as for `tokens`."""
    tokens: int | None = None
    notes: tuple[str, ...] = ()
    towers: tuple[str, ...] = ()
    """The modules that these inputs may leave idle, outer ones first. The report names those that they do."""
    size: tuple[int, int] | None = None
    """The image that they stand for, as `Request.size` takes it. None leaves that to the tensors' last dimensions."""
    hint: str = ""
    """What to say, in place of the notes, if the model cannot run on them."""


@dataclass(frozen=True, kw_only=True)
class Target:
    model: Callable[..., Any]
    make_inputs: Callable[[Request], Inputs]
    """A function, since inputs follow the dtype that the model is given after it is built."""
    weight_free: bool = False
    users_code: bool = False
    """Whether an exception in the model is the user's to debug, and so keeps its traceback."""
    notes: tuple[str, ...] = ()
    recipe: tuple[str, ...] = ()
    """What has been done to the model, each in a few words."""
    quantization: object = None
    """The `quantization_config` of a model that was built without it."""
    is_quantized: bool = False
    """By the recipe, so that it can train only with adapters."""
    count_steps: Callable[..., Report] | None = None
    """For a pipeline: takes the place of `count_with`, and does not run each of its like steps."""

    def after(self, words: str, *notes: str) -> Target:
        """With one more part of the recipe, if there are words for it, and what the report has to say of that."""
        return replace(self, recipe=(*self.recipe, *filter(None, [words])), notes=(*self.notes, *notes))


def check_tokens(batch: int, seq: int) -> None:
    if batch * seq > MAX_TOKENS:
        raise InputError(
            f"A batch of {batch:,} x {seq:,} is past the limit of {MAX_TOKENS:,} tokens in a step. "
            "Lower --batch or --seq: costs grow in proportion to the batch."
        )


def make_request(
    *,
    inputs: Sequence[str] | str = (),
    settings: Mapping[str, Any] | None = None,
    dtype: object,
    size: object = None,
    lora_targets: object = None,
    quantize: Any = None,
    **others: Any,
) -> Request:
    """A request from shapes, sizes and names as people type them."""
    for name in ("batch", "seq", "lora", "steps"):
        if isinstance(others.get(name), str):
            others[name] = parse_length(others[name], f"--{name}")
    return Request(
        inputs=tuple(map(parse_input, [inputs] if isinstance(inputs, str) else inputs)),
        settings=settings or {},
        size=None
        if size is None
        else parse_size("x".join(map(str, size if isinstance(size, tuple | list) else [size]))),
        dtype=None if dtype is None else getattr(torch, parse_dtype(str(dtype))),
        lora_targets=_layer_names(lora_targets),
        quantize=quantize.strip().lower() if isinstance(quantize, str) else quantize,
        **others,
    )


def _layer_names(given: object) -> tuple[str, ...]:
    if given is None or isinstance(given, str):
        return tuple((given or "").replace(",", " ").split())
    names = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"--lora-targets takes names of layers, such as q_proj,v_proj, not {given!r:.80}.")
    return tuple(map(str, names))


def make_tensor(spec: InputSpec, dtype: torch.dtype, weight_free: bool = False) -> torch.Tensor:
    """Seeded noise, or for integers a value that any table or mask accepts. `dtype` is the default."""
    name = spec.name or ""
    dtype = dtype if spec.dtype is None else getattr(torch, spec.dtype)
    elements = math.prod(spec.shape)
    continuous = dtype.is_floating_point or dtype.is_complex
    if weight_free and continuous and _LARGEST_KEPT < elements < 2**56:
        return torch.empty(spec.shape, dtype=dtype, device="meta")
    check_room(elements * dtype.itemsize, f"An input of shape {shape_text(spec.shape)}", "Choose smaller sizes.")
    if continuous:
        return torch.rand(spec.shape, dtype=dtype, generator=torch.Generator().manual_seed(0))
    # An ordinary mask allows with ones, and a padding mask with zeros.
    return torch.full(spec.shape, "mask" in name and "padding" not in name, dtype=dtype)


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "()"


def float_dtype(model: object) -> torch.dtype:
    """The dtype of a model's weights, which its inputs must share."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    return next((weight.dtype for weight in weights if weight.is_floating_point()), torch.get_default_dtype())


def given_inputs(model: object, request: Request) -> Inputs:
    """The tensors that `--input` describes."""

    def make(spec: InputSpec) -> torch.Tensor:
        integers = _INTEGER_NAME.search(spec.name or "") or (len(spec.shape) <= 2 and _starts_with_embedding(model))
        dtype = torch.int64 if integers else request.dtype or float_dtype(model)
        return make_tensor(spec, dtype, bool(request.weight_free))

    names = [spec.name for spec in request.inputs if spec.name]
    if len(set(names)) < len(names):
        raise InputError(f"--input names {max(names, key=names.count)} twice. Give each input once.")
    made = Inputs(
        args=tuple(make(spec) for spec in request.inputs if not spec.name),
        kwargs={spec.name: make(spec) for spec in request.inputs if spec.name},
    )
    return resized(made, request)


def image_inputs(model: object, request: Request, *shapes: tuple[int, ...]) -> Inputs:
    """What `--input` describes, or else one batch of each default shape."""
    defaults = tuple(InputSpec((request.batch or 1, *shape)) for shape in shapes)
    return given_inputs(model, replace(request, inputs=request.inputs or defaults))


def resized(inputs: Inputs, request: Request) -> Inputs:
    """Apply `--batch` to the first dimension, `--seq` to the second of token ids and masks, and `--size` to images."""
    if request.size is not None:
        inputs = _with_image_size(inputs, request.size, bool(request.weight_free))
    tensors = [tensor for tensor in tensors_of((inputs.args, inputs.kwargs)) if tensor.dim()]
    if request.batch is not None:
        if not tensors:
            raise InputError("--batch needs an input with a batch dimension, and this model has none. Leave it out.")
        inputs = _resize(inputs, 0, tensors[0].shape[0], request.batch, lambda tensor: tensor.dim() > 0)
    if request.seq is not None:
        ids = next((tensor for tensor in tensors if tensor.dim() == 2 and not tensor.is_floating_point()), None)
        if ids is None:
            raise InputError("--seq needs token ids among the inputs, and there are none. Give sizes with --input.")
        inputs = _resize(inputs, 1, ids.shape[1], request.seq, lambda tensor: tensor.dim() == 2)
    return inputs


def image_size(inputs: Inputs) -> tuple[int, ...] | None:
    """The height and width of the first image or video among the inputs. None if there is none."""
    images = (each for each in tensors_of((inputs.args, inputs.kwargs)) if each.dim() >= 4 and each.is_floating_point())
    return inputs.size or next((tuple(image.shape[-2:]) for image in images), None)


def _with_image_size(inputs: Inputs, size: tuple[int, int], weight_free: bool) -> Inputs:
    """Masks and labels that have an entry for each pixel follow the images."""
    if (old := image_size(inputs)) is None:
        raise InputError(NO_IMAGE)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() < 3 or tensor.shape[-2:] != old or old == size:
            return tensor
        made = make_tensor(InputSpec((*tensor.shape[:-2], *size)), tensor.dtype, weight_free)
        return (made if made.is_meta else made.to(tensor.device)).requires_grad_(tensor.requires_grad)

    return map_inputs(inputs, resize)


def map_inputs(inputs: Inputs, change: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
    args, kwargs = map_tensors(change, (inputs.args, inputs.kwargs))
    return replace(inputs, args=args, kwargs=kwargs)


def _resize(inputs: Inputs, dim: int, old: int, new: int, applies: Callable[[torch.Tensor], bool]) -> Inputs:
    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if old in (0, new) or not applies(tensor) or tensor.shape[dim] != old:
            return tensor
        if not tensor.is_meta:
            check_room(tensor.nbytes // old * new, "The resized input", "Lower --batch or --seq.")
        repeated = tensor.detach().index_select(dim, torch.arange(new, device=tensor.device) % old)
        return repeated.requires_grad_(tensor.requires_grad)

    return map_inputs(inputs, resize)


def _starts_with_embedding(model: object) -> bool:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return is_embedding(next((module for module in modules if list(module.parameters(recurse=False))), None))


def is_embedding(module: object) -> bool:
    # A TorchScript module knows only the name of its class.
    return isinstance(module, torch.nn.Embedding) or getattr(module, "original_name", "") == "Embedding"


def check_room(size: int, what: str, cure: str) -> None:
    """Refuse what would otherwise get the process killed."""
    # Windows has no sysconf, and fails an allocation cleanly.
    if size > (system_memory() or 2**56):
        raise InputError(f"{what} takes {units.size(size)}, more than this machine's memory. {cure}")
