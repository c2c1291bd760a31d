"""Large products with a width that tensor cores cannot load in whole pieces."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from flopwatch.advice.finding import Finding, place_of, time_of
from flopwatch.advice.step import Step
from flopwatch.advice.work import Work
from flopwatch.hardware.rates import KernelModel, rates

_LEAST_WIDTH = 64
"""Below this, padding adds about as much work as it saves."""


def unaligned_shapes(step: Step) -> Iterator[Finding]:
    if (model := step.model) is None or model.gpu is None:
        return
    for widths, work in _sharing_widths(step.work):
        if any(width % model.alignment(each.row) for each in work for width in each.odd_widths):
            yield _padded(step, model, widths, work, "")
        elif "float16" in model.hardware.peak_flops and all(each.row.dtype == "float32" for each in work):
            yield replace(_padded(step, model, widths, work, "float16"), after="matmul-precision")


def _sharing_widths(work: list[Work]) -> list[tuple[set[int], list[Work]]]:
    """A product with two odd widths gains only if both are padded, so they make one change."""
    groups: list[tuple[set[int], list[Work]]] = []
    for each in work:
        if max(each.odd_widths, default=0) >= _LEAST_WIDTH:
            met = [group for group in groups if group[0] & each.odd_widths]
            groups = [group for group in groups if not group[0] & each.odd_widths]
            members = [other for _, others in met for other in others]
            groups.append((each.odd_widths.union(*(widths for widths, _ in met)), [*members, each]))
    return groups


def _padded(step: Step, model: KernelModel, widths: set[int], work: list[Work], dtype: str) -> Finding:
    """With a `dtype`, the gain once the products run in that."""
    saves = {}
    for each in work:
        row = each.row._replace(dtype=dtype or each.row.dtype)
        aligned = model.seconds(row)
        saves[each] = 1 - aligned / (step.modelled(each, row) or 1.0) if dtype else step.share_saved(each, aligned)
    width, *others = sorted(widths, reverse=True)
    also = f" The same goes for {', '.join(f'{other:,}' for other in others)}." if others else ""
    unit = 64 if width >= 16 * 64 else 8
    padded = -(-width // unit) * unit
    heaviest = max(work, key=lambda each: each.seconds)
    _, rows, depth, columns = heaviest.product or (0, 0, 0, 0)
    is_length = all(each.product is not None and each.product.batch > 1 for each in work)
    return Finding(
        kind="unaligned-shape",
        title=f"Pad the size {width:,} to {padded:,}",
        evidence=(
            f"{width:,} is no multiple of 8, which keeps products from the fastest 16-bit kernels. Those that have it, "
            f"such as {rows}x{depth} by {depth}x{columns}, take {time_of(step, work)}.{also}"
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
