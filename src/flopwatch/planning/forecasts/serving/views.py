"""A plan for serving, as sections and as plain data. Needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from flopwatch.hardware.room import room_on
from flopwatch.planning.forecasts.serving.forecast import TOKEN_PARTS, ServingForecast
from flopwatch.planning.forecasts.views import (
    caveat_cells,
    caveat_dict,
    caveats,
    cluster_dict,
    cures,
    marked_warnings,
    memory_table,
    settings_words,
)
from flopwatch.render import units
from flopwatch.render.cluster import cluster_facts
from flopwatch.render.document import Block, Cell, Fact, Section, Table, Text

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.serving.plan import ServingPlan

_SETTINGS = {
    "continuous_batching": ("continuous batching", "static batches"),
    "cuda_graphs": ("CUDA graphs", "eager launches"),
    "fused_kernels": ("fused kernels", "no fused kernels"),
    "custom_all_reduce": ("its own all-reduce", "NCCL's all-reduce"),
    "fused_quantization": ("fused quantization of inputs", ""),
    "grouped_attention": ("", "attention one query head at a time"),
    "grouped_experts": ("", "no grouped products for experts"),
    "paged_cache": ("a cache that is not copied", "a cache that each step copies"),
}

_LIMITS = {
    "matmuls": ("Matmuls", "At a small batch they wait for their weights: --quantize or a larger --tp lowers that."),
    "attention": ("Attention over the cache", "--kv-cache fp8 or a smaller --batch would lower it."),
    "other": ("Other kernels and sampling", "They take about as long under any layout."),
    "communication": ("Communication", "A smaller --tp or --ep would lower it."),
    "launches": ("Waiting for launches", "--cuda-graphs would end that."),
    "prefills": ("Other requests' prefills", "A smaller --batch would lower it."),
}
_FIGURES = (
    *("batch", "most_requests", "verdict", "first_token_seconds", "token_seconds", "tokens_per_second"),
    *("cost_per_million_tokens", "peak_bytes"),
)


def title_of(plan: ServingPlan) -> str:
    return f"Forecast: serving {plan.target} on {plan.cluster}"


def plan_sections(plan: ServingPlan, top: int) -> list[Section]:
    if (closest := plan.closest) is not None:
        return [_job(plan), _nothing_fits(plan, closest), caveats(closest.errors, closest.warnings, plan.notes)]
    best, shown = plan[0], plan[:top]
    warnings = marked_warnings([each.warnings for each in shown])
    return [
        _job(plan),
        *([_ranking(plan, shown)] if len(plan) > 1 else []),
        _details(plan, "The most tokens" if len(plan) > 1 else "The layout", best),
        Section("The same layout, by batch", [_table({}, best.by_batch), Text(_LEGEND, "faint")]),
        caveats(best.errors, warnings, plan.notes),
    ]


_LEGEND = "Batch is the requests that the whole cluster works on at once. Memory is that of the worst rank."


def _job(plan: ServingPlan) -> Section:
    engine = plan.engine
    usual = f"as {plan.framework} usually runs" if plan.framework else "a well-tuned one is assumed"
    words = settings_words(engine, _SETTINGS)
    words += [f"{engine.dequantization} dequantization"] * any(
        "weights" in each or "experts" in each for each in plan.recipe if "fp8" not in each
    )
    facts = [
        Fact("Model", f"{units.count(plan.params)} parameters"),
        Fact("A request", f"{units.plural(plan.seq, 'token')} in, {plan.output_tokens:,} out"),
        Fact("Recipe", ", ".join([*plan.recipe, *["an fp8 KV cache"] * (engine.kv_cache == "fp8")])),
        *cluster_facts(plan.cluster),
        Fact("Engine", f"{usual}: {', '.join(words)}"),
    ]
    return Section(title_of(plan), [facts])


def _table(columns: dict[str, list[Cell]], rows: Sequence[ServingForecast]) -> Table:
    columns["Batch"] = [f"{each.batch:,}" for each in rows]
    columns["First token"] = [units.seconds(each.first_token_seconds) for each in rows]
    columns["Per token"] = [units.seconds(each.token_seconds) for each in rows]
    columns["Tokens/s"] = [units.count(each.tokens_per_second) for each in rows]
    if rows[0].cost_per_million_tokens is not None:
        columns["Cost/M"] = [units.number(each.cost_per_million_tokens or 0) for each in rows]
    columns["Memory"] = [units.size(each.peak_bytes) for each in rows]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), text_columns=(), optional=("Memory",))


def _ranking(plan: ServingPlan, shown: Sequence[ServingForecast]) -> Section:
    marks = ["*" * bool(set(each.warnings) - set(plan[0].warnings)) for each in shown]
    columns: dict[str, list[Cell]] = {
        "Replicas": [f"{mark}{each.layout.replicas:,}" for each, mark in zip(shown, marks, strict=True)]
    }
    for axis in ("tp", "pp", "ep"):
        if axis == "tp" or any(getattr(each.layout, axis) > 1 for each in shown):
            columns[axis] = [str(getattr(each.layout, axis)) for each in shown]
    blocks: list[Block] = [_table(columns, shown)]
    if plan.batch is None:
        blocks.append(Text("Each is at the batch that gives it the most tokens. --batch sets one for all.", "faint"))
        quickest = min((each.by_batch[0] for each in plan), key=lambda each: each.token_seconds)
        blocks.append(
            f"The quickest, at its smallest batch: {quickest.layout}, {units.seconds(quickest.token_seconds)} a token."
        )
    return Section(f"{len(plan):,} layouts fit", blocks)


def _details(plan: ServingPlan, heading: str, forecast: ServingForecast) -> Section:
    speed, gpus, parts = forecast.tokens_per_second, forecast.layout.gpus, forecast.token_parts
    each_gpu = f", {units.count(speed / gpus)} on each GPU" * (gpus > 1)
    facts = [
        Fact("Batch", f"{units.plural(forecast.batch, 'request')} at once; at most {forecast.most_requests:,} fit"),
        Fact("First token", f"{units.seconds(forecast.first_token_seconds)}, with no time in a queue"),
        Fact("Per token", units.seconds(forecast.token_seconds)),
        Fact("Speed", f"{units.count(speed)} generated tokens a second{each_gpu}"),
    ]
    if forecast.cost_per_million_tokens is not None:
        cost = units.number(forecast.cost_per_million_tokens)
        facts.append(Fact("Cost", f"{cost} for a million generated tokens, at {plan.price:g} for a GPU-hour"))
    rows = [
        (_LIMITS[name][0], units.seconds(each), units.share(each, sum(parts.values()))) for name, each in parts.items()
    ]
    name, cure = _LIMITS[max(parts, key=parts.__getitem__)]
    blocks: list[Block] = [
        [*facts, *_memory_facts(plan, forecast)],
        Table(("Time", "For a token", "Share"), rows),
        memory_table(forecast.memory),
        Text(f"The largest part of a token's time: {name.lower()}. {cure}", "strong"),
    ]
    return Section(f"{heading}: {forecast.layout}", blocks)


def _memory_facts(plan: ServingPlan, forecast: ServingForecast) -> list[Fact]:
    room = room_on(plan.cluster.device)
    assert room is not None
    return [
        Fact("Memory", f"{units.size(forecast.peak_bytes)}, when every request has reached its end"),
        Fact(
            "Sure to fit", f"up to {units.size(forecast.fits_up_to)}, of the device's {units.size(room.usable_bytes)}"
        ),
    ]


def _nothing_fits(plan: ServingPlan, closest: ServingForecast) -> Section:
    if closest.most_requests:
        others = f"--batch {closest.most_requests}"
    else:
        others = "fewer bits (--quantize)" if closest.memory["weights"] > closest.fits_up_to else "a shorter --seq"
    facts = [Fact("Closest", f"{closest.layout}, for {units.plural(closest.batch, 'request')}")]
    blocks: list[Block] = [[*facts, *_memory_facts(plan, closest)], memory_table(closest.memory)]
    title = "No layout is sure to fit. This one is tight" if closest.verdict == "tight" else "No layout fits"
    return Section(Text(title, "alert"), [*blocks, *cures(plan.smallest_cluster, others, plan.flags)])


def plan_dict(plan: ServingPlan) -> dict[str, Any]:
    names = ("target", "framework", "seq", "output_tokens", "batch", "params", "recipe", "notes", "price")
    return {
        "format": "flopwatch-serving-plan",
        "version": 1,
        **{name: getattr(plan, name) for name in names},
        "engine": asdict(plan.engine),
        "cluster": cluster_dict(plan.cluster),
        "forecasts": [_forecast_dict(each) for each in plan],
        "closest": plan.closest and _forecast_dict(plan.closest),
        "smallest_cluster": plan.smallest_cluster,
    }


def _forecast_dict(forecast: ServingForecast) -> dict[str, Any]:
    def figures(each: ServingForecast) -> dict[str, Any]:
        return {name: getattr(each, name) for name in (*_FIGURES, "token_parts", "memory")}

    return {
        "layout": asdict(forecast.layout),
        **figures(forecast),
        "by_batch": [figures(each) for each in forecast.by_batch],
        **caveat_dict(forecast.errors, forecast.warnings),
    }


def plan_records(plan: ServingPlan) -> list[dict[str, Any]]:
    """A line for each layout at each batch."""
    listed = [each for forecast in plan for each in forecast.by_batch] if plan.closest is None else [plan.closest]
    job = {"target": plan.target, "hardware": plan.cluster.device.name, "gpus": plan.cluster.gpus}
    return [
        {
            **job,
            "seq": plan.seq,
            "output_tokens": plan.output_tokens,
            **asdict(each.layout),
            **{name: getattr(each, name) for name in _FIGURES},
            **{f"{part}_seconds": each.token_parts.get(part, 0.0) for part in TOKEN_PARTS},
            **{f"{part}_bytes": size for part, size in each.memory.items()},
            **({} if plan.closest is None else {"smallest_cluster": plan.smallest_cluster}),
            **caveat_cells(each.errors, each.warnings, plan.notes),
        }
        for each in listed
    ]
