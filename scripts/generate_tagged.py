"""Writes src/flopwatch/rules/families/tagged.py from the tags and schemas of the installed torch.

Run it after a torch release, and read the difference: tags belong to overloads, and some mislead.
"""

from __future__ import annotations

import textwrap
from collections import defaultdict
from pathlib import Path

import torch

TABLE = Path(__file__).parents[1] / "src/flopwatch/rules/families/tagged.py"

# Tagged, but not what the tag says: clone only copies, equal reduces, max and min reduce in all overloads but one,
# and slice_scatter copies its whole input.
MISTAGGED = {"clone", "equal", "max", "min", "slice_scatter"}


def leaf_operators() -> dict[str, list]:
    """The aten overloads that reach a dispatch mode, by operator name. Composites arrive as their parts."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    leaves = defaultdict(list)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or name.startswith(("_test_", "_foobar")):
            continue
        if not has_kernel(qualified, "CompositeImplicitAutograd") or has_kernel(qualified, "CPU"):
            leaves[name].append(getattr(getattr(torch.ops.aten, name), overload or "default"))
    return leaves


def derive() -> dict[str, set[str]]:
    leaves = leaf_operators()

    def tagged(tag: str) -> set[str]:
        return {name for name, ops in leaves.items() if any(tag == each.name for op in ops for each in op.tags)}

    pointwise = tagged("pointwise") - MISTAGGED
    pointwise |= {f"{name}_" for name in pointwise} & leaves.keys()
    return {
        "POINTWISE": pointwise,
        "FOREACH": {f"_foreach_{name}{suffix}" for name in pointwise for suffix in ("", "_")} & leaves.keys(),
        "VIEWS": {name for name, ops in leaves.items() if any(op.is_view for op in ops)} | tagged("inplace_view"),
        "VIEW_COPIES": tagged("view_copy") - MISTAGGED,
    }


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def render() -> str:
    lines = [
        '"""Operator names by torch\'s tags and schemas. Written by scripts/generate_tagged.py: do not edit."""',
        "",
        f"TORCH_RELEASE = {release()}",
    ]
    for family, names in derive().items():
        lines += ["", f'{family} = """', *textwrap.wrap(" ".join(sorted(names)), 120), '"""']
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TABLE.write_text(render(), encoding="utf-8")
