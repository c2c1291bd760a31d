"""Each drop-in gives one figure for a model, however it is packaged or run."""

import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch
from flopwatch.compat.deepspeed import get_model_profile
from flopwatch.compat.fvcore import FlopCountAnalysis
from flopwatch.compat.thop import profile

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

MACS, NORMALIZED = 2 * 4 * 8 + 2 * 8 * 2, 2 * 8
PACKAGINGS = {
    "compiled": lambda model, x: torch.compile(model, backend="eager"),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
    "traced": torch.jit.trace,
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model.eval())),
}
SETTINGS = {
    "inference mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "meta": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("way", [*PACKAGINGS, *SETTINGS])
def test_the_same_figures(way):
    with SETTINGS.get(way, nullcontext)():
        model, x = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2)), torch.ones(2, 4)
        if way in PACKAGINGS:
            model = PACKAGINGS[way](model, x)

        assert profile(model, (x,), verbose=False) == (MACS + 4 * NORMALIZED, 40 + 16 + 18)
        assert FlopCountAnalysis(model, x).by_operator() == {"linear": MACS, "layer_norm": 5 * NORMALIZED}
        assert get_model_profile(model, args=[x], as_string=False)[:2] == (2 * MACS + 5 * NORMALIZED, MACS)


def test_the_originals_are_not_imported():
    sources = [path.read_text(encoding="utf-8") for path in Path(flopwatch.__file__).parent.rglob("*.py")]
    imported = {name for source in sources for name in re.findall(r"^ *(?:from|import) (\w+)", source, re.MULTILINE)}

    assert "torch" in imported
    assert not imported & {"deepspeed", "thop", "fvcore"}
