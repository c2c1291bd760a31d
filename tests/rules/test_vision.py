import pytest
import torch

from tests.rules.costs import backward_of, counted, rand, traced

ops = pytest.importorskip("torchvision.ops")

FEATURES = rand(1, 12, 8, 8)
REGIONS = torch.tensor([[0.0, 1, 1, 6, 6]] * 5)

# name: (function, FLOPs, FLOPs of the backward)
REGION_POOLS = {
    "roi_align": (
        lambda x: ops.roi_align(x, REGIONS, (2, 3), sampling_ratio=3),
        5 * 12 * 6 * 9 * 9,
        5 * 12 * 6 * 9 * 9,
    ),
    "ps_roi_align": (lambda x: ops.ps_roi_align(x, REGIONS, (2, 3)), 5 * 2 * 6 * 4 * 9, 5 * 2 * 6 * 4 * 9),
    "roi_pool": (lambda x: ops.roi_pool(x, REGIONS, (2, 3)), 5 * 12 * 6 * 4, 5 * 12 * 6),
    "ps_roi_pool": (lambda x: ops.ps_roi_pool(x, REGIONS, (2, 3)), 5 * 2 * 6 * 4, 5 * 2 * 6 * 4),
}


@pytest.mark.parametrize("name", REGION_POOLS)
def test_region_pooling(name):
    function, forward, backward = REGION_POOLS[name]

    for op, flops in ((f"torchvision::{name}", forward), (f"torchvision::_{name}_backward", backward)):
        assert counted(op, backward_of(function), FEATURES).flops == flops
        assert traced(op, backward_of(function), FEATURES)[0] == flops


def test_nms():
    assert counted("torchvision::nms", ops.nms, REGIONS[:4, 1:], rand(4), 0.5).flops == 4 * 2 + 13 * 6


def test_deformable_convolution_has_the_macs_of_the_plain_one():
    def convolve(x, offset, weight):
        return ops.deform_conv2d(x, offset, weight, stride=(2, 1))

    inputs = torch.ones(2, 6, 7, 5), torch.zeros(2, 12, 3, 4), torch.ones(4, 3, 3, 2)
    # With no offsets and all ones, each multiply-add puts 1 into the output.
    macs = convolve(*inputs).sum().item()

    assert counted("torchvision::deform_conv2d", convolve, *inputs).macs == macs
    assert counted("torchvision::_deform_conv2d_backward", backward_of(convolve), *inputs).macs == 2 * macs
