"""Three ways to multiply matrices, with a written flops() that flopwatch checks against its own count.

flopwatch bench examples/bench/gemm.py
flopwatch bench examples/bench/gemm.py --sizes 1024 4096 --precision bf16 --mode fwd_bwd -o gemm.html
"""

import argparse

import torch

from flopwatch.bench import BenchmarkOperator, Mode, register_benchmark, register_x_val


class Operator(BenchmarkOperator):
    DEFAULT_METRICS = ("latency", "speedup", "accuracy")

    def __init__(self, tb_args=None, extra_args=None):
        super().__init__(tb_args, extra_args)
        parser = argparse.ArgumentParser(prog="gemm")
        parser.add_argument("--sizes", type=int, nargs="+", default=[128, 256, 512, 1024])
        self.sizes = parser.parse_args(self.extra_args).sizes

    def get_input_iter(self):
        for size in self.sizes:
            a = torch.randn(size, size, device=self.device, dtype=self.dtype)
            b = torch.randn(size, size, device=self.device, dtype=self.dtype)
            yield a, b

    @register_x_val(label="(M, N, K)")
    def get_x_val(self, example_inputs):
        a, b = example_inputs
        return a.shape[0], b.shape[1], a.shape[1]

    @register_benchmark(baseline=True)
    def matmul(self, a, b):
        return lambda: a @ b

    @register_benchmark()
    def einsum(self, a, b):
        return lambda: torch.einsum("mk,kn->mn", a, b)

    @register_benchmark()
    def split_k(self, a, b):
        return lambda: sum(left @ right for left, right in zip(a.chunk(4, dim=1), b.chunk(4, dim=0), strict=True))

    def flops(self, fn_name, example_inputs, metrics):
        m, n, k = self.get_x_val(example_inputs)
        products = {Mode.BWD: 2, Mode.FWD_BWD: 3}.get(self.mode, 1)
        return products * 2 * m * n * k
