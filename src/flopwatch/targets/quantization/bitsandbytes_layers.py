"""Makes bitsandbytes' own layers, on the meta device too."""

from __future__ import annotations

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import nn

from flopwatch.overriding import overriding
from flopwatch.targets.building import import_extra


class Bitsandbytes(NamedTuple):
    kind: str
    """One of nf4, fp4 and int8."""
    is_double: bool = True
    """The scales of 4-bit weights are quantized in turn."""
    compute: torch.dtype | None = None
    """None is the model's dtype, or that of autocast."""
    threshold: float = 6.0

    @property
    def words(self) -> str:
        if self.kind == "int8":
            return "int8 weights (LLM.int8)"
        return f"{self.kind.upper()} weights" + " with double quantization" * self.is_double

    def layer(self, weight: torch.Tensor, bias: nn.Parameter | None) -> nn.Module:
        bnb = import_bitsandbytes()
        outputs, inputs = weight.shape
        layer: Any
        if self.kind == "int8":
            layer = bnb.nn.Linear8bitLt(inputs, outputs, False, False, self.threshold, device="meta")
            stored, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half().contiguous())
            layer.weight = bnb.nn.Int8Params(stored, requires_grad=False, CB=stored, SCB=scales)
        else:
            form = {"compress_statistics": self.is_double, "quant_type": self.kind}
            layer = bnb.nn.Linear4bit(inputs, outputs, False, self.compute or weight.dtype, device="meta", **form)
            # The library keeps its table of codes on the first device that asks, and meta would spoil it for good.
            with overriding(vars(bnb.functional), name2qmap=_tables(bnb)):
                stored, layer.quant_state = bnb.functional.quantize_4bit(weight.contiguous(), **form)
            layer.weight = bnb.nn.Params4bit(
                stored, quant_state=layer.quant_state, module=layer, bnb_quantized=True, **form
            )
            layer.support_avx512bf16_for_cpu = False  # Else some CPUs lay the weights out anew, as no GPU does.
            if self.compute is None:
                layer.register_forward_pre_hook(partial(_follow_autocast, weight.dtype))
        layer.bias = bias
        return layer  # type: ignore[no-any-return]


def import_bitsandbytes() -> Any:
    return import_extra("bitsandbytes", "recipes", "Quantization to nf4 or int8")


def _follow_autocast(usual: torch.dtype, layer: Any, args: Any) -> None:
    """Those who train in mixed precision set `compute_dtype` to match it."""
    device = layer.weight.device.type
    layer.compute_dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else usual


@cache
def _tables(bnb: Any) -> dict[str, torch.Tensor]:
    return {"dynamic": bnb.functional.create_dynamic_map()}
