"""Small reports whose figures can be checked by hand."""

from flopwatch import Hardware, Report
from flopwatch.report.records import OVERHEAD, Memory, ModuleRecord, Row, Run, Timing

MIB = 2**20
DEVICE = Hardware(name="Toy", peak_flops={"float32": 1e12}, bandwidth=1e11, memory_bytes=1024 * MIB)


def linear(path, macs, seconds, inputs="8x16, 16x32"):
    return Row(path, "forward", "aten::mm", inputs, "float32", macs=macs, bytes=MIB, seconds=seconds)


def timed():
    """`stem` has the most time, `blocks` the most FLOPs, and `head` the most parameters."""
    blocks = [f"blocks.{number}" for number in range(3)]
    return Report(
        rows=(
            Row("stem", "forward", "aten::add", "4096x4096", "float32", other_flops=10**6, bytes=10**8, seconds=0.05),
            *(linear(f"{block}.proj", 10**9, 0.01) for block in blocks),
            linear("head", 10**9, 0.015, "8x32, 32x777"),
            Row("", "forward", OVERHEAD, calls=0, seconds=0.005),
        ),
        modules=(
            ModuleRecord("", "Net"),
            ModuleRecord("stem", "Stem"),
            ModuleRecord("blocks", "ModuleList"),
            *(
                record
                for block in blocks
                for record in (ModuleRecord(block, "Block"), ModuleRecord(f"{block}.proj", "Linear", 1, 1000, 1000))
            ),
            ModuleRecord("head", "Linear", 1, 9000, 9000),
        ),
        run=Run(model="Net", device="cpu"),
        timing=Timing(method="Made up.", repeats=(0.1,)),
        hardware=DEVICE,
    )


def memory():
    return Memory(
        parameters=100 * MIB,
        gradients=100 * MIB,
        activations=200 * MIB,
        by_module={"head": 300 * MIB, "stem": 100 * MIB},
        curve=(("forward", 100 * MIB), ("forward", 300 * MIB), ("backward", 400 * MIB), ("backward", 200 * MIB)),
    )


def flat(names):
    """One layer for each name, each with more work than the one before."""
    return Report(
        rows=tuple(linear(name, 10**6 + number, 0.001 + number * 1e-8) for number, name in enumerate(names)),
        modules=(ModuleRecord("", "Net"), *(ModuleRecord(name, "Linear", 1, 10, 10) for name in names)),
        timing=Timing(method="Made up."),
        hardware=DEVICE,
    )
