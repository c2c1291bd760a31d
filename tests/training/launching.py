"""Starts real processes, which talk through gloo on the loopback interface."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def run_ranks(module, count, folder, starts_them_itself=False):
    """The module gets the folder, and each rank writes RANK.json there. By default torchrun starts them."""
    if not torch.distributed.is_gloo_available():
        pytest.skip("needs gloo")
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher = [] if starts_them_itself else ["-m", "torch.distributed.run", f"--nproc-per-node={count}", *rendezvous]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        [sys.executable, *launcher, "-m", module, str(folder)],
        cwd=Path(__file__).parents[2],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
