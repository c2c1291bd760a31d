"""The time model against measurements of single kernels and collectives, and the forecasts against published runs."""

import json
from dataclasses import replace

import pytest

from benchmarks.published_runs import rows as published
from benchmarks.published_runs import scoring, training
from benchmarks.published_runs.__main__ import main
from flopwatch.hardware.cluster import cluster_of
from flopwatch.hardware.rates import rate_table
from flopwatch.planning.forecasts.times import Group, Times

MIB = 2**20
ROWS = {row["id"]: row for row in published.read()}


@pytest.mark.parametrize(
    ("device", "kind", "bus_rates"),
    [  # GB/s for 1, 16, 128 and 512 MiB on eight GPUs, from ai-dynamo/aiconfigurator.
        ("a100-sxm-80gb", "all-reduce", (47, 136, 201, 222)),
        ("a100-sxm-80gb", "all-gather", (34, 109, 178, 205)),
        ("h100-sxm", "all-reduce", (72, 241, 406, 445)),
        ("h100-sxm", "all-gather", (54, 213, 299, 335)),
        ("h100-sxm", "all-to-all", (59, 194, 292, 315)),
        ("b200", "all-reduce", (61, 296, 590, 704)),
    ],
)
def test_collectives_in_a_node_follow_measured_ones(device, kind, bus_rates):
    times, factor = Times(cluster_of(f"8x{device}")), (2 if kind == "all-reduce" else 1) * 7 / 8
    for size, rate in zip((MIB, 16 * MIB, 128 * MIB, 512 * MIB), bus_rates, strict=True):
        tolerance = 0.45 if size <= 16 * MIB else 0.15
        assert factor * size / times.collective(kind, size, Group(8)) == pytest.approx(rate * 1e9, rel=tolerance)


def test_a_group_uses_the_ports_of_the_gpus_that_it_has_in_each_node():
    times, size = Times(cluster_of("32xb200")), 2**36
    filled, spread = (times.collective("all-gather", size, group) for group in (Group(32), Group(4, stride=8)))
    assert filled == pytest.approx(size * 31 / 32 / (8 * 50e9 * 0.73), rel=0.02)
    assert spread == pytest.approx(size * 3 / 4 / (50e9 * 0.73), rel=0.02)


@pytest.mark.parametrize("size", [2, 3, 4, 6, 8, 12, 24])
def test_a_group_is_as_slow_as_the_one_that_is_spread_over_most_nodes(size):
    spread = max(len({rank // 8 for rank in range(start, start + size)}) for start in range(0, 24, size))
    assert Times(cluster_of("24xh100-sxm")).nodes_of(Group(size)) == spread


def test_a_pair_in_a_mesh_has_one_of_its_seven_links():
    times, size = Times(cluster_of("8xmi300x")), 2**36
    pair, eight = (times.collective("all-gather", size, Group(each)) for each in (2, 8))
    assert pair / eight == pytest.approx((1 / 2) / (7 / 8) * 7, rel=0.02)


@pytest.mark.parametrize(
    ("device", "rates"), [("a100-sxm-80gb", (99, 155, 189)), ("h100-sxm", (163, 265, 328))]
)  # TFLOP/s at 512, 2k and 16k tokens, from Dao-AILab/flash-attention.
def test_attention_follows_flash_attentions_charts(device, rates):
    times = Times(cluster_of(device))
    for keys, rate in zip((512, 2048, 16384), rates, strict=True):
        assert 2e12 / times.attention(1e12, 0, keys, 128, "bfloat16", "flash") == pytest.approx(rate * 1e12, rel=0.05)


def test_no_kernel_beats_the_roofline():
    times = Times(cluster_of("h100-sxm"))
    for rows in (1, 64, 4096, 2**20):
        macs, moved = rows * 8192**2, 2 * (8192**2 + 2 * rows * 8192)
        assert times.product(macs, moved, rows * 8192, "bfloat16") > max(2 * macs / 989e12, moved / 3350e9)


def test_every_constant_has_a_source_and_a_fitted_one_names_its_families():
    families = {row["family"] for row in ROWS.values()}
    for name, entry in rate_table().items():
        assert len(entry["source"]) > 20, name
        assert set(entry.get("set_on", ())) <= families - set(scoring.RANKING_ONLY), name
        assert "prior" not in entry or "set_on" in entry, name


def test_every_run_has_its_source():
    assert len(ROWS) == 586
    assert all(row["source"].keys() >= {"repo", "path", "commit"} for row in ROWS.values())


@pytest.mark.parametrize(
    "names",
    [
        ("torchtitan-001", "torchtitan-002", "torchtitan-003", "torchtitan-004", "torchtitan-023", "torchtitan-024"),
        ("simumax-001", "simumax-002", "simumax-003", "simumax-005", "simumax-006"),
        ("torchtune-001", "torchtune-002", "torchtune-003", "torchtune-004"),
        ("megatron-2021-001",),
        ("gpt-fast-001", "gpt-fast-002", "gpt-fast-005"),
    ],
    ids=lambda names: names[0],
)
def test_published_runs_are_within_the_targets(names):
    rows = [ROWS[name] for name in names]
    figures = scoring.summary(rows, {row["id"]: scoring.predict(row) for row in rows})
    assert "time" in figures
    assert all(figure <= scoring.TARGETS[name] for name, figure in figures.items()), figures


def test_a_run_is_predicted_from_its_configuration_alone(tmp_path, capsys):
    row = ROWS["torchtitan-002"]
    bare = {name: row[name] for name in row.keys() - {"measured", "family", "source", "sweep"}}
    rows = [row, bare | {"id": "bare"}, bare | {"id": "odd", "device": "abacus"}]
    (tmp_path / "runs.jsonl").write_text("".join(f"{json.dumps(each)}\r\n\r\n" for each in rows), encoding="utf-8-sig")
    assert main([str(tmp_path / "runs.jsonl"), "--predictions", str(tmp_path / "out.json")]) == 0
    written, printed = json.loads((tmp_path / "out.json").read_text()), capsys.readouterr()
    assert written.keys() == {"torchtitan-002", "bare"}
    assert written["bare"] == written["torchtitan-002"]
    assert list(written["bare"]) == ["step_seconds", "allocated_gib", "reserved_gib"]
    assert "| torchtitan | 1 |" in printed.out
    assert "odd has no forecast" in printed.err


def test_scores_are_the_arithmetic_that_the_docs_give():
    def row(name, family, seconds):
        return {"id": name, "kind": "train", "family": family, "sweep": family, "measured": {"step_seconds": seconds}}

    rows = [row("a", "x", 1), row("b", "x", 2), row("c", "x", 4), row("d", "y", 10), row("e", "y", 11)]
    seconds = {"a": 1.1, "b": 1.6, "c": 6, "d": 12, "e": 11}
    predictions = {name: published.Prediction(each, 0, 0, "") for name, each in seconds.items()}
    assert scoring.summary(rows, predictions) == pytest.approx({"time": (0.2 + 0.1) / 2, "ranking": (0 + 0.1) / 2})


@pytest.mark.parametrize(
    ("framework", "detail", "expected"),
    [
        ("torchtitan", "by operator", {"checkpointing": "selective"}),
        ("Megatron-LM", None, {"checkpointing": "attention"}),
        ("fms-fsdp", "3/4 of the layers", {"checkpointing": "full", "checkpointed_share": 0.75}),
        ("fms-fsdp", "every third block", {"checkpointing": "full", "checkpointed_share": 1 / 3}),
    ],
)
def test_selective_checkpointing_has_three_meanings(framework, detail, expected):
    row = {"checkpointing": "selective", "checkpointing_detail": detail, "framework": framework}
    assert training.checkpointing_of(row) == expected


def test_a_part_that_is_not_the_retail_one_has_its_own_limits():
    times = published.times_for(ROWS["torchtitan-001"])
    device, retail = times.cluster.device, Times(replace(times.cluster, device=cluster_of("h100-sxm").device))
    assert (device.memory_bytes, device.bandwidth, times.cluster.network) == (96 * 2**30, 2.4e12, 50e9)
    assert times.product(1e12, 0, 1e9, "bfloat16") > 1.1 * retail.product(1e12, 0, 1e9, "bfloat16")
