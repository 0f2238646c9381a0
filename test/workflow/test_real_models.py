"""Pretrained models of four families. MX_TEST_LARGE=1 adds the larger ones, and compiles all with Inductor."""

import copy
import math
import os

import pytest
import torch
import torch.nn.functional as F

from mx_tensor import MXInferenceConfig, MXTensor, dequantize_, on_fallback, quantize_

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
IN_FULL = os.environ.get("MX_TEST_LARGE") == "1"
LARGE = pytest.mark.skipif(not IN_FULL, reason="set MX_TEST_LARGE=1")
TEXT = "The capital of France is Paris, and the capital of Italy is"


def text(name):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt"))


def picture(name):
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    return {"pixel_values": torch.stack([(9 * x).sin(), (x * x + y * y < 0.4).float(), y])[None]}


def sound(name):
    chirp = (2 * math.pi * 200 * torch.linspace(0, 2, 32000) ** 2).sin()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(chirp.numpy(), sampling_rate=16000, return_tensors="pt")
    return {"input_features": features.input_features, "decoder_input_ids": torch.tensor([[50258, 50259, 50359]])}


# The name, its class, its inputs, and the layers to convert, counted from its architecture.
MODELS = [
    ("distilbert/distilgpt2", "AutoModelForCausalLM", text, 6 * 4),
    ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", text, 6 * 6 + 1),
    ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", sound, 4 * 6 + 4 * 10),
    pytest.param("openai-community/gpt2", "AutoModelForCausalLM", text, 12 * 4, marks=LARGE),
    pytest.param("google-bert/bert-base-uncased", "AutoModelForMaskedLM", text, 12 * 6 + 1, marks=LARGE),
    pytest.param("google/vit-base-patch16-224", "AutoModelForImageClassification", picture, 12 * 6 + 1, marks=LARGE),
]


def stored_bytes(model):
    return sum(p.qdata.nbytes + p.scale.nbytes if isinstance(p, MXTensor) else p.nbytes for p in model.parameters())


def similarity(a, b):
    """Of outputs less their means, since logits share an offset that would hide any error."""
    return F.cosine_similarity(*((t - t.mean(-1, keepdim=True)).flatten() for t in (a, b)), dim=0)


@pytest.mark.parametrize(("name", "kind", "make_inputs", "layers"), MODELS)
@torch.no_grad()
def test_it_shrinks_and_runs_eager_compiled_and_offloaded(name, kind, make_inputs, layers, download):
    folder = download(name)
    model, inputs = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32), make_inputs(folder)
    original, size = model(**inputs)[0], stored_bytes(model)
    report = quantize_(model, MXInferenceConfig(weight="mxfp8"))
    converted = [layer for layer in report.layers if layer.format]
    assert len(converted) == layers
    assert size - stored_bytes(model) == sum(math.prod(layer.shape) for layer in converted) * (32 - 8.25) / 8

    with on_fallback("raise"):
        eager = model(**inputs)[0]
        # Tracing is most of this test's time, so by default only the smallest model is compiled.
        if IN_FULL or kind == "AutoModel":
            compiled = torch.compile(model, backend="inductor" if IN_FULL else "aot_eager")(**inputs)[0]
            torch.testing.assert_close(compiled, eager, rtol=1e-3, atol=1e-3)
    assert similarity(eager, original) > 0.98

    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device("cpu"))
    assert torch.equal(offloaded(**inputs)[0], eager)
    if model.can_generate() and kind != "AutoModelForMaskedLM":
        prompt = {key: value for key, value in inputs.items() if key != "decoder_input_ids"}
        # Whisper's generate does not work offloaded, whatever the weights.
        runs = [model] if make_inputs is sound else [model, offloaded]
        tokens = [run.generate(**prompt, max_new_tokens=4, do_sample=False).tolist() for run in runs]
        dequantize_(model)
        assert tokens == [model.generate(**prompt, max_new_tokens=4, do_sample=False).tolist()] * len(runs)
