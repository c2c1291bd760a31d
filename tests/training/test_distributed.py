"""Two real processes, started once by torchrun, that talk through gloo on the loopback interface."""

import pytest

from tests.training.launching import run_ranks
from tests.training.models import GPT, LAYERS, PEAK, VOCAB, WIDTH, training_flops
from tests.training.ranks import BATCH, LENGTH, ROWS, SCHEDULES, STAGE_WIDTH

KINDS = ["ddp", "fsdp", "tensor_parallel"]
WHOLE = training_flops(BATCH, LENGTH)
PARAMS = sum(weight.numel() for weight in GPT().parameters())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks("tests.training.ranks", 2, tmp_path_factory.mktemp("ranks"))


def results(ranks, kind, tool):
    found = [rank[kind][tool] for rank in ranks]
    assert not isinstance(found[0], str), found[0]
    return found


@pytest.mark.parametrize("tool", ["monitor", "compiled", "counter", "count"])
@pytest.mark.parametrize("kind", KINDS)
def test_training_is_bit_identical(ranks, kind, tool):
    assert [each["losses"] for each in results(ranks, kind, tool)] == results(ranks, kind, "plain")


@pytest.mark.parametrize("tool", ["monitor", "compiled", "counter", "count"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_rank_counts_its_half_under_the_models_own_names_with_whole_parameters(ranks, kind, tool):
    report = results(ranks, kind, tool)[0]["report"]

    assert report["flops"] == WHOLE // 2
    assert report["modules"] == [name for name, _ in GPT().named_modules()]
    assert report["up_macs"] == 3 * BATCH * LENGTH * WIDTH * 4 * WIDTH // 2
    assert (report["params"], report["uncounted"]) == (PARAMS, {})


@pytest.mark.parametrize("kind", KINDS)
def test_the_ranks_add_up_to_the_single_process_count(ranks, kind):
    for each in results(ranks, kind, "monitor"):
        assert each["job"][:2] == [WHOLE, BATCH * LENGTH]
        assert each["ranks"] == [WHOLE // 2] * 2
        slowest, seconds, mfu = each["slowest"]
        assert seconds == each["seconds"][slowest] == max(each["seconds"])
        assert mfu == pytest.approx(WHOLE / seconds / (2 * PEAK))


@pytest.mark.parametrize("tool", ["monitor", "counter"])
def test_ddp_all_reduces_the_gradients_size(ranks, tool):
    assert results(ranks, "ddp", tool)[0]["report"]["collectives"] == {"c10d::allreduce_": [1, 4 * PARAMS]}


def test_fsdp_gathers_the_layers_twice_and_scatters_every_gradient(ranks):
    collectives = results(ranks, "fsdp", "monitor")[0]["report"]["collectives"]
    layers = PARAMS - 2 * VOCAB * WIDTH

    assert sorted(collectives.values()) == [[LAYERS + 1, 4 * PARAMS], [2 * LAYERS + 1, 4 * (PARAMS + layers)]]


@pytest.mark.parametrize("tool", ["monitor", "counter", "count"])
def test_ddp_reduces_at_the_root(ranks, tool):
    senders = results(ranks, "ddp", tool)[0]["report"]["senders"]

    assert senders.keys() - {":forward"} == {":backward"}  # One forward pass agrees on the buckets.


def test_fsdps_collectives_belong_to_the_module_whose_weights_they_carry(ranks):
    # Each is gathered for the forward pass and reduced in backward. All but the root are gathered again for that.
    expected = {":forward": 1, ":backward": 1}
    for layer in range(LAYERS):
        expected |= {f"layers.{layer}:forward": 1, f"layers.{layer}:backward": 2}

    assert results(ranks, "fsdp", "monitor")[0]["report"]["senders"] == expected
    assert results(ranks, "fsdp1", "flat")[0] == results(ranks, "fsdp1", "original")[0] == expected


def test_tensor_parallel_collectives_stay_with_their_layer(ranks):
    expected = {"head:forward": 1, "head:backward": 1}
    for layer in range(LAYERS):
        expected |= {f"layers.{layer}.{name}:forward": 1 for name in ("out", "down")}
        expected |= {f"layers.{layer}.{name}:backward": 1 for name in ("query", "key", "value", "up")}

    assert results(ranks, "tensor_parallel", "monitor")[0]["report"]["senders"] == expected


def test_tensor_parallelism_reduces_activations(ranks):
    result = results(ranks, "tensor_parallel", "monitor")[0]
    # Forward: after each row-wise layer. Backward: before each column-wise one, the head too.
    reductions = LAYERS * 6 + 1
    activation, logits = 4 * BATCH * LENGTH * WIDTH, 4 * BATCH * LENGTH * VOCAB

    assert result["report"]["collectives"] == {
        "_c10d_functional::all_reduce": [reductions, reductions * activation],
        "_c10d_functional::all_gather_into_tensor": [1, logits],
    }
    assert result["job"][2] == 2 * (reductions * activation + logits)


@pytest.mark.parametrize("kind", KINDS)
def test_the_monitor_fails_on_no_rank(ranks, kind):
    """Only rank 0 warns, so another rank's failure shows only in the job's notes."""
    notes = [note for tool in ("monitor", "compiled") for note in results(ranks, kind, tool)[0]["notes"]]

    assert not [note for note in notes if "monitor failed" in note or "could not replay" in note]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_pipeline_stage_has_the_flops_of_its_own_layers(ranks, schedule):
    for rank, (monitored, plain) in enumerate(
        zip(*(results(ranks, schedule, tool) for tool in ("monitor", "plain")), strict=True)
    ):
        # The very first layer needs no gradient for its input. The first step also finds out the shapes.
        flops = (3 * 2 * SCHEDULES[schedule] - (rank == 0)) * 2 * ROWS * STAGE_WIDTH**2

        assert [step[0] for step in monitored["steps"][1:]] == [flops] * 4
        assert monitored["steps"][-1] == [flops, False, False, ROWS]
        assert monitored["gradients"] == plain["gradients"]


def test_only_rank_0_prints(ranks):
    first, second = (each["printed"] for each in results(ranks, "ddp", "monitor"))

    assert "Job of 2 ranks" in first and "(slowest)" in first
    assert second == ""


def test_a_rank_that_is_not_monitored_hangs_nothing_and_another_ranks_warning_shows_in_the_job(ranks):
    first, second = (rank["one rank"] for rank in ranks)

    assert second["warnings"] == 0
    assert first["notes"][0].startswith("Rank 0: No step has finished")
    assert first["notes"][1].startswith("Rank 1: An MFU of")
    assert not any("monitor failed" in note for note in first["notes"])
