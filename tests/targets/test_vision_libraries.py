import sys

import pytest
import torch

from flopwatch.targets.measuring import load_target
from flopwatch.targets.target import Request
from tests.cli.commands import refusal, report_of


@pytest.fixture(autouse=True)
def _no_downloads(monkeypatch):
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, *_, **__: pytest.fail(f"downloaded {url}"))
    monkeypatch.setenv("TORCH_HOME", "empty")


@pytest.fixture
def _torchvision():
    pytest.importorskip("torchvision")


@pytest.mark.usefixtures("_torchvision")
class TestTorchvision:
    def test_resnet50_training(self):
        report = report_of("count torchvision:resnet50 --backward")

        assert (report.params, report.phase("forward").matmul_flops) == (25_557_032, 8_178_368_512)
        # The image needs no gradient, so the first convolution computes only that of its weights.
        assert report.phase("backward").macs == 8_178_368_512 - 112 * 112 * 64 * 3 * 7 * 7

    @pytest.mark.parametrize(
        ("line", "inputs"),
        [
            ("inception_v3", "1x3x299x299:float32"),
            ("regnet_x_400mf --batch 2", "2x3x224x224:float32"),  # Its constructor reads tensors.
            ("r3d_18 --dtype bf16", "1x3x16x112x112:bfloat16"),
            ("raft_small", "1x3x512x512:float32, 1x3x512x512:float32"),
            ("deeplabv3_mobilenet_v3_large --backward", "2x3x520x520:float32"),  # Its batch norm needs two samples.
        ],
    )
    def test_each_family_gets_fitting_inputs(self, line, inputs):
        report = report_of(f"count torchvision:{line}")

        assert (report.run.inputs, report.run.weight_free) == (inputs, True)

    @pytest.mark.parametrize("name", ["googlenet", "fcn_resnet50", "quantized_inception_v3", "raft_small", "vit_b_32"])
    def test_the_figures_are_those_that_torchvision_publishes(self, name):
        import torchvision

        published = torchvision.models.get_model_weights(name).DEFAULT.meta
        report = report_of(f"count torchvision:{name}")

        assert (report.params, round(report.macs / 1e9, 3)) == (published["num_params"], published["_ops"])

    def test_a_detector_has_the_frozen_layers_of_the_published_one(self):
        name = "fasterrcnn_mobilenet_v3_large_320_fpn"
        model = load_target(f"torchvision:{name}", Request(weight_free=True)).model

        assert sum(weight.numel() for weight in model.parameters()) == 19_386_354
        assert not model.backbone.body["0"][0].weight.requires_grad

    def test_settings_that_the_published_weights_do_not_fit(self):
        load = torch.nn.Module.load_state_dict
        report = report_of("count torchvision:resnet18 --set num_classes=10")

        assert report.params == 11_689_512 - 990 * 513
        assert "published weights do not fit" in " ".join(report.run.notes)
        assert torch.nn.Module.load_state_dict is load

    def test_the_image_fits_the_model_that_is_built_without_its_weights(self):
        assert report_of("count torchvision:vit_h_14 --set num_classes=10").run.inputs == "1x3x224x224:float32"

    def test_a_detector_trains_for_real_on_boxes(self):
        small = "--set min_size=64 --set num_classes=2 --set box_batch_size_per_image=4"
        report = report_of(f"count torchvision:fasterrcnn_mobilenet_v3_large_320_fpn {small} --backward")

        assert not report.run.weight_free
        assert report.module("backbone.body.0.0").macs == 32 * 32 * 16 * 3 * 3 * 3  # It is frozen.
        assert report.module("roi_heads").phase("backward").macs > 0

    def test_bad_input(self):
        assert "Did you mean 'resnet50'" in refusal("count torchvision:resent50")
        assert "downloads no weights" in refusal("count torchvision:resnet18 --set weights=DEFAULT")
        assert "colour" in refusal("count torchvision:resnet18 --set colour=red")
        assert "Expected 224" in refusal("count torchvision:vit_b_32 --input 1x3x64x64")


def test_timm():
    pytest.importorskip("timm")

    assert report_of("count timm:resnet18.a1_in1k").matmul_flops == 3_628_146_688
    report = report_of("count timm:vit_tiny_patch16_224 --set img_size=32 --set depth=2 --checkpointing")
    assert report.module("patch_embed").phase("forward").macs == 2 * 2 * 192 * 3 * 16 * 16
    assert report.module("blocks.0.attn.qkv").phase("recompute").macs == 5 * 192 * 3 * 192
    assert "Did you mean 'resnet18'" in refusal("count timm:resent18")


@pytest.mark.parametrize(
    ("target", "module", "extra"),
    [
        ("torchvision:resnet18", "torchvision", "vision"),
        ("timm:resnet18", "timm", "vision"),
        ("hf:a/b", "huggingface_hub", "hf"),
        ("hf:config.json", "transformers", "hf"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, target, module, extra):
    with open("config.json", "w") as file:
        file.write('{"model_type": "gpt2"}')
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, "flopwatch.targets.hf.model", raising=False)

    assert f"pip install 'flopwatch[{extra}]'" in refusal(f"count {target}")
