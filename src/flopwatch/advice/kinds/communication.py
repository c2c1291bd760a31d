"""Collectives that no compute hides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from flopwatch.advice.finding import Finding, time_in
from flopwatch.advice.step import EXPOSED, Step
from flopwatch.render import units

_CURES = {
    "all-reduce": (
        "with nullcontext() if is_last_batch else model.no_sync():",
        "That is for DDP, with several batches to an update; a larger batch or bf16_compress_hook helps too. Under "
        "tensor parallelism, use fewer ranks for it.",
        "Fewer updates on larger batches change training.",
    ),
    "all-gather": (
        "block.set_modules_to_forward_prefetch([next_block])",
        "That is for FSDP2, where reshard_after_forward=False or sharding within a node helps too.",
        "",
    ),
    "reduce-scatter": (
        "model.set_requires_gradient_sync(is_last_batch)",
        "That is for FSDP2, with several batches to an update. Sharding within a node helps too.",
        "Fewer updates on larger batches change training.",
    ),
}
_IN_INFERENCE = ("tensor_parallel_size //= 2", "Split the model over fewer ranks, and serve more copies of it.", "")
_LEAST_IN_INFERENCE = 0.5
"""Of the compute. Half the ranks take twice as long over that, so a small gain for each GPU makes every answer late."""
_ANY = ("handle = collective(..., async_op=True)", "Call handle.wait() after work that does not need the result.", "")


def exposed_communication(step: Step) -> Iterator[Finding]:
    if not (exposed := step.pieces.get(EXPOSED, 0.0)):
        return
    report = step.report
    by_kind: dict[str, float] = defaultdict(float)
    for each in report.collectives:
        by_kind[each.kind] += each.seconds * (each.kind != "unknown")
    for row in () if report.collectives else report.rows:
        name = row.op.replace("_", "")
        kind = next((kind for kind in _CURES if kind.replace("-", "") in name), "unknown")
        by_kind[kind] += (row.seconds or 0.0) * bool(row.communicated_bytes)
    kind = max(by_kind, key=lambda kind: by_kind[kind], default="unknown")
    change, remark, numerics = _CURES.get(kind, _ANY)
    device = report.device_time
    compute = device.compute if device else sum(each.seconds for each in step.work)
    if report.macs and not step.trains and kind in _CURES:
        if exposed < _LEAST_IN_INFERENCE * compute:
            return
        change, remark, numerics = _IN_INFERENCE
    # Compute can hide no more than its own length. Beyond that, only sending less often helps.
    share = 1.0 if exposed <= compute else max(compute / exposed, 0.5 if numerics else 0.0)
    longest = "" if kind == "unknown" else f" The longest are of the kind {kind}."
    yield Finding(
        kind="exposed-communication",
        title="Hide the collectives, or send less often",
        evidence=(
            f"Only collectives run for {time_in(step, exposed)}, beside {units.seconds(compute)} of compute.{longest}"
        ),
        change=change,
        remark=f"{remark} A collective also waits for the slowest rank, which `flopwatch trace FOLDER` names.".strip(),
        numerics=numerics,
        basis=(
            "It is the most that compute could hide."
            if share != 0.5
            else "Two batches to an update would halve it. Compute is too short to hide as much."
        ),
        saves={EXPOSED: share},
    )
