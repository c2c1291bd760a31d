"""What a trace shows of a checkpoint's second forward, against a live count of the same step."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, set_checkpoint_early_stop

import flopwatch as fw
from flopwatch.importers.trace import composites
from scripts import generate_composites
from tests.trace.kineto import launched, operator, span, write
from tests.trace.recording import record

WIDTH = 8
rerun = partial(checkpoint, use_reentrant=False)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x @ x.mT

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return (gradient + gradient.mT) @ x


class Block(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.first, self.linear = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.unbiased, self.frozen = nn.Linear(WIDTH, 5, bias=False), nn.Linear(WIDTH, 6).requires_grad_(False)
        self.convolution, self.norm = nn.Conv1d(4, 3, 2), nn.LayerNorm(WIDTH)
        self.end = end

    def forward(self, x):
        return self.end(self, self.first(x))


ENDS = {
    "linear": lambda block, x: block.linear(x),
    "linear, no bias": lambda block, x: block.unbiased(x),
    "linear, frozen": lambda block, x: block.frozen(x),
    "matmul": lambda block, x: x[0] @ x[1].T,
    "small bmm": lambda block, x: x @ x.mT,
    "large bmm": lambda block, x: x.repeat(1, 16, 4) @ x.repeat(1, 16, 4).mT,
    "einsum": lambda block, x: torch.einsum("bij,bkj->bik", x, x),
    "convolution": lambda block, x: block.convolution(x),
    "attention": lambda block, x: functional.scaled_dot_product_attention(x[None], x[None], x[None]),
    "unfused attention": lambda block, x: (x @ x.mT).softmax(-1) @ x,
    "tanh": lambda block, x: x.tanh(),
    "relu": lambda block, x: x.relu(),
    "softmax": lambda block, x: x.softmax(-1),
    "layer norm": lambda block, x: block.norm(x),
    "residual": lambda block, x: x + block.linear(x),
    "an autograd.Function": lambda block, x: Squared.apply(x),
    "nested, last": lambda block, x: rerun(block.linear, x.sin()),
    "nested, first": lambda block, x: block.unbiased(rerun(block.linear, x.sin())),
    "a power that saves its result": lambda block, x: x.exp() ** x,
}
# A CPU's trace shows nothing of their work, so it cannot tell whether they stopped.
POINTWISE_ENDS = {
    "dropout": lambda block, x: functional.dropout(x),
    "mul": lambda block, x: x * x,
    "gelu": lambda block, x: functional.gelu(x),
    "silu, in place": lambda block, x: functional.silu(x + 1, inplace=True),
    "square": lambda block, x: x**2,
}
ALL_ENDS = ENDS | POINTWISE_ENDS


def by_phase(report):
    return {name: part.macs for name, part in report.by_phase().items() if part.macs}


def recomputed(report):
    flops = Counter()
    for row in report.phase("recompute").rows:
        flops[row.op] += row.flops
    return +flops


@pytest.fixture
def both(tmp_path):
    def run(step, **options):
        with fw.Counter() as counter:
            step()
        return fw.read_trace(record(tmp_path / "trace.json", step, **options)), counter.report

    return run


def step_of(end, run=rerun, is_autocast=False, **backward):
    block, x = Block(ALL_ENDS[end]), torch.randn(2, 4, WIDTH, requires_grad=True)

    def step():
        with torch.autocast("cpu", enabled=is_autocast):
            result = run(block, x)
        result.sum().backward(**backward)

    return step


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("end", ALL_ENDS)
def test_the_second_forward_is_what_really_ran(end, is_autocast, with_stack, both):
    trace, live = both(step_of(end, is_autocast=is_autocast), with_stack=with_stack)

    assert recomputed(trace) == recomputed(live)
    assert by_phase(trace) == by_phase(live)


def test_of_two_linear_layers_only_the_first_runs_again(both):
    trace, _ = both(step_of("linear"))
    layer = 2 * 4 * WIDTH * WIDTH

    assert by_phase(trace) == {"forward": 2 * layer, "backward": 4 * layer, "recompute": layer}


def to_the_end(*args):
    with set_checkpoint_early_stop(False):
        return rerun(*args)


@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("end", ENDS)
def test_without_early_stopping_the_last_operator_runs(end, with_stack, both):
    trace, live = both(step_of(end, to_the_end), with_stack=with_stack)

    assert recomputed(trace) == recomputed(live)
    assert by_phase(trace) == by_phase(live)


@pytest.mark.parametrize("end", ["linear", "convolution", "mul", "gelu"])
def test_a_reentrant_checkpoint_runs_to_its_end(end, both):
    trace, live = both(step_of(end, partial(checkpoint, use_reentrant=True)))

    assert recomputed(trace) == recomputed(live)
    assert trace.phase("recompute").macs == trace.phase("forward").macs


@pytest.mark.parametrize("kept", ["addmm", "bmm", "_softmax"])
def test_a_selective_checkpoint_repeats_what_it_did_not_keep(kept, both):
    contexts = partial(create_selective_checkpoint_contexts, [getattr(torch.ops.aten, kept).default])

    trace, live = both(step_of("unfused attention", partial(rerun, context_fn=contexts)))

    assert recomputed(trace) == recomputed(live)
    assert by_phase(trace) == by_phase(live)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("with_stack", [False, True])
@pytest.mark.parametrize("end", ["linear", "small bmm", "tanh", "mul"])
def test_a_backward_that_builds_a_graph_is_told_from_the_second_forward(end, with_stack, both):
    trace, live = both(step_of(end, create_graph=True), with_stack=with_stack)

    assert recomputed(trace) == recomputed(live)
    assert by_phase(trace) == by_phase(live)


def test_a_function_that_a_backward_applies_is_no_second_forward(both):
    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)
        backward = staticmethod(lambda context, gradient: Squared.apply(gradient) * 2)

    x = torch.randn(4, 4, requires_grad=True)

    trace, _ = both(lambda: Outer.apply(x).sum().backward())

    assert by_phase(trace) == {"backward": 4**3}


def test_a_forward_that_a_backward_differentiates_ran_to_its_end(both):
    class Reversible(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                result = functional.gelu(x := gradient.detach().requires_grad_())
            return torch.autograd.grad(result, x, gradient)[0] * 2

    x = torch.randn(4, 4, requires_grad=True)

    trace, _ = both(lambda: Reversible.apply(x).sum().backward())

    assert trace.op("aten::gelu").calls == 1


@pytest.mark.parametrize("with_stack", [False, True])
def test_a_llama_does_not_repeat_its_down_projections(with_stack, both):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, use_cache=False, **sizes))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = torch.randint(32, (2, 6))

    trace, live = both(lambda: model(ids, labels=ids).loss.backward(), with_stack=with_stack)

    assert trace.phase("recompute").op("aten::mm").macs == 2 * 12 * (4 * 16 * 16 + 2 * 16 * 24)
    assert recomputed(trace) == recomputed(live)
    assert by_phase(trace) == by_phase(live)


def on_a_gpu(folder, name, inputs, has_run, own_operator=True):
    """A node whose rerun is a product of 60 MACs and then that operator. Its own product has 24."""

    def numbered(number):
        return {"more": {"Sequence number": number, "Fwd thread id": 0}}

    node = {"Sequence number": 3, "Fwd thread id": 1}
    events = [
        span("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 0, 200, node),
        span("cpu_op", "MmBackward0", 1, 198, node),
        operator("aten::mm", 10, 20, (3, 4), (4, 5), id=1, **numbered(10)),
        *launched("gemm", 20, 30, 5, correlation=101, id=1),
        operator(name, 40, 20, *inputs, id=2, **numbered(11)),
        operator("aten::detach", 41, 2, inputs[0], id=3),
        *(launched("last", 50, 60, 5, correlation=102, id=2) if has_run else ()),
        operator("aten::clone", 70, 5, (16,), None, id=4, dtype="unsigned char", **numbered(12)),
    ]
    if own_operator:
        events += [operator("aten::mm", 100, 20, (2, 3), (3, 4), id=5), *launched("gemm", 110, 120, 5, 103, id=5)]
    return fw.read_trace(write(folder, events))


@pytest.mark.parametrize("has_run", [False, True])
def test_on_a_gpu_kernels_tell_whether_the_last_operator_ran(has_run, tmp_path):
    product = on_a_gpu(tmp_path, "aten::mm", [(3, 5), (5, 2)], has_run)
    pointwise = on_a_gpu(tmp_path, "aten::mul", [(3, 5), (3, 5)], has_run)

    assert by_phase(product) == {"recompute": 60 + 30 * has_run, "backward": 24}
    assert pointwise.phase("recompute").flops == 2 * 60 + 15 * has_run


def test_a_node_may_have_no_operator_of_its_own(tmp_path):
    report = on_a_gpu(tmp_path, "aten::mm", [(3, 5), (5, 2)], has_run=False, own_operator=False)

    assert by_phase(report) == {"recompute": 60}


@pytest.mark.skipif(generate_composites.release() != composites.TORCH_RELEASE, reason="written for another torch")
def test_the_tables_of_what_autograd_saves_are_the_installed_torchs():
    pytest.importorskip("yaml")
    tables = (composites.SAVE_ARGUMENTS, composites.MAY_SAVE_RESULT)

    assert tuple(set(table.split()) for table in tables) == generate_composites.derive_saving()
