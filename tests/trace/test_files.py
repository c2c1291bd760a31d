"""The command, on files that are odd, damaged or no trace at all."""

import gzip
import json
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, strategies

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.importers.trace import file as trace_file
from flopwatch.importers.trace import read_trace
from flopwatch.progress import Progress
from tests.trace.kineto import document, launched, one_product, operator, span, write

EVENTS = [*one_product(), *launched("gemm", 3, 50, 4, 9, id=1)]
TEXT = json.dumps(document(EVENTS))


def text_of(*events):
    return json.dumps(document(events)).encode()


READABLE = {
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "bare array": json.dumps(EVENTS).encode(),
    "gzip": gzip.compress(TEXT.encode()),
    "gzip of a bare array with a BOM": gzip.compress(json.dumps(EVENTS).encode("utf-8-sig")),
    "gzip in two members": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "blank lines": f"\r\n  {TEXT}\r\n\r\n".encode(),
    "invalid bytes in a name": TEXT.encode().replace(b"python", b"pyth\xff\xfen"),
    "brackets in a name": TEXT.replace("python", '\\"' + "[" * 500 + "\\\\").encode(),
    "whole numbers with a point": TEXT.replace("[3, 4]", "[3.0, 4.0]").encode(),
    "odd events of other kinds": json.dumps(
        [{"ph": "M", "ts": ""}, {"ph": "i", "ts": 1.7e18}, *EVENTS, {"ph": "C", "args": [1]}]
    ).encode(),
    "odd sequence numbers": TEXT.replace('"External id": 1,', '"External id": 1, "Sequence number": [1],').encode(),
    "a long integer": TEXT.replace("211", "9" * 9000).encode(),
    "a bandwidth of inf": TEXT.replace('"cbid": 211', '"GB/s": inf, "blocks": -nan').encode(),
    "a Windows path": TEXT.replace("python", "torch\\cuda\\__init__.py").encode(),
    "a control character in a name": TEXT.replace("python", "a\x01\tb").encode(),
    "half a surrogate pair": TEXT.replace("python", "\\ud800").encode(),
    "objects in a list": TEXT.replace('"ph": "s"', '"ph": "s", "a": [{"b": 1}, {"b": "}, {"}]').encode(),
    "the key in the header": TEXT.replace('"schemaVersion": 1', '"a": {"traceEvents": [1]}').encode(),
    "an id beyond 64 bits": TEXT.replace('"cbid": 211', f'"cbid": {2**70}').encode(),
}


@pytest.mark.parametrize("name", ["trace.json", "trace.gz"])
@pytest.mark.parametrize("form", READABLE)
def test_every_form_is_read_and_annotated_under_any_name(form, name, tmp_path):
    (tmp_path / name).write_bytes(READABLE[form])

    report = read_trace(tmp_path / name, annotate=tmp_path / "out.json")

    assert (report.macs, report.seconds) == (60, 4e-6)
    assert read_trace(tmp_path / "out.json").rows == report.rows
    assert '"flops":120' in (tmp_path / "out.json").read_text()


def test_devices_may_follow_the_events(tmp_path):
    events = EVENTS + [span("python_function", "f" * 1000, 0, 1)] * 600
    (tmp_path / "trace.json").write_text(json.dumps(dict(reversed(document(events).items()))))

    assert "H100" in read_trace(tmp_path / "trace.json").hardware.name


REFUSED = {
    # name: (content, cause, cure)
    "annotations only": (text_of(span("user_annotation", "f", 0, 1)), "not a trace of PyTorch", "ProfilerActivity.CPU"),
    "a long integer": (b'{"version":' + b"9" * 9000 + b"}", "no events", "export_chrome_trace"),
    "a long id": (TEXT.replace('"correlation": 9', '"correlation": ' + "9" * 9000).encode(), "event 3 has", "again"),
    "a list for an id": (TEXT.replace('"correlation": 9', '"correlation": [9]').encode(), "event 3 has", "again"),
    "deep arguments": (TEXT.replace("211", "[" * 70 + "]" * 70).encode(), "limit of 64 levels", "export_chrome_trace"),
    "cut in a string": (TEXT[: TEXT.index("cudaLaunch") + 3].encode(), "truncated", "export it again"),
    "cut after an event": (TEXT[: TEXT.rindex("}]") + 1].encode(), "truncated", "export it again"),
    "cut in the header": (TEXT[:40].encode(), "truncated", "export it again"),
    "cut gzip": (READABLE["gzip"][:-30], "truncated", "export it again"),
    "damaged gzip": (READABLE["gzip"][:-8] + bytes(8), "damaged gzip", "export it again"),
    "empty": (b"", "it is empty", "export_chrome_trace"),
    "text": (b"name,flops\n", "not JSON", "export_chrome_trace"),
    "binary": (b"PK\x03\x04" + bytes(range(256)), "not JSON", "export_chrome_trace"),
    "other JSON": (b'{"model_type": "llama"}', "no events", "export_chrome_trace"),
    "numbers": (b"[1, 2, 3]", "holds no events", "export_chrome_trace"),
    "invalid JSON": (TEXT.replace('"ph": "X"', "ph: X").encode(), "invalid JSON", "export_chrome_trace"),
    "two traces": ((TEXT + TEXT).encode(), "invalid JSON", "export_chrome_trace"),
    "no time": (text_of({**EVENTS[0], "ts": None}), "event 2 has", "Export it again"),
    "absurd time": (text_of({**EVENTS[0], "dur": 1e300}), "event 2 has", "Export it again"),
    "deep JSON": (b'{"traceEvents": ' + b"[" * 10**6, "limit of 64 levels", "export_chrome_trace"),
    "deep events": (
        text_of(*(operator("aten::linear", level, 1000 - 2 * level, (1,)) for level in range(300))),
        "limit of 256 levels",
        "as torch.profiler wrote it",
    ),
    "endless event": (b'[{"name": ' + b" " * 17 * 10**6 + b"1}]", "limit of 16 MB", "export_chrome_trace"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_gets_its_cause_and_its_cure(name, tmp_path, capsys):
    content, cause, cure = REFUSED[name]
    (tmp_path / "trace.json").write_bytes(content)

    assert main(["trace", str(tmp_path / "trace.json"), "--annotate", str(tmp_path / "out.json")]) == 2

    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert cause in error and cure in error
    assert [file.name for file in tmp_path.iterdir()] == ["trace.json"]


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(fw.InputError, match="No such file"):
        read_trace(tmp_path / "absent.json")
    with pytest.raises(fw.InputError, match="is a folder"):
        read_trace(tmp_path)


def test_the_default_size_limit(tmp_path):
    path = write(tmp_path, EVENTS)
    with path.open("r+b") as file:
        file.truncate(2 * 10**9 + 1)  # A hole, which takes no room on disk.

    with pytest.raises(fw.InputError, match=r"limit of 2 GB.*--max-gb"):
        read_trace(path)


def test_the_size_limit_holds_after_decompression(tmp_path, capsys):
    path = tmp_path / "trace.json"
    path.write_bytes(gzip.compress(TEXT.encode() + b" " * 2 * 10**6))

    assert main(["trace", str(path), "--max-gb", "0.001"]) == 2
    assert "limit of 0.001 GB once decompressed" in capsys.readouterr().err
    assert main(["trace", str(path), "--max-gb", "0.003"]) == 0


@pytest.mark.parametrize("shape", [[-3, 4], ["three", 4], [3.5, 4], [10**30, 4], 7, None])
def test_an_invalid_shape_is_uncounted(shape, tmp_path):
    (event,) = one_product()
    event["args"]["Input Dims"][0] = shape

    with pytest.warns(fw.UncountedWarning, match="shapes are not valid"):
        assert read_trace(write(tmp_path, [event])).uncounted == {"aten::mm": 1}


AWKWARD = strategies.text('[]{}",\\a', max_size=5)
VALUES = strategies.recursive(
    AWKWARD, lambda inner: strategies.lists(inner) | strategies.dictionaries(AWKWARD, inner), max_leaves=8
)


@given(strategies.lists(strategies.dictionaries(AWKWARD, VALUES), min_size=1), VALUES, strategies.integers(4, 60))
def test_events_come_whole_wherever_the_chunks_are_cut(tmp_path_factory, events, other, size):
    path = tmp_path_factory.getbasetemp() / "cut.json"
    path.write_text(json.dumps({"before": other, "traceEvents": events, "distributedInfo": [other, {}, {}]}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace_file, "_CHUNK_BYTES", size)
        trace = trace_file.TraceFile(path, 1, Progress())
        read = [event for batch in trace.batches(dict, "") for event in batch]

    assert (read, trace.metadata.distributed_info) == (events, [other, {}, {}])


@pytest.mark.parametrize("name", ["out.json", "out.json.gz", "trace.json"])
def test_annotating_adds_the_figures_and_changes_nothing_else(name, tmp_path):
    unknown = {key: value for key, value in span("cpu_op", "mylib::é", 20, 5).items() if key != "args"}
    path = write(tmp_path, [operator("aten::matmul", -1, 12, (3, 4), (4, 5)), *EVENTS, unknown])
    path.write_text(path.read_text().replace('"schemaVersion": 1', '"more": [1712195495505583.123, null, true, {}]'))
    expected = json.loads(path.read_text(), parse_float=Decimal)
    expected["traceEvents"][2]["args"] |= {"flops": 120, "macs": 60, "flops_per_second": 120 * 10**6 // 4}
    expected["traceEvents"][-1]["args"] = {"uncounted": "no rule"}

    if name == path.name:  # The command refuses to write over what it reads.
        with pytest.warns(fw.UncountedWarning):
            read_trace(path, annotate=path)
    else:
        assert main(["trace", str(path), "--annotate", str(tmp_path / name)]) == 0

    content = (tmp_path / name).read_bytes()
    assert json.loads(gzip.decompress(content) if name.endswith(".gz") else content, parse_float=Decimal) == expected


def test_annotating_twice_gives_the_same_file(tmp_path):
    read_trace(write(tmp_path, EVENTS), annotate=tmp_path / "once.json")
    read_trace(tmp_path / "once.json", annotate=tmp_path / "twice.json")

    assert (tmp_path / "twice.json").read_text() == (tmp_path / "once.json").read_text()


def test_no_file_is_lost_to_a_failed_command(tmp_path):
    path, old = write(tmp_path, [*EVENTS, operator("mylib::scan", 20, 5, (3,))]), tmp_path / "old.json"
    trace = path.read_text()
    old.write_text("old")

    assert main(["trace", str(path), "--strict", "--annotate", str(old)]) == 1
    assert main(["trace", str(path), "-o", str(path)]) == 2
    assert main(["trace", str(path), "-o", str(old), "--annotate", str(old)]) == 2
    assert (old.read_text(), path.read_text()) == ("old", trace)


def test_the_command_needs_no_torch(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from flopwatch.cli import main; sys.exit(main(sys.argv[1:]))"
    outputs = ["-o", tmp_path / "report.json", "-o", tmp_path / "report.html", "--annotate", tmp_path / "out.json"]

    done = subprocess.run(
        [sys.executable, "-c", program, "trace", write(tmp_path, EVENTS), *outputs], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "Where time is lost on NVIDIA H100" in done.stdout
    assert fw.load(tmp_path / "report.json").macs == 60


def test_hardware_can_be_named(tmp_path):
    arguments = [str(write(tmp_path, EVENTS)), "--hardware", "fp32=1T,bandwidth=1TB/s", "-o", str(tmp_path / "r.json")]

    assert main(["trace", *arguments]) == 0
    assert fw.load(tmp_path / "r.json").hardware.bandwidth == 1e12
