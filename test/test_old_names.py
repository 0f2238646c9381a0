"""Pickles that commit 4411328 wrote, with torch 2.11 and transformers 5.17. They name our modules and classes."""

import pickle
from pathlib import Path

import pytest
import torch

import mx_tensor
from mx_tensor import Format, MXInferenceConfig, MXQATConfig, MXTensor, MXTrainingConfig, Rounding, dequantize_

transformers = pytest.importorskip("transformers")
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("kind", ["inference", "training", "qat"])
@pytest.mark.parametrize("family", ["", "attention_"])
def test_a_whole_model_gives_the_outputs_that_it_gave_and_can_be_made_plain(family, kind):
    model, x, want = torch.load(FIXTURES / "whole_models_v1.pt", weights_only=False)[family + kind].values()
    got = model(x)
    torch.testing.assert_close(got, want)
    assert any(isinstance(p, MXTensor) for p in model.parameters()) == (kind == "inference")
    got.square().sum().backward()
    assert all(p.grad is not None for p in model.parameters() if not isinstance(p, MXTensor))
    dequantize_(model)
    assert b"mx_tensor" not in pickle.dumps(model)
    assert not torch.allclose(model(x), want)


@pytest.mark.parametrize("name", ["quantized", "loaded", "quantized_on_load"])
def test_a_whole_mixture_of_experts_gives_the_outputs_that_it_gave(name):
    saved = torch.load(FIXTURES / "whole_moe_models_v1.pt", weights_only=False)[name]
    model, experts = saved["model"], saved["model"].model.layers[0].mlp.experts
    assert experts.down_proj.format == "mxfp4"
    with torch.no_grad(), mx_tensor.on_fallback("raise"):
        torch.testing.assert_close(experts(*saved["routed"]), saved["experts_output"])
        # transformers' own attention does not run from the pickle of another version.
        if transformers.__version__.startswith("5.17."):
            torch.testing.assert_close(model(saved["input"]).logits, saved["output"])
    dequantize_(model)
    assert not any(isinstance(p, MXTensor) for p in model.parameters())


def test_configs_and_reports_load():
    *configs, route, report, sensitivity, for_transformers = pickle.loads((FIXTURES / "configs_v1.pkl").read_bytes())
    assert configs == [
        MXInferenceConfig(weight="mxfp4", activation="mxfp8", rounding="rne", block_size=16, backend="torch"),
        MXQATConfig(weight="mxfp6"),
        MXTrainingConfig(gradient="mxfp8_e5m2", stochastic=["gradient"], high_precision=["output"]),
        Format.mxfp4,
        Rounding.RCEIL,
    ]
    assert str(route) == "torch: there are no kernels for cpu"
    assert "Quantized 2 of 2 layers: 5,120 -> 680 bytes." in str(report)
    assert sensitivity.propose(8.25).keys() == {"0", "2"}
    assert isinstance(for_transformers, mx_tensor.MXQuantizationConfig)
    assert for_transformers.patterns == {"*": MXInferenceConfig(weight="mxfp4")}
