"""The autograd engine: which node is running, and whether it is recomputing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch

Node = Any

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
"""A number for the running call of backward, or NO_BACKWARD."""
NO_BACKWARD = -1
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Each thread numbers the nodes that it makes, in order."""

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]


def node_number(node: Node) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def nodes_behind(roots: Iterable[Any]) -> set[Node]:
    """The autograd graph behind some tensors or gradient edges."""
    starts = (root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots)
    pending = [node for node in starts if node is not None]
    nodes = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in nodes:
                nodes.add(node)
                pending.append(node)
    return nodes


def is_recomputing(node_name: str, op: str) -> bool:
    """A reentrant checkpoint, or the gates that a oneDNN LSTM computes again in a backward with create_graph."""
    return node_name == "CheckpointFunctionBackward" or (node_name == "MkldnnRnnLayerBackward0" and op == "aten::addmm")


def is_compiled_backward(node_name: str) -> bool:
    return node_name == "CompiledFunctionBackward"


def is_accumulation(node_name: str) -> bool:
    return node_name == "torch::autograd::AccumulateGrad"


def checkpoint_region() -> tuple[object, bool] | None:
    """The non-reentrant checkpoint that is running, and whether this is its second run."""
    hooks = _saved_tensor_hooks(True)
    if hooks is None:
        return None
    name = getattr(hooks[0], "__qualname__", "")
    if name.startswith("_checkpoint_hook"):
        return _closed_over(hooks[0], "frame"), False
    if name.startswith("_recomputation_hook"):
        return _closed_over(inspect.unwrap(hooks[0]), "target_frame_ref")(), True
    return None


def _closed_over(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def version_of(tensor: torch.Tensor) -> int | None:
    """How often a tensor was written in place. Inference tensors do not keep track."""
    return None if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    """Keeps a backward that the user has pending valid, once the tensor's values are back."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def in_function_transform() -> bool:
    """Inside `torch.func.grad`, `vmap` and the like, where tensors are wrappers that die with the transform."""
    return bool(torch._C._are_functorch_transforms_active())


def in_vmap() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in levels)


def cut_from_graph(tensor: torch.Tensor) -> None:
    """Make a tensor that a run wrote with grad, or marked as needing it, a plain leaf again."""
    if tensor.is_leaf:
        tensor.requires_grad_(False)
    elif tensor._base is None:
        tensor.detach_()


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None
