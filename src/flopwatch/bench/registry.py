"""The decorators of an operator's methods. They mark the method itself, so subclasses inherit and nothing is global."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from flopwatch.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M")

_MARK = "_flopwatch_bench"


@dataclass(frozen=True)
class Backend:
    operator_name: str | None
    func_name: str | None
    baseline: bool
    enabled: bool
    fwd_only: bool
    label: str | None


@dataclass(frozen=True)
class Metric:
    skip_baseline: bool = False
    x_only: bool = False


@dataclass(frozen=True)
class XLabel:
    text: str


def register_benchmark(
    operator_name: str | None = None,
    func_name: str | None = None,
    baseline: bool = False,
    enabled: bool = True,
    fwd_only: bool = False,
    label: str | None = None,
) -> Callable[[F], F]:
    """Marks an implementation: a method that takes one input's arguments, and returns the callable to time.

    Args:
        operator_name: The operator's name, in place of its file's.
        func_name: The name that `--only` takes, in place of the method's.
        baseline: The others are compared with this one, and it is the one that is counted.
        enabled: If false, it runs only where `--only` names it.
        fwd_only: It has no backward pass.
        label: The name in column headers.
    """
    mark = Backend(operator_name, func_name, baseline, enabled, fwd_only, label)
    return _marking(mark, operator_name, "register_benchmark")


def register_metric(skip_baseline: bool = False, x_only: bool = False) -> Callable[[F], F]:
    """Marks a method `(self, fn, example_inputs, metrics)` as a column of its name. `x_only` makes one for the row."""
    return _marking(Metric(skip_baseline, x_only), skip_baseline, "register_metric")


def register_x_val(label: str = "x_val") -> Callable[[F], F]:
    """On `get_x_val`, gives the first column its header."""
    return _marking(XLabel(label), label, "register_x_val")


def marked(operator: type, kind: type[M]) -> dict[str, M]:
    """Marks by method name, in the order of definition. A method that overrides a marked one keeps the mark."""
    return {
        name: mark
        for owner in reversed(operator.__mro__)
        for name, member in vars(owner).items()
        if isinstance(mark := getattr(getattr(member, "__func__", member), _MARK, None), kind)
    }


def _marking(mark: object, first_argument: object, decorator: str) -> Callable[[F], F]:
    if callable(first_argument):
        raise InputError(f"@{decorator} needs its parentheses: write @{decorator}().")

    def decorate(function: F) -> F:
        setattr(getattr(function, "__func__", function), _MARK, mark)
        return function

    return decorate
