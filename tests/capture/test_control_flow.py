import pytest
import torch
from torch import nn
from torch._higher_order_ops import while_loop
from torch._higher_order_ops.map import map as map_op
from torch._higher_order_ops.scan import scan

import flopwatch as fw


class Flow(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.fc = nn.Linear(4, 4)
        self.other = nn.Linear(4, 4)

    def forward(self, x):
        return self.run(self, x)


def looped(m, x):
    return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, m.fc(x)), (torch.tensor(0), x))[1]


def scanned(m, x):
    def combine(carry, row):
        carry = m.fc(carry) + row
        return carry, carry.clone()

    return scan(combine, torch.zeros(4), x)[1]


def scanned_by_hand(m, x):
    carries = [torch.zeros(4)]
    for row in x:
        carries.append(m.fc(carries[-1]) + row)
    return torch.stack(carries[1:])


# name: (with the operator, the same in plain Python, rows that pass through fc)
FLOWS = {
    "cond": (lambda m, x: torch.cond(x.abs().sum() > 0, m.fc, m.other, (x,)), lambda m, x: m.fc(x), 5),
    "while_loop": (looped, lambda m, x: m.fc(m.fc(m.fc(x))), 15),
    "scan": (scanned, scanned_by_hand, 5),
    "map": (lambda m, x: map_op(m.fc, x), lambda m, x: torch.stack([m.fc(row) for row in x]), 5),
}


@pytest.mark.parametrize("name", FLOWS)
def test_bodies_are_counted_and_gradients_stay_right(name):
    with_operator, by_hand, rows = FLOWS[name]
    model, x = Flow(with_operator), torch.randn(5, 4)
    expected = by_hand(model, x)
    (expected_gradient,) = torch.autograd.grad(expected.sum(), model.fc.weight)

    with fw.Counter(model) as counter:
        result = model(x)
        result.sum().backward()

    assert fw.count(model, x).macs == counter.report.phase("forward").module("fc").macs == rows * 16
    assert counter.report.phase("backward").module("fc").macs >= rows * 16
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(model.fc.weight.grad, expected_gradient)


def test_a_batched_predicate_runs_both_branches():
    weight = torch.ones(4, 4)
    branching = torch.vmap(lambda x: torch.cond(x.sum() > 0, lambda x: x @ weight, lambda x: -x @ weight, (x,)))

    assert fw.count(branching, torch.randn(3, 4)).macs == 2 * 3 * 16


def test_an_exported_branch_is_counted():
    x = torch.randn(5, 4)
    exported = torch.export.export(nn.Sequential(Flow(FLOWS["cond"][0])), (x,))

    assert fw.count(exported, x).module("0").macs == 5 * 16


def test_an_exported_no_grad_region_keeps_its_modules():
    x = torch.randn(5, 4)
    exported = torch.export.export(nn.Sequential(Flow(lambda m, x: torch.no_grad()(m.fc)(x) @ x.T)), (x,))

    report = fw.count(exported, x)

    assert (report.module("0.fc").macs, report.module("0 (own)").macs) == (5 * 16, 5 * 4 * 5)
