"""The callbacks, in the real trainers."""

import csv
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tests.training.models import GPT, PEAK, ids, loss_of, training_flops

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class WithLoss(GPT):
    def forward(self, input_ids):
        return {"loss": loss_of(super().forward(input_ids), input_ids)}


def hf_trainer(model, folder, **options):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from flopwatch.training.transformers import FlopwatchCallback

    settings = {"per_device_train_batch_size": 2, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **{"report_to": [], **settings, **options})
    data = [{"input_ids": row} for row in ids(12, 8)]
    callback = FlopwatchCallback(PEAK)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=[callback]), callback


def test_hugging_faces_tensorboard_shows_mfu(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "gradient_accumulation_steps": 2}
    trainer, callback = hf_trainer(WithLoss(), tmp_path, report_to=["tensorboard"], **options)

    trainer.train()

    logs = [log for log in trainer.state.log_history if "loss" in log]
    assert [log["matmul_flops"] for log in logs] == [2 * training_flops(2, 8)] * 2
    assert logs[1]["mfu"] == pytest.approx(2 * training_flops(2, 8) / logs[1]["step_seconds"] / PEAK)
    assert trainer.state.log_history[-1]["train_mfu"] == callback.monitor.running.mfu
    assert (callback.monitor.running.steps, callback.monitor.running.tokens) == (3, 32)
    assert pickle.loads(pickle.dumps(callback)).peak_flops == PEAK
    board = events.EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/mfu")] == [
        (log["step"], pytest.approx(log["mfu"], rel=1e-6)) for log in logs
    ]


def test_a_model_that_the_trainer_compiles_and_autocasts_is_replayed(tmp_path):
    trainer, callback = hf_trainer(WithLoss(), tmp_path, max_steps=3, bf16=True, torch_compile_backend="eager")
    callback.peak_flops = {"bf16": PEAK}

    trainer.train()

    assert callback.monitor.report.run.weight_free
    assert callback.monitor.running.matmul_flops == training_flops(2, 8)
    assert callback.monitor.running.peak_flops == pytest.approx(PEAK)


def test_an_exception_in_the_trainer_ends_the_count(tmp_path):
    model = WithLoss()
    model.head.weight.register_hook(lambda gradient: 1 / 0)
    trainer, _ = hf_trainer(model, tmp_path, max_steps=1)

    with pytest.raises(ZeroDivisionError):
        trainer.train()

    assert not _get_current_dispatch_mode_stack()
    assert "training_step" not in vars(trainer)


def fit_with_lightning(folder, prepare=lambda module: module, **options):
    lightning = pytest.importorskip("lightning")
    from flopwatch.training.lightning import FlopwatchCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = GPT()

        def training_step(self, batch, batch_idx):
            loss = loss_of(self.net(batch), batch)
            self.log("loss", loss)
            return loss

        def validation_step(self, batch, batch_idx):
            self.net(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback, logger = FlopwatchCallback(PEAK), lightning.pytorch.loggers.CSVLogger(folder)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[callback], logger=logger, max_epochs=1, log_every_n_steps=2, **quiet, **options
    )
    data = torch.utils.data.DataLoader(ids(11, 8), batch_size=2)
    trainer.fit(prepare(Module()), data, data)
    with Path(logger.log_dir, "metrics.csv").open() as file:
        return callback, list(csv.DictReader(file))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lightnings_logger_shows_mfu(tmp_path, is_compiled):
    prepare = (lambda module: torch.compile(module, backend="eager")) if is_compiled else (lambda module: module)

    callback, lines = fit_with_lightning(tmp_path, prepare, limit_val_batches=0 if is_compiled else 1)

    ours = [line for line in lines if line["mfu"]]
    assert [line["step"] for line in ours] == [line["step"] for line in lines if line["loss"]] == ["1", "3", "5"]
    assert {float(line["matmul_flops"]) for line in ours} == {training_flops(2, 8)}
    assert float(ours[1]["mfu"]) == pytest.approx(training_flops(2, 8) / float(ours[1]["step_seconds"]) / PEAK)
    assert (callback.monitor.last.matmul_flops, callback.monitor.last.tokens) == (training_flops(1, 8), 8)
    assert callback.monitor.report.run.weight_free == is_compiled


def test_an_exception_in_lightning_ends_the_count(tmp_path):
    def prepare(module):
        module.net.head.weight.register_hook(lambda gradient: 1 / 0)
        return module

    with pytest.raises(ZeroDivisionError):
        fit_with_lightning(tmp_path, prepare)

    assert not _get_current_dispatch_mode_stack()
