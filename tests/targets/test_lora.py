"""`--lora`, against PEFT's own `get_peft_model` and the CPU allocator's record."""

import sys
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import flopwatch as fw
from flopwatch.errors import InputError
from tests.cli.commands import hf
from tests.targets.recipe_models import KEYS, LAYERS, LINEARS, WIDTH, config_in, notes_of

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

LLAMA_3 = f"hf:{Path(__file__).parents[2] / 'examples/configs/llama-3-8b'}"
OWN_MODEL = """
import torch
from torch import nn

def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(32, 5)), torch.ones(2, 7, 32)

def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8, 2)), torch.ones(1, 3, 3, 3)
"""


def trainable(report):
    return report.trainable_params


def test_llama_3_trains_as_many_parameters_as_published():
    report = fw.count_target(LLAMA_3, lora=16, seq=4, settings={"num_hidden_layers": 2})

    assert trainable(report) * 16 == 41_943_040
    assert "LoRA of rank 16 on every linear layer but the head" in report.run.recipe


@pytest.mark.parametrize("model_type", ["llama", "mixtral", "gpt2"])
def test_the_adapters_are_those_of_get_peft_model(tmp_path, model_type):
    target = config_in(tmp_path, model_type)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=model_type == "gpt2")
    expected = peft.get_peft_model(model, config).get_nb_trainable_parameters()

    report = fw.count_target(target, lora=4, seq=8, backward=True)

    assert "Not put back" not in notes_of(report)
    assert (trainable(report), report.params) == expected
    assert ("adapts the fused experts" in notes_of(report)) == any(
        "experts.lora_A" in name for name in model.state_dict()
    )


@pytest.mark.parametrize("names", ["q_proj,v_proj", ["q_proj", "v_proj"], r".*\.[qv]_proj"])
def test_named_layers(tmp_path, names):
    report = fw.count_target(config_in(tmp_path), lora=4, lora_targets=names, seq=8)

    assert trainable(report) == 4 * LAYERS * (3 * WIDTH + KEYS)


@pytest.mark.parametrize("weight_free", [False, True])
def test_a_users_encoder_is_adapted_but_for_its_head(weight_free):
    Path("own.py").write_text(OWN_MODEL)

    report = fw.count_target("own.py:encoder", lora=2, backward=True, weight_free=weight_free)

    assert trainable(report) == 2 * 2 * ((32 + 96) + (32 + 32) + 2 * (32 + 64))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("own.py:convolutions", {}, r"has none but its head \(2\)"),
        ("own.py:encoder", {"lora_targets": "linear1,linaer2"}, "no layer named 'linaer2'. Did you mean 'linear2'"),
        ("own.py:encoder", {"lora_targets": "norm1"}, "no layer that it supports"),
    ],
)
def test_refusals(target, options, message):
    Path("own.py").write_text(OWN_MODEL)

    with pytest.raises(InputError, match=message):
        fw.count_target(target, lora=2, **options)


def test_without_peft(monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)

    with pytest.raises(InputError, match=r"--lora needs peft.*flopwatch\[recipes\]"):
        fw.count_target("example:gpt", lora=2)


def allocator_peak(load, ids):
    """Of the second step, in a record that starts before the model is loaded."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        model = load()
        optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
        for name in ("first", "second"):
            optimizer.zero_grad()
            with torch.profiler.record_function(name):
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
                optimizer.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    start = next(index for index, event in enumerate(events) if event.name() == "second")
    return max(list(accumulate(event.nbytes() if event.name() == "[memory]" else 0 for event in events))[start:])


@pytest.mark.parametrize("quantize", [None, "nf4", "int8"])
def test_the_peak_is_the_allocators(tmp_path, quantize):
    bnb = pytest.importorskip("bitsandbytes")
    target, ids = config_in(tmp_path, dtype="float32"), torch.ones(8, 64, dtype=torch.int64)
    original = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    original.save_pretrained(tmp_path / "saved")
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    bits = quantize and transformers.BitsAndBytesConfig(**(nf4 if quantize == "nf4" else {"load_in_8bit": True}))

    def load(path_of_cuda=False):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "saved", quantization_config=bits, device_map="cpu"
        )
        for weight in model.parameters():
            if weight.is_floating_point():  # They lie in the mapped file, of which the allocator knows nothing.
                weight.data = weight.data.clone()
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")).train()
        for layer in model.modules():
            if path_of_cuda and isinstance(layer, bnb.nn.Linear8bitLt):
                layer.eval()
        return model

    options = {"lora": 8, "quantize": quantize, "batch": 8, "seq": 64, "optimizer": "adamw", "memory": True}
    real, weight_free = (fw.count_target(target, weight_free=each, **options) for each in (False, True))

    expected = allocator_peak(load, ids)
    assert trainable(real) == 8 * sum(map(sum, LINEARS))
    assert real.peak_bytes == pytest.approx(expected, rel=0.03)
    if quantize == "int8":
        # A CPU trains by unpacking each weight. CUDA, which meta follows, multiplies in int8, as a CPU does in eval.
        expected = allocator_peak(lambda: load(path_of_cuda=True), ids)
    assert weight_free.peak_bytes == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("pattern", ["*_proj", "q_proj,.*_proj", "q_proj$"])
def test_a_pattern_that_fails_is_said_to_be_a_regular_expression(tmp_path, pattern):
    with pytest.raises(fw.InputError, match="read as a regular expression"):
        fw.count_target(config_in(tmp_path), lora=4, lora_targets=pattern, seq=8)


def test_mamba_gets_adapters_where_peft_allows_them(tmp_path):
    sizes = {"hidden_size": 16, "state_size": 4, "time_step_rank": 2, "num_hidden_layers": 1, "vocab_size": 32}
    target = hf(tmp_path, {"model_type": "mamba", **sizes})
    report = fw.count_target(target, lora=4, lora_targets=None, seq=4)

    in_proj, x_proj = 16 + 64, 32 + 2 + 2 * 4  # The model reads dt_proj's weight, and never calls it.
    assert report.trainable_params == 4 * (in_proj + x_proj)
    assert "LoRA leaves out backbone.layers.0.mixer.out_proj" in " ".join(report.run.notes)
    assert "Not quantized: backbone.layers.0.mixer.dt_proj" in notes_of(fw.count_target(target, quantize="nf4", seq=4))
    with pytest.raises(fw.InputError, match="PEFT does not adapt out_proj"):
        fw.count_target(target, lora=4, lora_targets="out_proj", seq=4)


def test_adapters_on_fused_experts_tie_nothing_and_leave_nothing(tmp_path):
    target = hf(tmp_path, model_type="mixtral", architectures=["MixtralForCausalLM"], num_local_experts=4)
    report = fw.count_target(target, lora=4, seq=8, optimizer="adamw", hardware="v100-sxm-32gb", precision="16-true")

    assert not sum(module.tied_params for module in report.modules)
    assert "Not put back" not in " ".join(report.run.notes)


def test_adapted_layers_are_no_blocks_to_checkpoint(tmp_path):
    layers = "nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 2)"
    (tmp_path / "flat.py").write_text(f"from torch import nn\nmodel = nn.Sequential({layers})")

    with pytest.raises(fw.InputError, match="no repeated blocks"):
        fw.count_target(f"{tmp_path}/flat.py:model", inputs="2x8", lora=2, checkpointing=True)
