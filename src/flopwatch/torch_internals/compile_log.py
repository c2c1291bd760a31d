"""Reads what dynamo remembers of its graph breaks and recompilations. It keeps these itself, so nothing is patched."""

from __future__ import annotations

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from flopwatch.report.compilation import GraphBreak, Recompilation

_RECORDS = "torch._dynamo.utils"
_TORCH = os.path.dirname(torch.__file__) + os.sep
_WRAPPERS = os.path.join("_dynamo", "external_utils.py")
"""Where the compiler starts for one of torch's own modules, such as a Sequential."""
_RESUMED = re.compile(r"(?:torch_dynamo_resume_in_)+(.+?)(?:_at_\d+)+")
_FAILED_GUARD = re.compile(r"(\d+)/(\d+): *(.*)")
_AT_LIMIT = re.compile("(recompile|cache_size)[ _]limit")
_PLAINER = {
    "generic_jump": "Data-dependent branching",
    "step_unsupported": "Code that the compiler cannot resume after",
    "comprehension_graph_break": "A comprehension that cannot be traced",
}
_NAMED = re.compile(r"`[^`\n]{1,60}`")


def graph_breaks() -> list[GraphBreak]:
    counts: Counter[tuple[str, int]] = Counter()
    reasons: dict[tuple[str, int], str] = {}
    left_eager: dict[tuple[str, int], dict[str, None]] = defaultdict(dict)
    for file, line, reason, function in _breaks_met():
        counts[file, line] += 1
        reasons.setdefault((file, line), _summary(reason))
        if function:
            left_eager[file, line][function] = None
    return [
        GraphBreak(file=at[0], line=at[1], reason=reasons[at], count=count, left_eager=tuple(left_eager[at]))
        for at, count in counts.items()
    ]


def records_functions_given_up() -> bool:
    return torch.__version__ >= "2.9"


def remembered_compilations() -> int | None:
    """How many the compiler keeps in full, once it may have dropped older ones. None until then."""
    kept = _kept("_compilation_metrics", ())
    return len(kept) if len(kept) == getattr(kept, "maxlen", None) else None


def _breaks_met() -> Iterator[tuple[str, int, str, str]]:
    """The file, the line, the reason, and the function that was given up, if one was."""
    for each in _kept("graph_break_reasons", []):
        frames = [frame for frame in each.user_stack if not frame.filename.startswith(_TORCH)] or each.user_stack
        if frames:
            yield frames[-1].filename, frames[-1].lineno or 0, each.reason, ""
    for each in _compilations():
        if each.fail_reason and each.fail_user_frame_filename and each.co_name:
            function = f"{_plain_name(each.co_name)} ({os.path.basename(each.co_filename)}:{each.co_firstlineno})"
            yield each.fail_user_frame_filename, each.fail_user_frame_lineno or 0, each.fail_reason, function


def _summary(reason: str) -> str:
    """Its first line is the kind of break. The second explains, and may name the culprit."""
    kind, _, rest = reason.strip().partition("\n")
    kind = _PLAINER.get(kind.partition(" ")[0], kind)
    named = _NAMED.search(rest.partition("\n")[0].partition("e.g.")[0])
    return f"{kind}: {named[0]}" if named and named[0].strip("`()") not in kind else kind


def failed_guard_counts() -> dict[CodeType, int]:
    """Cheap enough to ask in every step. A function's number grows whenever it is compiled again."""
    return {code: len(reasons) for code, reasons in list(_kept("guard_failures", {}).items())}


def recompilations() -> dict[CodeType, Recompilation]:
    found = {}
    for code, reasons in list(_kept("guard_failures", {}).items()):
        # Each time, every version so far adds its reason, under its own number.
        guards = [match for reason in reasons if (match := _FAILED_GUARD.match(reason))]
        if not guards:
            continue
        newest = max(reversed(guards), key=lambda match: int(match[2]))
        attempts = max(Counter(match[2] for match in guards).values())
        again = [each for each in _compilations() if _is_again(each, frame=newest[1])][-attempts:]
        done = [each for each in again if not _AT_LIMIT.search(each.fail_reason or "")]
        found[code] = Recompilation(
            function="the model" if code.co_filename.endswith(_WRAPPERS) else _plain_name(code.co_name),
            file=code.co_filename,
            line=code.co_firstlineno,
            guard=newest[3].partition("  #")[0].strip(),
            count=attempts - (len(again) - len(done)),
            seconds=sum(each.duration_us or 0 for each in done) / 1e6 if len(again) == attempts else None,
            reached_limit=len(done) < len(again),
        )
    return found


def _is_again(compilation: Any, frame: str) -> bool:
    """A backward graph is compiled later, and has an entry of its own."""
    number, _, version = str(compilation.compile_id).partition("/")
    return number == frame and version != "0" and compilation.is_forward is not False


def _plain_name(name: str) -> str:
    """What follows a graph break is compiled as a function of its own."""
    return f"the rest of {resumed[1]}" if (resumed := _RESUMED.fullmatch(name)) else name


def _compilations() -> list[Any]:
    """Only the last 64 are kept."""
    return list(_kept("_compilation_metrics", ()))


def _kept(name: str, default: Any) -> Any:
    return getattr(sys.modules.get(_RECORDS), name, default)
