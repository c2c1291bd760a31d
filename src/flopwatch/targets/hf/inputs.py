"""Default inputs for a Transformers model, from its configuration and the signature of its `forward`.

They are token ids, images, videos or sounds. A vision-language model gets one image, and as many placeholder tokens
as its vision tower makes features, or none if the text attends to them from outside. In training, labels make the model
compute its own loss, for the task that the name of its class tells.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from flopwatch.errors import InputError, did_you_mean
from flopwatch.state.walker import tensors_of
from flopwatch.targets.failures import summary_of
from flopwatch.targets.notation import InputSpec
from flopwatch.targets.target import NO_IMAGE, Inputs, Request, check_tokens, float_dtype, given_inputs, make_tensor
from flopwatch.weight_free.run import WeightFree

DEFAULT_TOKENS = 1024
_SEQUENCES = ("input_ids", "decoder_input_ids")
_CHOICES = 2

_IMAGE_SIDE = 224
_SECONDS = 10
_FRAMES_PER_SECOND = 100
_SAMPLING_RATE = 16_000

_FREE_SIDE_PATCHES = 32
"""For a tower that takes any resolution."""
_MOST_TILES = 5
_SHOWN_CAUSES = 3

_TOWER = re.compile(r"vision|visual|image|video|audio|speech|sound")

_PER_SAMPLE = ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification")
_LANGUAGE = ("CausalLM", "MaskedLM", "LMHeadModel", "ConditionalGeneration", "EncoderDecoderModel")


def hf_inputs(model: Any, request: Request) -> Inputs:
    """What `--input` gives, and defaults for whatever else the model needs."""
    parameters = inspect.signature(model.forward).parameters
    kwargs = _given(model, request, list(parameters))
    notes = []
    batch = next((tensor.shape[0] for tensor in kwargs.values() if tensor.dim()), request.batch or 1)
    main = _main_input(model, list(parameters))
    text_only = any(name in kwargs for name in ("input_ids", "inputs_embeds"))

    if "input_ids" in parameters and not text_only and (main == "input_ids" or not _has_decoder(model, parameters)):
        length = request.seq or _default_length(model.config, request)
        choices = (_CHOICES,) if type(model).__name__.endswith("ForMultipleChoice") else ()
        kwargs["input_ids"] = token_ids(model.config, (batch, *choices, length))
    if main not in (*kwargs, "input_ids"):
        has_text = "input_ids" in kwargs or _has_decoder(model, parameters)
        kwargs[main] = default_input(model, main, batch, replace(request, seq=None) if has_text else request)
    if main == "input_ids" and "input_ids" in kwargs:
        wants_image = "pixel_values" in kwargs or not text_only
        if "aspect_ratio_ids" in parameters:
            notes += add_tiles(model, kwargs, request) if wants_image else []
        elif takes_image_tokens(model) and wants_image:
            notes += add_image(model, kwargs, request, may_lengthen=not text_only and request.seq is None)
        elif not takes_image_tokens(model) and (wants_image or not model.can_generate()):
            notes += add_beside_text(model, kwargs, request)
    if _has_decoder(model, parameters) and not any(name.startswith("decoder_input") for name in kwargs):
        known = kwargs["input_ids"].shape[-1] if "input_ids" in kwargs else request.seq
        kwargs["decoder_input_ids"] = token_ids(model.config, (batch, known or _default_length(model.config, request)))
    if request.size is not None and not any(name.startswith("pixel_values") for name in kwargs):
        raise InputError(" ".join([*notes, NO_IMAGE]))

    if request.train:
        labels = {} if "labels" in kwargs else labels_for(model, kwargs, batch)
        kwargs.update({name: value for name, value in labels.items() if name in parameters})
        if not kwargs.keys() & {"labels", "start_positions", "return_loss"}:
            notes.append("The loss is the sum of the model's outputs, since it is given no labels.")
        if "use_cache" in parameters:
            kwargs["use_cache"] = False
    tokens = next((kwargs[name].numel() for name in _SEQUENCES if name in kwargs), None)
    return Inputs(kwargs=kwargs, samples=batch, tokens=tokens, notes=tuple(notes), towers=_towers(model))


def _towers(model: Any) -> tuple[str, ...]:
    """The parts that are models in their own right, or are named after images or sound, outer ones first."""
    return tuple(
        path
        for path, part in model.named_modules()
        if path and (hasattr(part, "main_input_name") or _TOWER.search(path.rpartition(".")[2]))
        # A projection or an embedding is no tower.
        if sum(weight.dim() > 1 for weight in part.parameters()) > 2
    )


def token_ids(config: Any, shape: tuple[int, ...]) -> torch.Tensor:
    """Seeded ordinary tokens, free of padding and placeholders, that end as a sentence does."""
    check_tokens(torch.Size(shape[:-1]).numel(), shape[-1])
    vocabulary = first_field(config.get_text_config(), "vocab_size") or 2
    fields = {**vars(config.get_text_config()), **vars(config)}
    special = [value for key, value in fields.items() if key.endswith(("token_id", "token_index"))]
    ordinary = torch.tensor([token for token in range(min(vocabulary, 1000)) if token not in special] or [0])
    ids = ordinary[torch.randint(len(ordinary), shape, generator=torch.Generator().manual_seed(0))]
    end = fields.get("eos_token_id")
    if isinstance(end, int) and 0 <= end < vocabulary and end != fields.get("pad_token_id"):
        ids[..., -1] = end  # Some classifiers pool at this token.
    return ids


def _given(model: Any, request: Request, parameters: list[str]) -> dict[str, Any]:
    """The tensors of `--input`, by name. Unnamed ones go to the main input, then the decoder's, then the rest."""
    if not request.inputs:
        return {}
    named = [spec.name for spec in request.inputs if spec.name]
    for name in named:
        if name not in parameters:
            hint = did_you_mean(name, parameters) or f" It takes {', '.join(parameters[:6])} and more."
            raise InputError(f"--input {name}: {type(model).__name__} has no such input.{hint}")
    order = [_main_input(model, parameters), *(name for name in (*_SEQUENCES, "pixel_values") if name in parameters)]
    free = (name for name in dict.fromkeys([*order, *parameters]) if name not in named)
    specs = tuple(replace(spec, name=spec.name or next(free, "surplus_input")) for spec in request.inputs)
    for spec in specs:
        if spec.name in _SEQUENCES and len(spec.shape) not in (2, 3):
            raise InputError(f"--input: {spec.name} takes token ids as BATCHxLENGTH, such as 1x128.")
    # Where no token ids are given, --seq is the length of the default ones.
    sized = request if any(spec.name in _SEQUENCES for spec in specs) else replace(request, seq=None)
    if not any(len(spec.shape) >= 4 for spec in specs):  # And --size is that of the default image.
        sized = replace(sized, size=None)
    tensors = given_inputs(model, replace(sized, inputs=specs)).kwargs
    return {
        name: token_ids(model.config, tuple(tensor.shape)).to(tensor.dtype) if name in _SEQUENCES else tensor
        for name, tensor in tensors.items()
    }


def _main_input(model: Any, parameters: list[str]) -> str:
    declared = model.main_input_name
    first = declared if isinstance(declared, str) else declared[0]
    return first if first in parameters else parameters[0]


def _has_decoder(model: Any, parameters: Any) -> bool:
    return "decoder_input_ids" in parameters and bool(getattr(model.config, "is_encoder_decoder", True))


def _default_length(config: Any, request: Request) -> int:
    """`DEFAULT_TOKENS`, or as many as the model has positions for."""
    usable = positions_of(config)
    return DEFAULT_TOKENS if usable is None else min(DEFAULT_TOKENS, usable - request.spare_positions)


def positions_of(config: Any) -> int | None:
    """The most tokens that the model has positions for. None if its config names no limit."""
    limit = first_field(config.get_text_config(), "max_target_positions", "max_position_embeddings", "n_positions")
    if not isinstance(limit, int) or limit < 1:
        return None
    # A table of 514 rows serves 512 tokens, where positions start after the padding index.
    return limit - 2 if limit > 4 and (limit - 2).bit_count() == 1 else limit


def default_input(model: Any, name: str, batch: int, request: Request) -> torch.Tensor:
    """For a sound, `request.seq` is its length in samples or frames."""
    if name.startswith("pixel_values"):
        if request.seq is not None:
            raise InputError("--seq needs text or sound among the inputs, and there is none. Give sizes with --input.")
        shape = image_shape(model.config, request)
        if frames := first_field(section(model.config, "vision_config", "encoder"), "num_frames", "frames_per_clip"):
            shape = (frames, *shape)
    elif name in ("input_values", "input_features"):
        shape = _sound_shape(section(model.config, "audio_config", "encoder_config", "encoder"), name, request.seq)
    else:
        raise InputError(
            f"{type(model).__name__} takes {name}, for which there is no default. Give it: --input {name}=SHAPE."
        )
    return noise(model, (batch, *shape), request)


def add_beside_text(model: Any, kwargs: dict[str, Any], request: Request) -> list[str]:
    """The image or sound of a model that takes it apart from the text, as CLIP does. Returns notes for the report."""
    parameters = inspect.signature(model.forward).parameters
    if "input_features" in parameters and "input_features" not in kwargs and model.can_generate():
        return ["Only text is counted, with no sound among it."]
    for name in ("pixel_values", "input_features"):
        if name in parameters and name not in kwargs:
            kwargs[name] = default_input(model, name, len(kwargs["input_ids"]), replace(request, seq=None))
    if "image_attention_mask" in parameters and "pixel_values" in kwargs:  # Each sample has a list of images.
        pixels = kwargs["pixel_values"]
        pixels = kwargs["pixel_values"] = pixels[:, None] if pixels.dim() == 4 else pixels
        seen = torch.ones(*kwargs["input_ids"].shape, *pixels.shape[1:2], dtype=torch.bool)
        kwargs.setdefault("image_attention_mask", seen)
    return []


def add_tiles(model: Any, kwargs: dict[str, Any], request: Request) -> list[str]:
    """The image of a model that reads it by cross-attention, as Llama 3.2 does. Returns notes for the report."""
    batch, length = kwargs["input_ids"].shape[:2]
    if "pixel_values" not in kwargs:
        # The processor pads every image to this many tiles, and the tower works on all of them.
        most = first_field(section(model.config, "vision_config"), "max_num_tiles") or 1
        kwargs["pixel_values"] = noise(model, (batch, 1, most, *image_shape(model.config, request)), request)
    if kwargs["pixel_values"].dim() != 6:
        raise InputError(f"--input: {type(model).__name__} takes pixel_values as BATCHxIMAGESxTILESx3xHEIGHTxWIDTH.")
    _, images, tiles = kwargs["pixel_values"].shape[:3]
    kwargs.setdefault("aspect_ratio_ids", torch.ones(batch, images, dtype=torch.int64))
    kwargs.setdefault("aspect_ratio_mask", torch.ones(batch, images, tiles, dtype=torch.int64))
    kwargs.setdefault("cross_attention_mask", torch.ones(batch, length, images, tiles, dtype=torch.int64))
    held = "one image" if images == 1 else f"{images} images"
    return [f"Each sequence attends to {held} of {tiles} tiles, which takes none of its tokens."]


def image_shape(config: Any, request: Request) -> tuple[int, ...]:
    vision = section(config, "vision_config", "encoder", "backbone_config")
    own = first_field(vision, "image_size", "crop_size") or first_field(config, "image_size")
    size = request.size or own or _IMAGE_SIDE
    if isinstance(size, dict):
        size = (size["height"], size["width"])
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return (first_field(vision, "num_channels", "in_channels", "in_chans") or 3, *sides)


def noise(model: Any, shape: tuple[int, ...], request: Request) -> torch.Tensor:
    return make_tensor(InputSpec(shape), float_dtype(model), bool(request.weight_free))


def first_field(config: Any, *names: str) -> Any:
    """The first of these fields that is set; None if there is none. Architectures name them differently."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def section(config: Any, *names: str) -> Any:
    """The first of these nested configs that exists, or else the config itself."""
    found = first_field(config, *names)
    return found if hasattr(found, "to_dict") else config


def _sound_shape(config: Any, name: str, length: int | None) -> tuple[int, ...]:
    bins = first_field(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel")
    if name == "input_values" and bins is None:
        samples = length or _SECONDS * (first_field(config, "sampling_rate") or _SAMPLING_RATE)
        channels = first_field(config, "audio_channels")
        return (channels, samples) if channels else (samples,)
    if bins is None:
        raise InputError(f"The config does not say how wide {name} is. Give it: --input {name}=SHAPE.")
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        # A fixed window with channels first, which a strided convolution halves into the table of positions.
        return (bins, length or 2 * config.max_source_positions)
    return (length or first_field(config, "max_length") or _SECONDS * _FRAMES_PER_SECOND, bins)


def takes_image_tokens(model: Any) -> bool:
    return _placeholder(model.config) is not None and "pixel_values" in inspect.signature(model.forward).parameters


def add_image(model: Any, kwargs: dict[str, Any], request: Request, may_lengthen: bool) -> list[str]:
    """Completes `kwargs`, and returns notes for the report."""
    ids = kwargs["input_ids"]
    parameters = inspect.signature(model.forward).parameters
    given = {name: value for name, value in kwargs.items() if name.startswith(("pixel_", "image_"))}
    layouts = [given] if given else _layouts(model, len(ids), request)
    causes = []
    for image in layouts:
        try:
            if count := _feature_count(model, image) // len(ids):
                break
            causes.append("it made no features")
        except Exception as error:  # Each tower refuses a wrong layout in its own way.
            causes.append(summary_of(error))
    else:
        why = "; ".join(list(dict.fromkeys(causes))[:_SHOWN_CAUSES])
        if given:
            return [f"No token stands for the image, since the model's vision tower failed on it: {why}."]
        return [f"Only text is counted: no image could be made that fits the model's vision tower ({why})."]

    if count >= ids.shape[1]:
        if not may_lengthen:
            raise InputError(
                f"An image takes {count:,} of this model's tokens, and the sequence has {ids.shape[1]:,}. Raise "
                f"--seq, or count text alone: --input input_ids={len(ids)}x{ids.shape[1]}."
            )
        ids = torch.cat([ids[:, :1].expand(-1, count), ids], dim=1)
    is_image = (torch.arange(ids.shape[1]) < count).expand_as(ids)
    kwargs.update(image, input_ids=ids.masked_fill(is_image, _placeholder(model.config)))
    for name in parameters:
        if name.endswith("token_type_ids"):
            kwargs.setdefault(name, is_image.long())
    return [f"Each sequence holds one image, as {count:,} of its {ids.shape[1]:,} tokens."]


def _placeholder(config: Any) -> Any:
    return first_field(config, "image_token_id", "image_token_index")


def _layouts(model: Any, batch: int, request: Request) -> Iterator[dict[str, torch.Tensor]]:
    """The ways in which processors hand over one image a sample: as flat patches, whole, or in tiles."""
    parameters = inspect.signature(model.forward).parameters
    vision = section(model.config, "vision_config")
    channels, *sides = image_shape(model.config, request)
    patch = first_field(vision, "patch_size", "spatial_patch_size")
    if "image_grid_thw" in parameters and isinstance(patch, int):
        width = channels * (first_field(vision, "temporal_patch_size") or 1) * patch**2
        down, across = (side // patch for side in request.size) if request.size else (_FREE_SIDE_PATCHES,) * 2
        grid = {"image_grid_thw": torch.tensor([[1, down, across]] * batch)}
        for patch_shape in ((width,), (channels, patch, patch)):
            yield {"pixel_values": noise(model, (batch * down * across, *patch_shape), request), **grid}
    for tiles in ((), *((count,) for count in range(1, _MOST_TILES + 1))):
        pixels = {"pixel_values": noise(model, (batch, *tiles, channels, *sides), request)}
        yield pixels
        if "image_sizes" in parameters:
            yield {**pixels, "image_sizes": torch.tensor([sides] * batch)}


def _feature_count(model: Any, image: dict[str, torch.Tensor]) -> int:
    """Asks the model, since each architecture pools and merges in its own way."""
    owner = model if hasattr(model, "get_image_features") else model.base_model
    # In Transformers 4 some take as arguments what `forward` reads from the config.
    vision = section(model.config, "vision_config")
    options = {
        name: first_field(model.config, name) or first_field(vision, name)
        for name, parameter in inspect.signature(owner.get_image_features).parameters.items()
        if name.startswith("vision_feature") and parameter.default is parameter.empty
    }
    with torch.no_grad(), WeightFree(model) as session:
        output = owner.get_image_features(**session.adopt(dict(image)), **options)
    features = first_field(output, "pooler_output")
    return sum(part.shape[:-1].numel() for part in tensors_of(output if features is None else features))


def labels_for(model: Any, inputs: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """Keyword arguments for `forward`; none for a task whose labels have no simple form."""
    task = type(model).__name__
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))

    def classes(*shape: int) -> torch.Tensor:
        return torch.zeros(batch, *shape, dtype=torch.int64)

    if task.endswith(_PER_SAMPLE):
        if model.config.num_labels == 1 or model.config.problem_type in ("regression", "multi_label_classification"):
            return {"labels": classes(model.config.num_labels).to(model.dtype)}
        return {"labels": classes()}
    if task.endswith("MultipleChoice"):
        return {"labels": classes()}
    if task.endswith("ForQuestionAnswering"):
        return {"start_positions": classes(), "end_positions": classes()}
    if task.endswith("CTC"):
        return {"labels": classes(1) + (model.config.pad_token_id == 0)}  # Padding is CTC's blank.
    if task.endswith("SemanticSegmentation"):
        return {"labels": classes(*inputs["pixel_values"].shape[-2:])}
    if ids is not None and task.endswith("TokenClassification"):
        return {"labels": torch.zeros_like(ids)}
    if ids is not None and task.endswith(_LANGUAGE):
        return {"labels": ids.clone()}
    return {"return_loss": True}  # The contrastive loss of a model with two towers.
