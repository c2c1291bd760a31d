"""A device's kernels and copies, and what their names tell."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from flopwatch.importers.trace.layout import Args
from flopwatch.report.device_time import COMMUNICATION, COPY, OTHER_COMMUNICATION

_SHOWN_CHARACTERS = 64

# For names in lower case. The first that matches holds.
# Attention and convolution kernels often name the matmul that they are built on.
_KINDS = {
    COMMUNICATION: r"nccl|rccl|cross_device_reduce|multimem_all_reduce",
    "fused elementwise": r"^triton_(poi|for)_",
    "fused reduction": r"^triton_(red|per|spl)_",
    OTHER_COMMUNICATION: r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|msccl|deep_ep|userbuffers|nvshmem",
    "optimizer or foreach": r"multi_tensor_apply|fused_?adam",
    "cache write": r"reshape_and_cache|store_kv|kv_?cache_kernel|concat_and_cache",
    "attention": r"attention|attn|flash|fmha|sdpa|[_:]mha|mla_|batch_?(prefill|decode)",
    "embedding": r"(?<!rotary_)embedding|_embs?_",
    "normalization": r"(layer|rms|batch|group|instance)_?norm|\bbn_(fw|bw)|rowwisemoments|gammabeta",
    "convolution": r"conv(?!ert)|fprop|dgrad|wgrad|bwd_(wei|data)|winograd|scudnn|igemm|im2(d2)?col|col2im",
    "routing": r"routing|moe_align|topk_?(gating_?)?softmax|finalize",
    "matmul": r"gem[mv]|matmul|^cijk_|nvjet|xmma|splitkreduce|marlin|fused_moe|fmoe|(^|_)(b|add)?mm_|^triton_tem_",
    "softmax": r"soft_?max",
    "pooling": r"pool",
    "sort or scan": r"sort|scan|topk|cumsum|unique|runlength",
    "layout": r"transpose|nchwtonhwc|nhwctonchw|catarray|direct_copy|permute|copy_?kernel",
    "indexing": r"index|indices|gather|scatter",
    "quantization": r"quant",
    "reduction": r"reduce|_loss_",
    "elementwise": r"elementwise|pointwise|dropout|rotary|rope|act_and_mul|silu|gelu|relu|fill|tensorop|optensor",
}
_KIND_PATTERNS = {kind: re.compile(pattern) for kind, pattern in _KINDS.items()}

# A trace does not hold PyTorch's settings, but the kernels of cuBLAS, cuDNN and CUTLASS say TF32 in their names.
_TF32 = ("tf32", "s1688")

_RETURN_TYPE = re.compile(r"^(void|(typename )?std::enable_if<.*?>::type) +")
_MANGLED_PART = re.compile(
    r"(?<!DF)(?<!DF\d)(?<!L[a-z])(?<!L[a-z]\d)(?<!L[a-z]\d\d)([1-9]\d{0,2})(?=[A-Za-z]|_[A-Za-z_]{2})"
)
"""The length before a name, and not the value of an integer argument such as Li128E."""
_GENERIC_KERNEL = re.compile(r"elementwise_kernel|reduce_kernel|multi_tensor_apply|[kK]ernel2?$|kentry")
_TEMPLATE_WORD = re.compile(r"\b[A-Za-z_]\w{5,}\b(?!::(?!lambda|\{))")
_SAYS_NOTHING = re.compile(
    r"(Binary|[AB]?Unary)Functor|gpu_kernel|ReduceOp$|func_wrapper|TensorListMetadata|BinaryOpList|TensorIterator|"
    r"anonymous|namespace|operator|lambda|double|unsigned|signed|BFloat16|OffsetCalc|Float8"
)


class KernelName(NamedTuple):
    short: str
    kind: str
    op: str
    """Its name in a row, where it has no operator."""
    is_tf32: bool = False
    is_host_copy: bool = False
    communicates: bool = False


def kernel_name(name: str, is_copy: bool) -> KernelName:
    name = _RETURN_TYPE.sub("", name[:2000]).replace("(anonymous namespace)::", "")
    if is_copy:
        is_host_copy = any(mark in name for mark in ("HtoD", "DtoH", "H2D", "D2H", "dma_request"))
        return KernelName(name[:_SHOWN_CHARACTERS], COPY, f"kernel::{_shortened(name)}", False, is_host_copy)
    short = _shortened(_demangled(name) if name.startswith("_Z") else name)
    lower = name.lower()
    # Template arguments and parameters name all sorts of things, so they count only where the rest says nothing.
    kind = COMMUNICATION if _KIND_PATTERNS[COMMUNICATION].search(lower) else _kind(short.lower()) or _kind(lower)
    namespace = "triton" if short.startswith("triton_") else "kernel"
    is_tf32, communicates = any(mark in lower for mark in _TF32), kind in (COMMUNICATION, OTHER_COMMUNICATION)
    return KernelName(short, kind or "other", f"{namespace}::{short}", is_tf32, communicates=communicates)


@lru_cache(maxsize=1024)
def _kind(name: str) -> str:
    return next((kind for kind, pattern in _KIND_PATTERNS.items() if pattern.search(name)), "")


def _shortened(name: str) -> str:
    """Without its parameters. One that serves many operators keeps the template argument that tells them apart."""
    short = re.split(r"[<(]", name)[0].strip().removeprefix("at::native::") or name
    if _GENERIC_KERNEL.search(short):
        words = (word[0] for word in _TEMPLATE_WORD.finditer(name.partition("<")[2].partition(">(")[0]))
        short += next((f"<{word}>" for word in words if not _SAYS_NOTHING.match(word)), "")
    is_long = len(short) > _SHOWN_CHARACTERS and not short.startswith("triton_")  # A rule may name the latter.
    return f"{short[:_SHOWN_CHARACTERS]}..." if is_long else short


def _demangled(name: str) -> str:
    """Enough of it to be read: the function, then the names among its template's arguments."""
    function: list[str] = []
    arguments: list[str] = []
    end = 0
    while part := _MANGLED_PART.search(name, end):
        is_function = not arguments and (not function or part.start() == end)
        end = part.end() + int(part[1])
        (function if is_function else arguments).append(name[part.end() : end])
    listed = ", ".join(word for word in arguments if word not in function)
    return f"{'::'.join(function)}<{listed}>" if function else name


class Launch(Struct, gc=False):
    """The call of the device's runtime that queued some kernels."""

    start: int
    end: int
    thread: object
    is_replay: bool


class Kernel(Struct, gc=False, eq=False):
    """A kernel or a copy. Times are in nanoseconds."""

    name: KernelName
    start: int
    end: int
    stream: tuple[object, object]
    """The device, and the stream on it."""
    external_id: object
    correlation: object
    copied_bytes: int = 0
    collective: Args | None = None
    """Its arguments, if they describe one."""
    launch: Launch | None = None
    issued: int | None = None
    """When the host queued it. None if that was before the recording began."""
    is_priced: bool = False

    @property
    def is_replayed(self) -> bool:
        return self.launch is not None and self.launch.is_replay
