"""NVFP4 as compressed-tensors, against that package's own writer and reader."""

import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from peer_compressed_tensors import assert_same_bytes, config_in, read_by_peer, tensors_in, write_by_peer
from safetensors.torch import save_file
from tiny_experts import assert_near, logits, packed_names, tiny_moe
from tiny_models import edit_config, output, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, on_fallback, quantize_
from mx_tensor.checkpoint.reading import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader")
NVFP4 = MXInferenceConfig(weight="nvfp4")
UP = "model.layers.0.mlp.up_proj"


def model_of(family):
    return tiny(family) if family == "Llama" else tiny_moe(family, torch.bfloat16)


def assert_holds(model, values, folder):
    """`values` go by the checkpoint's names, so transformers joins them for us."""
    model.config.save_pretrained(folder)
    save_file(values, folder / "model.safetensors", {"format": "pt"})
    dense = type(model).from_pretrained(folder)
    for name, p in model.named_parameters():
        assert torch.equal(p, dense.get_parameter(name)), name
    return dense


@pytest.mark.parametrize("preset", ["NVFP4A16", "NVFP4"])
@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Qwen3Moe"])
def test_we_read_what_it_writes_and_write_the_same_back(family, preset, tmp_path):
    write_by_peer(model_of(family), theirs := tmp_path / "theirs", {preset: ["Linear"]})
    with on_fallback("raise"):
        model = mx_tensor.from_pretrained(theirs)
    assert len(packed_names(model)) == (14 if family == "Llama" else 12)
    dense = assert_holds(model, read_by_peer(theirs), tmp_path / "dense")
    mx_tensor.export(model, ours := tmp_path / "ours")
    assert_same_bytes(tensors_in(ours), tensors_in(theirs))
    assert any(name.endswith("input_global_scale") for name in tensors_in(ours)) == (preset == "NVFP4")
    for role in ("weights", "input_activations"):
        [got], [want] = ([group[role] for group in config_in(f)["config_groups"].values()] for f in (ours, theirs))
        assert got == (want and {key: want[key] for key in got})
    assert config_in(ours)["format"] == config_in(theirs)["format"]
    if preset == "NVFP4A16":
        assert_near(logits(model.float()), logits(dense.float()), 1e-2)


def test_activations_are_rounded_under_the_stored_scale(tmp_path):
    write_by_peer(tiny("Llama"), tmp_path, {"NVFP4": ["Linear"]})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    output(theirs)  # It decompresses on the first call.
    # The stored scales are for inputs below 9, so these clip, as they would not under a scale of their own.
    x = 8 * torch.randn(5, 64)
    got = mx_tensor.from_pretrained(tmp_path).float().get_submodule(UP)(x)
    assert_near(got, theirs.get_submodule(UP).float()(x), 1e-2)


@pytest.mark.parametrize("family", ["Llama", "Mixtral", "Qwen3Moe"])
def test_it_reads_what_we_quantize(family, tmp_path):
    quantize_(model := model_of(family), NVFP4)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "vLLM")
        mx_tensor.export(model, tmp_path)
    values, ours = read_by_peer(tmp_path), Checkpoint(tmp_path)
    assert len(ours.packed) >= 14 and all(torch.equal(ours.read(name), values[name]) for name in ours.packed)
    for name, p in mx_tensor.from_pretrained(tmp_path).named_parameters():
        if name in packed_names(model):
            # The file holds 1 / t, which is rounded, and so are a product and a quotient.
            want = model.get_parameter(name)
            assert torch.equal(p.qdata, want.qdata) and torch.equal(p.scale.float(), want.scale.float())
            torch.testing.assert_close(*(t.dequantize(torch.float32) for t in (p, want)), rtol=5 * 2.0**-24, atol=0)
    if family == "Llama":
        output(theirs := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
        assert all(torch.equal(theirs.get_parameter(name), values[name]) for name in ours.packed)


def test_formats_mix_and_older_files_name_no_type_of_scale(tmp_path):
    groups = {"NVFP4": ["re:.*mlp"], "NVFP4A16": ["re:.*o_proj"], "MXFP4A16": ["re:.*[qkv]_proj"]}
    write_by_peer(tiny("Llama"), tmp_path, groups)
    values, config = read_by_peer(tmp_path), config_in(tmp_path)
    for group in config["config_groups"].values():
        for arguments in filter(None, (group["weights"], group["input_activations"])):
            del arguments["scale_dtype"]
    edit_config(tmp_path, quantization_config=config)
    assert_holds(model := mx_tensor.from_pretrained(tmp_path), values, tmp_path / "dense")
    found = {name.split(".")[-2]: model.get_parameter(name)._spec for name in packed_names(model)}
    assert [(found[name].format, found[name].activation) for name in ("up_proj", "o_proj", "k_proj")] == [
        ("nvfp4", "nvfp4"),
        ("nvfp4", None),
        ("mxfp4", None),
    ]


def rotation(*locations):
    uses = [{"targets": ["re:.*down_proj"], "location": location, "inverse": False} for location in locations]
    return {"config_groups": {"R4": {"type": "hadamard", "apply": uses, "requires_grad": False}}}


def test_a_quantized_cache_and_rotations_in_the_weights_open(tmp_path):
    cache, fused = {"num_bits": 8, "type": "float", "strategy": "tensor"}, rotation("weight_input", "weight_output")
    write_by_peer(tiny("Llama"), tmp_path, {"NVFP4A16": ["Linear"]}, transform_config=fused)
    values, config = read_by_peer(tmp_path), config_in(tmp_path)
    config["config_groups"]["queries"] = {"targets": ["LlamaAttention"], "weights": None, "input_activations": cache}
    edit_config(tmp_path, quantization_config=config | {"kv_cache_scheme": cache})
    scales = {f"model.layers.0.self_attn.{name}_scale": torch.ones(1) for name in "qkv"}
    save_file(tensors_in(tmp_path) | scales, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.warns(UserWarning, match=r"KV cache.* in high precision, and does not use .*0\.self_attn\.k_scale"):
        model = mx_tensor.from_pretrained(tmp_path)
    assert not scales.keys() & set(Checkpoint(tmp_path, warns=False).names)
    assert_holds(model, values, tmp_path / "dense")


def test_layers_in_plain_fp8_are_kept_dense_with_a_warning(tmp_path):
    tiles = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [32, 32]}
    groups = {"FP8": ["re:.*0.mlp.down_proj"], "FP8_DYNAMIC": ["re:.*1.mlp.down_proj"]}
    groups["tiles"] = {"targets": ["re:.*0.self_attn.o_proj"], "weights": tiles}
    groups["NVFP4A16"] = ["re:.*([qkv]|gate|up|1.self_attn.o)_proj"]
    write_by_peer(tiny("Llama"), tmp_path, groups)
    with pytest.warns(UserWarning) as caught:
        model = mx_tensor.from_pretrained(tmp_path)
    assert len(packed_names(model)) == 11
    assert_holds(model, read_by_peer(tmp_path), tmp_path / "dense")
    assert_expected_inline(
        "\n".join(str(warning.message) for warning in caught),
        """\
model.layers.0.mlp.down_proj.weight has fp8 with a scale for each tensor; such a weight is kept dense, and any dtype below float32 rounds it
model.layers.0.self_attn.o_proj.weight has a scale that is no power of two; such a weight is kept dense, and any dtype below float32 rounds it
model.layers.1.mlp.down_proj.weight has fp8 with a scale for each row; such a weight is kept dense, and any dtype below float32 rounds it
mx_tensor does not round activations for model.layers.0.mlp.down_proj.weight, model.layers.1.mlp.down_proj.weight; this checkpoint's own engines do, by a scheme that mx_tensor does not apply""",
    )


def test_what_we_cannot_honour_is_refused_by_name(tmp_path):
    messages, only_nvfp4 = [], {"NVFP4": ["Linear"]}
    for groups, settings, changes in (
        (only_nvfp4, {"transform_config": rotation("weight_input", "input")}, {}),
        (only_nvfp4 | {"W8A8": ["re:.*1.mlp.down_proj"]}, {}, {}),
        (only_nvfp4, {}, {f"{UP}.input_global_scale": None}),
        (only_nvfp4, {}, {f"{UP}.weight_global_scale": torch.ones(2)}),
        (only_nvfp4, {}, {f"{UP}.weight_global_scale": torch.zeros(1)}),
    ):
        write_by_peer(tiny("Llama"), tmp_path, groups, **settings)
        tensors = {name: t for name, t in (tensors_in(tmp_path) | changes).items() if t is not None}
        save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError) as error:
            mx_tensor.from_pretrained(tmp_path)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
the transform_config of this checkpoint applies R4 to the input of re:.*down_proj at run time, which mx_tensor cannot: it needs a head_dim of 16, 32, 64 or 128, not None; serve it with vLLM, or quantize the original model
mx_tensor has no format for the scheme of model.layers.1.mlp.down_proj: its weights have the type 'int', where mxfp8_e4m3 has 'float'; load this checkpoint with transformers
model.layers.0.mlp.up_proj.input_global_scale is missing from the checkpoint; fetch or save it again
model.layers.0.mlp.up_proj.weight_global_scale must be one float, or one for each expert, but is F32 (2,); fetch the checkpoint again
model.layers.0.mlp.up_proj.weight_global_scale must be finite and positive, but holds 0.0; quantize the original weight again""",
    )


def test_what_it_cannot_hold_is_refused_before_anything_is_written(tmp_path):
    quantize_(per_token := tiny("Llama"), MXInferenceConfig(weight="nvfp4", activation="nvfp4"))
    quantize_(uneven := tiny("Llama"), NVFP4)
    halves = [mx_tensor.to_mx(size * torch.randn(48, 64).bfloat16(), "nvfp4") for size in (1, 3)]
    uneven.get_submodule(UP).weight = torch.nn.Parameter(torch.cat(halves), requires_grad=False)
    messages = []
    for model in (per_token, uneven):
        with pytest.raises(ValueError) as error:
            mx_tensor.export(model, tmp_path / "out")
        messages.append(str(error.value))
    assert not any(tmp_path.iterdir())
    assert_expected_inline(
        "\n".join(messages),
        """\
compressed-tensors cannot hold model.layers.0.self_attn.q_proj: it has nvfp4 activations only with a calibrated input_global_scale, and here each token has its own. Quantize the weights alone, or use the layout mx_tensor
compressed-tensors cannot hold model.layers.0.mlp.up_proj: it has one tensor scale for a matrix, and the rows of this one differ in theirs. Leave it dense, or use the layout mx_tensor""",
    )


def test_what_vllm_would_get_wrong_gets_a_warning(tmp_path):
    write_by_peer(model_of("Mixtral"), tmp_path / "apart", {"NVFP4A16": ["Linear"]}, shared=False)
    quantize_(with_fp8 := tiny("Llama"), MXInferenceConfig(weight="nvfp4", activation="mxfp8"))
    with pytest.warns(UserWarning) as caught:
        mx_tensor.export(with_fp8, tmp_path / "out")
        mx_tensor.export(mx_tensor.from_pretrained(tmp_path / "apart"), tmp_path / "out")
    assert_same_bytes(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "apart"))
    assert_expected_inline(
        "\n".join(str(warning.message) for warning in caught),
        """\
vLLM serves nvfp4 weights only with nvfp4 activations, or with none
transformers' own loader drops the tensor scales of nvfp4 experts; in Python, use mx_tensor.from_pretrained
vLLM WILL COMPUTE WRONG RESULTS from this checkpoint: it fuses model.layers.0.block_sparse_moe.experts.0.w1 with w3 (one of 10 such groups) under one tensor scale, and theirs differ. Quantize the original weights in one call, which gives them the same""",
    )


def test_a_tensor_scale_of_zero_is_written_as_zeros(tmp_path):
    quantize_(model := tiny("Llama"), NVFP4)
    model.model.layers[0].mlp.down_proj.weight._parts.tensor_scale.zero_()
    mx_tensor.export(model, tmp_path)
    name = "model.layers.0.mlp.down_proj.weight"
    assert not read_by_peer(tmp_path)[name].any() and not Checkpoint(tmp_path).read(name).dequantize().any()
