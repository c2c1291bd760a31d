"""Counts a model from its name, as `flopwatch count` does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from flopwatch.counting.count import count_with, options_for
from flopwatch.errors import InputError
from flopwatch.hardware.precisions import PRECISIONS
from flopwatch.planning.inference import decode_with, prefill_with
from flopwatch.report.records import Attention, Hardware
from flopwatch.report.report import Report
from flopwatch.state.update import check_update
from flopwatch.targets import next_token_loss as losses
from flopwatch.targets.measuring import Measure, measure_target
from flopwatch.targets.notation import parse_dtype
from flopwatch.targets.onnx_file import count_onnx, is_onnx
from flopwatch.targets.target import Inputs, Request, Target, make_request

_STAGES = {"prefill": prefill_with, "decode": decode_with}


def count_target(
    target: str,
    *,
    inputs: Sequence[str] | str = (),
    settings: Mapping[str, Any] | None = None,
    batch: int | None = None,
    seq: int | None = None,
    dtype: torch.dtype | str | None = None,
    backward: bool = False,
    optimizer: str | None = None,
    checkpointing: bool = False,
    stage: Literal["prefill", "decode"] | None = None,
    attention: Attention = "dense",
    weight_free: bool | None = None,
    memory: bool = False,
    strict: bool = False,
    trust_remote_code: bool = False,
    hardware: Hardware | str | None = None,
    precision: str | None = None,
    lora: int | None = None,
    lora_targets: Sequence[str] | str | None = (),
    quantize: str | None = None,
    chunked_loss: bool = False,
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
    mode: Literal["train", "eval"] | None = None,
    next_token_loss: bool = False,
    size: int | tuple[int, int] | str | None = None,
    steps: int | None = None,
) -> Report:
    """Build the model that `target` names, such as "hf:openai-community/gpt2", and count one step of it.

    Args:
        target: Any target of the command line.
        inputs: Shapes as `--input` takes them, such as "1x3x224x224". Library targets have defaults.
        settings: Changes to the config, or keyword arguments for the function that builds the model.
        batch: Samples in the step.
        seq: Tokens in a sample. For a decode step, the tokens that are already in the cache.
        size: An image's side in pixels, or its height and width.
        steps: The denoising steps of a diffusers pipeline. By default its own number.
        dtype: Of weights and inputs. By default an `hf:` config's own, and otherwise the model's.
        backward: Count a training step.
        optimizer: A name such as "adamw". It implies `backward`.
        checkpointing: Recompute each block's activations in backward. It implies `backward`.
        stage: Count this part of text generation, in place of a plain forward pass.
        attention: As for `flopwatch.count`, and so are `memory` and `strict`.
        weight_free: By default true for library targets, and false for the user's own code and files.
        trust_remote_code: Run the Python code that an `hf:` config points to.
        hardware: As for `flopwatch.count`, and so are `precision`, `accumulate` and `optimizer_in_backward`.
        lora: Freeze the model, and train LoRA adapters of this rank on every linear layer but the head.
        lora_targets: The names of the layers to adapt in their place, such as "q_proj,v_proj".
        quantize: Store the linear layers' weights as "nf4", "int8", "int4" or "fp8". "none" passes over a config's own.
        chunked_loss: Work out a language model's loss a piece at a time. It implies `backward`.
        mode: By default the user's model keeps its own, and a library's is in train mode only for a training step.
        next_token_loss: Give a language model that returns only logits their cross-entropy. It implies `backward`.
    """
    options = {name: value for name, value in locals().items() if name != "target"}
    if not isinstance(target, str):
        raise InputError('A target is a name, such as "torchvision:resnet50". To count a module, use flopwatch.count.')
    if is_onnx(target):
        return count_onnx(target, **options)
    return measure_target(target, *step_for(**options))


def step_for(
    *,
    dtype: torch.dtype | str | None = None,
    backward: bool = False,
    optimizer: str | None = None,
    checkpointing: bool = False,
    stage: str | None = None,
    attention: Attention = "dense",
    memory: bool = False,
    strict: bool = False,
    hardware: Hardware | str | None = None,
    precision: str | None = None,
    chunked_loss: bool = False,
    accumulate: int = 1,
    optimizer_in_backward: bool = False,
    next_token_loss: bool = False,
    run: Callable[..., Report] | None = None,
    **model: Any,
) -> tuple[Request, Measure]:
    """From the keywords of `count_target`: what to build, and how to count a step of it.

    `run` takes the place of `count_with`, such as to time the step too.
    """
    training = {
        "--backward": backward,
        "--optimizer": optimizer is not None,
        "--checkpointing": checkpointing,
        "--chunked-loss": chunked_loss,
        "--next-token-loss": next_token_loss,
        "--accumulate": accumulate != 1,
        "--optimizer-in-backward": optimizer_in_backward,
    }
    trains = any(training.values())
    if stage is not None and stage not in _STAGES:
        raise InputError(f'stage must be "prefill", "decode" or None, not {stage!r}.')
    if stage is not None and trains:
        given = " and ".join(flag for flag, is_given in training.items() if is_given)
        raise InputError(f"--{stage} is inference. Leave out {given}.")
    if not isinstance(optimizer, str | None):
        raise InputError('A target\'s optimizer is a name, such as "adamw", since its weights are not built yet.')
    checked = options_for(
        hardware,
        precision,
        backward=trains,
        optimizer=optimizer,
        accumulate=accumulate,
        optimizer_in_backward=optimizer_in_backward,
        attention=attention,
        memory=memory,
        strict=strict,
    )
    check_update(checked)
    if checked.precision is not None:
        weights = PRECISIONS[checked.precision].weights
        if dtype is not None and parse_dtype(str(dtype)) != weights:
            raise InputError(f"--precision {checked.precision} has {weights} weights. Leave --dtype out.")
        dtype = weights
    request = make_request(
        **model,
        dtype=dtype,
        train=trains,
        checkpointing=checkpointing,
        chunked_loss=chunked_loss,
        accumulate=accumulate,
        hardware=checked.hardware,
        spare_positions=int(stage == "decode"),
    )

    def measure(loaded: Target, made: Inputs) -> Report:
        options = replace(checked, weight_free=loaded.weight_free, says_recipe=bool(loaded.recipe))
        if next_token_loss and not chunked_loss:  # A chunked one is that loss already.
            options = replace(options, backward=losses.next_token_loss(loaded.model, made), says_recipe=True)
            report = (run or count_with)(loaded.model, made.args, made.kwargs, options)
            return replace(report, run=replace(report.run, recipe=f"{report.run.recipe}; {losses.RECIPE}"))
        count = (run or loaded.count_steps or count_with) if stage is None else _STAGES[stage]
        return count(loaded.model, made.args, made.kwargs, options)

    return request, measure


def sweep(target: str, seqs: Iterable[int], **options: Any) -> dict[int, Report]:
    """A report for each sequence length. `options` are those of `count_target`."""
    return {seq: count_target(target, seq=seq, **options) for seq in dict.fromkeys(seqs)}
