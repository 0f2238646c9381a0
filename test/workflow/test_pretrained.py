"""Real weights and real activations, through the kernels and through the plain route."""

import copy

import oracle
import pytest
import torch

from mx_tensor import MXInferenceConfig, quantize_

TEXTS = ["A block of thirty-two numbers shares one scale.", "The ferry leaves at noon, weather permitting."]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("weight", "activation", "backend"),
    [
        ("mxfp4", None, "triton"),
        ("mxfp8", "mxfp8", "scaled_mm"),
        ("mxfp4", "mxfp8", "triton_fp8"),
        ("mxfp6", None, "dequantize"),
        ("mxfp8", None, "portable"),
        ("mxfp4", "mxfp8", "dot_scaled"),
    ],
)
def test_routes_agree_on_a_pretrained_encoder(weight, activation, backend, download):
    transformers, folder = pytest.importorskip("transformers"), download("sentence-transformers/all-MiniLM-L6-v2")
    original = transformers.AutoModel.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    batch = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt").to("cuda")
    fast, plain = copy.deepcopy(original), copy.deepcopy(original)
    quantize_(fast, MXInferenceConfig(weight=weight, activation=activation, backend=backend))
    quantize_(plain, MXInferenceConfig(weight=weight, activation=activation, backend="torch"))

    # Layer by layer on the same inputs, since a difference in the last place grows from one layer to the next.
    compared = []
    for name, layer in fast.named_modules():
        if isinstance(layer, torch.nn.Linear):
            reference = copy.deepcopy(plain.get_submodule(name)).float()
            layer.register_forward_hook(lambda _, x, out, f=reference: compared.append((out, f(x[0].float()))))
    with torch.no_grad():
        outputs = [model(**batch).last_hidden_state.float().mean(1) for model in (fast, plain)]
    assert len(compared) == 37
    for got, want in compared:
        oracle.assert_matmul(got, want.double())
    assert torch.cosine_similarity(*outputs).min() > 0.99
