"""A report's rows, with those of like layers as one. All that follows is then as quick for 80 layers as for one."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile

from flopwatch.hardware.rates import Product, product_of
from flopwatch.report import paths
from flopwatch.report.call import TensorSpec
from flopwatch.report.device_time import DeviceTime
from flopwatch.report.records import HOST_COPY, NUMPY_READ, TOLIST_READ, Row
from flopwatch.report.report import Report

ITEM = "aten::_local_scalar_dense"
FUSED_PASSES = {"forward": 1.5, "recompute": 1.5, "backward": 2.0}
"""A fused run's traffic, in that of its largest operator: it has more inputs, and saves or reads more for backward."""
_SIZED_BY_VALUES = re.compile("aten::(nonzero|masked_select|equal|bincount|_?unique.*)")


@dataclass(eq=False)
class Work:
    """One operator with one set of shapes, in one phase of like layers."""

    pattern: str
    """What their paths share."""
    rows: list[Row]
    follows_a_product: bool = False
    """One ran since the work before it, though it may be a part of earlier work."""
    seconds: float = 0.0
    odd_widths: set[int] = field(default_factory=set)
    """Those of a product that are no multiple of 8."""
    is_update: bool = False
    """It is the optimizer's. Without one, it follows backward outside any module, as an update by hand does."""
    reads_a_value: bool = False
    """On a GPU the host would wait for its result, or for the size of it."""

    @cached_property
    def row(self) -> Row:
        """The rows added up."""
        _, _, _, _, _, calls, macs, other_flops, moved, sent, *_ = zip(*self.rows, strict=True)
        sums = (sum(calls), sum(macs), sum(other_flops), sum(moved), sum(sent))
        return Row(*self.rows[0][:5], *sums, *self.rows[0][10:])

    @cached_property
    def product(self) -> Product | None:
        return product_of(self.row)

    @cached_property
    def tensors(self) -> list[TensorSpec]:
        """Those that one call takes and, where that is known, returns."""
        call = self.row.call
        return [] if call is None else call.input_tensors + call.output_tensors

    @property
    def runs_a_kernel(self) -> bool:
        return bool(self.row.calls and (self.row.bytes or self.row.flops or self.row.uncounted))


def work_of(report: Report) -> tuple[list[Work], list[tuple[Work, Row]]]:
    """The work in the order in which it first ran, and each row with the work that it is a part of."""
    patterns = {module: paths.pattern_of(module) for module in {row.module for row in report.rows}}
    groups: dict[tuple[object, ...], Work] = {}
    order, met_product = [], False
    for row in report.rows:
        if row.inputs or row.seconds or row.bytes or row.uncounted or row.op in (TOLIST_READ, NUMPY_READ):
            key = (patterns[row.module], row[1:5], row.uncounted)
            if (each := groups.get(key)) is None:
                each = groups[key] = Work(patterns[row.module], [], met_product)
                met_product &= not row.bytes
            each.rows.append(row)
            order.append((each, row))
            if row.macs:
                met_product = True
    work = list(groups.values())
    _mark_odd_widths(work)
    _mark_updates(work)
    if report.device_time is None:
        _mark_reads(work, report.run.device)
    else:
        _mark_traced_reads(work, report.device_time)
    return work, order


def neighbours(work: list[Work], can_fuse: Callable[[Work], bool]) -> list[list[Work]]:
    """The stretches of kernels that could be made into one."""
    runs: list[list[Work]] = [[]]
    for each in work:
        if not each.runs_a_kernel:
            continue
        joins = not each.is_update and can_fuse(each)
        if runs[-1] and (not joins or each.follows_a_product or each.row.phase != runs[-1][0].row.phase):
            runs.append([])
        if joins:
            runs[-1].append(each)
    return [run for run in runs if run]


def _mark_odd_widths(work: list[Work]) -> None:
    """A forward product's depth and columns lie side by side in memory, and its rows do not. Backward turns them."""
    widths: dict[str, set[int]] = {}
    for each in work:
        if (product := each.product) is not None:
            known = widths.setdefault(each.pattern, set())
            if each.row.phase == "forward":
                each.odd_widths = {width for width in product[2:] if width % 8}
                known |= each.odd_widths
            else:
                each.odd_widths = known.intersection(product[1:])


def _mark_updates(work: list[Work]) -> None:
    is_after_backward, has_optimizer = False, any(each.row.phase == "optimizer" for each in work)
    for each in work:
        row = each.row
        if row.macs:
            is_after_backward = row.phase in ("backward", "recompute") and not has_optimizer
        is_by_hand = is_after_backward and row.phase == "forward" and not row.module and each.runs_a_kernel
        each.is_update = row.phase == "optimizer" or is_by_hand


def _mark_reads(work: list[Work], device: str) -> None:
    """An optimizer's counters are on the host, and so is a batch that is being loaded."""
    has_begun, on_host = False, False
    for each in work:
        row = each.row
        has_begun |= bool(row.macs)
        if row.phase == "optimizer" or not (has_begun or row.module):
            continue
        is_copy = device not in ("", "cpu") and _copies_to_host(each)
        is_in_python = row.op in (TOLIST_READ, NUMPY_READ) and device in ("", "cpu", "meta")
        each.reads_a_value = not on_host and (is_copy or is_in_python or _waits(each))
        # A lone number that is made from nothing, as for dropping a layer at random, is taken to be the host's.
        is_lone = bool(each.tensors) and all(tensor.numel == 1 for tensor in each.tensors)
        on_host = is_copy or (is_lone and (on_host or not row.inputs) and row.op != ITEM)


def _mark_traced_reads(work: list[Work], device: DeviceTime) -> None:
    """A read of the host's own memory starts nothing on the device. A row does not tell which way a copy went."""
    for each in work:
        each.reads_a_value = _waits(each) and any(row.seconds for row in each.rows)
    later = dropwhile(lambda each: not each.row.macs, work)
    copies = [each for each in later if each.row.call and HOST_COPY in each.row.call.facts and not each.reads_a_value]
    returning = sum(each.calls for each in device.kernels if "DtoH" in each.name)
    returning -= sum(each.row.calls for each in work if each.reads_a_value)
    for each in copies if 2 * returning >= sum(each.row.calls for each in copies) else ():
        each.reads_a_value = True


def _waits(work: Work) -> bool:
    if work.row.op == "aten::index" and work.row.call is not None:
        return any(index.dtype == "bool" for index in work.row.call.input_tensors[1:])
    return work.row.op == ITEM or bool(_SIZED_BY_VALUES.fullmatch(work.row.op))


def _copies_to_host(work: Work) -> bool:
    call = work.row.call
    return call is not None and call.op == "aten::_to_copy" and call.kwargs.get("device") == "cpu"
