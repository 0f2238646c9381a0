"""A real model that `quantize_` has been through, on the kernels that routing picks, against its dequantized twin."""

import copy

import pytest
import torch

from mx_tensor import MXInferenceConfig, dequantize_, explain_route, quantize_

SENTENCE = "A block of thirty-two numbers shares one scale, and the ferry leaves at noon. "


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.filterwarnings("error:.*portable kernels")
@pytest.mark.parametrize("weight", ["mxfp4", "mxfp6", "mxfp8"])
@torch.no_grad()
def test_it_matches_its_twin_on_the_tuned_kernels(weight, download):
    transformers, folder = pytest.importorskip("transformers"), download("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.bfloat16).cuda()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(SENTENCE * 4, return_tensors="pt").input_ids.cuda()
    original = copy.deepcopy(model)
    quantize_(model, MXInferenceConfig(weight=weight))
    twin = copy.deepcopy(model)
    dequantize_(twin)
    exact, routes = copy.deepcopy(twin).double(), set()
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda m, x: routes.add(explain_route(x[0], m.weight, m.bias).backend))
    for tokens in (2, 3, 8, 16, 32):
        ours, dense, unrounded, want = (
            m(ids[:, :tokens]).last_hidden_state.double() for m in (model, twin, original, exact)
        )
        ours, dense, unrounded = ((t - want).norm() / want.norm() for t in (ours, dense, unrounded))
        # As near to float64 as a dense model in bfloat16 is, and nearer than the weights that were not rounded.
        assert ours < min(2 * dense, unrounded), tokens
    assert routes == {"triton"}
