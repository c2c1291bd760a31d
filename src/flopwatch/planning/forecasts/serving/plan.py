"""plan --serve: from a model's name and a cluster to the layouts that can serve it, the most productive first."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.cluster import Cluster
from flopwatch.hardware.precisions import check_precision, has_dtype, precision_named
from flopwatch.planning.forecasts.layout import Layout, Trainer, checked, flags_of, settings_for
from flopwatch.planning.forecasts.ranking import Ranking
from flopwatch.planning.forecasts.serving import views
from flopwatch.planning.forecasts.serving.forecast import MOST_REQUESTS, ServingForecast
from flopwatch.planning.forecasts.serving.layout import ENGINES, Engine, ServingLayout
from flopwatch.planning.forecasts.serving.search import ServingSearch, check_flags
from flopwatch.planning.forecasts.views import TOP
from flopwatch.render.document import Section
from flopwatch.targets.notation import parse_length

PROMPT_TOKENS, OUTPUT_TOKENS = 512, 256
"""Of a request, where they are not given."""

SERVING_ONLY = ("batch", "output_tokens", *(each.name for each in fields(Engine) if each.name != "fused_kernels"))

_UNCHECKED = (
    "All requests are taken to be alike, to be text alone, and to share no prefix. No published run checks the memory, "
    "or the first token's time under continuous batching, where a queue often makes it several times as long."
)
_OF_MODEL = ("settings", "trust_remote_code", "quantize")
_TRAINING_ONLY = (
    *("global_batch", "optimizer", "tokens", "inputs", "size", "lora", "lora_targets", "chunked_loss"),
    *("next_token_loss", *(each.name for record in (Layout, Trainer) for each in fields(record))),
)
_INSTEAD = {
    **dict.fromkeys(("global_batch", "micro_batch"), "Give --batch, the requests at once"),
    "dp": "Give --replicas",
    "fp8": "Give --quantize fp8",
    "tokens": "Give --seq and --output-tokens",
    "inputs": "Give --seq",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class ServingPlan(Ranking[ServingForecast]):
    """The forecasts of the layouts that fit, with the most tokens a second first."""

    target: str
    cluster: Cluster
    engine: Engine
    framework: str | None
    seq: int
    output_tokens: int
    batch: int | None
    """None where each layout has the batch that gives it the most tokens a second."""
    params: int
    recipe: tuple[str, ...]
    notes: tuple[str, ...]
    price: float | None = None

    def _job(self) -> tuple[str, Cluster]:
        return self.target, self.cluster

    def sections(self, top: int = TOP) -> list[Section]:
        return views.plan_sections(self, top)

    def to_dict(self) -> dict[str, Any]:
        return views.plan_dict(self)

    def _records(self) -> list[dict[str, Any]]:
        return views.plan_records(self)

    def _page(self, top: int) -> str:
        from flopwatch.planning.forecasts.serving.page import page_of  # Jinja2 is slow to load.

        return page_of(self, top)


def plan_serving(
    target: str,
    cluster: Cluster,
    seq: int | None,
    framework: str | None,
    precision: str | None,
    price: float | None,
    options: dict[str, Any],
) -> ServingPlan:
    """`options` are the other keywords of `plan`."""
    fixed = checked(ServingLayout, options)
    engine = settings_for(framework, options, Engine(), ENGINES, "With --serve, ")
    batch, output_tokens = (_whole(options.pop(name, None), name) for name in ("batch", "output_tokens"))
    of_model = {name: options.pop(name) for name in _OF_MODEL if name in options}
    _refuse(options)
    check_flags(fixed, cluster.gpus)
    precision = _precision(precision, cluster)
    notes = [f"A prompt is taken to have {PROMPT_TOKENS} tokens. Set yours with --seq."] * (seq is None)
    if output_tokens is None:
        notes.append(f"An answer is taken to have {OUTPUT_TOKENS} tokens. Set yours with --output-tokens.")

    from flopwatch.planning.forecasts.serving.steps import record_steps  # A mistake does not wait for torch.

    lengths = (seq or PROMPT_TOKENS, output_tokens or OUTPUT_TOKENS)
    steps = record_steps(target, *lengths, precision, hardware=cluster.device, **of_model)
    search = ServingSearch(steps, engine, fixed, batch)
    found, closest = search.forecasts(cluster)
    return ServingPlan(
        forecasts=tuple(_priced(each, price) for each in found),
        target=target,
        cluster=cluster,
        engine=engine,
        framework=framework and framework.strip().lower(),
        seq=steps.seq,
        output_tokens=steps.output_tokens,
        batch=batch,
        params=steps.prefill.params,
        recipe=tuple(dict.fromkeys((precision, *steps.prefill.recipe))),
        notes=(*steps.notes, *notes, _UNCHECKED),
        price=price,
        flags=flags_of(fixed),
        closest=closest,
        smallest_cluster=None if found else search.smallest_cluster(cluster),
    )


def _refuse(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name not in _TRAINING_ONLY:
            known = [*SERVING_ONLY, *_OF_MODEL, *vars(ServingLayout())]
            raise InputError(f"plan takes no {name!r}.{did_you_mean(name, known)}")
        if value:
            flag = "--input" if name == "inputs" else f"--{name.replace('_', '-')}"
            raise InputError(f"{flag} is for training, and not for --serve. {_INSTEAD.get(name, 'Leave it out')}.")


def _whole(given: object, name: str) -> int | None:
    flag = f"--{name.replace('_', '-')}"
    number = parse_length(given, flag) if isinstance(given, str) else given
    if number is not None and (type(number) is not int or not 1 <= number <= MOST_REQUESTS):
        raise InputError(f"{flag} takes a whole number from 1 to {MOST_REQUESTS:,}, not {given!r:.80}.")
    return number


def _precision(given: str | None, cluster: Cluster) -> str:
    usual = "bf16-true" if has_dtype(cluster.device, "bfloat16") else "16-true"
    precision = usual if given is None else precision_named(given)
    if not precision.endswith("-true"):
        raise InputError(f"--precision {precision} is for training. With --serve, choose {usual} or 32-true.")
    check_precision(precision, cluster.device)
    return precision


def _priced(forecast: ServingForecast, price: float | None) -> ServingForecast:
    if price is None:
        return forecast
    cost = price * forecast.layout.gpus / 3600 / forecast.tokens_per_second * 1e6
    by_batch = tuple(_priced(each, price) for each in forecast.by_batch)
    return replace(forecast, cost_per_million_tokens=cost, by_batch=by_batch)
