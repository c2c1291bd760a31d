"""A model that takes one image size names the setting for another, and that setting works."""

import re

import pytest

import flopwatch as fw
from tests.cli.commands import hf, refusal, report_of

TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
VIT = {"model_type": "vit", "architectures": ["ViTModel"], **TOWER}
CLIP = {"model_type": "clip", "architectures": ["CLIPModel"], "vision_config": TOWER, "text_config": TOWER}


@pytest.mark.parametrize(
    ("library", "target", "size", "named"),
    [
        ("torchvision", "torchvision:vit_b_32", "--size 384", ["image_size=384"]),
        ("timm", "timm:vit_tiny_patch16_224 --set depth=1", "--size 384", ["img_size=384", "dynamic_img_size=true"]),
        ("timm", "timm:mixer_s32_224", "--input 1x3x64x96", ['img_size="[64,96]"']),
        ("transformers", VIT, "--size 384", ["image_size=384"]),
        ("transformers", CLIP, "--size 384", ["vision_config.image_size=384"]),
    ],
)
def test_the_named_setting_works(library, target, size, named, tmp_path):
    pytest.importorskip(library)
    line = f"count {target if isinstance(target, str) else hf(tmp_path, target)} {size}"

    assert re.findall(r"--set (\S+=\S+)[,.]\s", refusal(line)) == named

    for setting in named:
        assert re.search(r"1x3x(384x384|64x96)", report_of(f"{line} --set {setting}").run.inputs)


@pytest.mark.parametrize("size", ["--input 1x4x224x224", "--size 100"])
def test_no_setting_is_named_where_none_helps(size):
    pytest.importorskip("torchvision")

    assert "image_size" not in refusal(f"count torchvision:vit_b_32 {size}")


def test_compare_builds_such_a_model_for_each_size():
    pytest.importorskip("torchvision")

    def macs(side, width=768):
        tokens = (side // 32) ** 2 + 1
        blocks = 12 * (12 * tokens * width**2 + 2 * tokens**2 * width)
        return side**2 * 3 * width + blocks + width * 1000

    rows = fw.compare("torchvision:vit_b_32", size=[224, 384], columns="macs").rows

    assert [row["macs"] for row in rows] == [macs(224), macs(384)]
    assert ["built anew" in row["notes"] for row in rows] == [False, True]
