import io
import re
from dataclasses import replace

import pytest
from rich.cells import cell_len

from flopwatch.advice.ranking import advise
from flopwatch.errors import InputError
from flopwatch.render.document import Section, Table
from flopwatch.render.sections import report_sections
from flopwatch.render.terminal import Layout, print_sections, text_of
from flopwatch.report.records import OVERHEAD, ModuleRecord, Row, Timing
from flopwatch.report.report import Report
from tests.render.reports import AWKWARD_NAMES, everything, flat, stack


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def printed(report, file=None, **limits):
    file = file or io.StringIO()
    print_sections(report_sections(report, **limits), file)
    return file.getvalue()


def cells(text, start):
    """The cells of the first line that begins so."""
    return next(re.split(r" {2,}", line.strip()) for line in text.splitlines() if line.strip().startswith(start))


def test_sections_come_in_order_of_importance():
    text = str(everything())
    headings = ["Net", "Totals", "Uncounted", "Measured time", "Where time is lost", "Peak memory:", "Modules"]
    headings += ["Top modules", "Top operators", "Collectives"]

    starts = [re.search(f"^{heading}.* -+$", text, re.MULTILINE).start() for heading in headings]

    assert starts == sorted(starts)


def test_a_plain_count_has_no_sections_for_what_was_not_measured():
    assert not re.search("time|Peak|Collectives|KV cache|Active|Trainable", str(stack()), re.IGNORECASE)


def test_the_header_says_what_ran():
    text = str(everything())

    assert cells(text, "Inputs")[1] == "2x8 int64"
    assert cells(text, "Run")[1].startswith("train mode, weight-free")
    assert cells(text, "Attention")[1].startswith("masked")
    assert cells(text, "Note")[1] == "Routing is taken to be balanced."


def test_totals_are_given_with_units_and_to_the_last_digit():
    text = str(everything())

    assert cells(text, "MACs")[1:3] == ["31.0 GMACs", "31,000,000,000"]
    assert cells(text, "All FLOPs")[1:3] == ["62.0 GFLOPs", "62,000,030,400"]
    assert cells(text, "Parameters")[2:] == ["9,000", "without 1.00 K tied repeats"]
    assert cells(text, "Active")[2] == "3,000"
    assert cells(text, "KV cache")[1] == "512 MiB"
    assert cells(text, "backward")[1:5] == ["20.0 GMACs", "20,000,000,000", "40.0 GFLOPs", "64.5%"]
    assert cells(text[text.index("Collectives") :], "c10d::allreduce_")[1:] == ["2", "15.6 KiB", "16,000"]


def test_uncounted_operators_show_with_reason_and_cure_whatever_the_limits():
    text = printed(everything(), depth=0, top=0)

    assert cells(text, "mylib::scan") == ["mylib::scan", "3", "20.0 ms", "4.0%"]
    assert "no rule, in block" in text
    assert "flopwatch.rule" in text


def test_a_long_list_of_uncounted_operators_says_how_many_it_leaves_out():
    rows = tuple(Row("", "forward", f"triton::kernel_{number}", uncounted="no rule") for number in range(25))
    report = Report(rows=rows, modules=(ModuleRecord("", "Net"),))

    assert cells(report.to_text(top=0), "(5 others)") == ["(5 others)", "5", "see --top"]
    assert "others" not in report.to_text(top=25)


def test_time_has_its_spread_throughput_and_rates():
    text = str(everything())

    assert cells(text, "Time")[1] == "500 ms, the median of 3 steps (490 ms to 530 ms)"
    assert cells(text, "Priced work")[1].startswith("475 ms, 95.0%")  # Without 20 ms uncounted and 5 ms of all-reduce.
    assert cells(text, "Throughput")[1] == "131 GFLOP/s over priced work, 4.00 samples/s, 32.0 tokens/s"
    assert cells(text[text.index("Modules") :], "head")[-3:] == ["40.0 ms", "8.0%", "50.0 GFLOP/s"]
    assert cells(text[text.index("Top operators") :], "aten::mm")[-3:] == ["400 ms", "80.0%", "150 GFLOP/s"]


def test_a_selection_claims_none_of_the_whole_steps_figures():
    text = str(everything().module("block").phase("backward"))

    assert text.startswith("Net [module block] [phase backward]")
    assert cells(text, "Time")[1] == "300 ms"
    assert not re.search("median|tokens/s|KV cache|Peak memory", text)


def test_times_taken_by_phase_are_not_shown_as_those_of_modules_or_operators():
    report = stack()
    rows = (*report.rows, Row("", "forward", OVERHEAD, calls=0, seconds=2.0))

    text = str(replace(report, rows=rows, timing=Timing(method="Compiled.", breakdown="phase")))

    assert cells(text, "Time")[1] == "2.00 s"
    assert "% time" not in text
    assert OVERHEAD not in text


def test_each_depth_names_its_leaders_by_time_flops_and_parameters():
    report = flat({"slow": 1, "busy": 9})
    rows = tuple(row._replace(seconds=seconds) for row, seconds in zip(report.rows, (3.0, 1.0), strict=True))
    modules = (*report.modules, ModuleRecord("large", "Embedding", params=50))

    text = str(Report(rows=rows, modules=modules, timing=Timing(method="")))

    leaders = text[text.index("Top modules") :]
    assert [cells(leaders, name)[2] for name in ("slow", "busy", "large")] == ["time", "FLOPs", "params"]


def test_the_roofline_leads_with_the_place_that_loses_most():
    text = str(everything())
    lines = text[text.index("Place") :].splitlines()

    # 40 GFLOPs at 1 TFLOP/s, against the 300 ms measured.
    assert lines[1] == "block.experts"
    assert cells(lines[2], "aten::mm") == ["aten::mm, backward", "compute", "40.0", "300 ms", "40.0 ms", "260 ms"]
    assert "(measured" in cells(text, "Peaks")[1]


def test_without_timing_the_least_time_is_labelled_a_lower_bound():
    # Memory-bound throughout: 9 matmuls read 4 MB each, at 100 GB/s.
    text = str(replace(stack(), hardware=everything().hardware))

    assert cells(text, "Least time")[1].startswith("361 us, a lower bound, mostly memory-bound")
    assert "Lost" not in text


@pytest.mark.parametrize(
    ("gibibytes", "verdict"), [(12, "Fits Test card"), (9, "A tight fit on Test card"), (6, "Does not fit Test card")]
)
def test_memory_says_whether_it_fits_and_who_holds_it(gibibytes, verdict):
    report = everything()

    text = str(replace(report, hardware=replace(report.hardware, memory_bytes=gibibytes * 2**30)))

    assert verdict in text
    assert cells(text, "Activations")[1:] == ["3.00 GiB", "37.5%"]
    assert text[text.index("Module holding most") :].splitlines()[1].split() == [
        "block.experts",
        "6.00",
        "GiB",
        "75.0%",
    ]


def test_repeated_blocks_take_one_row_for_all_of_them():
    text = str(stack(layers=32))

    assert cells(text, "layers.0-31 x32")[1:4] == ["Block", "64.0 M", "64.0 MMACs"]
    assert "32 alike, added up" in text
    assert cells(text, "head")[2] == "tied"


@pytest.mark.parametrize(("seconds", "shown"), [(0.00001, False), (0.01, True)])
def test_a_module_that_does_no_work_shows_if_its_time_matters(seconds, shown):
    report = everything()
    modules = (*report.modules, ModuleRecord("dropout", "Dropout", 1))
    rows = (*report.rows, Row("dropout", "forward", OVERHEAD, calls=0, seconds=seconds))

    text = str(replace(report, modules=modules, rows=rows))

    assert ("Dropout" in text, "Hidden: minor modules" in text) == (shown, not shown)


def test_depth_limits_the_tree_and_says_so():
    text = printed(stack(), depth=1)

    assert cells(text, "layers")[:3] == ["layers", "ModuleList", "8.00 M"]
    assert "Hidden: levels below 1. See --depth 3" in text
    assert "Hidden" not in printed(stack(), depth=3)


def test_top_limits_the_operators_and_sums_up_the_rest():
    assert cells(printed(stack(), top=1), "(2 others)")[:4] == ["(2 others)", "5", "0", "4.00 kFLOPs"]


def test_operators_that_cost_nothing_are_not_among_the_top():
    report = flat({"fc": 1})

    text = str(replace(report, rows=(*report.rows, Row("fc", "forward", "aten::view", calls=7))))

    assert "aten::view" not in text
    assert cells(text, "(1 other)")[1] == "7"


def test_a_negative_limit_is_refused():
    with pytest.raises(InputError, match="depth must be 0 or more"):
        printed(stack(), depth=-1)


def test_ten_thousand_modules_fit_two_screens_alike_or_not():
    unlike = flat({f"part{index}": index for index in range(10_000)})

    for report in (stack(layers=3_400), unlike):
        assert len(str(report).splitlines()) < 60
    assert "part9999" in str(unlike)


@pytest.mark.parametrize("width", [40, 60, 80, 132])
def test_lines_fit_and_no_figure_or_name_is_cut(monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    name = "a_module_with_a_rather_long_name"
    huge = flat({name: 123_456_789 * 10**9, "模型" * 9: 0})

    text = printed(huge) + printed(everything())

    # A line of code is left for the terminal to fold, so that it can be copied.
    code = {each.change for each in advise(everything())}
    assert max(cell_len(line) for line in text.splitlines() if line not in code) <= width
    for whole in (name, "模型" * 9, "123,456,789,000,000,000", "247 PFLOPs", "150 GFLOP/s"):
        assert whole in text


def test_a_table_too_wide_goes_on_below_with_its_first_column():
    table = Table(["x", *"abcd"], [["row", *(str(digit) * 12 for digit in range(4))]])

    lines = text_of([Section("", [table])], Layout(width=40)).splitlines()

    assert [line.split() for line in lines if line.startswith("row")] == [
        ["row", "0" * 12, "1" * 12],
        ["row", "2" * 12, "3" * 12],
    ]


def test_colour_goes_only_to_a_terminal_that_wants_it(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    plain = printed(everything())
    coloured = printed(everything(), Terminal())
    monkeypatch.setenv("NO_COLOR", "1")

    assert "\x1b[" in coloured
    assert re.sub(r"\x1b\[[0-9;]*m", "", coloured) == plain == printed(everything(), Terminal())


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_console_that_is_not_utf8_gets_names_spelled_out(monkeypatch, encoding):
    console = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    report = flat({"模型": 1})
    monkeypatch.setattr("sys.stdout", console)

    print(report)
    print_sections(report_sections(report))

    console.seek(0)
    assert console.read().count(r"\u6a21\u578b") == 2


@pytest.mark.parametrize("file", [io.StringIO, Terminal])
def test_names_stay_text(file):
    text = printed(flat(dict.fromkeys(AWKWARD_NAMES, 1)), file())

    assert "\x1b[2J" not in text
    for name in AWKWARD_NAMES:
        assert name.replace("\x1b", r"\x1b").replace("\n", r"\n") in text


def test_an_empty_report_prints():
    assert cells(str(Report()), "MACs")[1:3] == ["0 MACs", "0"]


def test_the_figure_of_papers_leaves_recompute_out():
    rows = [Row("", phase, "aten::mm", macs=macs) for phase, macs in (("forward", 1000), ("backward", 2000))]
    plain = Report(rows=tuple(rows), modules=(ModuleRecord("", ""),))
    checkpointed = replace(plain, rows=(*rows, Row("", "recompute", "aten::mm", macs=700)))

    assert (checkpointed.model_flops, checkpointed.matmul_flops) == (6000, 7400)
    for report in (plain, checkpointed):
        (line,) = (line for line in str(report).splitlines() if "as in papers" in line)
        assert " 6,000 " in line
    assert "7,400  2 x MACs, with recompute" in str(checkpointed)
