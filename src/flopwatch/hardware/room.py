"""How large a peak of live tensors a device holds, after what its driver, context and allocator take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from flopwatch.hardware.gpus import gpu_of
from flopwatch.hardware.lookup import listed_memory
from flopwatch.hardware.precisions import has_dtype
from flopwatch.report.records import Hardware, Verdict
from flopwatch.report.report import Report

# The lowest and highest figures: stas00/ml-engineering for the context, and 19 Megatron runs for the allocator.
CONTEXT_BYTES = (2**29, 2**31)
ALLOCATOR_SHARE = (0.028, 0.093)

# Usable over listed memory, a little under the lowest that the device table has for a card of the kind.
_SHARE_WITH_ECC_IN_GDDR = 0.91
_SHARE_OF_RTX = 0.95
_SHARE_WITH_HBM = 0.98
_GDDR_ARCHITECTURES = ("sm75", "sm86", "sm89", "sm120")

Basis = Literal["reported", "estimated", "given", "listed"]


@dataclass(frozen=True, kw_only=True)
class Room:
    usable_bytes: int
    """What PyTorch can use: the "total capacity" of its out-of-memory messages."""
    basis: Basis
    """Whether the device reported that figure, a rule estimated it, the user gave it, or a TPU's maker lists it."""
    is_gpu: bool
    has_margin: bool = True
    """False for a device of the user's that is too small for a GPU's context, and does not say that it is a GPU."""

    @property
    def fits_up_to(self) -> int:
        """The largest peak that leaves room for the highest figures. Other devices are given a GPU's margin."""
        return self._left_by(CONTEXT_BYTES[1], ALLOCATOR_SHARE[1])

    @property
    def tight_up_to(self) -> int:
        """The largest peak that leaves room for the lowest figures. Only a GPU is known to need any."""
        return self._left_by(CONTEXT_BYTES[0], ALLOCATOR_SHARE[0]) if self.is_gpu else self.usable_bytes

    def verdict(self, peak_bytes: int) -> Verdict:
        if peak_bytes <= self.fits_up_to:
            return "fits"
        return "tight" if peak_bytes <= self.tight_up_to else "does not fit"

    def overhead(self, peak_bytes: int) -> tuple[int, int]:
        """The least and the most that a GPU's context and allocator take beside this peak."""
        low, high = (
            context + int(peak_bytes * share) for context, share in zip(CONTEXT_BYTES, ALLOCATOR_SHARE, strict=True)
        )
        return low, high

    def _left_by(self, context: int, allocator: float) -> int:
        if not self.has_margin:
            return self.usable_bytes
        return max(0, int((self.usable_bytes - context) / (1 + allocator)))


def room_on(hardware: Hardware) -> Room | None:
    """None if the device's memory is not known."""
    if not (memory := hardware.memory_bytes):
        return None
    gpu = gpu_of(hardware)
    if hardware.origin == "given" and memory <= CONTEXT_BYTES[1] and (gpu is None or gpu.is_assumed):
        return Room(usable_bytes=memory, basis="given", is_gpu=False, has_margin=False)
    is_gpu = gpu is not None
    listed = listed_memory(hardware.name) if hardware.origin == "rated" else None
    if listed is None or listed.bytes != memory:  # A device of this machine has reported its own figure.
        return Room(usable_bytes=memory, basis="given" if hardware.origin == "given" else "reported", is_gpu=is_gpu)
    if listed.architecture == "tpu":
        return Room(usable_bytes=memory, basis="listed", is_gpu=False)
    if listed.usable_bytes is not None:
        return Room(usable_bytes=listed.usable_bytes, basis="reported", is_gpu=True)
    share = _usable_share(hardware.name, listed.architecture)
    return Room(usable_bytes=int(memory * share), basis="estimated", is_gpu=True)


def caveats(report: Report) -> tuple[str, ...]:
    """What the report's peak lacks or has in excess, against the same step on its hardware."""
    hardware, memory, run = report.hardware, report.memory, report.run
    if hardware is None or memory is None:
        return ()
    found = []
    kernels = run.dispatched_as or ("a CPU" if run.weight_free or run.device in ("cpu", "meta") else hardware.name)
    is_foreign = gpu_of(hardware) is not None or hardware.architecture == "tpu"
    if kernels != hardware.name and (is_foreign or run.dispatched_as):
        found.append(f"The peak was found with the kernels of {kernels}. Those of this device need other memory.")
    if not has_dtype(hardware, "bfloat16") and any(row.macs and row.dtype == "bfloat16" for row in report.rows):
        found.append(
            "This step multiplies in bfloat16, for which this device has no arithmetic and no fused attention. "
            "Count it in float16, as with --precision 16-mixed."
        )
    if report.uncounted:
        found.append("Some operators are uncounted, and the memory that they use inside is not in the peak.")
    if (state := memory.curve_by_part.get("optimizer_state")) and state[0] < state[-1]:
        found.append("The optimizer made its state in this step. Later steps hold it throughout, and may peak higher.")
    if report.communicated_bytes:
        found.append("The buffers of the communication library, and of DDP, are not in the peak.")
    return tuple(found)


def _usable_share(name: str, architecture: str) -> float:
    if architecture not in _GDDR_ARCHITECTURES:
        return _SHARE_WITH_HBM
    # A data-centre card with GDDR memory comes with error correction on, which takes a sixteenth of it.
    return _SHARE_OF_RTX if "RTX" in name else _SHARE_WITH_ECC_IN_GDDR
