"""What each axis of a layout adds to a step, beside arithmetic, and where a forecast warns."""

import pytest

import flopwatch as fw
from flopwatch.hardware.rates import rate_table
from tests.planning.forecasting import forecast_of, recorded_once, targets  # noqa: F401 (fixtures)

pytest.importorskip("transformers", minversion="5")
pytestmark = pytest.mark.usefixtures("recorded_once")

LAYERS, WIDTH, KEY_HEADS, HEAD, VOCAB, SEQ, CHOSEN = 2, 1536, 6, 128, 8192, 4096, 4
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": 3072,
    "num_attention_heads": 12,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCAB,
}
EXPERTS = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": CHOSEN}
STREAM = SEQ * WIDTH * 2


@pytest.fixture
def megatron(targets):  # noqa: F811
    usual = {"framework": "megatron", "seq": SEQ, "sharding": "ddp"}
    return lambda config, **options: forecast_of(targets(config), **usual | options)


def test_split_experts_gather_every_token_that_the_all_to_all_brought(megatron):
    """Each of the four exchanges around the experts grows from the tokens to a copy of them for each choice."""
    apart, together = (megatron(EXPERTS, gpus=4, tp=2, ep=ep, global_batch=2).ranks[0] for ep in (2, 1))

    all_to_all, gathers = 4 * CHOSEN * STREAM / 2 + 8 * 8, 4 * (CHOSEN - 1) * STREAM
    gradients = 8 * 3 * WIDTH * 3072 / 2 * 4  # No other rank has these experts now.
    assert apart.communicated_bytes - together.communicated_bytes == LAYERS * (all_to_all + gathers - gradients)


def test_split_experts_keep_their_whole_input(megatron):
    """Sequence parallelism halves all else that a block keeps."""

    def kept(tp):
        configs = (EXPERTS | {"num_hidden_layers": each, "vocab_size": 2**18} for each in (2, 4))
        few, more = (megatron(each, gpus=tp, tp=tp, global_batch=1).memory["activations"] for each in configs)
        return (more - few) / 2

    assert kept(2) - kept(1) / 2 == pytest.approx(CHOSEN * STREAM / 2, rel=0.01)


def test_the_ends_of_a_pipeline_wait_for_the_gradient_of_a_tied_weight(megatron):
    options = {"gpus": 2, "pp": 2, "gpus_per_node": 1, "network": "1GB/s", "global_batch": 2}
    tied, untied = (megatron(LLAMA | {"tie_word_embeddings": each}, **options) for each in (True, False))

    waited = tied.communication_by_axis["pipeline"] - untied.communication_by_axis["pipeline"]
    assert waited == pytest.approx(VOCAB * WIDTH * 4 / (1e9 * rate_table()["network_share"]["value"]), rel=0.05)


@pytest.mark.parametrize(("micro_batches", "vpp"), [(4, 1), (16, 1), (16, 2)])
def test_the_bubble_of_even_stages(megatron, micro_batches, vpp):
    """Narayanan et al. (2021): (p - 1) / (v·m) of the busy time."""
    found = megatron(
        LLAMA | {"num_hidden_layers": 16, "vocab_size": 64}, gpus=4, pp=4, vpp=vpp, global_batch=micro_batches
    )

    busy = found.compute - rate_table()["step_seconds"]["value"] + found.communication
    assert found.bubble / busy == pytest.approx(3 / vpp / micro_batches, rel=0.05)


def test_a_ring_passes_on_keys_and_values_and_their_gradients(megatron):
    whole = megatron(LLAMA, gpus=4, global_batch=4).ranks[0]
    part = megatron(LLAMA, gpus=4, cp=4, global_batch=1).ranks[0]

    keys = 2 * KEY_HEADS * HEAD * 2 * SEQ / 4
    assert part.communicated_bytes - whole.communicated_bytes == LAYERS * 3 * (4 - 1) * keys
    assert part.matmul_flops == whole.matmul_flops / 4


def test_a_ring_does_not_shorten_a_window(megatron):
    """At the same tokens for each rank, attention over a window is as fast in a long ring as in a short one."""
    config = LLAMA | {"model_type": "mistral", "sliding_window": 64}
    short, long = (megatron(config, gpus=16, cp=cp, micro_batch=cp, global_batch=16) for cp in (2, 16))

    assert long.compute - long.launch_wait == pytest.approx(short.compute - short.launch_wait, rel=0.02)


def test_the_search_keeps_tensor_parallelism_inside_a_node(targets):  # noqa: F811
    """Groups of 3 or 6 divide the heads and the 24 GPUs, but some lie in two nodes of 8."""
    job = {"target": targets(LLAMA), "seq": SEQ, "framework": "megatron"}

    assert {each.layout.tp for each in fw.plan(**job, hardware="24xh100-sxm")} == {1, 2}
    assert {each.layout.tp for each in fw.plan(**job, hardware="6xh100-sxm")} == {1, 2, 3, 6}
    assert "Tensor parallelism crosses nodes" in str(fw.plan(**job, hardware="24xh100-sxm", tp=6)[0].warnings)
    assert {each.layout.tp for each in fw.plan(targets(LLAMA), hardware="24xh100-sxm", serve=True)} == {1, 2}


def test_only_chosen_experts_run_though_the_models_code_runs_them_all(megatron, targets):  # noqa: F811
    dense = EXPERTS | {"model_type": "llama4_text", "num_experts_per_tok": 1}

    eight, four = (megatron(dense | {"num_local_experts": each}, global_batch=1) for each in (8, 4))

    routers = LAYERS * 6 * SEQ * WIDTH * (8 - 4)
    assert eight.ranks[0].matmul_flops - four.ranks[0].matmul_flops == routers
    assert eight.mfu * eight.seconds - four.mfu * four.seconds == pytest.approx(routers / 989e12)
    kept = [each.memory["activations"] + each.memory.get("logits", 0) for each in (eight, four)]
    assert kept[0] == pytest.approx(kept[1], rel=0.01)
    assert "runs 8 experts for each token, which chooses 1" in str(eight.setup.notes)
    assert "experts for each token" not in str(megatron(EXPERTS, global_batch=1).setup.notes)
    assert "runs more experts than an engine" in str(fw.plan(targets(dense), hardware="h100-sxm", serve=True).notes)


def test_what_no_published_run_had_is_in_the_report(megatron):
    hybrid = LLAMA | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}

    assert megatron(LLAMA, gpus=4, tp=2, cp=2, global_batch=1).warnings == ()
    assert "no attention" in str(megatron(hybrid, gpus=2, cp=2, global_batch=1).warnings)
    assert "both experts and tensor" in str(megatron(EXPERTS, gpus=2, tp=2, global_batch=1).warnings)
    assert "whole weights" in " ".join(str(megatron(LLAMA, gpus=4, pp=2, sharding="fsdp", global_batch=4)).split())
    images = str(forecast_of("example:convnet", global_batch=1, precision="32-true").warnings)
    assert "language model" in images and "float32" in images


def test_a_vision_tower_and_its_projector_leave_the_language_model_to_be_split(megatron):
    tower = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {name: each for name, each in LLAMA.items() if name != "model_type"}
    config = {"model_type": "gemma3", "text_config": text | {"vocab_size": 262208}, "vision_config": tower}
    config["mm_tokens_per_image"] = 49
    one, two = (megatron(config, gpus=each, tp=each, global_batch=1) for each in (1, 2))

    assert two.ranks[0].matmul_flops == pytest.approx(one.ranks[0].matmul_flops / 2, rel=0.001)
    assert "share the weights" not in str(two.setup.notes)
    assert "tower" in str(two.warnings)


def test_advice_names_only_what_would_help():
    text = " ".join(str(forecast_of("example:gpt", global_batch=1, compiled=True)).split())

    assert "a larger --global-batch would spread it" in text
    assert "--compiled would" not in text
    assert "tokens. Set yours with --seq" in text


def test_a_gpu_without_todays_attention_kernels_is_given_a_slower_one(targets):  # noqa: F811
    old = {"hardware": "v100-sxm-32gb", "global_batch": 1, "seq": SEQ}
    assumed, first = (fw.plan(targets(LLAMA), attention_kernel=each, **old)[0] for each in ("cudnn", "flash1"))

    assert assumed.seconds == first.seconds
    assert "too old" in str(assumed.warnings)


@pytest.mark.parametrize("output_tokens", [1, 2, 4])
def test_no_batch_is_served_faster_than_its_prompts_are_read(targets, output_tokens):  # noqa: F811
    plan = fw.plan(targets(LLAMA), hardware="h100-sxm", serve=True, seq=8192, output_tokens=output_tokens)
    requests = {each.batch: each.tokens_per_second / output_tokens for each in plan[0].by_batch}

    # A large batch shares out all but the prompts' own work, so no smaller one can be ahead of it.
    assert max(requests.values()) <= 1.01 * requests[max(requests)]


def test_an_encoder_and_a_decoder_are_refused_before_they_get_inputs(targets):  # noqa: F811
    with pytest.raises(fw.InputError, match="has an encoder and a decoder"):
        fw.plan(targets({"model_type": "whisper"}), hardware="h100-sxm", serve=True)


def test_a_tower_that_attends_to_one_window_at_a_time_grows_with_the_batch(targets):  # noqa: F811
    text = {name: each for name, each in LLAMA.items() if name != "model_type"} | {"vocab_size": 152064}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    tower = {"depth": 2, "hidden_size": 512, "num_heads": 4, "out_hidden_size": WIDTH, "fullatt_block_indexes": [1]}
    target = targets({"model_type": "qwen2_5_vl", "text_config": text, "vision_config": tower})
    step = {"seq": 512, "precision": "bf16-true", "optimizer": "adamw-fused"}
    counted = fw.count_target(target, batch=2, hardware="h100-sxm", **step)
    one, two = (
        forecast_of(target, gpus=tp, tp=tp, micro_batch=2, global_batch=2, plan_as_written=False, **step)
        for tp in (1, 2)
    )

    assert one.ranks[0].matmul_flops == counted.matmul_flops
    assert one.peak_bytes == pytest.approx(counted.memory.peak_bytes, rel=0.02)
    assert two.ranks[0].matmul_flops < 0.55 * counted.matmul_flops
