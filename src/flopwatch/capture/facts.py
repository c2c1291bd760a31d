"""Reduces the few tensor values that a price depends on to integers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from flopwatch.report.cost import Cost
from flopwatch.report.records import Attention
from flopwatch.rules.table import Rule
from flopwatch.torch_internals.dispatch import Operator

Facts = dict[str, Any]
Finder = Callable[[Operator, tuple[Any, ...], dict[str, Any], Any], Facts]


def finder_for(operator: Operator, rule: Rule | None, attention: Attention) -> Finder | None:
    if rule is None:
        formula = operator.registered_formula()
        return None if formula is None else partial(_apply_formula, formula)
    return None


def _apply_formula(
    formula: Callable[..., int], operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
) -> Facts:
    """torch's formulas count the FLOPs of contractions, two to a multiply-add."""
    try:
        macs, odd = divmod(formula(*args, **kwargs, out_val=result), 2)
        return {"declared": Cost(macs=macs, other_flops=odd)}
    except Exception as error:
        return {"uncounted": f"its registered formula raised {error!r}"}
