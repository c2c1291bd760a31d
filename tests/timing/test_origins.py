"""Which modules a kernel stands for, in the cases that Inductor makes on a GPU or when it tunes."""

import sys
from types import ModuleType, SimpleNamespace

import torch._inductor.codecache  # Wrappers are looked for only once it is loaded.

from flopwatch.report.call import Call, TensorSpec
from flopwatch.timing.origins import Launch, Operation, origins
from flopwatch.torch_internals.inductor import launching_through

SQUARE, WIDE = ((8, 4), (4, 4)), ((8, 4), (4, 9))


def did(module, op, shapes=()):
    call = Call(f"aten::{op}", tuple(TensorSpec(shape, "float32") for shape in shapes))
    return Operation((module, "forward"), call, macs=int("mm" in op), bytes=1)


def library(name, buffer, shapes=SQUARE):
    return Launch(name, False, ((1, buffer),), shapes)


def kernel(name, buffer):
    return Launch(name, True, ((1, buffer),))


def modules(launches, operations):
    return [[each.place[0] for each in found] for found in origins(launches, operations)]


def test_reordered_calls_go_by_their_buffers():
    eager = [did(name, "mm", SQUARE) for name in "qkv"]

    assert modules([library("mm", 2), library("mm", 0), library("mm", 1)], eager) == [["v"], ["q"], ["k"]]


def test_a_bias_may_leave_its_product_and_an_activation_may_wait():
    eager = [did("gate", "addmm", ((4,), *SQUARE)), did("act", "silu"), did("up", "mm", SQUARE), did("", "mul")]
    launches = [library("mm", 0), library("mm", 1), kernel("triton_poi_fused_addmm_mul_silu_0", 2)]

    assert modules(launches, eager) == [["gate"], ["up"], ["act", ""]]


def test_calls_of_one_shape_share_alike_if_one_was_dropped():
    assert modules([library("mm", 0)], [did("a", "mm", SQUARE), did("b", "mm", SQUARE)]) == [["a", "b"]]


def test_padded_and_generated_products_are_taken_in_order():
    eager = [did("a", "mm", SQUARE), did("b", "mm", WIDE), did("c", "mm", WIDE)]
    launches = [library("mm", 0), kernel("triton_tem_fused_mm_0", 1), library("mm", 2, ((8, 4), (4, 16)))]

    assert modules(launches, eager) == [["a"], ["b"], ["c"]]


def test_merged_products_go_to_their_common_parent():
    eager = [did(f"block.attention.{name}", "mm", SQUARE) for name in "qk"]

    assert modules([library("mm", 0, ((8, 4), (4, 8)))], eager) == [["block.attention"]]


def test_a_change_of_layout_goes_to_the_call_that_needs_it_and_an_unknown_kernel_to_nobody():
    eager = [did("conv", "convolution", SQUARE), did("act", "relu")]
    launches = [kernel("triton_poi_fused_convolution_0", 0), library("convolution", 1), kernel("triton_", 2)]

    assert modules(launches, eager) == [["conv"], ["conv"], []]
    assert modules([kernel("cpp_fused_0", 0), library("convolution", 1)], eager) == [["conv"], ["conv"]]


GPU_WRAPPER = """
triton_poi_fused_relu_0 = async_compile.triton("triton_poi_fused_relu_0", "...")

def partition_0(args):
    buf0, weight = args
    with guard:
        buf1 = 10
        extern_kernels.mm(buf0, weight, out=buf1)
        buf2 = buf1; del buf1  # reuse
        triton_poi_fused_relu_0.run(buf2, buf0, 32, stream=7)
    return (buf2,)

def call(args):
    return partition_0(args)
"""


def test_a_wrapper_in_a_gpu_s_style_tells_of_its_launches(tmp_path, monkeypatch):
    ran, told = [], []
    module = ModuleType("torch._inductor.runtime.compile_tasks.made_up")
    module.__file__ = str(tmp_path / "wrapper.py")
    (tmp_path / "wrapper.py").write_text(GPU_WRAPPER)
    launcher = SimpleNamespace(run=lambda *args, **kwargs: ran.append((args, kwargs)))
    module.async_compile = SimpleNamespace(triton=lambda *_: launcher)
    module.extern_kernels, module.guard = SimpleNamespace(mm=launcher.run), torch.no_grad()
    exec(compile(GPU_WRAPPER, module.__file__, "exec"), vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)

    with launching_through(lambda site, run, *args, **kwargs: (told.append(site), run(*args, **kwargs))[1]):
        assert module.call([1, 2]) == (10,)
    module.call([1, 2])

    assert told == [("mm", False, (1,), True), ("triton_poi_fused_relu_0", True, (2,), False)]
    assert ran == 2 * [((1, 2), {"out": 10}), ((10, 1, 32), {"stream": 7})]
