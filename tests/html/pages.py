"""Small reports whose figures can be checked by hand."""

from itertools import pairwise

from flopwatch import Hardware, Report
from flopwatch.report.device_time import DeviceTime, Gap, KernelTime, StepTime, Stream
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


def layered(layers=6):
    """Each layer's attention has two products in 3 ms and 5 ms. Only the first layer's `mlp` takes 4 ms, not 1 ms."""
    rows, modules = [], [ModuleRecord("", "Net"), ModuleRecord("layers", "ModuleList")]
    for number in range(layers):
        layer = f"layers.{number}"
        modules += [ModuleRecord(layer, "Block"), ModuleRecord(f"{layer}.attention", "Attention")]
        modules.append(ModuleRecord(f"{layer}.mlp", "Linear", 1, 1000, 1000))
        rows += [
            linear(f"{layer}.attention", 10**9, 0.003, "8x16, 16x32"),
            linear(f"{layer}.attention", 10**9, 0.005, "8x32, 32x64"),
            Row(f"{layer}.attention", "forward", OVERHEAD, calls=0, seconds=0.0001),
            linear(f"{layer}.mlp", 10**8, 0.001 if number else 0.004, "8x32, 32x64"),
        ]
    rows.append(Row("", "forward", "aten::add", "8x64", "float32", other_flops=512, bytes=4096, seconds=0.002))
    return Report(
        rows=tuple(rows),
        modules=tuple(modules),
        run=Run(model="Net", device="cpu"),
        timing=Timing(method="Made up."),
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


def stream(name, events, device="0"):
    """`events` are (start, length, index of the kernel), in nanoseconds."""
    starts, lengths, kernels = zip(*events, strict=True)
    return Stream.of(device, name, [later - start for start, later in pairwise((0, *starts))], lengths, kernels)


def device_time(unit=10**6):
    """Ten units of time. Compute has 0-2 and 8-10, communication 1-4, a copy 3-5, and nothing runs in 5-8."""
    kinds = {"gemm": "matmul", "softmax": "norm", "nccl_sum": "communication", "Memcpy HtoD": "copy"}
    lanes = {"7": [(0, 2, 0), (8, 1, 1), (9, 1, 0)], "20": [(1, 3, 2)], "9": [(3, 2, 3)]}
    second = unit / 1e9
    return DeviceTime(
        span=10 * second,
        busy=7 * second,
        compute=4 * second,
        communication=3 * second,
        exposed_communication=2 * second,
        copies=2 * second,
        steps=(
            StepTime(number=3, span=5 * second),
            StepTime(number=4, start=8 * second, span=2 * second, idle_before=3 * second),
        ),
        idle_by_cause={"loading data": 3 * second},
        gaps=(Gap(start=5 * second, seconds=3 * second, cause="loading data", during="next_batch"),),
        kernels=tuple(KernelTime(name=name, kind=kind, calls=1, seconds=2 * second) for name, kind in kinds.items()),
        streams=tuple(
            stream(name, [(start * unit, length * unit, kernel) for start, length, kernel in events])
            for name, events in lanes.items()
        ),
    )
