"""Each module's input and output shapes, in its record and in the renderings."""

import csv
import warnings
import weakref
from collections import UserDict
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.cli import main


def records(report):
    return {module.path: module for module in report.modules}


def resnet():
    return pytest.importorskip("torchvision").models.resnet18(), torch.ones(2, 3, 64, 64)


def bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=48)
    return transformers.BertModel(config), torch.ones(2, 7, dtype=torch.long)


@pytest.mark.parametrize("weight_free", [False, True])
@pytest.mark.parametrize("build", [resnet, bert])
def test_they_are_those_of_torchinfo(build, weight_free):
    model, x = build()
    layers = pytest.importorskip("torchinfo").summary(model, input_data=x, verbose=0, depth=20).summary_list
    paths = {module: path for path, module in model.named_modules()}

    ours = records(fw.count(model.eval(), x, weight_free=weight_free))

    called = [layer for layer in layers if layer.executed and layer.module is not model]
    assert {paths[layer.module] for layer in called} == {path for path in ours if path and ours[path].calls}
    for layer in called:
        record = ours[paths[layer.module]]
        assert tuple(layer.output_size) in record.output_shapes
        assert not layer.input_size or tuple(layer.input_size) == record.input_shapes[0]


@dataclass
class Result:
    scores: torch.Tensor
    more: dict


class Nesting(nn.Module):
    def forward(self, pair, scale=1, *, mask):
        return Result(pair[0].sum(), {"rows": [pair[1][0], (mask, None)], "name": "x"})


def test_tensors_in_containers_and_by_keyword():
    report = fw.count(Nesting(), ([torch.ones(2, 3), torch.ones(4, 5)], 2), {"mask": torch.ones(6)})

    assert report.modules[0].input_shapes == ((2, 3), (4, 5), (6,))
    assert report.modules[0].output_shapes == ((), (5,), (6,))
    assert type(report.modules[0].input_shapes[0]) is tuple


class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.same, self.unused = nn.AvgPool1d(2), nn.Tanh(), nn.Linear(1, 1)

    def forward(self, x):
        x = self.same(self.same(x))
        while x.shape[-1] > 1:
            x = self.pool(x)
        return x


def test_a_module_that_is_called_again():
    report = fw.count(Halving(), torch.ones(1, 8))

    pool, same, unused = report.modules[1:]
    assert pool.shaped_calls == tuple((((1, size),), ((1, size // 2),)) for size in (8, 4, 2))
    assert (pool.input_shapes, len(same.shaped_calls), unused.input_shapes) == (((1, 8),), 1, ())
    assert "(also) 1x4 1x2" in " ".join(report.to_text(shapes=True).split())
    assert "(also)" not in str(report)


def test_only_the_first_calls_are_kept_and_the_table_says_so():
    report = fw.count(Halving(), torch.ones(1, 2**12))

    assert len(report.modules[1].shaped_calls) == 8
    assert "Only the first 8 distinct calls" in report.to_text(shapes=True)


def test_a_wrapper_and_a_checkpoint_change_nothing():
    model = nn.Sequential(torch.compile(nn.Linear(3, 5), backend="eager"))

    with fw.Counter(model) as counter:
        checkpoint(model, torch.ones(2, 3), use_reentrant=False).sum().backward()

    assert records(counter.report)["0"].shaped_calls == ((((2, 3),), ((2, 5),)),)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_has_its_padded_shape_and_reading_it_is_no_work(layout):
    x = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout)

    with fw.Counter() as plain:
        x.relu()
    report = fw.count(nn.ReLU(), x)

    assert report.modules[0].output_shapes == ((2, 4, 3),)
    assert report.calls == plain.report.calls


def test_every_format_has_them(tmp_path, capsys):
    fw.count(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten()), torch.ones(2, 3, 9, 9)).save(tmp_path / "r.json")
    files = [tmp_path / f"out.{extension}" for extension in ("md", "txt", "csv", "html", "hatchet")]
    command = ["show", str(tmp_path / "r.json"), *(f"--output={file}" for file in files)]

    for flags in ([], ["--shapes"]):
        assert main([*command, *flags]) == 0
        texts = [capsys.readouterr().out, *(file.read_text() for file in files)]
        assert ["2x392" in text for text in texts] == [bool(flags)] * 6

    lines = list(csv.DictReader(files[2].read_text().splitlines()))
    assert (lines[-1]["module"], lines[-1]["inputs"], lines[-1]["outputs"]) == ("1", "2x8x7x7", "2x392")
    assert sum(int(line["macs"]) for line in lines) == 2 * 8 * 7 * 7 * 27


def test_a_sweep_refuses_the_flag(capsys):
    assert main(["count", "example:gpt", "--seq", "8,16", "--shapes"]) == 2
    assert "one length" in capsys.readouterr().err


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


class Named(torch.Tensor):
    shape = ("rows", "columns")


class Doubling(list):
    def __iter__(self):
        return (each * 2 for each in super().__iter__())


@dataclass(slots=True)
class Deferred:
    x: torch.Tensor
    gram: torch.Tensor = field(init=False)

    def __getattr__(self, name):
        return self.x @ self.x.T


def passed_through(value):
    """From one module to another inside a model."""
    model = nn.ModuleDict({"inner": nn.Identity()})
    model.forward = lambda: model.inner(value) is value
    with fw.Counter(model) as counter:
        assert model()
    assert not counter.report.rows
    return counter.report.modules[1].input_shapes


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x.as_subclass(Refusing),
        lambda x: x.as_subclass(Named),
        lambda x: Doubling([x]),
        lambda x: [weakref.proxy(set()), x],
        lambda x: UserDict(x=x),
        Deferred,
    ],
)
def test_reading_them_runs_none_of_the_users_code(wrap):
    assert passed_through(wrap(torch.ones(2, 3))) == ((2, 3),)


def test_the_search_of_lists_of_lists_is_bounded():
    assert 0 < len(passed_through([[[torch.ones(1)]] * 100] * 100)) <= 256


def test_a_size_that_depends_on_fake_data_is_left_out():
    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.ones(2, 3)
        assert passed_through([x.nonzero(), x]) == ((2, 3),)


def test_tracing_inside_a_count_sees_no_reading_of_sizes():
    model, x = nn.Sequential(nn.ReLU()), torch.ones(2, 3)

    with fw.Counter(model) as counter, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, torch.ones(5), check_trace=False)
        model(x)

    assert counter.report.modules[0].shaped_calls == ((((2, 3),), ((2, 3),)),)


def test_an_empty_cell_is_explained():
    assert "An empty cell" in fw.count(nn.Identity(), (3,)).to_text(shapes=True)
    assert "An empty cell" not in fw.count(nn.Identity(), torch.ones(3)).to_text(shapes=True)


def test_a_page_says_that_it_leaves_calls_out(tmp_path):
    fw.count(Halving(), torch.ones(1, 2**12)).save(tmp_path / "r.html", shapes=True)

    assert "1x1024; and others" in (tmp_path / "r.html").read_text()
