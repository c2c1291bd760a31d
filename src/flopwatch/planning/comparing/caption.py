"""Says what a table's figures mean, so that it can stand alone in a paper."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from flopwatch.planning.comparing.entry import PIPELINE, Entry
from flopwatch.render import units
from flopwatch.version import __version__

_ATTENTION = {
    "dense": "Attention is counted dense: every query-key pair, masked or not.",
    "masked": "Attention counts only the query-key pairs that its mask allows.",
    "": "Dense attention counts every query-key pair, and masked only those that the mask allows.",
}
_MEANINGS = {
    "active_params": "Active parameters are those that one token meets.",
    "matmul_flops": "Matmul FLOPs are 2 x MACs.",
    "model_flops": "Model FLOPs are 2 x the MACs of forward and backward, without recomputation.",
    "flops": "All FLOPs are 2 x MACs plus all other arithmetic, such as norms and activations.",
    "bytes": "Bytes moved are the least memory traffic.",
    "peak_bytes": "Memory is the peak of live tensors, weights included, without the allocator's overhead.",
}
_OF_MACS = {"macs", "matmul_flops", "model_flops", "flops"}
_FIXED = {"batch": "batch {}", "seq": "length {}", "steps": "denoising steps: {}"}


def caption_of(
    entries: Sequence[Entry], columns: Collection[str], shared: Mapping[str, str], given: Mapping[str, object]
) -> str:
    """`shared` has the parts of the convention that hold for all rows, and `given` the axes that have one value."""
    sentences = [_step(shared, given)]
    if _OF_MACS.intersection(columns):
        sentences.append("A MAC is one multiply-add of a matrix product, a convolution or attention.")
    sentences += [_MEANINGS[key] for key in columns if key in _MEANINGS]
    if _OF_MACS.intersection(columns):
        sentences.append(_ATTENTION[shared.get("attention", "")])
    device, hardware = shared.get("device"), shared.get("hardware")
    has_peaks = "peak_bytes" in columns and any(entry.figure("peak_bytes") for entry in entries)
    if has_peaks and device and "seconds" not in columns:
        sentences.append(f"The kernels are those of {'a CPU' if device == 'cpu' else device}.")
    if "seconds" in columns:
        sentences.append(f"Time is the median step, as measured{f' on {device}' if device else ''}.")
    if {"verdict", "least_seconds"}.intersection(columns):
        bound = ", and the least time is a lower bound" if "least_seconds" in columns else ""
        sentences.append(f"The step is held against {hardware or 'the hardware of its row'}{bound}.")
    if derived := sum(entry.like is not None for entry in entries):
        sentences.append(f"The figures of {units.plural(derived, 'row')} come from a formula, checked against counts.")
    gaps = dict.fromkeys(op for entry in entries if entry.basis for op in entry.basis.uncounted)
    sentences.append(
        f"Rows with uncounted calls are too low: they leave out {', '.join(gaps)}." if gaps else "Nothing is uncounted."
    )
    return " ".join([*sentences, f"Counted with flopwatch {__version__}."])


def _step(shared: Mapping[str, str], given: Mapping[str, object]) -> str:
    step = shared.get("step")
    parts = ["One call of the whole pipeline" if step == PIPELINE else f"One {step} step" if step else "One step"]
    if mode := shared.get("mode"):
        parts.append(f"{mode} mode")
    if dtype := shared.get("dtype"):
        parts.append(f"in {dtype}")
    if shapes := shared.get("input"):
        parts.append(f"input {shapes}")
    parts += [words.format(given[axis]) for axis, words in _FIXED.items() if axis in given]
    parts += [f"{axis.removeprefix('set.')}={value}" for axis, value in given.items() if axis.startswith("set.")]
    return f"{', '.join(parts)}." + (f" Recipe: {recipe}." if (recipe := shared.get("recipe")) else "")
