"""Sets weight-free peaks beside nine that torchtune measured on an A100, and beside `accelerate estimate-memory`.

    python -m benchmarks.measured_peaks

The runs fine-tune Llama-3.2-3B in bfloat16 on 2 x 4,096 tokens. Their peaks are in the README of pytorch/torchtune, at
commit bd2a0fc7. It exits with 1 if the eager run, the only one that flopwatch can follow whole, is missed by over 5 %.
"""

import sys
from pathlib import Path
from typing import NamedTuple

from accelerate.commands.estimate import estimate_training_usage

import flopwatch as fw

TARGET = f"hf:{Path(__file__).parent.parent / 'examples' / 'configs' / 'llama-3.2-3b'}"
STEP = {"batch": 2, "seq": 4096, "hardware": "a100-sxm-80gb", "precision": "bf16-true"}
GIB = 2**30
MOST_EAGER_ERROR = 0.05


class Run(NamedTuple):
    name: str
    measured_gib: float
    recipe: dict
    not_followed: str


EAGER = {"optimizer": "adamw-fused"}  # As in all of torchtune's configs for this model that use torch's AdamW.
CHUNKED = {**EAGER, "chunked_loss": True}
CHECKPOINTED = {**CHUNKED, "checkpointing": True}
IN_BACKWARD = {**CHECKPOINTED, "optimizer_in_backward": True}
LORA = {**CHECKPOINTED, "lora": 64, "lora_targets": "q_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"}
RUNS = [
    Run("Eager", 60.0, EAGER, ""),
    Run("+ compiled", 51.0, EAGER, "compiler"),
    Run("+ chunked loss", 42.9, CHUNKED, "compiler"),
    Run("+ checkpointing", 24.9, CHECKPOINTED, "compiler"),
    Run("+ update inside backward", 23.1, IN_BACKWARD, "compiler"),
    Run("+ activations on the host", 21.8, IN_BACKWARD, "compiler, offloading"),
    Run("+ 8-bit AdamW", 17.6, {**IN_BACKWARD, "optimizer": "adamw8bit"}, "compiler, offloading"),
    Run("LoRA", 8.5, LORA, "compiler, offloading"),
    Run("QLoRA", 4.6, {**LORA, "quantize": "nf4"}, "compiler, offloading"),
]


def beside(size, run):
    return f"{size / GIB:.1f} ({size / GIB / run.measured_gib - 1:+.0%})"


def main():
    reports = [fw.count_target(TARGET, **STEP, **run.recipe) for run in RUNS]
    # What its command prints as "Training using Adam" in its 16-bit row. The command itself needs a model on the hub.
    estimate = max(estimate_training_usage(4 * reports[0].params, "float16").values())
    print("| Run | Measured, GiB | flopwatch | accelerate | Not followed |\n| --- | --: | --: | --: | --- |")
    for run, report in zip(RUNS, reports, strict=True):
        figures = f"{run.measured_gib} | {beside(report.peak_bytes, run)} | {beside(estimate, run)}"
        print(f"| {run.name} | {figures} | {run.not_followed} |")
    return int(abs(reports[0].peak_bytes / GIB / RUNS[0].measured_gib - 1) > MOST_EAGER_ERROR)


if __name__ == "__main__":
    sys.exit(main())
