"""The dispatch mode that tallies calls. It records now, and prices later."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor, strided

from flopwatch.capture.attribution.position import Place, Position
from flopwatch.capture.recording import facts
from flopwatch.capture.recording.describe import blurred, call_of, extend_key
from flopwatch.capture.recording.unfused_attention import ATTENTION, PRODUCTS, UnfusedAttention
from flopwatch.report.records import Attention
from flopwatch.rules import table
from flopwatch.rules.call import Call
from flopwatch.torch_internals.dispatch import (
    Mode,
    Operator,
    active_modes,
    fake_mode,
    honour_lazy_values,
    operator_of,
    wraps_other_tensors,
)

Entry = tuple[Place, int]
"""A place, and an index into `Recorder.calls`."""

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_NOT_WORK = ("profiler::", "prim::", "flopwatch::", "aten::sym_", "aten::is_contiguous", "aten::is_strides_like_format")
_MAX_KEYS = 10_000


class _Plan:
    """How one recorder treats one operator."""

    __slots__ = ("find_facts", "is_builtin", "is_product", "is_work", "may_decompose", "operator", "view")

    def __init__(self, operator: Operator, recorder: Recorder) -> None:
        rule = table.find(operator.name)
        self.operator = operator
        self.is_work = not operator.name.startswith(_NOT_WORK)
        self.is_builtin = rule is not None and rule.is_builtin
        self.is_product = operator.name in facts.SPARSE_PRODUCTS
        self.may_decompose = operator.is_composite and self.is_work
        self.find_facts = facts.finder_for(operator, rule, recorder.attention) if self.is_work else None
        if recorder.attention == "masked" and operator.name in PRODUCTS:
            self.find_facts = recorder.unfused_attention.facts_of_product
        if more := recorder.fixed_facts.get(operator.name):
            self.find_facts = facts.combined(self.find_facts, more)
        self.view = recorder.add(Call(operator.name, outputs=())) if rule is not None and rule.is_view else None


class Recorder(Mode):
    """Counts how often each distinct call runs in each place. It keeps no tensor."""

    def __init__(self, position: Position, attention: Attention) -> None:
        super().__init__()
        self.position = position
        self.attention = attention
        self.calls: list[Call] = []
        self.tally: dict[Entry, int] = {}
        self.muted = 0
        self.unfused_attention = UnfusedAttention()
        self.before_write: Callable[[Operator, Args, Kwargs], None] | None = None
        """Told before an operator writes into one of its arguments."""
        self.execute: Callable[[Operator, Args, Kwargs], Any] | None = None
        """Runs each operator in place of `operator.run`."""
        self.decompose: Callable[[Operator, Args, Kwargs], Any] = Operator.run_decomposed
        """Runs a composite operator as its parts, which come back to the recorder."""
        self.after_call: Callable[[Entry, Args, Kwargs, Any], None] | None = None
        """Told of each tallied call, with its arguments and result."""
        self.fixed_facts: dict[str, facts.Finder] = {}
        """More facts, by operator name. Set them before the run."""
        self._plans: dict[int, _Plan] = {}
        self._by_key: dict[Hashable, int] = {}
        self._by_blurred_key: dict[Hashable, int] = {}
        self._fake_mode = fake_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        if types and wraps_other_tensors(types):
            return NotImplemented
        if kwargs is None:
            kwargs = {}
        plan = self._plans.get(id(func))
        if plan is None:
            plan = self._plans[id(func)] = _Plan(operator_of(func), self)
        operator = plan.operator
        if plan.may_decompose and operator.decomposes(args):
            with self, attention_call(args, kwargs) if operator is ATTENTION else nullcontext():
                return self.decompose(operator, args, kwargs)
        if plan.view is None:
            honour_lazy_values()
        if operator.written and self.before_write is not None and not self._is_inferring_shapes():
            self.before_write(operator, args, kwargs)

        result = operator.run(*args, **kwargs) if self.execute is None else self.execute(operator, args, kwargs)

        if self.muted or not plan.is_work or (type(result) is not Tensor and self._is_inferring_shapes()):
            return result
        index = plan.view
        if index is None:
            index = self._index_of(plan, args, kwargs, result)
        entry = (self.position.now(operator.name), index)
        self.tally[entry] = self.tally.get(entry, 0) + 1
        if self.after_call is not None:
            self.after_call(entry, args, kwargs, result)
        return result

    def accept_fake_mode(self) -> None:
        """The fake mode that is active now is the user's, and what runs under it is work."""
        self._fake_mode = fake_mode()

    def add(self, call: Call) -> int:
        self.calls.append(call)
        return len(self.calls) - 1

    def record(self, call: Call) -> None:
        """Tally work that did not come through the dispatcher."""
        if self.muted:
            return
        key = (call.op, call.args, tuple(call.kwargs.items()), tuple(call.facts.items()))
        entry = (self.position.now(), self._merge(key, call))
        self.tally[entry] = self.tally.get(entry, 0) + 1
        if self.after_call is not None:
            self.after_call(entry, (), {}, None)

    def _is_inferring_shapes(self) -> bool:
        """Under a fake mode of its own, as DTensor does on its first call."""
        return fake_mode() not in (None, self._fake_mode)

    def _index_of(self, plan: _Plan, args: Args, kwargs: Kwargs, result: Any) -> int:
        try:
            parts = extend_key([plan], (*args, result))
            if kwargs:
                extend_key(parts, kwargs.items())
            found: facts.Facts = {}
            find_facts = plan.find_facts
            if plan.is_product and args[1].layout is not strided:
                find_facts = facts.sparse_product
            if find_facts is not None:
                with muted():
                    found = find_facts(plan.operator, args, kwargs, result)
                parts += found.items()
            key = tuple(parts)
            index = self._by_key.get(key)
            if index is None:
                call = call_of(plan.operator, args, kwargs, result, found)
                index = self._merge(blurred(plan.operator, call), call) if plan.is_builtin else self.add(call)
                if len(self._by_key) >= _MAX_KEYS and plan.is_builtin:
                    self._by_key.popitem()
                self._by_key[key] = index
            return index
        except Exception as error:  # Counting must never break the user's run.
            reason = f"its arguments could not be read: {error!r}"
            return self._merge((plan, reason), Call(plan.operator.name, facts={"uncounted": reason}))

    def _merge(self, key: Hashable, call: Call) -> int:
        index = self._by_blurred_key.get(key)
        if index is None:
            index = self._by_blurred_key[key] = self.add(call)
        return index


def active_recorders() -> list[Recorder]:
    """The recorders that watch this thread, outermost first."""
    return active_modes(Recorder)


@contextmanager
def muted() -> Iterator[None]:
    """Operators in the block run as usual, and this thread's recorders do not tally them."""
    recorders = active_recorders()
    for recorder in recorders:
        recorder.muted += 1
    try:
        yield
    finally:
        for recorder in recorders:
            recorder.muted -= 1


@contextmanager
def attention_call(args: Args, kwargs: Kwargs) -> Iterator[None]:
    """Tells this thread's recorders that the operators in the block are one scaled_dot_product_attention."""
    with ExitStack() as stack:
        for recorder in active_recorders():
            stack.enter_context(recorder.unfused_attention.during(args, kwargs))
        yield
