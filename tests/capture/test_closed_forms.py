import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.capture.closed_forms import CASES, attention_macs


@pytest.mark.parametrize("name", CASES)
def test_closed_form(name):
    if name == "einops_einsum":
        pytest.importorskip("einops")
    case = CASES[name]()

    report = fw.count(case.model, case.args, case.kwargs, backward=case.backward is not None)

    assert report.phase("forward").macs == case.forward
    assert report.phase("backward").macs == (case.backward or 0)
    assert report.uncounted == {}


PUBLISHED = {
    "resnet18": 3_628_146_688,
    "resnet50": 8_178_368_512,
    "mobilenet_v2": 601_548_544,
    "vit_b_16": 35_127_656_448,
    "swin_t": 8_981_133_312,
    "convnext_tiny": 8_911_062_528,
}


def torchvision_model(name, device):
    """Values do not matter, and drawing them is slow."""
    with torch.device("meta"):
        model = pytest.importorskip("torchvision.models").get_model(name).eval()
    for tensor in model.to_empty(device=device).state_dict().values():
        tensor.zero_()
    return model


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_torchvision_models_with_and_without_grad(name, device):
    model, image = torchvision_model(name, device), torch.zeros(1, 3, 224, 224, device=device)

    with fw.Counter(model) as with_grad:
        model(image)
    without_grad = fw.count(model, image)

    assert with_grad.report.matmul_flops == without_grad.matmul_flops == PUBLISHED[name]
    assert without_grad.params == sum(parameter.numel() for parameter in model.parameters())


def test_mobilenet_backward_respects_groups():
    model = torchvision_model("mobilenet_v2", "cpu")

    assert fw.count(model, torch.zeros(1, 3, 224, 224), backward=True).matmul_flops == 1_782_969_600


def test_gpt2_at_1024_tokens():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    ids = torch.zeros(1, 1024, dtype=torch.long, device="meta")

    report = fw.count(model, ids, backward=True)

    assert report.phase("forward").matmul_flops == 291_648_307_200
    assert report.matmul_flops == 874_944_921_600
    assert report.params == 124_439_808


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_default_transformer():
    encoder = attention_macs(2, 10, 10, 512) + 2 * 10 * 2 * 512 * 2048
    decoder = attention_macs(2, 7, 7, 512) + attention_macs(2, 7, 10, 512) + 2 * 7 * 2 * 512 * 2048

    report = fw.count(nn.Transformer(), (torch.randn(10, 2, 512), torch.randn(7, 2, 512)))

    assert (report.params, report.macs) == (44_140_544, 6 * (encoder + decoder))
