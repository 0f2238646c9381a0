import copy
import gc
import io
import pickle
import weakref

import torch
from expecttest import assert_expected_inline
from tiny_experts import tiny_moe
from tiny_models import tiny
from torch import nn

import mx_tensor
from mx_tensor import MXInferenceConfig, dequantize_, quantize_

FP4 = MXInferenceConfig(weight="mxfp4")


def plain():
    return nn.Sequential(nn.Embedding(8, 64), nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2))


def packed():
    both = MXInferenceConfig(weight="mxfp6", activation="mxfp8", block_size=16)
    quantize_(model := plain(), {"0": both, "1": both, "2": MXInferenceConfig(weight="nvfp4")})
    return model


def test_a_model_shows_its_formats_until_it_is_plain_again():
    model = packed()
    assert_expected_inline(
        str(model),
        """\
Sequential(
  (0): Embedding(8, 64, weight=mxfp6_e2m3, block_size=16)
  (1): Linear(in_features=64, out_features=64, bias=True, weight=mxfp6_e2m3, block_size=16, activation=mxfp8_e4m3)
  (2): Linear(in_features=64, out_features=64, bias=True, weight=nvfp4)
  (3): Linear(in_features=64, out_features=2, bias=True)
)""",
    )
    assert list(map(type, model)) == list(map(type, plain()))
    dequantize_(model)
    assert str(model) == str(plain()) and b"mx_tensor" not in pickle.dumps(model)


def test_copies_and_loaded_models_show_their_own_weights(tmp_path):
    model = packed()
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Sequential, nn.Embedding, nn.Linear]):
        copies = [torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(model), plain()]
    mx_tensor.save(model, tmp_path / "model.safetensors")
    mx_tensor.load(copies[-1], tmp_path / "model.safetensors")
    want = str(model)
    model[1].weight = nn.Parameter(torch.zeros(64, 64))
    assert str(model[1]) == str(plain()[1])
    assert [str(each) for each in copies] == [want] * 3


def test_a_deleted_model_is_freed_at_once():
    model = packed()
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(model[1])
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_the_layers_of_transformers(tmp_path):
    quantize_(gpt2 := tiny("GPT2"), FP4)
    quantize_(moe := tiny_moe("Qwen3Moe"), FP4)
    moe.save_pretrained(tmp_path)
    experts = mx_tensor.from_pretrained(tmp_path).model.layers[0].mlp.experts
    assert str(gpt2.transformer.h[0].mlp.c_fc) == "Conv1D(nf=256, nx=64, weight=mxfp4)"
    assert "gate_up_proj=mxfp4, down_proj=mxfp4" in str(experts)
    dequantize_(gpt2)
    assert str(gpt2) == str(tiny("GPT2"))
