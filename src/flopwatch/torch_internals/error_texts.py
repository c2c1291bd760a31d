"""Tells torch's errors apart where only their wording does. It imports no torch.

Any release may reword a message, so tests/test_error_texts.py provokes each one.
"""

from __future__ import annotations

import re

_READS_META_VALUES = re.compile(r"cannot be called on meta tensors|copy out of meta tensor|meta_nonzero")
# Not a hub id or a path, such as meta-llama/Llama-3.
_META_DEVICE = re.compile(r"\bmeta\b(?![-/])")
_MISFIT = re.compile(
    r"shape|\bsizes?\b|\bdim(ension)?s?\b|channel|dtype|scalar type|\btype\b.* same|index out of range|out of bounds"
    r"|values to unpack|\d-?D\b|same reduction|per channel|argument.* for operator|Expected input|Guard failed"
    r"|forward\(\) (missing|takes|got|is missing|expected)|(positional|keyword) argument|flatten user input|\bheads\b",
    re.IGNORECASE,
)


def reads_meta_values(error: BaseException) -> bool:
    """Code asked for the values of a tensor on the meta device."""
    return bool(_READS_META_VALUES.search(str(error)))


def kernel_needs_values(error: BaseException) -> bool:
    """An operator has no kernel that works from shapes alone."""
    return any(words in str(error) for words in ("on meta tensors", "fake impl", "data-dependent"))


def lacks_cuda(error: BaseException) -> bool:
    """Code asked for a GPU, and there is none, no driver, or no CUDA in this build."""
    texts = ("Found no NVIDIA driver", "not compiled with CUDA", "No CUDA GPUs are available", "No HIP GPUs")
    return isinstance(error, RuntimeError | AssertionError) and any(words in str(error) for words in texts)


def names_meta_device(error: BaseException) -> bool:
    return bool(_META_DEVICE.search(str(error)))


def lacks_sparse_meta_kernel(error: BaseException) -> str:
    """The operator that has none; empty for any other error."""
    found = re.match(r"Could not run '(\S+)' with arguments from the 'Sparse\w*Meta' backend", str(error))
    return found[1] if found else ""


def refuses_weights(error: BaseException) -> bool:
    """An optimizer has no update for sparse or dense gradients, or for complex parameters."""
    return bool(re.search(r"(does not support|not compatible with) (sparse|dense|complex)|^add\(sparse, ", str(error)))


def may_concern_meta(error: BaseException) -> bool:
    """Looser than `names_meta_device`, for where a wrong guess costs only a second try."""
    return "meta" in str(error).lower()


def is_invalid_gradient(error: BaseException) -> bool:
    """A gradient does not fit its tensor, as a meta one does not fit a real weight."""
    return "invalid gradient" in str(error)


def needs_grad_enabled(error: BaseException) -> bool:
    """Code differentiated a tensor that has no graph."""
    return "require grad" in str(error)


def batch_norm_needs_more_samples(error: BaseException) -> bool:
    return "more than 1 value per channel" in str(error)


def is_out_of_memory(error: BaseException) -> bool:
    """On any device. The CPU's allocator raises a plain RuntimeError."""
    is_torchs = any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__)
    return is_torchs or isinstance(error, MemoryError) or "can't allocate memory" in str(error)


def is_cuda_out_of_memory(error: BaseException) -> bool:
    return "CUDA out of memory" in str(error)


def torchscript_lost_message(error: BaseException) -> bool:
    """TorchScript drops the message of an error that passed through a dispatch mode."""
    return str(error).rstrip().endswith("RuntimeError:")


def plain_message(error: BaseException) -> str:
    """The message on one line, without the traceback that TorchScript puts first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1].removeprefix("RuntimeError: ") if lines and "TorchScript" in lines[0] else " ".join(lines)


def describes_misfit(message: str) -> bool:
    """The message refuses a shape, a dtype or an argument."""
    return bool(_MISFIT.search(message))
