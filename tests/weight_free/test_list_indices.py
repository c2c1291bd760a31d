"""Values that pass through a Python list as an index, as in Whisper's `generate`."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.capture.closed_forms import Fn


def written(lengths):
    lengths = lengths.clone()
    lengths[[0, 2]] = 4
    return lengths.sum()


@pytest.mark.parametrize(
    ("rows_of", "rows"),
    [
        (lambda lengths: lengths[[0, 2]].sum(), 2 + 5),
        (lambda lengths: lengths[None][:, [1]].sum(), 3),
        (lambda lengths: lengths[[False, True, True]].sum(), 3 + 5),
        (written, 4 + 3 + 4),
    ],
)
def test_a_list_keeps_known_values(rows_of, rows):
    model = Fn(lambda m, lengths: m.fc(torch.ones(int(rows_of(lengths + 0)), 3)), fc=nn.Linear(3, 4))

    assert fw.count(model, torch.tensor([2, 3, 5]), weight_free=True).macs == rows * 3 * 4


def test_an_index_that_follows_from_weights_is_still_refused():
    model = Fn(lambda m, x: int(torch.arange(9)[m.fc(x).long()].sum()), fc=nn.Linear(3, 4))

    with pytest.raises(fw.InputError, match="needs the values of a tensor"):
        fw.count(model, torch.ones(3), weight_free=True)


@pytest.mark.parametrize("language", ["en", None])
def test_whisper_generates_with_the_macs_of_a_real_run(language):
    transformers = pytest.importorskip("transformers")
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    stacks = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.WhisperConfig(vocab_size=40, d_model=8, max_source_positions=15, **stacks, **ids)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(**ids)
    vars(model.generation_config).update(
        is_multilingual=True, lang_to_id={"<|en|>": 2, "<|de|>": 3}, task_to_id={"transcribe": 4}
    )
    model.generation_config.no_timestamps_token_id = 39
    sound = torch.ones(2, 80, 30)

    def transcribe(**options):
        return model.generate(sound, language=language, max_new_tokens=5, **options)

    report = fw.count(transcribe, weight_free=True)

    assert report.macs == fw.count(lambda: transcribe(min_new_tokens=5)).macs
    assert "runs to its length limit" in " ".join(report.run.notes)


@pytest.mark.parametrize(("first", "last", "fits"), [(-5, 4, True), (0, 5, False), (-6, 0, False)])
def test_rows_outside_a_weight_are_refused_as_in_a_real_run(first, last, fits):
    class Positions(nn.Embedding):
        def forward(self, x):
            return x + self.weight[torch.arange(first, last + 1, device=x.device)]

    for weight_free in (False, True):
        with nullcontext() if fits else pytest.raises(IndexError, match="out of bounds"):
            fw.count(Positions(5, 2), torch.ones(2), weight_free=weight_free)
