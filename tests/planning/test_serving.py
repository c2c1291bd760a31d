"""plan --serve. Sizes and bounds come from arithmetic, and MACs from `count`."""

import csv
import json
from dataclasses import replace
from functools import cache

import pytest

import flopwatch as fw
from benchmarks.published_runs.serving import predict
from flopwatch.cli import main
from flopwatch.hardware.cluster import cluster_of
from flopwatch.hardware.room import room_on
from flopwatch.planning.forecasts.serving.forecast import Service
from flopwatch.planning.forecasts.serving.layout import ENGINES, Engine, ServingLayout
from flopwatch.planning.forecasts.serving.search import ServingSearch
from flopwatch.planning.forecasts.serving.steps import record_steps
from flopwatch.planning.forecasts.times import Times

pytest.importorskip("transformers")

LAYERS, WIDTH, INNER, HEADS, KEY_HEADS, HEAD, VOCAB = 2, 8192, 28672, 64, 4, 128, 32000
EXPERTS, CHOSEN = 16, 2
SEQ, OUT, WINDOW = 1024, 256, 128
BANDWIDTH = 3.35e12

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "vocab_size": VOCAB,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "llama": LLAMA,
    "window": LLAMA | {"model_type": "mistral", "sliding_window": WINDOW},
    "experts": LLAMA | {"model_type": "mixtral", "num_local_experts": EXPERTS, "num_experts_per_tok": CHOSEN},
    "one by one": LLAMA | {"model_type": "mixtral", "experts_implementation": "eager"},
    "latent": {"model_type": "deepseek_v3", "num_hidden_layers": LAYERS, "first_k_dense_replace": LAYERS},
    "copied": {
        "model_type": "falcon",
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_kv_heads": KEY_HEADS,
        "new_decoder_architecture": True,
    },
    "with images": {"model_type": "llava", "text_config": LLAMA, "vision_config": {"num_hidden_layers": 2}},
    "written out": {"model_type": "gptj", "n_layer": LAYERS},
}

KEYS = 2 * WIDTH * KEY_HEADS * HEAD
MLP = 3 * WIDTH * INNER
LINEAR = LAYERS * (2 * WIDTH * WIDTH + KEYS + MLP)
TABLE, NORMS = VOCAB * WIDTH, (2 * LAYERS + 1) * WIDTH
CACHE_PER_TOKEN = 2 * LAYERS * KEY_HEADS * HEAD * 2

IDEAL = {
    "serving_sustained_bandwidth_share": 1.0,
    "serving_kernel_seconds": 0.0,
    "serving_product_traffic_share": 0.0,
    "serving_request_seconds": 0.0,
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]), encoding="utf-8")
        return f"hf:{folder}"

    return write


@pytest.fixture(scope="module")
def steps(target):
    @cache
    def recorded(name, quantize=None):
        return record_steps(target(name), SEQ, OUT, "bf16-true", hardware="h100-sxm", quantize=quantize)

    return recorded


def service(steps, engine=None, changed=None, **layout):
    layout = ServingLayout(**layout)
    return Service(steps, engine or Engine(), Times(cluster_of("h100-sxm", layout.gpus), changed), layout)


@pytest.mark.parametrize(
    ("name", "tp", "kv_cache", "expected"),
    [
        ("llama", 1, "auto", (SEQ + OUT) * CACHE_PER_TOKEN),
        ("llama", 1, "fp8", (SEQ + OUT) * CACHE_PER_TOKEN // 2),
        ("llama", 2, "auto", (SEQ + OUT) * CACHE_PER_TOKEN // 2),
        ("llama", 8, "auto", (SEQ + OUT) * CACHE_PER_TOKEN // KEY_HEADS),
        ("window", 1, "auto", WINDOW * CACHE_PER_TOKEN),
        ("latent", 1, "auto", (SEQ + OUT) * LAYERS * (512 + 64) * 2),
        ("latent", 8, "auto", (SEQ + OUT) * LAYERS * (512 + 64) * 2),
        ("copied", 1, "auto", (SEQ + OUT) * CACHE_PER_TOKEN),
        ("copied", 8, "auto", (SEQ + OUT) * CACHE_PER_TOKEN // KEY_HEADS),
        ("written out", 2, "auto", (SEQ + OUT) * LAYERS * 2 * 4096 * 2 // 2),
    ],
)
def test_the_cache_of_a_request(steps, name, tp, kv_cache, expected):
    assert service(steps(name), Engine(kv_cache=kv_cache), tp=tp).forecast(5).memory["kv_cache"] == 5 * expected


def test_weights_are_divided_and_key_heads_are_copied(steps):
    def weights(name="llama", quantize=None, **layout):
        return service(steps(name, quantize), **layout).forecast(1).memory["weights"]

    assert weights() == 2 * (LINEAR + 2 * TABLE + NORMS)
    assert weights(tp=2) == 2 * ((LINEAR + 2 * TABLE) // 2 + NORMS)
    assert weights(tp=8) == 2 * ((LINEAR - LAYERS * KEYS + 2 * TABLE) // 8 + LAYERS * KEYS // KEY_HEADS + NORMS)
    assert weights(pp=2) == 2 * (LINEAR // 2 + TABLE + 3 * WIDTH)
    assert weights(quantize="fp8") == pytest.approx(LINEAR + 2 * (2 * TABLE + NORMS), rel=1e-3)
    others = LINEAR - LAYERS * MLP + 2 * TABLE + NORMS + LAYERS * EXPERTS * WIDTH
    assert weights("experts", ep=8) == 2 * (others + LAYERS * MLP * EXPERTS // 8)


@pytest.mark.parametrize("name", ["llama", "experts", "written out"])
def test_macs_are_those_of_count(steps, target, name):
    found = service(steps(name)).forecast(8)
    assert found.prefill_macs == fw.count_target(target(name), seq=SEQ, stage="prefill").macs
    # The steps see from SEQ + 1 to SEQ + OUT - 1 keys, the new one among them.
    assert found.decode_macs == fw.count_target(target(name), seq=SEQ + OUT // 2 - 1, batch=8, stage="decode").macs


def test_a_multimodal_model_reads_text_alone(steps):
    assert service(steps("with images")).forecast(1).prefill_macs == service(steps("llama")).forecast(1).prefill_macs


def test_one_request_waits_for_its_weights_and_its_cache(steps):
    cache = (SEQ + OUT // 2) * CACHE_PER_TOKEN
    for quantize, size in {None: 2, "fp8": 1}.items():
        seconds = service(steps("llama", quantize), changed=IDEAL).forecast(1).token_seconds
        assert seconds == pytest.approx((size * LINEAR + 2 * TABLE + cache) / BANDWIDTH, rel=0.002)
    assert service(steps("llama")).forecast(1).token_seconds > 2 * (LINEAR + TABLE) / BANDWIDTH


@pytest.mark.parametrize(
    ("name", "per_request"),
    [
        ("llama", (SEQ + OUT // 2) * CACHE_PER_TOKEN),
        ("window", WINDOW * CACHE_PER_TOKEN),
        ("copied", (SEQ + OUT // 2) * CACHE_PER_TOKEN),
        ("written out", (SEQ + OUT // 2) * LAYERS * 2 * 4096 * 2),
    ],
)
def test_the_cache_is_read_once_and_never_copied(steps, name, per_request):
    parts = service(steps(name), changed=IDEAL).forecast(64).token_parts
    queries = LAYERS * 2 * WIDTH * 2
    assert parts["attention"] == pytest.approx(64 * (per_request + queries) / BANDWIDTH, rel=0.02)
    # A few vectors of each token. A copy of its cache would be far more.
    assert parts["other"] < 64 * LAYERS * 16 * INNER / BANDWIDTH


def test_attention_works_on_a_latent_cache(steps, target):
    one_key = fw.count_target(target("latent"), seq=1, stage="prefill").macs
    attention = LAYERS * 128 * ((SEQ + OUT // 2) * (576 + 512) - (192 + 128))
    assert service(steps("latent")).forecast(1).decode_macs == one_key + attention
    assert any("compressed" in each for each in steps("latent").notes)


@pytest.mark.parametrize("batch", [1, 4])
def test_only_chosen_experts_are_read(steps, batch):
    read = EXPERTS * (1 - (1 - CHOSEN / EXPERTS) ** batch)
    weights = LINEAR + TABLE + LAYERS * (read - 1) * MLP
    seconds = service(steps("experts"), changed=IDEAL).forecast(batch).token_parts["matmuls"]
    assert seconds == pytest.approx(2 * weights / BANDWIDTH, rel=0.005)


def test_only_ranks_with_other_requests_exchange_tokens(steps):
    def waits(**layout):
        return service(steps("experts"), **layout).forecast(64).token_parts.get("communication", 0)

    assert waits(tp=4, ep=4) == waits(tp=4) > 0
    assert waits(ep=4) > waits(replicas=4) == 0


@pytest.mark.parametrize(("name", "in_a_block"), [("llama", 2), ("experts", 2), ("copied", 1)])
def test_branches_side_by_side_share_an_all_reduce(steps, name, in_a_block):
    slow = {"serving_reduce_seconds": 1.0, "link_seconds": 1.0}
    seconds = service(steps(name), changed=slow, tp=2).forecast(1).token_parts["communication"]
    assert round(seconds) == LAYERS * in_a_block + 2  # And one each for the embedding and the logits.


def test_the_most_requests_fill_the_room_that_weights_leave(steps):
    served = service(steps("llama"), replicas=2)
    most = served.most_requests
    assert (served.forecast(most).fits, served.forecast(most + 1).fits) == (True, False)
    room = room_on(cluster_of("h100-sxm").device).fits_up_to - 2 * (LINEAR + 2 * TABLE + NORMS)
    upper = 2 * room / ((SEQ + OUT) * CACHE_PER_TOKEN)
    assert 0.95 * upper < most < upper


def test_tokens_a_second_follow_from_a_requests_times(steps):
    static = service(steps("llama"), Engine(continuous_batching=False)).forecast(32)
    flowing = service(steps("llama")).forecast(32)
    for each in (static, flowing):
        assert each.tokens_per_second == pytest.approx(
            32 * OUT / (each.first_token_seconds + (OUT - 1) * each.token_seconds)
        )
    assert static.first_token_seconds > 32 * 2 * LINEAR * SEQ / 989e12
    assert "prefills" not in static.token_parts
    # The same prompts are read in both, at other times.
    assert flowing.token_parts["prefills"] > 0.9 * 31 / OUT * 2 * LINEAR * SEQ / 989e12
    assert flowing.tokens_per_second == pytest.approx(static.tokens_per_second, rel=0.15)


def test_an_eager_step_waits_for_the_host(steps):
    slow_host = {"serving_eager_seconds": 1.0}
    eager = service(steps("llama"), ENGINES["transformers"], slow_host).forecast(1)
    assert eager.token_seconds == pytest.approx(round(eager.token_seconds))
    assert 30 * LAYERS < eager.token_seconds < 60 * LAYERS + 30
    replayed = service(steps("llama"), replace(ENGINES["transformers"], cuda_graphs=True), slow_host).forecast(1)
    assert replayed.token_seconds < 0.01


def test_the_smallest_cluster_and_pipelines(steps):
    """43 GiB of weights need more than two cards of 24 GiB, and three divide neither the heads nor the blocks."""
    cluster = cluster_of("1xl4", link="32GB/s", network="10GB/s")
    search = ServingSearch(steps("experts"), Engine(), {}, None)
    found, closest = search.forecasts(cluster)
    assert (found, closest.verdict, search.smallest_cluster(cluster)) == ([], "does not fit", 4)
    in_a_node = search.forecasts(replace(cluster, gpus=4))[0]
    assert {each.layout.pp for each in in_a_node} == {1}
    in_two = search.forecasts(replace(cluster, gpus=4, gpus_per_node=2))[0]
    assert ServingLayout(tp=2, pp=2) in [each.layout for each in in_two]


def test_a_plan_is_ranked_and_says_that_it_is_a_forecast(target):
    plan = fw.plan(target("llama"), hardware="4xh100-sxm", serve=True, seq=SEQ, output_tokens=OUT, batch=6, price=3.6)
    assert {(each.layout.replicas, each.layout.tp, each.batch) for each in plan} == {(4, 1, 6), (2, 2, 6), (1, 4, 6)}
    speeds = [each.tokens_per_second for each in plan]
    assert speeds == sorted(speeds, reverse=True)
    assert plan[0].cost_per_million_tokens == pytest.approx(4 * 0.001 * 1e6 / speeds[0])
    assert plan[0].by_batch[-1].batch == plan[0].most_requests
    assert "This is a forecast" in str(plan)


def test_the_command_writes_each_format(target, tmp_path, capsys):
    files = {kind: tmp_path / f"plan.{kind}" for kind in ("json", "csv", "html", "md")}
    flags = ["--serve", "--hardware", "2xh100-sxm", "--seq", "1k", "--output-tokens", "256", "--kv-cache", "fp8"]
    assert main(["plan", target("llama"), *flags, "--tp", "1", *(f"-o{each}" for each in files.values())]) == 0
    assert "1,024 tokens in, 256 out" in capsys.readouterr().out
    (saved,) = json.loads(files["json"].read_text(encoding="utf-8"))["forecasts"]
    assert saved["by_batch"][0]["memory"]["kv_cache"] == (SEQ + OUT) * CACHE_PER_TOKEN // 2
    lines = list(csv.DictReader(files["csv"].read_text(encoding="utf-8-sig").splitlines()))
    assert [int(each["batch"]) for each in lines] == [each["batch"] for each in saved["by_batch"]]
    assert all("This is a forecast" in each.read_text(encoding="utf-8") for each in files.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "--tp 3 does not divide the 8 GPUs"),
        ({"tp": 4, "pp": 4}, "takes 16 GPUs"),
        ({"ep": 2}, "--ep 2 divides experts"),
        ({"hardware": "3xh100-sxm", "tp": 3}, "--tp 3 does not divide the 64 attention heads"),
        ({"pp": 4}, "--pp 4 needs 4 blocks"),
        ({"global_batch": 8}, "Give --batch"),
        ({"lora": 8}, "--lora is for training"),
        ({"output_tokens": 0}, "--output-tokens takes a whole number"),
        ({"kv_cache": "int3"}, "--kv-cache takes auto, fp8"),
        ({"framework": "megatron"}, "--framework takes vllm"),
        ({"precision": "bf16-mixed"}, "choose bf16-true"),
        ({"output_token": 5}, "Did you mean 'output_tokens'"),
        ({"serve": False, "kv_cache": "fp8"}, "add --serve"),
    ],
)
def test_bad_input_is_named(target, options, message):
    with pytest.raises(fw.InputError, match=message):
        fw.plan(target("llama"), **{"hardware": "8xh100-sxm", "serve": True} | options)


def test_experts_that_run_one_by_one_are_refused(steps):
    with pytest.raises(fw.InputError, match=r"runs its experts one at a time.* by default\.$"):
        steps("one by one")


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(fw.InputError, match="keeps no KV cache"):
        fw.plan("example:gpt", hardware="h100-sxm", serve=True)


def test_a_published_run_with_unknown_words_is_taken_as_a_tuned_engine_in_16_bits():
    row = {"model": {"config": LLAMA}, "device": "h100-sxm", "gpus": 1, "batch": 4, "seq": SEQ, "output_tokens": OUT}
    odd = predict(row | {"framework": "mine", "stage": "other", "precision": {"weights": "q", "kv_cache": None}})
    assert odd == predict(row | {"framework": "vllm", "stage": "decode", "precision": {"weights": "bf16"}})
    first, whole = (predict(row | {"stage": each}).step_seconds for each in ("prefill", "static_batch"))
    assert whole * OUT == pytest.approx(first + (OUT - 1) * odd.step_seconds)
