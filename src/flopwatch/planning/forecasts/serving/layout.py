"""How a served model is divided among GPUs, and how its engine runs it. Needs no torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from flopwatch.planning.forecasts.layout import expert_fault, stage_fault, tensor_fault, undivided
from flopwatch.planning.forecasts.work import Work


@dataclass(frozen=True, kw_only=True)
class ServingLayout:
    """replicas x pp x max(tp, ep) GPUs."""

    replicas: int = 1
    """Whole copies of the model, which share out the requests."""
    tp: int = 1
    pp: int = 1
    ep: int = 1
    """Up to `tp`, the tensor-parallel ranks hold whole experts. Past it, several such groups share the experts."""

    @property
    def width(self) -> int:
        """The GPUs of one stage."""
        return max(self.tp, self.ep)

    @property
    def groups(self) -> int:
        """Of a replica. Each has requests of its own, and a copy of all but the experts."""
        return self.width // self.tp

    @property
    def gpus(self) -> int:
        return self.replicas * self.pp * self.width

    def __str__(self) -> str:
        words = [f"{name} {size}" for name in ("tp", "pp", "ep") if (size := getattr(self, name)) > 1]
        return ", ".join([f"{self.replicas:,} replica{'s' * (self.replicas > 1)}", *words])


@dataclass(frozen=True, kw_only=True)
class Engine:
    """What differs between engines that run the same layout. The defaults are those of a well-tuned one."""

    kv_cache: Literal["auto", "fp8"] = "auto"
    """"auto" is the dtype that the model computes in."""
    continuous_batching: bool = True
    """A request that ends makes way for a new one. Otherwise a batch starts and ends together."""
    cuda_graphs: bool = True
    """A decode step is replayed with one launch."""
    fused_kernels: bool = True
    """Memory-bound work between two products is one kernel, and so are layers that share an input."""
    custom_all_reduce: bool = True
    """Inside a node, ranks add up their results with a kernel of lower latency than NCCL's."""
    dequantization: Literal["overlapped", "fused", "separate"] = "overlapped"
    """Marlin's kernels widen weights while the next are read, a compiler's in turn, and bitsandbytes takes several."""
    fused_quantization: bool = False
    """The kernel before an fp8 or fp4 product writes its input in that dtype."""
    grouped_attention: bool = True
    """Query heads that share keys are multiplied together, on tensor cores."""
    grouped_experts: bool = True
    """Tokens are sorted by expert for grouped products. Otherwise a product looks up each token's experts."""
    paged_cache: bool = True
    """A step adds to the cache in place. Transformers' own cache is copied whole."""


ENGINES = {
    "vllm": Engine(),
    "sglang": Engine(),
    "tensorrt-llm": Engine(fused_quantization=True),
    "gpt-fast": Engine(continuous_batching=False, dequantization="fused", grouped_experts=False),
    "transformers": Engine(
        continuous_batching=False,
        cuda_graphs=False,
        fused_kernels=False,
        custom_all_reduce=False,
        dequantization="separate",
        paged_cache=False,
    ),
}


def fault_of(layout: ServingLayout, work: Work) -> str:
    """Why this layout cannot serve the model. Empty if it can."""
    tp, ep = layout.tp, layout.ep
    return (
        stage_fault(work, layout.pp)
        or tensor_fault(work, tp, may_copy_keys=True)
        or expert_fault(work, ep)
        or (undivided(ep, "--ep", tp, "--tp {}") if ep < tp else undivided(tp, "--tp", ep, "--ep {}"))
    )
