"""Walks a timeline, and gives each call once, with its price, its place and its time.

One piece of work shows at every level of dispatch, as in linear > addmm, and only one level is priced. The module and
the phase of each event are told from the events around it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from flopwatch.importers.trace.arguments import arguments_of, call_of
from flopwatch.importers.trace.checkpoints import recomputed_children, stopped_operator
from flopwatch.importers.trace.composites import COMPOSITES
from flopwatch.importers.trace.timeline import (
    BACKWARD_NODE,
    COMPILED_GRAPH,
    HANDLERS,
    MODULE,
    NONE,
    OPTIMIZER,
    Event,
    Kernel,
    Label,
    Timeline,
    kernel_name,
)
from flopwatch.report import paths
from flopwatch.report.call import Call, CannotPriceError, Cost, Phase, TensorSpec
from flopwatch.report.records import ModuleRecord
from flopwatch.rules import table
from flopwatch.rules.table import RULE_RAISED, Charge
from flopwatch.rules.tally import BETWEEN_OPERATORS, Tally

_SCRIPT_MODULE = re.compile(r"(\w{1,200})\((\w{0,200})\)::")
_REENTRANT_CHECKPOINT = f"{BACKWARD_NODE}CheckpointFunctionBackward"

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

_WITHOUT_OPERATOR = "a GPU kernel with no operator around it"


class Context(NamedTuple):
    module: str = ""
    phase: Phase = "forward"
    called: str | None = None
    """The innermost module that was called from Python. None outside all of them."""


class Places:
    """Takes events in the order in which they started, so that it has seen a forward pass before its backward."""

    def __init__(self, has_modules: bool) -> None:
        self._has_modules = has_modules
        self._path_by_name: dict[str, str] = {}
        self._types: dict[str, str] = {"": ""}
        self._instances: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        # Each thread numbers its nodes from 0, and on a GPU backward has a thread of its own. So phases are kept apart.
        self._owners: dict[Phase, dict[int, str]] = defaultdict(dict)
        self._last_owner = ""

    def enter(self, event: Event, around: Context, parent: Event | None) -> Context:
        name = event.label.name
        if name.startswith(BACKWARD_NODE):
            # Inside the engine's event lies one of the node itself, with the same name.
            return around if parent is not None and parent.label.name == name else self._backward(event, around)
        if name.startswith(MODULE):
            return self._module(name.removeprefix(MODULE), around)
        if name.startswith(OPTIMIZER):
            return Context(around.module, "optimizer")
        context = around
        if event.label.hierarchy:
            context = context._replace(module=self._script_module(event.label.hierarchy, around))
        if event.sequence != NONE:
            if context.phase == "optimizer":  # Autograd is on, so this is the closure.
                context = context._replace(phase="forward")
            if self._has_modules:
                self._owners[context.phase][event.sequence] = context.module
        return context

    def count_call(self, event: Event, context: Context) -> None:
        if context.phase == "forward" and event.label.name.startswith(MODULE):
            self._calls[context.module] += 1

    def records(self) -> list[ModuleRecord]:
        return [ModuleRecord(path, kind, self._calls[path]) for path, kind in self._types.items()]

    def _backward(self, event: Event, around: Context) -> Context:
        # AccumulateGrad has no number. It runs right after the node that made its gradient.
        if event.sequence != NONE:
            phases: list[Phase] = ["recompute", "forward"] if around.phase == "recompute" else ["forward", "backward"]
            owners = (self._owners[phase].get(event.sequence) for phase in phases)
            self._last_owner = next((owner for owner in owners if owner is not None), around.module)
        if around.phase == "forward" and around.called is not None:  # A gradient taken inside a module's forward.
            return around
        return Context(self._last_owner, "recompute" if event.label.name == _REENTRANT_CHECKPOINT else "backward")

    def _module(self, name: str, around: Context) -> Context:
        """A name such as Linear_3 stands for one instance, which keeps the path of its first call.

        Instances are numbered anew in each parent, so that repeated blocks are alike inside, and fold in a report.
        """
        if name not in self._path_by_name:
            kind = name.rpartition("_")[0] or name
            stem = paths.join(around.module, kind.replace(".", "_"))
            path = self._path_by_name[name] = f"{stem}_{self._instances[stem]}"
            self._instances[stem] += 1
            self._types[path] = kind
        path = self._path_by_name[name]
        return Context(path, "recompute" if around.phase in ("backward", "recompute") else "forward", path)

    def _script_module(self, hierarchy: str, around: Context) -> str:
        if around.phase != "forward":
            return around.module
        path = around.called or ""
        for name, kind in _SCRIPT_MODULE.findall(hierarchy)[:100]:
            if name not in ("TOP", "SELF"):
                path = paths.join(path, name)
                self._types.setdefault(path, kind)
        return path


class _DispatchLevels:
    """A result is an index into the tally's calls."""

    def __init__(self, tally: Tally, has_kernels: bool) -> None:
        self._tally = tally
        self._has_kernels = has_kernels
        self._index_of = lru_cache(maxsize=2**15)(self._add)

    def whole_call(self, event: Event, is_redispatched: bool) -> int | None:
        """The call that stands for an event and all inside it. None if the events inside it are to be priced instead.

        `is_redispatched` says that this event, or one around it, repeats the name of its parent.
        """
        op = event.label.op
        rule = table.find(op) if op else None
        if rule is None or (event.children and _hands_on(event, rule, is_redispatched)):
            return None
        index = self._index_of(event.label, _list_dtype(event))
        return None if self._tally.price(index)[0].uncounted and _shows_its_work(event) else index

    def own_call(self, event: Event) -> int | None:
        """For an event without a whole call: the work that it may have done beside the events inside it."""
        op = event.label.op
        if event.label.name.startswith(COMPILED_GRAPH) and not self._has_kernels:
            return self._tally.index_of(Call("torch.compile::graph", facts={"uncounted": _COMPILED}))
        if op in _GATHERS_AND_MULTIPLIES and not _has_child(event, op, *HANDLERS) and not _has_collective(event):
            return self._tally.index_of(Call(op, facts={"uncounted": _ONLY_PRODUCTS}))
        if not op or table.find(op) is not None or _has_child(event, op, *HANDLERS):
            return None
        # A GPU's kernels show whether an unknown operator did more than call others. Nothing shows that on a CPU.
        if not event.kernels and (op in _COMPOSITES or event.all_kernels()):
            return None
        return self._index_of(event.label, "float32")

    def _add(self, label: Label, list_dtype: str) -> int:
        call, rule = call_of(label.op, label.arguments, list_dtype), table.find(label.op)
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
    own, given = _arguments(inner.label), _arguments(outer.label)
    return len(own) > len(given) and isinstance(own[-1], TensorSpec)


def _has_child(event: Event, *names: str) -> bool:
    return any(child.label.name in names for child in event.children)


def _list_dtype(event: Event) -> str:
    """The dtype of the tensors in a list shows in what is done with them."""
    if b"TensorList" in event.label.arguments:
        for inner in event.descendants():
            arguments = _arguments(inner.label)
            if arguments and isinstance(arguments[0], TensorSpec):
                return arguments[0].dtype
    return "float32"


@lru_cache(maxsize=1024)
def _arguments(label: Label) -> tuple[object, ...]:
    with suppress(CannotPriceError):
        return arguments_of(label.arguments)
    return ()


class TracedCall(NamedTuple):
    call: int
    """An index into the tally's calls."""
    charges: tuple[Charge, ...]
    context: Context
    nanoseconds: int
    """The time of its kernels in a trace that has any, else its time on the CPU."""
    kernels: Sequence[Kernel] = ()
    positions: tuple[int, ...] = ()
    """Its operator's event, then those of the same name directly around it. Empty for work without an operator."""

    @property
    def flops(self) -> int:
        return sum(2 * charge.macs + charge.other_flops for charge in self.charges)

    @property
    def uncounted(self) -> str | None:
        return self.charges[0].uncounted


class TimelineCalls:
    """Iterate it once. With a `window` of time, it gives only the work that the CPU started in it."""

    def __init__(self, timeline: Timeline, window: tuple[int, int] | None = None) -> None:
        self.places = Places(timeline.has_modules)
        self._timeline = timeline
        self._window = window
        self._stopped: Event | None = None
        self._has_kernels = bool(timeline.kernels)
        self.tally = Tally()
        """It prices the calls. Counting them is left to whoever iterates."""
        self._levels = _DispatchLevels(self.tally, self._has_kernels)

    def __iter__(self) -> Iterator[TracedCall]:
        for root in self._timeline.roots():
            yield from self._visit(root, None, Context(), (), is_redispatched=False)

    def _visit(
        self, event: Event, parent: Event | None, around: Context, outer: tuple[int, ...], is_redispatched: bool
    ) -> Iterator[TracedCall]:
        context = self.places.enter(event, around, parent)
        is_repeat = parent is not None and parent.label.name == event.label.name
        positions = (event.position, *outer) if is_repeat else (event.position,)
        is_redispatched = is_redispatched or (is_repeat and bool(event.label.op))
        if event is self._stopped:
            return
        call = self._levels.whole_call(event, is_redispatched)
        if self._window is None or self._window[0] <= event.start < self._window[1]:
            self.places.count_call(event, context)
            if call is not None:
                yield self._traced(call, context, event.end - event.start, event.all_kernels(), positions)
            else:
                yield from self._own_work(event, context, positions)
        if call is None:
            is_node = context.phase == "backward" and event.label.name.startswith(BACKWARD_NODE)
            recomputed = recomputed_children(event) if is_node else 0
            if is_node and (stopped := stopped_operator(event, self._has_kernels)) is not None:
                self._stopped = stopped
            for index, child in enumerate(event.children):
                inside = context._replace(phase="recompute") if index < recomputed else context
                yield from self._visit(child, event, inside, positions, is_redispatched)

    def _own_work(self, event: Event, context: Context, positions: tuple[int, ...]) -> Iterator[TracedCall]:
        """What an event does beside the events inside it."""
        own_time = max(event.end - event.start - sum(child.end - child.start for child in event.children), 0)
        if (call := self._levels.own_call(event)) is not None:
            yield self._traced(call, context, own_time, event.kernels, positions)
        elif not self._has_kernels:
            yield self._traced(BETWEEN_OPERATORS, context, own_time, [], ())
        else:
            for kernel in event.kernels:
                yield self._traced(self.tally.index_of(_without_operator(kernel)), context, 0, [kernel], ())

    def _traced(
        self, call: int, context: Context, on_cpu: int, kernels: list[Kernel], positions: tuple[int, ...]
    ) -> TracedCall:
        time = sum(kernel.end - kernel.start for kernel in kernels) if self._has_kernels else on_cpu
        return TracedCall(call, self.tally.price(call), context, time, kernels, positions)


def _without_operator(kernel: Kernel) -> Call:
    if kernel.copied_bytes is None:
        return Call(kernel_name(kernel.name), facts={"uncounted": _WITHOUT_OPERATOR})
    is_within_device = "DtoD" in kernel.name  # Then its memory is both read and written.
    return Call(kernel_name(kernel.name), facts={"declared": Cost(bytes=kernel.copied_bytes * (1 + is_within_device))})
