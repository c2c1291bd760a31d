"""Writes docs/operators.md from the built-in rules. Run it after adding or changing one."""

from __future__ import annotations

import inspect
import sys
from pathlib import Path

from flopwatch.rules.table import builtin_rules, reasons_without_rule

PAGE = Path(__file__).parents[1] / "docs/operators.md"

# What most models meet comes first. Other families follow by name.
FIRST = (
    "pointwise",
    "reductions_and_sorting",
    "normalization",
    "pooling_and_resampling",
    "losses",
    "indexing",
    "optimizers",
)

INTRODUCTION = """\
# What each operator costs

<!-- Written by scripts/generate_operator_docs.py from the rules. Change a rule, then run that script. -->

These are the {count:,} operators that have a built-in rule. Any other is listed as uncounted, never taken as zero:
[rules.md](rules.md) shows how to price one. [counting.md](counting.md) defines MACs, FLOPs and bytes, and
[zoo.md](zoo.md) says what the rules have been run on.

- A figure is FLOPs unless it says MACs. A MAC is 2 FLOPs.
- *Estimate* marks a formula whose true work depends on the values or on the algorithm that the kernel picks, or of
  which a trace shows too little. A `*` in a name stands for any text.
- Bytes are each input read once and each output written once, unless a row says otherwise.
- A bare name is in `aten`. An in-place form such as `add_` is left out where it shares a row with `add`.
- Composite operators such as `cross_entropy_loss` or `einsum` are not here: they are counted as the operators they run.
- A profiler trace records no outputs and no lists of indices. Where that leaves a size open, as for `nonzero` or
  `index`, a trace's bytes leave that part out.
"""

WITHOUT_RULE = "These are uncounted, with this reason. In a trace, the operators inside them are counted."


def title(module: str) -> str:
    return ": ".join(module.split(".")[3:]).replace("_", " ").capitalize()


def order(module: str) -> tuple[bool, int, str]:
    name = module.rpartition(".")[2]
    return ".contractions." not in module, FIRST.index(name) if name in FIRST else len(FIRST), name


def operator_list(ops: list[str]) -> str:
    """Names in `aten` first, then each other namespace, which is written once."""
    by_namespace: dict[str, list[str]] = {"aten": []}
    for op in sorted(ops, key=lambda op: op.replace("::_", "::")):
        if not (op.endswith("_") and op[:-1] in ops):
            namespace, _, name = op.partition("::")
            by_namespace.setdefault(namespace, []).append(f"`{name}`")
    return "; ".join(
        ("" if namespace == "aten" else f"in `{namespace}`: ") + ", ".join(names)
        for namespace, names in by_namespace.items()
        if names
    )


def sentence(formula: str) -> str:
    """A formula may start with a variable, which keeps its case."""
    first = formula.split()[0].rstrip(":,")
    if first.replace("'", "").isalpha() and len(first) > 1 and first != "log":
        formula = formula[0].upper() + formula[1:]
    return formula.removesuffix(".").replace("|", "\\|") + "."


def render() -> str:
    families: dict[str, dict[str, list[str]]] = {}
    for op, rule in builtin_rules().items():
        cost = ("*Estimate.* " if rule.estimate else "") + sentence(rule.formula)
        families.setdefault(rule.function.__module__, {}).setdefault(cost, []).append(op)

    modules = sorted(families, key=order)
    links = (f"[{title(module)}](#{title(module).lower().replace(':', '').replace(' ', '-')})" for module in modules)
    lines = [INTRODUCTION.format(count=len(builtin_rules())), " · ".join(links)]
    for module in modules:
        lines += ["", f"## {title(module)}", "", inspect.getdoc(sys.modules[module]) or "", ""]
        lines += ["| Operators | Cost |", "| --- | --- |"]
        lines += [f"| {operator_list(ops)} | {cost} |" for cost, ops in families[module].items()]
    by_reason: dict[str, list[str]] = {}
    for op, reason in reasons_without_rule().items():
        by_reason.setdefault(reason, []).append(op)
    lines += ["", "## Without a rule", "", WITHOUT_RULE, "", "| Operators | Reason |", "| --- | --- |"]
    lines += [f"| {operator_list(ops)} | {sentence(reason)} |" for reason, ops in by_reason.items()]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
