"""What makes a training step's peak, where a chunked loss or checkpointing would lower it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from flopwatch.advice.finding import Finding, modules_at
from flopwatch.advice.step import Step
from flopwatch.advice.work import Work
from flopwatch.render import units
from flopwatch.report import paths
from flopwatch.report.call import shape_words
from flopwatch.report.records import Memory

_PIECES = 8


def logits_memory(step: Step, memory: Memory) -> Iterator[Finding]:
    held = [each for each in memory.largest if each.part == "logits" and len(each.shape) > 1]
    widths = {each.shape[-1] for each in held}
    heads = [each for each in step.work if each.product and each.product.columns in widths]
    heads = [each for each in heads if each.row.phase != "backward"]
    if not heads or "logits" not in memory.curve_by_part or any(each.row.phase == "recompute" for each in heads):
        return
    largest = max(held, key=lambda each: each.bytes // each.count)
    yield Finding(
        kind="logits-memory",
        title="Work out the loss in chunks",
        evidence=(
            f"Logits and the loss hold {_part_of(memory, memory.by_part['logits'])}, in tensors such as "
            f"{shape_words(largest.shape)} in {largest.dtype}."
        ),
        change="sum(checkpoint(loss_of, h, y, use_reentrant=False) for h, y in chunks)",
        remark=(
            f"Split the hidden states and the labels into {_PIECES} chunks. loss_of runs the head and the "
            "cross-entropy, and runs again in backward. --chunked-loss counts this."
        ),
        numerics="It changes rounding only.",
        basis=f"The memory curve is drawn again with one piece of {_PIECES} alive at a time.",
        modules=modules_at(heads[-1].pattern, heads[-1:]),
        op=heads[-1].row.op,
        frees=[size - size // _PIECES for size in memory.curve_by_part["logits"]],
    )


def activation_memory(step: Step, memory: Memory) -> Iterator[Finding]:
    blocks: dict[str, list[Work]] = defaultdict(list)
    for each in step.work:
        stem, number, _ = each.pattern.partition(paths.ANY_NUMBER)
        if number:
            blocks[stem + number].append(each)
    # A fused attention's backward pass recomputes too, so only a product shows checkpointing.
    blocks = {
        pattern: [each for each in work if each.row.phase == "forward" and each.tensors]
        for pattern, work in blocks.items()
        if not any(each.row.phase == "recompute" and each.row.macs and "att" not in each.row.op for each in work)
    }
    forward = [each for work in blocks.values() for each in work]
    members = {pattern: modules_at(pattern, work) for pattern, work in blocks.items() if work}
    count, curve = sum(map(len, members.values())), memory.curve_by_part.get("activations")
    if count < 2 or curve is None:
        return
    inputs = sum(len(members[pattern]) * _input_bytes(blocks[pattern][0]) for pattern in members)
    inside = min(sum(_held(memory, modules) for modules in members.values()), memory.by_part["activations"])
    share = inside / memory.by_part["activations"] if inside else 1.0
    # A layer that keeps little but its input gains only as a part of a longer segment.
    are_layers = all(each.pattern in members for each in forward) and inputs > share * max(curve) / 3
    segments = max(round(count**0.5), 2) if are_layers else count
    kept = inputs * segments / count + share * max(curve) / segments
    heaviest = max(members, key=lambda pattern: _held(memory, members[pattern]))
    again = sum(each.seconds for each in forward)
    cost = f", which adds about {units.share(again, step.seconds)} to the step" if again and step.seconds else ""
    yield Finding(
        kind="activation-memory",
        title="Checkpoint the blocks",
        evidence=f"Activations that are kept for backward hold up to {_part_of(memory, max(curve))}.",
        change=(
            f"x = checkpoint_sequential(layers, {segments}, x, use_reentrant=False)"
            if are_layers
            else "x = checkpoint(block, x, use_reentrant=False)"
        ),
        remark=(
            f"Each block's forward pass then runs twice{cost}. In Transformers: model.gradient_checkpointing_enable(). "
            "--checkpointing counts this."
        ),
        basis=f"The memory curve is drawn again with the inputs of {segments:,} blocks, and the activations of one.",
        modules=members[heaviest],
        frees=[max(int(share * size - kept), 0) for size in curve],
    )


def _input_bytes(first: Work) -> int:
    if (product := first.product) is None:
        return first.tensors[0].nbytes
    return product.batch * product.rows * product.depth * first.tensors[0].itemsize


def _held(memory: Memory, modules: tuple[str, ...]) -> int:
    depth, wanted = paths.depth_of(modules[0]), set(modules)
    return sum(size for path, size in memory.by_module.items() if ".".join(path.split(".")[:depth]) in wanted)


def _part_of(memory: Memory, size: int) -> str:
    return f"{units.size(size)}, {units.share(size, memory.peak_bytes)} of the peak"
