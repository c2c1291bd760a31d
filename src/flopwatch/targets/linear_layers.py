"""Finds a model's linear layers, and tells which of them are heads and which are never called."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from flopwatch.errors import InputError
from flopwatch.state.walker import tensors_of
from flopwatch.targets.checkpointing import repeated_blocks
from flopwatch.targets.target import Request, Target
from flopwatch.targets.user_models import is_transformers_model
from flopwatch.torch_internals.graphs import GRAPH_MODULES
from flopwatch.weight_free.run import WeightFree


class Layers(NamedTuple):
    """Each is a list of paths."""

    body: list[str]
    heads: list[str]
    bypassed: list[str]
    """Their parent reads the weight and never calls them, so a layer put in their place would not run."""


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight has a row for each input."""
    return any(kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.") for kind in type(module).mro())


def find_layers(target: Target, request: Request) -> Layers:
    model = target.model
    if not isinstance(model, nn.Module) or isinstance(model, GRAPH_MODULES):
        raise InputError(
            "--lora and --quantize replace layers, which a function, a TorchScript file or an exported graph does not "
            "allow. Name the code of an nn.Module (file.py:name)."
        )
    if any(map(is_lazy, model.parameters())):
        raise InputError("--lora and --quantize need the sizes of the lazy layers. Call the model once beforehand.")
    linear = {module: path for path, module in model.named_modules() if path and is_linear(module)}
    bypassed: set[nn.Module] = {each.out_proj for each in model.modules() if isinstance(each, nn.MultiheadAttention)}
    declared = model.get_output_embeddings() if is_transformers_model(model) else None  # type: ignore[operator]
    # State-space layers, which have an A_log, hand weights straight to their scan, so a call has to show which.
    if (declared is not None and not any(hasattr(each, "A_log") for each in model.modules())) or not linear:
        heads = {declared}
    else:
        try:
            last, called = _follow_a_call(model, target, request)
            ran = {path for path, module in model.named_modules() if module in called}
            bypassed |= {each for each, path in linear.items() if each not in called and _parent(path) in ran}
        except Exception:  # The count itself will say why, or run the model for real.
            last = set([each for each in model.modules() if _has_weights(each)][-1:])
        in_blocks = {each for block in repeated_blocks(model) for each in block.modules()}
        heads = last - in_blocks if declared is None else {declared}
    return Layers(
        body=[path for each, path in linear.items() if each not in heads and each not in bypassed],
        heads=[path for each, path in linear.items() if each in heads],
        bypassed=[path for each, path in linear.items() if each in bypassed and each not in heads],
    )


def keep_layers_called(model: nn.Module) -> None:
    """In inference, torch's encoder hands the weights of its layers to one fused kernel, unless told that it cannot."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False


def listed(names: list[str]) -> str:
    return names[0] + (f" and {len(names) - 1:,} more" if names[1:] else "")


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _has_weights(module: nn.Module) -> bool:
    return any(True for _ in module.parameters(recurse=False))


def _follow_a_call(model: nn.Module, target: Target, request: Request) -> tuple[set[Any], set[nn.Module]]:
    """The layers whose results reach the output and no other layer with weights, and all the modules that ran."""
    inputs = target.make_inputs(replace(request, weight_free=True, steps=2 if target.count_steps else None))
    called: set[nn.Module] = set()
    makers: dict[Any, nn.Module] = {}
    feeding: set[nn.Module] = set()

    def mark(module: nn.Module, args: Any, output: Any) -> Any:
        called.add(module)
        if not _has_weights(module) or any(True for _ in module.children()):
            return None
        feeding.update(_makers_of(tensors_of(args), makers))
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return None
        # A graph of its own, which frozen weights would not give it.
        output = output.detach().requires_grad_().clone()
        makers[output.grad_fn] = module
        return output

    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(module.register_forward_hook(mark))
        with WeightFree(model) as run, torch.enable_grad():
            args, kwargs = run.adopt((inputs.args, dict(inputs.kwargs)))
            last = _makers_of(tensors_of(model(*args, **kwargs), in_objects=True), makers)
            makers.clear()
    return last - feeding, called


def _makers_of(tensors: Iterable[torch.Tensor], makers: dict[Any, nn.Module]) -> set[nn.Module]:
    seen, waiting = set(), [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {makers[node] for node in seen if node in makers}
