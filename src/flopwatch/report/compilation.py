"""What torch.compile made of a step: its kernels, and where it broke a graph or compiled again."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class CompiledKernel:
    """The launches of one generated kernel or library call. Kernels that fuse the same operators are one."""

    name: str
    calls: int = 1
    seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class GraphBreak:
    """A line that the compiler could not trace."""

    file: str
    line: int
    reason: str
    modules: tuple[str, ...] = ()
    """Those that ran this code in the step."""
    count: int = 1
    """How often the compiler met it: once for each caller that it traced, in each compilation."""
    left_eager: tuple[str, ...] = ()
    """The functions that it gave up on because of this line, as it does in a loop."""


@dataclass(frozen=True, kw_only=True)
class Recompilation:
    """A function that was compiled more than once."""

    function: str
    file: str
    line: int
    guard: str
    """The check that failed last."""
    modules: tuple[str, ...] = ()
    count: int = 1
    """The compilations after the first."""
    seconds: float | None = None
    """What those took. None where the compiler no longer remembers them all."""
    reached_limit: bool = False
    """The compiler has stopped, so calls that fit none of its versions run eagerly."""
    last_step: int | None = None
    """The script's step in which it last happened. None outside `flopwatch run`."""


@dataclass(frozen=True, kw_only=True)
class Compilation:
    """Graph breaks and recompilations are those since the process began, or since `torch.compiler.reset()`."""

    kernels: tuple[CompiledKernel, ...] = ()
    """The longest first. Their times are part of the rows'."""
    graph_breaks: tuple[GraphBreak, ...] = ()
    recompilations: tuple[Recompilation, ...] = ()
