"""Graph breaks and recompilations are dynamo's, so the quick eager backend shows them."""

import inspect
from collections import deque

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.timing.scripts import TRAINS, notes
from tests.timing.simulated import HARDWARE

X = torch.ones(2, 4)


class Branch(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        return x + 1 if x.sum() > 0 else x - 1


class Loop(nn.Module):
    def forward(self, x):
        for _ in range(2):
            x = x * 2
            torch._dynamo.graph_break()
        return x


class Scale(nn.Module):
    mode = "a"

    def forward(self, x):
        return x * len(self.mode)


def line_of(kind, text):
    lines, first = inspect.getsourcelines(kind)
    return first + next(number for number, line in enumerate(lines) if text in line)


def profile(model):
    return fw.profile(model, X, repeats=1, hardware=HARDWARE)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch._dynamo.utils.clear_compilation_metrics()


def test_breaks_have_their_line_module_and_reason_and_are_saved(tmp_path):
    model = nn.Sequential(Branch(4, 4), Scale())
    model[0].compile(backend="eager")

    report = profile(model)
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")

    (branch,) = report.compilation.graph_breaks
    assert (branch.file, branch.line, branch.modules) == (__file__, line_of(Branch, "x.sum()"), ("0",))
    assert (branch.reason, branch.count, branch.left_eager) == ("Data-dependent branching", 1, ())
    assert fw.load(tmp_path / "report.json").compilation == report.compilation
    for text in (str(report), (tmp_path / "report.html").read_text()):
        assert f"Graph break at timing/test_graph_breaks.py:{branch.line}" in text
    assert report.module("0").compilation is None


@pytest.mark.skipif(torch.__version__ < "2.9", reason="It keeps no record of a function that it gives up.")
def test_a_break_in_a_loop_leaves_its_function_eager():
    (loop,) = profile(torch.compile(Loop(), backend="eager")).compilation.graph_breaks

    assert (loop.line, loop.modules) == (line_of(Loop, "graph_break"), ("",))
    assert loop.left_eager == (f"forward (test_graph_breaks.py:{line_of(Loop, 'def forward')})",)


@pytest.mark.parametrize(("modes", "count", "reached_limit"), [("abc", 2, False), ("abcdef", 3, True)])
def test_recompilations_name_the_guard_that_failed_last(modes, count, reached_limit):
    layer = Scale()
    model = torch.compile(layer, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=4), torch.no_grad():
        for layer.mode in modes:
            model(X)
        layer.mode = "a"
        (again,) = profile(model).compilation.recompilations

    assert (again.function, again.line, again.modules) == ("forward", line_of(Scale, "def forward"), ("",))
    assert (again.count, again.reached_limit) == (count, reached_limit)
    assert again.guard == f"self.mode == '{'d' if reached_limit else 'b'}'"
    assert again.seconds > 0


def test_a_recompilation_that_profile_itself_causes_is_noted():
    model = torch.compile(Scale(), backend="eager")
    model(X)  # With gradients, which a profile without backward turns off.

    first, second = profile(model), profile(model)

    assert [each.count for each in first.compilation.recompilations] == [1]
    assert "compiled again for this profile" in notes(first)
    assert "compiled again for this profile" not in notes(second)


def test_those_of_another_model_are_left_out():
    other = torch.compile(Branch(4, 4), backend="eager")
    other(X), other(X[:1])

    report = profile(torch.compile(Scale(), backend="eager"))

    assert (report.compilation.graph_breaks, report.compilation.recompilations) == ((), ())
    assert "No graph breaks and no recompilations" in str(report)
    assert profile(Scale()).compilation is None


def test_a_note_says_which_breaks_cannot_be_known(monkeypatch):
    whole = notes(profile(torch.compile(Scale(), backend="eager")))
    monkeypatch.setattr(torch._dynamo.utils, "_compilation_metrics", deque(maxlen=2))
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.8.0"))
    limited = notes(profile(torch.compile(Branch(4, 4), backend="eager")))  # It compiles in two parts.
    monkeypatch.undo()

    assert "only its last 2 compilations" in limited and "only its last" not in whole
    assert "keeps no record" in limited and ("keeps no record" in whole) == (torch.__version__ < "2.9")


def test_run_follows_recompilations_to_the_script_s_end(run):
    code = """
    @torch.compile(backend="eager", dynamic=False)
    def loss_of(x):
        return model(x).sum()
    for size in (3, 3, 3, 3, 3, 4, 3, 5, 3, 4):
        loss_of(batch(size)).backward()
        optimizer.step()
    """

    _, report = run(TRAINS, code)

    (again,) = report.compilation.recompilations
    assert (again.function, again.count, again.last_step) == ("loss_of", 2, 8)
    assert "expected 4, actual 5" in again.guard
    assert "last in step 8" in str(report)
