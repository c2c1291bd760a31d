"""Puts a model into train or eval mode for a while."""

from __future__ import annotations

from contextlib import ExitStack

from torch import nn

from flopwatch.state.step import module_of
from flopwatch.targets.target import Target

_FIXED = "The mode of a plain function or an exported graph cannot be set, so it runs in the one that it has."


def set_mode(target: Target, mode: str | None, undo: ExitStack) -> Target:
    """The modes come back even if none is asked for, since checkpointing may set one."""
    if (model := module_of(target.model)) is None:
        return target if mode is None else target.after("", _FIXED)
    before = {module: module.training for module in model.modules() if hasattr(module, "training")}
    undo.callback(_put_back, model, before)
    if mode is not None:
        try:
            model.train(mode == "train")
        except NotImplementedError:
            return target.after("", _FIXED)
    return target


def _put_back(model: nn.Module, before: dict[nn.Module, bool]) -> None:
    if any(module.training != was for module, was in before.items()):
        model.train(before.get(model, False))  # An override may do more than set the flags.
        for module, was in before.items():
            module.training = was
