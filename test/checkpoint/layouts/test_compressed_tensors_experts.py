"""Packed experts as compressed-tensors: a Linear for each expert and projection."""

import pytest
import torch
from expecttest import assert_expected_inline
from peer_compressed_tensors import assert_same_bytes, config_in, peer, read_by_peer, tensors_in
from tiny_experts import logits, packed_names, tiny_moe
from tiny_models import assert_same, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, quantize_
from mx_tensor.checkpoint.reading import Checkpoint
from mx_tensor.cli import main

FP4, FP6, FP8 = (MXInferenceConfig(weight=name) for name in ("mxfp4", "mxfp6", "mxfp8"))


@pytest.mark.parametrize("config", [FP4, {"*.experts": FP4, "*": FP8}], ids=["mxfp4", "mixed"])
@pytest.mark.parametrize("family", ["Mixtral", "Qwen3Moe"])
def test_transformers_reads_them(family, config, tmp_path):
    quantize_(model := tiny_moe(family, torch.bfloat16), config)
    mx_tensor.export(model, tmp_path)
    logits(theirs := transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert len(packed_names(model)) == 12
    assert all(torch.equal(theirs.get_parameter(name), p) for name, p in model.named_parameters())
    assert_same(mx_tensor.from_pretrained(tmp_path), model)


@pytest.mark.filterwarnings("ignore:transformers' own loader")
def test_its_own_reader_finds_each_experts_scheme(tmp_path):
    quantize_(model := tiny_moe("Mixtral", torch.bfloat16), {"*.0.mlp.experts": FP8, "*": FP4})
    mx_tensor.export(model, tmp_path)
    values, ours = read_by_peer(tmp_path), Checkpoint(tmp_path)
    assert len(ours.packed) == 32 and all(torch.equal(ours.read(name), values[name]) for name in ours.packed)
    gate_and_up = [values[f"model.layers.0.block_sparse_moe.experts.3.{name}.weight"] for name in ("w1", "w3")]
    assert torch.equal(torch.cat(gate_and_up), model.model.layers[0].mlp.experts.gate_up_proj[3])


@pytest.mark.filterwarnings("ignore:transformers' own loader", "ignore:the experts stay dense")
def test_vllm_finds_their_scheme_under_the_names_that_it_asks_for(tmp_path):
    """By vLLM 0.35: it asks for expert 0's gate_proj, up_proj and down_proj, though Mixtral's are w1, w3 and w2."""
    model = tiny_moe("Mixtral", torch.bfloat16, num_hidden_layers=3)
    quantize_(model, {"*.0.mlp.experts": None, "*.1.mlp.experts": FP8, "*": FP4})
    mx_tensor.export(model, tmp_path)
    config = config_in(tmp_path)
    lists = {None: config["ignore"]} | {
        g["weights"]["num_bits"]: g["targets"] for g in config["config_groups"].values()
    }
    for layer, bits in enumerate([None, 8, 4]):
        for leaf in ("0.gate_proj", "0.up_proj", "0.down_proj", "3.w2"):
            name = f"model.layers.{layer}.block_sparse_moe.experts.{leaf}"
            assert [key for key, targets in lists.items() if peer.utils.is_match(name, model, targets)] == [bits]


@pytest.mark.parametrize("weight", ["mxfp4", "nvfp4"])
@pytest.mark.filterwarnings("ignore:transformers' own loader")
def test_a_checkpoint_of_stacks_is_split_on_every_path(weight, tmp_path):
    model, option = tiny_moe("Qwen3Moe", torch.bfloat16), "--layout=compressed-tensors"
    model.save_pretrained(stacks := tmp_path / "stacks", save_original_format=False)
    main(["quantize", str(stacks), str(tmp_path / "quantized"), f"--weight={weight}", option])
    main(["quantize", str(stacks), str(ours := tmp_path / "ours"), f"--weight={weight}"])
    assert "model.layers.0.mlp.experts.down_proj" in Checkpoint(ours).packed
    main(["convert", str(ours), str(tmp_path / "converted"), option])
    mx_tensor.export(mx_tensor.from_pretrained(ours), tmp_path / "exported")
    quantize_(model, MXInferenceConfig(weight=weight))
    mx_tensor.export(model, want := tmp_path / "want")
    assert "model.layers.1.mlp.experts.3.up_proj.weight_packed" in tensors_in(want)
    for name in ("quantized", "converted", "exported"):
        assert_same_bytes(tensors_in(tmp_path / name), tensors_in(want))
        assert config_in(tmp_path / name) == config_in(want)


def test_what_vllm_cannot_take_is_named(tmp_path):
    quantize_(model := tiny_moe("GptOss"), {"*.0.mlp.experts": FP4})
    with pytest.raises(ValueError) as error:
        mx_tensor.export(model, tmp_path)
    assert not any(tmp_path.iterdir())
    model = tiny_moe("Qwen3Moe", torch.bfloat16)
    quantize_(model, {"*.0.mlp.experts": FP6, "*.experts.down_proj": FP8, "*": FP4})
    with pytest.warns(UserWarning) as caught:
        mx_tensor.export(model, tmp_path)
    assert_same(mx_tensor.from_pretrained(tmp_path), model)
    assert_expected_inline(
        "\n".join([str(error.value), *(str(warning.message) for warning in caught)]),
        """\
compressed-tensors cannot hold model.layers.0.mlp.experts.down_proj, model.layers.0.mlp.experts.gate_up_proj: it has a Linear for each expert, and this model's checkpoints have only stacks. Use the layout mx_tensor or gpt-oss, or leave them dense: map the pattern '*.experts' to None, or give it to --skip
vLLM needs one config for all the projections of model.layers.1.mlp.experts
vLLM has no mxfp6 experts, so it cannot serve model.layers.0.mlp.experts; give them another format
transformers' own loader fails on mxfp8_e4m3 experts; in Python, use mx_tensor.from_pretrained""",
    )
