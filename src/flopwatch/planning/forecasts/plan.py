"""plan: from a model's name and a cluster to the layouts that fit, the fastest first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, overload

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.cluster import Cluster, cluster_of
from flopwatch.hardware.precisions import PRECISIONS, Precision, check_precision, has_dtype, precision_named
from flopwatch.planning.forecasts.job import Model
from flopwatch.planning.forecasts.layout import Layout, Trainer, checked, trainer_for
from flopwatch.planning.forecasts.recording import record
from flopwatch.planning.forecasts.search import Search
from flopwatch.planning.forecasts.times import Times
from flopwatch.planning.forecasts.training import Forecast
from flopwatch.planning.forecasts.updates import update_of
from flopwatch.planning.forecasts.work import Work
from flopwatch.report.records import Hardware
from flopwatch.targets.notation import parse_count, parse_length

SAMPLES_PER_GPU = 8
"""The global batch where none is given."""

OF_MODEL = (
    "inputs",
    "settings",
    "size",
    "trust_remote_code",
    "lora",
    "lora_targets",
    "quantize",
    "chunked_loss",
    "next_token_loss",
)
"""The keywords of `count_target` that a plan takes."""

_TRUE_PRECISIONS = {"bfloat16": "bf16-true", "float16": "16-true", "float32": "32-true"}
_MOST_SAMPLES = 2**30


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Sequence[Forecast]):
    """The forecasts of the layouts that fit, the fastest first."""

    forecasts: tuple[Forecast, ...]
    target: str
    cluster: Cluster
    trainer: Trainer
    framework: str | None
    precision: str
    optimizer: str
    seq: int | None
    global_batch: int
    params: int
    blocks: int
    recipe: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    tokens: int | None = None
    price: float | None = None
    """Of one GPU for one hour."""
    closest: Forecast | None = None
    """Where nothing fits: the layout that needs least memory."""
    smallest_cluster: int | None = None
    """Where nothing fits: the fewest such GPUs on which something would. None if more would not help."""

    @overload
    def __getitem__(self, index: int) -> Forecast: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Forecast]: ...
    def __getitem__(self, index: int | slice) -> Forecast | Sequence[Forecast]:
        if not self.forecasts and not isinstance(index, slice):
            cure = f" It needs {self.smallest_cluster:,} such GPUs." if self.smallest_cluster else ""
            raise IndexError(f"No layout of {self.target} fits on {self.cluster}.{cure} Print the plan to see why.")
        return self.forecasts[index]

    def __len__(self) -> int:
        return len(self.forecasts)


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
    price: float | None = None,
    gpus: int | None = None,
    gpus_per_node: int | None = None,
    link: float | str | None = None,
    network: float | str | None = None,
    **options: Any,
) -> Plan:
    """Forecast the ways to train a model on a cluster, and rank those that fit.

    Args:
        target: Any target of the command line, such as "hf:openai-community/gpt2".
        hardware: A number of GPUs and their name, such as "64xh100-sxm". With `gpus`, any device alone.
        seq: Tokens in a sample.
        global_batch: Samples in a step, over all GPUs. By default 8 for each GPU.
        framework: "megatron", "torchtitan" or "transformers": its usual settings, and only the layouts that it has.
        precision: As for `count`. By default "bf16-master", which under FSDP is float32 shards and bfloat16 compute.
        optimizer: A name, as for `count`.
        tokens: Of the whole run, such as 15e12 or "15T", for its days.
        price: Of one GPU for one hour, for its cost.
        gpus_per_node: With `link` and `network`, such as "450GB/s" and "400Gb/s", in place of the device table's.
        options: Fields of `Layout`, which fix that part of it; settings of the trainer, such as `compiled=True`; and
            `lora`, `quantize`, `chunked_loss`, `settings` and the like, as for `count_target`.
    """
    if not isinstance(target, str):
        raise InputError('A plan takes a target\'s name, such as "hf:openai-community/gpt2" or "model.py:build".')
    cluster = cluster_of(hardware, gpus, gpus_per_node, link, network)
    known = [*OF_MODEL, *(each.name for record in (Layout, Trainer) for each in fields(record))]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"plan takes no {unknown[0]!r}.{did_you_mean(unknown[0], [*known, 'global_batch'])}")
    fixed, trainer = checked(Layout, options), trainer_for(framework, options)
    framework = framework and framework.strip().lower()
    usual = "bf16-master" if has_dtype(cluster.device, "bfloat16") else "16-mixed"
    precision = usual if precision is None else precision_named(precision)
    check_precision(precision, cluster.device)
    if trainer.fp8 and not has_dtype(cluster.device, "fp8"):
        raise InputError(f"{cluster.device.name} has no fp8 arithmetic. Leave --fp8 out, or choose an H100 or later.")
    given_batch, total = _samples(global_batch), _tokens(tokens, price)

    def batch_for(gpus: int) -> int:
        return given_batch or gpus * max(SAMPLES_PER_GPU, fixed.get("micro_batch", 1))

    @cache
    def work_in(precision: str) -> Work:
        how: dict[str, Any] = {"precision": precision, "hardware": cluster.device, "seq": seq, "backward": True}
        return record(target, trainer.attention_kernel != "unfused", trainer.plan_as_written, **how, **options)

    model_for = models_of(work_in, trainer, PRECISIONS[precision], optimizer, Times(cluster))
    search = Search(model_for, fixed, framework)
    batch = batch_for(cluster.gpus)
    found, closest = search.forecasts(cluster, batch)
    work = model_for((found[0] if found else closest).layout.sharding).work  # type: ignore[union-attr]
    if total and not work.tokens:
        raise InputError(f"--tokens needs a model that takes tokens, and {target} takes none. Leave it out.")
    notes = list(work.notes)
    if given_batch is None:
        notes.append(
            f"The global batch is {batch // cluster.gpus} samples for each GPU. Set yours with --global-batch."
        )
    return Plan(
        forecasts=tuple(_priced(each, total, price) for each in found),
        target=target,
        cluster=cluster,
        trainer=trainer,
        framework=framework,
        precision=precision,
        optimizer=optimizer,
        seq=work.tokens,
        global_batch=batch,
        params=work.params,
        blocks=len(work.blocks),
        recipe=work.recipe,
        notes=tuple(notes),
        tokens=total,
        price=price,
        closest=closest,
        smallest_cluster=None if found else search.smallest_cluster(cluster, batch_for),
    )


def models_of(
    work_in: Callable[[str], Work], trainer: Trainer, precision: Precision, optimizer: str, times: Times
) -> Callable[[str], Model]:
    """For each kind of sharding. `work_in` records a step in a precision.

    FSDP computes with 16-bit copies and no autocast, so a mixed precision needs two recordings.
    """
    update = update_of(optimizer, "float32" if precision.has_master else precision.weights)
    true = _TRUE_PRECISIONS[precision.autocast or precision.weights]

    @cache
    def model_in(name: str) -> Model:
        return Model(work_in(name), trainer, precision, update, times)

    def model_for(sharding: str) -> Model:
        has_autocast = precision.autocast and sharding not in ("fsdp", "hsdp")
        return model_in(true.replace("true", "mixed") if has_autocast else true)

    return model_for


def _samples(given: object) -> int | None:
    samples = parse_length(given, "--global-batch") if isinstance(given, str) else given
    if samples is not None and (type(samples) is not int or not 1 <= samples <= _MOST_SAMPLES):
        raise InputError(f"--global-batch takes the samples of a step, from 1 to {_MOST_SAMPLES:,}, not {given!r:.80}.")
    return samples


def _tokens(given: object, price: object) -> int | None:
    tokens = parse_count(given, "--tokens") if isinstance(given, str) else given
    for flag, amount in {"--tokens": tokens, "--price": price}.items():
        if amount is not None and (type(amount) not in (int, float) or not 0 < amount < math.inf):  # type: ignore[operator]
            raise InputError(f"{flag} takes a number above 0, not {amount!r:.80}.")
    if price is not None and tokens is None:
        raise InputError("--price gives the cost of a whole run. Give its length too, as in --tokens 15T.")
    return None if tokens is None else math.ceil(tokens)  # type: ignore[call-overload]


def _priced(forecast: Forecast, tokens: int | None, price: float | None) -> Forecast:
    if not tokens or not forecast.tokens_per_second:
        return forecast
    hours = tokens / forecast.tokens_per_second / 3600
    return replace(forecast, days=hours / 24, cost=price and price * hours * forecast.layout.gpus)
