import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from flopwatch.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "bench"
QUICK = ["--device", "cpu", "--warmup", "0", "--iter", "0"]

# As operators are written for TritonBench, apart from the import.
OPERATOR = """
import argparse
import torch
from flopwatch.bench import BenchmarkOperator, BenchmarkOperatorMetrics, register_benchmark, register_metric
from flopwatch.bench import Mode as BenchmarkMode, register_x_val
from .kernels import product

class Operator(BenchmarkOperator):
    DEFAULT_METRICS = ["latency", "speedup", "best_config"]
    DEFAULT_PRECISION = "fp32"

    def __init__(self, tb_args: argparse.Namespace, extra_args=None):
        super().__init__(tb_args, extra_args)
        parser = argparse.ArgumentParser()
        parser.add_argument("--m", type=int, default=4)
        self.m = parser.parse_args(self.extra_args).m
        print("chatter")

    def get_input_iter(self):
        for n in [] if self.tb_args.test_only else (2, 3):
            yield tuple(torch.randn(size, device=self.device, dtype=self.dtype) for size in [(self.m, 5), (5, n)])

    @register_x_val(label="(M, N)")
    def get_x_val(self, example_inputs):
        return len(example_inputs[0]), example_inputs[1].shape[1]

    @register_benchmark(label="mine")
    def kernel(self, a, b):
        return lambda: product(a, b)

    @register_benchmark(baseline=True)
    def aten(self, a, b):
        return lambda: a @ b

    @register_metric(x_only=True)
    def shape(self, fn, example_inputs, metrics: BenchmarkOperatorMetrics):
        return "=wide;" * example_inputs[1].shape[1]

    @register_metric()
    def flops(self, fn_name, example_inputs, metrics: BenchmarkOperatorMetrics):
        m, n = self.get_x_val(example_inputs)
        return 2.0 * m * n * 5 * (2 if self.mode == BenchmarkMode.BWD else 1)
"""
KERNELS = """
def product(a, b):
    if b.shape[1] == 3:
        raise NotImplementedError
    return a @ b
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds gemm/operator.py. Gives the status and both streams."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "gemm").mkdir()
    (tmp_path / "gemm" / "operator.py").write_text(OPERATOR)
    (tmp_path / "gemm" / "kernels.py").write_text(KERNELS)

    def run(file, *flags):
        return main(["bench", str(file), *QUICK, *flags]), *capsys.readouterr()

    return run


def rows_of(text):
    return list(csv.DictReader(text.splitlines(), delimiter=";"))


def test_a_tritonbench_operator_prints_its_table(bench):
    status, out, err = bench("gemm/operator.py", "--m", "7")

    assert status == 0
    for words in ("gemm, fwd, fp32", "(7, 2)", "aten-latency", "(±", "mine-tflops", "not supported", "'best_config'"):
        assert words in out
    assert "chatter" in err
    assert "chatter" not in out


def test_csv_has_tritonbenchs_columns_and_nothing_else(bench):
    status, out, err = bench("gemm", "--csv", "--bwd", "--metrics", "latency,shape,speedup,accuracy,tflops")
    first, second, average = rows_of(out)

    assert status == 0
    assert out.splitlines()[0] == (
        "(M, N);shape;aten-latency;aten-tflops;mine-latency;mine-speedup;mine-accuracy;mine-tflops"
    )
    latency = float(first["aten-latency"])
    assert float(first["aten-tflops"]) == pytest.approx(4 * 4 * 2 * 5 / latency / 1e9, rel=1e-14)
    assert float(first["mine-speedup"]) == latency / float(first["mine-latency"])
    assert (first["(M, N)"], first["shape"], first["mine-accuracy"]) == ("(4, 2)", "'=wide;=wide;", "1.0")
    assert (second["mine-latency"], second["mine-tflops"]) == ("not supported", "")
    assert float(average["aten-latency"]) == pytest.approx((latency + float(second["aten-latency"])) / 2)
    assert (average["(M, N)"], average["mine-latency"]) == ("average", "")
    assert "kernel did not run" in err


def test_files(bench):
    files = ["-o", "a.csv", "-o", "a.md", "-o", "a.hatchet", "--output-json", "a.out", "--output-dir", "gemm", "--plot"]
    status, out, _ = bench("gemm", "--csv", "--metrics", "flops", *files)
    values = json.loads(Path("a.out").read_text())

    assert status == 0
    assert Path("a.csv").read_text() == Path("gemm/gemm_fwd.csv").read_text() == out
    assert values == json.loads(Path("gemm/gemm_fwd.json").read_text())
    assert values["tritonbench_gemm_fwd[x_(4, 3)-aten]_flops"] == 2 * 4 * 3 * 5
    assert values["tritonbench_gemm_fwd[x_(4, 3)-mine]_flops"] == "not supported"
    assert values["tritonbench_gemm_fwd[aten]-flops-avg"] == 100
    assert "| average" in Path("a.md").read_text()
    assert "TFLOP/s" in Path("gemm/gemm_fwd.html").read_text()
    assert "x_val_(4, 2)" in Path("a.hatchet").read_text()


def test_a_mismatch_is_shown_in_every_form_and_fails_strict(bench):
    Path("gemm/operator.py").write_text(OPERATOR.replace("2.0 * m", "m"))

    table, as_csv = bench("gemm"), bench("gemm", "--csv", "--strict")

    assert (table[0], as_csv[0]) == (0, 1)
    assert "ratio 0.500" in " ".join(table[1].split())
    assert "ratio 0.500" in as_csv[2]


def test_the_status_is_1_if_nothing_ran(bench):
    status, out, err = bench("gemm", "--only", "kernel", "--input-id", "1")

    assert (status, "not supported" in out, "No implementation of gemm ran" in err) == (1, True, True)


def test_an_interrupted_run_shows_its_rows_and_replaces_no_file(bench):
    Path("gemm/kernels.py").write_text(KERNELS.replace("NotImplementedError", "KeyboardInterrupt"))
    for name in ("a.csv", "a.hatchet"):
        Path(name).write_text("earlier")

    status, out, _ = bench("gemm", "-o", "a.csv", "-o", "a.hatchet")

    assert (status, "(4, 2)" in out, "(4, 3)" in out) == (130, True, False)
    assert Path("a.csv").read_text() == Path("a.hatchet").read_text() == "earlier"


def test_lists(bench):
    status, out, _ = bench("gemm", "--list-metrics", "--list-backends")
    lines = [" ".join(line.split()) for line in out.splitlines()]

    assert status == 0
    assert {"shape the operator's own", "tflops TFLOP/s", "kernel mine", "aten baseline"} <= set(lines)


HEAD = "from flopwatch.bench import *\n"
ONE = "class One(BenchmarkOperator):\n    f = register_benchmark()(lambda self: int)\n"
BAD_INPUT = {
    # name: (the text of op.py, the command line, words of the message)
    "no file": ("", "po.py", "no file po.py"),
    "no operator": ("", "gemm/kernels.py", "no operator in gemm/kernels.py"),
    "old import": ("from tritonbench.utils.triton_op import Mode", "op.py", "from flopwatch.bench"),
    "no implementation": (HEAD + "class Operator(BenchmarkOperator): pass", "op.py", "@register_benchmark()"),
    "no get_input_iter": (HEAD + ONE, "op.py", "One has no inputs"),
    "no inputs": (HEAD + ONE + "    def get_input_iter(self): return []", "op.py", "One has no inputs"),
    "no super": (HEAD + ONE + "    def __init__(self, *args): pass", "op.py", "super().__init__"),
    "several": (HEAD + ONE + ONE.replace("One", "Two"), "op.py", "--op from One, Two"),
    "mistyped flag": (HEAD + ONE, "op.py --metric latency", "Did you mean '--metrics'"),
    "folder": ("", ".", "--op from op, gemm"),
    "unknown operator": ("", ". --op gem", "Did you mean 'gemm'"),
    "past the inputs": ("", "gemm --input-id 2", "no inputs from --input-id 2"),
    "zero inputs": ("", "gemm --num-inputs 0", "1 or more"),
    "metric": ("", "gemm --metrics latency,tflop", "no metric 'tflop'. Did you mean 'tflops'"),
    "only": ("", "gemm --only atn", "no implementation 'atn'. Did you mean 'aten'"),
    "all skipped": ("", "gemm --skip aten,kernel", "left to run"),
    "mode": ("", "gemm --mode backward", "fwd, bwd, fwd_bwd"),
    "precision": ("", "gemm --precision half", "no precision 'half'"),
    "device": ("", "gemm --device cuda:99", "no device 'cuda:99'"),
    "graph": ("", "gemm --cudagraph", "needs a CUDA device"),
    "hardware": ("", "gemm --hardware h1000", "no known device"),
    "budget": ("", "gemm --iter nan", "0 or more"),
    "format": ("", "gemm -o plot.png", ".csv, .json, .html"),
    "no folder": ("", "gemm -o none/a.hatchet", "no folder"),
    "over the source": ("", "gemm --output-json gemm/operator.py", "a Python file"),
}


@pytest.mark.parametrize("name", BAD_INPUT)
def test_bad_input(name, bench):
    source, line, words = BAD_INPUT[name]
    Path("op.py").write_text(source)

    status, out, err = bench(*line.split())

    assert (status, out) == (2, "")
    assert words in err.splitlines()[-1]


def test_several_operators_cannot_share_a_file(bench):
    assert bench(EXAMPLES, "--op", "gemm,attention", "-o", "a.csv")[0] == 2


@pytest.mark.parametrize(("mode", "products"), [("fwd", 1), ("bwd", 2), ("fwd_bwd", 3)])
def test_the_gemm_and_attention_examples(bench, mode, products):
    flags = ["--mode", mode, "--num-inputs", "1", "--metrics", "flops,accuracy", "--output-dir", ".", "--strict"]

    status, _, _ = bench(EXAMPLES, "--op", "gemm,attention", *flags)
    gemm, attention = (rows_of(Path(f"{name}_{mode}.csv").read_text())[0] for name in ("gemm", "attention"))

    assert status == 0
    assert (gemm["split_k-flops"], gemm["split_k-accuracy"]) == (str(products * 2 * 128**3), "1.0")
    assert (attention["fused-flops"], attention["fused-accuracy"]) == (str(products * 4 * 4 * 64**3), "1.0")


def test_the_triton_example_matches_pytorch_in_the_interpreter():
    """In a process of its own, since Triton chooses the interpreter when it is imported."""
    pytest.importorskip("triton")
    pytest.importorskip("numpy")
    flags = ["--csv", "--num-inputs", "1", "--metrics", "accuracy,bytes", "--strict"]
    command = [sys.executable, "-m", "flopwatch", "bench", EXAMPLES / "softmax.py", *QUICK, *flags]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}

    done = subprocess.run(command, capture_output=True, text=True, env=environment)

    assert done.returncode == 0, done.stderr
    assert rows_of(done.stdout)[0]["triton-accuracy"] == "1.0"
    assert rows_of(done.stdout)[0]["triton-bytes"] == str(2 * 8 * 250 * 4)
    assert "interpreter" in done.stderr
