"""A callback that adds MFU and throughput to the logs of Hugging Face's Trainer."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback

from flopwatch.overriding import overriding
from flopwatch.training.monitor import MonitoringCallback

_AT_THE_END = ("mfu", "hfu", "loop_mfu", "data_wait_seconds", "padding")


class FlopwatchCallback(MonitoringCallback, TrainerCallback):  # type: ignore[misc]
    """Each training log gets the mean of the optimizer steps since the one before. The arguments are `Monitor`'s."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        self._begin_run(model)
        if (trainer := _calling_trainer()) is not None:
            # Loggers are callbacks too, and come before a user's. They must find the metrics in the logs.
            handler = trainer.callback_handler
            handler.callbacks = [self, *(callback for callback in handler.callbacks if callback is not self)]

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin_step()
        if (trainer := _calling_trainer()) is not None:
            self._step.enter_context(
                overriding(vars(trainer), training_step=partial(self._guard, trainer.training_step))
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._drop_step()  # Training may be stopped between two micro-batches.

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_evaluation()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end_run()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.monitor is None or not logs:
            return
        metrics = self.monitor.interval_metrics() if "loss" in logs else {}
        if "train_runtime" in logs and (running := self.monitor.running) is not None:
            metrics = {f"train_{name}": value for name, value in running.metrics().items() if name in _AT_THE_END}
        metrics = {name: value for name, value in metrics.items() if name not in logs}
        logs.update(metrics)
        if state.log_history:  # The Trainer has already copied the logs there.
            state.log_history[-1].update(metrics)

    def _guard(self, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The Trainer tells callbacks of no exception, and a count must not outlive its step."""
        try:
            return training_step(*args, **kwargs)
        except BaseException:
            self._end_run()
            raise


def _calling_trainer() -> Any:
    """A callback is given neither the Trainer nor its list of callbacks."""
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames[:1] and isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    return None
