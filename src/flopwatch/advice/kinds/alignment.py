"""Large products with a width that tensor cores cannot load in whole pieces."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from flopwatch.advice.finding import Finding, place_of, time_of
from flopwatch.advice.step import Step, Work
from flopwatch.hardware.rates import KernelModel, rates

_LEAST_WIDTH = 64
"""Below this, padding adds about as much work as it saves."""


def unaligned_shapes(step: Step) -> Iterator[Finding]:
    if (model := step.model) is None or model.gpu is None:
        return
    by_width: dict[int, list[Work]] = defaultdict(list)
    for each in step.work:
        if (width := max(each.odd_widths, default=0)) >= _LEAST_WIDTH:
            by_width[width].append(each)
    for width, work in by_width.items():
        if any(width % model.alignment(each.row) for each in work):
            yield _padded(step, model, width, work, "")
        elif "float16" in model.hardware.peak_flops and all(each.row.dtype == "float32" for each in work):
            yield replace(_padded(step, model, width, work, "float16"), after="matmul-precision")


def _padded(step: Step, model: KernelModel, width: int, work: list[Work], dtype: str) -> Finding:
    """With a `dtype`, the gain once the products run in that."""
    saves = {}
    for each in work:
        row = each.row._replace(dtype=dtype or each.row.dtype)
        aligned = model.seconds(row)
        saves[each] = 1 - aligned / (step.modelled(each, row) or 1.0) if dtype else step.share_saved(each, aligned)
    unit = 64 if width >= 16 * 64 else 8
    padded = -(-width // unit) * unit
    heaviest = max(work, key=lambda each: each.seconds)
    is_length = all(each.product is not None and each.product.batch > 1 for each in work)
    return Finding(
        kind="unaligned-shape",
        title=f"Pad the size {width:,} to {padded:,}",
        evidence=(
            f"{width:,} is no multiple of 8, which keeps products from the fastest 16-bit kernels. Those that have it, "
            f"such as {heaviest.row.inputs}, take {time_of(step, work)}."
        ),
        change=f"F.pad(x, (0, 0, 0, {padded - width}))" if is_length else f"size = -(-size // {unit}) * {unit}",
        remark=(
            "Mask the added positions, or choose another size."
            if is_length
            else f"For a Transformers vocabulary: model.resize_token_embeddings({padded})."
            if width > 10_000
            else ""
        ),
        numerics="It changes results unless the added entries are zero or masked.",
        basis=f"An unaligned product is taken to run at {rates().unaligned_share:.0%} of an aligned one's rate.",
        modules=place_of({each: each.seconds for each in work}),
        op=heaviest.row.op,
        saves=saves,
    )
