import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.bench.operators import Gemm, K, M, N, notes, operator_of, run


class Written(Gemm):
    def flops(self, fn_name, example_inputs, metrics):
        return 3e9

    def bytes(self):
        return 5e6


@pytest.fixture
def profile(tmp_path):
    return tmp_path / "gemm.hatchet"


def test_without_a_gpu_proton_viewer_prints_tflops_from_flopwatchs_timings(profile):
    viewer = shutil.which("proton-viewer", path=Path(sys.executable).parent)
    if not viewer:
        pytest.skip("needs Triton")
    pytest.importorskip("hatchet")
    output = run(Written, metrics="proton", proton_output=profile)
    latency = output.result[0][1]["matmul"].latency

    command = [viewer, "-m", "tflop/s,gbyte/s", profile]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout

    assert "holds flopwatch's own timings" in notes(output)
    lines = {line.split()[-1]: line.split()[-3:-1] for line in shown.splitlines() if line.strip()}
    assert {"tritonbench_run_op_Written", "x_val_0", "other"} < lines.keys()
    assert [float(each) for each in lines["matmul"]] == pytest.approx([3 / latency, 5 / latency], abs=1e-3)


def test_a_scope_without_flops_says_so(profile):
    run(operator_of((torch.ones(2),), torch.clone), metrics="proton", proton_output=profile)

    assert "base (FLOPs unknown)" in profile.read_text()


class RecordingProton:
    """Stands for `triton.profiler` on a machine where it starts."""

    def __init__(self):
        self.active, self.path, self.scopes = False, [], {}

    def start(self, name):
        self.file, self.active = Path(f"{name}.hatchet"), True
        return 3

    def activate(self, session):
        self.active = session == 3

    def deactivate(self, session):
        self.active = session != 3

    @contextmanager
    def scope(self, name, metrics=None):
        self.path.append(name)
        self.scopes["/".join(self.path)] = metrics
        yield
        self.path.pop()

    def finalize(self, session):
        self.file.write_text(json.dumps(self.scopes))


def test_where_proton_starts_it_records_one_call_in_each_scope(profile, monkeypatch):
    proton, recorded = RecordingProton(), []
    monkeypatch.setitem(sys.modules, "triton.profiler", proton)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def product(a, b):
        if proton.active:
            recorded.append(proton.path[-1])
        return a @ b

    operator = operator_of((torch.ones(M, K), torch.ones(K, N)), product, product)
    output = run(operator, metrics="latency,proton", proton_output=profile)

    work = {"flops": 2 * M * N * K, "bytes": 4 * (M * K + K * N + M * N)}
    assert recorded == ["base", "other0"]
    assert json.loads(profile.read_text())["tritonbench_run_op_Made/x_val_0/other0"] == work
    assert "Proton recorded" in notes(output)


@pytest.mark.gpu
def test_proton_records_kernels_on_a_gpu(profile):
    pytest.importorskip("triton")

    output = run(Written, device="cuda", metrics="proton", proton_output=profile)

    assert "Proton recorded" in notes(output)
    assert '"time (ns)"' in profile.read_text()
