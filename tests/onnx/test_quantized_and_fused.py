"""Files that ONNX Runtime's tools wrote, and one model from the hub."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model

import flopwatch as fw
from tests.onnx.originals import bert, bert_macs, cnn, export, lstm

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def kinds_in(path):
    return {each.op_type for each in onnx.load(path).graph.node}


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self._left = [{"x": x.numpy()}]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize(
    ("form", "kinds", "dtype"),
    [
        ("QOperator", {"QLinearConv", "QGemm", "QLinearAdd"}, "uint8"),
        ("QDQ", {"QuantizeLinear", "DequantizeLinear"}, "float32"),
        ("dynamic", {"ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"}, "uint8"),
    ],
)
def test_a_quantized_cnn_keeps_its_macs_and_parameters(form, kinds, dtype):
    model, x = export(cnn, dynamo=False)
    unsigned = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic("model.onnx", "small.onnx", weight_type=unsigned, per_channel=True)
    else:
        quantization.quantize_static(
            "model.onnx",
            "small.onnx",
            Samples(x),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=unsigned,
        )

    report, original = fw.read_onnx("small.onnx", strict=True), fw.count(model, x)

    assert kinds <= kinds_in("small.onnx")
    assert (report.macs, report.params) == (original.macs, original.params - 2 * 8)
    assert {row.dtype for row in report.module("1.0.conv").rows if row.macs} == {dtype}
    assert any("DequantizeLinear" in note for note in report.run.notes) == (form != "dynamic")


def test_a_quantized_lstm():
    export(lstm, dynamo=False)
    quantization.quantize_dynamic("model.onnx", "small.onnx")

    assert "DynamicQuantizeLSTM" in kinds_in("small.onnx")
    assert fw.read_onnx("small.onnx", strict=True).macs == 2 * 5 * 2 * 40 * ((6 + 10) + (20 + 10))


def test_four_bit_weights_count_as_the_weights_that_they_stand_for():
    model, _ = export(bert, dynamo=False, dynamic_axes={"x": {0: "batch", 1: "sequence"}})
    quantizer = MatMulNBitsQuantizer(onnx.load("model.onnx"), block_size=32, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, "small.onnx")

    report = fw.read_onnx("small.onnx", seq=9, strict=True)

    assert {"MatMulNBits", "GatherBlockQuantized"} <= kinds_in("small.onnx")
    assert report.macs == bert_macs(1, 9, 1, 32, 48)
    assert report.params == sum(weight.numel() for weight in model.parameters())


def from_the_hub(file):
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    except Exception as error:
        pytest.skip(f"The hub cannot be reached: {error}")


# Words, positions, types and a norm; then six layers of four projections, two wide ones and two norms.
MINILM_PARAMS = (30522 + 512 + 2 + 2) * 384 + 6 * (4 * 385 * 384 + 385 * 1536 + 1537 * 384 + 4 * 384)


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_minilm_from_the_hub(file):
    report = fw.read_onnx(from_the_hub(file), batch=2, seq=100, strict=True)

    assert (report.macs, report.params) == (bert_macs(2, 100, 6, 384, 1536), MINILM_PARAMS)
    assert report.module("encoder.layer.5.intermediate").macs == 2 * 100 * 384 * 1536


def test_minilm_with_fused_and_then_quantized_attention():
    optimize_model(from_the_hub("model.onnx"), "bert", 12, 384, opt_level=0).save_model_to_file("fused.onnx")
    options = {"DefaultTensorType": onnx.helper.np_dtype_to_tensor_dtype(np.dtype("float32"))}
    quantization.quantize_dynamic("fused.onnx", "small.onnx", extra_options=options)

    assert {"Attention", "SkipLayerNormalization", "EmbedLayerNormalization", "BiasGelu"} <= kinds_in("fused.onnx")
    assert "QAttention" in kinds_in("small.onnx")
    for path in ("fused.onnx", "small.onnx"):
        report = fw.read_onnx(path, batch=2, seq=100, strict=True)
        assert (report.macs, report.params) == (bert_macs(2, 100, 6, 384, 1536), MINILM_PARAMS)
