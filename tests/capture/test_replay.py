"""A repeated linear layer is tallied unseen. That must never change a report."""

import contextlib

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import flopwatch as fw
from flopwatch.capture.watch import Watch


def rows(model, run, sees_each_call):
    watch = Watch(model)
    if sees_each_call:
        watch.recorder.after_call = lambda *call: None
    with torch.no_grad(), watch:
        run()
    return watch.report().rows


def with_tangent(layer, x):
    with forward_ad.dual_level():
        layer(forward_ad.make_dual(x, x))


def within(context):
    def run(layer, x):
        with context():
            layer(x)

    return run


VARIANTS = {
    "the same": within(contextlib.nullcontext),
    "inference mode": within(torch.inference_mode),
    "grad": within(torch.enable_grad),
    "autocast": within(lambda: torch.autocast("cpu", torch.bfloat16)),
    "declared": within(lambda: fw.declare(fw.Cost(macs=1))),
    "tangent": with_tangent,
    "vmap": lambda layer, x: torch.vmap(layer)(x.expand(5, -1, -1, -1)),
    "other strides": lambda layer, x: layer(x.transpose(0, 1).contiguous().transpose(0, 1)),
    "other shape": lambda layer, x: layer(x[0]),
    "lazily negated": lambda layer, x: layer(torch._neg_view(x)),
    "hook": lambda layer, x: (layer.register_forward_hook(lambda _, __, y: y @ y.mT), layer(x)),
    "own forward": lambda layer, x: (setattr(layer, "forward", torch.relu), layer(x)),
    "no bias": lambda layer, x: (setattr(layer, "bias", None), layer(x)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_rows_equal_those_of_watching_each_call(name):
    def report(sees_each_call):
        model, x = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), torch.ones(2, 3, 4)
        return rows(model, lambda: (model(x), *(VARIANTS[name](layer, x) for layer in model)), sees_each_call)

    assert report(sees_each_call=False) == report(sees_each_call=True)


def test_a_repeated_layer_does_not_reach_the_handler(monkeypatch):
    model, places = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), set()
    watch = Watch(model)
    index_of = watch.recorder._index_of
    monkeypatch.setattr(watch.recorder, "_index_of", lambda *call: places.add(watch.position.now()) or index_of(*call))

    x = torch.ones(2, 4)
    with torch.no_grad(), watch:
        model(x)

    assert (places, watch.report().module("1").macs) == ({("0", "forward")}, 32)
