"""Calls as a trace gives them: by position, with no outputs."""

from flopwatch.report.call import Call, TensorSpec
from flopwatch.rules.table import price


def _maker(dtype):
    return lambda *shape: TensorSpec(shape, dtype)


bf16, f32, fp8, i8, u8, i32, i64 = map(
    _maker, ("bfloat16", "float32", "float8_e4m3fn", "int8", "uint8", "int32", "int64")
)


def charged(op, *args, outputs=None):
    (charge,) = price(Call(op, args, outputs=outputs))
    return charge


def figures(op, *args, outputs=None):
    """MACs, other FLOPs and bytes."""
    charge = charged(op, *args, outputs=outputs)
    assert charge.uncounted is None
    return charge.macs, charge.other_flops, charge.bytes
