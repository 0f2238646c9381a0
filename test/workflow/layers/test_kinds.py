"""A new kind of layer takes one row of the table."""

import oracle
import torch
from torch import nn

from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, dequantize_, quantize_, to_mx
from mx_tensor.calibration.hooks import first_input
from mx_tensor.workflow.layers import kinds

FP4 = MXInferenceConfig(weight="mxfp4")


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(64, 8))

    def forward(self, x):
        return x @ self.kernel


def add_row(monkeypatch, **fields):
    row = kinds.Kind(lambda module: isinstance(module, Dense), lambda _: ["kernel"], axis=lambda _: 0, **fields)
    monkeypatch.setattr(kinds, "KINDS", (*kinds.KINDS, row))


def test_a_row_is_enough_to_quantize_run_and_dequantize(monkeypatch):
    model, x = nn.Sequential(Dense()), torch.randn(3, 64)
    rounded = to_mx(model[0].kernel.detach(), "mxfp4", "rne", axis=0).dequantize()
    config = MXInferenceConfig(weight="mxfp4", rounding="rne")
    assert quantize_(model, config).layers == ()

    add_row(monkeypatch)
    assert quantize_(model, MXQATConfig()).layers[0].skipped == "this kind of layer has no MX training or QAT"
    (layer,) = quantize_(model, config).layers
    assert (layer.name, layer.format, model[0].kernel.axis) == ("0.kernel", "mxfp4", 0)
    oracle.assert_matmul(model(x), x.double() @ rounded.double())
    dequantize_(model)
    assert not isinstance(model[0].kernel, MXTensor) and torch.equal(model[0].kernel, rounded)


def test_a_row_that_finds_its_inputs_is_calibrated_as_a_linear_layer_is(monkeypatch):
    add_row(monkeypatch, inputs=first_input)
    toy, linear, batches = Dense(), nn.Linear(64, 8, bias=False), [torch.randn(128, 64).cumsum(1)]
    linear.weight = nn.Parameter(toy.kernel.detach().t().clone())
    assert all(quantize_(model, FP4, calibration=batches).layers[0].calibrated for model in (toy, linear))
    assert torch.equal(toy.kernel.dequantize().t(), linear.weight.dequantize())
