"""Copies an exported or fx-traced module's code, with a mark wherever the original module changes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

from flopwatch.report import paths
from flopwatch.torch_internals.marks import InlinedModule, mark

Calls = dict[str, tuple[str, Any]]
"""The module calls around a node: the path and the class of each."""


def marked_forward(module: GraphModule) -> tuple[Callable[..., Any], list[InlinedModule]] | None:
    """A function to call in place of `module.forward`, and the modules of the original."""
    inlined: dict[str, InlinedModule] = {}
    forward = _marked(module, {}, inlined)
    return (forward, list(inlined.values())) if inlined else None


def _marked(module: GraphModule, outer: Calls, inlined: dict[str, InlinedModule]) -> Callable[..., Any]:
    graph = Graph()
    graph.set_codegen(module.graph._codegen)
    copies: dict[Node, Node] = {}
    open_calls = outer
    for node in module.graph.nodes:
        if body := _body_of(module, node):
            # A branch, a loop's body or a no_grad region names its modules from the outermost graph's root.
            marked_body = _marked(body, _calls_around(next(iter(node.users)), outer), inlined)
            copies[node] = graph.call_function(_constant(marked_body))
            continue
        if node.op in ("call_function", "call_method") and node.target is not operator.getitem:
            calls = _calls_around(node, outer)
            for key, (path, kind) in calls.items():
                if path and key not in open_calls:
                    inlined[path] = InlinedModule(path, getattr(kind, "__name__", str(kind).rpartition(".")[2]), [])
                    graph.call_function(mark, (path, True))
            graph.call_function(
                mark, (max((path for path, _ in calls.values()), key=paths.depth_of, default=""), False)
            )
            open_calls = calls
        copies[node] = graph.node_copy(node, copies.__getitem__)
    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(compile(code.src, "<exported graph>", "exec"), namespace)
    return partial(namespace["forward"], module)


def _calls_around(node: Node, outer: Calls) -> Calls:
    return node.meta.get("nn_module_stack") or outer


def _body_of(module: GraphModule, node: Node) -> GraphModule | None:
    """FlexAttention's score and mask graphs are no bodies: the operator reads them."""
    if node.op != "get_attr" or not node.users or any("flex_attention" in str(user.target) for user in node.users):
        return None
    value = getattr(module, str(node.target), None)
    return value if isinstance(value, GraphModule) else None


def _constant(value: Any) -> Callable[[], Any]:
    def constant() -> Any:
        return value

    return constant
