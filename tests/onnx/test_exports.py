"""Files that PyTorch's two exporters wrote."""

import pytest

import flopwatch as fw
from tests.onnx.originals import bert, bert_macs, cnn, export, lstm, vit

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("build", "module", "lost"),
    [
        (cnn, "1.1.conv", 2 * 8),
        (vit, "model.embeddings", 0),
        (bert, "model.encoder.layer.0.output", 0),
        (lstm, "model", 0),
    ],
)
def test_an_export_has_the_macs_and_modules_of_its_original(build, module, lost, dynamo):
    model, x = export(build, dynamo=dynamo)

    report, original = fw.read_onnx("model.onnx", strict=True), fw.count(model, x)

    assert report.macs == original.macs
    assert report.module(module).macs == original.module(module).macs > 0
    if build is vit and dynamo:  # It stores the class token once for each sample.
        assert report.params == original.params + 32
    elif build is not bert:  # With a fixed length, the position table is cut to it.
        assert report.params == original.params - lost  # A folded batch norm's.


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
def test_open_dimensions_are_followed_through_the_graph(dynamo):
    axes = {0: "batch", 1: "sequence"}
    model, _ = export(bert, dynamo=dynamo, **{"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}})

    report = fw.read_onnx("model.onnx", batch=3, seq=33, strict=True)

    assert report.macs == bert_macs(3, 33, 1, 32, 48)
    assert report.params == sum(weight.numel() for weight in model.parameters())
    assert not any(each.tied_params for each in report.modules)
    dense = next(each for each in report.modules if each.path == "model.encoder.layer.0.intermediate.dense")
    assert (dense.input_shapes, dense.output_shapes, dense.params) == (((3, 33, 32),), ((3, 33, 48),), 33 * 48)
    with pytest.raises(fw.InputError, match=r"cannot run on x=1x41: .* Choose other sizes"):
        fw.read_onnx("model.onnx", seq=41)
