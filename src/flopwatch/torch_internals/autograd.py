"""The autograd engine: which node is running, and whether it is recomputing."""

from __future__ import annotations

import gc
import inspect
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch

Node = Any

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
current_backward_pass: Callable[[], int] = torch._C._current_graph_task_id
"""A number for the running call of backward, or NO_BACKWARD."""
NO_BACKWARD = -1
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Each thread numbers the nodes that it makes, in order."""
BACKWARD_ENTRY = ("torch.autograd", "_engine_run_backward")
"""The function that `backward` and `grad` both end in. Its first argument is the roots."""
FUNCTION_ATTRIBUTES = ("torch.autograd.function", "FunctionMeta.__getattribute__")
"""Torch looks a Function's `forward` and `backward` up for each call. `apply` is no use, since models keep aliases."""
without_autograd: Callable[[], AbstractContextManager[Any]] = torch._C._AutoDispatchBelowAutograd  # type: ignore[attr-defined]
"""Composite operators reach a mode whole. Unlike inference mode, it leaves no special tensors in caches."""

_ACCUMULATOR = torch._C._functions.AccumulateGrad
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks  # type: ignore[attr-defined]
has_pack_hook: Callable[[], object] = partial(_saved_tensor_hooks, True)
"""True inside a non-reentrant checkpoint, among other things."""
hook_tables: Callable[[torch.Tensor], tuple[Any, ...]] = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
"""Each is None until its first hook is registered."""
node_number: Callable[[Node], int] = methodcaller("_sequence_nr")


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


def is_ordinary(node: Node) -> bool:
    """Its number is its own, and all its operators are plain backward work."""
    name = node.name()
    return not (is_accumulator(node) or is_compiled_backward(name) or is_recomputing(name, "aten::addmm"))


def is_compiled_backward(node_name: str) -> bool:
    return node_name == "CompiledFunctionBackward"


def extension_node_name() -> str | None:
    """The running node's name, if a C++ extension defines it."""
    node = current_node()
    found = node and re.fullmatch(r"torch::autograd::CppNode<(.*)>", node.name())
    return f"{found[1]}Backward" if found else None


def is_accumulator(node: Node) -> bool:
    """It adds a gradient to the leaf that is its `variable`."""
    return type(node) is _ACCUMULATOR


def identity_of(generator: torch.Generator) -> int:
    """Each call of an operator wraps its generator in a new object."""
    return generator._cdata  # type: ignore[no-any-return,attr-defined]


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
    if tensor._version != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


in_function_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Inside `torch.func.grad`, `vmap` and the like, where tensors are wrappers that die with the transform."""


def in_vmap() -> bool:
    levels = torch._C._functorch.get_interpreter_stack() or ()
    return any(level.key() == torch._C._functorch.TransformType.Vmap for level in levels)


def cut_from_graph(tensor: torch.Tensor) -> None:
    """Make a tensor that a run wrote with grad a leaf again. A view stays in the graph of its base."""
    if tensor._base is None:
        tensor.detach_()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def optimizer_steps_open() -> int:
    """How many calls of `Optimizer.step` this thread is inside. Its hooks are not told when one raises."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    home = vars(sys.modules["torch.optim.optimizer"])
    return sum(frame.f_code.co_name == "wrapper" and frame.f_globals is home for frame in frames)


is_whole_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid  # type: ignore[attr-defined]
"""False in a backward pass that is asked for some gradients only, as by `torch.autograd.grad`."""


def unbatched(tensor: torch.Tensor) -> torch.Tensor:
    """The whole batch, of which `vmap` shows one sample."""
    while torch._C._functorch.is_batchedtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def roots_of_backward(thread: int) -> list[Node]:
    """For a hook: the nodes at which the backward pass began that `thread` is running, or waiting for."""
    frame: Any = sys._getframe() if threading.get_ident() == thread else frames_by_thread().get(thread)
    while frame is not None and frame.f_code.co_name != BACKWARD_ENTRY[1]:
        frame = frame.f_back
    roots = () if frame is None else frame.f_locals[frame.f_code.co_varnames[0]]
    return [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]


def result_shapes(node: Node) -> list[tuple[int, ...]]:
    return [() if each.is_nested_tensor else tuple(each.shape) for each in node._input_metadata]


def frames_by_thread() -> dict[int, Any]:
    """Python 3.11 holds a lock here, on which a garbage collection that starts meanwhile can wait for ever."""
    collects = gc.isenabled()
    try:
        gc.disable()
        return sys._current_frames()
    finally:
        if collects:
            gc.enable()
