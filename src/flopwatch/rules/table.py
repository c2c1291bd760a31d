"""The one table of rules, found by an operator's name and schema, and the price that it gives a call."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, TypeVar

from flopwatch.errors import InputError
from flopwatch.report.call import PHASES, Call, CannotPriceError, Cost, Part, Phase, TensorSpec, listing

RuleFunction = Callable[[Call], Cost | Part | Sequence[Cost | Part]]
F = TypeVar("F", bound=RuleFunction)


@dataclass(frozen=True)
class Rule:
    function: RuleFunction
    formula: str = ""
    """The convention in words, for the docs' table."""
    estimate: bool = False
    """The arithmetic beside the MACs is not exact: it depends on values, or a trace shows too little of it."""
    is_view: bool = False
    """The operator neither computes nor moves data, so capture need not record its shapes."""
    is_builtin: bool = False
    op: str = ""
    """The name that it serves. A * stands for any text."""
    arguments: tuple[str, ...] = ()
    """The names that an operator's schema must have."""
    order: tuple[str, ...] = ()
    """The leading arguments' names, for a trace, which records none."""
    is_forward: bool = False
    """The kernel is a forward one, so a backward pass that runs it is recomputing."""

    def serves(self, op: str, names: Sequence[str], length: int | None) -> bool:
        if not fnmatchcase(op, self.op):
            return False
        if names or not self.arguments:
            return set(self.arguments) <= set(names)
        return bool(self.order) and (length is None or len(self.order) <= length)


# By name, with the required arguments in brackets if there are any.
_BUILTIN: dict[str, Rule] = {}
_USERS: dict[str, Rule] = {}
_REASONS: dict[str, str] = {}


def rule(*ops: Any, arguments: str | Sequence[str] = ()) -> Callable[[F], F]:
    """Price operators with the decorated function. An operator is a name such as "mylib::op", or the operator itself.

    A * stands for any text, as in "_mylib_*::op". With `arguments`, the rule serves only operators whose schema has
    arguments of those names. The latest rule for an operator wins, also over a built-in one, so a notebook cell can
    be run again.
    """
    if not ops:
        raise InputError('rule needs an operator, as in @fw.rule("mylib::fused_mlp").')
    names, required = [_name_of(op) for op in ops], _split(arguments)

    def register(function: F) -> F:
        for name in names:
            entry = Rule(function, op=name, arguments=required)
            _USERS.pop(_key(entry), None)
            _USERS[_key(entry)] = entry
        return function

    return register


def builtin(
    *ops: str,
    formula: str,
    estimate: bool = False,
    is_view: bool = False,
    arguments: str = "",
    order: str = "",
    is_forward: bool = False,
) -> Callable[[F], F]:
    """Register one of flopwatch's own rules. A string may hold several names, and a bare name is in `aten`."""

    def register(function: F) -> F:
        for name in " ".join(ops).split():
            op = name if "::" in name else f"aten::{name}"
            entry = Rule(function, formula, estimate, is_view, True, op, _split(arguments), _split(order), is_forward)
            if _BUILTIN.setdefault(_key(entry), entry) is not entry:
                raise RuntimeError(f"{op} has two built-in rules.")
        return function

    return register


def without_rule(*ops: str, reason: str) -> None:
    """Say why operators have no rule. A rule that refused them would hide the operators inside them in a trace."""
    _REASONS.update(dict.fromkeys(" ".join(ops).split(), reason))


def reasons_without_rule() -> dict[str, str]:
    builtin_rules()
    return _REASONS


def find(op: str, names: Sequence[str] = (), length: int | None = None) -> Rule | None:
    """`names` are those in the operator's schema. Without them, the number of arguments tells like names apart."""
    for entry in reversed(_USERS.values()):
        if entry.serves(op, names, length):
            return entry
    if (exact := builtin_rules().get(op)) is not None:
        return exact
    namespace, _, name = op.partition("::")
    for entry in _builtins_by_schema().get(name) or _builtins_by_pattern().get(namespace) or ():
        if entry.serves(op, names, length):
            return entry
    return None


def users_rules() -> list[Rule]:
    """The earliest first."""
    return list(_USERS.values())


def is_forward(call: Call) -> bool:
    entry = find(call.op, call.names, len(call.args))
    return entry is not None and entry.is_forward


@cache
def _builtins_by_schema() -> dict[str, list[Rule]]:
    """By the name without its namespace, those with the most arguments first."""
    found: dict[str, list[Rule]] = {}
    matched = (entry for entry in builtin_rules().values() if entry.arguments or "*" in entry.op)
    for entry in sorted(matched, key=lambda entry: -len(entry.order)):
        found.setdefault(entry.op.partition("::")[2], []).append(entry)
    return found


@cache
def _builtins_by_pattern() -> dict[str, list[Rule]]:
    """Those with a * in the name, by their namespace."""
    found: dict[str, list[Rule]] = {}
    for entry in builtin_rules().values():
        namespace, _, name = entry.op.partition("::")
        if "*" in name:
            found.setdefault(namespace, []).append(entry)
    return found


def _key(entry: Rule) -> str:
    return f"{entry.op}({', '.join(entry.arguments)})" if entry.arguments else entry.op


def _split(names: str | Sequence[str]) -> tuple[str, ...]:
    found = tuple(names.replace(",", " ").split() if isinstance(names, str) else names)
    if not all(isinstance(name, str) and name.isidentifier() for name in found):
        raise InputError(f'arguments takes names from the schema, as in arguments=("q", "k", "v"), not {names!r:.80}.')
    return found


@cache
def builtin_rules() -> dict[str, Rule]:
    """Every module under `families` registers its rules when imported."""
    families = importlib.import_module("flopwatch.rules.families")
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        importlib.import_module(module.name)
    return _BUILTIN


def _name_of(op: Any) -> str:
    # A torch.library.custom_op, an overload packet, an overload, or a Triton kernel.
    name = getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None) or getattr(op, "_name", op)
    if not isinstance(name, str) and type(op).__module__.startswith("triton."):
        while hasattr(op, "fn"):
            op = op.fn
        name = f"triton::{op.__name__}"
    if not isinstance(name, str) or "::" not in name:
        raise InputError(f'{op!r} names no operator. Write it with its namespace, as in @fw.rule("mylib::fused_mlp").')
    return name.partition(".")[0]


NO_RULE = "no rule"
RULE_RAISED = "its rule raised"


class Charge(NamedTuple):
    """One part of one call's price, with every default filled in. `module` is relative to the caller."""

    module: str
    phase: Phase | None
    op: str
    inputs: str
    dtype: str
    calls: int
    """1 for a call's first part and 0 for the rest, so that a fused call counts once."""
    macs: int = 0
    other_flops: int = 0
    bytes: int = 0
    communicated_bytes: int = 0
    uncounted: str | None = None


def price(call: Call) -> tuple[Charge, ...]:
    """What one call costs. It never raises: a call with no rule, or whose rule fails, is uncounted, with the reason."""
    tensors = call.input_tensors
    inputs = listing(tensors)
    tensors += call.output_tensors
    dtype = _working_dtype(tensors)
    parts = parts_or_reason(call)
    if isinstance(parts, str):
        return (Charge("", None, call.op, inputs, dtype, 1, uncounted=parts),)

    stated = any(part.cost.bytes is not None for part in parts)
    default_bytes = 0 if stated else sum(tensor.nbytes for tensor in tensors)
    return tuple(
        Charge(
            part.module,
            part.phase,
            call.op,
            inputs,
            part.dtype or dtype,
            int(index == 0),
            part.cost.macs,
            part.cost.other_flops,
            part.cost.bytes or (default_bytes if index == 0 else 0),
            part.communicated_bytes,
        )
        for index, part in enumerate(parts)
    )


def parts_or_reason(call: Call) -> list[Part] | str:
    """What the call's rule says, or why it has no price."""
    try:
        return _parts(call)
    except Exception as error:
        return str(error) if isinstance(error, CannotPriceError) else f"{RULE_RAISED} {error!r}"


def _parts(call: Call) -> list[Part]:
    """Capture settles some calls itself, and says so in the facts."""
    if "uncounted" in call.facts:
        raise CannotPriceError(call.facts["uncounted"])
    if "declared" in call.facts:
        return [Part(call.facts["declared"])]
    entry = find(call.op, call.names, len(call.args))
    if entry is None:
        raise CannotPriceError(call.facts.get("without_rule") or _REASONS.get(call.op, NO_RULE))
    result = entry.function(replace(call, names=entry.order) if entry.order and not call.names else call)
    results = result if isinstance(result, list | tuple) and result else [result]
    parts = [Part(each) if isinstance(each, Cost) else each for each in results]
    for part in parts:
        if not isinstance(part, Part) or not isinstance(part.cost, Cost):
            raise CannotPriceError(f"its rule returned {result!r}, which is no Cost")
        if part.phase is not None and part.phase not in PHASES:
            raise CannotPriceError(f"its rule named the unknown phase {part.phase!r}")
    return parts  # type: ignore[return-value]


def _working_dtype(tensors: list[TensorSpec]) -> str:
    for tensor in tensors:
        if "float" in tensor.dtype or tensor.is_complex:
            return tensor.dtype
    return tensors[0].dtype if tensors else ""
