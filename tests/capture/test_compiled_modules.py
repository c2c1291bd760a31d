"""A count runs compiled code eagerly, and says which modules that was."""

import pytest
import torch
from torch import nn

import flopwatch as fw

X = torch.ones(2, 4)


def compiled(target):
    return torch.compile(target, backend="eager")


class Scale(nn.Module):
    double = staticmethod(lambda x: 2 * x)

    def forward(self, x):
        return self.double(x)


class Net(nn.Module):
    last = staticmethod(lambda x: x + 1)

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), Scale()) for _ in range(2))
        self.head = nn.Linear(4, 4)

    def body(self, x):
        return self.blocks[1](self.blocks[0](x))

    def forward(self, x):
        return self.last(self.head(self.body(x)))


def compile_attribute(owner, name):
    setattr(owner, name, compiled(getattr(owner, name)))


WAYS = {
    "not at all": (lambda net: None, ()),
    "disabled": (torch.compiler.disable, ()),
    "wrapped": (compiled, ("",)),
    "in place": (lambda net: net.compile(backend="eager"), ("",)),
    "forward": (lambda net: compile_attribute(net, "forward"), ("",)),
    "function": (lambda net: compiled(lambda x: net(x).sum()), ("",)),
    "function without modules": (lambda net: compiled(lambda x: x @ x.T), ("",)),
    "wrapped block": (lambda net: compile_attribute(net.blocks, "1"), ("blocks.1",)),
    "block in place": (lambda net: net.blocks[0].compile(backend="eager"), ("blocks.0",)),
    "method": (lambda net: compile_attribute(net, "body"), ("blocks.0", "blocks.1")),
    "function of a layer": (lambda net: compile_attribute(net.blocks[0][1], "double"), ("blocks.0.1",)),
    "function between layers": (lambda net: compile_attribute(net, "last"), ()),
}


@pytest.mark.parametrize("weight_free", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_the_outermost_compiled_modules_are_named(way, weight_free):
    change, expected = WAYS[way]
    net = Net()
    changed = change(net)

    assert fw.count(net if changed is None else changed, X, weight_free=weight_free).run.compiled == expected


def test_a_counter_names_them_too():
    net = Net()
    net.head.compile(backend="eager")
    with fw.Counter() as counter:
        net(X)

    assert counter.report.run.compiled == ("head",)
