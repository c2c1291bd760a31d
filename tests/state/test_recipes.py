"""What each way of updating keeps, what it counts, how it is told, and what it leaves behind."""

import copy
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import flopwatch as fw
from flopwatch.counting.count import options_for
from flopwatch.state.step import Step
from tests.cli.commands import hf, refusal, report_of

both_ways = pytest.mark.parametrize("weight_free", [False, True], ids=["real", "weight-free"])
LLAMA_8B = f"hf:{Path(__file__).parents[2] / 'examples/configs/llama-3-8b'}"
LAYER = 128 * 128
WEIGHTS = 4 * LAYER
X = torch.ones(2, 128)


def layers():
    return nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))


def noisy():
    return nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Dropout(), nn.Linear(128, 4))


def needs(optimizer):
    if "8bit" in str(optimizer):
        pytest.importorskip("bitsandbytes")


def work(report):
    rows = Counter()
    for row in report.rows:
        rows.update({(row.module, row.phase, row.op, name): getattr(row, name) for name in ("calls", "flops", "bytes")})
    return rows


@pytest.mark.parametrize(
    ("precision", "weights", "gradients", "state", "temporary"),
    [("bf16-true", 2, 2, 4, 2), ("bf16-mixed", 4, 4, 8, 4), ("bf16-master", 2, 4, 12, 4)],
)
def test_bytes_for_each_parameter_of_llama_3_8b(precision, weights, gradients, state, temporary):
    """10, 20 and 22. Updating all weights at once takes the root of every second moment."""
    pytest.importorskip("transformers")

    report = fw.count_target(LLAMA_8B, seq=512, optimizer="adamw", hardware="h100-sxm", precision=precision)

    memory, params = report.memory, 8_030_261_248
    parts = [size / params for size in (memory.parameters, memory.gradients, memory.optimizer_state, memory.peak_bytes)]
    assert parts == pytest.approx([weights, gradients, state, weights + gradients + state + temporary], rel=1e-4)


@both_ways
@pytest.mark.parametrize(
    ("options", "weights", "gradients", "state"),
    [
        ({"optimizer": "adamw-fused"}, 4, 4, 8 * WEIGHTS + 4 * 4),
        # A byte for each moment, a float32 scale for each 256 of them, and two tables of 256 values.
        ({"optimizer": "adamw8bit"}, 4, 4, 2 * (WEIGHTS + 4 * WEIGHTS // 256) + 2 * 4 * 256),
        ({"optimizer": "adamw", "precision": "bf16-master"}, 2, 4, 12 * WEIGHTS + 4 * 4),
        ({"optimizer": "adamw", "optimizer_in_backward": True}, 4, 4 / 4, 8 * WEIGHTS + 4 * 4),
        ({"optimizer": "adamw", "optimizer_in_backward": True, "precision": "bf16-master"}, 2, 1, 12 * WEIGHTS + 16),
        # The float32 gradients, and the bfloat16 one of the layer that is being differentiated.
        ({"optimizer": "sgd", "precision": "bf16-master"}, 2, 4 + 2 / 4, 4 * WEIGHTS),
        ({"backward": True, "precision": "bf16-master"}, 2, 4 + 2 / 4, 0),
    ],
)
def test_what_the_peak_holds(options, weights, gradients, state, weight_free):
    needs(options.get("optimizer"))

    memory = fw.count(layers(), X, memory=True, weight_free=weight_free, **options).memory

    assert (memory.parameters, memory.optimizer_state) == (weights * WEIGHTS, state)
    assert memory.gradients == gradients * WEIGHTS
    assert all(memory.by_module[layer] >= weights * LAYER + state // 4 - 4 * 256 for layer in "0123")


def test_a_master_copy_is_what_is_updated():
    """So steps that are each too small for bfloat16 add up."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    with (step := Step(model, torch.ones(1, 1), None, options_for(None, "bf16-master", memory=False, optimizer="sgd"))):
        for _ in range(20):
            step()
        reached = model.weight.item()

    # SGD's default rate is 0.001, and bfloat16 has no number between 0.996 and 1.
    assert reached == torch.tensor(1 - 20 * 0.001).bfloat16().item() < 1
    assert model.weight.item() == 1


@both_ways
def test_an_update_inside_backward_is_the_same_work(weight_free):
    after, inside = (
        fw.count(noisy(), X, optimizer="adamw", optimizer_in_backward=each, weight_free=weight_free)
        for each in (False, True)
    )

    for phase in ("forward", "backward", "optimizer"):
        assert inside.phase(phase).flops == after.phase(phase).flops > 0
        assert inside.phase(phase).bytes == after.phase(phase).bytes


@both_ways
@pytest.mark.parametrize("batches", [2, 7])
def test_accumulation_counts_what_a_loop_does(batches, weight_free):
    model = noisy()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        with fw.Counter(model) as loop:
            for _ in range(batches):
                model(X).sum().backward()
            optimizer.step()

    report = fw.count(model, X, optimizer="adamw", accumulate=batches, weight_free=weight_free)

    assert work(report) == work(loop.report)
    assert [module.calls for module in report.modules] == [batches] * 5
    assert report.run.samples == 2 * batches
    assert ("3 ran" in " ".join(report.run.notes)) == (weight_free and batches > 3)


class EveryNth(nn.Linear):
    def __init__(self, period):
        super().__init__(128, 128, bias=False)
        self.period, self.calls = period, 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x if self.calls % self.period else super().forward(x))


@pytest.mark.parametrize(("period", "weight_free"), [(4, False), (2, True)])
def test_batches_that_differ_all_run(period, weight_free):
    report = fw.count(EveryNth(period), X, accumulate=8, weight_free=weight_free)

    assert report.phase("forward").macs == (8 + 8 // period) * 2 * LAYER


def test_a_targets_samples_and_tokens_are_those_of_all_batches(tmp_path):
    pytest.importorskip("transformers")
    for target in ("example:gpt --set layers=1", hf(tmp_path)):
        one, many = (
            report_of(f"count {target} --batch 3 --seq 16 {flag}") for flag in ("--backward", "--accumulate 1k")
        )

        assert (many.run.samples, many.run.tokens, many.macs) == (3 * 1024, 3 * 16 * 1024, 1024 * one.macs)


RECIPES = [
    {"optimizer": "adamw-fused"},
    {"optimizer": "adamw8bit"},
    {"optimizer": "adamw", "precision": "bf16-master", "accumulate": 2},
    {"optimizer": "adamw8bit", "precision": "bf16-master", "optimizer_in_backward": True},
    {"optimizer": "lbfgs", "accumulate": 2},
]


@pytest.mark.parametrize("way", ["real", "weight-free", "timed"])
@pytest.mark.parametrize("options", RECIPES, ids=lambda options: " ".join(map(str, options.values())))
def test_a_recipe_leaves_no_trace(options, way):
    needs(options["optimizer"])
    if options["optimizer"] == "lbfgs" and way == "weight-free":
        pytest.skip("LBFGS reads the loss")
    model = noisy()
    model[0].weight.grad = torch.ones(128, 128)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    if way == "timed":
        report = fw.profile(model, X, warmup=1, repeats=1, hardware="h100-sxm", **options)
    else:
        report = fw.count(model, X, weight_free=way == "weight-free", **options)

    assert report.phase("optimizer").flops and report.run.recipe and "Not put back" not in " ".join(report.run.notes)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [each.grad is None for each in model.parameters()] == [False] + [True] * 5
    model(X).sum().backward()  # A hook that stayed would take these away.
    assert all(each.grad is not None and not vars(each) for each in model.parameters())


@both_ways
def test_the_users_optimizer_stays_as_it_was(weight_free):
    model = noisy()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(X).sum().backward()
    optimizer.step()
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

    report = fw.count(model, X, optimizer=optimizer, accumulate=5, weight_free=weight_free)

    assert "AdamW, fused" in report.run.recipe
    torch.testing.assert_close([model.state_dict(), optimizer.state_dict()["state"]], before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ""),
        ("--optimizer adamw", ""),
        ("--hardware h100-sxm", "forward pass; float32 weights"),
        ("--hardware h100-sxm --optimizer adamw", "training step; float32 weights; AdamW, all weights at once"),
        ("--optimizer adamw_torch_fused", "training step; float32 weights; AdamW, fused"),
        ("--checkpointing", "forward and backward, with no optimizer; checkpointing; float32 weights"),
        ("--optimizer sgd --optimizer-in-backward", "training step; float32 weights; SGD, each weight inside backward"),
        (
            "--optimizer adam --accumulate 2",
            "training step; float32 weights; Adam, one weight at a time; gradients of 2 batches added up",
        ),
        ("--precision bf16-master", "forward pass; bfloat16 weights (bf16-master)"),
        ("--prefill --precision bf16-true", "prefill; bfloat16 throughout (bf16-true)"),
        ("--decode --hardware h100-sxm", "decode step; float32 weights"),
    ],
)
def test_the_recipe_in_words(tmp_path, flags, words):
    pytest.importorskip("transformers")

    assert report_of(f"count {hf(tmp_path)} --seq 8 {flags}").run.recipe == words


def test_a_profile_says_its_recipe_too():
    line = "example:gpt --set layers=2 --set width=24 --seq 8 --checkpointing --optimizer adamw"

    report = report_of(f"profile {line} --repeats 1 --warmup 0 --hardware h100-sxm")

    assert report.run.recipe == "training step; checkpointing; float32 weights; AdamW, one weight at a time"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer-in-backward", "needs an optimizer"),
        ("--optimizer adamw --optimizer-in-backward --accumulate 2", "Leave one of them out"),
        ("--optimizer lbfgs --optimizer-in-backward", "LBFGS needs all gradients"),
        ("--optimizer lbfgs --precision bf16-master", "Choose bf16-mixed"),
        ("--optimizer paged_adamw_8bit", "Choose adamw8bit"),
        ("--optimizer rmsprop-fused", "no fused RMSprop"),
        ("--optimizer adamw8bti", "Did you mean 'adamw8bit'"),
        ("--accumulate 0", "--accumulate"),
        ("--decode --optimizer-in-backward", "Leave out --optimizer-in-backward."),
        ("--prefill --chunked-loss --accumulate 2", "Leave out --chunked-loss and --accumulate."),
    ],
)
def test_a_step_that_cannot_be_is_refused_before_a_model_is_built(flags, message):
    assert message in refusal(f"count example:none {flags}")


@both_ways
@pytest.mark.parametrize(
    ("optimizer", "model", "x", "lacking"),
    [
        ("adamw8bit", nn.Embedding(8, 4, sparse=True), torch.arange(3), "sparse gradients"),
        ("adamw8bit", nn.Linear(128, 4).double(), X.double(), "float64 weights"),
        ("adamw-fused", nn.Linear(128, 4, dtype=torch.cfloat), X.cfloat(), "complex64 weights"),
    ],
)
def test_weights_that_a_kernel_cannot_take_are_refused(optimizer, model, x, lacking, weight_free):
    needs(optimizer)
    with pytest.raises(fw.InputError, match=f"has no kernel for {lacking}"):
        fw.count(model, x, optimizer=optimizer, weight_free=weight_free)


@both_ways
def test_a_lazy_layer_is_built_in_the_precision(weight_free):
    model = nn.Sequential(nn.LazyLinear(128, bias=False), nn.LazyBatchNorm1d(affine=False))

    memory = fw.count(model, X, optimizer="sgd", precision="bf16-master", memory=True, weight_free=weight_free).memory

    assert (memory.parameters, memory.optimizer_state) == (2 * LAYER, 4 * LAYER)
    assert model[0].has_uninitialized_params() and model(X).dtype is torch.float32


@pytest.mark.parametrize("options", [{"precision": "bf16-master"}, {"optimizer_in_backward": True}])
def test_a_recipe_that_makes_its_own_optimizer_refuses_the_users(options):
    model = layers()
    with pytest.raises(fw.InputError, match="by name"):
        fw.count(model, X, optimizer=torch.optim.AdamW(model.parameters()), **options)


@both_ways
@pytest.mark.parametrize("is_whole_step", [False, True])
def test_a_precision_casts_the_state_of_the_users_optimizer(is_whole_step, weight_free):
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    step(X)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    options = {"precision": "bf16-true", "memory": True, "weight_free": weight_free}

    report = fw.count(step, X, **options) if is_whole_step else fw.count(model, X, optimizer=optimizer, **options)

    assert report.memory.optimizer_state == 2 * 2 * WEIGHTS + 4 * 4
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.parametrize(("weight_free", "hardware"), [(False, None), (True, "h100-sxm")])
def test_a_function_that_is_a_whole_step_leaves_autocast_at_its_backward(weight_free, hardware):
    """Else the bfloat16 copies of the weights would stay through the update, for 22 bytes a parameter."""
    model = layers()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    report = fw.count(step, X, precision="bf16-mixed", memory=True, weight_free=weight_free, hardware=hardware)

    assert report.peak_bytes / WEIGHTS == pytest.approx(20, rel=0.01)
    assert {row.dtype for row in report.rows if row.macs} == {"bfloat16"}


@both_ways
def test_a_true_precision_is_not_under_the_autocast_around_it(weight_free):
    with torch.autocast("cpu"):
        report = fw.count(layers(), X, precision="32-true", weight_free=weight_free)
        assert torch.is_autocast_enabled("cpu")

    assert {row.dtype for row in report.rows if row.macs} == {"float32"}


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)
        self.register_buffer("mask", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, x, mask=None):
        x = super().forward(x)
        return nn.functional.scaled_dot_product_attention(x, x, x, self.mask if mask is None else mask)


@pytest.mark.parametrize("is_input", [False, True])
def test_a_mask_that_a_precision_casts_keeps_its_values(is_input):
    model = Masked()
    args = (torch.ones(1, 1, 6, 8), *[model.mask.clone()] * is_input)

    report = fw.count(model, args, attention="masked", weight_free=True, precision="bf16-true")

    assert report.macs == 6 * 8 * 8 + 2 * (6 * 7 // 2) * 8


@pytest.mark.parametrize("name", ["int4", "fp8"])
def test_the_recipe_does_not_call_quantized_weights_float(name):
    report = fw.count_target("example:gpt", settings={"layers": 1}, seq=8, quantize=name)

    assert report.run.recipe.endswith("; float32 weights where not quantized")


@pytest.mark.parametrize(("dtype", "hardware", "is_told"), [("bf16", "t4", 1), ("fp16", "t4", 0), ("bf16", "l4", 0)])
def test_a_models_own_bfloat16_is_a_caveat_on_a_gpu_without_it(dtype, hardware, is_told):
    report = fw.count_target("example:gpt", settings={"layers": 1}, seq=8, dtype=dtype, hardware=hardware)

    assert ["bfloat16" in caveat for caveat in report.verdict_caveats] == [True] * is_told
