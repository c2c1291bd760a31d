"""The `flopwatch` command.

Each command is one file in this package, named after it, with a docstring (its `--help` text) and two functions:

    def add_arguments(parser: argparse.ArgumentParser) -> None
    def run(options: argparse.Namespace) -> int      # the exit status

Only the chosen command's file is imported. It imports torch inside `run`, so that its `--help` is quick. It raises
InputError for bad input, and `main` turns that into a message and a status. `flags.py` has the shared flags.
Results go to standard output inside `printing`, so that they can be piped, and messages to standard error.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, NoReturn, TextIO

from flopwatch.errors import FlopwatchError, InputError, UncountedWarning, did_you_mean
from flopwatch.files import protecting_inputs
from flopwatch.render.document import Section, printable
from flopwatch.version import __version__

COMMANDS = {
    "count": "Count a model's FLOPs, parameters, bytes and memory",
    "compare": "Put models, reports or sizes side by side in one table",
    "fit": "Find the ways of training that fit a device, and their batch",
    "plan": "Forecast layouts, memory and speed on a cluster of GPUs",
    "profile": "Count a model and time it",
    "run": "Profile one step of an unchanged script",
    "show": "Print a saved report, or convert it",
    "diff": "Compare two reports or traces, or hold one to a budget",
    "trace": "Report on a torch.profiler trace, or on many ranks'",
    "bench": "Benchmark an operator's implementations",
    "hardware": "Show this machine's peaks, and the known devices",
}

FAILED, BAD_INPUT = 1, 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if sys.stderr is None:  # Python's way to say that it is closed.
        with open(os.devnull, "w") as nowhere, redirect_stderr(nowhere):
            return main(argv)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except _HelpPrinted:
        return 0
    except FlopwatchError as error:
        say(f"flopwatch: {error}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _abandon(sys.stdout)
        return PIPE_CLOSED


def _abandon(stream: TextIO) -> None:
    """Python flushes the stream again as it exits, and would complain."""
    with suppress(OSError, ValueError, AttributeError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        _explain(arguments)
    if odd := next((word for word in arguments if "\0" in word), None):  # Only a caller in Python can pass one.
        raise InputError(f"The argument {odd!r:.200} has a NUL character. Remove it.")
    name = arguments[0]
    command = importlib.import_module(f"flopwatch.cli.{name}")
    parser = _Parser(f"flopwatch {name}", command.__doc__)
    command.add_arguments(parser)
    if parser.get_default("extra_args") is None:
        options = parser.parse_args(arguments[1:])
    else:  # The command hands unknown flags on to the user's code.
        options, leftovers = parser.parse_known_args(arguments[1:])
        options.extra_args = leftovers
    # A script under `flopwatch run` keeps its own output, warnings included.
    shortened = UncountedWarning if name == "run" else Warning
    with _one_line_warnings(shortened), protecting_inputs(names_outputs_late=name == "bench"):
        status: int = command.run(options)
    return status


def _explain(arguments: list[str]) -> NoReturn:
    """Answer a command line that names no command: the help, the version or an error."""
    if arguments and not arguments[0].startswith("-"):
        hint = did_you_mean(arguments[0], COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
        raise InputError(f"There is no command {arguments[0]!r}.{hint}")
    listing = "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items())
    parser = _Parser("flopwatch", f"What a PyTorch model costs, and where the cost sits.\n\ncommands:\n{listing}")
    parser.usage = "flopwatch COMMAND ..."
    parser.epilog = "Try `flopwatch count example:gpt`. Each command has its own --help."
    parser.add_argument("--version", action="version", version=f"flopwatch {__version__}")
    parser.parse_args(arguments[:1])
    raise InputError(f"Give a command: {', '.join(COMMANDS)}. Try `flopwatch count example:gpt`.")


class _HelpPrinted(Exception):
    """--help or --version has been answered."""


class _Parser(argparse.ArgumentParser):
    """Raises where argparse would exit, so that all bad input takes one way out."""

    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(
            prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = did_you_mean(unknown[0].partition("=")[0], self._option_string_actions) if unknown else ""
        raise InputError(f"{message.rstrip('.')}.{hint or f' See `{self.prog} --help`.'}")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise _HelpPrinted

    def _print_message(self, message: str, file: Any = None) -> None:
        with printing():
            sys.stdout.write(message)


@contextmanager
def _one_line_warnings(kind: type[Warning]) -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, kind):
            say(f"flopwatch: warning: {' '.join(str(message).split())}")
        else:
            usual(message, category, *where, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show
        warnings.simplefilter("default", UncountedWarning)
        if kind is Warning:  # torch says this when it is imported without NumPy, which no command needs.
            warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        yield


def say(text: str) -> None:
    """Print a message. Control characters, which may come from a file or a model, are shown rather than obeyed."""
    try:
        print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)
    except (OSError, ValueError):  # There is nowhere left to say so, and the status still tells.
        _abandon(sys.stderr)


@contextmanager
def printing() -> Iterator[None]:
    """Spans writes to standard output, and nothing else, so that an OSError is known to be about that."""
    if sys.stdout is None or getattr(sys.stdout, "closed", False):
        raise InputError("Cannot print the result: standard output is closed. To drop it, send it to /dev/null.")
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        _abandon(sys.stdout)
        raise InputError(f"Cannot write to standard output: {error.strerror or error}. Send it elsewhere.") from None


def show_sections(sections: Sequence[Section]) -> None:
    from flopwatch.render.terminal import print_sections  # Late, so that --help is quick.

    with printing():
        print_sections(sections)


@contextmanager
def working(task: str) -> Iterator[None]:
    """Tells someone at a terminal what has begun, and keeps what the model prints out of the results."""
    if sys.stderr.isatty():
        say(f"{task} ...")
    with redirect_stdout(sys.stderr):
        yield
