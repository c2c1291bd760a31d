"""With `hardware`, a weight-free run against PyTorch's own CUDA dispatch on fake tensors, and against a real CPU."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import flopwatch as fw
from flopwatch.torch_internals.autocast import autocast_operators

H100 = "h100-sxm"
needs_cuda_build = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")


def work(report):
    """Calls and bytes by operator, dtype and shapes. Views and empty tensors move nothing."""
    found = Counter()
    for row in report.rows:
        if row.bytes or row.flops:
            found[row.phase, row.op, row.dtype, row.inputs, "calls"] += row.calls
            found[row.phase, row.op, row.dtype, row.inputs, "bytes"] += row.bytes
    return dict(found)


def on_fake_cuda(build, dtype):
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    with FakeTensorMode(allow_non_fake_inputs=True), torch.device("cuda"):
        model, args = build()
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            with fw.Counter(model) as counter, torch.no_grad():
                model(*args)
        finally:
            torch.clear_autocast_cache()
            torch.set_autocast_enabled("cuda", before[0])
            torch.set_autocast_dtype("cuda", before[1])
    return counter.report


class Call(nn.Module):
    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args)


def cnn():
    torchvision = pytest.importorskip("torchvision")
    model = nn.Sequential(torchvision.models.resnet18(num_classes=8), nn.Dropout(), nn.LogSoftmax(-1))
    return model, (torch.empty(2, 3, 32, 32),)


def transformer(name, config_name, inputs, **more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = getattr(transformers, config_name)(**sizes, **more, attn_implementation="eager")
    with mock.patch.object(nn.init, "_no_grad_trunc_normal_"):  # It reads values.
        return getattr(transformers, name)(config).train(), inputs()


def ids_and_mask():
    """The mask is given whole, since Transformers builds another for fake tensors."""
    return torch.ones(2, 8, dtype=torch.long), torch.zeros(2, 1, 8, 8)


def others():
    def run(self, x):
        x = self.norm(self.shared(self.shared(x)))
        hidden, _ = self.cell(x[0])
        loss = functional.cross_entropy(self.shared(hidden), torch.zeros(3, dtype=torch.long))
        mixed = torch.addcmul(self.shared(x), x, x), torch.dot(hidden[0], hidden[1])
        return loss, mixed, hidden.sum(), hidden.exp(), hidden.softmax(-1), hidden.sum(0, dtype=hidden.dtype)

    return Call(run, shared=nn.Linear(8, 8), norm=nn.RMSNorm(8), cell=nn.LSTMCell(8, 8)), (torch.empty(2, 3, 8),)


MODELS = {
    "cnn": cnn,
    "vit": lambda: transformer("ViTModel", "ViTConfig", lambda: (torch.empty(2, 3, 32, 32),), image_size=32),
    "bert": lambda: transformer("BertForMaskedLM", "BertConfig", ids_and_mask, vocab_size=50),
    "llama": lambda: transformer("LlamaForCausalLM", "LlamaConfig", ids_and_mask, vocab_size=50, use_cache=False),
    "others": others,
}


@needs_cuda_build
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
@pytest.mark.parametrize("name", MODELS)
def test_autocast_equals_cudas_own_dispatch(name, precision, dtype):
    expected = on_fake_cuda(MODELS[name], dtype)
    with torch.device("meta"):
        model, args = MODELS[name]()

    report = fw.count(model, args, weight_free=True, hardware=H100, precision=precision, strict=True)

    assert work(report) == work(expected)
    assert {row.dtype for row in report.rows if row.macs} >= {str(dtype).removeprefix("torch.")}


@pytest.mark.parametrize("backend", ["CPU", "CUDA"])
def test_every_operator_of_the_tables_is_one_that_torch_casts(backend):
    from flopwatch.weight_free.autocast import _POLICIES

    if torch.__version__ < (2, 14) or not torch.backends.cuda.is_built():
        pytest.skip("the tables follow the latest release")
    assert set(_POLICIES[backend]) <= {each._schema.name for each in autocast_operators(backend)}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["cnn", "llama"])
def test_without_hardware_autocast_equals_a_real_cpus(name, checkpointing):
    model, args = MODELS[name]()
    args = tuple(arg.fill_(1) for arg in args)
    run = Call(lambda self, *args: checkpoint(self.model, *args, use_reentrant=False), model=model)
    options = {"optimizer": "adamw", "precision": "bf16-mixed", "memory": True}

    real, free = (
        fw.count(run if checkpointing else model, args, weight_free=each, **options) for each in (False, True)
    )

    def products(report):
        return {
            key: value for key, value in work(report).items() if key[1] in ("aten::mm", "aten::bmm", "aten::_to_copy")
        }

    assert products(free) == products(real) != {}
    assert free.peak_bytes == pytest.approx(real.peak_bytes, rel=0.001)


BLOCKS = {
    "cuda": (lambda x: torch.autocast("cuda"), "float16"),
    "cuda, bfloat16": (lambda x: torch.autocast("cuda", dtype=torch.bfloat16), "bfloat16"),
    "the tensor's device": (lambda x: torch.autocast(x.device.type), "float16"),
    "cpu": (lambda x: torch.autocast("cpu"), "bfloat16"),
    "off": (lambda x: torch.autocast("cuda", enabled=False), "float32"),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_users_own_block(name):
    block, dtype = BLOCKS[name]

    def run(self, x):
        with block(x):
            y = checkpoint(lambda x: self.first(x).tanh(), x, use_reentrant=False)
            with torch.autocast("cuda", enabled=False):
                return self.second(y.float())

    model = Call(run, first=nn.Linear(4, 4), second=nn.Linear(4, 4))

    report = fw.count(model, torch.ones(2, 4), backward=True, weight_free=True, hardware=H100)

    assert {(row.module, row.dtype) for row in report.rows if row.macs} == {("first", dtype), ("second", "float32")}
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


def test_a_higher_order_operator_runs_under_autocast():
    model = Call(
        lambda self, x: torch.cond(x.ndim > x.new_ones(()), torch.sin, torch.cos, (self.fc(x),)), fc=nn.Linear(4, 4)
    )

    report = fw.count(model, torch.ones(2, 4), weight_free=True, hardware=H100, precision="bf16-mixed")

    assert report.op("aten::sin").rows[0].dtype == "bfloat16"


def test_a_block_around_the_count():
    with torch.autocast("cpu"):
        report = fw.count(nn.Linear(4, 4), torch.ones(2, 4), weight_free=True)
        assert torch.is_autocast_enabled("cpu")

    assert report.op("aten::addmm").rows[0].dtype == "bfloat16"


@pytest.mark.parametrize(("trains", "casts"), [(True, 1), (False, 3)])
def test_only_a_trainable_weights_cast_is_cached(trains, casts):
    model = Call(lambda self, x: self.fc(self.fc(self.fc(x))), fc=nn.Linear(7, 7, bias=False).requires_grad_(trains))

    report = fw.count(model, torch.ones(2, 7), weight_free=True, hardware=H100, precision="bf16-mixed")

    assert sum(row.calls for row in report.op("aten::_to_copy").rows if row.inputs == "7x7") == casts


def attention_kernel(hardware, dtype, width=64, kv_heads=4, mask=None):
    def run(q, k):
        return functional.scaled_dot_product_attention(q, k, k, mask, enable_gqa=kv_heads != 4)

    q, k = (torch.empty(2, heads, 16, width, dtype=dtype, device="meta", requires_grad=True) for heads in (4, kv_heads))
    report = fw.count(run, (q, k), backward=True, weight_free=True, hardware=hardware, strict=True)
    assert report.phase("forward").macs == 2 * 4 * 16 * 16 * 2 * width
    (op,) = {row.op for row in report.phase("forward").rows if row.macs}
    return "math" if op == "aten::bmm" else op.split("_")[-2]


MASK = torch.ones(16, 16, dtype=torch.bool)


@pytest.mark.parametrize(
    ("hardware", "dtype", "options", "kernel"),
    [
        (H100, torch.bfloat16, {}, "cudnn"),
        ("b200", torch.float16, {"mask": MASK, "kv_heads": 2}, "cudnn"),
        (H100, torch.bfloat16, {"width": 192}, "flash"),
        (H100, torch.float32, {}, "efficient"),
        (H100, torch.float64, {}, "math"),
        ("a100-sxm-80gb", torch.bfloat16, {"kv_heads": 2}, "flash"),
        ("rtx-5090", torch.bfloat16, {}, "flash"),
        ("rtx-4090", torch.bfloat16, {"mask": MASK}, "efficient"),
        ("rtx-4090", torch.bfloat16, {"mask": MASK, "width": 20}, "math"),
        ("t4", torch.float16, {}, "efficient"),
        ("t4", torch.bfloat16, {}, "math"),
        ("mi300x", torch.bfloat16, {}, "flash"),
        ("mi300x", torch.float32, {"kv_heads": 2}, "math"),
        ("t4", torch.float16, {"kv_heads": 2}, "efficient" if torch.__version__ >= (2, 14) else "math"),
    ],
)
def test_the_attention_kernel_follows_device_dtype_and_mask(hardware, dtype, options, kernel):
    assert attention_kernel(hardware, dtype, **options) == kernel


@pytest.mark.parametrize(
    ("backend", "kernel"), [(SDPBackend.MATH, "math"), (SDPBackend.FLASH_ATTENTION, "flash")], ids=["math", "flash"]
)
def test_a_chosen_backend_is_kept(backend, kernel):
    with sdpa_kernel(backend):
        assert attention_kernel(H100, torch.bfloat16) == kernel


def test_a_head_that_flash_attention_would_pad_keeps_its_macs():
    assert attention_kernel("a100-sxm-80gb", torch.float16, width=20) == "flash"


def packed(self, x):
    return self.layer(nn.utils.rnn.pack_padded_sequence(x, [5, 5, 5]))[0].data


RECURRENT = {
    "lstm": (lambda: nn.LSTM(6, 8, 2, bidirectional=True, batch_first=True), "aten::_cudnn_rnn"),
    "projection": (lambda: nn.LSTM(6, 8, proj_size=4, bias=False), "aten::_cudnn_rnn"),
    "gru": (lambda: nn.GRU(6, 8, 2), "aten::_cudnn_rnn"),
    "packed": (lambda: Call(packed, layer=nn.RNN(6, 8)), "aten::_cudnn_rnn"),
    "gru cell": (lambda: Call(lambda self, x: self.layer(x[0]), layer=nn.GRUCell(6, 8)), "aten::_thnn_fused_gru_cell"),
    "lstm cell": (
        lambda: Call(lambda self, x: self.layer(x[0]), layer=nn.LSTMCell(6, 8)),
        "aten::_thnn_fused_lstm_cell",
    ),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_are_one_kernel_with_a_cpus_macs(name):
    build, op = RECURRENT[name]
    model, x = build(), torch.ones(5, 3, 6, requires_grad=True)

    report = fw.count(model, x, optimizer="sgd", weight_free=True, hardware=H100, precision="16-mixed", strict=True)

    assert (report.op(op).calls, report.op(op).rows[0].dtype) == (1, "float16")
    assert report.phase("forward").macs == fw.count(model, x).macs
    assert ("cuDNN" in " ".join(report.run.notes)) == ("cell" not in name)


BETWEEN = {
    "rms norm": lambda: nn.RMSNorm(6),
    "rms norm, no weight": lambda: nn.RMSNorm(6, elementwise_affine=False),
    "dropout": nn.Dropout,
    "batch norm": lambda: nn.BatchNorm1d(3),
    "softmax": lambda: nn.Softmax(-1),
    "lstm": lambda: Call(lambda self, x: self.layer(x)[0], layer=nn.LSTM(6, 6)),
    "gru cell": lambda: Call(lambda self, x: self.layer(x[0]), layer=nn.GRUCell(6, 6)),
    "lstm cell": lambda: Call(lambda self, x: self.layer(x[0])[0], layer=nn.LSTMCell(6, 6)),
}


@pytest.mark.filterwarnings("error:.*autograd kernel was not registered")
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("name", BETWEEN)
def test_gradients_pass_through_a_gpus_kernels(name, precision):
    model = nn.Sequential(nn.Linear(6, 6), BETWEEN[name](), nn.Linear(6, 6))
    options = {"weight_free": True, "hardware": H100, "precision": precision, "strict": True}

    report = fw.count(model, torch.ones(5, 3, 6), optimizer="adamw", **options)

    assert report.module("0").phase("backward").macs == 5 * 3 * 6 * 6
    assert report.memory.optimizer_state == sum(2 * weight.nbytes + 4 for weight in model.parameters())


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="RMS norm is not fused")
def test_rms_norms_backward_is_fused_too():
    model = nn.Sequential(nn.Linear(6, 6), nn.RMSNorm(6))

    report = fw.count(model, torch.ones(5, 6), backward=True, weight_free=True, hardware=H100)

    assert report.op("aten::_fused_rms_norm_backward").calls == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_and_rms_norm_are_fused(mode):
    model, x = nn.Sequential(nn.RMSNorm(100), nn.Dropout()).bfloat16(), torch.ones(10, 100, dtype=torch.bfloat16)

    report = fw.count(mode()(lambda x: model(x)), x, weight_free=True, hardware=H100)

    moved = {op: part.bytes for op, part in report.by_op().items() if part.bytes}
    assert moved["aten::native_dropout"] == 2000 + 2000 + 1000
    if torch.__version__ >= (2, 9):
        assert moved == {"aten::native_dropout": 5000, "aten::_fused_rms_norm": 2000 + 200 + 2000 + 40}


@pytest.mark.parametrize(
    ("hardware", "precision", "bytes_per_parameter"),
    # Weights, gradients and two moments; and on a GPU the root of the second moments of all weights at once.
    [(H100, "bf16-true", 10), (H100, "bf16-mixed", 20), (None, "32-true", 16), ("tpu-v5e", "32-true", 16)],
)
def test_adamw_updates_all_weights_at_once_on_a_gpu(hardware, precision, bytes_per_parameter):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(300, 300) for _ in range(100)))
    options = {"hardware": hardware, "precision": precision}

    report = fw.count(model, torch.ones(1, 300), optimizer="adamw", weight_free=True, memory=True, **options)

    assert report.peak_bytes / report.params == pytest.approx(bytes_per_parameter, rel=0.01)
    assert ("is no GPU" in " ".join(report.run.notes)) == (hardware == "tpu-v5e")


@pytest.mark.parametrize("weight_free", [False, True])
def test_a_precision_leaves_the_model_as_it_was(weight_free):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model(torch.randn(3, 4)).sum().backward()
    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    before = [(each.data_ptr(), each.dtype, each.tolist()) for each in tensors]

    report = fw.count(model, torch.ones(3, 4), optimizer="sgd", weight_free=weight_free, precision="bf16-true")

    tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
    assert [(each.data_ptr(), each.dtype, each.tolist()) for each in tensors] == before
    assert {row.dtype for row in report.rows if row.macs} == {"bfloat16"}


def test_a_run_without_hardware_after_one_with_it_follows_a_cpu():
    model, x = nn.Sequential(nn.RMSNorm(4), nn.Dropout(), nn.Linear(4, 4)), torch.ones(2, 4)
    before = fw.count(model, x, optimizer="adamw", weight_free=True)

    fw.count(model, x, optimizer="adamw", weight_free=True, hardware=H100, precision="bf16-mixed")

    assert fw.count(model, x, optimizer="adamw", weight_free=True) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16-mixed", "hardware": "v100-sxm-32gb"}, "V100.* has no bfloat16.*16-mixed"),
        ({"precision": "bf16"}, "could mean several.*bf16-true.*bf16-mixed"),
        ({"precision": "bf16-mixd"}, "Did you mean 'bf16-mixed'"),
    ],
)
def test_a_precision_that_cannot_apply_says_why(options, message):
    with pytest.raises(fw.InputError, match=message):
        fw.count(nn.Linear(4, 4), torch.ones(2, 4), weight_free=True, **options)
