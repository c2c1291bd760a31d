"""An optimizer that updates one weight at a time, with several operators for each."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from flopwatch.advice.finding import Finding, time_in
from flopwatch.advice.step import LAUNCHING_UPDATES, Step
from flopwatch.render import units
from flopwatch.report.records import OVERHEAD

_FUSED_PASSES = {"aten::lerp_": 7, "aten::addcdiv_": 5}
"""By an operator that shows which state there is: how often a fused update reads or writes a weight's worth."""
_FEWEST_WEIGHTS = 2


def optimizer_loop(step: Step) -> Iterator[Finding]:
    updates = [each for each in step.work if each.row.phase == "optimizer"]
    single = [each for each in updates if each.row.bytes and _is_single(each.row.op) and not each.row.is_transfer]
    writes = [each for each in single if each.row.op in ("aten::addcdiv_", "aten::add_") and len(each.tensors) > 1]
    writes = [each for each in writes if each.tensors[0].numel > 1 and each.tensors[1].shape == each.tensors[0].shape]
    last_op = "aten::addcdiv_" if any(each.row.op == "aten::addcdiv_" for each in writes) else "aten::add_"
    writes = [each for each in writes if each.row.op == last_op]
    if sum(each.row.calls for each in writes) < _FEWEST_WEIGHTS or any(each.row.macs for each in updates):
        return

    ops, moved = {each.row.op for each in single}, sum(each.row.bytes for each in single)
    weights = sum(each.tensors[0].nbytes * each.row.calls for each in writes)
    # Each of SGD's sums reads two tensors and writes one, fused or not.
    passes = next((passes for op, passes in _FUSED_PASSES.items() if op in ops), 3)
    saves: dict[Hashable, float] = dict.fromkeys(single, max(1 - passes * weights / moved, 0.0))
    saves.update(dict.fromkeys([LAUNCHING_UPDATES, *(each for each in updates if each.row.op == OVERHEAD)], 1.0))
    seconds = sum(each.seconds for each in updates) + step.pieces.get(LAUNCHING_UPDATES, 0.0)
    name = "AdamW" if "aten::lerp_" in ops else "SGD" if last_op == "aten::add_" else "Adagrad"
    ran_on_cpu = step.is_on_gpu and not step.is_measured and not step.report.run.dispatched_as
    yield Finding(
        kind="optimizer-loop",
        title="Fuse the optimizer's update",
        evidence=(
            f"It goes through the weights one at a time, in {sum(each.row.calls for each in single):,} calls that move "
            f"{units.size(moved)}, and takes {time_in(step, seconds)}."
        ),
        change=f"torch.optim.{name}(model.parameters(), fused=True)",
        remark=(
            "Adam, AdamW, SGD and Adagrad take fused=True, and most others foreach=True."
            + (" This step was counted as a CPU runs it; on a GPU, foreach is torch's default." if ran_on_cpu else "")
        ),
        numerics="It changes rounding only.",
        basis=f"A fused update moves {units.size(passes * weights)}: each weight, gradient and state once each way.",
        op=max(single, key=lambda each: each.seconds).row.op,
        saves=saves,
    )


def _is_single(op: str) -> bool:
    return op.startswith("aten::") and not op.startswith(("aten::_foreach_", "aten::_fused_"))
