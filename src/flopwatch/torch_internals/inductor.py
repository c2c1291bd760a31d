"""The Python wrappers that Inductor generates, and copies of them that tell of each kernel that they launch.

A wrapper is a function that allocates buffers and launches kernels. Its source is on disk whether it was compiled in
this process or came from a cache, so nothing has to be compiled again.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

_CODE_CACHE = "torch._inductor.codecache"
_GENERATED = "torch._inductor.runtime.compile_tasks."
_LIBRARY_CALL = re.compile(r"(?:extern_kernels|aten|inductor_ops|_quantized|torch\.ops\.\w+)\.(\w+)(?:\.\w+)?")
_BUFFER = re.compile(r"(?:\w+_)?buf(\d+)")
_SITE = "flopwatch site "


class Site(NamedTuple):
    """A line of a wrapper that launches something."""

    name: str
    """A generated kernel's, which lists the operators that it fuses, or a library call's, such as "addmm"."""
    is_generated: bool
    buffers: tuple[int, ...]
    """The numbers of those that it fills. Inductor numbers them in the graph's order, before it reorders kernels."""
    is_first: bool
    """Whether a run of a graph begins with it."""


Launcher = Callable[..., Any]
"""It gets the site, what to call, and the arguments, and returns the result."""

_copies: WeakKeyDictionary[ModuleType, dict[CodeType, CodeType]] = WeakKeyDictionary()


def has_wrappers() -> bool:
    return bool(_wrapper_modules())


@contextmanager
def launching_through(launcher: Launcher) -> Iterator[None]:
    """For the block, each wrapper that is loaded runs as its copy. Whoever holds the function need not know."""
    with ExitStack() as undo:
        for module in _wrapper_modules():
            if module not in _copies:
                _copies[module] = _telling_copies(module)
            for function in _functions_of(module):
                if (copy := _copies[module].get(function.__code__)) is not None:
                    undo.callback(setattr, function, "__code__", function.__code__)
                    constants = (_Relay(launcher, each) if isinstance(each, Site) else each for each in copy.co_consts)
                    function.__code__ = copy.replace(co_consts=tuple(constants))
        yield


class _Relay:
    """A constant of a copy. A global name would be gone under a thread that is still inside when the block ends."""

    def __init__(self, launcher: Launcher, site: Site) -> None:
        self._launcher, self._site = launcher, site

    def launch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._launcher(self._site, function, *args, **kwargs)


def _wrapper_modules() -> list[ModuleType]:
    """Clearing Inductor's cache empties its list, and `sys.modules` has only the last of equal wrappers."""
    if (cache := getattr(sys.modules.get(_CODE_CACHE), "PyCodeCache", None)) is None:
        return []
    named = (module for name, module in list(sys.modules.items()) if name.startswith(_GENERATED))
    return [module for module in dict.fromkeys((*getattr(cache, "modules", ()), *named)) if hasattr(module, "call")]


def _functions_of(module: ModuleType) -> list[FunctionType]:
    owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
    values = (value for owner in owners for value in vars(owner).values())
    return [value for value in values if inspect.isfunction(value) and value.__globals__ is vars(module)]


def _telling_copies(module: ModuleType) -> dict[CodeType, CodeType]:
    """By the original code. A file that has changed since it was loaded gives code that equals no function's."""
    try:
        file = str(module.__file__)
        source = Path(file).read_text(encoding="utf-8")
        tree = ast.parse(source, file)
        rewriter = _Rewriter(tree)
        originals, copies = (compile(each, file, "exec", dont_inherit=True) for each in (source, rewriter.visit(tree)))
    except (AttributeError, OSError, SyntaxError, ValueError, RecursionError):
        return {}
    found = {}
    for original, copy in zip(_code_within(originals), _code_within(copies), strict=False):
        constants = tuple(rewriter.sites.get(each, each) if type(each) is str else each for each in copy.co_consts)
        if any(isinstance(each, Site) for each in constants):
            found[original] = copy.replace(co_consts=constants)
    return found


def _code_within(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _code_within(each)


class _Rewriter(ast.NodeTransformer):
    """Turns `kernel(x)` into `"site".launch(kernel, x)`. The string is later replaced among the code's constants."""

    def __init__(self, tree: ast.Module) -> None:
        self.sites: dict[str, Site] = {}
        self._kernels = {
            ast.unparse(each.targets[0])
            for each in tree.body
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call)
            if ast.unparse(each.value.func).startswith("async_compile.")
        }
        self._filled: set[int] = set()
        self._is_first = True

    def visit_Module(self, node: ast.Module) -> ast.AST:
        for each in node.body:
            if isinstance(each, ast.FunctionDef | ast.ClassDef):
                self.visit(each)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self._filled, self._is_first = set(), True
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(node.value, ast.Subscript) or isinstance(node.targets[0], ast.Tuple):  # Results, or arguments.
            self._filled |= _buffers_in(node.targets[0])
        return self._statement(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return self._statement(node)

    def _statement(self, node: ast.Assign | ast.Expr) -> ast.AST:
        call = node.value
        if not isinstance(call, ast.Call):
            return node
        callee = ast.unparse(call.func)
        kernel, library = callee.removesuffix(".run"), _LIBRARY_CALL.fullmatch(callee)
        if kernel not in self._kernels and not library:
            return node
        named = _buffers_in(node)
        # One that names no new buffer writes to an old one, some time after the newest of them.
        buffers = sorted(named - self._filled) or [max(named or self._filled, default=0)]
        key = f"{_SITE}{len(self.sites)}"
        self.sites[key] = Site(library[1] if library else kernel, not library, tuple(buffers), self._is_first)
        self._filled |= named
        self._is_first = False
        call.args.insert(0, call.func)
        call.func = ast.Attribute(ast.Constant(key), "launch", ast.Load())
        ast.fix_missing_locations(call)
        return node


def _buffers_in(node: ast.AST) -> set[int]:
    names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return {int(match[1]) for name in names if (match := _BUFFER.fullmatch(name))}
