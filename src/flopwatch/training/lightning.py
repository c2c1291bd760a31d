"""A callback that writes MFU and throughput to Lightning's loggers."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from flopwatch.overriding import overriding
from flopwatch.training.interceptor import CallInterceptor
from flopwatch.training.monitor import MonitoringCallback

# Lightning has two names, and a Trainer takes only callbacks of its own.
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    Callback = sys.modules["pytorch_lightning"].Callback
else:
    from lightning.pytorch import Callback  # type: ignore[no-redef]


class FlopwatchCallback(MonitoringCallback, Callback):  # type: ignore[misc,valid-type]
    """Every `log_every_n_steps`, logs the mean training batch since the last time. The arguments are `Monitor`'s."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin_run(pl_module)
        self._logged_step = trainer.global_step

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self.monitor is None:
            return
        interceptor = self.monitor._counter.interceptor
        interceptor.passes_through = partial(_is_redirection, trainer.strategy.model, pl_module)
        self._begin_step()
        # torch.compile on a LightningModule compiles its training_step, which hides the calls inside.
        if getattr(pl_module, "_compiler_ctx", None) and pl_module.automatic_optimization:
            step = partial(_as_model_call, interceptor, pl_module, pl_module.training_step)
            self._step.enter_context(overriding(vars(pl_module), training_step=step))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._end_step()
        every = trainer.log_every_n_steps
        if every and trainer.global_step // every > self._logged_step // every:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._drop_step()  # A module's own on_train_batch_start may end the epoch.

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_run()
        self._log(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._end_evaluation()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end_run()

    def _log(self, trainer: Any) -> None:
        """Not through `pl_module.log`, which would copy each number to the device and back."""
        self._logged_step = trainer.global_step
        if self.monitor is not None and (metrics := self.monitor.interval_metrics()):
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=max(trainer.global_step - 1, 0))


def _is_redirection(wrapper: Any, pl_module: Any, module: Any) -> bool:
    """Under DDP, Lightning reaches training_step through the wrapper and a stand-in for the module's forward."""
    if module is pl_module:
        return getattr(vars(module).get("forward"), "__name__", "") == "wrapped_forward"
    return module is wrapper


def _as_model_call(
    interceptor: CallInterceptor, pl_module: Any, step: Callable[..., Any], /, batch: Any, *index: int
) -> Any:
    """The batch's index is shown as 0, or each new one would call for a count."""
    return interceptor.run(pl_module, _without_logging, lambda *_: step(batch, *index), (batch, *[0] * len(index)), {})


def _without_logging(pl_module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The step for a replay, whose loss has no value to log."""
    with overriding(vars(pl_module), log=lambda *args, **kwargs: None):
        return pl_module.training_step(*args, **kwargs)
