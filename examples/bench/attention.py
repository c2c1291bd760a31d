"""Causal attention, fused and written out. There is no flops(): the baseline is counted, in whichever mode runs.

flopwatch bench examples/bench/attention.py
flopwatch bench examples/bench/attention.py --mode bwd --metrics latency,tflops,roofline
"""

import torch
import torch.nn.functional as F

from flopwatch.bench import BenchmarkOperator, register_benchmark, register_x_val

BATCH, HEADS, WIDTH = 1, 4, 64


class Operator(BenchmarkOperator):
    DEFAULT_METRICS = ("latency", "tflops", "speedup", "accuracy")

    def get_input_iter(self):
        for length in (64, 128, 256, 512, 1024):
            shape = (BATCH, HEADS, length, WIDTH)
            yield tuple(torch.randn(shape, device=self.device, dtype=self.dtype) for _ in "qkv")

    @register_x_val(label="length")
    def get_x_val(self, example_inputs):
        return example_inputs[0].shape[-2]

    @register_benchmark(baseline=True)
    def naive(self, q, k, v):
        length = q.shape[-2]
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)

        def attend():
            scores = q @ k.mT * WIDTH**-0.5
            return scores.masked_fill(future, -torch.inf).softmax(dim=-1) @ v

        return attend

    @register_benchmark()
    def fused(self, q, k, v):
        return lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True)
