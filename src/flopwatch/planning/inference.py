"""The two stages of text generation, for a model that keeps a key-value cache as those of Transformers do."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from flopwatch.capture import Observer, Options
from flopwatch.counting.count import count_with, described, entered, options_for
from flopwatch.counting.counter import Counter
from flopwatch.errors import InputError
from flopwatch.report.records import Attention, Hardware
from flopwatch.report.report import Report, with_notes
from flopwatch.state.step import Step, module_of, split_arguments
from flopwatch.state.walker import tensors_of

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")

Observers = Callable[[], Iterable[Observer]]
"""Makes more of them, for the step that is counted."""


class _WatchedCounter(Counter):
    observers: Observers = tuple

    def _timers(self) -> list[Observer]:
        return list(self.observers())


def prefill(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    attention: Attention = "dense",
    weight_free: bool = False,
    memory: bool = False,
    strict: bool = False,
    hardware: Hardware | str | None = None,
    precision: str | None = None,
) -> Report:
    """Count reading a prompt, which the arguments hold: the cache is filled, and only the last token gets logits.

    `report.run.cache_bytes` is the size of the cache afterwards. The options are those of `flopwatch.count`.
    """
    options = options_for(
        hardware, precision, attention=attention, weight_free=weight_free, memory=memory, strict=strict
    )
    return prefill_with(model, args, kwargs, options)


def prefill_with(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None, options: Options, more: Observers = tuple
) -> Report:
    prompt = prompt_of(model, args, kwargs)
    sizes = []

    def run(model: Callable[..., Any], **prompt: Any) -> Any:
        output = model(**prompt)
        sizes.append(_size_of(_cache_in(output, model)))
        return output

    report = count_with(MethodType(run, model), (), prompt, options, stacklevel=5, kind="prefill", observers=more)
    logits = "only the last token" if "logits_to_keep" in prompt else "every token, since this model cannot skip any"
    report = replace(report, run=replace(report.run, model=type(model).__name__, cache_bytes=sizes[-1]))
    return with_notes(report, f"Prefill: the prompt fills the KV cache, and logits are computed for {logits}.")


def decode(
    model: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    attention: Attention = "dense",
    weight_free: bool = False,
    memory: bool = False,
    strict: bool = False,
    hardware: Hardware | str | None = None,
    precision: str | None = None,
) -> Report:
    """Count generating one token for each sample, after an uncounted prefill of the prompt that the arguments hold.

    `report.run.cache_bytes` is the size of the cache before the step. The options are those of `flopwatch.count`.
    """
    options = options_for(
        hardware, precision, attention=attention, weight_free=weight_free, memory=memory, strict=strict
    )
    return decode_with(model, args, kwargs, options)


def decode_with(
    model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None, options: Options, more: Observers = tuple
) -> Report:
    prompt = prompt_of(model, args, kwargs)
    ids_name = "decoder_input_ids" if "decoder_input_ids" in prompt else "input_ids"
    if ids_name not in prompt:
        raise InputError("A decode step continues a prompt of token ids. Pass them as input_ids.")
    ids = prompt[ids_name]
    how: dict[str, Any] = {"attention": options.attention, "memory": options.memory, "strict": options.strict}
    counter = _WatchedCounter(module_of(model), **how)
    counter.observers = more
    step = Step(model, (), prompt, options, "decode step")  # It puts back what the prefill changes.
    with entered(step):
        cache_bytes = _next_token(step, ids_name, counter)
    report = described(counter.report, step)
    report = replace(report, run=replace(report.run, cache_bytes=cache_bytes, samples=len(ids), tokens=len(ids)))
    return with_notes(report, f"Decode: one new token for each sample, after {ids.shape[1]:,} in the KV cache.")


@torch.no_grad()
def _next_token(prefill: Step, ids_name: str, counter: Counter) -> int:
    """Returns the size of the cache that the prompt fills."""
    model, prompt = prefill.function, prefill.kwargs
    with prefill.autocast():
        output = model(**prompt)
    cache = _cache_in(output, model)
    cache_bytes = _size_of(cache)
    step = {ids_name: prompt[ids_name][:, -1:].clone(), "use_cache": True, _cache_parameter(model): cache}
    mask_name = ids_name.replace("input_ids", "attention_mask")
    if (mask := prompt.get(mask_name)) is not None:
        step[mask_name] = torch.cat([mask, torch.ones_like(mask[:, -1:])], dim=1)
    if ids_name == "decoder_input_ids":
        step["encoder_outputs"] = (output.encoder_last_hidden_state,)
        step |= {name: prompt[name] for name in prompt.keys() & {"attention_mask"}}
    del output
    # `count` would keep the old cache alive to put it back, and so double it in the peak.
    with counter, prefill.autocast():
        model(**step)
    return cache_bytes


def prompt_of(model: Callable[..., Any], args: Any, kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The arguments of a prefill, all by name."""
    positional, named = split_arguments(args, kwargs)
    _cache_parameter(model)
    parameters = _parameters(model)
    last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
    return {**last_only, **dict(zip(parameters, positional, strict=False)), **named, "use_cache": True}


def _parameters(model: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(getattr(model, "forward", model)).parameters)
    except (TypeError, ValueError):
        return []


def _cache_parameter(model: Callable[..., Any]) -> str:
    """The name by which the model takes its cache back. A model that has none is refused."""
    for name in _parameters(model):
        if name in _CACHE_NAMES:
            return name
    raise _no_cache(model)


def _cache_in(output: Any, model: Callable[..., Any]) -> Any:
    for name in _CACHE_NAMES:
        cache = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if cache is not None:
            return cache
    raise _no_cache(model)


def _no_cache(model: Callable[..., Any]) -> InputError:
    return InputError(
        f"{type(model).__name__} keeps no KV cache, so it has no prefill or decode step. "
        "Choose a model whose forward takes and returns `cache` or `past_key_values`, or count a plain forward pass."
    )


def _size_of(cache: Any) -> int:
    """A sliding window is counted at its own size, though at first it is a view of the whole prompt's keys."""
    return sum(tensor.nbytes for tensor in set(tensors_of(cache, in_objects=True)) if tensor.dim())
