"""The kernels that a device picks give the counts of the arithmetic."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import flopwatch as fw
from tests.capture.closed_forms import CASES, MLP_ROW, mlp
from tests.gpu.checks import kernels_of, macs_by_phase, skip_unless_torch_can
from tests.training.models import GPT, forward_flops, ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::UserWarning:tests.gpu")

HALVES = ["bfloat16", "float16"]
GPT_MACS = forward_flops(2, 8) // 2


@pytest.mark.parametrize("dtype", ["float32", *HALVES])
@pytest.mark.parametrize("name", [name for name in CASES if name != "quantized_dynamic_linear"])
def test_closed_form(name, dtype, device):
    torch.set_default_dtype(getattr(torch, dtype))
    try:
        with torch.device(device):
            case = CASES[name]()
    finally:
        torch.set_default_dtype(torch.float32)
    skip_unless_torch_can(lambda: case.model(*case.args, **case.kwargs))

    report = fw.count(case.model, case.args, case.kwargs, backward=case.backward is not None)

    assert macs_by_phase(report) == (case.forward, case.backward or 0)


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast_changes_the_dtype_and_no_count(dtype, device):
    model, batch = GPT(dropout=0.1).to(device), ids().to(device)
    forward = torch.autocast(device, getattr(torch, dtype))(model)
    skip_unless_torch_can(lambda: forward(batch))

    with fw.Counter(model) as counter:
        forward(batch).float().sum().backward()

    assert macs_by_phase(counter.report) == (GPT_MACS, 2 * GPT_MACS)
    assert {row.dtype for row in counter.report.module("head").rows if row.macs} == {dtype}


@pytest.mark.parametrize("attention", ["dense", "masked"])
@pytest.mark.parametrize("form", ["plain", "causal", "mask", "grouped", "dropout"])
@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_attention_backend(backend, form, attention, device):
    length, key_heads = 128, 2 if form == "grouped" else 4
    shapes = [(2, heads, length, 64) for heads in (4, key_heads, key_heads)]
    args = tuple(torch.randn(shape, device=device, dtype=torch.float16, requires_grad=True) for shape in shapes)
    triangle = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    kwargs = {
        "causal": {"is_causal": True},
        "mask": {"attn_mask": triangle},
        "grouped": {"enable_gqa": True},
        "dropout": {"dropout_p": 0.1},
    }.get(form, {})
    pairs = length * (length + 1) // 2 if attention == "masked" and form in ("causal", "mask") else length**2

    with sdpa_kernel(getattr(SDPBackend, backend)):
        skip_unless_torch_can(lambda: F.scaled_dot_product_attention(*args, **kwargs).sum().backward())
        report = fw.count(F.scaled_dot_product_attention, args, kwargs, backward=True, attention=attention)

    scores = 2 * 4 * pairs * 64
    assert macs_by_phase(report) == (2 * scores, 4 * scores)
    assert report.phase("recompute").macs == (0 if backend == "MATH" else scores)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("cudnn", [True, False])
def test_recurrent_layers(kind, cudnn, device):
    layer = kind(16, 32, 2, bidirectional=True, device=device)
    x = torch.randn(5, 3, 16, device=device, requires_grad=True)
    states = tuple(torch.zeros(4, 3, 32, device=device, requires_grad=True) for _ in range(2))
    macs = 5 * 3 * sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)

    with torch.backends.cudnn.flags(enabled=cudnn):
        report = fw.count(layer, (x, states if kind is nn.LSTM else states[0]), backward=True)

    assert macs_by_phase(report) == (macs, 2 * macs)
    assert any("cudnn_rnn" in op or "miopen_rnn" in op for op in report.by_op()) == (cudnn and device != "cpu")


NORMS = {
    "batch": lambda: nn.BatchNorm2d(8),
    "batch, frozen": lambda: nn.BatchNorm2d(8).eval(),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True),
    "group": lambda: nn.GroupNorm(2, 8),
    "layer": lambda: nn.LayerNorm(64),
    "rms": lambda: nn.RMSNorm(64),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms(name, device):
    x = torch.randn(4, 8, 16, 64, device=device, requires_grad=True)

    report = fw.count(NORMS[name]().to(device), x, backward=lambda output: output[0, 0, 0, 0])

    # At least a scale and a shift for each element, and at most statistics, normalizing, a weight and a bias.
    assert macs_by_phase(report) == (0, 0)
    assert 2 <= report.phase("forward").flops / x.numel() <= 9
    assert 2 <= report.phase("backward").flops / x.numel() <= 20
    assert report.phase("forward").bytes >= 2 * x.nbytes


@pytest.mark.parametrize("form", ["foreach", "fused"])
@pytest.mark.parametrize(
    ("kind", "settings", "tensors_moved"),
    [(torch.optim.SGD, {"momentum": 0.9}, 5), (torch.optim.Adam, {}, 7), (torch.optim.AdamW, {}, 7)],
)
def test_optimizers_that_update_all_weights_at_once(kind, settings, tensors_moved, form, device):
    model, x = mlp().to(device), torch.randn(4, 128, device=device)

    def update(**form):
        return fw.count(model, x, optimizer=kind(model.parameters(), **settings, **form), strict=True).phase(
            "optimizer"
        )

    together, one_by_one = update(**{form: True}), update(foreach=False)

    assert any(f"_{form}_" in op for op in together.by_op())
    assert together.flops == pytest.approx(one_by_one.flops, rel=0.25)
    # It reads the weight, the gradient and the state, and writes the weight and the state.
    assert 0.99 * tensors_moved * 4 * together.params <= together.bytes <= 1.01 * one_by_one.bytes


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_counts_as_eager_and_is_timed_as_compiled(mode, device):
    model, x = torch.compile(mlp().to(device), mode=mode), torch.randn(4, 128, device=device)
    with torch.no_grad():
        before = model(x).clone()

    report = fw.profile(model, x, backward=True, warmup=3, repeats=3)

    assert macs_by_phase(report) == (4 * MLP_ROW, 4 * (128 * 256 + 2 * 256 * 64))
    is_in_cuda_graph = mode == "reduce-overhead" and torch.device(device).type == "cuda"
    assert report.timing.breakdown == ("phase" if is_in_cuda_graph else "module")
    assert report.phase("backward").seconds > 0
    with torch.no_grad():
        assert torch.equal(model(x), before)


@pytest.mark.parametrize(("attention", "pairs"), [("dense", 256**2), ("masked", 256 * 257 // 2)])
def test_compiled_flex_attention(attention, pairs, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    trains = device != "cpu"  # A CPU has no backward for it.
    args = tuple(torch.randn(1, 2, 256, 64, device=device, requires_grad=trains) for _ in range(3))
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 256, 256, device=device)

    report = fw.count(torch.compile(flex_attention), args, {"block_mask": mask}, backward=trains, attention=attention)

    macs = 2 * 2 * pairs * 64
    assert macs_by_phase(report) == (macs, 2 * macs * trains)


def test_a_weight_free_run_counts_the_same_and_launches_nothing(device):
    model, reports = GPT().to(device), []

    launched = kernels_of(lambda: reports.append(fw.count(model, ids().to(device), optimizer="adamw")), device)
    withheld = kernels_of(lambda: reports.append(fw.count(model, ids(), optimizer="adamw", weight_free=True)), device)

    assert [macs_by_phase(report) for report in reports] == [(GPT_MACS, 2 * GPT_MACS)] * 2
    assert (bool(launched), withheld) == (device != "cpu", [])


@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes_layers(bits, device):
    layers = pytest.importorskip("bitsandbytes.nn")
    if bits == 4:
        layer = layers.Linear4bit(256, 128, bias=False, compute_dtype=torch.float16, quant_type="nf4")
    else:
        layer = layers.Linear8bitLt(256, 128, bias=False, has_fp16_weights=False)
    layer = layer.to(device)
    x = torch.randn(16, 256, device=device, dtype=torch.float16, requires_grad=True)

    report, one_token = fw.count(layer, x, backward=True), fw.count(layer, x[:1].detach())

    # The weight is frozen, so backward makes only the input's gradient.
    assert (macs_by_phase(report), report.params) == ((16 * 256 * 128, 16 * 256 * 128), 256 * 128)
    assert macs_by_phase(one_token) == (256 * 128, 0)
    assert layer(x).isfinite().all()


def test_a_bitsandbytes_optimizer(device):
    optimizers = pytest.importorskip("bitsandbytes.optim")
    model = mlp().to(device)
    weights = copy.deepcopy(model.state_dict())

    report = fw.count(model, torch.randn(4, 128, device=device), optimizer=optimizers.AdamW8bit(model.parameters()))

    assert report.uncounted == {}
    assert report.phase("optimizer").flops > 5 * report.params
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "watch", [fw.count, lambda step: fw.profile(step, warmup=1, repeats=1)], ids=["count", "profile"]
)
def test_state_is_put_back(watch, device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout()).to(device)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device, init_scale=2)

    def step():
        scaler.scale(model(torch.randn(2, 3, 8, 8, device=device)).mean()).backward()
        scaler.step(optimizer)
        scaler.update()

    def state():
        random = torch.get_rng_state() if device == "cpu" else torch.cuda.get_rng_state()
        gradients = [weight.grad for weight in model.parameters()]
        return copy.deepcopy(
            [model.state_dict(), optimizer.state_dict()["state"], gradients, scaler.state_dict(), random]
        )

    step()
    before = state()

    watch(step)

    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_the_drop_ins(device):
    from flopwatch.compat import deepspeed, fvcore, thop

    model, x = nn.Linear(128, 64, bias=False, device=device), torch.randn(4, 128, device=device)

    _, macs, _ = deepspeed.get_model_profile(model, args=[x], print_profile=False, as_string=False)

    assert (
        macs
        == thop.profile(model, (x,), verbose=False)[0]
        == fvcore.FlopCountAnalysis(model, x).total()
        == 4 * 128 * 64
    )


def recorded_graph(work):
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


@pytest.mark.gpu
def test_the_replay_of_a_cuda_graph_is_listed_as_uncounted():
    x = torch.ones(64, 64, device="cuda")
    graph = recorded_graph(lambda: x @ x)

    with pytest.warns(fw.UncountedWarning), fw.Counter() as counter:
        graph.replay()
        graph.replay()
    with pytest.raises(fw.UncountedError, match=r"CUDAGraph\.replay"):
        fw.count(lambda: graph.replay(), strict=True)

    assert counter.report.uncounted == {"torch.cuda.CUDAGraph.replay": 2}


@pytest.mark.gpu
def test_a_graph_that_is_recorded_under_a_profiler_holds_only_its_own_work():
    x, product = torch.ones(64, 64, device="cuda"), torch.empty(64, 64, device="cuda")
    with fw.Profiler():
        graph = recorded_graph(lambda: torch.mm(x, x, out=product))
    x.fill_(2)

    kernels = kernels_of(graph.replay, "cuda")

    assert product.unique().tolist() == [64 * 2 * 2]
    assert not any("spin" in name for name in kernels)
