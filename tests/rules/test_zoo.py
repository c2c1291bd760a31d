"""A sample of the model zoo. `python -m benchmarks.zoo` counts all of it."""

import pytest

from benchmarks.zoo.checks import ZOO, check

SAMPLE = [
    ("torchvision", "fasterrcnn_mobilenet_v3_large_fpn"),
    ("timm", "edgenext_xx_small"),
    ("transformers", "JambaForCausalLM"),
    ("diffusers", "FluxTransformer2DModel"),
]


@pytest.mark.parametrize(("library", "name"), SAMPLE)
def test_nothing_is_uncounted(library, name):
    pytest.importorskip(library)

    assert "MACs in training" in check(library, name)


def test_the_docs_give_the_size_of_the_zoo(pytestconfig):
    size = sum(map(len, ZOO.values()))

    assert size >= 120
    assert f"| All | {size} |" in (pytestconfig.rootpath / "docs/zoo.md").read_text(encoding="utf-8")
