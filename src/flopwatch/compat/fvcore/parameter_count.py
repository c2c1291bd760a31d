"""Parameters by module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from flopwatch.compat.common.modules import require_module
from flopwatch.compat.fvcore.text import children_by_name, pipe_table, short_number


def parameter_count(model: nn.Module) -> defaultdict[str, int]:
    """Elements by the name of each parameter and each module, and under "" the total. A tied weight counts once."""
    require_module(model)
    counts: defaultdict[str, int] = defaultdict(int)
    for name, parameter in model.named_parameters():
        steps = name.split(".")
        for length in range(len(steps) + 1):
            counts[".".join(steps[:length])] += parameter.numel()
    return counts


def parameter_count_table(model: nn.Module, max_depth: int = 3) -> str:
    """A Markdown table of each module's elements and each parameter's shape, `max_depth` levels deep."""
    counts, shapes = parameter_count(model), parameter_shapes(model)
    children = children_by_name(counts)

    def rows(name: str, depth: int) -> Iterator[tuple[int, list[str]]]:
        size = shapes.get(name) or short_number(counts[name], 1, keeps_zeros=True, largest="G")
        yield depth, [name or "model", size]
        for child in children[name] if depth < max_depth else ():
            yield from rows(child, depth + 1)

    return pipe_table(["name", "#elements or shape"], rows("", 0))


def parameter_shapes(model: nn.Module) -> dict[str, str]:
    return {name: str(tuple(parameter.shape)) for name, parameter in model.named_parameters()}
