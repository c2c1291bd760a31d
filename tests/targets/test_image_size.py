"""--size, against the arithmetic of a convolution."""

from pathlib import Path

import pytest

import flopwatch as fw
from tests.cli.commands import refusal, report_of

MODELS = """
import torch

class Masked(torch.nn.Conv2d):
    def forward(self, image, mask):
        return super().forward(image * mask[:, None])

def image():
    return Masked(3, 5, 1), (torch.ones(2, 3, 8, 8), torch.ones(2, 8, 8))

def video():
    return torch.nn.Conv3d(3, 5, 1), torch.ones(1, 3, 8, 8, 8)

def flat():
    return torch.nn.Linear(3, 5), torch.ones(2, 3)
"""


@pytest.fixture(autouse=True)
def models():
    Path("sized.py").write_text(MODELS)


@pytest.mark.parametrize(
    ("line", "pixels"),
    [
        ("image --size 12", 2 * 12 * 12),
        ("image --size 6x10 --batch 7 --weight-free", 7 * 6 * 10),
        ("video --size 6x10", 8 * 6 * 10),
    ],
)
def test_images_their_masks_and_videos_follow(line, pixels):
    assert report_of(f"count sized.py:{line}").macs == pixels * 3 * 5


@pytest.mark.parametrize("size", [(6, 10), "6x10"])
def test_the_height_comes_first(size):
    assert fw.count_target("sized.py:image", size=size).modules[0].input_shapes == ((2, 3, 6, 10), (2, 6, 10))


@pytest.mark.parametrize("line", ["flat --size 8", "image --size 0", "image --size 2x3x4", "image --size large"])
def test_refusals_name_the_flag(line):
    assert "--size" in refusal(f"count sized.py:{line}")
