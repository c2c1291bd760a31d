"""Walks a timeline, and gives each call once, with its price, its place and its time.

One piece of work shows at every level of dispatch, as in linear > addmm, and only one level is priced.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from flopwatch.importers.trace.arguments import NO_SHAPES, arguments_of, call_of
from flopwatch.importers.trace.checkpoints import recomputed_children, stopped_operator
from flopwatch.importers.trace.collectives import Collectives, recorded_in
from flopwatch.importers.trace.composites import COMPOSITES
from flopwatch.importers.trace.kernels import Kernel, KernelName
from flopwatch.importers.trace.places import Context, Places
from flopwatch.importers.trace.timeline import (
    BACKWARD_NODE,
    COLLECTIVE,
    COLLECTIVE_CALL,
    COMPILED_GRAPH,
    HANDLERS,
    NONE,
    Event,
    Label,
    Timeline,
)
from flopwatch.report.call import Call, CannotPriceError, Cost, TensorSpec
from flopwatch.report.device_time import COMMUNICATION, COPY
from flopwatch.report.records import HOST_COPY
from flopwatch.rules import table
from flopwatch.rules.table import RULE_RAISED, Charge
from flopwatch.rules.tally import BETWEEN_OPERATORS, Tally

_COMPOSITES = {f"aten::{name}" for name in COMPOSITES.split()}
_COMPOSITES |= {
    f"torchao::{name}"
    for name in ("quantize_affine", "dequantize_affine", "choose_qparams_affine", "choose_scale_float8")
}
_FUSED_LAYERS = {"aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention"}
# A trace does not name their group. The collectives inside the first tell its size; the others copy between ranks.
_CALLS_COLLECTIVES = {"cplib::flex_cp_allgather"}
_GATHERS_AND_MULTIPLIES = {"symm_mem::fused_all_gather_matmul", "symm_mem::fused_all_gather_scaled_matmul"}
_ONLY_PRODUCTS = "its products are counted, but the trace does not record how much it gathers"
_COMPILED = "the trace does not show the kernels that were generated for a CPU"
_TOO_LITTLE = "the trace does not record enough of its arguments"

_WITHOUT_OPERATOR = "a kernel with no operator around it"
_REPLAYED = "replayed by a graph, which records no shapes"


class _DispatchLevels:
    """A result is an index into the tally's calls."""

    def __init__(self, tally: Tally, has_kernels: bool, has_shapes: bool) -> None:
        self._tally = tally
        self._has_kernels = has_kernels
        self._has_shapes = has_shapes
        self._index_of = lru_cache(maxsize=2**15)(self._add)

    def whole_call(self, event: Event, rule: table.Rule, is_redispatched: bool) -> int | None:
        """The call that stands for an event and all inside it. None if the events inside it are to be priced instead.

        `is_redispatched` says that this event, or one around it, repeats the name of its parent.
        """
        label = event.label
        if event.children and _hands_on(event, rule, is_redispatched):
            return None
        if label.call is not None:
            return label.call
        has_lists = b"TensorList" in label.arguments
        index = self._index_of(label, _list_dtype(event) if has_lists else "float32")
        if self._tally.price(index)[0].uncounted:
            return None if _shows_its_work(event) else index
        if not has_lists:
            label.call = index
        return index

    def own_call(self, event: Event) -> int | None:
        """For an event without a whole call: the work that it may have done beside the events inside it."""
        op = event.label.op
        if event.label.name.startswith(COMPILED_GRAPH) and not self._has_kernels:
            return self._tally.index_of(Call("torch.compile::graph", facts={"uncounted": _COMPILED}))
        if op in _GATHERS_AND_MULTIPLIES and not _has_child(event, op, *HANDLERS) and not _has_collective(event):
            return self._tally.index_of(Call(op, facts={"uncounted": _ONLY_PRODUCTS}))
        if not op or event.label.rule is not None:
            return None
        # A GPU's kernels show whether an unknown operator did more than call others. Nothing shows that on a CPU.
        if not event.kernels and (op in _COMPOSITES or event.all_kernels()):
            return None
        if _has_child(event, op, *HANDLERS) or (event.kernels and all(each.is_replayed for each in event.kernels)):
            return None
        return self._index_of(event.label, "float32")

    def _add(self, label: Label, list_dtype: str) -> int:
        call, rule = label.completed or call_of(label.op, label.arguments, list_dtype), label.rule
        if rule is None and not self._has_shapes:
            call = replace(call, facts={"without_rule": f"no rule, and {NO_SHAPES}"})
        index = self._tally.index_of(call)
        reason = self._tally.price(index)[0].uncounted or ""
        if rule is not None and rule.is_builtin and reason.startswith(RULE_RAISED):
            return self._tally.index_of(replace(call, facts={"uncounted": _TOO_LITTLE}))
        return index


def _hands_on(event: Event, rule: table.Rule, is_redispatched: bool) -> bool:
    """Whether an operator that has a rule only passes its work to the events inside it."""
    if event.kernels:
        return False
    for child in event.children:
        # Autocast, a transform or another overload calls the operator again, with the true dtypes and shapes.
        if child.label.name in HANDLERS or (child.label.op == event.label.op and not _is_out_form(child, event)):
            return True
    # Some composites have a kernel of their own for one device or layout. Then nothing inside them computes.
    if rule.is_builtin and event.label.op in _COMPOSITES and _computes_inside(event):
        return True
    # vmap enters each operator twice, the batched ones too. Inside a real kernel it is switched off.
    return is_redispatched and any(map(_is_entered_twice, event.descendants()))


def _shows_its_work(event: Event) -> bool:
    """Whether the events inside an operator make up for arguments that were not recorded.

    On a CPU, a foreach operator calls the plain one on each tensor. The fused layers unpack their nested tensors.
    """
    op = event.label.op
    if op in _FUSED_LAYERS or op in _GATHERS_AND_MULTIPLIES:
        return _computes_inside(event)
    if op in _CALLS_COLLECTIVES:
        return _has_collective(event)
    return not event.kernels and _has_child(event, op.replace("_foreach_", ""))


def _has_collective(event: Event) -> bool:
    return any(inner.label.op.startswith("_c10d_functional::") for inner in event.descendants())


def may_compute(op: str) -> bool:
    """False for an operator that never has FLOPs, whatever its arguments."""
    rule = table.find(op)
    return op not in _COMPOSITES if rule is None else not rule.formula.startswith(("Free", "No FLOPs"))


def _computes_inside(event: Event) -> bool:
    return any(inner.label.op and may_compute(inner.label.op) for inner in event.descendants())


def _is_entered_twice(event: Event) -> bool:
    """Views, and copies of a conjugate, may be so anywhere."""
    label = event.label
    return bool(label.arguments) and label.op != "aten::copy_" and any(child.label == label for child in event.children)


def _is_out_form(inner: Event, outer: Event) -> bool:
    """Many operators allocate their result, and call themselves with it as one more argument."""
    if len(inner.label.arguments) <= len(outer.label.arguments) or _has_child(inner, inner.label.name):
        return False
    own, given = _arguments(inner.label.arguments), _arguments(outer.label.arguments)
    return len(own) > len(given) and isinstance(own[-1], TensorSpec)


def _has_child(event: Event, *names: str) -> bool:
    return any(child.label.name in names for child in event.children)


def _list_dtype(event: Event) -> str:
    """The dtype of the tensors in a list shows in what is done with them."""
    for inner in event.descendants():
        arguments = _arguments(inner.label.arguments)
        if arguments and isinstance(arguments[0], TensorSpec):
            return arguments[0].dtype
    return "float32"


@lru_cache(maxsize=1024)
def _arguments(packed: bytes) -> tuple[object, ...]:
    with suppress(CannotPriceError):
        return arguments_of(packed)
    return ()


class TracedCall(NamedTuple):
    charges: tuple[Charge, ...]
    nanoseconds: int
    """The time of its kernels in a trace that has any, else its time on the CPU."""
    positions: tuple[int | None, ...]
    """Its operator's event, then those of the same name directly around it."""

    @property
    def flops(self) -> int:
        return sum(2 * charge.macs + charge.other_flops for charge in self.charges)

    @property
    def uncounted(self) -> str | None:
        return self.charges[0].uncounted


class TimelineCalls:
    """Counts a timeline into `tally`. With a `window` of time, only the work that the CPU started in it.

    `listener` is given the work of each operator's event.
    """

    def __init__(
        self,
        timeline: Timeline,
        window: tuple[int, int] | None = None,
        listener: Callable[[TracedCall], None] | None = None,
        collectives: Collectives | None = None,
    ) -> None:
        self.places = Places(timeline.has_modules)
        self.tally = Tally()
        self.nanoseconds = 0
        self.tf32: set[str] = set()
        """Where float32 work ran in TF32: "matmul", "convolution"."""
        self._window = window
        self._listener = listener
        self._collectives = collectives
        self._has_kernels = bool(timeline.kernels)
        self._levels = _DispatchLevels(self.tally, self._has_kernels, timeline.has_shapes)
        self._stopped: Event | None = None
        self._sums: dict[tuple[Context, int], list[int]] = {}
        self._host_copy = lru_cache(maxsize=2**12)(self._add_host_copy)
        self._without_operator = lru_cache(maxsize=2**12)(self._add_kernel_call)

    def count(self, roots: Sequence[Event]) -> None:
        """The outermost events, in the order of their starts. They may come in several batches."""
        outside = Context()
        for root in roots:
            self._visit(root, None, outside, (), False)
        for (context, call), (calls, nanoseconds) in self._sums.items():
            entry = (context.module, context.phase), call
            self.tally.add(entry, 0 if call == BETWEEN_OPERATORS else calls, nanoseconds / 1e9)
            self.nanoseconds += nanoseconds
        self._sums.clear()

    def _visit(
        self, event: Event, parent: Event | None, context: Context, outer: tuple[int | None, ...], is_redispatched: bool
    ) -> None:
        label = event.label
        if label.moves_context or event.sequence is not NONE:
            context = self.places.enter(event, context, parent)
        if parent is not None and parent.label.name == label.name:
            positions, is_redispatched = (event.position, *outer), is_redispatched or bool(label.op)
        else:
            positions = (event.position,)
        if event is self._stopped:
            return
        call = None if label.rule is None else self._levels.whole_call(event, label.rule, is_redispatched)
        is_counted = self._window is None or self._window[0] <= event.start < self._window[1]
        if call is not None:
            if is_counted:
                kernels = event.all_kernels() if event.children and self._has_kernels else event.kernels
                self._add(event, call, context, event.end - event.start, kernels, positions)
            return
        if is_counted:
            if label.moves_context:
                self.places.count_call(event, context)
            self._add_own_work(event, context, positions)
        recomputed = 0
        if label.moves_context and context.phase == "backward" and label.name.startswith(BACKWARD_NODE):
            recomputed = recomputed_children(event)
            self._stopped = stopped_operator(event, self._has_kernels) or self._stopped
        for index, child in enumerate(event.children):
            inside = context._replace(phase="recompute") if index < recomputed else context
            self._visit(child, event, inside, positions, is_redispatched)

    def _add_own_work(self, event: Event, context: Context, positions: tuple[int | None, ...]) -> None:
        """What an event does beside the events inside it."""
        call = self._levels.own_call(event)
        if not self._has_kernels:
            own_time = max(event.end - event.start - sum([child.end - child.start for child in event.children]), 0)
            self._add(event, call or BETWEEN_OPERATORS, context, own_time, (), () if call is None else positions)
            return
        kernels = event.kernels
        if call is None and not kernels:
            return
        if call is not None:
            self._add(event, call, context, 0, [kernel for kernel in kernels if not kernel.is_replayed], positions)
        alone = [kernel for kernel in kernels if call is None or kernel.is_replayed]
        # The event describes a collective only if it is about that one, and not a module or a node around many.
        is_collective = event.label.name.startswith((*COLLECTIVE, COLLECTIVE_CALL))
        sending = [kernel for kernel in alone if is_collective and kernel.name.communicates and not kernel.is_replayed]
        others = ([kernel] for kernel in alone if not sending or not kernel.name.communicates or kernel.is_replayed)
        for own in chain([sending] if sending else (), others):
            index = self._without_operator(own[0].name, own[0].copied_bytes, own[0].is_replayed)
            self._add(event if own is sending else None, index, context, 0, own, ())

    def _add(
        self,
        event: Event | None,
        call: int,
        context: Context,
        nanoseconds: int,
        kernels: Sequence[Kernel],
        positions: tuple[int | None, ...],
    ) -> None:
        """`nanoseconds` is its time on the CPU, which counts only in a trace without kernels."""
        if self._has_kernels:
            nanoseconds = 0
        if kernels and kernels[0].name.is_host_copy and all(kernel.name.is_host_copy for kernel in kernels):
            call = self._host_copy(call, sum(kernel.copied_bytes for kernel in kernels))
        charge = self.tally.price(call)[0]
        communicates = charge.communicated_bytes > 0
        for kernel in kernels:
            nanoseconds += kernel.end - kernel.start
            kernel.is_priced = charge.uncounted is None
            communicates = communicates or kernel.name.communicates
            if kernel.name.is_tf32 and charge.macs and charge.dtype == "float32":
                self.tf32.add("convolution" if "conv" in charge.op or "rnn" in charge.op else "matmul")
        if communicates or (context.is_accumulating and charge.op.startswith("c10d::")):
            call = self._add_collectives(event, call, kernels)
            if context.is_accumulating:
                context = Context(phase=context.phase)
        if (sums := self._sums.get((context, call))) is None:
            self._sums[context, call] = [1, nanoseconds]
        else:
            sums[0] += 1
            sums[1] += nanoseconds
        if self._listener is not None and positions:
            self._listener(TracedCall(self.tally.price(call), nanoseconds, positions))

    def _add_collectives(self, event: Event | None, call: int, kernels: Sequence[Kernel]) -> int:
        """Returns the call that stands for the work: one with the payload, if only the events inside record that."""
        charge = self.tally.price(call)[0]
        found = recorded_in(event, [kernel for kernel in kernels if kernel.name.communicates])
        if self._collectives is not None:
            payload = charge.communicated_bytes or None if len(found) == 1 else None
            for each, own in found:
                self._collectives.add(each, own[0].issued, sum(kernel.end - kernel.start for kernel in own), payload)
        only_sends = all(each.name.kind in (COMMUNICATION, COPY) for each in kernels)
        if charge.uncounted and len(found) == 1 and only_sends:
            return self.tally.index_of(found[0][0].call(charge.op))
        return call

    def _add_kernel_call(self, name: KernelName, copied_bytes: int, is_replayed: bool) -> int:
        if name.kind != COPY:
            reason = _REPLAYED if is_replayed else _WITHOUT_OPERATOR
            return self.tally.index_of(Call(name.op, facts={"uncounted": reason}))
        is_within_device = "DtoD" in name.short  # Then its memory is both read and written.
        return self.tally.index_of(Call(name.op, facts={"declared": Cost(bytes=copied_bytes * (1 + is_within_device))}))

    def _add_host_copy(self, call: int, copied_bytes: int) -> int:
        """The device's memory sees one end of such a copy. An operator that may also compute stays as it is."""
        charge, plain = self.tally.price(call)[0], self.tally.calls[call]
        if (
            charge.macs
            or charge.other_flops
            or charge.communicated_bytes
            or (charge.uncounted and may_compute(plain.op))
        ):
            return call
        facts = {"declared": Cost(bytes=copied_bytes or charge.bytes // 2), HOST_COPY: True}
        return self.tally.index_of(replace(plain, facts=facts))
