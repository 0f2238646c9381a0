"""Rotations as transforms, against compressed-tensors' own."""

import copy
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from peer_compressed_tensors import config_in, peer, read_by_peer, tensors_in
from safetensors.torch import save_file
from tiny_decoders import tiny_decoder
from tiny_models import assert_same, edit_config, output, tiny

import mx_tensor
from mx_tensor import MXInferenceConfig, quantize_
from mx_tensor.cli import main

transform = pytest.importorskip("compressed_tensors.transform")
pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader ignores rotations")
DOWN = "model.layers.0.mlp.down_proj"


def fp4(size):
    return MXInferenceConfig(weight="mxfp4", hadamard=size)


def assert_near(got, want, tolerance=1e-5):
    assert (got - want).norm() <= tolerance * want.norm()


def test_the_peer_runs_what_we_write(tmp_path):
    packed = copy.deepcopy(model := tiny("Llama").float())
    quantize_(packed, {"*.o_proj": fp4(None), "*.down_proj": fp4(16), "*": fp4(64)})
    mx_tensor.export(packed, tmp_path / "out", layout="compressed-tensors")
    # As on loading: the peer adds its hooks, and then the stored values replace the weights that it has rotated.
    config = transform.TransformConfig.model_validate(config_in(tmp_path / "out")["transform_config"])
    transform.apply_transform_config(model, config)
    for name, module in model.named_modules():
        if isinstance(module, transform.TransformBase):
            assert torch.equal(module.weight, tensors_in(tmp_path / "out")[f"{name}.weight"])
    values = {name: t for name, t in read_by_peer(tmp_path / "out").items() if "_proj" in name}
    assert not model.load_state_dict(values, strict=False).unexpected_keys
    assert_near(output(model), output(packed))

    main(["convert", str(tmp_path / "out"), str(tmp_path / "native"), "--layout", "mx_tensor"])
    for name in ("out", "native"):
        assert_same(mx_tensor.from_pretrained(tmp_path / name), copy.deepcopy(packed))


def written_by_peer(folder, targets=("Linear",), ignore=("lm_head",), **fields):
    """Gives the peer's own model, which computes with the rounded weights."""
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    (model := tiny("Llama", tie_word_embeddings=False).float()).save_pretrained(folder)
    uses = [
        transform.TransformArgs(targets=list(targets), ignore=list(ignore), location=place, inverse=place != "input")
        for place in ("input", "weight_input")
    ]
    scheme = transform.TransformScheme(**{"type": "hadamard", "head_dim": 32, "apply": uses} | fields)
    transform.apply_transform_config(model, transform.TransformConfig(config_groups={"v": scheme}))
    apply_quantization_config(model, QuantizationConfig(config_groups={"MXFP4A16": ["Linear"]}, ignore=["lm_head"]))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            blocks = layer.weight.data.unflatten(1, (-1, 32))
            layer.weight_scale.data = calculate_qparams(*blocks.aminmax(dim=2), layer.quantization_scheme.weights)[0]
    want = output(model)
    compressor = peer.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file({n: t.clone() for n, t in model.state_dict().items()}, folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    return want


@pytest.mark.parametrize("targets", [["Linear"], ["re:.*mlp.*_proj$", "model.layers.1.self_attn.o_proj"]])
def test_we_run_what_the_peer_writes(targets, tmp_path):
    want = written_by_peer(tmp_path, targets)
    model = mx_tensor.from_pretrained(tmp_path)
    assert sum(getattr(p, "hadamard", None) == 32 for p in model.parameters()) == (14 if targets == ["Linear"] else 7)
    assert_near(output(model), want)


def rewrite_without_matrices(folder, old, new):
    """Layers share their matrix, so a writer may not store it for each."""
    tensors = {name.replace(old, new): t for name, t in tensors_in(folder).items() if "v_input" not in name}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_linear_that_is_named_like_an_embedding_is_rotated(tmp_path, capsys):
    written_by_peer(tmp_path)
    rewrite_without_matrices(tmp_path, "o_proj", "embedding_projection")
    main(["inspect", str(tmp_path)])
    assert capsys.readouterr().out.count("hadamard 32") == 14


def test_a_packed_layer_of_unknown_class_is_not_guessed_at(tmp_path, capsys):
    written_by_peer(tmp_path)
    config = config_in(tmp_path)
    next(iter(config["config_groups"].values()))["targets"] = ["re:.*proj.*"]
    edit_config(tmp_path, quantization_config=config)
    tensors = {name.replace("o_proj", "embedding_projection"): t for name, t in tensors_in(tmp_path).items()}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    main(["inspect", str(tmp_path)])
    assert capsys.readouterr().out.count("hadamard 32") == 14

    rewrite_without_matrices(tmp_path, "", "")
    with pytest.raises(ValueError, match=r"embedding_projection at run time, .* a Linear or an embedding"):
        mx_tensor.from_pretrained(tmp_path)

    for field, rotated in (("targets", 14), ("ignore", 12)):
        config["transform_config"]["config_groups"]["v"]["apply"][0][field].append("re:.*embedding_projection")
        edit_config(tmp_path, quantization_config=config)
        main(["inspect", str(tmp_path)])
        assert capsys.readouterr().out.count("hadamard 32") == rotated


def test_a_transform_that_finds_no_layer_is_refused(tmp_path):
    written_by_peer(tmp_path, [DOWN])
    rewrite_without_matrices(tmp_path, "model.layers", "layers")
    with pytest.raises(ValueError, match=f"{DOWN} at run time, .* the files have no such layer"):
        mx_tensor.from_pretrained(tmp_path)


def test_other_transforms_are_refused(tmp_path):
    written_by_peer(tmp_path, [DOWN])
    config, tensors, messages = config_in(tmp_path), tensors_in(tmp_path), []
    group = config["transform_config"]["config_groups"]["v"]
    use = group["apply"][0]
    for changes, stored in (
        ({"type": "random-hadamard"}, {}),
        ({"randomize": True}, {}),
        ({"head_dim": None}, {}),
        ({"head_dim": 64}, {}),
        ({"apply": [use | {"location": "output"}]}, {}),
        ({"apply": [use | {"targets": ["LlamaMLP"]}]}, {}),
        ({"apply": [use | {"targets": ["Linear"], "ignore": []}]}, {}),
        ({"apply": [use, use]}, {}),
        ({"apply": [use | {"targets": ["mlp.down_proj"]}]}, {}),
        ({"apply": [use | {"targets": ["re:("]}]}, {}),
        ({}, {f"{DOWN}.v_input.weight": torch.eye(32)}),
    ):
        edit_config(
            tmp_path, quantization_config=config | {"transform_config": {"config_groups": {"v": group | changes}}}
        )
        save_file(tensors | stored, tmp_path / "model.safetensors", {"format": "pt"})
        with pytest.raises(ValueError) as error:
            mx_tensor.from_pretrained(tmp_path)
        messages.append(str(error.value))
    assert_expected_inline(
        "\n".join(messages),
        """\
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: it has only the type hadamard, neither randomized nor trained; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: it has only the type hadamard, neither randomized nor trained; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: it needs a head_dim of 16, 32, 64 or 128, not None; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: 96 inputs are not whole groups of 64; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the output of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: it transforms only the inputs of linear layers; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of LlamaMLP at run time, which mx_tensor cannot: it transforms only the inputs of linear layers; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of lm_head at run time, which mx_tensor cannot: it rotates only the inputs of packed layers; serve it with vLLM, or quantize the original model
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: that layer has another transform too; serve it with vLLM, or quantize the original model
no transform in config.json targets the layer of model.layers.0.mlp.down_proj.v_input.weight; serve it with vLLM, or quantize the original model
the transform_config in config.json is damaged; fetch the checkpoint again
the transform_config of this checkpoint applies v to the input of model.layers.0.mlp.down_proj at run time, which mx_tensor cannot: the stored matrix is not Sylvester's of size 32; serve it with vLLM, or quantize the original model""",
    )


def test_what_other_readers_get_wrong_is_said(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        for family, config in (
            ("Qwen2", {"*.0.mlp.up_proj": fp4(None), "*": fp4(32)}),
            ("Gemma3", {"*.o_proj": fp4(32)}),
        ):
            model = tiny_decoder(family, quantization=config)
            warnings.simplefilter("always")
            mx_tensor.export(model, tmp_path / family, layout="compressed-tensors")
    messages = (str(warning.message) for warning in caught if warning.category is UserWarning)
    assert_expected_inline(
        "\n".join(dict.fromkeys(messages)),
        """\
transformers' own loader ignores rotations, and WILL COMPUTE WRONG RESULTS from this checkpoint; in Python, use mx_tensor.from_pretrained
vLLM cannot rotate the input of a layer with a bias; quantize model.layers.0.self_attn.k_proj, model.layers.0.self_attn.q_proj, model.layers.0.self_attn.v_proj and 3 more without hadamard
vLLM fuses model.layers.0.mlp.gate_proj with up_proj, and needs one config for them all
vLLM renames the layers of most models that have several parts, but not the targets of their rotations, and then COMPUTES WRONG RESULTS; compare its outputs with mx_tensor's, or leave hadamard out""",
    )
