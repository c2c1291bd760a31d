"""The examples, against arithmetic. For Llama 3 70B, two layers stand for the eighty."""

import pytest
import torch

from examples.training import llama_70b_on_1024_ranks as example
from examples.training import plain_loop
from examples.training.llama_70b_on_1024_ranks import HIDDEN, VOCAB, WIDTH

LAYERS, LENGTH, RANKS, SPLIT = 2, 8192, 1024, 8
LAYER = 2 * WIDTH * WIDTH + 2 * WIDTH * 1024 + 3 * WIDTH * HIDDEN
SPLIT_WEIGHTS, NORMS = LAYERS * LAYER + 2 * VOCAB * WIDTH, (2 * LAYERS + 1) * WIDTH

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


@pytest.fixture(scope="module")
def report():
    if torch.__version__ < "2.13":
        pytest.skip("older releases cannot run FSDP2's collectives on meta tensors")
    return example.count_rank(layers=LAYERS)


def test_the_plain_loop_prints_its_mfu(capsys):
    monitor = plain_loop.main()
    forward = 4 * 32 * (2 * (2 * 12 * 128**2 + 128 * 256) + 4 * 2 * 128 * 32)

    assert (monitor.running.matmul_flops, monitor.running_eval.matmul_flops) == (2 * 3 * forward, forward)
    assert "MFU" in capsys.readouterr().out and monitor.running.mfu > 0


def test_the_model_is_llama_3_70b():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in example.Llama(80).parameters()) == 70_553_706_496


def test_a_rank_does_an_eighth_of_its_nodes_flops(report):
    per_token = 6 * (LAYERS * LAYER + VOCAB * WIDTH) + 12 * LAYERS * WIDTH * LENGTH

    assert report.matmul_flops - report.phase("recompute").matmul_flops == LENGTH * per_token // SPLIT
    assert (report.params, report.uncounted) == (SPLIT_WEIGHTS + NORMS, {})


def test_a_rank_holds_its_shard_of_the_weights_and_of_adams_moments(report):
    shard = 4 * (SPLIT_WEIGHTS // SPLIT + NORMS) / (RANKS // SPLIT)

    # 128 does not divide a rank's share of the vocabulary, so that shard is padded.
    assert report.memory.parameters == pytest.approx(shard, rel=0.01)
    assert report.memory.optimizer_state == pytest.approx(2 * shard, rel=0.01)
    assert report.peak_bytes > 4 * LENGTH * VOCAB


def test_a_rank_scatters_its_gradients_and_gathers_the_layers_twice(report):
    local, layers = SPLIT_WEIGHTS // SPLIT + NORMS, LAYERS * (LAYER // SPLIT + 2 * WIDTH)
    scattered, gathered = (
        [part for op, part in report.by_op().items() if op.startswith("c10d::") and word in op]
        for word in ("reduce_scatter", "gather")
    )

    assert [part.communicated_bytes for part in scattered] == [pytest.approx(4 * local, rel=0.01)]
    assert [part.communicated_bytes for part in gathered] == [pytest.approx(2 * (local + layers), rel=0.01)]
    assert report.module("layers.0.down").phase("forward").communicated_bytes == 2 * LENGTH * WIDTH
