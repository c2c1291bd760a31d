"""A layout as the settings of torchtitan and of Megatron-LM, and why either cannot run it. Needs no torch.

The names are those of torchtitan 0.4.0 and of Megatron Core 0.16.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple

from flopwatch.render import units
from flopwatch.render.document import Block, Listing, Section, Text, broken_lines

if TYPE_CHECKING:
    from flopwatch.planning.forecasts.training.forecast import Forecast

_ON_A_LINE = 12
_REMAT = {"none": "None", "selective": "DefaultActivationRematConfig()", "full": "FullActivationRematConfig()"}


class Launcher(NamedTuple):
    title: str
    obstacle: Callable[[Forecast], str]
    """Why it cannot run this layout. Empty if it can."""
    settings: Callable[[Forecast], list[Block]]


def launch_section(framework: str, forecasts: Sequence[Forecast]) -> Section:
    """For the first of them that it can run."""
    launcher, best = LAUNCHERS[framework], forecasts[0]
    chosen = next((each for each in forecasts if not launcher.obstacle(each)), None)
    blocks: list[Block] = []
    if chosen is not best:
        blocks.append(
            f"It cannot run {'the fastest' if len(forecasts) > 1 else 'this layout'}: {launcher.obstacle(best)}."
        )
    if chosen is not None:
        if chosen is not best:
            slower = units.share(chosen.seconds - best.seconds, best.seconds)
            blocks[0] = f"{blocks[0]} The first that it can run is {slower} slower: {chosen.layout}."
        blocks += launcher.settings(chosen)
    if best.setup.framework is None:
        blocks.append(Text(f"For a plan with its own kernels and layouts, add --framework {framework}.", "faint"))
    elif chosen is None:
        blocks.append(Text("Fix less of the layout, and the search keeps to what it can run.", "faint"))
    return Section(launcher.title, blocks)


def _torchtitan_obstacle(forecast: Forecast) -> str:
    layout, setup = forecast.layout, forecast.setup
    if layout.sharding not in ("fsdp", "hsdp") and layout.dp * layout.cp > 1:
        return f"its data parallelism is fsdp or hsdp, and not {layout.sharding}"
    if layout.checkpointing == "attention":
        return "it has no checkpointing of the attention alone"
    if layout.checkpointing != "none" and layout.checkpointed_share < 1:
        return "it checkpoints all blocks or none"
    if setup.experts and layout.tp > 1:
        return "its tensor parallelism does not split the experts"
    if layout.pp > 1 and setup.is_tied:
        return "its pipeline takes no tied embedding"
    if forecast.micro_batches < layout.pp:
        return "its pipeline needs a micro-batch for each stage"
    return ""


def _torchtitan_settings(forecast: Forecast) -> list[Block]:
    layout, setup, chunks = forecast.layout, forecast.setup, forecast.chunks
    seq, lines = setup.seq or 1, []
    degrees = {
        "data_parallel_replicate": layout.replicas,
        "data_parallel_shard": layout.dp // layout.replicas,
        "tensor_parallel": layout.tp,
        "context_parallel": layout.cp,
        "expert_parallel": layout.ep,
        "pipeline_parallel": layout.pp,
    }
    parallelism: dict[str, object] = {f"{name}_degree": size for name, size in degrees.items() if size > 1}
    if layout.tp > 1 and not layout.sequence_parallel:
        parallelism["enable_sequence_parallel"] = False
    if layout.pp > 1:
        parallelism["pipeline_parallel_schedule"] = '"Interleaved1F1B"' if layout.vpp > 1 else '"1F1B"'
        parallelism["num_pp_microbatches"] = forecast.micro_batches
        if len(set(chunks)) == 1:
            parallelism["pipeline_parallel_layers_per_stage"] = chunks[0]
            parallelism |= {f"pipeline_parallel_{end}_stage_less_layers": 0 for end in ("first", "last")}
        else:
            lines = _named_chunks(chunks)
            parallelism["pipeline_parallel_module_fqns_per_model_part"] = "parts"
    training: dict[str, object] = {
        "max_context_length": seq,
        "num_tokens_per_microbatch_per_dp_rank": layout.micro_batch * seq,
        "num_tokens_per_train_step": setup.global_batch * seq,
    }
    if setup.trainer.half_reduction:
        training["mixed_precision_reduce"] = '"bfloat16"'
    for name, record, values in (("parallelism", "Parallelism", parallelism), ("training", "Training", training)):
        lines += [f"{name} = {record}Config(", *(f"    {key}={value}," for key, value in values.items()), ")"]
    lines.append(f"activation_remat = {_REMAT[layout.checkpointing]}")
    words = "These are fields of a recipe's Trainer.Config. They give the layout and the batch only."
    if layout.cp > 1:
        words += " Context parallelism also needs its transform of the model's attention."
    if layout.checkpointing == "selective":
        words += " Its default policy may save more than the forecast's: attention and every second product."
    return [Listing("\n".join(lines)), Text(words, "faint")]


def _named_chunks(chunks: Sequence[int]) -> list[str]:
    ends = list(map(str, accumulate(chunks, initial=0)))
    rows = [", ".join(ends[start : start + _ON_A_LINE]) for start in range(0, len(ends), _ON_A_LINE)]
    listed = [f"ends = [{rows[0]}]"] if len(rows) == 1 else ["ends = [", *(f"    {row}," for row in rows), "]"]
    return [
        *listed,
        'parts = [[f"layers.{i}" for i in range(*e)] for e in zip(ends, ends[1:])]',
        'parts[0].insert(0, "tok_embeddings")',
        'parts[-1] += ["norm", "lm_head"]',
    ]


def _megatron_obstacle(forecast: Forecast) -> str:
    layout = forecast.layout
    if layout.sharding not in ("ddp", "zero1") and layout.dp * layout.cp > 1:
        return f"its usual data parallelism is ddp or zero1, and not {layout.sharding}"
    if layout.checkpointing == "selective":
        return "its selective recomputation is of the attention alone"
    if layout.checkpointing != "none" and layout.checkpointed_share < 1:
        if layout.checkpointing != "full":
            return "it recomputes the attention of all blocks or of none"
        counts = {round(each * layout.checkpointed_share, 6) for each in forecast.chunks}
        if len(counts) > 1 or counts.pop() % 1:
            return "it checkpoints the same whole number of blocks in each chunk"
    if forecast.setup.experts and layout.tp > 1 and not layout.sequence_parallel:
        return "its experts need sequence parallelism beside tensor parallelism"
    return ""


def _megatron_settings(forecast: Forecast) -> list[Block]:
    layout, setup, chunks, trainer = forecast.layout, forecast.setup, forecast.chunks, forecast.setup.trainer
    is_even, is_sharded = len(set(chunks)) == 1, layout.sharding == "zero1" and layout.dp * layout.cp > 1
    overlaps = trainer.overlap_data and layout.dp * layout.cp > 1
    is_partial = layout.checkpointed_share < 1
    recomputed = round(chunks[0] * layout.checkpointed_share) if is_partial else 1
    flags = {
        f"--tensor-model-parallel-size {layout.tp}": layout.tp > 1,
        "--sequence-parallel": layout.sequence_parallel,
        "--tp-comm-overlap": layout.sequence_parallel and trainer.overlap_tensor,
        f"--pipeline-model-parallel-size {layout.pp}": layout.pp > 1,
        f"--num-layers-per-virtual-pipeline-stage {chunks[0]}": layout.vpp > 1 and is_even,
        f"--pipeline-model-parallel-layout '{_layout_text(chunks)}'": not is_even,
        f"--context-parallel-size {layout.cp}": layout.cp > 1,
        "--cp-comm-type a2a": layout.cp > 1 and trainer.context_exchange == "all-to-all",
        f"--expert-model-parallel-size {layout.ep}": layout.ep > 1,
        "--moe-token-dispatcher-type alltoall": layout.ep > 1,
        "--moe-grouped-gemm": setup.experts > 0,
        "--use-distributed-optimizer": is_sharded,
        "--overlap-grad-reduce": overlaps,
        "--overlap-param-gather": overlaps and is_sharded,
        "--grad-reduce-in-bf16": trainer.half_reduction,
        "--recompute-granularity selective": layout.checkpointing == "attention",
        "--recompute-granularity full": layout.checkpointing == "full",
        f"--recompute-method {'block' if is_partial else 'uniform'}": layout.checkpointing == "full",
        f"--recompute-num-layers {recomputed}": layout.checkpointing == "full",
        f"--seq-length {setup.seq}": True,
        f"--micro-batch-size {layout.micro_batch}": True,
        f"--global-batch-size {setup.global_batch}": True,
    }
    lines = broken_lines([flag for flag, is_needed in flags.items() if is_needed])
    words = (
        f"These are flags of pretrain_gpt.py on {units.plural(layout.gpus, 'GPU')}, for the layout and the batch only."
    )
    return [Listing("\n".join(lines)), Text(words, "faint")]


def _layout_text(chunks: Sequence[int]) -> str:
    """E is the embedding, t a block and L the loss. A bar ends a chunk."""
    texts = [f"t*{size}" if size > 2 else "t" * size for size in chunks]
    runs = ((text, len(list(alike))) for text, alike in groupby(texts[1:-1]))
    middle = "".join(f"({text}|)*{count}," if count > 1 else f"{text}|" for text, count in runs)
    return f"E{texts[0]}|{middle}{texts[-1]}L"


LAUNCHERS = {
    "torchtitan": Launcher("In torchtitan 0.4", _torchtitan_obstacle, _torchtitan_settings),
    "megatron": Launcher("In Megatron-LM", _megatron_obstacle, _megatron_settings),
}
