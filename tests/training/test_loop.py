"""Data wait, the time between steps and padding, in the Monitor and in the real trainers."""

import gc

import pytest
import torch
from torch.utils.data import DataLoader

import flopwatch as fw
from tests.training.models import GPT, PEAK, ids, loss_of, training_flops


class Timed(GPT):
    """Its forward takes 2 seconds."""

    def __init__(self, device):
        super().__init__()
        self.tick = lambda: setattr(device, "now", device.now + 2)

    def forward(self, input_ids, attention_mask=None):
        self.tick()
        return {"loss": loss_of(super().forward(input_ids), input_ids)}


class Slow(torch.utils.data.Dataset):
    """A batch of two takes 6 seconds. Of its 16 positions, 3 + 1 are padding."""

    def __init__(self, device, length=12):
        self.device, self.rows = device, ids(length, 8)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.device.now += 3
        return {"input_ids": self.rows[index], "attention_mask": (torch.arange(8) < 5 + index % 2 * 2).long()}


def test_a_loader_between_steps_with_an_evaluation_left_out(device):
    model, loader = Timed(device), DataLoader(Slow(device), batch_size=2)
    monitor = fw.Monitor(model, PEAK)

    for _ in range(2):
        for batch in loader:
            with monitor.step():
                model(**batch)["loss"].backward()
        with torch.no_grad():
            for batch in loader:
                model(**batch)

    running = monitor.running
    assert (running.seconds, running.between_steps, running.data_wait, running.padding) == (2, 6, 6, 0.25)
    assert (running.samples_per_second, running.loop_samples_per_second) == (1, 0.25)
    assert monitor.metrics()["running_loop_mfu"] == pytest.approx(training_flops(2, 8) / 8 / PEAK)
    assert "aten::count_nonzero" not in monitor.report.by_op()
    assert all(word in str(monitor) for word in ("Data wait", "Padding", "Whole loop"))
    job = monitor.gather()
    assert (job.data_wait, job.padding, job.loop_tokens_per_second) == (6, 0.25, 2)


def test_a_batch_that_is_fetched_without_gradients_in_every_step_is_no_evaluation(device):
    model, batches = Timed(device), iter(DataLoader(Slow(device), batch_size=2))
    monitor = fw.Monitor(model, PEAK)

    for _ in range(5):
        with torch.no_grad():
            batch = next(batches)
        with monitor.step():
            model(**batch)["loss"].backward()

    assert (monitor.running.data_wait, monitor.last.loop_seconds) == (6, 8)


def test_a_loader_inside_the_step_and_a_device_that_is_behind(device):
    model, batches = Timed(device), iter(DataLoader(Slow(device), batch_size=2))
    monitor, batch = fw.Monitor(model, PEAK), next(batches)

    for step in range(4):
        device.reached = device.now if step else float("inf")
        with monitor.step():
            loss = model(batch["input_ids"], batch["attention_mask"])["loss"]
            batch = next(batches)
            loss.backward()

    assert device.waits == 0
    device.reached = float("inf")
    running = monitor.running
    assert (running.seconds, running.loop_seconds, running.data_wait, running.padding) == (8, 8, 6, 0.25)


def test_the_padding_of_a_compiled_model_follows_each_step():
    class Masked(torch.nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x) * attention_mask[..., None]

    graphs, shares = [], []
    model = torch.compile(Masked(3, 3), backend=lambda graph, inputs: graphs.append(graph) or graph)
    monitor = fw.Monitor(model, PEAK)

    for length in (1, 2, 4):
        with monitor.step():
            model(torch.ones(1, 4, 3), torch.arange(4)[None] < length).sum().backward()
        shares.append(monitor.last.padding)

    assert (shares, len(graphs)) == ([0.75, 0.5, 0], 1)


def test_a_hand_written_loader_is_time_between_steps(device):
    model = Timed(device)
    monitor = fw.Monitor(model, PEAK)

    for _ in range(3):
        device.now += 500
        with monitor.step():
            model(ids(2, 8))["loss"].backward()

    assert (monitor.running.loop_seconds, monitor.running.data_wait, monitor.running.padding) == (502, None, None)
    assert "No DataLoader accounts for" in str(monitor)


def test_loaders_are_as_they_were_once_the_monitor_is_dropped():
    gc.collect()
    model, plain = GPT(), DataLoader.__iter__
    model.monitor = fw.Monitor(model, PEAK)
    with model.monitor.step():
        model(ids())
    assert DataLoader.__iter__ is not plain

    del model
    gc.collect()

    assert DataLoader.__iter__ is plain


def test_hugging_faces_trainer_logs_the_wait_and_the_real_rate(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from flopwatch.training.transformers import FlopwatchCallback

    settings = {"per_device_train_batch_size": 2, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    steps = {"max_steps": 4, "logging_steps": 2, "eval_strategy": "steps", "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(str(tmp_path), train_sampling_strategy="sequential", **settings, **steps)
    data = {"train_dataset": Slow(device, 40), "eval_dataset": Slow(device)}
    trainer = transformers.Trainer(Timed(device), arguments, callbacks=[FlopwatchCallback(PEAK)], **data)

    trainer.train()

    logs = [log for log in trainer.state.log_history if "loss" in log]
    names = ("step_seconds", "data_wait_seconds", "loop_seconds", "loop_samples_per_second", "padding")
    assert [[log[name] for name in names] for log in logs] == [[4, 12, 16, 0.25, 0.25]] * 2
    assert trainer.state.log_history[-1]["train_data_wait_seconds"] == 12


@pytest.mark.parametrize("is_a_dataloader", [True, False])
def test_lightning_logs_the_wait_and_the_real_rate(device, is_a_dataloader):
    lightning = pytest.importorskip("lightning")
    from flopwatch.training.lightning import FlopwatchCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Timed(device)

        def training_step(self, batch, batch_idx):
            return self.net(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback, data = FlopwatchCallback(PEAK), Slow(device, 40)
    by_hand = (torch.utils.data.default_collate([data[0], data[1]]) for _ in range(20))
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=[callback], logger=False, max_steps=5, val_check_interval=2, **quiet
    )

    trainer.fit(Module(), DataLoader(data, 2) if is_a_dataloader else by_hand, DataLoader(Slow(device), 2))

    names = ("step_seconds", "data_wait_seconds", "loop_seconds", "loop_samples_per_second", "padding")
    assert [trainer.callback_metrics[name].item() for name in names] == [2, 6, 8, 0.25, 0.25]
