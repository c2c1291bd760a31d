"""Matches the layers that a `quantization_config` names, which may be those of an older Transformers."""

from __future__ import annotations

import re
from collections.abc import Iterable

from flopwatch.targets.quantization.plan import Matrix

_BEFORE_FUSION = {
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "w2"),
}


class LayerNames:
    """A name is a stretch of a path, in which `*` is anything, or else "re:" and a regular expression."""

    def __init__(self, names: Iterable[str]) -> None:
        self._plain: set[tuple[str, ...]] = set()
        self._patterns: list[re.Pattern[str]] = []
        for name in names:
            if name.startswith("re:"):
                self._patterns.append(re.compile(name.removeprefix("re:")))
            elif "*" in name:
                loose = ".*".join(map(re.escape, name.split("*"))).replace(r"\..*", ".*")
                self._patterns.append(re.compile(rf"(.*\.)?{loose}(\.|$)"))
            else:
                self._plain.add(_steps(name))

    def __contains__(self, matrix: Matrix) -> bool:
        for path in _spellings(matrix):
            steps = _steps(path)
            stretches = (steps[start:end] for end in range(len(steps) + 1) for start in range(end))
            if not self._plain.isdisjoint(stretches) or any(pattern.match(path) for pattern in self._patterns):
                return True
        return False


def _steps(path: str) -> tuple[str, ...]:
    """Releases differ in where "model" stands in a path."""
    return tuple(step for step in path.removesuffix(".weight").split(".") if step != "model")


def _spellings(matrix: Matrix) -> set[str]:
    paths = {matrix.path}
    if matrix.kind == "experts":
        paths |= {
            f"{matrix.path}.{name}"
            for name in (matrix.name, *(f"0.{old}" for old in _BEFORE_FUSION.get(matrix.name, ())))
        }
        paths |= {path.replace(".mlp.", ".block_sparse_moe.") for path in paths}
    # The towers of a model with several have moved under "model", and the text model's own "model" has gone.
    for old in ("language_model.model.", "model."):
        paths |= {path.replace("model.language_model.", old) for path in paths}
    return paths | {path.removeprefix("model.") for path in paths}
