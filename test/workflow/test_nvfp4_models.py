"""NVFP4 through quantize_, calibration, QAT, LoRA and transformers."""

import copy

import oracle
import pytest
import torch
from oracle import assert_identical
from tiny_decoders import tiny_decoder
from tiny_experts import TOKENS, assert_near, dense_twin, logits, tiny_moe
from tiny_models import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mx_tensor
from mx_tensor import MXInferenceConfig, MXQATConfig, MXTensor, dequantize_, quantize_, sensitivity

NVFP4 = MXInferenceConfig(weight="nvfp4")
BOTH = {"weight": "nvfp4", "activation": "nvfp4"}
GROUPS = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]]
GROUPS += [["self_attn.o_proj"], ["mlp.down_proj"]]


def llama():
    return tiny_decoder(quantization=None)


def assert_shared(model, original, is_plainly_rounded=True):
    for layer, dense_layer in zip(model.model.layers, original.model.layers, strict=True):
        for names in GROUPS:
            dense = [dense_layer.get_submodule(name).weight for name in names]
            shared = oracle.nvfp4_tensor_scale(torch.cat(dense))
            for name, weight in zip(names, dense, strict=True):
                packed = layer.get_submodule(name).weight
                assert packed.tensor_scale.item() == shared
                if is_plainly_rounded:
                    assert_identical(packed.dequantize(), oracle.nvfp4_round_trip(weight, shared))


def test_layers_that_engines_join_share_a_tensor_scale():
    model = copy.deepcopy(original := llama())
    report = quantize_(model, NVFP4)
    assert_shared(model, original)
    assert report.layers[1].bytes_after == 64 * (32 + 4 + 4)


@pytest.mark.parametrize(("growth", "still_shares"), [(1.1, True), (1.5, False)])
def test_a_layer_that_is_packed_later_takes_its_siblings_scale_if_it_fits(growth, still_shares):
    model = nn.ModuleDict({"q_proj": checkpoint_wrapper(nn.Linear(32, 8)), "k_proj": nn.Linear(32, 8)})
    model.q_proj.weight.data[0, 0] = 2.0
    quantize_(model, NVFP4)
    assert model.k_proj.weight.tensor_scale == model.q_proj.weight.tensor_scale
    dequantize_(model.q_proj)
    model.q_proj.weight.data *= growth
    quantize_(model, NVFP4)
    assert (model.k_proj.weight.tensor_scale == model.q_proj.weight.tensor_scale) == still_shares


def test_layers_share_it_when_quantized_as_they_load(tmp_path):
    (original := llama()).save_pretrained(tmp_path / "dense")
    config = mx_tensor.MXQuantizationConfig(NVFP4)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense", quantization_config=config)
    assert_shared(model, original)
    model.save_pretrained(tmp_path / "packed")
    assert_shared(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed"), original)


@pytest.mark.parametrize("fields", [{"weight": "nvfp4"}, BOTH])
def test_calibration_lowers_the_error_and_keeps_the_shared_scale(fields):
    original, batches = llama(), list(torch.randint(96, (4, 4, 32)))
    plain, model = copy.deepcopy(original), copy.deepcopy(original)
    quantize_(plain, MXInferenceConfig(**fields))
    quantize_(model, MXInferenceConfig(**fields), calibration=batches)
    assert_shared(model, original, is_plainly_rounded=False)
    with torch.no_grad():
        tokens = torch.cat(batches)
        before, after = ((each(tokens).logits - original(tokens).logits).norm() for each in (plain, model))
    assert after < 0.9 * before


def test_sensitivity_puts_it_between_mxfp4_and_mxfp6():
    report = sensitivity(llama(), [TOKENS], ["mxfp6", "nvfp4", "mxfp4"])
    layer = report.layers[0]
    assert list(layer.bytes) == ["mxfp4", "nvfp4", "mxfp6_e2m3"]
    assert list(layer.bytes.values()) == sorted(layer.bytes.values())
    assert list(layer.sqnr_db.values()) == sorted(layer.sqnr_db.values())
    assert "nvfp4" in {config.weight for config in report.propose(5).values()}


@pytest.mark.parametrize("family", ["GptOss", "Mixtral", "Qwen3Moe"])
def test_experts_each_have_a_tensor_scale_and_save(family, tmp_path, device):
    model = tiny_moe(family)
    experts = model.model.layers[0].mlp.experts
    want = oracle.nvfp4_tensor_scale(experts.gate_up_proj, (1, 2))
    quantize_(model.to(device), NVFP4)
    assert_identical(experts.gate_up_proj.tensor_scale, torch.tensor(want).float())
    assert_near(logits(model, device), logits(dense_twin(model), device), 1e-4)
    model.save_pretrained(tmp_path)
    loaded = mx_tensor.from_pretrained(tmp_path).to(device)
    assert isinstance(loaded.model.layers[0].mlp.experts.gate_up_proj, MXTensor)
    assert_identical(logits(loaded, device), logits(model, device))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.attention = nn.Embedding(96, 32), nn.MultiheadAttention(32, 2)
        self.conv = transformers.pytorch_utils.Conv1D(32, 32)

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens))
        return self.attention(x, x.flip(1), x.flip(2))[0]


@pytest.mark.parametrize("fields", [{"weight": "nvfp4"}, BOTH, {"weight": "nvfp4", "activation": "mxfp8"}])
@pytest.mark.parametrize("make", [llama, Mixed])
def test_qat_gives_the_outputs_of_inference_after_training(make, fields, device):
    def run(model):
        output = model(TOKENS.to(device))
        return getattr(output, "logits", output)

    model = make().to(device)
    quantize_(model, MXQATConfig(**fields), lambda *_: True)
    optimizer, before = torch.optim.Adam(model.parameters(), 2e-3), run(model).square().mean()
    for _ in range(3):
        run(model).square().mean().backward()
        optimizer.step()
    want = run(model := copy.deepcopy(model))
    assert want.square().mean() < before
    quantize_(model, MXInferenceConfig(**fields), lambda *_: True)
    assert_identical(run(model), want)
    assert not any("mx_siblings" in vars(module) for module in model.modules())


def test_qat_gradients_pass_straight_through_and_compile():
    model = nn.ModuleDict({"gate_proj": nn.Linear(48, 8, bias=False), "up_proj": nn.Linear(48, 8, bias=False)})
    model.up_proj.weight.data *= 3
    shared = oracle.nvfp4_tensor_scale(model.up_proj.weight)
    quantize_(model, MXQATConfig(**BOTH))
    x, grad, weight = torch.randn(5, 48, requires_grad=True), torch.randn(5, 8), model.gate_proj.weight
    for layer in (model.gate_proj, torch.compile(model.gate_proj, fullgraph=True, backend="aot_eager")):
        x_grad, weight_grad = torch.autograd.grad(layer(x), (x, weight), grad)
        torch.testing.assert_close(x_grad, grad @ oracle.nvfp4_round_trip(weight, shared))
        torch.testing.assert_close(weight_grad, grad.T @ oracle.nvfp4_round_trip(x, oracle.nvfp4_tensor_scale(x, -1)))


def test_lora_has_the_gradients_of_the_dense_twin(device):
    peft = pytest.importorskip("peft")
    model = tiny_decoder(device=device, quantization="nvfp4")
    dequantize_(twin := copy.deepcopy(model))
    gradients = []
    for each in (model, twin):
        torch.manual_seed(1)
        each = peft.get_peft_model(each, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
        each(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert_near(*gradients, 1e-4)
