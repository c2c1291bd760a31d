"""Forecasts beside real training on four processes: each stage's FLOPs, collective bytes and peak memory."""

import pytest
import torch

from tests.planning.forecast_cases import CASES, MODELS, RANKS
from tests.planning.forecasting import forecast_of, recorded_once, targets  # noqa: F401 (fixtures)
from tests.training.launching import run_ranks

pytest.importorskip("transformers.distributed.expert_parallel")
pytest.importorskip("peft")
pytestmark = [
    pytest.mark.skipif(torch.__version__ < "2.14", reason="older releases of FSDP2 hold other buffers"),
    pytest.mark.usefixtures("recorded_once"),
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return run_ranks("tests.planning.real_ranks", RANKS, tmp_path_factory.mktemp("ranks"), starts_them_itself=True)


@pytest.mark.parametrize("name", CASES)
def test_each_stage_does_the_work_and_holds_the_memory_of_its_forecast(real, targets, name):  # noqa: F811
    case = CASES[name]
    options = case._asdict()
    target, samples = targets(MODELS[options.pop("model")]), options.pop("micro_batches") * case.dp * case.micro_batch
    if case.sequence_parallel:  # As torchtitan splits a model.
        options |= {"plan_as_written": False, "keeps_gathered_inputs": True}

    stages = forecast_of(target, gpus=RANKS, global_batch=samples, dp=case.dp, **options).ranks

    measured = [rank[name] for rank in real[:: RANKS // case.pp]]
    assert [each.matmul_flops for each in stages] == [each["matmul_flops"] for each in measured]
    assert [each.communicated_bytes for each in stages] == [each["communicated_bytes"] for each in measured]
    assert [each.peak_bytes for each in stages] == pytest.approx([each["peak_bytes"] for each in measured], rel=0.05)
