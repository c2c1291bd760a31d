"""`--quantize` and a config's `quantization_config`: bytes by arithmetic, and the same work as without them."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.errors import InputError
from flopwatch.targets.quantization.packings import Blocks, Float8, Int4
from flopwatch.targets.quantization.weights import quantized
from tests.cli.commands import hf
from tests.targets.recipe_models import (
    ATTENTION,
    EXPERTS,
    HIDDEN,
    LAYERS,
    LINEARS,
    MLP,
    OTHERS,
    VOCABULARY,
    WIDTH,
    config_in,
    elements,
    notes_of,
)

transformers = pytest.importorskip("transformers")
pytest.importorskip("bitsandbytes")
pytest.importorskip("peft")

OWN_MODEL = """
import torch
from torch import nn

def wide(rows=2048):
    return nn.Sequential(nn.Linear(256, 1024, bias=False), nn.Linear(1024, 1, bias=False)), torch.ones(rows, 256)

def odd():
    shared = nn.Linear(64, 64)
    return nn.Sequential(nn.Linear(10, 64), shared, shared, nn.Linear(64, 3)), torch.ones(2, 10)

def head():
    return nn.Sequential(nn.Linear(64, 64)), torch.ones(2, 64)
"""


def nf4_bytes(n, k):
    """A byte for 64 weights' scale, a float for 256 of those, their mean, and a table of codes for each level."""
    return n * k // 2 + n * k // 64 + 4 * -(-n * k // (64 * 256)) + 4 + 4 * 16 + 4 * 256


def gptq_bytes(n, k, bits=4, group=128):
    return n * k * bits // 8 + (k // group) * (2 * n + n * bits // 8) + 4 * k


def count(target, **options):
    report = fw.count_target(target, **{"seq": 8, "memory": True, **options})
    assert not report.uncounted
    return report


NAMED = {
    "nf4": nf4_bytes,
    "int8": lambda n, k: n * k + 4 * n,
    "int4": lambda n, k: n * k // 2 + 4 * n * k // 128,
    "fp8": lambda n, k: n * k + 4,
}


@pytest.mark.parametrize("name", NAMED)
def test_a_named_format(tmp_path, name):
    target = config_in(tmp_path)
    plain = count(target, lora=4, backward=True)
    for options in ({"weight_free": False}, {}, {"hardware": "h100-sxm"}):
        report = count(target, quantize=name, lora=4, backward=True, **options)

        adapters = 4 * sum(map(sum, LINEARS))
        assert report.params == OTHERS + elements(LINEARS) + adapters
        assert report.macs == plain.macs
        assert report.memory.parameters == 2 * OTHERS + sum(NAMED[name](*each) for each in LINEARS) + 4 * adapters
        assert f"{name} weights" in report.run.recipe.lower()


@pytest.mark.parametrize("options", [{"weight_free": False}, {"hardware": "h100-sxm"}])
def test_nf4_multiplies_in_the_dtype_of_autocast(tmp_path, options):
    report = count(config_in(tmp_path), quantize="nf4", precision="bf16-mixed", **options)

    assert {row.dtype for row in report.rows if row.macs and row.module.endswith("_proj")} == {"bfloat16"}


def test_bitsandbytes_leaves_what_transformers_keeps_wide(tmp_path):
    report = count(config_in(tmp_path, "t5", d_ff=64, d_kv=32), quantize="nf4", lora=2, backward=True)

    assert "Not quantized: encoder.block.0.layer.1.DenseReluDense.wo and" in notes_of(report)


def test_fp8_stores_what_torchao_does():
    torchao = pytest.importorskip("torchao.quantization")
    theirs = torchao.Float8Tensor.from_hp(weight := torch.randn(32, 64), granularity=torchao.PerTensor())

    codes, scale = quantized(weight, Float8(), False).parts()

    assert torch.equal(codes.float(), theirs.qdata.float())
    assert torch.equal(scale.flatten(), theirs.scale.flatten())


@pytest.mark.parametrize(
    ("packing", "error"),
    [
        (Float8(), 0.05),
        (Int4(32, False), 0.1),
        (Blocks(bits=8, block=(1, 0), scale_dtype=torch.float16), 0.01),
        (Blocks(bits=5, block=(20, 24), scale_dtype=torch.float16), 0.1),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_real_layer_still_computes_its_product(packing, error, mode):
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 48), torch.randn(5, 3, 64).transpose(0, 1).requires_grad_()
    expected = layer(x)
    layer.weight = quantized(layer.weight.detach(), packing, False)

    with mode():
        result = layer(x)

    assert 0 < (result - expected).norm() < error * expected.norm()
    if result.requires_grad:
        ours, theirs = (torch.autograd.grad(each.square().sum(), x)[0] for each in (result, expected))
        assert (ours - theirs).norm() < 2 * error * theirs.norm()


@pytest.mark.parametrize(
    ("name", "rows", "scratch"),
    [
        ("nf4", 2048, 4 * 256 * 1024),
        ("nf4", 4, 0),
        ("int8", 2048, 2048 * (256 + 4 * 1024 + 2 * 1024)),
    ],
)
def test_a_gpu_holds_what_bitsandbytes_makes_inside_its_operators(name, rows, scratch):
    """CUDA's nf4 unpacks the weight, but for a few rows. Its int8 has codes, int32 sums and a half result."""
    Path("own.py").write_text(OWN_MODEL)

    report = count(
        "own.py:wide", settings={"rows": rows}, seq=None, quantize=name, weight_free=True, hardware="a100-sxm-80gb"
    )

    held = report.peak_bytes - report.memory.parameters
    assert held == pytest.approx(4 * rows * (256 + 1024) + scratch, rel=0.002)


@pytest.mark.parametrize("name", ["int4", "nf4"])
def test_layers_that_are_shared_or_do_not_fit(name):
    Path("own.py").write_text(OWN_MODEL)

    report = count("own.py:odd", seq=None, quantize=name)

    assert (report.params, report.macs) == (11 * 64 + 65 * 64 + 65 * 3, 2 * 64 * (10 + 2 * 64 + 3))
    assert ("Not quantized: 0, since int4 needs inputs" in notes_of(report)) == (name == "int4")


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("example:gpt", {"quantize": "nf5"}, "no format 'nf5'. Did you mean 'nf4'"),
        ("example:gpt", {"quantize": "fp8", "hardware": "a100-sxm-80gb"}, "A100.* has no fp8 arithmetic"),
        ("example:gpt", {"quantize": "int4", "hardware": "t4"}, "T4 has no bfloat16 arithmetic"),
        ("example:gpt", {"quantize": "int8", "optimizer": "adamw"}, "cannot be trained. Add --lora"),
        ("own.py:head", {"quantize": "int8"}, "for linear layers but the head"),
    ],
)
def test_refusals(target, options, message):
    Path("own.py").write_text(OWN_MODEL)

    with pytest.raises(InputError, match=message):
        fw.count_target(target, **options)


def test_without_bitsandbytes(tmp_path, monkeypatch):
    target = config_in(tmp_path, quantization_config={"load_in_8bit": True})
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)

    assert "not applied, since it needs bitsandbytes" in notes_of(count(target))
    with pytest.raises(InputError, match=r"needs bitsandbytes.*flopwatch\[recipes\]"):
        count(target, quantize="nf4")


def compressed(layout, ignore=("lm_head",), **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ignore}


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CONFIGS = {
    "nf4": ({"quant_method": "bitsandbytes", **NF4}, nf4_bytes),
    "fp4": ({"load_in_4bit": True}, lambda n, k: n * k // 2 + 4 * n * k // 64 + 4 * 16),
    "int8": ({"load_in_8bit": True}, NAMED["int8"]),
    "gptq": (GPTQ, gptq_bytes),
    "gptq, 3 bits by channel": (GPTQ | {"bits": 3, "group_size": -1}, lambda n, k: gptq_bytes(n, k, 3, k)),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64}, lambda n, k: gptq_bytes(n, k, 4, 64) - 4 * k),
    "fp8": (FP8, lambda n, k: n * k + 4 * -(-n // 128) * (k // 128)),
    "w4a16": (compressed("pack-quantized", num_bits=4, group_size=32), lambda n, k: n * k // 2 + 2 * n * k // 32),
    "w8": (compressed("int-quantized", num_bits=8, strategy="channel"), lambda n, k: n * k + 2 * n),
    "nvfp4": (
        compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16),
        lambda n, k: n * k // 2 + n * k // 16,
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_configs_method(tmp_path, name):
    fields, bytes_of = CONFIGS[name]

    report = count(config_in(tmp_path, quantization_config=fields))

    assert report.params == OTHERS + elements(LINEARS)
    assert report.memory.parameters == 2 * OTHERS + sum(bytes_of(*each) for each in LINEARS)
    assert report.module("model.layers.0.mlp").macs == 8 * elements(MLP)
    assert "as the config has them" in report.run.recipe


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, ATTENTION * LAYERS),
        (FP8 | {"modules_to_not_convert": ["model.layers.1", "gate"]}, ATTENTION + MLP),
        (FP8 | {"ignored_layers": ["down_proj"]}, MLP[2:] * LAYERS),
        (GPTQ | {"dynamic": {r"-:.*\.0\.mlp": {}}}, MLP),
    ],
)
def test_layers_that_a_config_leaves_out(tmp_path, fields, kept):
    bytes_of = CONFIGS[fields["quant_method"]][1]

    report = count(config_in(tmp_path, quantization_config=fields))

    saved = sum(2 * n * k - bytes_of(n, k) for n, k in LINEARS) - sum(2 * n * k - bytes_of(n, k) for n, k in kept)
    assert report.memory.parameters == 2 * report.params - saved


def test_compressed_tensors_holds_a_head_that_it_does_not_ignore(tmp_path):
    fields = compressed("int-quantized", ignore=["re:.*_proj$"], num_bits=8, strategy="channel")

    report = count(config_in(tmp_path, quantization_config=fields))

    assert report.memory.parameters == 2 * report.params - VOCABULARY * (WIDTH - 2)


@pytest.mark.parametrize("weight_free", [False, True])
def test_mxfp4_holds_only_the_experts(tmp_path, weight_free):
    target = config_in(tmp_path, "gpt_oss", quantization_config={"quant_method": "mxfp4"})

    plain, report = (count(target, quantize=each, weight_free=weight_free) for each in ("none", None))

    experts = LAYERS * EXPERTS * 3 * WIDTH * HIDDEN
    assert plain.memory.parameters == 2 * plain.params
    assert report.memory.parameters == plain.memory.parameters - 2 * experts + experts // 2 + experts // 32
    assert (report.params, report.active_params, report.macs) == (plain.params, plain.active_params, plain.macs)
    assert not any("dequantize" in row.op for row in report.rows)


def test_gpt_oss_20b_has_the_bytes_of_its_checkpoint(tmp_path):
    sizes = {"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    experts = {"num_local_experts": 32, "num_experts_per_tok": 4, "quantization_config": {"quant_method": "mxfp4"}}

    report = count(config_in(tmp_path, "gpt_oss", **sizes, **heads, **experts))

    assert report.memory.parameters == 13_761_264_768  # The total_size in its model.safetensors.index.json.


@pytest.mark.skipif(transformers.__version__ < "5", reason="Its experts are linear layers.")
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_fused_experts_multiply_in_fp8_where_the_device_can(tmp_path, implementation):
    target = config_in(tmp_path, "mixtral", quantization_config=FP8, experts_implementation=implementation)
    for hardware, dtype in (("h100-sxm", "float8_e4m3fn"), ("a100-sxm-80gb", "bfloat16")):
        report = count(target, hardware=hardware)

        rows = [row for row in report.rows if row.macs and row.module.endswith("experts")]
        assert {row.dtype for row in rows} == {dtype}
        assert sum(row.macs for row in rows) == LAYERS * 8 * 2 * elements(MLP)
        assert ("has no fp8 arithmetic" in notes_of(report)) == (hardware == "a100-sxm-80gb")
    assert "Not quantized: model.layers.0.mlp.experts and 1 more" in notes_of(count(target, quantize="nf4"))


def test_a_profile_times_no_stand_in(tmp_path):
    assert main(["profile", config_in(tmp_path, quantization_config=GPTQ), "--seq", "4", "-o", "timed.json"]) == 0

    assert "not applied, since the time of its own kernels" in notes_of(fw.load("timed.json"))


def test_a_model_that_fails_with_its_configs_format_is_counted_without(tmp_path, monkeypatch):
    plain = transformers.models.llama.modeling_llama.LlamaMLP.forward

    def forward(self, x):
        if not self.up_proj.weight.requires_grad:
            raise RuntimeError("frozen")
        return plain(self, x)

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)

    report = count(config_in(tmp_path, quantization_config=GPTQ))

    assert report.memory.parameters == 2 * report.params
    assert "not applied, since the model cannot run with it" in notes_of(report)


@pytest.mark.parametrize(
    ("fields", "options", "reason"),
    [
        ({"quant_method": "aqlm"}, {}, "flopwatch does not know the method 'aqlm'"),
        (GPTQ | {"bits": "four"}, {}, "its fields are not those of gptq"),
        (FP8 | {"ignored_layers": ["re:("]}, {}, "its fields are not those of fp8"),
        ({"quant_method": "mxfp4"}, {}, "the model has no"),
        (GPTQ, {"backward": True}, "quantized weights can be trained only with --lora"),
    ],
)
def test_what_cannot_be_followed_is_passed_over(tmp_path, fields, options, reason):
    report = count(config_in(tmp_path, quantization_config=fields), **options)

    assert report.memory.parameters == 2 * report.params
    assert f"The config's quantization is not applied, since {reason}" in notes_of(report)


@pytest.mark.parametrize(("stage", "is_told"), [("prefill", True), ("decode", False)])
def test_a_decode_step_has_no_note_on_the_kernels_of_its_prefill(tmp_path, stage, is_told):
    report = fw.count_target(hf(tmp_path), seq=8, stage=stage, quantize="nf4", hardware="h100-sxm")

    assert ("fused kernel" in " ".join(report.run.notes)) == is_told
