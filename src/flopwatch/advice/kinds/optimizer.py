"""An update of one weight at a time, with several operators for each: by an optimizer, or by a loop of the user's."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from flopwatch.advice.finding import Finding, time_in
from flopwatch.advice.step import LAUNCHING_UPDATES, Step
from flopwatch.advice.work import Work
from flopwatch.render import units
from flopwatch.report.records import OVERHEAD

_SUMS = ("aten::add", "aten::add_", "aten::sub", "aten::sub_", "aten::lerp_", "aten::addcdiv_", "aten::addcmul_")
_ROOTS = ("aten::sqrt", "aten::sqrt_", "aten::rsqrt", "aten::rsqrt_")
_IN_SGD = {"aten::add", "aten::add_", "aten::sub", "aten::sub_", "aten::mul", "aten::mul_", "aten::clone"}
_FEWEST_WEIGHTS = 2
_FEWEST_PASSES = 3
_LONG_SHARE = 0.05


class _Rule(NamedTuple):
    name: str
    """Of the optimizer in torch.optim that can fuse it. Empty if none is known to."""
    weights: int
    fused_bytes: int


def optimizer_loop(step: Step) -> Iterator[Finding]:
    updates = [each for each in step.work if each.is_update and not step.is_compiled(each)]
    single = [each for each in updates if each.row.bytes and _is_single(each) and not each.row.is_transfer]
    rule = _rule_of(single)
    if rule.weights < _FEWEST_WEIGHTS or any(each.row.macs for each in updates):
        return
    if any(tensor.is_sparse for each in single for tensor in each.tensors):  # No fused update takes such gradients.
        return

    moved = sum(each.row.bytes for each in single)
    saves: dict[Hashable, float] = dict.fromkeys(single, max(1 - rule.fused_bytes / moved, 0.0))
    if step.is_on_gpu:  # A kernel of a small weight takes its time whatever it moves.
        saves = {each: _share_on_gpu(step, each, rule.fused_bytes / moved) for each in single}
    saves.update(dict.fromkeys([LAUNCHING_UPDATES, *(each for each in updates if each.row.op == OVERHEAD)], 1.0))
    seconds = sum(each.seconds for each in updates) + step.pieces.get(LAUNCHING_UPDATES, 0.0)
    is_by_hand = all(each.row.phase != "optimizer" for each in single)
    remark = "Adam, AdamW and SGD take fused=True. Most others take foreach=True, which saves only the launches."
    if is_by_hand:
        remark = "Or call torch's own _foreach_ functions on the lists of weights, which saves only the launches."
    elif rule.name == "Adam":
        remark = f"Keep AdamW if that is what you have. {remark}"
    doubt = " That is how a CPU ran it. On a GPU, torch takes all weights at once unless told not to, and gains less."
    compiled = "update = torch.compile(update)" if is_by_hand else "step = torch.compile(optimizer.step)"
    yield Finding(
        kind="optimizer-loop",
        title="Fuse the optimizer's update",
        evidence=(
            f"It goes through the weights one at a time, in {sum(each.row.calls for each in single):,} calls that move "
            f"{units.size(moved)}, and takes {time_in(step, seconds)}."
            f"{doubt * (step.has_a_cpus_kernels and not is_by_hand)}"
        ),
        change=f"torch.optim.{rule.name}(model.parameters(), ..., fused=True)" if rule.name else compiled,
        remark=remark,
        numerics="It changes rounding only.",
        basis=f"A fused update moves {units.size(rule.fused_bytes)}: each weight, gradient and state once each way.",
        op=max(single, key=lambda each: each.row.bytes).row.op,
        saves=saves,
    )


def on_lists(step: Step) -> str:
    """An update of all weights at once is no loop, and what torch does by default. It is worth a word if it is long."""
    passes = [each for each in step.work if each.is_update and each.row.op.startswith("aten::_foreach_")]
    seconds = sum(each.seconds for each in passes)
    if len({each.row.op for each in passes}) < _FEWEST_PASSES or seconds <= _LONG_SHARE * step.seconds:
        return ""
    return f"The optimizer's passes over all weights take {time_in(step, seconds)}; fused=True makes them one."


def _rule_of(single: list[Work]) -> _Rule:
    """A root shows a second moment, and is taken once for each weight. A plain sum beside it shows a first one."""
    on_weights = [each for each in single if each.tensors and each.tensors[0].numel > 1]
    sums = [each for each in on_weights if each.row.op in _SUMS and _has_two_alike(each)]
    roots = [each for each in on_weights if each.row.op in _ROOTS]
    ops = {each.row.op for each in on_weights}
    scalings = _calls([each for each in on_weights if each.row.op == "aten::mul_"])
    if not sums or not roots:  # SGD adds to each weight in place, and with momentum scales and adds to a state too.
        writes = [each for each in sums if each.row.op.endswith("_")] or sums
        per_weight = 2 if 2 * scalings == _calls(writes) else 1
        fused_bytes = (1 + 2 * per_weight) * _bytes(writes) // per_weight
        return _Rule("SGD" * (ops <= _IN_SGD), _calls(writes) // per_weight, fused_bytes)
    has_momentum = any("addc" not in each.row.op for each in sums)
    decays = scalings > _calls(roots)
    is_adam = "aten::lerp_" in ops and _calls([each for each in sums if "addcdiv" in each.row.op]) == _calls(roots)
    return _Rule(("Adam" + "W" * decays) * is_adam, _calls(roots), (7 if has_momentum else 5) * _bytes(roots))


def _share_on_gpu(step: Step, work: Work, kept: float) -> float:
    if step.model is None:
        return max(1 - kept, 0.0)
    return step.share_saved(work, step.modelled(work, work.row._replace(calls=0, bytes=int(kept * work.row.bytes))))


def _has_two_alike(work: Work) -> bool:
    inputs = work.row.call.input_tensors if work.row.call else []
    return len(inputs) > 1 and inputs[0].shape == inputs[1].shape


def _calls(work: list[Work]) -> int:
    return sum(each.row.calls for each in work)


def _bytes(work: list[Work]) -> int:
    return sum(each.tensors[0].nbytes * each.row.calls for each in work)


def _is_single(work: Work) -> bool:
    op = work.row.op
    is_of_lists = op.startswith(("aten::_foreach_", "aten::_fused_"))
    return op.startswith("aten::") and not is_of_lists and not work.reads_a_value
