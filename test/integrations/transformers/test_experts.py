"""Mixture-of-experts models. Each is compared with a dense twin that runs transformers' own loop."""

import copy
import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_experts import TOKENS, assert_near, dense_twin, logits, packed_names, tiny_moe
from tiny_models import assert_same, transformers
from torch.utils._python_dispatch import TorchDispatchMode

import mx_tensor
from mx_tensor import MXInferenceConfig, dequantize_, on_fallback, quantize_, to_mx
from mx_tensor.cli import main

FP4 = MXInferenceConfig(weight="mxfp4")
FAMILIES = ["GptOss", "Mixtral", "Qwen3Moe"]
EXPERTS = {f"model.layers.{i}.mlp.experts.{name}" for i in range(2) for name in ("gate_up_proj", "down_proj")}


def packed(family, device="cpu", config=FP4, **changes):
    quantize_(model := tiny_moe(family, **changes).to(device), config)
    return model


def routed(device, tokens=9):
    weights, index = torch.rand(tokens, 4, device=device).topk(2)
    return torch.randn(tokens, 64, device=device), index, weights


@pytest.mark.parametrize(("family", "axis"), [("GptOss", 1), ("Mixtral", 2), ("Qwen3Moe", 2)])
def test_blocks_run_along_the_sum_and_the_report_counts_them(family, axis):
    before = dict((model := tiny_moe(family)).named_parameters())
    report = {layer.name: layer for layer in quantize_(model, FP4).layers}
    for name in EXPERTS:
        got, dense = model.get_parameter(name), before[name].detach()
        want = to_mx(dense, "mxfp4", "rne", axis).dequantize()
        assert torch.equal(got.dequantize(), want) and got.qdata.movedim(axis, 2).is_contiguous()
        assert (report[name].shape, report[name].bytes_after) == (dense.shape, dense.numel() * 17 // 32)
        assert report[name].sqnr_db == pytest.approx(20 * (dense.norm() / (dense - want).norm()).log10().item(), 1e-4)


@pytest.mark.parametrize("family", [*FAMILIES, "NemotronH"])
def test_every_implementation_matches_the_twin(family, device):
    model = packed(family, device)
    want = logits(dense_twin(model), device)
    assert model.config._experts_implementation == "mx_tensor"
    for implementation in ("mx_tensor", "eager", "grouped_mm", "batched_mm"):
        model.set_experts_implementation(implementation)
        with on_fallback("raise"):
            assert_near(logits(model, device), want)


@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family, device):
    torch.compiler.reset()
    model = packed(family, device, num_hidden_layers=1)
    backend = "inductor" if (device, family) == ("cuda", "GptOss") else "aot_eager"
    with on_fallback("raise"):
        got = logits(torch.compile(model, fullgraph=True, backend=backend), device)
    assert_near(got, logits(dense_twin(model), device))


def test_activations_are_cast_whichever_implementation_runs(device):
    torch.compiler.reset()
    model = packed("Mixtral", device, MXInferenceConfig(weight="mxfp4", activation="mxfp4"))
    experts, (x, index, weights) = model.model.layers[0].mlp.experts, routed(device)

    def times(rows, stack):
        return torch.einsum("tek,tenk->ten", to_mx(rows, "mxfp4", "rne").dequantize(), stack.dequantize()[index])

    gate, up = times(x[:, None].expand(-1, 2, -1), experts.gate_up_proj).chunk(2, -1)
    want = (times(torch.nn.functional.silu(gate) * up, experts.down_proj) * weights[..., None]).sum(1)
    for implementation in ("mx_tensor", "eager", "batched_mm", "grouped_mm"):
        model.set_experts_implementation(implementation)
        assert_near(experts(x, index, weights), want, 2e-2)
    assert_near(torch.compile(experts, fullgraph=True, backend="aot_eager")(x, index, weights), want, 2e-2)


def test_generation_never_gathers_or_decodes_a_stack(device):
    model, seen = packed("GptOss", device), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if any(isinstance(t, mx_tensor.MXTensor) and t.ndim == 3 for t in args):
                seen.add(op)
            return op(*args, **kwargs or {})

    options = {"inputs": TOKENS[:1].to(device), "max_new_tokens": 3, "do_sample": False}
    with Watch():
        got = model.generate(**options)
    assert seen == {torch.ops.aten._grouped_mm.default}
    assert torch.equal(got, dense_twin(model).generate(**options))


@pytest.mark.gpu
def test_the_host_never_waits():
    experts = packed("GptOss", "cuda", dtype=torch.bfloat16).model.layers[0].mlp.experts
    x, index, weights = routed("cuda")
    want = experts(x.bfloat16(), index, weights)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = experts(x.bfloat16(), index, weights)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, want)


def test_no_tokens_and_slots_without_an_expert(device):
    model = packed("GptOss", device)
    experts, twin = (m.model.layers[0].mlp.experts for m in (model, dense_twin(model)))
    assert experts(*routed(device, 0)).shape == (0, 64)
    x, index, weights = routed(device)
    weights[::2, 1] = 0
    assert_near(experts(x, index.masked_fill(weights == 0, 4), weights), twin(x, index, weights))


def test_patterns_and_filters_choose_among_experts(device):
    model = tiny_moe("Mixtral").to(device)
    quantize_(model, {"*.0.mlp.experts.down_proj": FP4})
    assert packed_names(model) == {"model.layers.0.mlp.experts.down_proj"}
    assert_near(logits(model, device), logits(dense_twin(model), device))
    quantize_(model, MXInferenceConfig(weight="mxfp8"), lambda module, name: name.endswith("experts"))
    assert packed_names(model) == EXPERTS
    assert_near(logits(model, device), logits(dense_twin(model), device))


@pytest.mark.parametrize(
    ("family", "router"), [("Qwen2Moe", "mlp.shared_expert_gate"), ("HunYuanMoEV1", "mlp.gate.wg")]
)
def test_routers_stay_dense_unless_named(family, router):
    model, name = tiny_moe(family), f"model.layers.1.{router}"
    skipped = {layer.name: layer.skipped for layer in quantize_(model, FP4).layers if layer.skipped}
    assert skipped[name] == "a router" and all(other.endswith((router, "lm_head", "embed_tokens")) for other in skipped)
    quantize_(model, {name: FP4})
    assert f"{name}.weight" in packed_names(model)


@pytest.mark.parametrize("family", ["GptOss", "Mixtral"])
def test_sensitivity(family):
    model = tiny_moe(family, num_hidden_layers=1)
    names = {name for name in EXPERTS if ".0." in name}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        study = mx_tensor.sensitivity(model, [TOKENS], ["mxfp4", "mxfp8"])
    effects = [layer.effect for layer in study.layers if layer.name in names]
    assert len(effects) == 2 and all(0 < 4 * effect["mxfp8_e4m3"] < effect["mxfp4"] for effect in effects)


def test_dequantizing_one_layer_leaves_the_others_their_implementation():
    model = tiny_moe("Mixtral")
    before = model.config._experts_implementation
    quantize_(model, FP4)
    dequantize_(model.model.layers[0])
    assert model.config._experts_implementation == "mx_tensor"
    dequantize_(model.model.layers[1])
    dequantize_(model)
    assert model.config._experts_implementation == before


def test_unknown_experts_are_named_and_keep_their_router():
    experts = type("OtherExperts", (torch.nn.Module,), {})()
    experts.weight = torch.nn.Parameter(torch.ones(2, 64, 64))
    block = torch.nn.ModuleDict(
        {"experts": experts, "router": torch.nn.Linear(64, 2), "shared": torch.nn.Linear(64, 8)}
    )
    with pytest.warns(UserWarning, match="the experts experts stay dense"):
        assert [layer.skipped for layer in quantize_(block, FP4).layers] == ["a router", None]


def test_the_command_notices_a_missing_expert(tmp_path):
    tiny_moe("Mixtral").save_pretrained(tmp_path / "dense")
    file = tmp_path / "dense" / "model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if ".experts.2." not in name}, file)
    with pytest.raises(SystemExit, match="lacks some of the experts"):
        main(["quantize", str(file.parent), str(tmp_path / "out"), "--weight", "mxfp4"])


def test_copies_and_dequantize_keep_track_of_the_implementation():
    model = tiny_moe("Mixtral")
    default = model.config._experts_implementation
    quantize_(model, FP4)
    # A new process registers the implementation as it imports mx_tensor for this name.
    assert b"mx_tensor.integrations.transformers.experts" in pickle.dumps(model.model.layers[0].mlp)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(twin), logits(model))
        dequantize_(twin)
        assert twin.config._experts_implementation == default and b"mx_tensor" not in pickle.dumps(twin)
    assert model.config._experts_implementation == "mx_tensor" and "mx_tensor" not in model.config.to_json_string(False)
    twin.set_experts_implementation("eager")
    quantize_(twin, FP4)
    assert twin.config._experts_implementation == "eager"


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("GptOss", {"target_modules": ["q_proj", "v_proj"]}),
        ("Qwen3Moe", {"target_modules": ["q_proj", "v_proj"]}),
        ("GptOss", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("Qwen3Moe", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_adapters_get_the_gradients_of_the_twin(family, targets, device):
    peft, model, gradients = pytest.importorskip("peft"), packed(family, device), []
    for base in (dense_twin(model), model):
        torch.manual_seed(1)
        tuned = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
        tuned(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in tuned.parameters() if p.requires_grad]))
    assert_near(gradients[1], gradients[0], 1e-2)
    assert len([name for name in packed_names(tuned) if ".experts." in name]) == 4
    want = logits(tuned, device)
    assert_near(logits(tuned.merge_and_unload(), device), want)


def test_an_adapter_on_experts_cannot_drop_their_activation_cast():
    peft = pytest.importorskip("peft")
    model = packed("GptOss", config=MXInferenceConfig(weight="mxfp4", activation="mxfp8"))
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]))
    with pytest.raises(RuntimeError, match="down_proj; quantize that weight without an activation format"):
        logits(tuned)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_way_to_and_from_a_checkpoint(family, tmp_path):
    model = tiny_moe(family, torch.bfloat16)
    model.save_pretrained(tmp_path / "dense", max_shard_size="100KB")
    quantize_(model, FP4)
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "command"), "--weight", "mxfp4"])
    with on_fallback("raise"):
        model.save_pretrained(tmp_path / "saved")
        mx_tensor.save(model, tmp_path / "one.safetensors")
        mx_tensor.load(filled := tiny_moe(family, torch.bfloat16), tmp_path / "one.safetensors")
        loaded = [filled, *(mx_tensor.from_pretrained(tmp_path / name) for name in ("saved", "command"))]
        loaded.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    config = mx_tensor.MXQuantizationConfig(FP4)
    loaded.append(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config))
    for other in loaded:
        assert other.config._experts_implementation == "mx_tensor"
        assert_same(other, model)
    assert "implementation" not in (tmp_path / "saved/config.json").read_text()
    if family == "Mixtral":
        stored = load_file(tmp_path / "saved/model.safetensors")
        assert stored["model.layers.1.block_sparse_moe.experts.3.w2.weight"].shape == (64, 3, 16)

    main(["dequantize", str(tmp_path / "command"), str(tmp_path / "plain")])
    dequantize_(model)
    assert_same(type(model).from_pretrained(tmp_path / "plain"), model)


def test_the_command_on_experts_without_a_gate(tmp_path):
    (model := tiny_moe("NemotronH")).save_pretrained(tmp_path / "dense")
    main(["quantize", str(tmp_path / "dense"), str(tmp_path / "packed"), "--weight", "mxfp4"])
    quantize_(model, FP4)
    assert "model.layers.1.mixer.experts.up_proj" in packed_names(model)
    assert_same(mx_tensor.from_pretrained(tmp_path / "packed"), model)
