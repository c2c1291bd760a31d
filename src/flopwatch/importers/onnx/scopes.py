"""Finds the module that a node came from, in what its exporter left behind."""

from __future__ import annotations

import ast
from contextlib import suppress

import onnx

from flopwatch.importers.onnx.nodes import Node
from flopwatch.report import paths

_DEEPEST = 40
_LONGEST_LIST = 20_000


class Scopes:
    def __init__(self) -> None:
        self.classes: dict[str, str] = {}
        """By path, where the file names them."""

    def module_of(self, proto: onnx.NodeProto, node: Node) -> str:
        metadata = {each.key: each.value for each in proto.metadata_props}
        # The exporter that is based on torch.export. Both lists end with the operator itself.
        if scopes := [_tidy(each) for each in _names(metadata.get("pkg.torch.onnx.name_scopes", ""))[:-1]]:
            for path, name in zip(scopes, _names(metadata.get("pkg.torch.onnx.class_hierarchy", "")), strict=False):
                self.classes.setdefault(path, name.rpartition(".")[2])
            return scopes[-1]
        if "/" in proto.name:
            return _from_name(proto.name)
        # An optimizer's new node has no scope, but its weights may have kept their names.
        names = [each.name for value in node.inputs if value for each in value.stored if each.is_initializer]
        return next((owner for name in names if (owner := owner_in(name))), "")


def owner_in(weight: str) -> str:
    """The "fc" of "fc.weight". Empty for a name that an exporter made up."""
    owner, _, last = weight.rpartition(".")
    return "" if "/" in weight or "::" in weight or last[:1].isdigit() else _tidy(owner)


def _from_name(name: str) -> str:
    """The TorchScript exporter writes /layer1/layer1.0/conv1/Conv: a numbered module repeats its container's name."""
    kept: list[str] = []
    for part in filter(None, name.partition(";")[0].split("/")[:-1]):
        if kept and part.startswith(f"{kept[-1]}."):
            kept.pop()
        kept.append(part)
    return _tidy(".".join(kept))


def _tidy(path: str) -> str:
    return paths.without_wrappers(".".join([name for name in path.split(".") if name][:_DEEPEST]))


def _names(text: str) -> list[str]:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return [str(each) for each in ast.literal_eval(text[:_LONGEST_LIST] or "[]")]
    return []
