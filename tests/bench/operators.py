"""Small operators, and a quick way to run them."""

from argparse import Namespace

import torch

from flopwatch.bench import BenchmarkOperator, register_benchmark

M, N, K = 6, 10, 14


class Gemm(BenchmarkOperator):
    def get_input_iter(self):
        yield torch.randn(M, K), torch.randn(K, N)

    @register_benchmark()
    def other(self, a, b):
        return lambda: (a[:, :, None] * b).sum(1)

    @register_benchmark(baseline=True)
    def matmul(self, a, b):
        return lambda: a @ b


def operator_of(inputs, baseline, *others, **members):
    """An operator with one input, whose implementations are "base", "other0", "other1" and so on."""

    def method(function, is_baseline=False):
        return register_benchmark(baseline=is_baseline)(lambda self, *args: lambda: function(*args))

    methods = {"base": method(baseline, True)} | {f"other{index}": method(each) for index, each in enumerate(others)}
    return type("Made", (BenchmarkOperator,), {"get_input_iter": lambda self: [inputs], **methods, **members})


def run(operator, **flags):
    instance = operator(Namespace(**{"device": "cpu", **flags}))
    instance.run(warmup=0, rep=0)
    return instance.output


def first_row(operator, **flags):
    return run(operator, **flags).result[0][1]


def notes(output, tone=None):
    return " ".join(note.text for note in output.notes if tone in (None, note.tone))
