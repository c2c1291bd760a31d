"""diffusers' models from their configs, against papers, arithmetic and torch's own counter."""

import json
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flopwatch as fw
from tests.cli.commands import refusal, report_of

diffusers = pytest.importorskip("diffusers")

CONFIGS = Path(__file__).parents[2] / "examples" / "configs"
BLOCKS = {"num_layers": 1, "num_attention_heads": 2, "attention_head_dim": 8}
UNET = {
    "block_out_channels": [32],
    "down_block_types": ["CrossAttnDownBlock2D"],
    "layers_per_block": 1,
    "cross_attention_dim": 12,
}
ADDED = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 34}
STEP = {"timestep": (1,)}
TEXT = {**STEP, "encoder_hidden_states": (1, 5, 12)}
CASES = {
    "UNet2DModel": (
        {"block_out_channels": [32], "down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]},
        {"sample": (1, 3, 32, 48), **STEP},
    ),
    "UNet2DConditionModel": (
        {**UNET, **ADDED, "up_block_types": ["CrossAttnUpBlock2D"]},
        {"sample": (1, 4, 4, 6), **TEXT, "added_cond_kwargs": {"text_embeds": (1, 10), "time_ids": (1, 6)}},
    ),
    "ControlNetModel": (UNET, {"sample": (1, 4, 4, 6), **TEXT, "controlnet_cond": (1, 3, 32, 48)}),
    "SD3Transformer2DModel": (
        {**BLOCKS, "joint_attention_dim": 12, "caption_projection_dim": 16},
        {"hidden_states": (1, 16, 4, 6), **TEXT, "pooled_projections": (1, 2048)},
    ),
    "WanTransformer3DModel": ({**BLOCKS, "text_dim": 12, "ffn_dim": 8}, {"hidden_states": (1, 16, 8, 4, 6), **TEXT}),
    "AutoencoderKL": ({}, {"sample": (1, 3, 32, 48)}),
}


def config(kind, **fields):
    Path("config.json").write_text(json.dumps({"_class_name": kind, **fields}))
    return "hf:config.json"


def on_meta(shapes):
    return {
        name: on_meta(shape) if isinstance(shape, dict) else torch.ones(shape, device="meta")
        for name, shape in shapes.items()
    }


def torchs_macs(kind, fields, shapes):
    with torch.device("meta"):
        model = getattr(diffusers, kind).from_config(dict(fields))
    with FlopCounterMode(display=False) as counter:
        model(**on_meta(shapes))
    return counter.get_total_flops() // 2


def test_dit_xl_2_has_the_macs_of_its_paper():
    report = fw.count_target(f"hf:{CONFIGS}/dit-xl-2")

    assert report.macs == pytest.approx(118.6e9, rel=0.005)
    assert "assumed to shrink each side 8 times" in " ".join(report.run.notes)


def test_the_unet_of_stable_diffusion():
    folder = CONFIGS / "stable-diffusion-1.5" / "unet"
    shapes = {"sample": (1, 4, 64, 64), **STEP, "encoder_hidden_states": (1, 77, 768)}

    report = fw.count_target(f"hf:{folder}")

    assert report.macs == torchs_macs("UNet2DConditionModel", json.loads((folder / "config.json").read_text()), shapes)
    assert (round(report.params, -6), report.uncounted) == (860_000_000, {})
    assert "assumed to shrink" not in " ".join(report.run.notes)  # The VAE lies beside it.


def test_flux_equals_its_closed_form():
    width, image, text = 3072, (1024 // 16) ** 2, 512
    tokens = image + text
    block = 12 * width**2 * tokens + 2 * tokens**2 * width
    modulation = (19 * 12 + 38 * 3 + 2) * width**2
    ends = (2 * 64 * image + 4096 * text + 256 + 256 + 768 + 3 * width) * width

    report = fw.count_target(f"hf:{CONFIGS}/flux.1-dev/transformer")

    assert (report.macs, report.uncounted) == ((19 + 38) * block + modulation + ends, {})


@pytest.mark.parametrize("kind", CASES)
def test_inputs_follow_from_the_config(kind):
    fields, shapes = CASES[kind]
    seq = 5 if "encoder_hidden_states" in shapes else None

    report = fw.count_target(config(kind, **fields), size=(32, 48), seq=seq)

    assert (report.macs, report.uncounted) == (torchs_macs(kind, fields, shapes), {})


def test_flags_and_recipes():
    count = f"count {config('DiTTransformer2DModel', **BLOCKS)}"
    plain = report_of(f"{count} --size 64")

    assert report_of(f"{count} --input 3x4x8x8").macs == 3 * plain.macs
    assert report_of(f"{count} --size 128 --set vae_scale_factor=16 --batch 2 --real").macs == 2 * plain.macs
    assert report_of(f"{count} --size 64 --dtype bf16 --memory").memory.parameters < 3 * plain.params
    assert report_of(f"{count} --size 64 --checkpointing").phase("recompute").macs > 0
    assert report_of(f"{count} --size 64 --backward --lora 2 --lora-targets to_q").trainable_params == 2 * 2 * 16


def test_a_denoiser_has_a_formula():
    fields = {**BLOCKS, "sample_size": 8}
    model = diffusers.DiTTransformer2DModel(**fields).eval()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(torch.ones(3, 4, 22, 22), torch.ones(3), torch.zeros(3, dtype=torch.int64))

    formula = fw.formula(config("DiTTransformer2DModel", **fields))

    assert formula.macs(batch=3, size=22 * 8) == counter.get_total_flops() // 2


def test_layers_that_need_an_optional_input_are_named():
    report = fw.count_target(config("WanTransformer3DModel", **BLOCKS, image_dim=8), size=32)

    assert "condition_embedder.image_embedder" in report.run.notes[-1]


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("DiTTransformer2DModel", "--size 250", "multiples of 16, and 250x250 is none. Give --size 240x240"),
        ("DiTTransformer2DModel", "--seq 8", "gets none to set"),
        ("DiTTransformer2DModel", "--set num_layer=1", "Did you mean 'num_layers'"),
        ("DiTTransformer2DModel", "--set vae_scale_factor=0", "1 or more"),
        ("DiTTransformer2DModel", "--input class_label=1", "Did you mean 'class_labels'"),
        ("DiTTransformer2DModel", "--input 1x5x8x8", "Its inputs are hidden_states, timestep, class_labels"),
        ("DiTTransformer2DModl", "", "Did you mean 'DiTTransformer2DModel'"),
        ("DDIMScheduler", "", "is no ModelMixin"),
        ("PriorTransformer", "", "--input hidden_states=SHAPE"),
    ],
)
def test_refusals(kind, flags, message):
    assert message in refusal(f"count {config(kind, **BLOCKS)} {flags}")


def test_each_library_is_needed_only_for_its_own_configs(monkeypatch):
    target = config("DiTTransformer2DModel", **BLOCKS)
    monkeypatch.setitem(sys.modules, "flopwatch.targets.hf.model", None)
    assert fw.count_target(target).macs

    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.delitem(sys.modules, "flopwatch.targets.hf.diffusion.models")
    monkeypatch.delattr("flopwatch.targets.hf.diffusion.models")
    assert "pip install 'flopwatch[diffusers]'" in refusal(f"count {target}")
