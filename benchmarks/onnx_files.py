"""Counts ONNX files with flopwatch and with onnx-tool, beside the MACs of their PyTorch originals.

    python benchmarks/onnx_files.py

The originals are counted by PyTorch's FlopCounterMode, with attention in its math form. The LSTM, which that mode does
not see, and the hub's files have closed forms. onnx-tool's total takes in elementwise work, so its figure for the
products alone stands beside it. The target: flopwatch is exact, with nothing uncounted. Times are CPU time,
without imports. The hub's files are left out where it cannot be reached.
"""

from __future__ import annotations

import io
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import onnx_tool
import torch
import torchvision
from huggingface_hub import hf_hub_download
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import BertConfig, BertModel, ViTConfig, ViTModel

import flopwatch as fw

SEQ = 128
PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulInteger", "LSTM")
TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
MINI = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024, "num_hidden_layers": 4}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def by_pytorch(model, x):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def exports(folder):
    """Each as a name, a path, its inputs and its true MACs."""
    image = torch.randn(1, 3, 224, 224)
    lstm_macs = SEQ * 4 * 512 * ((256 + 512) + (512 + 512))
    for name, model, x, macs in (
        ("ResNet-18", torchvision.models.resnet18(), image, None),
        ("ViT-Ti/16", FirstOutput(ViTModel(ViTConfig(**TINY), False)), image, None),
        ("BERT-mini", FirstOutput(BertModel(BertConfig(**MINI), False)), torch.randint(999, (1, SEQ)), None),
        ("LSTM, 2 layers", FirstOutput(torch.nn.LSTM(256, 512, 2)), torch.randn(SEQ, 1, 256), lstm_macs),
    ):
        path = str(folder / "model.onnx")
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=False)
        yield name, path, {"x": x.numpy()}, macs or by_pytorch(model, x)


def from_the_hub():
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, SEQ), "int64"))
    macs = 6 * (SEQ * (4 * 384 * 384 + 2 * 384 * 1536) + 2 * SEQ * SEQ * 384)
    for name, file in (("all-MiniLM-L6-v2", "model.onnx"), ("The same in int8", "model_quantized.onnx")):
        try:
            yield name, hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), inputs, macs
        except OSError as error:
            print(f"{file} is left out: {error}", file=sys.stderr)


def by_flopwatch(path, inputs):
    return fw.read_onnx(path, [f"{name}={'x'.join(map(str, each.shape))}" for name, each in inputs.items()])


def by_onnx_tool(path, inputs):
    """The MACs of all nodes, and of the products. None if it fails."""
    try:
        with redirect_stdout(io.StringIO()):
            graph = onnx_tool.Model(path).graph
            graph.shape_infer(inputs)
            graph.profile()
    except Exception as error:
        print(f"onnx-tool fails on {Path(path).name}: {error!r:.200}", file=sys.stderr)
        return None
    return graph.macs[0], sum(node.macs[0] for node in graph.nodemap.values() if node.op_type in PRODUCTS)


def timed(function, *args):
    """The better of two runs, since the first has the imports."""
    times = []
    for _ in range(2):
        start = time.process_time()
        result = function(*args)
        times.append(time.process_time() - start)
    return min(times), result


def main():
    warnings.simplefilter("ignore")
    print("| File | True MACs | flopwatch | Uncounted | onnx-tool | Its products alone | Time beside onnx-tool |")
    print("| --- | --: | --: | --: | --: | --: | --: |")
    is_missed = False
    with tempfile.TemporaryDirectory() as folder:
        for source in (exports(Path(folder)), from_the_hub()):
            for name, path, inputs, macs in source:
                seconds, report = timed(by_flopwatch, path, inputs)
                peer_seconds, peer = timed(by_onnx_tool, path, inputs)
                own, *others = ("exact" if n == macs else f"{n / macs:.4f}" for n in (report.macs, *(peer or ())))
                others = [*others, f"{seconds / peer_seconds:.2f}"] if peer else ["error"] * 3
                print(f"| {name} | {macs:,} | {own} | {len(report.uncounted)} | {' | '.join(others)} |", flush=True)
                is_missed |= report.macs != macs or bool(report.uncounted)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
