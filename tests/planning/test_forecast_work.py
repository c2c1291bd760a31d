"""One recorded step stands for every batch and layout: beside whole counts, and beside the published formulas."""

import pytest

import flopwatch as fw
from flopwatch.errors import InputError
from tests.planning.forecasting import forecast_of, recorded_once, targets  # noqa: F401 (fixtures)

pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.usefixtures("recorded_once")

WIDTH, HEADS, SEQ, VOCAB = 256, 8, 128, 2048
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "intermediate_size": 704}
DECODER = SIZES | {"num_key_value_heads": 4, "vocab_size": VOCAB, "head_dim": 32}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LLAMA = DECODER | {"model_type": "llama"}
TIED = LLAMA | {"tie_word_embeddings": True, "vocab_size": 16384}
GPT2 = {"model_type": "gpt2", "n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "vocab_size": VOCAB}
GEMMA = DECODER | {"model_type": "gemma3_text", "sliding_window": 64, "sliding_window_pattern": 2}
QWEN = EXPERTS | {"model_type": "qwen3_moe", "num_experts": 8}
DEEPSEEK = {name: size for name, size in EXPERTS.items() if name != "head_dim"} | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": HEADS,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
GPT_OSS = DECODER | {"model_type": "gpt_oss", "num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 64}
T5 = {"model_type": "t5", "d_model": WIDTH, "d_ff": 512, "num_layers": 2, "vocab_size": VOCAB}
MAMBA = {"model_type": "mamba", "hidden_size": WIDTH, "num_hidden_layers": 2, "vocab_size": VOCAB}

# A forecast's fused attention takes a window as a number, where Transformers makes a mask. So those run unfused.
KINDS = {
    "gpt2": (GPT2, {}),
    "gemma": (GEMMA | {"attn_implementation": "eager"}, {"attention_kernel": "unfused"}),
    "qwen3-moe": (QWEN, {}),
    "deepseek": (DEEPSEEK, {}),
    "gpt-oss": (GPT_OSS | {"attn_implementation": "eager"}, {"attention_kernel": "unfused"}),
    "bert": (SIZES | {"model_type": "bert", "vocab_size": VOCAB}, {}),
    "t5": (T5 | {"decoder_start_token_id": 0}, {}),
    "vit": (SIZES | {"model_type": "vit", "architectures": ["ViTForImageClassification"]}, {"seq": None}),
    "mamba": (MAMBA, {"seq": 8}),
    "example": ("example:gpt", {"seq": None}),
    "lora": (LLAMA, {"lora": 8}),
    "qlora": (LLAMA, {"lora": 8, "quantize": "nf4"}),
    "chunked loss": (TIED, {"chunked_loss": True}),
    "bf16-mixed": (LLAMA, {"precision": "bf16-mixed"}),
    "bf16-master": (LLAMA, {"precision": "bf16-master"}),
    "checkpointing": (LLAMA, {"checkpointing": True}),
    "a tied head, updated in backward": (TIED, {"chunked_loss": True, "optimizer_in_backward": True}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_one_gpu_is_a_count_of_the_whole_step(targets, kind):  # noqa: F811
    config, options = KINDS[kind]
    for key, library in {"lora": "peft", "quantize": "bitsandbytes"}.items():
        if key in options:
            pytest.importorskip(library)
    target = config if isinstance(config, str) else targets(config)
    options = {"seq": SEQ, "precision": "bf16-true", "optimizer": "adamw-fused"} | options
    of_step = {name: value for name, value in options.items() if name != "attention_kernel"}
    report = fw.count_target(target, batch=2, hardware="h100-sxm", memory=True, **of_step)

    (rank,) = forecast_of(target, global_batch=2, micro_batch=2, **options).ranks

    assert (rank.matmul_flops, rank.communicated_bytes) == (report.matmul_flops, 0)
    assert rank.peak_bytes == pytest.approx(report.peak_bytes, rel=0.01)


def test_a_window_leaves_the_flops_of_fused_attention_as_a_count_has_them(targets):  # noqa: F811
    options = {"seq": SEQ, "precision": "bf16-true"}
    report = fw.count_target(targets(GEMMA), backward=True, hardware="h100-sxm", **options)

    assert forecast_of(targets(GEMMA), global_batch=1, **options).ranks[0].matmul_flops == report.matmul_flops


def llama_params(layers):
    block = 2 * WIDTH * WIDTH + 2 * WIDTH * 4 * 32 + 3 * WIDTH * 704 + 2 * WIDTH
    return layers * block + 2 * VOCAB * WIDTH + WIDTH


@pytest.mark.parametrize(
    ("precision", "sharding", "bytes_per_parameter"),
    [
        ("bf16-master", "ddp", 18),
        ("bf16-master", "zero1", 6 + 12 / 8),
        ("bf16-master", "zero2", 2 + 16 / 8),
        ("bf16-master", "zero3", 18 / 8),
        ("bf16-master", "fsdp", 16 / 8),
        ("32-true", "ddp", 16),
        ("32-true", "zero1", 8 + 8 / 8),
        ("bf16-true", "ddp", 8),
    ],
)
def test_the_bytes_of_a_parameter_are_zeros(targets, precision, sharding, bytes_per_parameter):  # noqa: F811
    """Rajbhandari et al. (2020), and Megatron's float32 gradients. What two more blocks add leaves out the buffers."""

    def state(layers):
        target = targets(LLAMA | {"num_hidden_layers": layers})
        memory = forecast_of(target, seq=SEQ, gpus=8, global_batch=16, precision=precision, sharding=sharding).memory
        return memory["parameters"] + memory["gradients"] + memory["optimizer_state"]

    assert (state(4) - state(2)) / (llama_params(4) - llama_params(2)) == pytest.approx(bytes_per_parameter, rel=1e-4)


def test_frozen_weights_are_sharded_in_the_dtype_that_they_were_built_in(targets):  # noqa: F811
    pytest.importorskip("peft")
    options = {"seq": SEQ, "lora": 8, "gpus": 8, "global_batch": 8, "sharding": "fsdp"}
    mixed, master = (forecast_of(targets(LLAMA), precision=each, **options) for each in ("bf16-mixed", "bf16-master"))

    assert mixed.memory["parameters"] - master.memory["parameters"] == llama_params(2) * (4 - 2) / 8


@pytest.fixture
def per_block(targets):  # noqa: F811
    """The activations that one more block of a GPT adds under Megatron, in units of s·b·h bytes."""

    def added(stages=1, **options):
        def activations(layers):
            target = targets(GPT2 | {"n_layer": layers * stages, "activation_function": "gelu", "vocab_size": 16384})
            given = {"framework": "megatron", "seq": SEQ, "micro_batch": 4, "global_batch": 4} | options
            return forecast_of(target, sharding="ddp", fused_loss=False, **given).memory["activations"]

        return (activations(4) - activations(2)) / 2 / (SEQ * 4 * WIDTH)

    return added


SCORES = 5 * HEADS * SEQ / WIDTH


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"attention_kernel": "unfused"}, 34 + SCORES),
        ({"attention_kernel": "unfused", "gpus": 4, "tp": 4, "sequence_parallel": False}, 10 + (24 + SCORES) / 4),
        ({"attention_kernel": "unfused", "gpus": 4, "tp": 4, "sequence_parallel": True}, (34 + SCORES) / 4),
        ({"attention_kernel": "unfused", "checkpointing": "attention"}, 34),
        ({"attention_kernel": "flash"}, 34),
        ({"checkpointing": "full"}, 2),
    ],
)
def test_a_gpt_block_keeps_what_korthikanti_et_al_found(per_block, options, expected):
    """Their table 2, which leaves out the statistics of norms and of attention."""
    assert per_block(**options) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("micro_batches", "vpp", "expected"), [(2, 1, 2), (16, 1, 4), (16, 2, 4 * (1 + 3 / 8))])
def test_the_first_stage_holds_a_micro_batch_for_each_stage(targets, micro_batches, vpp, expected):  # noqa: F811
    """min(m, p), which interleaving multiplies by 1 + (p - 1) / (p·v). A checkpoint keeps 2·s·b·h bytes."""

    def activations(blocks):
        target = targets(LLAMA | {"num_hidden_layers": 4 * blocks})
        options = {"framework": "megatron", "seq": SEQ, "checkpointing": "full", "sharding": "ddp"}
        first = forecast_of(target, gpus=4, pp=4, vpp=vpp, global_batch=micro_batches, **options).ranks[0]
        return first.peak_bytes - 18 * llama_params(blocks)

    assert (activations(4) - activations(2)) / 2 / (2 * SEQ * WIDTH) == pytest.approx(expected, rel=0.01)


def test_megatron_gathers_each_input_again_for_its_weights_gradient(targets):  # noqa: F811
    """Twice in each block, and once for the head."""
    options = {"framework": "megatron", "seq": SEQ, "gpus": 2, "tp": 2, "global_batch": 1, "sharding": "ddp"}
    again, kept = (forecast_of(targets(LLAMA), keeps_gathered_inputs=each, **options) for each in (False, True))

    assert again.ranks[0].communicated_bytes - kept.ranks[0].communicated_bytes == (2 * 2 + 1) * SEQ * WIDTH * 2


@pytest.mark.parametrize("kind", ["gpt2", "qwen3-moe", "deepseek", "bert", "example", "lora"])
def test_tensor_parallelism_with_the_sequence_repeats_no_work(targets, kind):  # noqa: F811
    config, options = KINDS[kind]
    target = config if isinstance(config, str) else targets(config)
    options = {"framework": "megatron", "seq": SEQ, "global_batch": 2, "sharding": "ddp"} | options
    (whole,), (half,) = (forecast_of(target, gpus=tp, tp=tp, **options).ranks for tp in (1, 2))

    assert half.matmul_flops == pytest.approx(whole.matmul_flops / 2, rel=0.01)
    assert half.peak_bytes < 0.8 * whole.peak_bytes


def test_a_model_without_pairs_of_linear_layers_is_not_split():
    with pytest.raises(InputError, match="--tp 2 cannot split torchvision:resnet18"):
        forecast_of("torchvision:resnet18", gpus=2, tp=2, global_batch=2)


@pytest.mark.parametrize(
    ("kind", "limits"),
    [("t5", ["count once", "plan from you", "others too"]), ("qwen3-moe", ["experts whole"]), ("bf16-mixed", [])],
)
def test_what_a_layout_cannot_follow_has_a_note(targets, kind, limits):  # noqa: F811
    found = forecast_of(targets(KINDS[kind][0]), seq=SEQ, global_batch=1, precision="bf16-true")
    notes = " ".join(found.setup.notes)

    assert [each for each in ("count once", "plan from you", "others too", "experts whole") if each in notes] == limits
