"""The flags of `flopwatch bench`. One that is left out is None here, and the operator gives it its default."""

from __future__ import annotations

import argparse
import math

from flopwatch.cli.output import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(extra_args=[])
    parser.add_argument("file", metavar="FILE.py", help="the operator's file, or a folder of them")
    parser.add_argument("--op", metavar="A,B", help="the operators of a folder, or of a file that has several")
    parser.add_argument("--list-metrics", action="store_true", help="list the metrics, and run nothing")
    parser.add_argument("--list-backends", action="store_true", help="list the implementations, and run nothing")

    add = parser.add_argument_group("what to run").add_argument
    add("--mode", help="fwd (default), bwd, fwd_bwd or fwd_no_grad")
    for mode in ("bwd", "fwd_bwd", "fwd_no_grad"):
        add(f"--{mode.replace('_', '-')}", dest="mode", action="store_const", const=mode, help=f"--mode {mode}")
    add("--precision", "--dtype", help="bypass (default), fp32, tf32, fp16, bf16, amp, amp_fp16, amp_bf16 or fp8")
    add("--device", "-d", help="such as cpu, cuda or cuda:1 (default: the accelerator, if there is one)")
    add("--only", metavar="A,B", help="run only these implementations")
    add("--skip", metavar="A,B", help="leave these implementations out")
    add("--baseline", metavar="NAME", help="compare with, and count, this implementation")
    add("--input-id", type=whole_number, metavar="N", help="start at this input (default: 0)")
    add("--num-inputs", type=_at_least_one, metavar="N", help="run at most this many inputs")

    add = parser.add_argument_group("what to measure").add_argument
    add("--metrics", metavar="A,B", help="see --list-metrics (default: the operator's, or latency,tflops)")
    add("--warmup", type=_amount, metavar="MS", help="warm-up for each implementation and input (default: 25)")
    add("--iter", "--rep", type=_amount, metavar="MS", help="timing for each implementation and input (default: 100)")
    add("--cudagraph", action="store_true", help="time the replay of a CUDA graph")
    add("--hardware", metavar="DEVICE", help="the peaks for the roofline (default: those of --device)")
    add("--rtol", type=_amount, metavar="X", help="relative tolerance of accuracy (default: by dtype)")
    add("--atol", type=_amount, metavar="X", help="absolute tolerance of accuracy (default: by dtype and size)")
    add("--keep-going", action="store_true", default=True, help="go on after a failure, which is always done")

    add = parser.add_argument_group("output").add_argument
    add("--csv", action="store_true", help="print CSV, with the notes on standard error")
    formats = ".csv, .json, .html, .md or .hatchet; repeatable"
    add("-o", "--output", action="append", default=[], metavar="FILE", help=f"also write the result, as {formats}")
    add("--output-json", metavar="FILE", help="also write JSON")
    add("--output-dir", metavar="FOLDER", help="also write OPERATOR_MODE.csv and .json there")
    add("--plot", action="store_true", help="call the operator's plot(), or else write OPERATOR_MODE.html")
    add("--strict", action="store_true", help="exit with status 1 on any failure, mismatch or uncounted work")


def _at_least_one(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _amount(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of 0 or more, not {text!r}")
