"""Records the two steps of a request, without weights: its prefill, and its last decode step."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.planning.forecasts.recording import UnevenWorkError, record
from flopwatch.planning.forecasts.serving.rewriting import (
    Caches,
    rewritten,
    with_cache_in_place,
    with_fused_attention,
    with_fused_kernels,
)
from flopwatch.planning.forecasts.work import Work
from flopwatch.planning.inference import decode_with, prefill_with
from flopwatch.targets.user_models import is_transformers_model

_OF_COUNTS_ONLY = ("Prefill:", "Decode:", "Attention is written out", "Choices that weights", "Quantized weights have")
"""Notes that are true of the counted steps, and not of the engine's."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    prefill: Work
    decode: Work
    caches: Caches
    seq: int
    output_tokens: int
    dtype: str
    chosen: float
    """The experts that a token chooses in one layer."""
    run: float
    """Those that the model's code runs for it. Some run them all."""

    @cached_property
    def fused(self) -> tuple[Work, Work]:
        return rewritten(self.prefill, with_fused_kernels), rewritten(self.decode, with_fused_kernels)

    @property
    def notes(self) -> list[str]:
        counted = dict.fromkeys((*self.prefill.notes, *self.decode.notes))
        notes = [each for each in counted if not each.startswith(_OF_COUNTS_ONLY)]
        if self.caches.is_latent:
            notes.append(
                "The cache stays compressed, and attention works on it directly, as engines do. Each "
                "tensor-parallel rank holds all of it."
            )
        if self.chosen:
            notes.append(
                f"Each token is taken to choose {self.chosen:g} of the {self.decode.experts:,} experts at random, and "
                "only chosen ones are read. Real tokens favour some, which helps a small batch and hinders --ep."
            )
        if round(self.run) > self.chosen > 0:
            notes.append("The activations are those of the model's code, which runs more experts than an engine does.")
        return notes


def record_steps(name: str, seq: int, output_tokens: int, precision: str, **options: Any) -> Steps:
    """`options` are those of `count_target`."""

    def check(model: Any) -> None:
        if is_transformers_model(model) and model.config.is_encoder_decoder:
            raise InputError(f"--serve is for models that continue a prompt, and {name} has an encoder and a decoder.")

    def step(count: Any, tokens: int) -> Work:
        text_only = [f"input_ids=1x{tokens}:int64"] if name.startswith("hf:") else []  # Or it would be given an image.
        work = record(name, run=count, check=check, inputs=text_only, seq=tokens, precision=precision, **options)
        return rewritten(work, partial(with_fused_attention, dtype=dtype))

    dtype = PRECISIONS[precision].weights
    prefill = step(prefill_with, seq)
    try:
        decode, caches = with_cache_in_place(step(decode_with, seq + output_tokens - 1))
    except UnevenWorkError:
        raise
    except InputError as error:
        cause = str(error).partition(" Check --")[0]  # The prompt alone ran, so other flags are not at fault.
        raise InputError(f"{cause} Lower --seq {seq:,} or --output-tokens {output_tokens:,}.") from error
    if not any(caches.held[unit.path] for unit in decode.blocks):
        raise InputError(f"--serve follows the cache of a model's repeated blocks, and found none in {name}.")
    return Steps(
        prefill=prefill,
        decode=replace(decode, key_heads=caches.key_heads),
        caches=caches,
        seq=seq,
        output_tokens=output_tokens,
        dtype=dtype,
        chosen=min(decode.experts_run, decode.experts_chosen or decode.experts_run),
        run=decode.experts_run,
    )
