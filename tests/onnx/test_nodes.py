"""Single operators, subgraphs and functions."""

from contextlib import nullcontext

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import flopwatch as fw
from flopwatch.compat.thop.onnx_profile import OnnxProfile
from flopwatch.rules import table
from tests.onnx.graphs import BOOL, FLOAT, INT64, RUNTIME, graph, model, node, save

BYTES = np.ones((8, 6), "uint8")
SCALE = np.float32(0.5)


def runtime(op, inputs, outputs="y", **attributes):
    return node(op, inputs, outputs, domain=RUNTIME, **attributes)


def grouped(**more):
    return runtime("GroupQueryAttention", "q k v pk pv used total", "y a b", num_heads=4, kv_num_heads=2, **more)


GROUPED = {"q": [1, 1, 64], "k": [1, 1, 32], "v": [1, 1, 32], "pk": [1, 2, 20, 16], "pv": [1, 2, 20, 16]}
USED = {"used": np.array([9], "int32"), "total": np.int32(10)}
CROSS = {"q": [2, 5, 16], "k": [2, 7, 16], "v": [2, 7, 24]}
CASES = {
    "gemm": (node("Gemm", "x w b", transA=1, transB=1), {"x": [8, 3]}, {"w": [5, 8], "b": [5]}, 3 * 8 * 5),
    "broadcast": (node("MatMul", "x w"), {"x": [2, 1, 3, 8], "w": [4, 8, 5]}, {}, 2 * 4 * 3 * 8 * 5),
    "same padding": (
        node("Conv", "x w", auto_pad="SAME_UPPER", strides=[2]),
        {"x": [1, 4, 9]},
        {"w": [6, 4, 3]},
        5 * 72,
    ),
    "transposed": (node("ConvTranspose", "x w", strides=[2], group=2), {"x": [1, 4, 9]}, {"w": [4, 3, 5]}, 9 * 60),
    "gru": (node("GRU", "x w r", hidden_size=4), {"x": [7, 2, 3]}, {"w": [1, 12, 3], "r": [1, 12, 4]}, 14 * 12 * 7),
    "rnn": (node("RNN", "x w r", hidden_size=4), {"x": [7, 2, 3]}, {"w": [1, 4, 3], "r": [1, 4, 4]}, 14 * 4 * 7),
    "attention": (node("Attention", "q k v", q_num_heads=4, kv_num_heads=4), CROSS, {}, 2 * 5 * 7 * (16 + 24)),
    "attention with a cache": (
        node("Attention", "q k k _ past past", "y a b"),
        {"q": [1, 4, 2, 8], "k": [1, 2, 2, 8], "past": [1, 2, 9, 8]},
        {},
        4 * 2 * 11 * 16,
    ),
    "multi-head": (runtime("MultiHeadAttention", "q k v", num_heads=4), CROSS, {}, 2 * 5 * 7 * (16 + 24)),
    "multi-head with a bias": (runtime("MultiHeadAttention", "q k v b", num_heads=4), CROSS, {"b": [56]}, 70 * 40),
    "grouped, in a longer buffer": (grouped(), GROUPED, USED, 4 * 10 * 32),
    "projected": (
        runtime("Attention", "x w b", num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
        {"x": [2, 5, 6]},
        {"w": [6, 20], "b": [20]},
        10 * 6 * 20 + 2 * 25 * 12,
    ),
    "fused product": (runtime("FusedMatMul", "x w", transB=1, alpha=0.5), {"x": [2, 3, 8], "w": [2, 5, 8]}, {}, 240),
    "fused convolution": (
        runtime("FusedConv", "x w", activation="Relu"),
        {"x": [1, 2, 5, 5]},
        {"w": [4, 2, 3, 3]},
        648,
    ),
    "dynamic product": (runtime("DynamicQuantizeMatMul", "x w s"), {"x": [3, 8]}, {"w": BYTES, "s": SCALE}, 144),
    "integers to floats": (
        runtime("MatMulIntegerToFloat", "x w s s"),
        {"x": (onnx.TensorProto.UINT8, [3, 8])},
        {"w": BYTES, "s": SCALE},
        144,
    ),
    "rotary": (
        runtime("RotaryEmbedding", "x at cos cos"),
        {"x": [1, 3, 16]},
        {"at": np.array([0]), "cos": [8, 4]},
        0,
    ),
}


@pytest.mark.parametrize(("operator", "inputs", "weights", "macs"), CASES.values(), ids=CASES)
def test_macs_by_arithmetic_and_the_result_by_the_runtime(operator, inputs, weights, macs):
    path = save([operator], inputs, weights, opset=23)
    session = onnxruntime.InferenceSession(path)
    dtypes = {"tensor(float)": "float32", "tensor(uint8)": "uint8"}
    (result,) = session.run(
        ["y"], {each.name: np.zeros(each.shape, dtypes[each.type]) for each in session.get_inputs()}
    )

    report = fw.read_onnx(path, strict=True)

    assert report.macs == macs
    assert report.modules[0].output_shapes == (result.shape,)


@pytest.mark.parametrize(
    ("equation", "shapes", "macs"),
    [
        ("bhqd,bhkd->bhqk", [[2, 3, 5, 4], [2, 3, 7, 4]], 2 * 3 * 5 * 7 * 4),
        ("...ij, ...jk", [[2, 6, 3, 4], [1, 6, 4, 5]], 2 * 6 * 3 * 4 * 5),
        ("i,j->ij", [[3], [4]], 0),
        ("ijx,jk->ik", [[3, 4, 9], [4, 5]], 3 * 4 * 5),
        ("ij,jk,kl->il", [[2, 3], [3, 4], [4, 5]], 2 * 3 * 4 + 2 * 4 * 5),
    ],
)
def test_einsum(equation, shapes, macs):
    inputs = dict(zip("abc", shapes, strict=False))

    assert fw.read_onnx(save([node("Einsum", " ".join(inputs), equation=equation)], inputs), strict=True).macs == macs


F = torch.nn.functional


@pytest.mark.parametrize(
    ("operator", "weights", "function"),
    [
        (node("Softmax", "x"), {}, lambda x: x.softmax(-1)),
        (node("Gelu", "x"), {}, F.gelu),
        (node("MaxPool", "x", kernel_shape=[3, 3], strides=[2, 2]), {}, lambda x: F.max_pool2d(x, 3, 2)),
        (node("LayerNormalization", "x w w"), {"w": [9]}, lambda x: F.layer_norm(x, (9,), x[0, 0, 0], x[0, 0, 0])),
        (node("BatchNormalization", "x w w w w"), {"w": [4]}, lambda x: F.batch_norm(x, *[x[0, :, 0, 0]] * 4)),
        (node("InstanceNormalization", "x w w"), {"w": [4]}, lambda x: F.group_norm(x, 4, *[x[0, :, 0, 0]] * 2)),
        (
            node("Resize", "x _ by", mode="linear"),
            {"by": np.array([1, 1, 2, 2], "float32")},
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
        ),
        (node("LRN", "x", size=3), {}, lambda x: F.local_response_norm(x, 3)),
        (
            node("Dropout", "x p on"),
            {"p": SCALE, "on": True},
            lambda x: torch.ops.aten.native_dropout(x, 0.5, True),
        ),
        (node("TopK", "x k", "y at"), {"k": np.array([3])}, lambda x: x.topk(3)),
    ],
    ids=lambda each: getattr(each, "op_type", ""),
)
def test_other_arithmetic_follows_the_conventions_of_a_live_run(operator, weights, function):
    report = fw.read_onnx(save([operator], {"x": [2, 4, 9, 9]}, weights), strict=True)

    assert report.flops == fw.count(function, torch.rand(2, 4, 9, 9)).flops > 0


def test_masked_attention_follows_causal_flags_and_windows():
    causal = save([node("Attention", "q q q", is_causal=1)], {"q": [1, 2, 6, 8]}, opset=23)
    window = save([grouped(local_window_size=4)], GROUPED, USED, path="window.onnx")

    assert fw.read_onnx(causal).macs == 2 * 36 * 16
    assert fw.read_onnx(causal, attention="masked").macs == 2 * 21 * 16
    assert fw.read_onnx(window, attention="masked").macs == 4 * 4 * 32


def unknown_between_products():
    nodes = [node("MatMul", "x w", "a"), node("Magic", "a", "b", domain="mine", rounds=3), node("MatMul", "b w")]
    return model(nodes, {"x": ["batch", 8]}, {"w": [8, 8]})


def test_an_unknown_node_is_uncounted_and_so_is_what_loses_its_shape():
    onnx.save(unknown_between_products(), "model.onnx")

    with pytest.warns(fw.UncountedWarning, match=r"mine::Magic \(no rule\); onnx::MatMul \(a shape depends"):
        report = fw.read_onnx("model.onnx")

    assert report.macs == 64
    assert any("lower bound" in note for note in report.run.notes)
    with pytest.raises(fw.UncountedError):
        fw.read_onnx("model.onnx", strict=True)


@pytest.mark.parametrize(("stated", "products"), [(["batch", 8], 2), ([1, 8], 1)], ids=["named", "stale"])
def test_a_rule_prices_an_unknown_node_and_the_file_may_state_its_shape(stated, products, monkeypatch):
    monkeypatch.setattr(table, "_USERS", {})
    fw.rule("mine::Magic")(lambda call: fw.Cost(macs=call.kwargs["rounds"] * call.args[0].numel))
    made = unknown_between_products()
    made.graph.value_info.append(helper.make_tensor_value_info("b", FLOAT, stated))
    onnx.save(made, "model.onnx")

    with pytest.warns(fw.UncountedWarning) if products == 1 else nullcontext():
        assert fw.read_onnx("model.onnx", batch=5).macs == products * 5 * 64 + 3 * 40


def branches(condition):
    one = graph([node("MatMul", "x w", "a")], {}, outputs="a")
    two = graph([node("MatMul", "x w", "b"), node("MatMul", "b w", "c")], {}, outputs="c")
    return [node("If", condition, "z", then_branch=one, else_branch=two), node("MatMul", "z w")]


def test_a_branch_that_sizes_decide_is_counted():
    sizes = [node("Shape", "x", "size", end=1), node("Greater", "size two", "many")]
    path = save(sizes + branches("many"), {"x": ["batch", 8]}, {"w": [8, 8], "two": np.array([2])})

    assert [fw.read_onnx(path, batch=batch).macs for batch in (2, 3)] == [3 * 2 * 64, 2 * 3 * 64]


def test_a_branch_that_data_decides_is_uncounted_and_the_rest_is_not():
    path = save(branches("flag"), {"x": [1, 8], "flag": (BOOL, [])}, {"w": [8, 8]})

    with pytest.warns(fw.UncountedWarning, match=r"onnx::If \(which branch"):
        assert fw.read_onnx(path).macs == 64


def loop(steps, trips):
    inputs = {"i": (INT64, []), "go": (BOOL, []), "state": None}
    body = graph([node("Identity", "go", "again"), *steps], inputs, outputs="again next")
    weights = {"w": [8, 8], "yes": True} | ({} if trips is None else {"n": trips})
    inputs = {"x": [1, 8]} | ({"n": (INT64, [])} if trips is None else {})
    return save([node("Loop", "n yes x", body=body)], inputs, weights)


def test_loops():
    steady = [node("MatMul", "state w", "next")]
    growing = [node("MatMul", "state w", "a"), node("Concat", "a x", "next", axis=0)]

    assert fw.read_onnx(loop(steady, 10**9)).macs == 10**9 * 64
    assert fw.read_onnx(loop(growing, 4)).macs == (1 + 2 + 3 + 4) * 64
    with pytest.warns(fw.UncountedWarning, match=r"onnx::Loop \(how often"):
        report = fw.read_onnx(loop(steady, None))
    assert (report.macs, report.params) == (0, 64)


def test_a_scan_runs_once_for_each_slice():
    steps = [node("MatMul", "row w", "out"), node("Add", "out state", "next")]
    body = graph(steps, {"state": None, "row": None}, outputs="next out")
    nodes = [node("Scan", "first x", "last all", body=body, num_scan_inputs=1), node("MatMul", "all w")]

    assert fw.read_onnx(save(nodes, {"first": [2, 8], "x": [5, 2, 8]}, {"w": [8, 8]})).macs == 2 * 5 * 2 * 64


def function(name, nodes):
    return helper.make_function(
        "mine", name, ["a"], ["b"], nodes, [helper.make_opsetid("", 21), helper.make_opsetid("mine", 1)]
    )


def test_functions_are_counted_at_each_call_within_a_limit():
    functions = [function("F0", [node("MatMul", "a a", "b")])]
    for level in range(40):
        twice = [node(f"F{level}", "a", "c", domain="mine"), node(f"F{level}", "c", "b", domain="mine")]
        functions.append(function(f"F{level + 1}", twice))

    assert fw.read_onnx(save([node("F2", "x", domain="mine")], {"x": [4, 4]}, functions=functions[:3])).macs == 4 * 64
    with pytest.raises(fw.InputError, match="nodes, and at most"):
        fw.read_onnx(save([node("F40", "x", domain="mine")], {"x": [4, 4]}, functions=functions))
    with pytest.raises(fw.InputError, match="calls itself"):
        endless = function("F", [node("F", "a", "b", domain="mine")])
        fw.read_onnx(save([node("F", "x", domain="mine")], {"x": [4, 4]}, functions=[endless]))


def test_sizes_statistics_and_scalars_are_no_parameters_and_a_shared_weight_counts_once():
    nodes = [
        node("BatchNormalization", "x gain shift mean variance", "a", name="/norm/BatchNormalization"),
        node("Reshape", "a sizes", "b"),
        node("Mul", "b half", "c"),
        node("MatMul", "c w", "d", name="/blocks/blocks.0/MatMul"),
        node("MatMul", "d w", name="/blocks/blocks.1/MatMul"),
    ]
    weights = {name: [4] for name in ("gain", "shift", "mean", "variance")}
    weights |= {"sizes": np.array([-1, 8]), "half": SCALE, "w": [8, 8]}

    report = fw.read_onnx(save(nodes, {"x": [1, 4, 6]}, weights))

    found = {each.path: (each.params, each.tied_params) for each in report.modules if each.params or each.tied_params}
    assert found == {"norm": (8, 0), "blocks.0": (64, 0), "blocks.1": (0, 64)}


def test_thops_onnx_profile():
    from thop.onnx_profile import OnnxProfile as Original

    settings = {"kernel_shape": [3, 3], "strides": [1, 1], "pads": [1] * 4, "dilations": [1, 1], "group": 1}
    nodes = [
        node("Conv", "x w b", "c", **settings),
        node("BatchNormalization", "c b b b b", "n"),
        node("Relu", "n", "r"),
        node("Mul", "r r"),
    ]
    made = model(nodes, {"x": [1, 3, 8, 8]}, {"w": [4, 3, 3, 3], "b": [4]})
    made.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", FLOAT, [1, 4, 8, 8]))

    assert OnnxProfile().calculate_macs(made) == Original().calculate_macs(made) == 256 * (27 + 1 + 2 + 1)
    assert OnnxProfile().calculate_params(made) == Original().calculate_params(made) == 112
    with pytest.raises(fw.InputError, match=r"onnx\.load"):
        OnnxProfile().calculate_macs("model.onnx")
