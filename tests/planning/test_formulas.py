import json
import random
import shutil
import subprocess
import warnings
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.planning.formulas.polynomials import least_squares

LLAMA = f"hf:{Path(__file__).parents[2] / 'examples/configs/llama-3-8b'}"
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 300,
}
GROUPED = {**SMALL, "num_key_value_heads": 2}
ONE_LAYER = {**GROUPED, "num_hidden_layers": 1}
MODELS = {
    "dense": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "architectures": ["GPT2LMHeadModel"]},
    "grouped": {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **GROUPED},
    "experts": {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], **ONE_LAYER},
    "encoder-decoder": {"model_type": "t5", "d_model": 64, "num_layers": 1, "vocab_size": 300},
    "window": {"model_type": "mistral", "sliding_window": 37, "architectures": ["MistralForCausalLM"], **ONE_LAYER},
}


def target(folder, name):
    (folder / "config.json").write_text(json.dumps(MODELS[name]))
    return f"hf:{folder}"


class Text(nn.Module):
    """Embeds tokens into a width of 8, and hands them to `work`."""

    def __init__(self, work):
        super().__init__()
        self.embed, self.work = nn.Embedding(10, 8), work
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, ids):
        return self.work(self, self.embed(ids))


def formula_of(work, length=100):
    return fw.formula(Text(work), torch.zeros(1, length, dtype=torch.int64))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("dense", {}),
        ("grouped", {"checkpointing": True}),
        ("grouped", {"attention": "masked"}),
        ("grouped", {"stage": "prefill"}),
        ("experts", {"backward": True}),
        ("encoder-decoder", {}),
        ("window", {"stage": "decode"}),
    ],
)
def test_a_formula_equals_direct_counts_for_each_module_and_phase(tmp_path, name, options):
    named = target(tmp_path, name)
    formula = fw.formula(named, **options)
    draw = random.Random(name)
    for batch, seq in ((draw.randint(1, 40), draw.randint(1, top)) for top in (30, 1000)):
        report = fw.count_target(named, batch=batch, seq=seq, **options)
        assert formula.macs(batch=batch, seq=seq) == report.macs
        for phase, part in report.by_phase().items():
            assert formula.phase(phase).macs(batch=batch, seq=seq) == part.macs
        for path, part in report.by_module().items():
            assert formula.module(path).macs(batch=batch, seq=seq) == part.macs


@pytest.mark.parametrize(
    ("name", "options", "step"),
    [
        ("torchvision:resnet18", {}, 32),
        ("timm:vit_tiny_patch16_224", {"settings": {"dynamic_img_size": True, "depth": 1}}, 16),
    ],
)
def test_a_formula_in_an_images_side_holds_for_multiples_of_the_stride(name, options, step):
    formula = fw.formula(name, **options)
    draw = random.Random(0)
    for batch, size in ((draw.randint(1, 9), step * draw.randint(1, 40)) for _ in range(2)):
        assert formula.macs(batch=batch, size=size) == fw.count_target(name, batch=batch, size=size, **options).macs
    assert f"for size = {step}, {2 * step}, ..." in str(formula)
    with pytest.raises(fw.InputError, match="does not hold at size=225"):
        formula.macs(size=225)


def test_a_model_of_one_resolution_has_a_formula_in_the_batch():
    formula = fw.formula("torchvision:vit_b_32")
    assert formula.macs(batch=5) / 5e9 == pytest.approx(4.409, abs=5e-4)  # As torchvision publishes it.
    assert formula.notes[0].startswith("Only the batch varies")
    assert "--set image_size=448" in formula.notes[0]
    with pytest.raises(fw.InputError, match="cannot run on"):
        formula.macs(size=448)


def test_llama_has_the_closed_form():
    layers, width, inner, shared, vocabulary = 32, 4096, 14336, 1024, 128256
    weights = layers * (2 * width * width + 2 * width * shared + 3 * width * inner) + width * vocabulary
    scores = 2 * layers * width
    formula = fw.formula(LLAMA, backward=True)
    assert str(formula.phase("forward")) == f"{scores}*batch*seq**2 + {weights}*batch*seq"
    assert formula.phase("forward").latex() == r"262{,}144\,b\,s^{2} + 7{,}504{,}658{,}432\,b\,s"
    assert formula.phase("forward").attention_overtakes == weights // scores + 1
    assert formula.flops_per_token(seq="8k") == 6 * weights + 6 * scores * 8192
    assert formula.module("model.layers.3.mlp").phase("backward").macs(batch=3, seq=5000) == 90_000 * width * inner


def test_a_window_gives_two_pieces():
    def attend(model, x):
        return x @ x[:, -300:].mT

    formula = formula_of(attend)
    assert str(formula).splitlines() == [
        "8*batch*seq**2  for seq = 1, 2, ..., 299",
        "2400*batch*seq  for seq = 300, 301, ..., 262144",
    ]
    assert "no single polynomial" in formula.notes[0]
    assert formula.latex().startswith(r"\begin{cases} 8\,b\,s^{2} & s = 1, 2, \dots, 299 \\")


def test_a_masked_window_is_not_taken_for_dense_where_the_mask_is_too_large_to_read(tmp_path, monkeypatch):
    monkeypatch.setattr("flopwatch.weight_free.known_values.MAX_BYTES", 2**22)  # The real limit takes seconds to reach.
    formula = fw.formula(target(tmp_path, "window"), attention="masked", seq=64)
    pairs = sum(min(query + 1, 37) for query in range(700))
    assert formula.module("model.layers.0.self_attn (own)").macs(batch=3, seq=700) == 3 * pairs * 2 * 64
    assert any("counted dense" in note for note in formula.notes)


@pytest.mark.parametrize("block", [2, 5, 64])
def test_padding_to_blocks_is_never_approximated(block):
    formula = formula_of(lambda model, x: model.first(F.pad(x, (0, 0, 0, -x.shape[1] % block))), length=960)
    for seq in range(1, 200):
        if formula.covers(seq=seq):
            assert formula.macs(batch=3, seq=seq) == 3 * -(-seq // block) * block * 64
    assert formula.covers(seq=3 * block)
    assert not formula.covers(seq=3 * block + 1)


def test_modules_that_share_tokens_in_whole_numbers_have_a_polynomial_together():
    def share(model, x):
        return model.first(x[:, ::2]).sum() + model.second(x[:, 1::2]).sum()

    formula = formula_of(share)
    assert str(formula) == "64*batch*seq"
    with pytest.raises(fw.InputError, match="no polynomial by themselves"):
        formula.module("first")


def test_a_limit_of_the_model_is_found_and_kept():
    def limited(model, x):
        assert x.shape[1] <= 798, "too long"  # Near 8 x 100, so few runs fail: each scans the heap.
        return model.first(x)

    formula = formula_of(limited)
    assert formula.macs(seq=798) == 798 * 64
    assert formula.notes[0].startswith("It holds up to 798.")
    with pytest.raises(fw.InputError, match="too long"):
        formula.macs(seq=799)


def test_a_table_of_positions_that_is_read_by_index_ends_the_formula(tmp_path):
    fields = {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1, "max_target_positions": 48}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    formula = fw.formula(f"hf:{tmp_path}")
    assert formula.covers(seq=48)
    with pytest.raises(fw.InputError, match="out of bounds"):
        formula.macs(seq=49)


def test_a_mask_from_numpy_does_not_fill_the_memory():
    def masked(model, x):
        length = x.shape[1]
        assert length < 10_000, "The mask would take gigabytes."
        return (x @ x.mT).masked_fill(torch.from_numpy(np.triu(np.ones((length, length))) > 0), 0)

    formula = formula_of(masked)
    assert str(formula) == "8*batch*seq**2"
    assert "real memory" in formula.notes[0]


def test_a_loop_over_tokens_is_checked_at_short_lengths_and_says_so():
    formula = formula_of(lambda model, x: [model.first(token) for token in x.unbind(1)], length=16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert formula.macs(batch=2, seq=32) == 2 * 32 * 64
    with pytest.warns(UserWarning, match="only up to seq=32"):
        assert formula.macs(seq=1000) == 64_000


@pytest.mark.parametrize("rows", [lambda batch: min(batch, 20), lambda batch: batch + batch % 2])
def test_what_is_no_polynomial_in_the_batch_is_refused(rows):
    with pytest.raises(fw.InputError, match="batch"):
        formula_of(lambda model, x: model.first(x[:1].expand(rows(len(x)), -1, -1)))


def test_the_users_model_and_random_state_stay():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout())
    image, state = torch.ones(2, 3, 8, 8), torch.get_rng_state()
    python_state = random.getstate()
    # Batch norm cannot train on one pixel.
    assert str(fw.formula(model, image).phase("forward")) == "12*batch*size**2  for size = 2, 3, ..., 128"
    assert model[1].num_batches_tracked == 0
    assert model.training
    assert torch.equal(state, torch.get_rng_state())
    assert python_state == random.getstate()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fw.formula("example:gpt", sequence=5), "Did you mean 'seq'|takes no 'sequence'"),
        (lambda: fw.formula(nn.Linear(2, 2), torch.ones(1, 2), lora=4), "takes no 'lora'"),
        (lambda: fw.formula("example:gpt", weight_free=False), "Leave out --real"),
        (lambda: fw.formula(nn.Linear(2, 2), torch.ones(1, 2)).macs(seq=3), "the batch alone"),
        (lambda: fw.formula(nn.Linear(2, 2), torch.ones(1, 2)).macs(batch=1.5), "whole number"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(fw.InputError, match=message):
        call()


def test_the_command_prints_and_saves(tmp_path, capsys):
    files = {extension: tmp_path / f"formula{extension}" for extension in (".json", ".tex", ".md", ".html")}
    outputs = [word for file in files.values() for word in ("-o", str(file))]
    assert main(["count", target(tmp_path, "grouped"), "--formula", "--backward", *outputs]) == 0
    weights = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96) + 64 * 300
    printed = capsys.readouterr().out
    assert f"256*batch*seq**2 + {weights}*batch*seq" in printed
    assert "times 6N" in printed
    saved = json.loads(files[".json"].read_text())
    assert saved["phases"]["forward"]["terms"] == [[["256", 1, 2], [str(weights), 1, 1]]]
    assert eval(saved["modules"]["lm_head"]["text"], {"batch": 2, "seq": 5}) == 3 * 10 * 64 * 300
    assert main(["count", "example:gpt", "--formula", "--memory"]) == 2


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    model = Text(lambda model, x: getattr(model, "a_%&#")(x @ x[:, -30:].mT @ x[:, -30:]))
    model.add_module("a_%&#", nn.Linear(8, 8))
    fw.formula(model, torch.zeros(1, 9, dtype=torch.int64)).save(tmp_path / "formula.tex")
    page = r"\documentclass{article}\usepackage{amsmath,booktabs}\begin{document}\input{formula}\end{document}"
    (tmp_path / "paper.tex").write_text(page)
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    assert r"a\_\%\&\#" in (tmp_path / "formula.tex").read_text()


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(-9, 9), min_size=5, max_size=5), min_size=2, max_size=5))
def test_least_squares_leaves_numpys_residual(vectors):
    target, *columns = vectors
    matrix = np.array(columns, dtype=float).T
    factors = least_squares(columns, target)
    assert all(isinstance(factor, Fraction) for factor in factors)
    assert matrix @ np.array(factors, dtype=float) == pytest.approx(
        matrix @ np.linalg.lstsq(matrix, target)[0], abs=1e-6
    )
