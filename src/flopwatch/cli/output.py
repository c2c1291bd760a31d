"""The flags that say how a report is shown and where it goes, shared by every command that makes one.

A command calls `add_output_flags(parser)`, then `Output.from_options(options)` before its slow work, and
`output.deliver(report)` after it. It counts with `strict=False`: `deliver` enforces `--strict`.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass, replace

from flopwatch.cli.messages import say
from flopwatch.errors import UncountedError
from flopwatch.report.records import Hardware
from flopwatch.report.report import Report


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument(
        "-o",
        "--output",
        action="append",
        default=[],
        metavar="FILE",
        help="also write the report, as .json, .html, .csv, .md or .hatchet; repeatable",
    )
    group.add_argument("--depth", type=whole_number, metavar="N", help="levels of the module tree to show")
    group.add_argument("--top", type=whole_number, metavar="N", help="rows of each ranking to show")
    group.add_argument(
        "--hardware", metavar="DEVICE", help="hold the work against a device, such as h100-sxm (`flopwatch hardware`)"
    )
    group.add_argument("--strict", action="store_true", help="exit with status 1 if any operator is uncounted")


def whole_number(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, not {text!r}")
    return int(text)


@dataclass(frozen=True)
class Output:
    files: tuple[str, ...]
    depth: int | None
    top: int | None
    hardware: Hardware | None
    strict: bool

    @classmethod
    def from_options(cls, options: argparse.Namespace) -> Output:
        """Refuses an unwritable file or an unknown device, before any slow work is spent."""
        from flopwatch.hardware import resolve
        from flopwatch.render.formats import check_output

        for file in options.output:
            check_output(file)
        hardware = None if options.hardware is None else resolve(options.hardware)
        return cls(tuple(options.output), options.depth, options.top, hardware, options.strict)

    def deliver(self, report: Report) -> None:
        """Write the files and print the report. A report that fails `--strict` is printed, and replaces no file."""
        from flopwatch.render.terminal import print_report

        if self.hardware is not None:
            report = replace(report, hardware=self.hardware)
        # Files come first, so that `| head` cannot cost them.
        written = () if self.strict and report.uncounted else self.files
        for file in written:
            report.save(file)
        limits = {name: value for name, value in (("depth", self.depth), ("top", self.top)) if value is not None}
        print_report(report, **limits)
        for file in written:
            say(f"Wrote {file}")
        self.enforce_strict(report)

    def enforce_strict(self, report: Report) -> None:
        if self.strict and report.uncounted:
            unwritten = " No file was written." if self.files else ""
            raise UncountedError(
                f"--strict: no price for {', '.join(report.uncounted)}. Add one with flopwatch.rule.{unwritten}"
            )
