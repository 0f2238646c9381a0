import copy

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

from mx_tensor import MXInferenceConfig, MXTrainingConfig, dequantize_, quantize_


def test_parameters_and_optimizers_carry_over():
    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model, x = nn.Sequential(nn.Linear(3, 40), nn.ReLU(inplace=True), nn.Linear(40, 8)), torch.randn(9, 3)
    resumed, parameters, optimizer = (
        copy.deepcopy(model),
        dict(model.named_parameters()),
        torch.optim.Adam(model.parameters()),
    )
    for each in (model, resumed):
        quantize_(each, MXTrainingConfig())
    assert all(p is parameters[name] for name, p in model.named_parameters())
    step(model, optimizer)
    resumed.load_state_dict(model.state_dict())
    (other := torch.optim.Adam(resumed.parameters())).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)
    step(resumed, other)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)

    dequantize_(model)
    quantize_(resumed, MXInferenceConfig())
    assert [type(each[2]) for each in (model, resumed)] == [nn.Linear] * 2
    assert model[2].weight is parameters["2.weight"]


def test_report_repr_and_bad_configs():
    model = nn.ModuleDict({"block": nn.TransformerEncoderLayer(64, 2, 32), "lm_head": nn.Linear(64, 2)})
    lines = [str(quantize_(model, MXTrainingConfig(high_precision="weight_gradient"))), repr(model.block.linear1)]
    assert not model.block.activation_relu_or_gelu
    for fields in ({"high_precision": ["wgrad"]}, {"gradient_rounding": "up"}):
        with pytest.raises(ValueError) as error:
            MXTrainingConfig(**fields)
        lines.append(str(error.value))
    assert_expected_inline(
        "\n".join(lines),
        """\
layer                     shape   format       bytes  SQNR
block.self_attn.in_proj   192x64  -           49,152     -  skipped: only nn.Linear itself trains in MX, not MultiheadAttention
block.self_attn.out_proj  64x64   -           16,384     -  skipped: only nn.Linear itself trains in MX, not NonDynamicallyQuantizableLinear
block.linear1             32x64   mxfp8_e4m3   8,192     -
block.linear2             64x32   mxfp8_e4m3   8,192     -
lm_head                   2x64    -              512     -  skipped: the output head
Quantized 2 of 5 layers: 82,432 -> 82,432 bytes.
MXTrainingLinear(in_features=64, out_features=32, bias=True, activation=mxfp8_e4m3/rceil, weight=mxfp8_e4m3/rceil, gradient=mxfp8_e4m3/rceil, high_precision=('weight_gradient',))
unknown product 'wgrad' in high_precision; use output, input_gradient, weight_gradient
unknown rounding 'up'; use one of floor, ceil, rne (or even), rceil""",
    )
