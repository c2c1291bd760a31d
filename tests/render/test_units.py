import pytest

from flopwatch.render import units

QUANTITIES = [
    (units.macs, 4_089_184_256, "4.09 GMACs"),
    (units.macs, 0, "0 MACs"),
    (units.flops, 999, "999 FLOPs"),
    (units.flops, 999_499, "999 kFLOPs"),
    (units.flops, 999_500, "1.00 MFLOPs"),
    (units.flops, 99_960, "100 kFLOPs"),
    (units.flops, 38 * 10**24, "38.0 YFLOPs"),
    (units.flops, 2 * 10**28, "20,000 YFLOPs"),
    (units.count, 128, "128"),
    (units.count, 70_553_706_496, "70.6 B"),
    (units.size, 512 * 2**20, "512 MiB"),
    (units.size, 1023 * 2**20, "0.999 GiB"),
    (units.seconds, 0.00123, "1.23 ms"),
    (units.seconds, 0.00099996, "1.00 ms"),
    (units.seconds, 4.5e-6, "4.50 us"),
    (units.seconds, 3600.0, "3,600 s"),
    (units.seconds, 0.0, "0 s"),
    (units.seconds, None, "-"),
    (units.flop_rate, 989e12, "989 TFLOP/s"),
    (units.byte_rate, 3.35e12, "3.35 TB/s"),
]


@pytest.mark.parametrize(("unit", "value", "text"), QUANTITIES)
def test_quantity(unit, value, text):
    assert unit(value) == text


@pytest.mark.parametrize(
    ("part", "whole", "text"),
    [(1, 4, "25.0%"), (4, 4, "100%"), (0, 4, "0.0%"), (1, 10**6, "<0.1%"), (10**6 - 1, 10**6, ">99.9%"), (0, 0, "-")],
)
def test_a_share_is_never_rounded_to_nothing_or_everything(part, whole, text):
    assert units.share(part, whole) == text
