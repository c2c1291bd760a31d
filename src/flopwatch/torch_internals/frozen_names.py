"""Recovers module paths from what freezing leaves in a TorchScript graph."""

from __future__ import annotations

import re
from typing import Any

Names = tuple[str, ...]


def hierarchy_of(node: Any) -> list[tuple[str, str]]:
    """The name and class of each module call around a node. It lacks containers such as ModuleList."""
    levels = re.findall(r"([^.()]+)\(([^()]*)\)", node.getModuleHierarchy())
    return [(name, kind) for name, kind in levels if name not in ("SELF", "UNKNOWN_INSTANCE")]


class FrozenNames:
    """A weight's constant is named by its full path, which supplies the containers that the hierarchy lacks."""

    def __init__(self, nodes: list[Any]) -> None:
        self._full: dict[Names, Names] = {}
        for node in reversed(nodes):
            self._learn(node)

    def path_of(self, node: Any) -> str:
        """Ask in the graph's order: two lists' entries can have the same hierarchy, and the latest wins."""
        if scope := node.scopeName():  # Tracing records full paths.
            return str(scope.rpartition("/")[2].removeprefix("__module").removeprefix("."))
        names = self._learn(node)
        known = next((size for size in range(len(names), 0, -1) if names[:size] in self._full), 0)
        return ".".join((*self._full.get(names[:known], ()), *names[known:]))

    def _learn(self, node: Any) -> Names:
        names = tuple(name for name, _ in hierarchy_of(node))
        for value in node.inputs():
            if value.node().kind() == "prim::Constant" and value.debugName().startswith("self."):
                self._match(names, tuple(value.debugName().split(".")[1:-1]))
                break
        return names

    def _match(self, names: Names, full: Names) -> None:
        found = {}
        end = len(full)
        for size in range(len(names), 0, -1):
            while end and full[end - 1] != names[size - 1]:
                end -= 1
            if not end:
                return  # Freezing merges equal constants, so this weight is named after another module.
            found[names[:size]] = full[:end]
            end -= 1
        self._full.update(found)
