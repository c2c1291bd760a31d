"""The figures that DeepSpeed keeps on each module, from `start_profile` to `end_profile`.

`__flops__` and `__macs__` leave submodules out. `__params__` and `__duration__` include them.
"""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from flopwatch.compat.common.modules import parameters_of
from flopwatch.errors import FlopwatchError

_COUNTERS = ("__flops__", "__macs__", "__duration__", "__start_time__")
_PARAMETERS = ("__params__", "__expert_params__", "__model_expert_params__")
_EXPERT_GROUP = re.compile(r"ep_size_(\d+)")


class NotProfiledError(FlopwatchError, AttributeError):
    """DeepSpeed raises an AttributeError here."""


def get_module_flops(module: nn.Module) -> int:
    """Forward FLOPs, with submodules."""
    return sum(read(member, "__flops__") for member in module.modules())


def get_module_macs(module: nn.Module) -> int:
    """Forward multiply-adds, with submodules."""
    return sum(read(member, "__macs__") for member in module.modules())


def get_module_duration(module: nn.Module) -> float:
    """Forward seconds, with submodules."""
    return float(read(module, "__duration__"))


def module_params(module: nn.Module) -> int:
    return int(read(module, "__params__") + read(module, "__expert_params__"))


def read(module: nn.Module, name: str) -> Any:
    # Not getattr: a compiled module and a DeepSpeed engine answer for the module that they wrap.
    if name not in vars(module):
        raise NotProfiledError(
            f"This {type(module).__name__} has no {name}. Read results after start_profile() and before end_profile()."
        )
    return vars(module)[name]


def reset(model: nn.Module) -> None:
    for module in model.modules():
        experts = [
            (parameter.numel(), int(group[1]))
            for parameter in module.parameters()
            if (group := _EXPERT_GROUP.fullmatch(getattr(parameter, "group_name", None) or ""))
        ]
        here, everywhere = sum(size for size, _ in experts), sum(size * ranks for size, ranks in experts)
        vars(module).update(dict.fromkeys(_COUNTERS, 0))
        vars(module).update(zip(_PARAMETERS, (parameters_of(module) - here, here, everywhere), strict=True))


def remove(model: nn.Module) -> None:
    for module in model.modules():
        for name in (*_COUNTERS, *_PARAMETERS):
            vars(module).pop(name, None)
