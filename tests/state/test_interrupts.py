"""Ctrl-C, at any moment of a count, leaves no trace."""

import gc
import random
import signal
import sys

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.capture import PATCHES
from tests.state.test_no_trace import process_state
from tests.timing.simulated import HARDWARE

pytestmark = pytest.mark.usefixtures("heeding_ctrl_c")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.hidden = [nn.BatchNorm1d(4)]
        self.past, self.calls = [], 0

    def forward(self, x):
        with torch.inference_mode():
            nn.functional.linear(x, x)
        with torch.autocast("cpu", enabled=False):
            self.past.append(self.hidden[0](self.layers(x)))
        self.calls += 1
        return self.past[-1]


def interrupted(run, at):
    """Sends a real SIGINT at that call or return. Returns how many there were, and whether the interrupt came out."""
    events = 0

    def tick(frame, event, argument):
        nonlocal events
        events += 1
        if events == at:
            signal.raise_signal(signal.SIGINT)

    try:
        try:
            sys.setprofile(tick)
            run()
        finally:
            sys.setprofile(None)
    except KeyboardInterrupt:
        return events, True
    return events, False


def in_counter(model, x, optimizer):
    with fw.Counter(model, memory=True, attention="masked"):
        model.layers[0](x)


RUNS = {
    "real": (300, lambda model, x, optimizer: fw.count(model, x, optimizer=optimizer, memory=True)),
    "weight-free": (300, lambda model, x, optimizer: fw.count(model, x, optimizer=optimizer, weight_free=True)),
    "profile": (60, lambda model, x, optimizer: fw.profile(model, x, backward=True, repeats=1, hardware=HARDWARE)),
    "Counter": (200, in_counter),
}


# Python drops an interrupt that lands in a weak reference's callback, with or without flopwatch.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:.*[Aa]utocast")
@pytest.mark.parametrize("name", RUNS)
def test_ctrl_c_at_hundreds_of_points(name):
    model, x = Model(), torch.randn(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    model.past.clear()

    def state():
        tensors = [*model.state_dict(keep_vars=True).values(), *model.hidden[0].buffers(), x]
        tensors += [weight.grad for weight in model.parameters()]
        tensors += [tensor for own in optimizer.state.values() for tensor in own.values()]
        return (
            [(id(tensor), tensor.is_meta or tensor.tolist()) for tensor in tensors],
            (model.past[:], model.calls, process_state(), signal.getsignal(signal.SIGINT)),
            (torch.tensor, torch.is_inference_mode_enabled(), gc.get_freeze_count(), gc.get_threshold()),
            ([patch.what for patch in PATCHES if patch._users], len(sys.meta_path)),
        )

    points, run = RUNS[name]
    interrupted(lambda: run(model, x, optimizer), at=0)
    total, _ = interrupted(lambda: run(model, x, optimizer), at=0)
    before, came_out = state(), 0
    # The ends are where things are set up and put back.
    ends = [*range(1, total // 12), *range(total - total // 12, total)]
    choose = random.Random(0).sample
    for at in [*choose(range(1, total), points // 2), *choose(ends, points // 2)]:
        events, was_raised = interrupted(lambda: run(model, x, optimizer), at)
        came_out += was_raised or events < at
        assert state() == before, f"after an interrupt at event {at} of {total}"

    assert came_out > 0.95 * points


def test_ctrl_c_ends_a_step_at_once_and_reaches_the_programs_own_handler():
    class Stop(Exception):
        pass

    def stop(*_):
        raise Stop

    def step():
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The step went on.")

    before = signal.signal(signal.SIGINT, stop)
    try:
        with pytest.raises(Stop):
            fw.count(step)
        assert signal.getsignal(signal.SIGINT) is stop
        with fw.Counter():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGINT, before)


def test_ctrl_c_while_an_optimizer_puts_the_grad_mode_back():
    """It does so in a `finally`, which no handler can tell from other code."""
    model = nn.Linear(2, 2)

    def tick(frame, event, argument):
        is_switch = event == "call" and frame.f_code is torch.set_grad_enabled.__init__.__code__
        if is_switch and frame.f_back.f_code.co_name == "_use_grad" and frame.f_locals["mode"]:
            signal.raise_signal(signal.SIGINT)

    with torch.enable_grad():
        sys.setprofile(tick)
        try:
            with pytest.raises(KeyboardInterrupt):
                fw.count(model, torch.ones(2), optimizer="sgd")
        finally:
            sys.setprofile(None)
        assert torch.is_grad_enabled()
