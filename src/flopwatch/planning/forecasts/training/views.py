"""A plan for training, and one of its forecasts, as sections and as plain data. Needs no torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from flopwatch.hardware.rates import rate_table
from flopwatch.planning.forecasts.layout import Layout, Trainer
from flopwatch.planning.forecasts.training.launching import LAUNCHERS, launch_section
from flopwatch.planning.forecasts.training.step_time import AXES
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
    from flopwatch.planning.forecasts.training.forecast import Forecast, Setup
    from flopwatch.planning.forecasts.training.plan import Plan

_NEARLY_AS_FAST = 0.02
_SMALL_LOSS = 0.05
_ATTENTION = {
    "flash": "FlashAttention-2",
    "flash1": "FlashAttention-1",
    "cudnn": "the GPU's fastest attention kernel",
    "unfused": "unfused attention",
}
_SETTINGS = {
    "compiled": ("compiled", "not compiled"),
    "fused_kernels": ("fused kernels", "no hand-fused kernels"),
    "fused_loss": ("a fused loss", "an unfused loss"),
    "fp8": ("fp8 linear layers", ""),
    "overlap_data": ("data-parallel traffic overlapped", "data-parallel traffic not overlapped"),
    "overlap_tensor": ("tensor-parallel traffic overlapped", "tensor-parallel traffic not overlapped"),
    "balanced_stages": ("stages balanced against the head", ""),
    "reentrant": ("reentrant checkpoints", ""),
    "keeps_gathered_inputs": ("gathered inputs kept for backward", ""),
    "plan_as_written": ("the model's tensor-parallel plan as written", ""),
    "torch_native": ("PyTorch's own DDP, DTensor and pipelining", ""),
    "half_reduction": ("gradients reduced in 16 bits", ""),
    "offload_activations": ("activations offloaded", ""),
    "optimizer_in_backward": ("the optimizer inside backward", ""),
}

_CURES = {
    "data": "A larger --global-batch or faster links would lower it.",
    "tensor": "--overlap-tensor would hide some, where the trainer has that.",
    "context": "It falls as a rank's part of the sequence grows.",
    "expert": "It is least where the experts' ranks share a node.",
    "pipeline": "Faster links would lower it.",
}
_LIKENESSES: tuple[Callable[[Layout], Hashable], ...] = (
    lambda each: (each.tp, each.pp, each.ep > 1, each.gathers_weights and each.pp == 1),
    lambda each: (each.tp, each.pp, each.cp, each.ep, each.sharding),
    lambda each: each,
)
"""What makes two layouts variants of one, from the loosest test to the strictest."""


def title_of(setup: Setup) -> str:
    return f"Forecast: training {setup.target} on {setup.cluster}"


def plan_sections(plan: Plan, top: int) -> list[Section]:
    setup = plan.setup
    if plan.closest is not None:
        return [_job(setup), _nothing_fits(plan, plan.closest), _caveats(plan.closest)]
    best, shown = plan[0], varied(plan, top)
    warnings = marked_warnings([each.warnings for each in shown])
    return [
        _job(setup),
        *([_ranking(plan, shown)] if len(plan) > 1 else []),
        _details("The fastest" if len(plan) > 1 else "The layout", best),
        *_launches(plan),
        caveats(best.errors, warnings, [*_other_errors(shown), *setup.notes]),
    ]


def forecast_sections(forecast: Forecast) -> list[Section]:
    return [_job(forecast.setup), _details("The layout", forecast), *_launches([forecast]), _caveats(forecast)]


def varied(forecasts: Sequence[Forecast], top: int) -> list[Forecast]:
    """The fastest of each way to divide the GPUs. Its variants only fill the rows that are left."""
    chosen: dict[int, Forecast] = {}
    for likeness in _LIKENESSES:
        seen = {likeness(each.layout) for each in chosen.values()}
        for index, each in enumerate(forecasts):
            if len(chosen) < top and (kind := likeness(each.layout)) not in seen:
                seen.add(kind)
                chosen[index] = each
    return [chosen[index] for index in sorted(chosen)]


def speed_of(forecast: Forecast) -> tuple[float, str]:
    """With what it counts in a second."""
    if forecast.tokens_per_second:
        return forecast.tokens_per_second, "tokens"
    return forecast.samples_per_second, "samples"


def _other_errors(shown: Sequence[Forecast]) -> list[str]:
    _, *others = dict.fromkeys(each.errors for each in shown)
    texts = [f"{each.median:.0%} on {each.runs} runs of {each.kind}" for each in others]
    return [f"For the table's other rows, the median error of time was {'; '.join(texts)}."] if texts else []


def _caveats(forecast: Forecast) -> Section:
    return caveats(forecast.errors, forecast.warnings, forecast.setup.notes)


def _launches(forecasts: Sequence[Forecast]) -> list[Section]:
    """Both frameworks are for language models, and mainly for several GPUs."""
    setup = forecasts[0].setup
    names = [setup.framework] if setup.framework or setup.cluster.gpus == 1 else list(LAUNCHERS)
    return [launch_section(name, forecasts) for name in names if name in LAUNCHERS and setup.seq]


def _job(setup: Setup) -> Section:
    experts = f", {setup.experts:,} experts in a layer" if setup.experts else ""
    tokens = (
        f" of {setup.seq:,} tokens, which is {units.count(setup.seq * setup.global_batch)} tokens" if setup.seq else ""
    )
    recipe = [setup.precision, setup.optimizer, *setup.recipe]
    usual = f"as {setup.framework} usually runs" if setup.framework else "a well-tuned one is assumed"
    facts = [
        Fact("Model", f"{units.count(setup.params)} parameters, {units.plural(setup.blocks, 'block')}{experts}"),
        Fact("A step", f"{units.plural(setup.global_batch, 'sample')}{tokens}"),
        Fact("Recipe", ", ".join(dict.fromkeys(filter(None, recipe)))),
        *cluster_facts(setup.cluster),
        Fact("Trainer", f"{usual}: {_trainer_words(setup.trainer)}"),
    ]
    return Section(title_of(setup), [facts])


def _trainer_words(trainer: Trainer) -> str:
    words = settings_words(trainer, _SETTINGS)
    exchange = "context exchanged by all-to-all" * (trainer.context_exchange == "all-to-all")
    return ", ".join(filter(None, [_ATTENTION[trainer.attention_kernel], *words, exchange]))


def _ranking(plan: Plan, shown: Sequence[Forecast]) -> Section:
    best, layouts = plan[0], [each.layout for each in shown]
    columns: dict[str, list[Cell]] = {
        "Sharding": [
            ("none" if each.layout.dp * each.layout.cp == 1 else each.layout.sharding)
            + (f"/{each.layout.replicas}" if each.layout.replicas > 1 else "")
            + "*" * bool(set(each.warnings) - set(best.warnings))
            for each in shown
        ]
    }
    for axis in ("dp", "tp", "pp", "vpp", "cp", "ep"):
        if axis == "dp" or any(getattr(each, axis) > 1 for each in layouts):
            columns[axis] = [str(getattr(each, axis)) for each in layouts]
    columns["Batch"] = [str(each.micro_batch) for each in layouts]
    if any(each.checkpointing != "none" for each in layouts):
        columns["Checkpoint"] = [each.checkpointing for each in layouts]
    speed = f"{speed_of(best)[1].capitalize()}/s"
    columns["Step"] = [units.seconds(each.seconds) for each in shown]
    columns[speed] = [units.count(speed_of(each)[0]) for each in shown]
    columns["MFU"] = [units.share(each.mfu, 1) for each in shown]
    if best.days is not None:
        name, scale = ("Days", 1) if best.days >= 1 else ("Hours", 24)
        columns[name] = [units.number((each.days or 0) * scale) for each in shown]
    columns["Memory"] = [units.size(each.peak_bytes) for each in shown]
    table = Table(list(columns), list(zip(*columns.values(), strict=True)), optional=(speed, "MFU", "Days", "Hours"))
    words = ["Batch is the micro-batch, and Memory what the worst rank allocates."]
    if any(each.replicas > 1 for each in layouts):
        words.append("hsdp/N has N replicas.")
    if len(shown) < len(plan):
        words.append("Variants of a row give way to other layouts; a .csv or .json file has them all.")
    blocks: list[Block] = [table, Text(" ".join(words), "faint")]
    near = (each for each in plan if each.seconds <= best.seconds * (1 + _NEARLY_AS_FAST))
    if (simplest := min(near, key=lambda each: each.layout.complexity[0])) is not best:
        slower = units.share(simplest.seconds - best.seconds, best.seconds)
        blocks.append(f"Simpler than the fastest, and only {slower} slower: {simplest.layout}.")
    return Section(f"{len(plan):,} layouts fit", blocks)


def _details(heading: str, forecast: Forecast) -> Section:
    setup, layout = forecast.setup, forecast.layout
    speed, counted = speed_of(forecast)
    each_gpu = f", {units.count(speed / layout.gpus)} on each GPU" * (layout.gpus > 1)
    batches = f"{forecast.micro_batches:,} micro-batch{'es' * (forecast.micro_batches > 1)}"
    peak = f"{units.flop_rate(setup.peak_flops)} in {setup.dtype}"
    facts = [
        Fact("A step", f"{units.seconds(forecast.seconds)}, in {batches}"),
        Fact("Speed", f"{units.count(speed)} {counted} a second{each_gpu}"),
        Fact("MFU", f"{units.share(forecast.mfu, 1)} of {peak}; attention counted in full, recomputation not at all"),
    ]
    if forecast.days is not None and setup.tokens:
        hours = forecast.days * 24
        length = f"{units.number(forecast.days)} days" if forecast.days >= 1 else _within_a_day(hours)
        gpu_hours = f"{units.number(hours * layout.gpus)} GPU-hours"
        facts.append(Fact("The run", f"{length} for {units.count(setup.tokens)} tokens, with no stops: {gpu_hours}"))
    if forecast.cost is not None and setup.price:
        facts.append(Fact("Cost", f"{units.number(forecast.cost)}, at {units.number(setup.price)} for a GPU-hour"))
    if len(set(sizes := forecast.chunks)) > 1:
        facts.append(Fact("Blocks", f"{', '.join(map(str, sizes))} along the pipeline"))
    if layout.pp > 1 and layout.dp * layout.cp > 1 and layout.sharding not in ("ddp", "zero1"):
        facts.append(Fact("Sharding", "a stage holds its whole weights and gradients until its last micro-batch"))
    rows = [(name, units.seconds(part), units.share(part, forecast.seconds)) for name, part, _ in _time_parts(forecast)]
    blocks: list[Block] = [
        [*facts, *_memory_facts(forecast)],
        Table(("Time", "In a step", "Share"), rows),
        memory_table(forecast.memory),
        Text(limit_of(forecast), "strong"),
    ]
    return Section(f"{heading}: {layout}", blocks)


def _within_a_day(hours: float) -> str:
    return f"{units.number(hours)} hours" if hours >= 2 else f"{units.number(hours * 60)} minutes"


def _memory_facts(forecast: Forecast) -> list[Fact]:
    stage = f" on stage {forecast.worst_stage + 1} of {forecast.layout.pp}" * (forecast.layout.pp > 1)
    sizes = f"{units.size(forecast.peak_bytes)} allocated and {units.size(forecast.reserved_bytes)} reserved{stage}"
    setup = forecast.setup
    room = f"up to {units.size(setup.fits_up_to)} allocated, of the device's {units.size(setup.usable_bytes)}"
    return [Fact("Memory", sizes), Fact("Sure to fit", room)]


def _time_parts(forecast: Forecast) -> list[tuple[str, float, str]]:
    """Each with what would lower it. They add up to the step, and the first is the GPU's own work."""
    waits, remedies = forecast.communication_by_axis.items(), _CURES
    larger = "A larger micro-batch" if forecast.micro_batches > 1 else "A larger --global-batch"
    if forecast.layout.gathers_weights and forecast.layout.pp == 1:  # Its weights travel for every micro-batch.
        remedies = remedies | {"data": f"{larger} or faster links would lower it."}
    host = f"{larger}{' or --compiled' * (not forecast.setup.trainer.compiled)} would lower it."
    if forecast.launch_wait < 2 * rate_table()["step_seconds"]["value"]:
        host = "Most of that is assumed for each step, so a larger --global-batch would spread it over more samples."
    parts = [
        ("Compute", forecast.compute - forecast.launch_wait, ""),
        ("Waiting for the host", forecast.launch_wait, host),
        *((f"Exposed {axis}-parallel traffic", wait, remedies[axis]) for axis, wait in waits),
        ("Pipeline bubble", forecast.bubble, "A larger --global-batch would lower it."),
        ("Optimizer", forecast.optimizer, "A larger --global-batch would spread it over more samples."),
    ]
    return [each for each in parts if each[1] > forecast.seconds * 1e-9]


def limit_of(forecast: Forecast) -> str:
    (_, compute, _), *others = _time_parts(forecast)
    name, lost, cure = max(others, key=lambda each: each[1])
    article = "the " * (name in ("Pipeline bubble", "Optimizer"))
    loss = f"{article}{name.lower()}, {units.share(lost, forecast.seconds)} of the step"
    if lost >= compute:
        return f"It is limited by {loss}. {cure}"
    how = forecast.layout.checkpointing
    again = f", which includes what {how} checkpointing does again" * (how != "none")
    text = f"It is limited by compute{again}."
    return f"{text} The largest loss is {loss}. {cure}" if lost > _SMALL_LOSS * forecast.seconds else text


def _nothing_fits(plan: Plan, closest: Forecast) -> Section:
    setup = plan.setup
    state = sum(closest.memory.get(part, 0) for part in ("activations", "logits"))
    if 2 * state > closest.peak_bytes:
        others = "a shorter --seq" if setup.seq else "smaller inputs"
    else:
        others = "a smaller model" if setup.is_adapted else "--lora"
    if 4 * closest.memory.get("logits", 0) > closest.peak_bytes and not any("chunks" in each for each in setup.recipe):
        others = f"--chunked-loss or {others}"
    advice = cures(plan.smallest_cluster, others, plan.flags)
    if closest.verdict == "tight":
        details = _details("No layout is sure to fit. This one is tight", closest)
        return details._replace(blocks=[*details.blocks, *advice])
    facts = [Fact("Closest", str(closest.layout)), *_memory_facts(closest)]
    return Section(Text("No layout fits", "alert"), [facts, memory_table(closest.memory), *advice])


def setup_dict(setup: Setup) -> dict[str, Any]:
    return {"format": "flopwatch-plan", "version": 1, **asdict(setup), "cluster": cluster_dict(setup.cluster)}


def forecast_dict(forecast: Forecast) -> dict[str, Any]:
    return {
        "layout": asdict(forecast.layout),
        **_figures(forecast),
        "communication_by_axis": forecast.communication_by_axis,
        "chunks": forecast.chunks,
        "memory": forecast.memory,
        **caveat_dict(forecast.errors, forecast.warnings),
    }


def forecast_record(forecast: Forecast, parts: Sequence[str]) -> dict[str, Any]:
    """A line of the .csv file. `parts` are those of memory."""
    setup = forecast.setup
    return {
        "target": setup.target,
        "hardware": setup.cluster.device.name,
        "gpus": setup.cluster.gpus,
        "seq": setup.seq,
        "global_batch": setup.global_batch,
        **asdict(forecast.layout),
        **_figures(forecast),
        **{f"{axis}_communication": forecast.communication_by_axis.get(axis, 0.0) for axis in AXES},
        **{f"{part}_bytes": forecast.memory.get(part, 0) for part in parts},
        **caveat_cells(forecast.errors, forecast.warnings, setup.notes),
    }


def _figures(forecast: Forecast) -> dict[str, Any]:
    names = (
        "micro_batches verdict seconds tokens_per_second samples_per_second mfu days cost peak_bytes reserved_bytes "
        "compute launch_wait communication bubble optimizer"
    )
    return {name: getattr(forecast, name) for name in names.split()}
