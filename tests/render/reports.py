"""Hand-built reports, with figures that a reader can check."""

from flopwatch.report.records import OVERHEAD, Hardware, Memory, ModuleRecord, Row, Run, Timing
from flopwatch.report.report import Report

AWKWARD_NAMES = [
    "=1+1",
    "</script><b>",
    "[bold red]x[/]",
    "a|b`c`",
    "\x1b[2Jwipe",
    "two\nlines",
    "$x$",
    "模型",
    "*_a_*",
]


def stack(layers=4, width=1000):
    """An embedding, equal blocks of two matmuls and a residual add, and a head tied to the embedding."""
    square = width * width
    modules = [
        ModuleRecord("", "Stack", 1),
        ModuleRecord("embed", "Embedding", 1, square, square),
        ModuleRecord("layers", "ModuleList"),
    ]
    rows = [Row("embed", "forward", "aten::embedding", bytes=8 * width)]
    for index in range(layers):
        block = f"layers.{index}"
        modules.append(ModuleRecord(block, "Block", 1))
        rows.append(Row(block, "forward", "aten::add", dtype="float32", other_flops=width, bytes=12 * width))
        for name in ("up", "down"):
            modules.append(ModuleRecord(f"{block}.{name}", "Linear", 1, square, square))
            rows.append(Row(f"{block}.{name}", "forward", "aten::mm", dtype="float32", macs=square, bytes=4 * square))
    modules.append(ModuleRecord("head", "Linear", 1, tied_params=square))
    rows.append(Row("head", "forward", "aten::mm", dtype="float32", macs=square, bytes=4 * square))
    return Report(rows=tuple(rows), modules=tuple(modules), run=Run(model="Stack", inputs="1x1 int64", mode="eval"))


def flat(macs_by_name, **fields):
    """A root whose children each have one matmul and one parameter."""
    modules = (ModuleRecord("", "Net", 1), *(ModuleRecord(name, "Linear", 1, 1, 1) for name in macs_by_name))
    rows = tuple(Row(name, "forward", "aten::mm", macs=macs) for name, macs in macs_by_name.items())
    return Report(rows=rows, modules=modules, **fields)


def everything():
    """A training step of half a second, with every field of every record in use."""
    giga = 10**9
    return Report(
        modules=(
            ModuleRecord("", "Net", 1),
            ModuleRecord("embed", "Embedding", 1, 1000),
            ModuleRecord("block", "Block", 1),
            ModuleRecord("block.experts", "Experts", 1, 8000, 8000, active_params=2000),
            ModuleRecord("head", "Linear", 1, tied_params=1000),
        ),
        rows=(
            Row("embed", "forward", "aten::embedding", "100x10, 2x8", "bfloat16", bytes=768, seconds=0.005),
            Row("block", "forward", "mylib::scan", "2x8x10", "bfloat16", 3, uncounted="no rule", seconds=0.02),
            Row("block", "forward", OVERHEAD, calls=0, seconds=0.025),
            Row(
                "block.experts", "forward", "aten::mm", "16x10, 10x800", "bfloat16", 2, 10 * giga, 0, giga, seconds=0.1
            ),
            Row("head", "forward", "aten::addmm", "16x10, 10x100", "bfloat16", 1, giga, 1600, 5000, seconds=0.04),
            Row("block.experts", "recompute", "aten::relu", "16x800", "bfloat16", 1, 0, 12800, 51200, seconds=0.002),
            Row(
                "block.experts", "backward", "aten::mm", "800x16, 16x10", "bfloat16", 4, 20 * giga, 0, giga, seconds=0.3
            ),
            Row("", "backward", "c10d::allreduce_", "8000", "bfloat16", 2, communicated_bytes=16000, seconds=0.005),
            Row("", "optimizer", "aten::_foreach_add_", "8000", "bfloat16", 1, 0, 16000, 48000, seconds=0.003),
        ),
        run=Run(
            model="Net",
            inputs="2x8 int64",
            mode="train",
            device="cuda:0",
            attention="masked",
            weight_free=True,
            tf32=("convolution",),
            samples=2,
            tokens=16,
            cache_bytes=512 * 2**20,
            notes=("Routing is taken to be balanced.",),
            torch_version="2.8.0",
        ),
        timing=Timing(method="Device events around each operator.", repeats=(0.49, 0.5, 0.53)),
        memory=Memory(
            parameters=2**30,
            gradients=2**30,
            optimizer_state=2 * 2**30,
            activations=3 * 2**30,
            other=2**30,
            by_module={"embed": 2**30, "block.experts": 6 * 2**30, "": 2**30},
            curve=(("forward", 3 * 2**30), ("backward", 8 * 2**30), ("optimizer", 5 * 2**30)),
        ),
        hardware=Hardware(
            name="Test card",
            peak_flops={"bfloat16": 1e12, "float32": 1e11},
            bandwidth=1e11,
            memory_bytes=16 * 2**30,
            origin="measured",
            source="a test",
        ),
    )
