"""Reads a `quantization_config`: what the checkpoint stores of each weight."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from flopwatch.targets.quantization.bitsandbytes_layers import Bitsandbytes
from flopwatch.targets.quantization.layer_names import LayerNames
from flopwatch.targets.quantization.packings import WHOLE, Blocks
from flopwatch.targets.quantization.plan import Matrix, Plan, UnfitError

Fields = Mapping[str, Any]
Chooser = Callable[[Matrix], Blocks | Bitsandbytes | None]

FROM_CONFIG = ", as the config has them"
_FP8 = "float8_e4m3fn"
_MXFP4 = Blocks(bits=4, block=(1, 32), scale_dtype=torch.float8_e8m0fnu)
_LEFT_OUT = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")
_NOT_FOLLOWED = ("kv_cache_scheme", "sparsity_config", "transform_config", "modules_to_convert")
_STAND_IN = (
    "Quantized weights have the checkpoint's bytes. Each product with one is counted as one fused kernel, "
    "flopwatch_quantized::mm; the workspace of the library that would run it is left out."
)
_NO_FP8 = "This device has no fp8 arithmetic, so fp8 weights are multiplied in the activations' dtype."


def method_of(fields: Fields) -> str:
    """Early configs of bitsandbytes name none."""
    is_early = fields.get("load_in_4bit") or fields.get("load_in_8bit")
    return str(fields.get("quant_method") or ("bitsandbytes" if is_early else "")).lower()


def config_plan(fields: Fields, model: Any, has_fp8: bool) -> Plan:
    """Raises UnfitError for a config that cannot be followed."""
    method = method_of(fields)
    if method not in _METHODS:
        raise UnfitError(f"flopwatch does not know the method {method!r:.60}" if method else "it names no quant_method")
    try:
        words, choose, *notes = _METHODS[method](fields, model)
        left_out = LayerNames([name for key in _LEFT_OUT for name in _list(fields.get(key))])
    except (TypeError, ValueError, KeyError, AttributeError, re.error) as error:
        raise UnfitError(f"its fields are not those of {method} ({type(error).__name__}: {error!s:.80})") from error

    def format_of(matrix: Matrix) -> Blocks | Bitsandbytes | None:
        form = None if matrix in left_out else choose(matrix)
        lacks_dtype = isinstance(form, Blocks) and form.multiplies_in == _FP8 and not has_fp8
        return replace(form, multiplies_in="") if lacks_dtype else form  # type: ignore[type-var]

    if method != "bitsandbytes":
        notes += [_STAND_IN] + [_NO_FP8] * ("fp8" in words and not has_fp8)
    if others := [key for key in _NOT_FOLLOWED if fields.get(key)]:
        notes.append(f"Of the config's quantization, this is not followed: {', '.join(others)}.")
    return Plan(words + FROM_CONFIG, format_of, tuple(notes))


def _bitsandbytes(fields: Fields, model: Any) -> tuple[Any, ...]:
    if fields.get("load_in_8bit") or fields.get("_load_in_8bit"):
        if fields.get("llm_int8_has_fp16_weight"):
            raise UnfitError("llm_int8_has_fp16_weight keeps the weights in 16 bits")
        form = Bitsandbytes("int8", threshold=float(fields.get("llm_int8_threshold", 6.0)))
    else:
        kind = fields.get("bnb_4bit_quant_type") or "fp4"
        compute = getattr(torch, str(fields.get("bnb_4bit_compute_dtype") or "float32").removeprefix("torch."))
        if kind not in ("nf4", "fp4") or compute not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"{kind} in {compute}")
        form = Bitsandbytes(kind, bool(fields.get("bnb_4bit_use_double_quant")), compute)
    # A list of the config's own takes the place of the one that has the head.
    return form.words, partial(_but_the_head, form) if fields.get("llm_int8_skip_modules") is None else lambda _: form


def _gptq(fields: Fields, model: Any) -> tuple[Any, ...]:
    form = _grouped(fields["bits"], fields.get("group_size", 128), has_order=True)
    inside = [name for group in _list(fields.get("modules_in_block_to_quantize")) for name in _list(group)]
    rules = dict(fields.get("dynamic") or {})
    named, skipped = LayerNames(inside), LayerNames([f"re:{rule[2:]}" for rule in rules if rule.startswith("-:")])
    own = [
        (
            LayerNames([f"re:{rule.removeprefix('+:')}"]),
            _grouped(each.get("bits", form.bits), each.get("group_size", form.block[1] or -1), has_order=True),
        )
        for rule, each in rules.items()
        if not rule.startswith("-:")
    ]
    in_decoder = _in_decoder(model)

    def choose(matrix: Matrix) -> Blocks | None:
        if matrix.kind == "head":
            return form if fields.get("lm_head") else None
        if not in_decoder(matrix) or matrix in skipped or (inside and matrix not in named):
            return None
        return next((each for names, each in own if matrix in names), form)

    return f"{form.bits}-bit GPTQ weights", choose


def _awq(fields: Fields, model: Any) -> tuple[Any, ...]:
    form = _grouped(
        fields.get("bits", fields.get("w_bit", 4)), fields.get("group_size", fields.get("q_group_size", 128))
    )
    return f"{form.bits}-bit AWQ weights", partial(_but_the_head, form)


def _fp8(fields: Fields, model: Any) -> tuple[Any, ...]:
    whole = (1, WHOLE) if method_of(fields) == "fbgemm_fp8" else (WHOLE, WHOLE)
    block = _sides(fields["weight_block_size"]) if fields.get("weight_block_size") else whole
    form = Blocks(bits=8, is_fp8=True, block=block, scale_dtype=torch.float32, multiplies_in=_FP8)
    if getattr(model.config, "expert_dtype", None) != "fp4":
        return "fp8 weights", partial(_but_the_head, form)
    forms = {"body": form, "experts": replace(_MXFP4, multiplies_in=_FP8)}
    return "fp8 weights and fp4 experts", lambda matrix: forms.get(matrix.kind)


def _mxfp4(fields: Fields, model: Any) -> tuple[Any, ...]:
    return "MXFP4 experts", lambda matrix: _MXFP4 if matrix.kind == "experts" else None


def _compressed_tensors(fields: Fields, model: Any) -> tuple[Any, ...]:
    if fields.get("quantization_status", "compressed") not in ("compressed", "frozen"):
        raise UnfitError(f"its weights are not compressed, but {fields['quantization_status']!s:.40}")
    groups = [
        (_list(group["targets"]), *_compressed(group, group.get("format") or fields.get("format"), model.dtype))
        for group in (fields.get("config_groups") or {}).values()
        if group.get("weights")
    ]
    if not groups:
        raise UnfitError("it has no config_groups with weights")
    # A layer's name counts for more than its class.
    by_name = [(LayerNames([name for name in names if name != "Linear"]), form) for names, form, _ in groups]
    usual = next((form for names, form, _ in groups if "Linear" in names), None)
    kinds = " and ".join(dict.fromkeys(kind for _, _, kind in groups))
    return f"{kinds} weights of compressed-tensors", lambda matrix: next(
        (form for names, form in by_name if matrix in names), usual
    )


def _compressed(group: Fields, layout: str | None, dtype: torch.dtype) -> tuple[Blocks, str]:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    bits, is_float = _bits(weights.get("num_bits", 8)), weights.get("type") == "float"
    if layout not in ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized") and "fp" not in str(
        layout
    ):
        raise UnfitError(f"flopwatch does not know the format {layout!r:.60} of compressed-tensors")
    if weights.get("strategy") == "block":
        block = _sides(weights["block_structure"])
    elif weights.get("group_size"):
        block = (1, _group(weights["group_size"]))
    else:
        block = (1 if weights.get("strategy") == "channel" else WHOLE, WHOLE)
    stored = bits if "pack" in str(layout) else 8
    narrow = _FP8 if inputs.get("type") == "float" else "int8"
    form = Blocks(
        bits=stored,
        is_fp8=is_float and stored == 8,
        block=block,
        scale_dtype={"nvfp": torch.float8_e4m3fn, "mxfp": torch.float8_e8m0fnu}.get(str(layout)[:4], dtype),
        zero_bits=0 if weights.get("symmetric", True) else stored,
        has_order=weights.get("actorder") in ("group", True),
        multiplies_in={8: narrow, 4: "float4_e2m1fn_x2" if is_float else "int8"}.get(inputs.get("num_bits", 16), ""),
    )
    return form, f"{'fp' if is_float else 'int'}{bits}"


_METHODS: dict[str, Callable[[Fields, Any], tuple[Any, ...]]] = {
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
}
"""Each gives the words for the recipe, and what chooses a weight's format."""


def _but_the_head(form: Blocks | Bitsandbytes, matrix: Matrix) -> Blocks | Bitsandbytes | None:
    return None if matrix.kind == "head" else form


def _in_decoder(model: Any) -> Callable[[Matrix], bool]:
    """GPTQ goes through the blocks of the language model, and no other tower."""
    towers = [path for path, _ in model.named_modules() if path.endswith("language_model")]
    return lambda matrix: matrix.path.startswith(tuple(towers) or "") and re.search(r"\.\d+\.", matrix.path) is not None


def _grouped(bits: object, group: object, has_order: bool = False) -> Blocks:
    width = _bits(bits)
    return Blocks(bits=width, block=(1, _group(group)), scale_dtype=torch.float16, zero_bits=width, has_order=has_order)


def _bits(value: object) -> int:
    if type(value) is not int or not 2 <= value <= 8:
        raise ValueError(f"{value!r} bits")
    return value


def _group(value: object) -> int:
    if type(value) is not int or (value < 1 and value != -1):
        raise ValueError(f"a group of {value!r}")
    return WHOLE if value == -1 else value


def _sides(value: Any) -> tuple[int, int]:
    outputs, inputs = value
    return _group(outputs), _group(inputs)


def _list(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) else list(value or ())
