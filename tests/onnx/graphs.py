"""Small ONNX files, written node by node."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
RUNTIME = "com.microsoft"


def node(op, inputs, outputs="y", **attributes):
    """Names are separated by spaces, and _ is an optional input that is left out."""
    names = ["" if name == "_" else name for name in inputs.split()]
    return helper.make_node(op, names, outputs.split(), **attributes)


def graph(nodes, inputs, weights=None, outputs="y"):
    """An input is a shape or (dtype, shape). A weight is an array, or the shape of a float one."""
    kinds = {name: each if isinstance(each, tuple) else (FLOAT, each) for name, each in inputs.items()}
    random = np.random.default_rng(0)
    arrays = {
        name: random.standard_normal(each, "float32") if isinstance(each, list) else np.asarray(each)
        for name, each in (weights or {}).items()
    }
    return helper.make_graph(
        nodes,
        "graph",
        [helper.make_tensor_value_info(name, *kind) for name, kind in kinds.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )


def model(*args, opset=21, functions=(), **kwargs):
    opsets = [helper.make_opsetid(*each) for each in (("", opset), (RUNTIME, 1), ("mine", 1))]
    return helper.make_model(graph(*args, **kwargs), opset_imports=opsets, functions=functions, ir_version=10)


def save(*args, path="model.onnx", **kwargs):
    onnx.save(model(*args, **kwargs), path)
    return path


def linear(path="model.onnx", shape=("batch", "sequence", 8), columns=16):
    return save([node("MatMul", "x w", name="/fc/MatMul")], {"x": list(shape)}, {"w": [8, columns]}, path=path)
