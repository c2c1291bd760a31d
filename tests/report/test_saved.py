import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import flopwatch as fw
from flopwatch.report import saved
from flopwatch.report.records import ModuleRecord, Row
from tests.render.reports import AWKWARD_NAMES, everything, flat

SAMPLE = Path(__file__).with_name("saved_version_1.json")
GONE = object()


def edited(place, value):
    """The sample, with the value at a path of keys replaced."""
    document = parent = json.loads(SAMPLE.read_text())
    for key in place[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[place[-1]]
    else:
        parent[place[-1]] = value
    return json.dumps(document).encode()


def places(value, place=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, member in members:
        yield (*place, key)
        yield from places(member, (*place, key))


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "r.json").write_bytes(content)
        return fw.load(tmp_path / "r.json")

    return from_bytes


REPORTS = {
    "everything": everything(),
    "empty": fw.Report(),
    "selection": everything().module("block").phase("backward"),
    "own work": everything().module("block (own)"),
    "awkward names": flat(dict.fromkeys([*AWKWARD_NAMES, "\ud800"], 1)),
    "beyond floats": flat({"a": 10**25 + 1}),
}


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_comes_back_whole(tmp_path, name):
    REPORTS[name].save(tmp_path / "r.json")

    assert fw.load(tmp_path / "r.json") == REPORTS[name]


def test_a_file_of_version_1_loads():
    """The sample is never written again: it stands for the files that users have kept."""
    report = fw.load(SAMPLE)

    assert (report.macs, report.params, report.active_params) == (31 * 10**9, 9000, 3000)
    assert (report.uncounted, report.attention, report.peak_bytes) == ({"mylib::scan": 3}, "masked", 8 * 2**30)
    assert (report.timing.repeats, report.hardware.peak_flops["bfloat16"]) == ((0.49, 0.5, 0.53), 1e12)
    assert report.memory.curve[1] == ("backward", 8 * 2**30)


def test_no_key_of_version_1_is_dropped_or_renamed():
    written_now = json.loads(saved.to_json(fw.load(SAMPLE)))

    assert set(places(json.loads(SAMPLE.read_text()))) <= set(places(written_now))


def test_every_field_of_the_records_is_saved():
    document = json.loads(saved.to_json(everything()))

    assert (tuple(document["rows"][0]), tuple(document["modules"][0])) == (Row._fields, ModuleRecord._fields)
    assert {field.name for field in dataclasses.fields(fw.Report)} <= set(document)


def test_totals_can_be_read_without_adding_up_rows():
    totals = json.loads(saved.to_json(everything()))["totals"]

    assert (totals["macs"], totals["matmul_flops"], totals["params"]) == (31 * 10**9, 62 * 10**9, 9000)
    assert totals["phases"]["backward"]["macs"] == 20 * 10**9
    assert totals["uncounted"] == {"mylib::scan": 3}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_that_passed_through_windows_loads(load, encoding):
    assert load(SAMPLE.read_text().replace("\n", "\r\n").encode(encoding)) == fw.load(SAMPLE)


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (("rows", 0, "a_later_field"), 1),
        (("rows", 0, "calls"), GONE),
        (("rows", 0, "bytes"), 768.0),
        (("totals",), GONE),
        (("version",), 1.0),
    ],
)
def test_harmless_differences_are_accepted(load, place, value):
    report = load(edited(place, value))

    assert report == fw.load(SAMPLE)
    assert type(report.bytes) is int


def test_an_older_version_goes_through_each_migration(monkeypatch):
    def renamed(suffix):
        return lambda document: document | {"run": {"model": document["run"]["model"] + suffix}}

    monkeypatch.setattr(saved, "VERSION", 3)
    monkeypatch.setattr(saved, "_MIGRATIONS", {1: renamed(" two"), 2: renamed(" three")})

    assert fw.load(SAMPLE).run.model == "Net two three"


BAD_FILES = {
    "empty": (b" \n", "is empty"),
    "truncated": (SAMPLE.read_bytes()[:500], "cut short"),
    "truncated after a row": (SAMPLE.read_bytes().rstrip()[:-1].rstrip()[:-1], "cut short"),
    "garbled": (SAMPLE.read_bytes().replace(b'"version":', b'"version"'), "not valid JSON at line 3"),
    "fenced": (b"```json\n" + SAMPLE.read_bytes() + b"```", "not valid JSON at line 1"),
    "bad bytes": (SAMPLE.read_bytes().replace(b"Net", b"N\xe9t"), "not valid UTF-8"),
    "binary": (bytes(range(256)), "not a flopwatch report"),
    "csv": (b"module,macs\nfc,1\n", "not a flopwatch report"),
    "foreign": (b'{"version": 1, "rows": []}', "not a flopwatch report"),
    "a list": (b'["flopwatch-report"]', "not a flopwatch report"),
    "trace": (b'{"traceEvents": []}', "flopwatch trace"),
    "nested": (
        b'{"format": "flopwatch-report", "rows": ' + b"[" * 200_000 + b"]" * 200_000 + b"}",
        "nested too deeply",
    ),
    "endless number": (SAMPLE.read_bytes().replace(b'"bytes": 768', b'"bytes": ' + b"9" * 5000), "is damaged"),
    "newer": (edited(("version",), 2), "newer flopwatch.*Upgrade"),
    "no version": (edited(("version",), GONE), "version should be"),
    "no rows": (edited(("rows",), GONE), "rows is missing"),
    "no operator": (edited(("rows", 2, "op"), GONE), r"rows\[2\].op is missing"),
    "text for a count": (edited(("rows", 3, "macs"), "10"), r"rows\[3\].macs should be a whole number"),
    "true for a count": (edited(("rows", 3, "calls"), True), "whole number"),
    "fraction": (edited(("rows", 3, "macs"), 1.5), "whole number"),
    "rounded count": (edited(("rows", 3, "macs"), 1e20), "whole number"),
    "negative": (edited(("modules", 1, "params"), -1), r"modules\[1\].params should be .* not -1"),
    "vast": (edited(("rows", 3, "macs"), 10**400), "whole number"),
    "nan": (edited(("rows", 0, "seconds"), float("nan")), "not nan"),
    "infinite": (edited(("timing", "repeats", 0), float("inf")), r"timing.repeats\[0\]"),
    "phase": (edited(("rows", 0, "phase"), "sideways"), "one of forward, backward"),
    "short pair": (edited(("memory", "curve", 0), ["forward"]), "list of 2 items"),
    "no bandwidth": (edited(("hardware", "bandwidth"), 0), "hardware has a peak of 0"),
    "unknown module": (edited(("rows", 1, "module"), "ghost"), "unknown module 'ghost'"),
    "orphan": (edited(("modules", 2), GONE), "without its parent 'block'"),
    "twice": (edited(("modules", 4, "path"), "embed"), "repeats the path 'embed'"),
    "lost row": (edited(("rows", 3), GONE), "totals.macs is not what the file adds up to"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_one_short_line_with_its_cause(load, tmp_path, name):
    content, cause = BAD_FILES[name]

    with pytest.raises(fw.InputError, match=cause) as caught:
        load(content)

    message = str(caught.value)
    assert message.startswith(str(tmp_path / "r.json"))
    assert len(message.removeprefix(str(tmp_path))) < 250
    assert "\n" not in message


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(saved, "LARGEST_FILE_BYTES", 1000)

    with pytest.raises(fw.InputError, match="the limit for a report"):
        fw.load(SAMPLE)


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_a_path_that_cannot_be_read_is_named(tmp_path, name):
    with pytest.raises(fw.InputError, match="Cannot read"):
        fw.load(tmp_path / name)


@given(
    st.sampled_from(list(places(json.loads(SAMPLE.read_text())))),
    st.sampled_from([GONE, None, True, 0, -1, 1e-320, 10**59, "", "a.b", [], [[]], {}]),
)
def test_whatever_loads_also_prints(tmp_path_factory, place, value):
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_bytes(edited(place, value))

    try:
        report = fw.load(path)
    except fw.InputError as error:
        assert str(path) in str(error)
    else:
        assert f"{report.macs:,}" in str(report)
