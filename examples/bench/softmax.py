"""Softmax over rows, in PyTorch and as a Triton kernel. Without a GPU the kernel runs in Triton's interpreter.

flopwatch bench examples/bench/softmax.py
flopwatch bench examples/bench/softmax.py --metrics gbps,roofline,proton
"""

import torch
import triton
import triton.language as tl

from flopwatch.bench import BenchmarkOperator, register_benchmark, register_x_val


@triton.jit
def softmax_rows(source, target, width, BLOCK: tl.constexpr):
    """One program for each row of a contiguous matrix. The row is read once and written once."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    places = tl.program_id(0) * width + columns
    values = tl.load(source + places, mask=inside, other=-float("inf")).to(tl.float32)
    weights = tl.exp(values - tl.max(values, axis=0))
    tl.store(target + places, weights / tl.sum(weights, axis=0), mask=inside)


class Operator(BenchmarkOperator):
    DEFAULT_METRICS = ("latency", "gbps", "accuracy")
    is_compute_bound = False

    def get_input_iter(self):
        # The interpreter runs the programs one by one, in Python.
        rows = 8 if self.device == "cpu" else 4096
        for width in (250, 1000, 4000, 16000):
            yield (torch.randn(rows, width, device=self.device, dtype=self.dtype),)

    @register_x_val(label="width")
    def get_x_val(self, example_inputs):
        return example_inputs[0].shape[1]

    @register_benchmark(baseline=True)
    def native(self, x):
        return lambda: torch.softmax(x, dim=1)

    @register_benchmark()
    def unfused(self, x):
        def softmax():
            weights = (x - x.detach().amax(dim=1, keepdim=True)).exp()
            return weights / weights.sum(dim=1, keepdim=True)

        return softmax

    @register_benchmark(fwd_only=True, label="triton")
    def triton_kernel(self, x):
        rows, width = x.shape
        block = triton.next_power_of_2(width)

        def softmax():
            result = torch.empty_like(x)
            softmax_rows[(rows,)](x, result, width, BLOCK=block, num_warps=min(max(block // 512, 1), 16))
            return result

        return softmax
