"""Experts without transformers' decorator, whose own forward runs on packed weights."""

import copy
import inspect

import pytest
import torch
from tiny_experts import TOKENS, assert_near, logits, packed_names
from tiny_models import assert_same, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, dequantize_, on_fallback, quantize_, to_mx
from mx_tensor.cli import main

FP4 = MXInferenceConfig(weight="mxfp4")
COMPRESSED = "--layout=compressed-tensors"
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
DBRX = {"vocab_size": 96, "d_model": 64, "n_heads": 2, "n_layers": 1, "initializer_range": 0.1}
DBRX |= {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}}
LONGCAT = {"num_layers": 1, "num_hidden_layers": 2, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32, "moe_topk": 2}
LONGCAT |= {"n_routed_experts": 4, "zero_expert_num": 2, "q_lora_rank": 32, "kv_lora_rank": 32, "head_dim": 16}
LONGCAT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32}
# The config's fields, and how many weights the experts have. Aria and LongCat have the decorator in newer versions.
FAMILIES = {
    "Llama4": (SIZES | {"num_local_experts": 4, "intermediate_size_mlp": 96}, 2),
    "JetMoe": (SIZES | {"num_local_experts": 4, "kv_channels": 32, "num_attention_heads": 4}, 4),
    "Dbrx": (DBRX | {"ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 2}}, 3),
    "AriaText": (SIZES | {"moe_num_experts": 4}, 2),
    "LongcatFlash": (SIZES | LONGCAT, 2),
}
NEVER_DECORATED = ["Llama4", "JetMoe", "Dbrx"]


def tiny(family, dtype=torch.float32, **changes):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    return model_class(model_class.config_class(**copy.deepcopy(FAMILIES[family][0] | changes))).to(dtype).eval()


def experts_of(model):
    return {name for name, p in model.named_parameters() if p.ndim == 3 or ".experts.mlp." in name}


def twin_of(model):
    dequantize_(twin := copy.deepcopy(model))
    assert not packed_names(twin)
    return twin


@pytest.mark.parametrize("weight", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_they_stay_packed_and_match_the_twin(family, weight, device):
    report = quantize_(model := tiny(family).to(device), MXInferenceConfig(weight=weight))
    assert len(experts_of(model) & packed_names(model)) == FAMILIES[family][1]
    assert not experts_of(model) & {name for part in report.dense for name in part.names}
    assert not any("router" in name for name in packed_names(model))
    twin, options = twin_of(model), {"inputs": TOKENS[1:].to(device), "max_new_tokens": 3, "do_sample": False}
    with on_fallback("raise"):
        got, tokens = logits(model, device), model.generate(**options)
    assert_near(got, logits(twin, device))
    assert torch.equal(tokens, twin.generate(**options))


@pytest.mark.parametrize("family", NEVER_DECORATED)
def test_bfloat16_and_the_gradient_of_the_input(family, device):
    quantize_(model := tiny(family, torch.bfloat16).to(device), FP4)
    x, results = torch.randn(2, 7, 64, device=device, dtype=torch.bfloat16, requires_grad=True), []
    for each in (model, twin_of(model)):
        block = next(m for name, m in each.named_modules() if name.endswith(("0.feed_forward", "0.mlp", "0.ffn")))
        out = out[0] if isinstance(out := block(x), tuple) else out
        results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    for got, want in zip(*results, strict=True):
        assert_near(got, want, 3e-2)


@pytest.mark.parametrize(("family", "name"), [("inkling", "InklingSharedExperts"), ("step3p7", "Step3p7Experts")])
def test_the_experts_of_larger_models_alone(family, name, device):
    source = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "n_shared_experts": 2, "num_local_experts": 2}
    if "layer_idx" in inspect.signature(getattr(source, name)).parameters:
        pytest.skip("this version has the decorator")
    experts = getattr(source, name)(transformers.PreTrainedConfig(**sizes, hidden_act="silu")).to(device)
    for p in experts.parameters():
        torch.nn.init.normal_(p, std=0.1)
    quantize_(experts, FP4)
    assert len(packed_names(experts)) == len([*experts.parameters()])
    x, (weights, index) = torch.randn(9, 64, device=device), torch.rand(9, 2, device=device).topk(2)
    inputs = (x, weights) if family == "inkling" else (x, index, weights)
    with on_fallback("raise"):
        got = experts(*inputs)
    assert_near(got, twin_of(experts)(*inputs))


def test_activations_are_cast(device):
    quantize_(model := tiny("Llama4").to(device), MXInferenceConfig(weight="mxfp4", activation="mxfp4"))
    experts, x = model.model.layers[0].feed_forward.experts, torch.randn(4, 5, 64, device=device)

    def times(rows, stack):
        return to_mx(rows, "mxfp4", "rne").dequantize() @ stack.dequantize()

    gate, up = times(x, experts.gate_up_proj).chunk(2, -1)
    want = times(torch.nn.functional.silu(gate) * up, experts.down_proj)
    assert_near(experts(x.flatten(0, 1)), want.flatten(0, 1), 2e-2)


def test_blocks_never_span_two_of_dbrx_s_experts():
    model = tiny("Dbrx", ffn_config={"hidden_size": 64, "ffn_hidden_size": 48})
    skipped = {layer.name.rpartition(".")[2]: layer.skipped for layer in quantize_(model, FP4).layers}
    assert skipped["w2"] == "the model cuts it into pieces of 48, which are not whole blocks of 32"
    assert skipped["w1"] is None
    with on_fallback("raise"):
        logits(model)


@pytest.mark.parametrize("family", ["JetMoe", "Dbrx"])
def test_calibration_reports_those_that_it_rounds_plainly(family):
    quantize_(plain := copy.deepcopy(model := tiny(family)), FP4)
    report = quantize_(model, FP4, calibration=[torch.randint(96, (4, 32))])
    assert sum(layer.calibrated is False for layer in report.layers) == FAMILIES[family][1]
    assert all(torch.equal(model.get_parameter(name), plain.get_parameter(name)) for name in experts_of(model))


def test_qat_leaves_them():
    report = quantize_(tiny("JetMoe"), MXQATConfig(weight="mxfp4"))
    assert sum("experts have no MX training" in (layer.skipped or "") for layer in report.layers) == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_to_and_from_a_checkpoint(family, tmp_path):
    (model := tiny(family, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    quantize_(model, FP4)
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--weight", "mxfp4"])
    with on_fallback("raise"):
        model.save_pretrained(tmp_path / "saved")
        mx_tensor.save(model, tmp_path / "one.safetensors")
        mx_tensor.load(filled := tiny(family, torch.bfloat16), tmp_path / "one.safetensors")
        loaded = [filled, *(mx_tensor.from_pretrained(tmp_path / name) for name in ("saved", "command"))]
    loaded.append(mx_tensor.from_pretrained(tmp_path / "dense", quantization_config=FP4))
    for other in loaded:
        assert_same(other, model)


@pytest.mark.filterwarnings("error:.*stays dense")
def test_inkling_whose_checkpoints_interleave_two_stacks(tmp_path):
    text = SIZES | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 32, "rel_extent": 16}
    text |= {"moe_intermediate_size": 32, "n_routed_experts": 4, "num_experts_per_tok": 2}
    config = transformers.InklingConfig(
        text_config=text | {"mlp_layer_types": ["sparse"]},
        vision_config={"n_layers": 2, "patch_size": 4, "temporal_patch_size": 2, "hidden_size": 64},
        audio_config={"n_mel_bins": 2, "mel_vocab_size": 4},
    )
    (model := transformers.InklingForConditionalGeneration(config).eval()).save_pretrained(tmp_path / "dense")
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--weight", "mxfp4"])
    quantize_(model, FP4)
    model.save_pretrained(tmp_path / "saved")
    assert sum("shared_experts" in name for name in packed_names(model)) == 3
    for name in ("command", "saved"):
        assert_same(type(model).from_pretrained(tmp_path / name), copy.deepcopy(model))


def test_a_checkpoint_with_dense_experts_loads_so(tmp_path):
    quantize_(model := tiny("Llama4", torch.bfloat16), {"*.experts": None, "*": FP4})
    model.save_pretrained(tmp_path)
    assert_same(mx_tensor.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("family", FAMILIES)
def test_compressed_tensors_holds_them_dense(family, tmp_path, capsys):
    (model := tiny(family, torch.bfloat16)).save_pretrained(tmp_path / "dense")
    if any(hasattr(module, "is_transposed") for module in model.modules()):
        pytest.skip("this version has the decorator")
    original, names = copy.deepcopy(model), experts_of(model)
    quantize_(model, FP4)
    with pytest.warns(UserWarning, match="no packed form for the experts .* written dense") as caught:
        mx_tensor.export(model, tmp_path / "export", layout="compressed-tensors")
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--weight=mxfp4", COMPRESSED])
    assert len(caught) == capsys.readouterr().err.count("mx-tensor: warning") == 1
    assert names <= packed_names(model)
    for folder, source in (("export", twin_of(model)), ("command", original)):
        loaded = mx_tensor.from_pretrained(tmp_path / folder)
        assert packed_names(loaded) == packed_names(model) - names
        assert all(torch.equal(loaded.get_parameter(name), source.get_parameter(name)) for name in names)


def test_what_cannot_be_written_is_refused(tmp_path):
    quantize_(model := tiny("Llama4", torch.bfloat16), {"*.experts": FP4})
    with pytest.raises(ValueError, match="would store all of this model's packed weights dense"):
        mx_tensor.export(model, tmp_path / "out", layout="compressed-tensors")
    with pytest.raises(ValueError, match="holds only gpt-oss models"):
        mx_tensor.export(model, tmp_path / "out", layout="gpt-oss")
    model.save_pretrained(tmp_path / "packed")
    with pytest.raises(SystemExit, match=r"experts.down_proj.*only stacks.*'\*.experts' to None"):
        main(["convert", str(tmp_path / "packed"), str(tmp_path / "out"), COMPRESSED])
