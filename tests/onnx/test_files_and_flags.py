import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import onnx
import pytest

import flopwatch as fw
from flopwatch.cli import main
from flopwatch.importers.onnx.file import load
from tests.docs.pages import run_page
from tests.onnx.graphs import INT64, linear, model, node, save


def test_the_command_needs_neither_torch_nor_the_external_weights():
    onnx.save(onnx.load(linear(columns=512)), "big.onnx", save_as_external_data=True, location="big.data")
    os.remove("big.data")
    code = "import sys; sys.modules['torch'] = None; from flopwatch.cli import main; sys.exit(main())"
    flags = ["--batch", "2", "--seq", "1k", "--hardware", "h100-sxm", "--shapes", "-o", "r.json", "-o", "r.html"]

    done = subprocess.run([sys.executable, "-c", code, "count", "big.onnx", *flags], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    report = fw.load("r.json")
    assert (report.module("fc").macs, report.params, report.run.tokens) == (2 * 1024 * 8 * 512, 8 * 512, 2048)


def test_sizes_among_the_external_weights_are_named_as_the_cause():
    made = model([node("Reshape", "x s", "a"), node("MatMul", "a w")], {"x": [2, 8]}, {"s": (4, 4), "w": [4, 4]})
    onnx.save(made, "model.onnx", save_as_external_data=True, size_threshold=0)

    with pytest.warns(fw.UncountedWarning):
        assert "size_threshold" in fw.read_onnx("model.onnx").run.notes[-1]


def test_the_example_in_the_docs():
    run_page("docs/onnx.md")


def test_weights_inside_the_file_are_not_loaded():
    path = linear(columns=2**18)
    tracemalloc.start()
    loaded = load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert max(loaded.ByteSize(), peak) < os.path.getsize(path) / 10
    assert fw.read_onnx(path).params == 8 * 2**18


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"PK\x03\x04rest", "zip archive"),
        (bytes(1000), "damaged"),
        (b"\xff" * 1000, "damaged"),
    ],
    ids=range(6),
)
def test_what_is_no_model_gets_a_message(content, words):
    Path("model.onnx").write_bytes(content)

    with pytest.raises(fw.InputError, match=words):
        fw.read_onnx("model.onnx")


def test_a_file_that_is_cut_anywhere_gets_a_message():
    whole = model([node("Relu", "x")], {"x": [2]})
    del whole.opset_import[1:]
    content = whole.SerializeToString()

    for length in range(1, len(content)):
        Path("model.onnx").write_bytes(content[:length])
        with pytest.raises(fw.InputError, match="cut short"):
            fw.read_onnx("model.onnx")


@pytest.mark.filterwarnings("ignore::flopwatch.errors.UncountedWarning")
def test_a_changed_byte_gives_a_report_or_a_message():
    nodes = [node("Conv", "x w", "a", name="/c/Conv", strides=[2]), node("Softmax", "a", axis=1)]
    content = model(nodes, {"x": ["batch", 1, 9]}, {"w": [1, 1, 3]}).SerializeToString()
    refused = 0

    for place in range(len(content)):
        for byte in (0, 127, 255):
            Path("model.onnx").write_bytes(content[:place] + bytes([byte]) + content[place + 1 :])
            try:
                fw.read_onnx("model.onnx")
            except fw.InputError:
                refused += 1

    assert refused > len(content)


def test_an_oversized_a_missing_and_an_inconsistent_file():
    with open(linear(), "r+b") as file:
        file.truncate(3 * 2**30)

    with pytest.raises(fw.InputError, match=r"3\.0 GiB"):
        fw.read_onnx("model.onnx")
    with pytest.raises(fw.InputError, match="There is no file"):
        fw.read_onnx("other.onnx")
    with pytest.raises(fw.InputError, match="nothing makes 'z'"):
        fw.read_onnx(save([node("Relu", "z")], {"x": [2]}))


@pytest.mark.parametrize("inputs", ["3x5x8", "x=3x5x8:fp32", ["batch=3", "sequence=5"]])
def test_ways_to_give_a_shape(inputs):
    report = fw.count_target(linear(), inputs=inputs)

    assert report.macs == 3 * 5 * 8 * 16
    assert not any("assumed" in note for note in report.run.notes)


def test_a_default_is_stated():
    report = fw.read_onnx(linear())

    assert report.macs == 128 * 8 * 16
    assert "batch = 1 (--batch), sequence = 128 (--seq)" in report.run.notes[0]


def test_an_image_and_a_name_that_is_no_identifier(capsys):
    path = save([node("Conv", "input.1:0 w")], {"input.1:0": [None, 3, None, None]}, {"w": [4, 3, 1, 1]})

    assert fw.read_onnx(path, size=(6, 7), batch=2).macs == 2 * 42 * 12
    assert main(["count", path, "--input", "input.1:0=1x3x5x5"]) == 0
    assert "300" in capsys.readouterr().out


def test_the_total_length_is_the_past_and_the_new():
    inputs = {"ids": (INT64, ["b", "seq"]), "mask": (INT64, ["b", "total_seq"]), "past": ["b", 2, "past_seq", 4]}

    report = fw.read_onnx(save([node("Relu", "past")], inputs), inputs="past_seq=100", seq=1)

    assert report.run.inputs == "ids=1x1, mask=1x101, past=1x2x100x4"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("count model.onnx --backward --lora 8", "leave out --backward and --lora"),
        ("count model.onnx --memory", "leave out --memory"),
        ("count model.onnx --decode", "leave out --decode"),
        ("count model.onnx --formula", "leave out --formula"),
        ("count model.onnx --tokens 1T", "leave out --tokens"),
        ("count model.onnx --real", "leave out --real"),
        ("count model.onnx --size 64", "--size has no open dimension"),
        ("count model.onnx --input 1x5x9", "takes x=batchxsequencex8, which 1x5x9 does not fit"),
        ("count model.onnx --input y=1x5x8", "has no input 'y'"),
        ("count model.onnx --input 1x5x8:int64", "x is float32"),
        ("count model.onnx --input 1x5x8 --batch 2", "--batch has no open dimension"),
        ("count model.onnx -o model.onnx", "model.onnx"),
        ("count open.onnx", "leaves frames open"),
        ("profile model.onnx", "is an ONNX file"),
        ("fit model.onnx --hardware h100-sxm", "is an ONNX file"),
    ],
)
def test_what_a_file_cannot_do_gets_a_message(command, words, capsys):
    linear()
    linear("open.onnx", (1, "frames", 8))

    assert main(command.split()) == 2
    assert words in capsys.readouterr().err


def test_compare_takes_files():
    assert main(["compare", linear("a.onnx"), linear("b.onnx", columns=4), "--seq", "16,32", "-o", "t.csv"]) == 0

    header, *rows = (line.split(",") for line in Path("t.csv").read_text().splitlines())
    assert [int(row[header.index("macs")]) for row in rows] == [seq * 8 * n for n in (16, 4) for seq in (16, 32)]


def test_compare_says_that_a_file_has_no_peak_memory(capsys):
    assert main(["compare", linear("a.onnx"), "--memory"]) == 0

    printed = " ".join(capsys.readouterr().out.split())
    assert "Peak memory" in printed
    assert "An ONNX file has none" in printed
    assert "kernels" not in printed
