"""How a job is divided among ranks, how its trainer runs it, and which divisions a model allows. Needs no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from flopwatch.errors import InputError, did_you_mean
from flopwatch.planning.forecasts.rewriting import Recompute
from flopwatch.planning.forecasts.work import Unit, Work
from flopwatch.targets.notation import parse_length, parse_share

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Settings = TypeVar("_Settings", bound="DataclassInstance")

Sharding = Literal["ddp", "zero1", "zero2", "zero3", "fsdp", "hsdp"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Ranks are placed in the order tensor, context, data, pipeline, the first innermost. dp x tp x pp x cp GPUs."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    """The experts are divided among this many of the data-parallel and context-parallel ranks."""
    vpp: int = 1
    """The chunks of layers on each stage. 1 is the 1F1B schedule, and more is the interleaved one."""
    sharding: Sharding = "ddp"
    replicas: int = 1
    """Under HSDP: the groups that each hold a whole copy."""
    micro_batch: int = 1
    checkpointing: Recompute = "none"
    checkpointed_share: float = 1.0
    """Of the blocks."""
    sequence_parallel: bool = False

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def gathers_weights(self) -> bool:
        return self.sharding in ("zero3", "fsdp", "hsdp")

    @property
    def complexity(self) -> tuple[int, ...]:
        """Less is simpler to run. First comes the number of ways in which the model is divided."""
        ways = sum(size > 1 for size in (self.tp, self.pp, self.vpp, self.cp, self.ep))
        return ways, get_args(Sharding).index(self.sharding), self.checkpointing != "none", self.vpp, self.micro_batch

    def __str__(self) -> str:
        words: list[str] = [self.sharding if self.dp * self.cp > 1 else ""]
        words[0] += f" with {self.replicas} replicas" if self.replicas > 1 else ""
        axes = ("dp", "tp", "pp", "vpp", "cp", "ep")
        words += [f"{name} {size}" for name in axes if (size := getattr(self, name)) > 1]
        words += [f"micro-batch {self.micro_batch}"]
        share = f" of {self.checkpointed_share:.0%} of the blocks" if self.checkpointed_share < 1 else ""
        words += [f"{self.checkpointing} checkpointing{share}"] * (self.checkpointing != "none")
        return ", ".join(filter(None, words))


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """What differs between frameworks that run the same layout. The defaults are those of a well-tuned one."""

    compiled: bool = False
    """A compiler fuses all memory-bound work between two products."""
    fused_kernels: bool = True
    """Norms, activations and the like each have one kernel, as in Transformer Engine or Liger."""
    fused_loss: bool = True
    """The cross-entropy makes no float32 copies of the logits."""
    attention_kernel: Literal["flash", "flash1", "cudnn", "unfused"] = "cudnn"
    """"flash" is FlashAttention-2, and "flash1" its first version. "cudnn" also stands for FlashAttention-3."""
    fp8: bool = False
    """The blocks' linear layers multiply in fp8."""
    overlap_data: bool = True
    """Gradients and weights travel while the GPU computes."""
    overlap_tensor: bool = False
    """So do the collectives of tensor parallelism."""
    context_exchange: Literal["ring", "all-to-all"] = "ring"
    reentrant: bool = False
    """A checkpoint runs its whole block again, and does not stop before the last product."""
    keeps_gathered_inputs: bool = False
    """Under sequence parallelism a split layer saves its gathered input, and does not gather it again in backward."""
    plan_as_written: bool = False
    """Tensor parallelism as Transformers applies it: an all-reduce for each layer's input, and gathered logits."""
    torch_native: bool = False
    """It uses PyTorch's own parts, which hold more than Megatron's: DDP's buckets are copies of the gradients, a
    pipeline has buffers for every micro-batch, and a split embedding gets a whole gradient."""
    half_reduction: bool = False
    """Gradients are reduced in 16 bits, though they are kept in 32."""
    offload_activations: bool = False
    """What blocks save for backward waits in the host's memory."""
    optimizer_in_backward: bool = False
    balanced_stages: bool = False
    """The last stage of a pipeline gets fewer blocks, to make up for the head."""


FRAMEWORKS = {
    "megatron": Trainer(reentrant=True),
    "torchtitan": Trainer(
        compiled=True,
        fused_kernels=False,
        attention_kernel="flash",
        keeps_gathered_inputs=True,
        torch_native=True,
    ),
    "transformers": Trainer(
        fused_kernels=False,
        fused_loss=False,
        attention_kernel="flash",
        plan_as_written=True,
        torch_native=True,
    ),
}


def checked(record: type[Any], given: dict[str, Any]) -> dict[str, Any]:
    """Takes the record's fields out of `given`, without those that are None, and refuses a value of the wrong kind."""
    hints, found = get_type_hints(record), {}
    for name in [each.name for each in fields(record) if given.get(each.name) is not None]:
        value, kind, flag = given[name], hints[name], f"--{name.replace('_', '-')}"
        if isinstance(value, str) and kind in (int, float):
            value = parse_length(value, flag) if kind is int else parse_share(value, flag)
        if get_origin(kind) is Literal:
            if name == "checkpointing" and isinstance(value, bool):
                value = "full" if value else "none"
            plain = str(value).strip().lower().replace("zero-", "zero")
            if (value := plain) not in (known := get_args(kind)):
                raise InputError(f"{flag} takes {', '.join(known)}, not {plain!r:.80}.{did_you_mean(plain, known)}")
        elif kind is bool and not isinstance(value, bool):
            raise InputError(f"{name} takes True or False, not {value!r:.80}.")
        elif kind is int and (type(value) is not int or value < 1):
            raise InputError(f"{flag} takes a whole number of 1 or more, not {value!r:.80}.")
        elif kind is float and (type(value) not in (int, float) or not 0 < value <= 1):
            raise InputError(f"{flag} takes a share above 0 and up to 1, not {value!r:.80}.")
        found[name] = value
    for each in fields(record):
        given.pop(each.name, None)
    return found


def flags_of(fixed: Mapping[str, Any]) -> tuple[str, ...]:
    """As they are written on the command line."""
    return tuple(
        f"--{'no-' * (value is False)}{name.replace('_', '-')}" + ("" if isinstance(value, bool) else f" {value}")
        for name, value in fixed.items()
    )


def settings_for(
    framework: str | None, given: dict[str, Any], usual: _Settings, presets: Mapping[str, _Settings], when: str = ""
) -> _Settings:
    """A trainer's or an engine's, with the single ones that it takes out of `given`. `when` begins a refusal."""
    name = None if framework is None else str(framework).strip().lower()
    if name is not None and name not in presets:
        hint = did_you_mean(name, presets)
        raise InputError(f"{when}--framework takes {', '.join(presets)}, not {framework!r:.80}.{hint}")
    return replace(presets[name] if name else usual, **checked(type(usual), given))


def undivided(part: int, flag: str, whole: int, what: str) -> str:
    """A sentence if `part` does not divide `whole`, and otherwise nothing."""
    return f"{flag} {part:,} does not divide {what.format(f'{whole:,}')}." if whole % part else ""


def tensor_fault(work: Work, tp: int, may_copy_keys: bool = False) -> str:
    """Why the model cannot be split so many ways. Empty if it can. A vocabulary is padded."""
    if tp == 1:
        return ""
    if work.cannot_split:
        return f"--tp {tp} cannot split {work.name}: {work.cannot_split}."
    if fault := undivided(tp, "--tp", work.heads or tp, "the {} attention heads"):
        return fault
    copies_keys = may_copy_keys and tp % (work.key_heads or 1) == 0
    if not copies_keys and (fault := undivided(tp, "--tp", work.key_heads or tp, "the {} key-value heads")):
        return fault
    for weight in (each for unit in dict.fromkeys(work.blocks) for each in unit.weights if each.split_width):
        if fault := undivided(tp, "--tp", weight.split_width, "the width {} of "):
            return f"{fault[:-1]}{weight.module}."
    return ""


def expert_fault(work: Work, ep: int) -> str:
    if ep > 1 and not work.experts:
        return f"--ep {ep} divides experts, and {work.name} has none."
    return undivided(ep, "--ep", work.experts or ep, "the {} experts")


def stage_fault(work: Work, pp: int, vpp: int = 1) -> str:
    if pp * vpp <= max(len(work.blocks), 1):
        return ""
    asked = f"--pp {pp}" + (f" with --vpp {vpp}" if vpp > 1 else "")
    return f"{asked} needs {pp * vpp:,} blocks or more, and {work.name} has {len(work.blocks):,}."


def fault_of(layout: Layout, work: Work, trainer: Trainer, global_batch: int) -> str:
    """Why this layout cannot train the model. Empty if it can."""
    dp, cp = layout.dp, layout.cp
    samples = dp * layout.micro_batch
    if global_batch % samples:
        return (
            f"{dp:,} data-parallel ranks with a micro-batch of {layout.micro_batch:,} take {samples:,} samples at a "
            f"time, which does not divide the global batch of {global_batch:,}."
        )
    if (
        fault := tensor_fault(work, layout.tp)
        or expert_fault(work, layout.ep)
        or stage_fault(work, layout.pp, layout.vpp)
    ):
        return fault
    if layout.vpp > 1 and layout.pp == 1:
        return f"--vpp {layout.vpp} interleaves the stages of a pipeline, and --pp is 1."
    if layout.replicas > 1 and layout.sharding != "hsdp":
        return f"--replicas is for hsdp, not for {layout.sharding}."
    if cp > 1 and not (work.tokens and any(each.kind == "attention" for unit in work.units for each in unit.forward)):
        return f"--cp {cp} needs fused attention over a sequence of tokens, and this step has none."
    micro_batches, shards = global_batch // samples, dp * cp // layout.replicas
    if trainer.optimizer_in_backward and micro_batches > 1:
        return f"An update inside backward allows one micro-batch in a step, and this layout has {micro_batches:,}."
    split = cp * (layout.tp if layout.sequence_parallel else 1)
    heads = (work.heads or layout.tp) // layout.tp if trainer.context_exchange == "all-to-all" else cp
    if layout.vpp > 1 and micro_batches % layout.pp:
        return (
            f"--vpp {layout.vpp} sends micro-batches in rounds of one for each stage, and {layout.pp:,} does not "
            f"divide the {micro_batches:,} micro-batches of a step."
        )
    return (
        undivided(layout.replicas, "--replicas", dp, "the {} data-parallel ranks")
        or undivided(layout.ep, "--ep", shards, "the {} ranks that share out the batch")
        or undivided(cp, "--cp", work.tokens or cp, "the {} tokens of a sample")
        or undivided(split, "Sequence parallelism over", work.tokens or split, "the {} tokens of a sample")
        or undivided(cp, "--cp", heads, "the {} attention heads of a rank")
    )


def head_in_blocks(work: Work) -> int:
    """How many blocks do as much as the head."""
    last, block = (sum(each.macs for each in unit.forward) for unit in (work.last, (work.first, *work.blocks)[-1]))
    return round(last / max(block, 1))


def chunk_sizes(blocks: int, chunks: int, head: int = 0) -> list[int]:
    """The blocks of each chunk, in the model's order. Where they do not divide evenly, the two ends get fewer.

    The head counts as `head` blocks, and may have a chunk of its own.
    """
    least, extra = divmod(blocks + min(head, blocks // max(chunks - 1, 1)), chunks)
    larger = set([*range(1, chunks - 1), 0][:extra])
    sizes = [least + (chunk in larger) for chunk in range(chunks - 1)]
    return [*sizes, blocks - sum(sizes)]


def stages_of(work: Work, pp: int, vpp: int, is_balanced: bool = False) -> list[list[Unit]]:
    """The blocks of each stage."""
    stages: list[list[Unit]] = [[] for _ in range(pp)]
    start = 0
    for chunk, size in enumerate(chunk_sizes(len(work.blocks), pp * vpp, head_in_blocks(work) * is_balanced)):
        stages[chunk % pp] += work.blocks[start : start + size]
        start += size
    return stages
