"""The precisions that a step can be asked to run in, and whether a device has their dtypes. Needs no torch."""

from __future__ import annotations

from typing import NamedTuple

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.gpus import gpu_of
from flopwatch.report.records import Hardware


class Precision(NamedTuple):
    weights: str
    """The dtype of the weights, and without a master copy of their gradients and the optimizer's state too."""
    words: str
    autocast: str | None = None
    has_master: bool = False
    """Gradients, the optimizer's state and a copy of the weights are float32."""


PRECISIONS = {
    "32-true": Precision("float32", "float32 throughout"),
    "bf16-true": Precision("bfloat16", "bfloat16 throughout"),
    "16-true": Precision("float16", "float16 throughout"),
    "bf16-mixed": Precision("float32", "float32 weights under bfloat16 autocast", autocast="bfloat16"),
    "16-mixed": Precision("float32", "float32 weights under float16 autocast", autocast="float16"),
    "bf16-master": Precision("bfloat16", "bfloat16 weights, float32 gradients and master copy", has_master=True),
}
_AMBIGUOUS = {"bf16": "bf16", "bfloat16": "bf16", "16": "16", "float16": "16"}
_LEAST_CAPABILITY = {"bfloat16": 80, "fp8": 89}


def precision_named(text: object) -> str:
    """The key in `PRECISIONS` for a name as people type it."""
    name = str(text).strip().lower().replace("_", "-")
    name = "32-true" if name in ("32", "fp32", "float32") else name.removeprefix("fp")
    if name in PRECISIONS:
        return name
    if stem := _AMBIGUOUS.get(name):
        meant = (f"{key} ({each.words})" for key, each in PRECISIONS.items() if key.startswith(f"{stem}-"))
        raise InputError(f"The precision {text!r} could mean several. Choose one: {'; '.join(meant)}.")
    hint = did_you_mean(name, PRECISIONS) or f" The names are {', '.join(PRECISIONS)}."
    raise InputError(f"There is no precision {text!r:.80}.{hint}")


def has_dtype(hardware: Hardware, dtype: str) -> bool:
    """False where the GPU whose kernels a run follows has no arithmetic in "bfloat16" or "fp8"."""
    gpu = gpu_of(hardware)
    return gpu is None or gpu.capability >= _LEAST_CAPABILITY.get(dtype, 0)


def unless_it_has(hardware: Hardware, dtype: str) -> str:
    """A sentence to append, where a device lacks a dtype only because the user gave no peak for it."""
    gpu = gpu_of(hardware)
    return f" If it does have {dtype}, give that peak or its architecture." if gpu and gpu.is_assumed else ""


def check_precision(precision: str | None, hardware: Hardware | None) -> None:
    if precision is None or hardware is None:
        return
    weights, _, autocast, _ = PRECISIONS[precision]
    if not has_dtype(hardware, autocast or weights):
        raise InputError(
            f"{hardware.name} has no bfloat16 arithmetic, so it cannot run {precision}. Choose 16-mixed, or a GPU from "
            f"the A100 on.{unless_it_has(hardware, 'bfloat16')}"
        )
