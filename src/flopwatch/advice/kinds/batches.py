"""Time that goes to the batch: waiting for it, and working on its padding."""

from __future__ import annotations

from collections.abc import Iterator

from flopwatch.advice.finding import Finding
from flopwatch.advice.step import WAITING, Step
from flopwatch.render import units
from flopwatch.report.records import OVERHEAD

_MOST_WORKERS = 16


def data_wait(step: Step) -> Iterator[Finding]:
    if not (wait := min(step.pieces.get(WAITING, 0.0), step.seconds)):
        return
    rest = step.seconds - wait
    present = step.report.timing.loader_workers if step.report.timing else 0
    loading = present * step.seconds if present else wait  # Workers that are waited for never rest.
    most = max(_MOST_WORKERS, 2 * present)
    workers = min(int(loading / rest) + 2, most) if rest else most
    left = min(max(loading / workers - rest, 0.0), wait)
    has = f"It has {units.plural(present, 'worker')} now." if present else "If it has workers already, it needs more."
    whole = "trace" if step.report.device_time else "step"
    yield Finding(
        kind="data-wait",
        title="Load batches ahead of the step",
        evidence=f"Waiting for batches takes {units.seconds(wait)}, {units.share(wait, step.seconds)} of the {whole}.",
        change=f"DataLoader(dataset, ..., num_workers={workers}{', pin_memory=True' * step.is_on_gpu})",
        remark=f"{has} Cheaper samples help too: decode and tokenize beforehand.",
        basis=(
            f"{workers} workers are taken to load side by side, each with a core of its own, during the other "
            f"{units.seconds(rest)}."
        ),
        saves={WAITING: 1 - left / wait},
    )


def padding(step: Step) -> Iterator[Finding]:
    run = step.report.run
    if not (share := step.report.padding):
        return
    saves = {}
    for each in step.work:
        row = each.row
        if each.is_update or row.op == OVERHEAD:
            continue
        saves[each] = share
        if step.model is not None and step.is_on_gpu:  # A layer's weights are read whatever the tokens.
            moved = row.bytes if each.product and each.product.batch == 1 else int(row.bytes * (1 - share))
            fewer = row._replace(macs=int(row.macs * (1 - share)), bytes=moved)
            saves[each] = 1 - step.modelled(each, fewer) / (step.modelled(each) or 1.0) if each.seconds else 0.0
    yield Finding(
        kind="padding",
        title="Batch the samples by length, or pack them",
        evidence=(
            f"The mask hides {run.padding_tokens:,} of the batch's {run.masked_positions:,} positions, "
            f"{units.share(share, 1)}, and they cost as much as the others."
        ),
        change="DataLoader(dataset, batch_sampler=lengths.argsort().split(size), ...)",
        remark=(
            "Shuffle those batches, and pad each only to its own longest sample. Or pack the samples into one row, as "
            "Transformers' DataCollatorWithFlattening does."
        ),
        numerics="Sorting changes the samples' order, and packing needs attention that keeps them apart.",
        basis="Forward and backward are taken to shrink with the tokens. This is one batch, and others may differ.",
        saves=saves,
    )
