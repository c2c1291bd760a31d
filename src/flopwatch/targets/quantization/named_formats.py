"""The formats of `--quantize`."""

from __future__ import annotations

import re
from functools import partial

import torch

from flopwatch.errors import InputError, did_you_mean
from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.precisions import has_dtype, unless_it_has
from flopwatch.report.records import Hardware
from flopwatch.targets.quantization.bitsandbytes_layers import Bitsandbytes
from flopwatch.targets.quantization.packings import Blocks, Float8, Int4
from flopwatch.targets.quantization.plan import Matrix, Plan, UnfitError
from flopwatch.targets.quantization.weights import Packing

NAMES = ("nf4", "int8", "int4", "fp8", "none")
_BY_BITS = {"4": "nf4, as QLoRA does, or int4", "8": "int8 or fp8"}
_GROUPS = (128, 64, 32)
_TILE = 16


def check_format(name: object, hardware: Hardware | None) -> None:
    if name not in NAMES:
        bits = re.search("[48]", str(name))
        hint = f" For {bits[0]} bits, choose {_BY_BITS[bits[0]]}." if bits else did_you_mean(str(name), NAMES)
        raise InputError(f"--quantize has no format {name!r:.80}.{hint} The formats are {', '.join(NAMES)}.")
    if hardware is None:
        return
    if name == "fp8" and not has_dtype(hardware, "fp8"):
        raise InputError(
            f"{hardware.name} has no fp8 arithmetic, so it cannot run --quantize fp8. Choose int8, or a GPU from the "
            f"RTX 4090 and the H100 on.{unless_it_has(hardware, 'fp8')}"
        )
    if name == "int4" and not has_dtype(hardware, "bfloat16"):
        raise InputError(
            f"{hardware.name} has no bfloat16 arithmetic, which the kernel of --quantize int4 needs. Choose nf4, or a "
            f"GPU from the A100 on.{unless_it_has(hardware, 'bfloat16')}"
        )


def named_plan(name: str, followed: Hardware | None) -> Plan:
    """`followed` is the device of a weight-free run."""
    if name == "fp8":
        return Plan("fp8 weights and matmuls", _fp8)
    if name == "int4":
        return Plan("int4 weights", partial(_int4, followed is not None and gpu_of(followed) is not None))
    form = Bitsandbytes(name)
    return Plan(form.words, lambda matrix: None if matrix.kind == "head" else form)


def _fp8(matrix: Matrix) -> Packing | None:
    if matrix.kind == "head":
        return None
    if any(size % _TILE for size in matrix.weight.shape[-2:]):
        raise UnfitError(f"fp8 needs sizes that are multiples of {_TILE}")
    return Float8()


def _int4(follows_gpu: bool, matrix: Matrix) -> Packing | None:
    if matrix.kind == "head":
        return None
    weight = matrix.weight
    outputs, inputs = (weight.mT if matrix.is_turned else weight).shape[-2:]
    group = next((size for size in _GROUPS if inputs % size == 0), None)
    if group is None or outputs % _TILE:
        raise UnfitError(f"int4 needs inputs in multiples of {_GROUPS[-1]} and outputs in multiples of {_TILE}")
    if matrix.kind == "experts":  # torch has no kernel for a stack of them.
        return Blocks(bits=4, block=(1, group), scale_dtype=torch.bfloat16, zero_bits=16)
    return Int4(group, follows_gpu or weight.is_cuda)
