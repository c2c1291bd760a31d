"""Default inputs for a diffusers model, from its configuration and the names in the signature of its `forward`.

A denoiser gets the inputs of one step, and an autoencoder an image to encode and decode.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from flopwatch.errors import InputError, did_you_mean
from flopwatch.report import paths
from flopwatch.targets.notation import InputSpec
from flopwatch.targets.target import NO_IMAGE, Inputs, Request, check_tokens, given_inputs, make_tensor, shape_text

FACTOR = "vae_scale_factor"
"""The setting for the pixels along one side of a latent."""

_USUAL_FACTOR = 8
_FACTORS = {"Sana(?!Video)|LTX": 32}
"""The families whose VAE has another. A denoiser's config does not say."""
_TEXT_LENGTHS = {"SD3": 77 + 256, "PixArt|Latte": 120, "Sana": 300, "UNet|^ControlNet|^Transformer2D": 77, "": 512}
"""What the pipelines of a family pad a prompt to."""
_TEXT_WIDTHS = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim", "text_in_dim"),
    *("cap_feat_dim", "context_in_dim", "text_encoder_dim", "cross_attention_dim"),
)
_SIDE = 1024
_VIDEO_SIDE = 512
_LATENT_FRAMES = 8
_FRAMES = 9
_PACKED = 2
"""A model that takes tokens gets one for each square of latents with this side."""

_TIMES = ("timestep", "timesteps", "timestep_r", "r_timestep")
_TEXT_MASKS = ("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask", "text_embedding_mask")
_UNMASKED = "UNet[23M]|^ControlNet|^Transformer2D"
"""Their pipelines give them no mask for the text."""
_ADDED = "added_cond_kwargs"
_ADDED_NAMES = ("text_embeds", "time_ids", "image_embeds", "hint", "resolution", "aspect_ratio")


def vae_factor(config: Mapping[str, Any]) -> int | None:
    """By how much an autoencoder shrinks each side. None if its config does not say."""
    if isinstance(stated := _first(config, "spatial_compression_ratio", "scale_factor_spatial"), int):
        return stated
    stages = _first(config, "block_out_channels", "encoder_block_out_channels", "dim_mult")
    if not isinstance(stages, list | tuple) or "LTX" in str(config.get("_class_name")):
        return None
    return 1 << len(stages) - 1


def diffusion_inputs(model: Any, factor: int | None, request: Request) -> Inputs:
    """What `--input` gives, and defaults for whatever else the model needs."""
    maker = _Maker(model, factor, request)
    kwargs = maker.all_inputs()
    others = [
        name for name, each in maker.parameters.items() if name not in kwargs and "Tensor" in str(each.annotation)
    ]
    return Inputs(
        kwargs=kwargs,
        samples=maker.batch,
        notes=tuple(maker.notes),
        towers=_layers(model),
        size=maker.size,
        hint=f"Its inputs are {', '.join(kwargs)}" + (f", and it may need {', '.join(others)}." if others else "."),
    )


def _layers(model: nn.Module) -> tuple[str, ...]:
    """The layers with products, and their parents. An optional input that is left out may leave some idle."""
    layers = (path for path, each in model.named_modules() if isinstance(each, nn.Linear | nn.Conv2d | nn.Conv3d))
    return tuple(sorted({path for layer in layers for path in paths.lineage(layer) if path}))


def _first(config: Mapping[str, Any], *keys: str) -> Any:
    return next((config[key] for key in keys if config.get(key)), None)


def _pair(value: Any) -> tuple[int, int]:
    return (value[-2], value[-1]) if isinstance(value, list | tuple) else (value, value)


class _Maker:
    """The inputs of one call. Each follows the ones before it, whether those were made or given."""

    def __init__(self, model: Any, factor: int | None, request: Request) -> None:
        self.model, self.config, self.request = model, model.config, request
        self.kind = type(model).__name__
        signature = inspect.signature(type(model).forward).parameters
        self.parameters = {name: each for name, each in list(signature.items())[1:] if "VAR" not in each.kind.name}
        if not self.parameters:
            raise InputError(f"{self.kind} runs only as a part of another model. Count that one.")
        self.main = next(iter(self.parameters))
        self.dtype = request.dtype or torch.float32
        self.notes: list[str] = []
        self.kwargs = self._given()
        first = self.kwargs.get(self.main)
        self.batch: int = len(first) if first is not None and first.dim() else request.batch or 1
        self.is_denoiser = any(name in self.parameters for name in _TIMES)
        self.channels = _first(self.config, "in_channels", "input_channels", "num_channels")
        self.is_packed = any(name in self.parameters for name in ("img_ids", "img_shapes", "video_coords"))
        entry = next((each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Conv3d)), None)
        self.is_video = isinstance(entry, nn.Conv3d) or bool(re.search("(?<!S)3D|Video|SpatioTemporal", self.kind))
        self.factor, self.factor_is_assumed = self._factor(factor)
        self.size: tuple[int, int] | None = None
        self.grid: tuple[int, ...] = ()
        """The frames, rows and columns of the main input: of its tokens, if it is packed."""

    def all_inputs(self) -> dict[str, Any]:
        kwargs = self.kwargs
        if self.main in kwargs:
            self._read_main(kwargs[self.main])
        else:
            kwargs[self.main] = self._make_main()
        if "encoder_hidden_states" in self.parameters and "encoder_hidden_states" not in kwargs:
            self._add_text()
        elif self.request.seq is not None:
            raise InputError(f"--seq sets the length of the text, and {self.kind} gets none to set. Leave it out.")
        for name, parameter in self.parameters.items():
            if name not in kwargs and (value := self._default(name, parameter.default is parameter.empty)) is not None:
                kwargs[name] = value
        if _ADDED in self.parameters:
            given = {name: kwargs.pop(name) for name in _ADDED_NAMES if name in kwargs and name not in self.parameters}
            if added := {**self._added_conditions(), **given}:
                kwargs[_ADDED] = added
        if missing := [
            name for name, each in self.parameters.items() if each.default is each.empty and name not in kwargs
        ]:
            raise self._cannot_make(*missing)
        return kwargs

    def _cannot_make(self, *names: str) -> InputError:
        return InputError(
            f"The config of {self.kind} does not tell the shape of {', '.join(names)}. Give "
            f"{' '.join(f'--input {name}=SHAPE' for name in names)}, or count the whole pipeline, which makes its own."
        )

    def _given(self) -> dict[str, Any]:
        request, names = self.request, list(self.parameters)
        if not request.inputs:
            return {}
        known = [*names, *(_ADDED_NAMES if _ADDED in names else ())]
        unnamed = iter(name for name in names if all(spec.name != name for spec in request.inputs))
        specs = []
        for spec in request.inputs:
            name = spec.name or next(unnamed, None)
            if name is None or name not in known:
                hint = did_you_mean(name or "", known) or f" It takes {', '.join(known)}."
                raise InputError(f"{self.kind} has no input {name or 'left for that --input'}.{hint}")
            specs.append(InputSpec(spec.shape, name=name, dtype=spec.dtype))
        plain = replace(request, inputs=tuple(specs), dtype=self.dtype, seq=None, size=None, batch=None)
        given = dict(given_inputs(None, plain).kwargs)
        first = given.get(self.main)
        if first is not None and (request.size or (request.batch and first.shape[:1] != (request.batch,))):
            raise InputError(f"--input gives the shape of {self.main}. Leave out --size and --batch.")
        return given

    def _factor(self, known: int | None) -> tuple[int, bool]:
        if not self.is_denoiser or (known is None and self.channels in (1, 3)):
            return 1, False
        usual = next((factor for family, factor in _FACTORS.items() if re.search(family, self.kind)), _USUAL_FACTOR)
        return known or usual, known is None

    @property
    def _pixels_per_cell(self) -> int:
        is_grouped = self.is_packed and not self.is_video and (self.config.get("patch_size") or 1) in (1, _PACKED)
        return self.factor * (_PACKED if is_grouped else 1)

    @property
    def _frames_come_first(self) -> bool:
        """As opposed to the channels."""
        config = self.config
        return "added_time_ids" in self.parameters or {"sample_frames", "temporal_compression_ratio"} <= config.keys()

    def _default_size(self) -> tuple[int, int]:
        config = self.config
        if config.get("sample_height") and config.get("sample_width"):
            return config["sample_height"] * self.factor, config["sample_width"] * self.factor
        if config.get("sample_size"):
            height, width = _pair(config["sample_size"])
            # Some autoencoders keep the class's default, which is no image's size.
            if self.is_denoiser or min(height, width) > 32:
                return height * self.factor, width * self.factor
        side = _SIDE if "Transformer" in self.kind or self.is_packed else _VIDEO_SIDE
        return _pair(_VIDEO_SIDE if self.is_video else side)

    def _multiple(self) -> tuple[int, int]:
        """What the sides must be a multiple of, or the model would drop the rest."""
        if not self.is_denoiser:
            return _pair(vae_factor({**self.config, "_class_name": self.kind}) or 1)
        patch = _pair(1 if self.is_packed else self.config.get("patch_size") or 1)
        return patch[0] * self._pixels_per_cell, patch[1] * self._pixels_per_cell

    def _make_main(self) -> torch.Tensor:
        is_spatial = not re.search("1D|Audio|Oobleck", self.kind) and self.main in ("sample", "hidden_states", "x")
        channels = self.channels
        if not self.is_denoiser and not 0 < (channels or 0) <= 4:  # It does not take pixels, or does not say so.
            channels = 3 if hasattr(self.model, "decode") else None
        if not is_spatial or not isinstance(channels, int):
            raise self._cannot_make(self.main)
        self.size = self.request.size or self._default_size()
        if any(side % step for side, step in zip(self.size, self._multiple(), strict=True)):
            near = tuple(max(side // step, 1) * step for side, step in zip(self.size, self._multiple(), strict=True))
            raise InputError(
                f"{self.kind} needs an image whose sides are multiples of {max(self._multiple())}, and "
                f"{shape_text(self.size)} is none. Give --size {shape_text(near)}."
            )
        rows, columns = (side // self._pixels_per_cell for side in self.size)
        frames = self._frames()
        self.grid = (frames, rows, columns)
        shape: tuple[int, ...] = (channels, rows, columns)
        if self.is_packed:
            shape = (math.prod(self.grid), channels)
        elif self.is_video:
            shape = (frames, *shape) if self._frames_come_first else (channels, frames, rows, columns)
        self._describe(f"a video of {frames} {'latent ' * self.is_denoiser}frames" if frames > 1 else "an image")
        if frames > 1:
            self.notes.append(f"For another number of frames, give the whole shape with --input {self.main}=SHAPE.")
        return self._tensor(self.batch, *shape)

    def _frames(self) -> int:
        if not self.is_video or "Image" in self.kind:
            return 1
        if not self.is_denoiser:
            return _FRAMES
        frames = _first(self.config, "sample_frames", "num_frames", "video_length") or _LATENT_FRAMES
        if self._frames_come_first:
            frames = (frames - 1) // (self.config.get("temporal_compression_ratio") or 1) + 1
        return int(frames + -frames % (self.config.get("patch_size_t") or 1))

    def _read_main(self, given: torch.Tensor) -> None:
        if given.dim() >= 4:
            frames = given.shape[1 if self._frames_come_first else 2] if given.dim() > 4 else 1
            self.grid = (frames, *given.shape[-2:])
            self.size = (given.shape[-2] * self.factor, given.shape[-1] * self.factor)
            self._describe("a video" if given.dim() > 4 else "an image")
        elif self.is_packed and given.dim() == 3:
            self.grid = (1, 1, given.shape[1])
        elif self.request.size:
            raise InputError(NO_IMAGE)

    def _describe(self, what: str) -> None:
        assert self.size is not None
        what = f"{what} of {shape_text(self.size)} pixels"
        if self.is_denoiser:
            self.notes.append(f"This is one denoising step for {what}, with no second pass for guidance.")
        elif hasattr(self.model, "decode"):
            self.notes.append(f"This encodes {what}, and decodes it again.")
        if self.factor_is_assumed:
            self.notes.append(f"Its VAE is assumed to shrink each side {self.factor} times (--set {FACTOR}=N).")

    def _add_text(self) -> None:
        config = self.config
        if config.get("encoder_hid_dim_type") == "image_proj":
            return
        width = _first(config, *_TEXT_WIDTHS)
        if isinstance(width, list | tuple):
            width = width[0]
        if width is None:
            if self.kind != "Transformer2DModel" or self.request.seq:  # Only that one can do without.
                raise self._cannot_make("encoder_hidden_states")
            return
        usual = next(length for family, length in _TEXT_LENGTHS.items() if re.search(family, self.kind))
        length = self.request.seq or _first(config, "max_text_seq_length", "text_len", "model_max_length") or usual
        check_tokens(self.batch, length)
        self.kwargs["encoder_hidden_states"] = self._tensor(self.batch, length, width)
        if self.request.seq is None:
            self.notes.append(f"The text is assumed to have {length} tokens (--seq), and comes encoded.")

    def _default(self, name: str, is_required: bool) -> Any:
        """None for an input that the model does without, or that no rule knows."""
        config, batch = self.config, self.batch
        text = self.kwargs.get("encoder_hidden_states")
        if name in _TIMES[:2] or (name in _TIMES and is_required):
            return torch.ones(batch, dtype=self.dtype if self.is_packed else torch.int64)
        if name == "class_labels":
            return self._class_labels()
        if name == "guidance" and config.get("guidance_embeds"):
            return torch.ones(batch, dtype=self.dtype)
        if name == "timestep_cond" and config.get("time_cond_proj_dim"):
            return self._tensor(batch, config["time_cond_proj_dim"])
        if name == "pooled_projections" and config.get("pooled_projection_dim"):
            return self._tensor(batch, config["pooled_projection_dim"])
        if name in ("original_size", "target_size", "crop_coords"):
            return self._tensor(batch, 2)
        if name == "added_time_ids":
            return self._tensor(batch, self._added_width // config["addition_time_embed_dim"])
        if name in _TEXT_MASKS and text is not None and (is_required or not re.search(_UNMASKED, self.kind)):
            return torch.ones(text.shape[:2], dtype=torch.bool)
        if name == "encoder_hidden_states_t5" and config.get("cross_attention_dim_t5"):
            return self._tensor(batch, config["text_len_t5"], config["cross_attention_dim_t5"])
        if name == "text_embedding_mask_t5" and config.get("text_len_t5"):
            return torch.ones(batch, config["text_len_t5"], dtype=torch.bool)
        if name in ("image_meta_size", "style") and config.get("use_style_cond_and_image_meta_size"):
            return torch.zeros(batch, dtype=torch.int64) if name == "style" else self._tensor(batch, 6)
        if name == "txt_ids" and text is not None:
            return self._tensor(text.shape[1], self._axes)
        return self._from_grid(name) if self.grid else None

    def _from_grid(self, name: str) -> Any:
        if name == "img_ids":
            return self._tensor(math.prod(self.grid), self._axes)
        if name == "img_shapes":
            return [[self.grid]] * self.batch
        if name in ("num_frames", "height", "width") and self.is_packed:
            return self.grid[("num_frames", "height", "width").index(name)]
        if name == "padding_mask" and self.config.get("concat_padding_mask"):
            return self._tensor(1, 1, *self.grid[1:])
        if name != "controlnet_cond":
            return None
        if stages := self.config.get("conditioning_embedding_out_channels"):  # It takes the image itself.
            sides = (side << len(stages) - 1 for side in self.grid[1:])
            return self._tensor(self.batch, self.config.get("conditioning_channels") or 3, *sides)
        batch, channels, *rest = self.kwargs[self.main].shape
        return self._tensor(batch, channels + (self.config.get("extra_conditioning_channels") or 0), *rest)

    @property
    def _axes(self) -> int:
        return len(self.config.get("axes_dims_rope") or range(3))

    @property
    def _added_width(self) -> int:
        return int(self.config.get("projection_class_embeddings_input_dim") or 0)

    def _class_labels(self) -> torch.Tensor | None:
        config = self.config
        kind = config.get("class_embed_type")
        if kind in ("projection", "simple_projection"):
            return self._tensor(self.batch, self._added_width)
        if kind == "identity":
            return self._tensor(self.batch, self.model.time_embedding.linear_2.out_features)
        has_classes = kind or config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero"
        return torch.zeros(self.batch, dtype=torch.int64) if has_classes else None

    def _added_conditions(self) -> dict[str, Any]:
        config, batch = self.config, self.batch
        kind = config.get("addition_embed_type")
        if kind == "text_time":
            # Only the sum of the two widths is in the config, and only that reaches a product.
            each = config["addition_time_embed_dim"]
            numbers = min(6, (self._added_width - 1) // each)
            text = self._tensor(batch, self._added_width - numbers * each)
            return {"text_embeds": text, "time_ids": self._tensor(batch, numbers)}
        if kind in ("image", "image_hint") or config.get("encoder_hid_dim_type") == "image_proj":
            self.kwargs.setdefault("encoder_hidden_states", None)
            return {"image_embeds": self._tensor(batch, config["encoder_hid_dim"])}
        if getattr(self.model, "use_additional_conditions", False):
            return {"resolution": self._tensor(batch, 2), "aspect_ratio": self._tensor(batch, 1)}
        return {}

    def _tensor(self, *shape: int) -> torch.Tensor:
        return make_tensor(InputSpec(shape), self.dtype, bool(self.request.weight_free))
