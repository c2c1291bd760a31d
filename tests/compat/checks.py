"""Checks that the drop-ins' tests share."""

import inspect
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def assert_takes_the_same_arguments(ours, original):
    """The same names, order and defaults. Ours may add optional ones at the end."""

    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    expected = parameters(original)
    assert parameters(ours)[: len(expected)] == expected, original
    assert all(default is not inspect.Parameter.empty for *_, default in parameters(ours)[len(expected) :])


def assert_has_the_same_methods(ours, original):
    names = [name for name, _ in inspect.getmembers(original, inspect.isfunction) if not name.startswith("_")]
    assert names
    for name in ("__init__", *names):
        assert_takes_the_same_arguments(getattr(ours, name), getattr(original, name))


@contextmanager
def leaving_nothing(model):
    functions = torch.autograd.Function.__subclasses__()

    def snapshot():
        return (
            [(set(vars(module)), len(module._forward_hooks)) for module in model.modules()],
            list(model.state_dict()),
            _get_current_dispatch_mode_stack(),
            nn.Module.__call__,
            {kind: vars(kind).get("forward") for kind in functions},
            torch.backends.mha.get_fastpath_enabled(),
        )

    before = snapshot()
    yield
    assert snapshot() == before


def summary(text):
    """The labels and values of a printed DeepSpeed profile."""
    return {
        line[:70].strip().removesuffix(":"): line[70:].strip() for line in text.splitlines() if line[69:72] == "   "
    }
