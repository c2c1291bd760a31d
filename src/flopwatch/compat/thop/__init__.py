"""In place of `thop`. See docs/migrating.md for what differs."""

from flopwatch.compat.thop.jit_profile import JitProfile
from flopwatch.compat.thop.onnx_profile import OnnxProfile
from flopwatch.compat.thop.profile import profile, profile_origin
from flopwatch.compat.thop.utils import clever_format

__all__ = ["JitProfile", "OnnxProfile", "clever_format", "profile", "profile_origin"]
