"""Tallies a linear layer that repeats an earlier one, without watching it again.

A linear layer is up to four operators, mostly views, and reaching a mode's handler costs more than recording does. In a
Transformer that is over a third of all calls. Which operators it runs follows from the dispatcher's inputs alone.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from flopwatch.capture.attribution.module_calls import Proceed
from flopwatch.capture.recording.recorder import Recorder
from flopwatch.torch_internals.dispatch import dispatches_plainly
from flopwatch.torch_internals.modules import has_forward_hooks, own_parameters

_FORWARD, _LINEAR = nn.Linear.forward, nn.functional.linear
_BIASES = (nn.Parameter, type(None))
_MISSING = object()
_MAX_KEYS = 1000


class LinearReplay:
    def __init__(self) -> None:
        self._calls: dict[Hashable, list[int]] = {}

    def call(self, recorder: Recorder, proceed: Proceed, layer: nn.Module, x: Any) -> Any:
        """For an nn.Linear that the recorder's position has entered."""
        key = _key(recorder, layer, x)
        if key is None:
            return proceed(layer, x)
        calls = self._calls.get(key)
        if calls is None:
            return self._learn(key, recorder, proceed, layer, x)
        recorder.__exit__()
        try:
            result = proceed(layer, x)
        finally:
            recorder.__enter__()
        place, tally = recorder.position.now(), recorder.tally
        for index in calls:
            tally[place, index] = tally.get((place, index), 0) + 1
        return result

    def _learn(self, key: Hashable, recorder: Recorder, proceed: Proceed, layer: nn.Module, x: Any) -> Any:
        calls: list[int] = []
        recorder.after_call = lambda entry, *_: calls.append(entry[1])
        try:
            result = proceed(layer, x)
        finally:
            recorder.after_call = None
        if len(self._calls) < _MAX_KEYS:
            self._calls[key] = calls
        return result


def _key(recorder: Recorder, layer: nn.Module, x: Any) -> Hashable | None:
    """None wherever anything but the stock forward could run, or anyone else wants to see each operator."""
    if torch.is_grad_enabled() or recorder.muted or recorder.execute or recorder.after_call:
        return None
    if nn.Linear.forward is not _FORWARD or nn.functional.linear is not _LINEAR or "forward" in vars(layer):
        return None
    parameters = own_parameters(layer)
    weight, bias = parameters.get("weight"), parameters.get("bias", _MISSING)
    if type(x) is not torch.Tensor or type(weight) is not nn.Parameter or type(bias) not in _BIASES:
        return None
    if not x.is_floating_point() or x.is_neg() or has_forward_hooks(layer) or not dispatches_plainly():
        return None
    try:
        if not weight.is_contiguous() or 0 in (strides := x.stride()):
            return None
        shapes = (x.shape, strides, x.dtype, weight.shape, None if bias is None else bias.shape)
    except RuntimeError:  # Nested and compressed sparse tensors lack a shape or strides.
        return None
    return shapes, x.is_cpu, x.requires_grad, weight.requires_grad, torch.is_inference_mode_enabled()
