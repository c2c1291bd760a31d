"""From a model's name and a cluster to the layouts that can train it, the fastest first."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.cluster import Cluster
from flopwatch.hardware.precisions import PRECISIONS, Precision, check_precision, has_dtype, precision_named
from flopwatch.planning.forecasts.layout import FRAMEWORKS, Layout, Trainer, checked, flags_of, settings_for
from flopwatch.planning.forecasts.ranking import Ranking
from flopwatch.planning.forecasts.times import Times
from flopwatch.planning.forecasts.training import views
from flopwatch.planning.forecasts.training.forecast import Forecast, Setup, setup_of
from flopwatch.planning.forecasts.training.job import Model
from flopwatch.planning.forecasts.training.search import Search, check_flags
from flopwatch.planning.forecasts.views import TOP
from flopwatch.planning.forecasts.work import Work
from flopwatch.render.document import Section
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
_LIKELY_TOKENS = 2**18
"""Language models train on batches of this many tokens or more, and never of this many samples."""
_MOST_TOKENS = 10**24
_BATCH = re.compile(r"(.*?) *(tok(?:ens?)?|samples?|seq(?:uence)?s?)? *", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan(Ranking[Forecast]):
    """The forecasts of the layouts that fit, the fastest first."""

    setup: Setup

    def _job(self) -> tuple[str, Cluster]:
        return self.setup.target, self.setup.cluster

    def sections(self, top: int = TOP) -> list[Section]:
        return views.plan_sections(self, top)

    def to_dict(self) -> dict[str, Any]:
        return views.setup_dict(self.setup) | {
            "forecasts": [views.forecast_dict(each) for each in self],
            "closest": self.closest and views.forecast_dict(self.closest),
            "smallest_cluster": self.smallest_cluster,
        }

    def _records(self) -> list[dict[str, Any]]:
        listed = self.forecasts if self.closest is None else [self.closest]
        parts = list(dict.fromkeys(part for each in listed for part in each.memory))
        more = {} if self.closest is None else {"smallest_cluster": self.smallest_cluster}
        return [views.forecast_record(each, parts) | more for each in listed]

    def _page(self, top: int) -> str:
        from flopwatch.planning.forecasts.training.page import page_of  # Jinja2 is slow to load.

        return page_of(self, top)


def plan_training(
    target: str,
    cluster: Cluster,
    seq: int | None,
    framework: str | None,
    precision: str | None,
    price: float | None,
    global_batch: int | str | None,
    optimizer: str,
    tokens: float | str | None,
    options: dict[str, Any],
) -> Plan:
    """`options` are the other keywords of `plan`."""
    known = [*OF_MODEL, *(each.name for record in (Layout, Trainer) for each in fields(record))]
    if unknown := sorted(options.keys() - known):
        raise InputError(f"plan takes no {unknown[0]!r}.{did_you_mean(unknown[0], [*known, 'global_batch'])}")
    fixed, trainer = checked(Layout, options), settings_for(framework, options, Trainer(), FRAMEWORKS)
    framework = framework and framework.strip().lower()
    precision = _precision(precision, cluster, trainer)
    total = _tokens(tokens)
    if price is not None and total is None:
        raise InputError("--price gives the cost of a whole run. Give its length too, as in --tokens 15T.")
    check_flags(fixed, cluster.gpus, _samples(global_batch, seq))

    from flopwatch.planning.forecasts.recording import record  # Late, so that a mistake does not wait for torch.

    @cache
    def work_in(precision: str) -> Work:
        how: dict[str, Any] = {"precision": precision, "hardware": cluster.device, "seq": seq, "backward": True}
        return record(target, trainer.attention_kernel != "unfused", trainer.plan_as_written, **how, **options)

    model_for = models_of(work_in, trainer, PRECISIONS[precision], optimizer, Times(cluster))
    search = Search(model_for, fixed, framework)
    work = search.model.work
    if total and not work.tokens:
        raise InputError(f"--tokens needs a model that takes tokens, and {target} takes none. Leave it out.")
    given_batch = _samples(global_batch, work.tokens, is_built=True)

    def batch_for(gpus: int) -> int:
        return given_batch or gpus * math.lcm(SAMPLES_PER_GPU, fixed.get("micro_batch", 1))

    batch = batch_for(cluster.gpus)
    assumed = _notes(work, cluster, batch, bool(seq or options.get("inputs")), given_batch is not None)
    setup = replace(
        setup_of(search.model, batch),
        recipe=tuple(each for each in work.recipe if each not in PRECISIONS),
        notes=(*work.notes, *search.notes(cluster, batch), *assumed),
        precision=precision,
        optimizer=optimizer,
        framework=framework,
        tokens=total,
        price=price,
    )
    found, closest = search.forecasts(setup)
    return Plan(
        forecasts=tuple(found),
        setup=setup,
        flags=flags_of(fixed),
        closest=closest,
        smallest_cluster=None if found else search.smallest_cluster(cluster, batch_for),
    )


def models_of(
    work_in: Callable[[str], Work], trainer: Trainer, precision: Precision, optimizer: str, times: Times
) -> Callable[[str], Model]:
    """For each kind of sharding. `work_in` records a step in a precision.

    FSDP computes with 16-bit copies and no autocast, so a mixed precision needs two recordings.
    """
    from flopwatch.planning.forecasts.training.updates import update_of  # It needs torch.

    update = update_of(optimizer, "float32" if precision.has_master else precision.weights)
    true = _TRUE_PRECISIONS[precision.autocast or precision.weights]

    @cache
    def model_in(name: str) -> Model:
        return Model(work_in(name), trainer, precision, update, times)

    def model_for(sharding: str) -> Model:
        has_autocast = precision.autocast and sharding not in ("fsdp", "hsdp")
        return model_in(true.replace("true", "mixed") if has_autocast else true)

    return model_for


def _precision(given: str | None, cluster: Cluster, trainer: Trainer) -> str:
    usual = "bf16-master" if has_dtype(cluster.device, "bfloat16") else "16-mixed"
    precision = usual if given is None else precision_named(given)
    check_precision(precision, cluster.device)
    if trainer.fp8 and not has_dtype(cluster.device, "fp8"):
        raise InputError(f"{cluster.device.name} has no fp8 arithmetic. Leave --fp8 out, or choose an H100 or later.")
    return precision


def _notes(work: Work, cluster: Cluster, batch: int, is_seq_given: bool, is_batch_given: bool) -> Iterator[str]:
    if work.tokens and not is_seq_given:
        yield f"A sample is taken to have {work.tokens:,} tokens. Set yours with --seq."
    if not is_batch_given:
        yield f"The global batch is {batch // cluster.gpus} samples for each GPU. Set yours with --global-batch."


def _samples(given: object, seq: int | None, is_built: bool = False) -> int | None:
    """Papers give a batch in tokens, and trainers in samples. None also while a sample's tokens are not yet known."""
    samples, unit = given, ""
    if isinstance(given, str) and (parts := _BATCH.fullmatch(given)):
        samples, unit = parse_length(parts[1], "--global-batch"), (parts[2] or "").lower()
    if samples is None:
        return None
    if type(samples) is not int or not 1 <= samples <= _MOST_SAMPLES:
        raise InputError(f"--global-batch takes the samples of a step, from 1 to {_MOST_SAMPLES:,}, not {given!r:.80}.")
    if unit.startswith("tok"):
        if seq is None and is_built:
            raise InputError("--global-batch is given in tokens, and this model takes none. Give its samples.")
        if seq and samples % seq:
            raise InputError(
                f"A --seq of {seq:,} does not divide the global batch of {samples:,} tokens. Give its samples, as in "
                f"--global-batch {max(round(samples / seq), 1)}."
            )
        return seq and samples // seq
    if seq and not unit and samples >= _LIKELY_TOKENS:
        raise InputError(
            f"--global-batch counts samples, and {samples:,} looks like tokens. At {seq:,} tokens a sample, write "
            f'{max(round(samples / seq), 1)} or "{given} tokens". If it is samples, write "{given} samples".'
        )
    return samples


def _tokens(given: object) -> int | None:
    tokens = parse_count(re.sub(r"(?i)\s*tokens\s*$", "", given), "--tokens") if isinstance(given, str) else given
    if tokens is None:
        return None
    if isinstance(tokens, bool) or not isinstance(tokens, int | float) or not 0 < tokens <= _MOST_TOKENS:
        raise InputError(f"--tokens takes the tokens of the whole run, such as 15T, not {given!r:.80}.")
    return math.ceil(tokens)
