"""plan: from a model's name and a cluster to the layouts that fit, the fastest first."""

from __future__ import annotations

import re
from typing import Any, Literal, overload

from flopwatch.errors import InputError
from flopwatch.hardware.cluster import cluster_of
from flopwatch.planning.forecasts.serving.plan import SERVING_ONLY, ServingPlan, plan_serving
from flopwatch.planning.forecasts.training.plan import Plan, plan_training
from flopwatch.report.records import Hardware
from flopwatch.targets.notation import parse_length

_HIGHEST_PRICE = 10**9
_PRICE = re.compile(r"[$€£¥]? *([0-9]+\.?[0-9]*) *(?:[$€]|usd|eur)? *(?:/ *(?:gpu[-/ ]?)?h(?:ou)?r?)?", re.IGNORECASE)


@overload
def plan(target: str, *, hardware: Hardware | str, serve: Literal[False] = False, **options: Any) -> Plan: ...
@overload
def plan(target: str, *, hardware: Hardware | str, serve: Literal[True], **options: Any) -> ServingPlan: ...
def plan(
    target: str,
    *,
    hardware: Hardware | str,
    seq: int | str | None = None,
    global_batch: int | str | None = None,
    framework: str | None = None,
    precision: str | None = None,
    optimizer: str = "adamw-fused",
    tokens: float | str | None = None,
    price: float | str | None = None,
    gpus: int | None = None,
    gpus_per_node: int | str | None = None,
    link: float | str | None = None,
    network: float | str | None = None,
    serve: bool = False,
    **options: Any,
) -> Plan | ServingPlan:
    """Forecast the ways to train or serve a model on a cluster, and rank those that fit.

    Args:
        target: Any target of the command line, such as "hf:openai-community/gpt2".
        hardware: A number of GPUs and their name, such as "64xh100-sxm". With `gpus`, any device alone.
        seq: Tokens in a sample.
        global_batch: Samples in a step, over all GPUs, or a text such as "4M tokens". By default 8 for each GPU.
        framework: "megatron", "torchtitan" or "transformers": its usual settings, and only the layouts that it has.
        precision: As for `count`. By default "bf16-master", which under FSDP is float32 shards and bfloat16 compute.
        optimizer: A name, as for `count`.
        tokens: Of the whole run, such as 15e12 or "15T", for its days.
        price: Of one GPU for one hour, for its cost.
        gpus_per_node: With `link` and `network`, such as "450GB/s" and "400Gb/s", in place of the device table's.
        serve: Plan text generation, for prompts of `seq` tokens. It takes `output_tokens`, `batch`, `kv_cache="fp8"`,
            `quantize`, `price`, an engine's name as `framework` or its settings, and `replicas`, `tp`, `pp` and `ep`.
        options: Fields of `Layout`, which fix that part of it; settings of the trainer, such as `compiled=True`; and
            `lora`, `quantize`, `chunked_loss`, `settings` and the like, as for `count_target`.
    """
    if not isinstance(target, str):
        raise InputError('A plan takes a target\'s name, such as "hf:openai-community/gpt2" or "model.py:build".')
    for flag, cure in {"set": "Give settings={KEY: VALUE}", "top": "Take a slice of the plan, as in plan[:5]"}.items():
        if flag in options:
            raise InputError(f"plan takes no {flag!r}. {cure}.")
    cluster = cluster_of(hardware, gpus, gpus_per_node, link, network)
    if serve:
        options |= {"global_batch": global_batch, "tokens": tokens, "optimizer": optimizer != "adamw-fused"}
        return plan_serving(target, cluster, _length(seq), framework, precision, _price(price), options)
    for name in SERVING_ONLY:
        if options.pop(name, None) is not None:
            cure = "Give --global-batch or --micro-batch" if name == "batch" else "Leave it out"
            raise InputError(f"--{name.replace('_', '-')} is for serving. {cure}, or add --serve.")
    return plan_training(
        target, cluster, _length(seq), framework, precision, _price(price), global_batch, optimizer, tokens, options
    )


def _length(given: object) -> int | None:
    seq = parse_length(given, "--seq") if isinstance(given, str) else given
    if seq is not None and (type(seq) is not int or seq < 1):
        raise InputError(f"--seq takes a whole number of 1 or more, such as 2048, not {given!r:.80}.")
    return seq


def _price(given: object) -> float | None:
    if given is None:
        return None
    price = float(parts[1]) if isinstance(given, str) and (parts := _PRICE.fullmatch(given.strip())) else given
    if isinstance(price, bool) or not isinstance(price, int | float) or not 0 < price <= _HIGHEST_PRICE:
        eaten = " A shell reads $2.50 as .50: leave the $ out." if str(given).startswith(".") else ""
        raise InputError(f"--price takes the price of one GPU for one hour, such as 2.50, not {given!r:.80}.{eaten}")
    return float(price)
