"""Makes a target of a model that the user brings, with or without example inputs.

That is `file.py:name`, `package.module:name`, or a TorchScript or `torch.export` file. No plain pickle is loaded, on
its own or inside an archive.
"""

from __future__ import annotations

import copy
import importlib
import inspect
import logging
import os
import pickle
import sys
import warnings
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from flopwatch.errors import FlopwatchError, InputError, did_you_mean
from flopwatch.files import will_read
from flopwatch.overriding import overriding
from flopwatch.state.step import split_arguments
from flopwatch.state.walker import Walker
from flopwatch.targets.building import build_own
from flopwatch.targets.failures import summary_of
from flopwatch.targets.hf.inputs import hf_inputs
from flopwatch.targets.notation import unknown_setting
from flopwatch.targets.python_file import run_file
from flopwatch.targets.target import Inputs, Request, Target, given_inputs, map_inputs, resized

_CURE = "Name the model's code (file.py:name), or save it with torch.export.save or torch.jit.save."


def target_from(name: str, model: Callable[..., Any], example: Inputs | None, request: Request) -> Target:
    """The model keeps its train or eval mode. It runs for real, unless it has no weights or the request says not."""

    def make_inputs(request: Request) -> Inputs:
        if example is not None and not request.inputs:
            return resized(map_inputs(example, lambda tensor: _cast(tensor, request.dtype)), request)
        if is_transformers_model(model):
            return hf_inputs(model, request)
        if not request.inputs and _needs_arguments(model):
            raise InputError(f"{name} comes with no inputs. Give their shapes, such as --input 1x3x224x224.")
        return given_inputs(model, request)

    on_meta = isinstance(model, torch.nn.Module) and any(weight.is_meta for weight in model.parameters())
    if on_meta and request.weight_free is False:
        raise InputError(f"{name} is on the meta device, so it cannot run for real. Build it with weights.")
    return Target(model=model, make_inputs=make_inputs, weight_free=on_meta or bool(request.weight_free))


def is_transformers_model(model: object) -> bool:
    return "transformers" in sys.modules and hasattr(model, "main_input_name") and hasattr(model, "config")


def _cast(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    if dtype is None or not tensor.is_floating_point():
        return tensor
    return tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)


def _needs_arguments(model: Callable[..., Any]) -> bool:
    try:
        signature = inspect.signature(getattr(model, "forward", model))
        signature.bind()
    except (TypeError, ValueError):
        return True
    # A wrapper's `*args` hides what it needs.
    return any(one.kind is one.VAR_POSITIONAL for one in signature.parameters.values())


def load_code(place: str, attribute: str, request: Request, hint: str = "") -> Target:
    """`hint` is added to the message if there is no such package."""
    name = f"{place}:{attribute}"
    is_file = place.endswith(".py")
    path = Path(os.path.expanduser(place)).absolute()
    # As under `python file.py`, code finds its neighbours and sees none of flopwatch's arguments.
    # The folders stay on the path, since `forward` may import too.
    for folder in map(str, [Path.cwd(), _import_root(path), path.parent] if is_file else [Path.cwd()]):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    with overriding(vars(sys), argv=sys.argv[:1]):
        package = ".".join(path.parent.relative_to(_import_root(path)).parts)
        # A name of its own, so that a file called random.py or test.py replaces no other module.
        module = run_file(place, package, prefix="flopwatch_target_") if is_file else _import(place, hint)
        found = _look_up(module, place, attribute)
        changes = request.dtype or request.checkpointing or request.lora or request.quantize or request.chunked_loss
        held = set(Walker().walk(found).modules if changes and not is_file else ())
        # A package's function may keep what it builds for its other callers, who need the weights.
        is_unshared = is_file or isinstance(found, type)
        make = partial(_make, found, name, request)
        made = build_own(make) if request.weight_free and is_unshared else make()
    model, example = _split(made, name)
    if isinstance(model, nn.Module) and not held.isdisjoint(model.modules()):
        model = copy.deepcopy(model)  # It was there before, so the caller's own code may hold it too.
    return replace(target_from(name, model, example, request), users_code=True)


def _import_root(path: Path) -> Path:
    """The folder above the package that a file belongs to, or else the file's own."""
    return next((folder for folder in path.parents if not os.path.isfile(folder / "__init__.py")), path.parent)


def _import(place: str, hint: str) -> ModuleType:
    try:
        module = importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise  # The module exists, and an import of its own failed.
        cure = hint or " Install it, or name a file: file.py:name."
        raise InputError(f"Unknown target: there is no library or Python module {place!r}.{cure}") from None
    if file := getattr(module, "__file__", None):
        will_read(file, "the Python file")
    return module


def _look_up(module: ModuleType, place: str, attribute: str) -> Any:
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            own = [name for name, value in vars(module).items() if _may_be_model(name, value, module)]
            listing = f" It defines {', '.join(own[:8])}." if own else ""
            if not attribute:
                raise InputError(f"Name the model in {place}, as in {place}:{own[-1] if own else 'model'}.{listing}")
            raise InputError(f"{place} has no {attribute!r}.{did_you_mean(part, dir(found)) or listing}")
        found = getattr(found, part)
    return found


def _may_be_model(name: str, value: object, module: ModuleType) -> bool:
    defined_here = callable(value) and getattr(value, "__module__", None) == module.__name__
    return not name.startswith("_") and (defined_here or isinstance(value, nn.Module))


def _make(found: Any, name: str, request: Request) -> Any:
    """Call a function or class, with the values of `--set` as its keyword arguments."""
    if isinstance(found, nn.Module | torch.export.ExportedProgram) or not callable(found):
        if request.settings:
            raise InputError(f"--set needs a function or class to pass values to, and {name} is already built.")
        return found
    try:
        parameters = inspect.signature(found).parameters.values()
    except ValueError:
        raise InputError(f"{name} is a built-in. Name a module, or a function that returns one.") from None
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    names = [one.name for one in named]
    if not any(one.kind is one.VAR_KEYWORD for one in parameters):
        for key in request.settings.keys() - names:
            raise unknown_setting(key, name, names)
    if missing := [one.name for one in named if one.default is one.empty and one.name not in request.settings]:
        raise InputError(
            f"{name} needs {', '.join(missing)}. Pass --set {missing[0]}=VALUE, or name a function that builds the "
            "model with no arguments."
        )
    return found(**request.settings)


def _split(made: Any, name: str) -> tuple[Callable[..., Any], Inputs | None]:
    """A model, `(model, args)` or `(model, args, kwargs)`. `args` is read as `flopwatch.count` reads it."""
    model, *given = made if isinstance(made, tuple | list) and len(made) in (2, 3) else [made]
    if isinstance(model, torch.export.ExportedProgram):
        given, model = given or list(model.example_inputs or ()), model.module()
    kwargs = given[1] if len(given) == 2 else {}
    if not callable(model) or isinstance(model, type) or not isinstance(kwargs, Mapping):
        raise InputError(
            f"{name} gives {type(made).__name__}, not a model. "
            "Name a module, or a function that returns one or returns (model, args)."
        )
    if not given:
        return model, None
    args, kwargs = split_arguments(given[0], kwargs)
    return model, Inputs(args=args, kwargs=kwargs)


def load_file(path: str, request: Request) -> Target:
    if request.settings:
        raise InputError(f"--set cannot change {path}, which holds a finished model. Leave it out.")
    will_read(path, "the model file")
    members = _members(path)
    try:
        if any(member.endswith(("archive_format", "serialized_exported_program.json")) for member in members):
            return _load_exported(path, members, request)
        if any(member.endswith("/constants.pkl") for member in members):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*deprecated")  # Nothing that the reader of a file can act on.
                return target_from(path, torch.jit.load(path, map_location="cpu"), None, request)
    except FlopwatchError:
        raise
    except pickle.UnpicklingError:
        raise _holds_objects(path) from None
    except Exception as error:
        raise InputError(
            f"Cannot load {path}: {summary_of(error)}. It is damaged, or needs another PyTorch release or an extension."
        ) from error
    if any(member.endswith("data.pkl") for member in members):
        raise _plain_pickle(path)
    raise InputError(f"{path} is neither a TorchScript nor a .pt2 file. {_CURE}")


def _members(path: str) -> list[str]:
    """The names in a zip archive; none for another kind of file."""
    try:
        with open(path, "rb") as stream:
            start = stream.read(2)
        if start.startswith(pickle.PROTO):
            raise _plain_pickle(path)
        if start != b"PK":
            return []
        with zipfile.ZipFile(path) as archive:
            return [name.lower() for name in archive.namelist()]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except zipfile.BadZipFile:
        raise InputError(f"{path} is damaged or cut short. Copy or save it again.") from None


def _load_exported(path: str, members: list[str], request: Request) -> Target:
    # These two kinds of member do not pass through torch.load, which is restricted below.
    if any("opaque_obj" in member for member in members):
        raise _holds_objects(path)
    if any("data/aotinductor/" in member for member in members):
        raise InputError(f"{path} holds compiled machine code, which flopwatch does not load. {_CURE}")
    # torch.export.load reads parts of an archive with `weights_only=False`, and logs a traceback for a damaged file.
    tensors_only = overriding(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="0")
    with tensors_only, overriding(vars(logging.getLogger("torch.export")), disabled=True), open(path, "rb") as stream:
        program = torch.export.load(stream)
    # Guards are Python source from the file, and would show as a submodule. Shapes are checked without them.
    takes_guards = "check_guards" in inspect.signature(program.module).parameters
    model = program.module(check_guards=False) if takes_guards else program.module()
    example = (
        Inputs(args=program.example_inputs[0], kwargs=program.example_inputs[1]) if program.example_inputs else None
    )
    return target_from(path, model, example, request)


def _plain_pickle(path: str) -> InputError:
    return InputError(f"{path} is a plain pickle, which can run any code, so flopwatch does not load it. {_CURE}")


def _holds_objects(path: str) -> InputError:
    return InputError(
        f"{path} holds pickled Python objects, which can run any code, so flopwatch does not load it. "
        "If you trust it, load it in a function of your own and name that (file.py:name)."
    )
