"""The report's account of the whole model."""

import pickle
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, MXTrainingConfig, quantize_

FP4 = MXInferenceConfig(weight="mxfp4")


def memory_of(model):
    tensors = [*model.parameters(), *model.buffers()]
    parts = [part for t in tensors for part in ((t.qdata, t.scale) if isinstance(t, MXTensor) else (t,))]
    return sum({part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts}.values())


def checked_report(model, config=FP4):
    before, report = memory_of(model), quantize_(model, config)
    assert (report.model_bytes_before, report.model_bytes_after) == (before, memory_of(model))
    return report


def test_ties_views_and_earlier_packing_count_once():
    model = nn.ModuleDict({"embed": nn.Embedding(64, 64), "conv": nn.Conv2d(8, 8, 3), "rnn": nn.RNNCell(4, 4)})
    model.update({name: nn.Linear(64, 64) for name in ("first", "second", "twin", "decoder")})
    model.twin.weight, model.decoder.weight = model.second.weight, nn.Parameter(model.embed.weight.t())
    model.register_buffer("mask", torch.ones(10, dtype=torch.bool), persistent=False)
    model.register_buffer("corner", model.conv.weight.detach()[:2])
    model.register_parameter("queries", nn.Parameter(torch.ones(2, 3)))
    checked_report(model, {"first": FP4})
    report = checked_report(model)
    assert report.model_bytes_after == sum(part.bytes for part in report.dense) + 2 * 64 * 34
    assert (report.dense[1].names, report.dense[1].bytes) == (("conv.weight",), 8 * 8 * 9 * 4)
    assert_expected_inline(
        "\n".join(str(report).splitlines()[-8:]),
        """\
Quantized 2 of 5 layers: 51,328 -> 37,120 bytes.
The whole model: 38,498 -> 24,290 bytes, of which these stay dense:
  skipped layers                   16,384  67%  see the table
  convolutions                      2,304   9%  no MX matmul for them
  biases, norms and other vectors   1,088   4%  not matrices
  RNNCell.weight_ih                    64   0%  not the weight of an nn.Linear
  RNNCell.weight_hh                    64   0%  not the weight of an nn.Linear
  2 more kinds                         34   0%  see report.dense""",
    )


@pytest.mark.parametrize(
    ("name", "fields", "largest"),
    [
        ("IBert", {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 256}, "QuantLinear.weight"),
        ("Funnel", {"d_model": 64, "d_head": 32, "d_inner": 64, "block_sizes": [1]}, "Attention.r_kernel"),
    ],
)
def test_weights_outside_linear_layers_are_named(name, fields, largest):
    model_class = getattr(pytest.importorskip("transformers"), f"{name}Model")
    report = checked_report(model_class(model_class.config_class(vocab_size=8, num_attention_heads=2, **fields)))
    assert next(part.kind for part in report.dense if part.kind != "buffers").endswith(largest)
    assert largest in str(report)


def test_a_model_of_convolutions_and_odd_tensors():
    model = nn.Sequential(nn.Conv1d(4, 4, 2, bias=False), nn.LazyConv1d(4, 2))
    model.register_buffer("edges", torch.eye(100).to_sparse())
    assert_expected_inline(
        str(quantize_(model, FP4)),
        """\
Nothing was quantized: the model has no linear layers.
The whole model: 2,128 -> 2,128 bytes, of which these stay dense:
  buffers       2,000  94%  not parameters
  convolutions    128   6%  no MX matmul for them""",
    )


@pytest.mark.parametrize(
    ("dtype", "power"), [(torch.float32, 100), (torch.float32, -100), (torch.bfloat16, 100), (torch.float64, 126)]
)
def test_the_sqnr_does_not_depend_on_the_weight_s_size(dtype, power):
    layer = nn.Linear(64, 4, dtype=dtype)
    nn.init.constant_(layer.weight, 5.5 * 2.0**power)
    # 5.5 becomes 6: one part in 11.
    assert quantize_(layer, FP4).layers[0].sqnr_db == pytest.approx(20.828, abs=1e-3)


@pytest.mark.parametrize("value", [1e300, 1e-300])
@pytest.mark.parametrize("calibration", [None, [torch.eye(32, dtype=torch.float64)]])
def test_a_float64_weight_out_of_range_stays_finite_and_has_no_signal_left(value, calibration):
    layer = nn.Linear(32, 4, dtype=torch.float64)
    nn.init.constant_(layer.weight, value)
    assert quantize_(layer, FP4, calibration=calibration).layers[0].sqnr_db == pytest.approx(0, abs=1e-9)
    assert layer.weight.dequantize().isfinite().all()


def test_reports_pickled_before_the_whole_model_was_counted():
    pairs = pickle.loads((Path(__file__).parents[1] / "fixtures" / "reports_v1.pkl").read_bytes())
    assert [str(report) for report, _ in pairs] == [text for _, text in pairs]
    (quantized, _), (studied, _) = pairs
    assert (quantized.bytes_after, quantized.dense, quantized.model_bytes_after) == (8 * 34 + 64, (), None)
    assert list(studied.propose(100)) == ["0", "1"]


def test_layers_too_small_for_casting_to_pay_are_noted_and_still_prepared():
    with torch.device("meta"):
        model = nn.ModuleDict({"q": nn.Linear(4096, 4096), "k": nn.Linear(4096, 1024), "up": nn.Linear(4096, 14336)})
    assert not any(layer.too_small_to_gain for layer in quantize_(model, MXQATConfig()).layers)
    report = quantize_(model, MXTrainingConfig())
    assert [layer.too_small_to_gain for layer in report.layers] == [False, True, False]
    assert_expected_inline(
        str(report),
        """\
layer  shape       format            bytes  SQNR
q      4096x4096   mxfp8_e4m3   67,108,864     -  for training
k      1024x4096   mxfp8_e4m3   16,777,216     -  for training; too small to gain speed
up     14336x4096  mxfp8_e4m3  234,881,024     -  for training
Prepared 3 of 3 layers for training; their weights stay as they are.
Casting costs more time than it saves in 1 of them; filter_fn can leave those out.""",
    )
