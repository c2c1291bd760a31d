"""Clusters and their links, as people write them."""

import pytest

import flopwatch as fw
from flopwatch.hardware import known_devices
from flopwatch.hardware.cluster import cluster_of, usual_node
from flopwatch.hardware.gpus import gpu_of
from tests.cli.commands import run

MINE = "bf16=400T,bandwidth=2TB/s,memory=48GiB"


@pytest.mark.parametrize(
    "text",
    ["64xh100-sxm", "64xH100-SXM", "64 x h100-sxm", "64\u00d7H100 SXM", "64 h100-sxm", "h100-sxm x 64", "h100-sxm:64"],
)
def test_a_count_and_a_device(text):
    cluster = cluster_of(text)
    assert (cluster.gpus, cluster.nodes, cluster.link, cluster.network) == (64, 8, 450e9, 400e9 / 8)


@pytest.mark.parametrize(("text", "gpus"), [("mi300x", 1), ("8xmi300x", 8), ("rtx 4090", 1), ("1,024xb200", 1024)])
def test_a_name_with_an_x_or_a_number_is_no_count(text, gpus):
    assert cluster_of(text).gpus == gpus


@pytest.mark.parametrize(("text", "rate"), [("50GB/s", 50e9), ("400Gb/s", 50e9), ("3.2 Tbps", 400e9), (25e9, 25e9)])
def test_rates_in_bits_and_bytes(text, rate):
    assert cluster_of("16xh100-sxm", network=text).network == rate


@pytest.mark.parametrize(
    ("hardware", "options", "message"),
    [
        ("12xh100-sxm", {}, "8 does not divide 12"),
        ("0xh100-sxm", {}, "from 1 to"),
        ("8x8xh100-sxm", {}, "two counts"),
        ("8xh100-sxm", {"gpus": 4}, "Give the number once"),
        ("8xtpu-v5e", {}, "Plans are for GPUs"),
        ("16xh100-sxm", {"network": "400gbps"}, "with its unit"),
        ("16xh100-sxm", {"network": 400}, "with its unit"),
        (f"8x{MINE}", {}, "Give --link"),
        (f"16x{MINE}", {"link": "100GB/s"}, "Give --network"),
        ("8xbf16=400T,bandwidth=2TB/s", {}, "needs the memory"),
    ],
)
def test_bad_clusters(hardware, options, message):
    with pytest.raises(fw.InputError, match=message):
        cluster_of(hardware, **options)


def test_a_file_of_figures_keeps_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    figures = '{"peak_flops": {"bfloat16": 400e12}, "bandwidth": 2e12, "memory_bytes": "48GiB"}'
    for name in ("mine.json", "2xl.json"):
        (tmp_path / name).write_text(figures)

    assert cluster_of("4xmine.json", link="64GB/s").gpus == 4
    assert cluster_of("2xl.json").gpus == 1


def test_every_known_gpu_has_a_node():
    assert [name for name, device in known_devices().items() if gpu_of(device) and not usual_node(device)] == []


def test_the_hardware_command_shows_the_node():
    text = " ".join(run("hardware a100-sxm-80gb").out.split())
    assert "Usual node 8 GPUs In a node 300 GB/s" in text and "Between nodes 25.0 GB/s" in text
