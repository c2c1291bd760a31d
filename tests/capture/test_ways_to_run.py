"""A CNN, a Transformer and an LSTM cost the same however they are run."""

import contextlib
import io
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flopwatch as fw
from tests.capture.closed_forms import attention_macs

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*[Tt]race")


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, stride=2, groups=2)])
        self.head = nn.Linear(8, 5)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return self.head(x.mean((2, 3)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
        self.head = nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.layer(x))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 10, 2)
        self.head = nn.Linear(10, 5)

    def forward(self, x, hidden, cell):
        return self.head(self.lstm(x, (hidden, cell))[0])


@dataclass
class Model:
    build: type
    shapes: list
    macs: dict

    def make(self):
        torch.manual_seed(0)
        return self.build().eval(), tuple(torch.randn(shape, requires_grad=True) for shape in self.shapes)


MODELS = {
    "cnn": Model(
        ConvNet, [(2, 3, 9, 9)], {"layers.0": 2 * 81 * 8 * 27, "layers.1": 2 * 16 * 8 * 4 * 9, "head": 2 * 8 * 5}
    ),
    "transformer": Model(
        Encoder,
        [(2, 7, 16)],
        {
            "layer.self_attn": attention_macs(2, 7, 7, 16),
            "layer.linear1": 14 * 16 * 24,
            "layer.linear2": 14 * 24 * 16,
            "head": 14 * 16 * 5,
        },
    ),
    "lstm": Model(Recurrent, [(4, 3, 6), (2, 3, 10), (2, 3, 10)], {"lstm": 12 * 40 * (16 + 20), "head": 12 * 10 * 5}),
}


def reloaded(script):
    buffer = io.BytesIO()
    torch.jit.save(script, buffer)
    buffer.seek(0)
    return torch.jit.load(buffer)


@contextlib.contextmanager
def without_onednn():
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def compiled_in_place(model, args):
    model.compile(backend="aot_eager")
    return model


def warm_compiled(model, args):
    compiled = torch.compile(model, backend="aot_eager")
    compiled(*args)
    return compiled


CONTEXTS = {
    "eager": contextlib.nullcontext,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "no oneDNN": without_onednn,
    "math attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "flash attention": lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION),
}
CONVERSIONS = {
    "compiled": lambda model, args: torch.compile(model, backend="aot_eager"),
    "compiled in place": compiled_in_place,
    "compiled and warm": warm_compiled,
    "exported": lambda model, args: torch.export.export(model, args).module(),
    "scripted": lambda model, args: torch.jit.script(model),
    "traced": lambda model, args: torch.jit.trace(model, args, check_trace=False),
    "scripted, from a file": lambda model, args: reloaded(torch.jit.script(model)),
    "traced, from a file": lambda model, args: reloaded(torch.jit.trace(model, args, check_trace=False)),
}
INFERENCE_CONVERSIONS = {
    "frozen": lambda model, args: torch.jit.freeze(torch.jit.script(model)),
    "traced and frozen": lambda model, args: torch.jit.freeze(torch.jit.trace(model, args, check_trace=False)),
    "dynamically quantized": lambda model, args: torch.ao.quantization.quantize_dynamic(model),
}


def check(report, expected, phase="forward", factor=1):
    assert report.phase(phase).macs == factor * sum(expected.values())
    assert {path: report.phase(phase).module(path).macs for path in expected} == {
        path: factor * macs for path, macs in expected.items()
    }


@pytest.mark.parametrize("way", [*CONTEXTS, *CONVERSIONS])
@pytest.mark.parametrize("name", MODELS)
def test_forward_and_backward(name, way):
    model, args = MODELS[name].make()
    params = sum(parameter.numel() for parameter in model.parameters())
    if way in CONVERSIONS:
        model = CONVERSIONS[way](model, args)
    context = CONTEXTS.get(way, contextlib.nullcontext)
    if (name, way) == ("lstm", "autocast") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this processor has no bfloat16 LSTM")

    with context():
        training = fw.count(model, args, backward=True)
        inference = fw.count(model, args)
        with torch.inference_mode(), fw.Counter(model) as counter:
            model(*args)

    check(training, MODELS[name].macs)
    check(training, MODELS[name].macs, "backward", 2)
    check(inference, MODELS[name].macs)
    check(counter.report, MODELS[name].macs)
    assert training.params == params


@pytest.mark.parametrize("way", INFERENCE_CONVERSIONS)
@pytest.mark.parametrize("name", MODELS)
def test_inference_only(name, way):
    model, args = MODELS[name].make()
    params = sum(parameter.numel() for parameter in model.parameters())
    if (name, way) == ("transformer", "dynamically quantized"):
        model.layer.activation_relu_or_gelu = 0  # PyTorch's fast path cannot read quantized weights.

    report = fw.count(INFERENCE_CONVERSIONS[way](model, args), args)

    check(report, MODELS[name].macs)
    if "quantized" in way:
        assert report.params == params


@pytest.mark.parametrize("name", MODELS)
def test_function_transforms(name):
    model, args = MODELS[name].make()
    weights = dict(model.named_parameters())

    def loss(weights, *args):
        return torch.func.functional_call(model, weights, args).sum()

    with fw.Counter(model) as gradient:
        torch.func.grad(loss, argnums=tuple(range(len(args) + 1)))(weights, *args)
    check(gradient.report, MODELS[name].macs)
    check(gradient.report, MODELS[name].macs, "backward", 2)

    if name != "lstm":  # PyTorch has no batching rule for it.
        with sdpa_kernel(SDPBackend.MATH), fw.Counter(model) as mapped:
            torch.func.vmap(model)(torch.stack([args[0]] * 3))
        check(mapped.report, MODELS[name].macs, factor=3)


@pytest.mark.parametrize("way", ["scripted", "traced", "exported"])
def test_a_marked_graph_gives_the_same_result_and_leaves_no_trace(way):
    model, args = MODELS["cnn"].make()
    model = CONVERSIONS[way](model, args)
    expected = model(*args)
    forward = vars(model).get("forward")

    with fw.Counter(model) as outer, fw.Counter() as inner:
        results = [model(*args) for _ in range(3)]

    assert all(torch.equal(result, expected) for result in results)
    check(outer.report, MODELS["cnn"].macs, factor=3)
    check(inner.report, MODELS["cnn"].macs, factor=3)
    assert {module.path: module.calls for module in outer.report.modules}["layers.1"] == 3
    assert vars(model).get("forward") == forward


def test_tied_weights_in_an_exported_file_count_once():
    model, x, buffer = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.ones(1, 4), io.BytesIO()
    model[1].weight = model[0].weight
    torch.export.save(torch.export.export(model, (x,)), buffer)
    buffer.seek(0)

    assert fw.count(torch.export.load(buffer), x).params == 16 + 2 * 4


def test_scripted_keyword_and_default_arguments():
    class Repeat(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, times: int = 2, skip: bool = False):
            for _ in range(times):
                x = x if skip else self.fc(x)
            return x

    model = nn.Sequential(torch.jit.script(Repeat()))

    assert fw.count(model, torch.ones(1, 4)).module("0.fc").macs == 2 * 16
    assert fw.count(model[0], torch.ones(1, 4), {"times": 5}).module("fc").macs == 5 * 16
    with pytest.raises(RuntimeError, match="tims"):
        fw.count(model[0], torch.ones(1, 4), {"tims": 5})


def test_a_frozen_file_is_counted_whole_and_says_that_its_names_are_gone():
    model, args = MODELS["cnn"].make()

    report = fw.count(reloaded(torch.jit.freeze(torch.jit.script(model))), args)

    assert report.macs == sum(MODELS["cnn"].macs.values())
    assert report.params == sum(parameter.numel() for parameter in model.parameters())
    assert "lost its module names" in report.run.notes[0]


def test_work_that_torchscript_runs_past_the_dispatcher_is_listed():
    model, args = MODELS["cnn"].make()

    with pytest.warns(fw.UncountedWarning, match="optimize_for_inference"):
        report = fw.count(torch.jit.optimize_for_inference(torch.jit.script(model)), args)

    assert report.uncounted["prim::mkldnn_convolution"] == 2


def test_counting_keeps_the_compiled_code():
    model, args = MODELS["cnn"].make()
    compilations, runs = [], []

    def backend(graph, _):
        compilations.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    compiled(*args)
    report = fw.count(compiled, args, backward=True)
    compiled(*args)

    assert (len(compilations), len(runs)) == (1, 2)
    assert report.module("_orig_mod.head").macs == report.module("head").macs == 3 * 2 * 8 * 5


def test_backward_of_a_forward_that_ran_compiled_is_listed():
    model, args = MODELS["cnn"].make()
    loss = torch.compile(model, backend="aot_eager")(*args).sum()

    with pytest.warns(fw.UncountedWarning, match="ran compiled"), fw.Counter(model):
        loss.backward()


def test_static_quantization():
    quantization = torch.ao.quantization
    model = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(3, 8, 3, stride=2),
        nn.Flatten(),
        nn.Linear(128, 5),
        quantization.DeQuantStub(),
    ).eval()
    model.qconfig = quantization.default_qconfig
    x = torch.randn(2, 3, 9, 9)
    prepared = quantization.prepare(model)
    prepared(x)
    quantized = quantization.convert(prepared)

    assert fw.count(torch.jit.freeze(torch.jit.script(quantized)), x).params == 8 * 27 + 8 + 128 * 5 + 5
    for form in (quantized, torch.jit.script(quantized)):
        report = fw.count(form, x)
        check(report, {"1": 2 * 16 * 8 * 27, "3": 2 * 128 * 5})
        assert report.params == 8 * 27 + 8 + 128 * 5 + 5
        assert {row.dtype for row in report.rows if row.macs} == {"qint8"}


def test_forward_mode_and_double_backward():
    layer, x = nn.Linear(6, 4, bias=False), torch.randn(3, 6, requires_grad=True)

    with fw.Counter(layer) as tangent:
        torch.func.jvp(nn.functional.linear, (x, layer.weight), (x, layer.weight))
    with fw.Counter(layer) as twice:
        (gradient,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        gradient.sum().backward()

    assert tangent.report.macs == 3 * 72
    # One product for the input's gradient, two to differentiate that, and two more through the forward.
    assert twice.report.phase("backward").macs == 5 * 72


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=["nested", "jagged"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_nested_tensors_count_no_padding(layout, mode):
    layer = nn.Linear(8, 6)
    with mode():
        x = torch.nested.nested_tensor([torch.randn(3, 8), torch.randn(5, 8)], layout=layout, requires_grad=True)
        with fw.Counter(layer) as counter:
            y = layer(x).relu().reshape(2, -1, 2, 3)
            if y.requires_grad:
                torch.nested.to_padded_tensor(y, 0.0).sum().backward()

    assert counter.report.phase("forward").macs == 8 * 48
    assert counter.report.phase("backward").macs == (2 * 8 * 48 if mode is torch.enable_grad else 0)


def test_the_nested_fast_path_skips_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True), 1).eval()
    padding = torch.arange(7) >= torch.tensor([[7], [4]])

    report = fw.count(model, torch.randn(2, 7, 16), {"src_key_padding_mask": padding})

    assert report.macs == attention_macs(1, 7, 7, 16) + attention_macs(1, 4, 4, 16) + 11 * 2 * 16 * 24
