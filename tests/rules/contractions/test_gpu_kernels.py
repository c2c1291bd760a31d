"""Kernels that need a GPU: run on meta tensors, or, where PyTorch has no meta kernel, handed to the recorder."""

import pytest
import torch
from torch import nn

import flopwatch as fw
from tests.capture.unrun import report_of_unrun

aten = torch.ops.aten


def meta(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="meta", **options)


def recorded(op, /, attention="dense", **given):
    """The report of one call that is not run. Arguments go by their names in the installed schema.

    Autograd is not running, so a backward kernel's gradients land in the forward phase.
    """
    schema = op.default._schema.arguments
    assert given.keys() <= {argument.name for argument in schema}
    args = tuple(given.get(each.name, each.default_value) for each in schema if not each.kwarg_only)
    kwargs = {each.name: given[each.name] for each in schema if each.kwarg_only and each.name in given}
    return report_of_unrun(op.default, args, kwargs, attention=attention)


def by_phase(report):
    assert report.uncounted == {}
    return {name: part.macs for name, part in report.by_phase().items()}


FUSED = {
    "flash": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True),
    "efficient": lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, is_causal=True),
    "cudnn": lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, is_causal=True),
}


@pytest.mark.parametrize(("attention", "pairs"), [("dense", 24 * 24), ("masked", 24 * 25 // 2)])
@pytest.mark.parametrize("kernel", FUSED)
def test_fused_attention(kernel, attention, pairs):
    args = tuple(meta(2, 3, 24, 16, requires_grad=True) for _ in "qkv")

    report = fw.count(FUSED[kernel], args, backward=lambda output: output[0].sum(), attention=attention)

    scores = 2 * 3 * pairs * 16
    assert by_phase(report) == {"forward": 2 * scores, "backward": 4 * scores, "recompute": scores}


def test_efficient_attention_with_narrower_values_and_a_bias():
    bias = torch.zeros(5, 7).masked_fill(torch.eye(5, 7, dtype=torch.bool), -torch.inf)
    tensors = {"query": meta(2, 3, 5, 16), "key": meta(2, 3, 7, 16), "value": meta(2, 3, 7, 8), "attn_bias": bias}

    forward = recorded(aten._scaled_dot_product_efficient_attention, "masked", **tensors)
    backward = recorded(aten._scaled_dot_product_efficient_attention_backward, "masked", **tensors)

    assert by_phase(forward) == {"forward": 6 * 30 * 24}
    assert by_phase(backward) == {"forward": 2 * 6 * 30 * 24, "recompute": 6 * 30 * 16}


QUERY_OFFSETS, KEY_OFFSETS = torch.tensor([0, 2, 5]), torch.tensor([0, 4, 7])
PACKED = {"query": meta(5, 3, 16), "key": meta(7, 3, 16), "value": meta(7, 3, 16)}
CUMULATIVE = {**PACKED, "cum_seq_q": QUERY_OFFSETS, "cum_seq_k": KEY_OFFSETS, "max_q": 3, "max_k": 4, "is_causal": True}
EFFICIENT = {
    **{name: tensor[None] for name, tensor in PACKED.items()},
    **{"cu_seqlens_q": QUERY_OFFSETS, "cu_seqlens_k": KEY_OFFSETS, "custom_mask_type": 1},
}
FROM_START, FROM_END = (1 + 2) + (1 + 2 + 3), (3 + 4) + (1 + 2 + 3)


@pytest.mark.parametrize(
    ("name", "given", "masked_pairs"),
    [
        ("_flash_attention", CUMULATIVE, FROM_END),
        ("_flash_attention", {**CUMULATIVE, "window_size_left": 1, "window_size_right": -1}, (2 + 2) + (1 + 2 + 2)),
        ("_cudnn_attention", CUMULATIVE, FROM_START),
        ("_efficient_attention", EFFICIENT, FROM_START),
        ("_efficient_attention", {**EFFICIENT, "custom_mask_type": 2}, FROM_END),
        ("_efficient_attention", {**EFFICIENT, "window_size": 2}, (1 + 2) + (1 + 2 + 2)),
    ],
)
def test_variable_lengths(name, given, masked_pairs):
    for attention, pairs in (("dense", 2 * 4 + 3 * 3), ("masked", masked_pairs)):
        scores = 3 * pairs * 16
        assert by_phase(recorded(getattr(aten, f"{name}_forward"), attention, **given)) == {"forward": 2 * scores}
        if backward := getattr(aten, f"{name}_backward", None):
            assert by_phase(recorded(backward, attention, **given)) == {"forward": 4 * scores, "recompute": scores}


def test_variable_lengths_without_values():
    offsets = meta(3, dtype=torch.int32)

    def attend(total):
        x = meta(total, 3, 16)
        return fw.count(aten._flash_attention_forward, (x, x, x, offsets, offsets, 4, 4, 0.0, False, False))

    assert attend(8).macs == 2 * 3 * 16 * 32
    with pytest.warns(fw.UncountedWarning, match="lengths of its sequences"):
        attend(7)


def test_flash_attention_with_heads_last():
    q, k = meta(2, 5, 4, 16), meta(2, 7, 2, 16)

    report = fw.count(aten._flash_attention_forward, (q, k, k, None, None, 5, 7, 0.0, False, False))

    assert report.macs == 2 * 4 * 5 * 7 * 32


def test_varlen_attn():
    pytest.importorskip("torch.nn.attention.varlen")
    given = {**PACKED, "cu_seq_q": QUERY_OFFSETS, "cu_seq_k": KEY_OFFSETS, "is_causal": True}

    assert recorded(torch.ops.torch_attn._varlen_attn, "masked", **given).macs == 3 * FROM_END * 32
    assert recorded(torch.ops.torch_attn._varlen_attn_backward, "masked", **given).macs == 3 * FROM_END * 80


@pytest.mark.parametrize(
    ("layer", "mode", "per_token"),
    [
        (nn.LSTM(6, 10, 2, bidirectional=True), 2, 2 * (40 * 16 + 40 * 30)),
        (nn.LSTM(6, 10, proj_size=4), 2, 40 * (6 + 4) + 4 * 10),
        (nn.GRU(6, 10, bias=False), 3, 30 * 16),
        (nn.RNN(6, 10), 1, 10 * 16),
    ],
)
def test_cudnn_rnn(layer, mode, per_token):
    weights = [meta(*weight.shape) for weight in layer.parameters()]
    x, state = meta(5, 3, 6), meta(layer.num_layers * (1 + layer.bidirectional), 3, 10)
    per_layer = len(layer.all_weights[0])
    settings = (mode, 10, layer.proj_size, layer.num_layers, False, 0.0, True, layer.bidirectional, [], None)

    forward = fw.count(aten._cudnn_rnn, (x, weights, per_layer, None, state, state, *settings))
    named = {name: getattr(layer, name) for name in ("hidden_size", "proj_size", "num_layers", "bidirectional")}
    named |= {"input": x, "weight": weights, "weight_stride0": per_layer, "mode": mode}
    backward = [
        recorded(aten._cudnn_rnn_backward, **named, output_mask=[True] * 3 + [for_weights])
        for for_weights in (False, True)
    ]

    assert [report.macs for report in (forward, *backward)] == [15 * per_token, 15 * per_token, 30 * per_token]


def test_fp8_counts_under_its_dtype():
    left, right = meta(32, 64, dtype=torch.float8_e4m3fn), meta(48, 64, dtype=torch.float8_e4m3fn).T
    scale = meta(dtype=torch.float32)

    report = fw.count(torch._scaled_mm, (left, right, scale, scale), {"out_dtype": torch.bfloat16})

    assert [(row.dtype, row.macs) for row in report.rows] == [("float8_e4m3fn", 32 * 64 * 48)]
    assert report.bytes == 32 * 64 + 48 * 64 + 8 + 2 * 32 * 48


def test_fp4_packs_two_values_to_an_element():
    left, right = meta(32, 64, dtype=torch.float4_e2m1fn_x2), meta(64, 48, dtype=torch.float4_e2m1fn_x2)

    assert recorded(aten._scaled_mm, self=left, mat2=right).macs == 32 * 128 * 48


def test_grouped_matmul_forward_and_backward():
    x, experts = meta(40, 16, requires_grad=True), meta(4, 16, 24, requires_grad=True)

    with fw.Counter() as counter:
        y = torch._grouped_mm(x, experts, meta(4, dtype=torch.int32))
        y.backward(torch.empty_like(y))

    assert by_phase(counter.report) == {"forward": 40 * 16 * 24, "backward": 2 * 40 * 16 * 24}


def test_grouped_matmul_reads_no_more_experts_than_it_has_rows():
    report = fw.count(torch._grouped_mm, (meta(2, 16), meta(8, 16, 24), meta(8, dtype=torch.int32)))

    assert report.bytes == 2 * (2 * 16 + 2 * 16 * 24 + 2 * 24) + 4 * 8


def test_weight_only_quantization():
    x, scales = meta(5, 256), meta(256 // 32, 64, 2)
    packed = meta(64 // 8, 256 // 32, 32, 1, dtype=torch.int32)

    int8 = fw.count(aten._weight_int8pack_mm, (x, meta(64, 256, dtype=torch.int8), meta(64)))
    int4 = recorded(aten._weight_int4pack_mm, self=x, mat2=packed, qGroupSize=32, qScaleAndZeros=scales)
    int4_on_cpu = fw.count(aten._weight_int4pack_mm_for_cpu, (x, meta(64, 128, dtype=torch.uint8), 32, scales))

    assert int8.macs == int4.macs == int4_on_cpu.macs == 5 * 256 * 64


def test_fused_cells_and_cudnn_convolutions():
    x, weight = meta(2, 4, 9, 9), meta(6, 2, 3, 3)
    settings = {"padding": [1, 1], "stride": [2, 2], "dilation": [1, 1], "groups": 2}

    convolution = recorded(aten.cudnn_convolution, self=x, weight=weight, **settings)
    cell = recorded(aten._thnn_fused_lstm_cell, input_gates=meta(3, 40), hidden_gates=meta(3, 40), cx=meta(3, 10))

    assert convolution.macs == 2 * 25 * 6 * 18
    assert (cell.macs, cell.flops) == (0, 120 + 30 * 9)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_on_a_gpu(kind):
    layer = kind(6, 10, 2).cuda()
    macs = 15 * sum(weight.numel() for weight in layer.parameters() if weight.ndim == 2)

    report = fw.count(layer, torch.randn(5, 3, 6, device="cuda", requires_grad=True), backward=True)

    assert by_phase(report) == {"forward": macs, "backward": 2 * macs}
