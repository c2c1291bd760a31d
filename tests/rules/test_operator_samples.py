import json
import subprocess
import sys

import pytest


def test_torchs_samples_run_unchanged_with_nothing_uncounted(pytestconfig):
    pytest.importorskip("expecttest")
    command = [sys.executable, "-m", "tests.rules.sweep"]

    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    found = json.loads(process.stdout)
    assert (found["crashed"], found["changed"], found["uncounted"]) == ({}, [], {})
    # Under any dispatch mode, torch takes the gradient of prod, and in older releases of vander, by another formula.
    assert [name for name in found["rounded"] if "prod" not in name and "vander" not in name] == []
    assert found["samples"] > 2000
    assert found["operators"] > 450
