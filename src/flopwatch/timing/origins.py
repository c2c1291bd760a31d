"""Finds which of the eager step's operators each compiled kernel stands for, and so whose time it is.

Inductor keeps no module names with its code, least of all in its cache. But a graph has the eager step's order, its
buffers are numbered in that order, and a generated kernel's name lists its operators. So library calls are matched to
eager calls with the same shapes, one for one, and a generated kernel gets the operators of its name between those.
"""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from flopwatch.report import paths
from flopwatch.report.call import Call, Shape
from flopwatch.report.records import Place

Order = tuple[int, int]
"""The run of a graph, and a buffer's number in it."""
Signature = tuple[object, ...]

_WITH_BIAS = {"addmm": "mm", "bias_addmm": "mm", "baddbmm": "bmm"}
_PRODUCT_CALL = re.compile("mm|linear|conv")
_TEMPLATE = "_tem_"
_PLAIN_COPY = re.compile(r"_fused_\d+$")
_EAGER_DROPOUT = ("bernoulli", "div", "mul")
_LONGEST_DELAY = 4
"""Elementwise work is done where its result is needed, which may be this many library calls later."""


class Operation(NamedTuple):
    """A call of the eager step."""

    place: Place
    call: Call
    macs: int
    bytes: int
    parts: tuple[tuple[Place, float], ...] = ()
    """Where its time goes, in shares. A fused attention's backward, say, is partly recompute."""

    @property
    def name(self) -> str:
        return self.call.op.rpartition("::")[2].strip("_")


class Launch(NamedTuple):
    name: str
    is_generated: bool
    fills: tuple[Order, ...]
    shapes: tuple[Shape, ...] = ()
    """Of a library call's tensors."""


def origins(launches: Sequence[Launch], operations: Sequence[Operation]) -> list[list[Operation]]:
    """For each launch, the operations that share its time. Both are all that one compiled module did in one phase."""
    return _Matching(launches, operations).found


class _Matching:
    def __init__(self, launches: Sequence[Launch], operations: Sequence[Operation]) -> None:
        self._launches, self._operations = launches, operations
        self._names = [each.name for each in operations]
        self.found: list[list[Operation]] = [[] for _ in launches]
        self._anchors: list[tuple[Order, int]] = []
        """Where a launch is in the graphs, and its one operation in the eager step."""
        self._called: set[int] = set()
        """The operations that a library does, and no fused kernel."""
        self._fused: set[int] = set()
        self._match_shapes()
        self._match_products()
        for number in self._unmatched():
            self.found[number] = self._fused_in(launches[number])

    def _unmatched(self) -> list[int]:
        numbers = (number for number, found in enumerate(self.found) if not found)
        return sorted(numbers, key=lambda number: self._launches[number].fills)

    def _match_shapes(self) -> None:
        eager: dict[Signature, list[int]] = defaultdict(list)
        for index, each in enumerate(self._operations):
            eager[_signature(self._names[index], (tensor.shape for tensor in each.call.input_tensors))].append(index)
        compiled: dict[Signature, list[int]] = defaultdict(list)
        for number in self._unmatched():
            if not (launch := self._launches[number]).is_generated:
                compiled[_signature(launch.name.strip("_"), launch.shapes)].append(number)
        for signature, numbers in compiled.items():
            indices = eager[signature]
            if len(indices) == len(numbers):
                self._pair(numbers, indices)
            else:  # Some were dropped or repeated. Calls of one shape take about the same time, so all share alike.
                self._called.update(indices)
                for number in numbers:
                    self.found[number] = [self._operations[index] for index in indices]
        self._anchors.sort()

    def _match_products(self) -> None:
        """Those whose shapes the compiler has padded or packed, and those that it wrote a kernel for."""
        by_span: dict[range, list[int]] = defaultdict(list)
        for number in self._unmatched():
            launch = self._launches[number]
            if _TEMPLATE in launch.name if launch.is_generated else _PRODUCT_CALL.search(launch.name):
                by_span[self._span(launch.fills[0])].append(number)
        for span, numbers in by_span.items():
            indices = [index for index in span if self._operations[index].macs and index not in self._called]
            if len(indices) == len(numbers):
                self._pair(numbers, indices)
        self._anchors.sort()

    def _pair(self, numbers: list[int], indices: list[int]) -> None:
        self._called.update(indices)
        for number, index in zip(numbers, indices, strict=True):
            self.found[number] = [self._operations[index]]
            self._anchors.append((self._launches[number].fills[0], index))

    def _span(self, order: Order, earlier: int = 0) -> range:
        """The operations between the library calls around this point, or from some calls `earlier` on."""
        before = bisect_left(self._anchors, (order, 0)) - 1 - earlier
        after = bisect_right(self._anchors, (order, len(self._operations)))
        start = self._anchors[before][1] + 1 if before >= 0 else 0
        return range(start, self._anchors[after][1] if after < len(self._anchors) else len(self._operations))

    def _fused_in(self, launch: Launch) -> list[Operation]:
        spans = {self._span(order) for order in launch.fills}
        near = {index for span in spans for index in span} - self._called
        delayed = set(self._span(launch.fills[0], _LONGEST_DELAY)) - self._called - self._fused
        listed = {name for name in {self._names[index] for index in near | delayed} if _lists(launch.name, name)}
        indices = {index for index in near | delayed if self._names[index] in listed}
        if not launch.is_generated and not indices:  # Such as the fused attention that replaces one written out.
            indices = {index for index in near if self._operations[index].macs}
        if not indices:  # It only changes the layout of what a library call takes or gives.
            edges = [edge for span in spans for edge in (span.stop, span.start - 1) if edge in self._called]
            served = (
                edge for edge in edges if _PLAIN_COPY.search(launch.name) or _lists(launch.name, self._names[edge])
            )
            return [self._operations[edge] for edge in served][:1]
        self._fused |= indices
        fused = [self._operations[index] for index in sorted(indices)]
        if not any(each.macs for each in fused):
            return fused
        # Bytes say nothing of how a product and its neighbours share a kernel, nor which of several products it is.
        parent = _common_parent([each.place[0] for each in fused if each.macs])
        product = next(each for each in fused if each.macs)
        place = (parent, product.place[1])
        return [product._replace(place=place, parts=((place, 1.0),))]


def _signature(name: str, shapes: Iterable[Shape]) -> Signature:
    """Inductor may take a bias out of a product, and pass an empty tensor for an argument that was None."""
    matrices = [shape for shape in shapes if len(shape) > 1]
    return (_WITH_BIAS[name], *matrices[-2:]) if name in _WITH_BIAS else (name, *matrices[:2])


def _lists(kernel: str, operator: str) -> bool:
    return f"_{operator}_" in f"_{kernel}_" or (operator in _EAGER_DROPOUT and "dropout" in kernel)


def _common_parent(modules: list[str]) -> str:
    return next(path for path in paths.lineage(modules[0]) if all(paths.is_within(each, path) for each in modules))
