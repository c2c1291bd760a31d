"""The usual recipes, and the command that counts one of them. Needs no torch."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any, NamedTuple


class Setup(NamedTuple):
    """One way to load the model, and the recipes that differ only in their optimizer."""

    options: dict[str, Any]
    """Keywords of `count_target`."""
    names: dict[str | None, str]
    """By optimizer. None is inference."""

    @property
    def trains(self) -> bool:
        return None not in self.names

    def adding(self, **options: Any) -> Setup:
        return self._replace(options=self.options | options)


def setups(half: str, lora: int, lora_targets: tuple[str, ...]) -> list[Setup]:
    """From the one that changes training least. `half` is "bf16", or "16" on a device without bfloat16."""
    mixed, true = f"{half}-mixed", f"{half}-true"
    adapters: dict[str, Any]
    if half == "bf16":
        adapters = {"precision": true}
        full = [
            Setup({"precision": mixed}, {"adamw": f"Full, {mixed}"}),
            Setup({"precision": true}, {"adamw": f"Full, {true}", "adamw8bit": "Full, 8-bit AdamW"}),
        ]
    else:  # AdamW's second moment underflows in float16. Without a precision, adapters are float32.
        adapters = {"dtype": "float16"}
        full = [Setup({"precision": mixed}, {"adamw": f"Full, {mixed}", "adamw8bit": "Full, 8-bit AdamW"})]
    adapters |= {"lora": lora} | ({"lora_targets": ",".join(lora_targets)} if lora_targets else {})
    return [
        *full,
        Setup(adapters, {"adamw": f"LoRA {lora}"}),
        Setup(adapters | {"quantize": "nf4"}, {"adamw": f"QLoRA {lora}"}),
        Setup({"precision": true}, {None: f"Inference, {true}"}),
        Setup({"precision": true, "quantize": "nf4"}, {None: "Inference, NF4"}),
    ]


def command_for(target: str, options: Mapping[str, Any]) -> str:
    """From keywords of `count_target`."""
    words = ["flopwatch", "count", target]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "inputs":
            words += [word for shape in value for word in ("--input", shape)]
        elif name == "settings":
            words += [word for key in value for word in ("--set", f"{key}={_setting_text(value[key])}")]
        elif name == "stage":
            words.append(f"--{value}")
        elif value:
            words += [flag] if value is True else [flag, str(value)]
    return shlex.join(words)


def _setting_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
