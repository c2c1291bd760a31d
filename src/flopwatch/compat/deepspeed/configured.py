"""Prints the profile at the step that a DeepSpeed configuration names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from flopwatch.compat.deepspeed.config import read_config
from flopwatch.compat.deepspeed.profiler import FlopsProfiler, prepare_output
from flopwatch.files import PathLike


class ConfiguredProfiler:
    """Put each training step in `with profiler.step():`. Rank 0 profiles the step numbered `profile_step`, from 0.

    `config` is a `flops_profiler` block or a whole DeepSpeed configuration, as a dict or the path of a JSON file.
    With a `ds_engine` the step's number is the engine's `global_steps`, and its own profiler sits that step out.
    """

    def __init__(self, model: nn.Module, config: Mapping[str, Any] | PathLike, ds_engine: Any = None) -> None:
        self._config = read_config(config)
        self._engine = ds_engine
        self._profiler = FlopsProfiler(model, ds_engine, self._config.recompute_fwd_factor)
        self._blocks = 0
        if self._config.enabled and self._config.output_file and _is_first_rank():
            prepare_output(self._config.output_file)

    @contextmanager
    def step(self) -> Iterator[None]:
        config, profiler = self._config, self._profiler
        is_due = config.enabled and self._step_number() == config.profile_step and _is_first_rank()
        self._blocks += 1
        if not is_due:
            yield
            return
        with _without_own_profiler(self._engine):
            try:
                profiler.start_profile()
                yield
                profiler.stop_profile()
                # An engine that accumulates gradients moves on only with its last micro-batch.
                if self._step_number() != config.profile_step:
                    profiler.print_model_profile(
                        config.profile_step,
                        config.module_depth,
                        config.top_modules,
                        config.detailed,
                        config.output_file,
                    )
            finally:
                profiler.end_profile()

    def _step_number(self) -> int:
        return self._blocks if self._engine is None else int(self._engine.global_steps)


def _is_first_rank() -> bool:
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


class _Idle:
    """Takes the calls that an engine makes to its profiler."""

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    start_profile = stop_profile = print_model_profile = end_profile = _ignore


@contextmanager
def _without_own_profiler(engine: Any) -> Iterator[None]:
    """An engine made from the same configuration would profile the same step, and write to the same attributes."""
    own = getattr(engine, "flops_profiler", None)
    if own is None:
        yield
        return
    engine.flops_profiler = _Idle()
    try:
        yield
    finally:
        engine.flops_profiler = own
