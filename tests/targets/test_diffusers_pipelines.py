"""A pipeline that is counted from its config files, against the real one under torch's own counter."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import flopwatch as fw
from tests.cli.commands import refusal, report_of

pytest.importorskip("diffusers")
pytest.importorskip("transformers")

from flopwatch.targets.hf.diffusion.pipelines import CHECKED
from tests.targets import tiny_pipelines as tiny

PROMPT = {"prompt": "a cat"}
SIDES = {"height": 16, "width": 24}
NO_BINS = {"use_resolution_binning": False}
CASES = {
    "sd": (tiny.stable_diffusion, {}, PROMPT),
    "sd without guidance": (
        tiny.stable_diffusion,
        {"size": (16, 24), "batch": 3, "settings": {"guidance_scale": 1}},
        {"prompt": ["a cat"] * 3, "guidance_scale": 1, **SIDES},
    ),
    "sdxl": (tiny.sdxl, {"size": (16, 24)}, PROMPT | SIDES),
    "dit": (tiny.dit, {"batch": 2}, {"class_labels": [5, 7]}),
    "pixart": (tiny.pixart, {"size": (16, 24), "settings": NO_BINS}, PROMPT | SIDES | NO_BINS),
    "flux": (tiny.flux, {"size": (16, 24), "seq": 20}, {**PROMPT, **SIDES, "max_sequence_length": 20}),
    "sd3": (tiny.sd3, {}, PROMPT),
}


def saved(make):
    """The real pipeline, whose configs are in the folder "pipe". Its weights and vocabularies are not."""
    pipeline = make()
    pipeline.set_progress_bar_config(disable=True)
    pipeline.save_pretrained("pipe")
    for path in Path("pipe").glob("*/*"):
        if not path.name.endswith("config.json"):
            path.unlink()
    return pipeline


def models_of(pipeline):
    parts = {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}
    return torch.nn.ModuleDict(parts).eval()


def torchs_macs(run):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("case", CASES)
def test_macs_equal_those_of_the_real_pipeline(case):
    make, options, arguments = CASES[case]
    pipeline = saved(make)
    params = sum(weight.numel() for weight in models_of(pipeline).parameters())

    report = fw.count_target("hf:pipe", steps=3, **options)

    assert report.macs == torchs_macs(partial(pipeline, num_inference_steps=3, output_type="pt", **arguments))
    assert (report.params, report.uncounted, report.run.weight_free) == (params, {}, True)
    assert type(pipeline).__name__ in CHECKED


def test_repeated_steps_have_the_rows_and_calls_of_steps_that_ran():
    pipeline = saved(tiny.stable_diffusion)
    with fw.Counter(models_of(pipeline)) as counter:
        pipeline("a cat", num_inference_steps=4, output_type="pt")
    real = counter.report.module("unet")

    report = report_of("count hf:pipe --steps 4")

    def figures(unet):
        return unet.flops, {each.path: each.calls for each in unet.modules}, unet.op("aten::convolution").bytes

    assert figures(report.module("unet")) == figures(real)
    assert report.run.inputs == "StableDiffusionPipeline, 16x16 pixels, 4 steps"
    notes = " ".join(report.run.notes)
    assert "StableDiffusionPipeline for 16x16 pixels in 4 steps" in notes
    assert "unet: 5 calls on 2x4x8x8" in notes
    assert "PNDMScheduler takes 5 turns for 4 steps" in notes
    assert "sees each image 2 times in a step. To turn that off: --set guidance_scale=1" in notes
    assert "has not been checked" not in notes


def test_the_denoiser_runs_once_however_many_steps_there_are(monkeypatch):
    layer, ran = type(saved(tiny.dit).transformer.pos_embed), []
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda *args: ran.append(1) or forward(*args))

    report = report_of("count hf:pipe --steps 20")

    assert (len(ran), report.module("transformer.pos_embed").modules[0].calls) == (1, 20)


def test_a_pipeline_that_was_not_checked_says_so():
    pipeline = saved(tiny.ddpm)

    report = report_of("count hf:pipe/model_index.json --steps 5")

    assert report.macs == torchs_macs(partial(pipeline, num_inference_steps=5))
    assert "has not been checked against a real run" in " ".join(report.run.notes)


def test_compare_sweeps_the_steps_and_calls_no_image_a_forward_step():
    one_step = torchs_macs(partial(saved(tiny.ddpm), num_inference_steps=1))

    table = fw.compare("hf:pipe", steps="2,5", columns="macs")

    assert [(row["steps"], row["macs"]) for row in table.rows] == [(2, 2 * one_step), (5, 5 * one_step)]
    assert table.caption.startswith("One call of the whole pipeline")


def test_a_hub_id_names_a_pipeline_or_one_of_its_models(monkeypatch):
    pipeline = saved(tiny.dit)
    folder = Path("cache/models--someone--dit")
    shutil.copytree("pipe", folder / "snapshots" / ("0" * 40))
    (folder / "refs").mkdir()
    (folder / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    whole, part = report_of("count hf:someone/dit --steps 3"), report_of("count hf:someone/dit/transformer --size 16")

    assert whole.macs == torchs_macs(partial(pipeline, [0], num_inference_steps=3))
    assert whole.module("transformer").macs == 3 * 2 * part.macs  # With guidance.


def test_what_a_pipeline_refuses():
    saved(tiny.flux)
    for flags, message in {
        "--size 18 --steps 1": "Give --size 16x16",
        "--size 16 --seq 600": "max_sequence_length",
        "--backward": "cannot be trained",
        "--input 1x3": "takes no --input",
        "--set guidance_scal=1": "Did you mean 'guidance_scale'",
        "--set transformer.num_layer=1": "Did you mean 'num_layers'",
        "--set height=16": "--size",
        "--formula": "is a pipeline, and has no formula",
        "--decode": "keeps no KV cache",
        "--steps 1M": "past the limit",
    }.items():
        assert message in refusal(f"count hf:pipe {flags}")
    assert "--steps is for a diffusers pipeline" in refusal("count hf:pipe/vae --steps 2")

    index = json.loads(Path("pipe/model_index.json").read_text())
    Path("pipe/model_index.json").write_text(json.dumps({**index, "vae": ["my_code", "MyDecoder"]}))
    assert "Cannot build the vae of hf:pipe, a MyDecoder of my_code" in refusal("count hf:pipe")
    Path("pipe/model_index.json").write_text(json.dumps(index))
    Path("pipe/vae/config.json").unlink()
    assert "Cannot find vae/config.json" in refusal("count hf:pipe")
