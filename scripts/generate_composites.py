"""Writes src/flopwatch/importers/trace/composites.py from the installed torch. Run it after a torch release."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torchgen

TABLE = Path(__file__).parents[1] / "src/flopwatch/importers/trace/composites.py"

# Registered as composites, but they call a library's kernel directly, which leaves no event inside theirs.
COMPUTE_THEMSELVES = ("fbgemm_linear_int8", "fbgemm_linear_fp16")


def derive() -> set[str]:
    """A trace does not name overloads, so all of an operator's must be composite, but for those with `out=`."""
    verdicts = defaultdict(list)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten" or name.startswith(("_test_", *COMPUTE_THEMSELVES)):
            continue
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CompositeImplicitAutograd")
        schema = torch._C._get_schema(f"aten::{name}", overload)
        if is_composite or not any(argument.is_out for argument in schema.arguments):
            verdicts[name].append(is_composite)
    return {name for name, overloads in verdicts.items() if all(overloads)}


def derive_saving() -> tuple[set[str], set[str]]:
    """Operators for which autograd saves arguments, before they run. Those that may also save a result come second."""
    from torchgen.packaged.autograd.load_derivatives import load_derivatives  # It needs PyYAML.

    files = ("autograd/derivatives.yaml", "ATen/native/native_functions.yaml", "ATen/native/tags.yaml")
    derivatives, _ = load_derivatives(*(str(Path(torchgen.__file__).parent / "packaged" / name) for name in files))
    known, only_arguments, results = set(), set(), set()
    for schema, by_dispatch_key in derivatives.items():
        name = str(schema.name.name)
        if (info := by_dispatch_key.get("Default")) is not None and not name.startswith("_test_"):
            known.add(name)
            if _has_tensors(info.all_saved_outputs):
                results.add(name)
            elif _has_tensors(info.all_saved_inputs):
                only_arguments.add(name)
    for names in (only_arguments, results):  # An in-place form without a formula of its own has the plain one's.
        names |= {f"{name}_" for name in names if hasattr(torch.ops.aten, f"{name}_")} - known
    only_arguments -= derive()
    return only_arguments - results, only_arguments & results


def _has_tensors(saved: Iterable[Any]) -> bool:
    return any(re.search(r"at::Tensor(List)?\b", each.nctype.type.cpp_type()) for each in saved)


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def _table(name: str, operators: set[str], comment: str) -> list[str]:
    return [f"# {comment}", f'{name} = """', *textwrap.wrap(" ".join(sorted(operators)), 120), '"""']


def render() -> str:
    saves_arguments, may_save_result = derive_saving()
    lines = [
        '"""What a trace does not tell of aten operators. Written by scripts/generate_composites.py: do not edit."""',
        "",
        f"TORCH_RELEASE = {release()}",
        "",
        *_table("COMPOSITES", derive(), "They only call others."),
        "",
        *_table("SAVE_ARGUMENTS", saves_arguments, "Autograd saves tensors before they run, and none after."),
        "",
        *_table("MAY_SAVE_RESULT", may_save_result, "The same, but another overload saves its result."),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    TABLE.write_text(render(), encoding="utf-8")
