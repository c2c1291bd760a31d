"""Mistakes in what a step computes: each in several spellings, beside a twin without it."""

import re
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import flopwatch as fw
from tests.advice import models
from tests.advice.models import GPU, Applying, Model, ids, large, of_kind, places, small

WRITTEN_OUT = [models.by_matmul, models.by_einsum, models.by_exp, models.values_first, models.head_by_head]


def test_a_well_tuned_model_gets_no_advice():
    assert fw.advise(large()) == []


def test_under_autocast_it_gets_none_either():
    assert fw.advise(large(precision="bf16-mixed")) == []


# matmul-precision


def test_float32_products_gain_the_ratio_of_the_peaks():
    with torch.device("meta"):
        layer, x = nn.Linear(8192, 8192, bias=False), torch.empty(8192, 8192)

    [advice] = fw.advise(fw.count(layer, x, weight_free=True, hardware=GPU))

    flops = 2 * 8192**3
    assert advice.kind == "matmul-precision"
    assert advice.saves_seconds == pytest.approx(flops / (0.8 * 67e12) - flops / (0.8 * 989e12), rel=0.01)
    assert "TF32 off" in advice.evidence
    assert advice.change == "model.to(torch.bfloat16)"
    assert "changes results" in advice.numerics


def test_float32_training_is_told_to_autocast():
    [advice] = of_kind(large(precision="32-true"), "matmul-precision")

    assert advice.change == 'with torch.autocast("cuda", torch.bfloat16):'


def test_a_device_without_bfloat16_gets_float16_and_a_scaler():
    [advice] = of_kind(large(precision="32-true", hardware="t4"), "matmul-precision")

    assert "torch.float16" in advice.change
    assert "GradScaler" in advice.remark


def test_one_layer_that_leaves_autocast_is_named():
    class InFloat32(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", enabled=False):
                return super().forward(x.float())

    with torch.device("meta"):
        model = Model(width=1024, heads=16)
        model.head = InFloat32(1024, 8192)

    report = fw.count(model, ids(16, 1024), backward=True, weight_free=True, hardware=GPU, precision="bf16-mixed")

    assert places(report, "matmul-precision") == ["head"]


@pytest.mark.parametrize(("precision", "found"), [("32-true", 1), ("bf16-true", 0)])
def test_convolutions_in_tf32(precision, found):
    with torch.device("meta"):
        layer, x = nn.Conv2d(256, 256, 3), torch.empty(64, 256, 56, 56)

    report = fw.count(layer, x, weight_free=True, hardware=GPU, precision=precision)

    assert ["run in TF32" in each.evidence for each in of_kind(report, "matmul-precision")] == [True] * found


# unaligned-shape


@pytest.mark.parametrize(
    ("sizes", "module", "title"),
    [
        ({"vocabulary": 50_257}, "head", "Pad the size 50,257 to 50,304"),
        ({"hidden": 2730}, "blocks.0-1", "Pad the size 2,730 to 2,752"),
        ({"width": 1020, "heads": 3, "hidden": 4090}, "blocks.0-1", "Pad the size 4,090 to 4,096"),
    ],
)
def test_an_odd_size(sizes, module, title):
    assert [(each.module, each.title) for each in of_kind(large(**sizes), "unaligned-shape")] == [(module, title)]


def test_an_odd_size_counts_once_float32_has_gone():
    kinds = [each.kind for each in fw.advise(large(vocabulary=50_257, precision="32-true"))]

    assert kinds[:2] == ["matmul-precision", "unaligned-shape"]


@pytest.mark.parametrize("sizes", [{"vocabulary": 50_304}, {"batch": 15, "seq": 1023}])
def test_aligned_widths_and_odd_rows_are_fine(sizes):
    assert of_kind(large(**sizes), "unaligned-shape") == []


# unfused-attention


@pytest.mark.parametrize("attend", WRITTEN_OUT)
def test_attention_that_is_written_out(attend):
    assert places(large(attend=attend, heads=4), "unfused-attention") == ["blocks.0-1.attention"]
    assert places(small(attend=attend), "unfused-attention", GPU) == ["blocks.0-1.attention"]


def test_attention_with_softmax_and_dropout_as_submodules():
    assert places(large(attend=models.WithSubmodules), "unfused-attention") == ["blocks.0-1.attention.attend"]
    assert places(small(attend=models.WithSubmodules), "unfused-attention", GPU) == ["blocks.0-1.attention.attend"]


@pytest.mark.parametrize("shape", [(8, 2048, 64), (4096, 64), (8, 64, 64)])
def test_a_single_head(shape):
    model = nn.Sequential(nn.Linear(64, 64), Applying(lambda x: (x @ x.mT).softmax(-1) @ x))

    report = fw.count(model, torch.empty(shape), weight_free=True, hardware=GPU, precision="bf16-true")

    assert places(report, "unfused-attention") == ["1"]


@pytest.mark.parametrize(("need_weights", "found"), [(True, ["layer"]), (False, [])])
def test_multihead_attention_that_returns_its_weights(need_weights, found):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.MultiheadAttention(512, 8, batch_first=True)

        def forward(self, x):
            return self.layer(x, x, x, need_weights=need_weights)[0]

    x = torch.empty(16, 1024, 512, device="meta")

    report = fw.count(Layer(), x, backward=True, weight_free=True, hardware=GPU, precision="bf16-true")

    assert places(report, "unfused-attention") == found


@pytest.mark.parametrize(("implementation", "found"), [("eager", ["model.layers.0-1.self_attn"]), ("sdpa", [])])
def test_transformers_eager_attention(implementation, found):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=256, attn_implementation=implementation, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)

    report = fw.count(model, ids(8, 1024), backward=True, weight_free=True, hardware=GPU, precision="bf16-true")

    assert places(report, "unfused-attention") == found


@pytest.mark.parametrize(("is_fused", "found"), [(False, ["blocks.0-1.attn"]), (True, [])])
def test_timms_unfused_attention(is_fused, found):
    timm = pytest.importorskip("timm")
    with torch.device("meta"):
        model, images = timm.create_model("vit_tiny_patch16_224", depth=2), torch.empty(256, 3, 224, 224)
    for block in model.blocks:
        block.attn.fused_attn = is_fused

    report = fw.count(model, images, weight_free=True, hardware=GPU, precision="bf16-true")

    assert places(report, "unfused-attention") == found


def test_a_fused_call_that_ran_as_plain_products():
    with sdpa_kernel(SDPBackend.MATH):
        [advice] = of_kind(small(), "unfused-attention", GPU)

    assert "sdpa_kernel" in advice.change


def test_a_cpus_plain_products_under_dropout_are_not_a_gpus():
    attend = partial(functional.scaled_dot_product_attention, dropout_p=0.1)

    assert of_kind(small(attend=attend), "unfused-attention", GPU) == []


def test_two_attentions_of_one_size_each_keep_their_place():
    attentions = {name: models.Attention(32, 1, models.by_einsum) for name in ("first", "second")}

    report = fw.count(nn.Sequential(OrderedDict(attentions)), torch.ones(2, 32, 32), backward=True)

    assert sorted(places(report, "unfused-attention", GPU)) == ["first", "second"]


def test_a_softmax_between_two_layers_is_no_attention():
    model = nn.Sequential(nn.Linear(64, 512, bias=False), nn.Softmax(-1), nn.Linear(512, 64, bias=False))

    assert of_kind(fw.count(model, torch.ones(512, 64)), "unfused-attention", GPU) == []
    assert of_kind(small(), "unfused-attention", GPU) == []


def test_a_layer_with_as_many_activations_as_there_are_scores_is_left_out():
    """Each has 16 x 4 x 256 x 256 elements."""

    def step(q, hidden):
        return models.by_einsum(q, q, q), hidden.relu()

    q, hidden = torch.empty(16, 4, 256, 64, device="meta"), torch.empty(16, 256, 1024, device="meta")

    [advice] = of_kind(fw.count(step, (q, hidden), weight_free=True, hardware=GPU), "unfused-attention")

    assert "The 3 calls" in advice.evidence


# fusible-chain


@pytest.mark.parametrize("activation", [models.gelu_by_hand, models.mish_by_hand])
def test_an_activation_by_hand(activation):
    assert places(large(activation=activation), "fusible-chain") == ["blocks.0-1.activation"]
    assert places(small(activation=activation), "fusible-chain", GPU) == ["blocks.0-1.activation"]


@pytest.mark.parametrize("function", [models.layer_norm_by_hand, models.rms_norm_by_hand])
def test_a_norm_by_hand(function):
    [advice] = of_kind(large(norm=lambda width: Applying(function)), "fusible-chain")

    assert advice.module == "blocks.0-1"
    assert re.search(r"in blocks.0-1.norm[12] \(Applying\)", advice.evidence)


def test_a_chain_gains_all_but_the_traffic_of_one_kernel():
    x = torch.empty(2**28, device="meta")

    report = fw.count(lambda x: x.sin().cos().exp().tanh().abs().neg(), x, weight_free=True, hardware=GPU)

    [advice] = fw.advise(report)
    one_pass = 2 * x.nbytes / (0.8 * 3.35e12)
    assert 4 * one_pass <= advice.saves_seconds <= 5 * one_pass


def test_operators_with_a_product_between_them_are_no_chain():
    linear = partial(nn.Linear, 1024, 1024)
    model = nn.Sequential(linear(), nn.ReLU(), linear(), nn.Tanh(), linear(), nn.Sigmoid(), linear(), nn.GELU())

    report = fw.count(model, torch.empty(65536, 1024, device="meta"), weight_free=True, precision="bf16-true")

    assert fw.advise(report, GPU) == []


@pytest.mark.parametrize("compile_", [torch.compile, lambda model: model.compile() or model])
def test_a_compiled_model_is_not_told_to_compile(compile_):
    model = Model(activation=models.gelu_by_hand, attend=models.by_matmul)

    kinds = [each.kind for each in fw.advise(fw.count(compile_(model), ids(), backward=True), GPU)]

    assert "unfused-attention" in kinds
    assert "fusible-chain" not in kinds


def test_torchs_own_activation_and_norm_are_no_chain():
    assert of_kind(small(activation=functional.mish), "fusible-chain", GPU) == []


# optimizer-loop


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (torch.optim.AdamW, "torch.optim.AdamW("),
        (torch.optim.Adam, "torch.optim.Adam("),
        (partial(torch.optim.SGD, lr=0.1), "torch.optim.SGD("),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9), "torch.optim.SGD("),
        (torch.optim.RMSprop, "step = torch.compile("),
        (torch.optim.NAdam, "step = torch.compile("),
    ],
)
def test_an_optimizer_that_loops(optimizer, change):
    def advice(**options):
        return of_kind(large(batch=1, optimizer=partial(optimizer, **options)), "optimizer-loop")

    [looped] = advice(foreach=False)
    assert looped.change.startswith(change)
    assert advice(foreach=True) == []


def test_a_fused_adam_moves_seven_times_the_weights():
    report = large(batch=1, precision="32-true", optimizer=partial(torch.optim.AdamW, foreach=False))

    [advice] = of_kind(report, "optimizer-loop")

    assert f"moves {7 * 4 * report.params / 2**30:.2f} GiB" in advice.basis


def in_place(weights):
    for weight in weights:
        weight -= 0.1 * weight.grad


def through_data(weights):
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.1)


def with_a_second_moment(weights):
    for weight in weights:
        weight.sub_(0.1 * weight.grad / (weight.grad.square() + 1e-8).sqrt())


def all_at_once(weights):
    torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-0.1)


@pytest.mark.parametrize(
    ("update", "found"), [(in_place, 1), (through_data, 1), (with_a_second_moment, 1), (all_at_once, 0)]
)
def test_an_update_by_hand(update, found):
    model = Model()
    with fw.Counter(model) as counter:
        model(ids()).backward()
        with torch.no_grad():
            update(list(model.parameters()))

    assert len(of_kind(counter.report, "optimizer-loop", GPU)) == found
    assert of_kind(counter.report, "fusible-chain", GPU) == []


def test_an_optimizer_class_of_the_users():
    class Signs(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.add_(weight.grad.sign(), alpha=-0.1)

    model = Model()

    [advice] = of_kind(fw.count(model, ids(), optimizer=Signs(model.parameters(), {})), "optimizer-loop", GPU)

    assert "torch.compile" in advice.change


# padding


def padded(mask):
    with torch.device("meta"):
        model = Model(width=1024, heads=16)
    inputs = {"input_ids": ids(*mask.shape), "attention_mask": mask}
    return fw.count(model, inputs, backward=True, weight_free=True, hardware=GPU, precision="bf16-true")


@pytest.mark.parametrize("spell", [torch.Tensor.long, lambda mask: mask.flip(1)])
def test_half_a_batch_of_padding_gains_nearly_half_of_the_step(spell):
    mask = (torch.arange(1024) < 512).expand(32, -1)
    with torch.device("meta"):
        model = Model(width=1024, heads=16)
    least = fw.count(model, ids(32, 1024), backward=True, weight_free=True, precision="bf16-true").roofline(GPU)

    [advice] = fw.advise(padded(spell(mask)))

    assert advice.kind == "padding"
    assert "hides 16,384 of the batch's 32,768 positions" in advice.evidence
    assert 0.5 * least.least_seconds < advice.saves_seconds < least.least_seconds


def test_a_mask_that_hides_next_to_nothing():
    assert fw.advise(padded((torch.arange(1024) < 1020).expand(32, -1))) == []


def test_a_long_update_of_all_weights_at_once_is_named_beside_the_advice():
    remark = "fused=True makes them one"

    assert remark in " ".join(str(large(batch=1, seq=16, optimizer="adamw", vocabulary=10**6)).split())
    assert remark not in " ".join(str(large(batch=1, seq=16, vocabulary=10**6)).split())


def test_sparse_gradients_are_not_sent_to_a_fused_update():
    def advice(sparse):
        model = nn.Sequential(nn.Embedding(1000, 8, sparse=sparse), nn.Linear(8, 8), nn.Linear(8, 8))
        return of_kind(fw.count(model, ids(), optimizer="sgd", hardware=GPU), "optimizer-loop")

    assert advice(sparse=False) and not advice(sparse=True)


def test_the_precision_names_only_the_products_that_run_at_the_peak_it_gives():
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv1d(512, 512, 1), nn.Linear(1024, 4096))

    report = fw.count(model, torch.empty(64, 512, 1024, device="meta"), weight_free=True, hardware=GPU)

    [advice] = of_kind(report, "matmul-precision")
    assert advice.evidence.startswith(f"{2 * 64 * 512 * 1024 * 4096 / 1e9:.0f} GFLOPs of products run in float32")
    assert advice.module == ""


def test_attention_of_several_sizes_is_one_entry_for_all_its_layers():
    with torch.device("meta"):
        model = nn.Sequential(*(models.Attention(1024, heads, models.by_matmul) for heads in (16, 8, 4))).bfloat16()
        x = torch.empty(16, 1024, 1024, dtype=torch.bfloat16)

    report = fw.count(model, x, weight_free=True, hardware=GPU)

    assert [each.module for each in of_kind(report, "unfused-attention")] == ["0-2"]


def test_one_kernel_is_not_bound_by_launches():
    assert fw.advise(fw.count(nn.Linear(3, 5), torch.ones(2, 3)), GPU) == []
