"""`fw.plan` and `flopwatch plan` for training: the search, its refusals, and what it prints and saves."""

import csv
import json
import pickle
import shlex
import subprocess
import sys
from dataclasses import fields
from itertools import product
from types import SimpleNamespace
from typing import get_args, get_type_hints

import pytest

import flopwatch as fw
from flopwatch.planning.forecasts import recording
from flopwatch.planning.forecasts.layout import Layout, Trainer, chunk_sizes
from flopwatch.planning.forecasts.sizes import fewest_gpus
from flopwatch.planning.forecasts.training.launching import _layout_text
from flopwatch.planning.forecasts.training.views import _trainer_words, limit_of, varied
from flopwatch.render.document import Listing, Table
from tests.cli.commands import LLAMA, hf, llama_macs, refusal, run

CONFIG = LLAMA | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32768,
    "max_position_embeddings": 2048,
}
SEQ = 2048
EXPERTS = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Each step is recorded once for the whole file."""
    works, record = {}, recording.record

    def once(name, *how, **options):
        key = repr((name, how, {key: value for key, value in sorted(options.items()) if value}))
        if key not in works:
            works[key] = record(name, *how, **options)
        return works[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recording, "record", once)
        yield hf(tmp_path_factory.mktemp("llama"), CONFIG)


@pytest.fixture(scope="module")
def plan(target):
    return lambda hardware="16xh100-sxm", **options: fw.plan(target, hardware=hardware, seq=SEQ, **options)


@pytest.fixture(scope="module")
def found(plan):
    return plan(global_batch=64, tokens="2B", price="$2.50")


def device(gibibytes):
    return f"bf16=400T,fp32=50T,bandwidth=2TB/s,memory={gibibytes}GiB,name=mine"


def words(shown):
    return " ".join(str(shown).split())


def listing(shown, title):
    (section,) = (each for each in shown.sections() if title in str(each.title))
    return next((block for block in section.blocks if isinstance(block, Listing)), None)


def test_layouts_use_every_gpu_and_sample_and_come_fastest_first(found):
    assert {each.layout.gpus for each in found} == {16}
    assert {each.layout.dp * each.layout.micro_batch * each.micro_batches for each in found} == {64}
    assert {each.layout.tp for each in found} == {1, 2, 4}  # 4 key-value heads
    assert {each.layout.pp for each in found} == {1, 2, 4}  # 6 blocks
    assert all(each.fits and each.peak_bytes <= each.setup.fits_up_to for each in found)
    seconds = [round(each.seconds, 9) for each in found]
    assert seconds == sorted(seconds)


def test_no_layout_that_is_fixed_in_whole_beats_the_search(plan):
    cluster = {"hardware": f"4x{device(16)}", "link": "100GB/s", "global_batch": 8}
    fitting = []
    for (tp, pp), sharding, micro_batch, checkpointing in product(
        [(1, 1), (2, 1), (1, 2), (2, 2)], ("ddp", "zero2", "fsdp"), (1, 2), ("none", "full")
    ):
        fixed = {"sharding": sharding, "micro_batch": micro_batch, "checkpointing": checkpointing}
        fitting += plan(**cluster, tp=tp, pp=pp, vpp=1, **fixed)

    assert 0 < len(fitting) < 48
    assert plan(**cluster)[0].seconds <= min(each.seconds for each in fitting)


def test_layouts_that_are_the_same_in_effect_are_listed_once(found, plan):
    assert len({each.layout for each in found}) == len(found)
    assert {each.layout.sharding for each in found if each.layout.pp > 1} >= {"zero1"}
    assert not any(each.layout.sharding == "zero2" for each in found if each.layout.pp > 1)
    assert {each.layout.sharding for each in found if each.layout.dp == 1} == {"ddp"}
    assert plan(pp=2, sharding="ZeRO-2")[0].layout.sharding == "zero2"


def test_the_table_shows_different_layouts_before_variants(found, plan):
    shown = varied(found, 8)
    assert shown[0] is found[0]
    assert len({(each.layout.tp, each.layout.pp, each.layout.gathers_weights) for each in shown}) == 8
    assert len(varied(plan(tp=2, pp=1, sharding="fsdp", global_batch=64), 8)) == 4  # Micro-batches of 1, 2, 4 and 8.


def test_speed_mfu_days_and_cost_follow_from_the_step(found):
    best = found[0]
    assert best.tokens_per_second == pytest.approx(64 * SEQ / best.seconds)
    assert best.mfu == pytest.approx(3 * 2 * llama_macs(CONFIG, SEQ) * 64 / best.seconds / (16 * 989e12), rel=1e-3)
    steps = 2e9 / (64 * SEQ)
    assert best.days == pytest.approx(steps * best.seconds / 86400)
    assert best.cost == pytest.approx(steps * best.seconds / 3600 * 16 * 2.5)
    assert best.peak_bytes == pytest.approx(max(each.peak_bytes for each in best.ranks), abs=10)


def test_the_limit_is_named(plan):
    fixed = {"tp": 1, "pp": 1, "sharding": "fsdp"}
    assert limit_of(plan(**fixed, network="1Gb/s")[0]).startswith("It is limited by exposed data-parallel traffic")
    assert limit_of(plan("4xh100-sxm", pp=4, global_batch=1)[0]).startswith("It is limited by the pipeline bubble")
    assert limit_of(plan("h100-sxm")[0]).startswith("It is limited by compute")


@pytest.mark.parametrize("extension", [".txt", ".md", ".html", ".json", ".csv"])
def test_every_view_says_that_it_is_a_forecast_with_its_warnings_and_notes(plan, tmp_path, extension):
    fitting, too_large = (plan(f"2x{device(size)}", link="100GB/s") for size in (48, 4))
    assert len(fitting) and not len(too_large)

    for shown in (fitting, fitting[0], too_large, too_large.closest):
        shown.save(file := tmp_path / f"plan{extension}")
        for text in map(words, (file.read_text(encoding="utf-8"), shown, shown._repr_markdown_())):
            assert "This is a forecast, not a measurement." in text
            assert "not on mine" in text and "The global batch is 8 samples for each GPU" in text


def test_files_hold_every_layout_exactly(target, found, tmp_path):
    flags = f"--hardware 16xH100-SXM --seq 2k --global-batch 64 --top 3 -o {tmp_path}/a.json -o {tmp_path}/a.csv"
    result = run(f"plan {target} {flags}")

    assert result.status == 0 and f"{len(found):,} layouts fit" in result.out
    saved = json.loads((tmp_path / "a.json").read_text())["forecasts"]
    with open(tmp_path / "a.csv") as file:
        lines = list(csv.DictReader(file))
    assert [each["seconds"] for each in saved] == [float(each["seconds"]) for each in lines]
    assert [(Layout(**each["layout"]), each["seconds"]) for each in saved] == [(e.layout, e.seconds) for e in found]
    assert len(next(each for each in found.sections(3)[1].blocks if isinstance(each, Table)).rows) == 3
    assert str(pickle.loads(pickle.dumps(found[0]))) == str(found[0])


def test_the_network_is_called_usual_unless_it_is_given(found, plan):
    assert "450 GB/s for each GPU, one way: NVLink 4 (source: " in words(found)
    assert "only the usual network" in words(found)
    assert "Between nodes 12.5 GB/s for each GPU, one way: as given" in words(plan(network="100Gb/s", tp=4, pp=4))


def test_when_nothing_fits_the_smallest_cluster_is_the_first_that_does(target, plan):
    links = {"link": "100GB/s", "network": "10GB/s", "gpus_per_node": 2, "global_batch": 240}
    none = plan(f"2x{device(8)}", **links)

    first = next(gpus for gpus in range(4, 64, 2) if plan(f"{gpus}x{device(8)}", **links))
    assert (len(none), none.smallest_cluster) == (0, first)
    with pytest.raises(IndexError, match=f"It needs {first} such GPUs"):
        none[0]
    result = run(f"plan {target} --hardware 2x{device(8)} --link 100GB/s --seq 2k --sharding ddp --tp 1 --pp 1")
    assert result.status == 0
    assert "No layout fits" in result.out and "No cluster of up to" in result.out and "without --tp 1" in result.out


@pytest.mark.parametrize(
    ("gpus", "unit", "needed", "expected"),
    [(1, 1, 3, 3), (8, 1, 17, 24), (7, 7, 60, 112), (8, 1, 100_000, 100_352), (8, 1, 10**6, None)],
)
def test_the_smallest_cluster_takes_few_trials(gpus, unit, needed, expected):
    tried = []
    assert fewest_gpus(gpus, 8, lambda size: tried.append(size) or size >= needed, unit) == expected
    assert len(tried) < 60


BEFORE_THE_MODEL = {
    "--tp 3": "--tp 3 does not divide the 64 GPUs",
    "--pp 7": "--pp 7 does not divide the 64 GPUs",
    "--ep 5": "--ep 5 does not divide the 64 GPUs",
    "--tp 8 --pp 16": "makes 128, which does not divide the 64 GPUs",
    "--tp 2 --pp 2 --cp 2 --dp 2": "makes 16, which is not the 64 GPUs",
    "--micro-batch 3 --global-batch 512": "--micro-batch 3 does not divide the global batch of 512",
    "--dp 64 --global-batch 100": "--dp 64 does not divide the global batch of 100",
    "--vpp 2 --pp 1": "--vpp 2 interleaves",
    "--replicas 2 --sharding ddp": "--replicas is for hsdp",
    "--global-batch 4M": 'write 2048 or "4M tokens"',
    "--global-batch '4000000 tokens'": "2,048 does not divide the global batch of 4,000,000 tokens",
    "--price 2.50": "Give its length too",
    "--tokens 1T --price .50": "leave the $ out",
    "--tokens 1T --price 2,50": "such as 2.50",
    "--sharding fdsp": "Did you mean 'fsdp'?",
    "--framework megatrom": "Did you mean 'megatron'?",
    "--checkpointed-share 50% --checkpointing none": "needs checkpointing",
    "--batch 4": "--global-batch",
    "-o plan.pdf": "a plan is saved as",
}


@pytest.mark.parametrize(("flags", "message"), BEFORE_THE_MODEL.items())
def test_mistakes_are_refused_before_the_model_is_built(flags, message):
    assert message in refusal(f"plan no_such_file.py:build --hardware 64xh100-sxm --seq 2k {flags}")


def test_such_a_mistake_does_not_wait_for_torch():
    code = "import sys; from flopwatch.cli import main; main(sys.argv[1:]); print('torch' in sys.modules)"
    line = shlex.split("plan example:gpt --hardware 8xh100-sxm --tp 3")
    assert subprocess.run([sys.executable, "-c", code, *line], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 16}, "--tp 16 does not divide the 4 key-value heads"),
        ({"pp": 8}, "--pp 8 needs 8 blocks or more"),
        ({"ep": 2}, "--ep 2 divides experts"),
        ({"global_batch": 50}, "4 does not divide the global batch of 50. A batch of 48 or 52"),
        ({"global_batch": 100, "tp": 1, "pp": 1}, "64 does not divide the global batch of 100"),
        ({"global_batch": 12, "tp": 4, "pp": 2, "vpp": 2}, "8 does not divide the global batch of 12"),
        ({"global_batch": 24, "tp": 4, "pp": 2, "vpp": 2}, "--vpp 2 .* 2 does not divide the 3 micro-batches"),
        ({"dp": 2}, "With --dp 2, the search found no way"),
        ({"tensor_parallel": 2}, "plan takes no 'tensor_parallel'"),
        ({"compiled": "yes"}, "True or False"),
    ],
)
def test_an_impossible_layout_names_the_users_number(plan, options, message):
    with pytest.raises(fw.InputError, match=message):
        plan("64xh100-sxm", **options)


def test_a_batch_that_rules_layouts_out_is_noted(plan):
    odd = plan("64xh100-sxm", global_batch=100)
    assert {each.layout.dp for each in odd} == {4}
    assert "A batch of 64 or 128 would allow them" in words(odd)


def test_a_batch_can_be_given_in_tokens(plan):
    assert plan(global_batch="0.5M tokens", tp=4, pp=4).setup.global_batch == 2**19 // SEQ


def test_every_field_has_a_flag_that_reaches_the_plan(target, tmp_path):
    flags = "--tp 2 --pp 1 --sharding zero1 --micro-batch 2 --checkpointing --checkpointed-share 50% --no-overlap-data"
    run(f"plan {target} --hardware 16xh100-sxm --seq 2k {flags} --no-sequence-parallel -o {tmp_path}/a.json")

    saved = json.loads((tmp_path / "a.json").read_text())
    layout = Layout(dp=8, tp=2, sharding="zero1", micro_batch=2, checkpointing="full", checkpointed_share=0.5)
    assert [Layout(**each["layout"]) for each in saved["forecasts"]] == [layout]
    assert Trainer(**saved["trainer"]) == Trainer(overlap_data=False)
    text = run("plan --help").out
    assert all(f"--{each.name.replace('_', '-')}" in text for record in (Layout, Trainer) for each in fields(record))


def test_every_setting_of_the_trainer_is_put_into_words():
    kinds = get_type_hints(Trainer).items()
    trainers = {Trainer(**{name: value}) for name, kind in kinds for value in get_args(kind) or (True, False)}
    assert len(set(map(_trainer_words, trainers))) == len(trainers)


def torchtitan_settings(shown):
    names = {"ParallelismConfig": dict, "TrainingConfig": dict, "FullActivationRematConfig": lambda: "full"}
    exec(listing(shown, "torchtitan"), names)
    return SimpleNamespace(**names)


def test_torchtitans_settings(plan):
    fixed = {"tp": 2, "pp": 1, "replicas": 2, "micro_batch": 2, "checkpointing": "full", "global_batch": 64}
    settings = torchtitan_settings(plan(**fixed))

    degrees = {"data_parallel_replicate_degree": 2, "data_parallel_shard_degree": 4, "tensor_parallel_degree": 2}
    assert (settings.parallelism, settings.activation_remat) == (degrees, "full")
    assert list(settings.training.values()) == [SEQ, 2 * SEQ, 64 * SEQ]


def test_uneven_stages_reach_both_frameworks(plan):
    fixed = {"tp": 1, "pp": 4, "micro_batch": 1, "global_batch": 64}
    settings = torchtitan_settings(plan(**fixed, sharding="fsdp"))

    assert settings.parallelism["num_pp_microbatches"] == 16
    assert settings.parallelism["pipeline_parallel_module_fqns_per_model_part"] == [
        ["tok_embeddings", "layers.0"],
        ["layers.1", "layers.2"],
        ["layers.3", "layers.4"],
        ["layers.5", "norm", "lm_head"],
    ]
    assert "--pipeline-model-parallel-layout 'Et|(tt|)*2,tL'" in listing(plan(**fixed, sharding="zero1"), "Megatron")
    assert _layout_text([12, 11, 3, 3, 0]) == "Et*12|t*11|(t*3|)*2,L"
    assert chunk_sizes(32, 4, head=4) == [9, 9, 9, 5]


def test_megatrons_settings(plan):
    fixed = {"tp": 4, "pp": 2, "vpp": 3, "sharding": "zero1", "micro_batch": 2, "checkpointing": "full"}
    flags = listing(plan(**fixed, global_batch=64), "Megatron").replace("\\\n", "")

    assert flags == (
        "--tensor-model-parallel-size 4 --sequence-parallel --pipeline-model-parallel-size 2 "
        "--num-layers-per-virtual-pipeline-stage 1 --use-distributed-optimizer --overlap-grad-reduce "
        "--overlap-param-gather --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
        "--seq-length 2048 --micro-batch-size 2 --global-batch-size 64"
    )


def test_a_framework_gets_no_settings_for_a_layout_that_it_cannot_run(plan):
    zero = plan(tp=1, pp=1, sharding="zero1")
    assert listing(zero, "torchtitan") is None and "fsdp or hsdp, and not zero1" in words(zero)
    selective = plan(tp=1, pp=1, checkpointing="selective")
    assert listing(selective, "Megatron") is None and "add --framework megatron" in words(selective)
    either = plan(tp=1, pp=1)
    assert listing(either, "Megatron") and listing(either, "torchtitan")
    assert "The first that it can run is" in words(either)


def test_a_framework_limits_the_search(plan):
    assert {each.layout.sharding for each in plan(framework="Megatron")} == {"ddp", "zero1"}
    titan = plan(framework="torchtitan", global_batch=16)
    assert {each.layout.sharding for each in titan} == {"fsdp", "hsdp"} and "Megatron" not in str(titan)
    assert all(each.micro_batches >= each.layout.pp for each in titan)


def test_experts_are_divided(tmp_path):
    target = hf(tmp_path, CONFIG | EXPERTS, num_hidden_layers=2)
    found = fw.plan(target, hardware="8xh100-sxm", seq=256, tp=1, pp=1, sharding="zero1", micro_batch=1)

    assert {each.layout.ep for each in found} == {1, 2, 4}
    assert "--expert-model-parallel-size 4" in str(next(each for each in found if each.layout.ep == 4))


def test_a_model_without_tokens_is_planned_in_samples():
    found = fw.plan("example:convnet", hardware="2xa100-sxm-80gb", global_batch=8)

    assert found[0].tokens_per_second is None and found[0].samples_per_second == pytest.approx(8 / found[0].seconds)
    assert "samples a second" in str(found) and "Megatron" not in str(found)
