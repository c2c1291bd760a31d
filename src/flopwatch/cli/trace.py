"""Say where the time of a torch.profiler trace went, and count its work. It needs no model and no torch.

A folder or several files are the ranks of one job: each gets a row, and the straggler is named.

examples:
  flopwatch trace trace.json.gz -o report.html
  flopwatch trace trace.json --step 3 --hardware h100-sxm --annotate with_flops.json
  flopwatch trace traces/ -o ranks.html
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial

from flopwatch.cli import say
from flopwatch.cli.flags import Output, add_output_flags, whole_number
from flopwatch.errors import InputError
from flopwatch.files import will_read, will_write
from flopwatch.importers.trace import TraceReader
from flopwatch.importers.trace.file import MAX_EVENT_DEPTH, MAX_GB, MAX_JSON_DEPTH
from flopwatch.importers.trace.folders import Found, find_traces
from flopwatch.importers.trace.ranks import read_ranks, unread_message
from flopwatch.render.ranks import check_format, ranks_sections, save
from flopwatch.report.report import with_notes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "trace", metavar="TRACE.json[.gz]", help="a file that torch.profiler wrote, or a folder of them"
    )
    parser.add_argument("more", nargs="*", metavar="MORE", help="the traces of other ranks")
    parser.add_argument("--step", type=whole_number, metavar="N", help="count ProfilerStep#N alone (default: all)")
    parser.add_argument(
        "--annotate", metavar="OUT.json[.gz]", help="write the trace back with FLOPs and FLOP/s, for Perfetto"
    )
    parser.add_argument(
        "--max-gb",
        type=float,
        default=MAX_GB,
        metavar="GB",
        help=f"the limit on the trace's size after decompression (default: {MAX_GB:g}); "
        f"its JSON may nest {MAX_JSON_DEPTH} levels deep, and its events {MAX_EVENT_DEPTH}",
    )
    add_output_flags(parser)


def run(options: argparse.Namespace) -> int:
    # This looks into files. Once the outputs are named, that would make an earlier output an input.
    found = find_traces([options.trace, *options.more])
    for file in found.files:
        will_read(file, "the trace")
    output = Output.from_options(options)
    if len(found.files) > 1:
        _many(found, options, output)
    else:
        _one(found.files[0], options, output)
    return 0


def _one(file: str, options: argparse.Namespace, output: Output) -> None:
    if options.annotate is not None:
        will_write(options.annotate, "the annotated trace")
    reader = TraceReader(file, options.step, options.max_gb, options.annotate)
    if options.annotate is not None and not (output.strict and reader.report.uncounted):
        reader.write_annotated()
        say(f"Wrote {options.annotate}")
    output.deliver(reader.report)


def _many(found: Found, options: argparse.Namespace, output: Output) -> None:
    if options.annotate is not None:
        raise InputError(
            f"--annotate writes one trace, and here are {len(found.files):,}. Give one alone, such as {found.files[0]}."
        )
    if output.shapes:
        raise InputError("--shapes shows the shapes of modules, which no trace records. Leave it out.")
    for file in output.files:
        check_format(file)
    ranks = read_ranks(found, options.step, options.max_gb)
    reports = list(ranks.reports.values())
    if len(reports) == 1:  # The other files were its copies or cycles, or are damaged.
        output.deliver(with_notes(reports[0], *ranks.notes, *(f"Left out: {why}" for why in ranks.unread.values())))
    else:
        if output.hardware is not None:
            held = {rank: replace(report, hardware=output.hardware) for rank, report in ranks.reports.items()}
            ranks = replace(ranks, reports=held)
        output.deliver_sections(ranks_sections(ranks, top=output.top), partial(save, ranks, top=output.top), reports)
    if ranks.unread:
        raise InputError(unread_message(ranks))
