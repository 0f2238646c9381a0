"""`generate` with a static cache, which transformers compiles."""

import pytest
import torch
from tiny_models import tiny, transformers

from mx_tensor import MXInferenceConfig, MXTensor, quantize_


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.utils.counters.clear()
    torch.compiler.reset()


def quantized_llama(device):
    model = tiny("Llama", tie_word_embeddings=False, eos_token_id=None).to(device)
    quantize_(model, MXInferenceConfig(weight="mxfp4"))
    return model


def assert_generates_as_eager(model, **options):
    """Compares logits along the tokens that were chosen, since random weights leave the best two close."""
    prompt = torch.randint(96, (2, 7), device=model.device)
    options |= {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got = model.generate(prompt, attention_mask=torch.ones_like(prompt), cache_implementation="static", **options)
    with torch.no_grad():
        want = model(got.sequences[:, :-1]).logits[:, 6:].float()
    torch.testing.assert_close(torch.stack(got.logits, 1), want, rtol=0, atol=0.05 * want.abs().max().item())


def test_one_graph_takes_the_parts_and_sees_new_weights():
    graphs = []

    def backend(graph, inputs):
        graphs.append([type(t) for t in inputs if isinstance(t, MXTensor) or t.dtype == torch.uint8])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model, config = quantized_llama("cpu"), transformers.CompileConfig(fullgraph=True, mode=None)
    torch._dynamo.register_backend(backend, name="mx_tensor_test_static_cache")
    config.backend, config._compile_all_devices = "mx_tensor_test_static_cache", True
    for assign in (False, True, False):
        assert_generates_as_eager(model, compile_config=config)
        model.load_state_dict(quantized_llama("cpu").state_dict(), assign=assign)
    assert graphs == [[torch.Tensor] * 2 * sum(isinstance(p, MXTensor) for p in model.parameters())]


@pytest.mark.gpu
def test_cuda_graphs_see_new_weights():
    model, counters = quantized_llama("cuda"), torch._dynamo.utils.counters
    for assign in (False, True, False):
        assert_generates_as_eager(model)
        model.load_state_dict(quantized_llama("cuda").state_dict(), assign=assign)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
