"""compressed-tensors' own writer and reader, for a checkpoint with a Linear for each matrix."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

peer = pytest.importorskip("compressed_tensors")
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer  # noqa: E402
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # noqa: E402

_FIRST_OF_JOINED = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}


def tensors_in(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_bytes(got, want):
    assert got.keys() == want.keys()
    for name, t in want.items():
        assert (got[name].dtype, got[name].shape) == (t.dtype, t.shape), name
        assert torch.equal(got[name].flatten().view(torch.uint8), t.flatten().view(torch.uint8)), name


def read_by_peer(folder):
    """In bfloat16, by the checkpoint's names. It goes by the config's targets, and raises if they miss a layer."""
    weights = {
        name: t for name, t in tensors_in(folder).items() if not name.endswith(("input_global_scale", "input_scale"))
    }
    return CompressedTensorsDequantizer(folder).validate(weights)


def write_by_peer(model, folder, groups, shared=True, **settings):
    """As llm-compressor does, it makes a Linear of each expert's projections. Inputs get made-up scales."""
    model.save_pretrained(folder)
    tensors, tree, joined = tensors_in(folder), nn.Module(), {}
    for name in [name for name in tensors if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight"))]:
        *path, leaf, _ = name.split(".")
        parent = tree
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        weight = tensors.pop(name)
        parent.add_module(leaf, layer := nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
        layer.weight.data = weight * (0.5 + torch.rand(()))
        joined.setdefault((parent, _FIRST_OF_JOINED.get(leaf, leaf) if shared else leaf), []).append(layer)
    ignore = ["lm_head", "re:.*embed_tokens", r"re:.*\.gate$"]
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=ignore))
    for layers in joined.values():
        every, of_input = torch.cat([layer.weight.data for layer in layers]).float(), 300 + 100 * torch.rand(1)
        for layer in layers:
            arguments, divisor = layer.quantization_scheme.weights, None
            if hasattr(layer, "weight_global_scale"):
                layer.weight_global_scale.data = divisor = generate_gparam(every.amin(), every.amax())
            if hasattr(layer, "input_global_scale"):
                layer.input_global_scale.data = of_input.clone()
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.01)
            rows, columns = torch.atleast_2d(layer.weight_scale).shape
            tiles = layer.weight.data.view(rows, layer.out_features // rows, columns, -1)
            scale = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), arguments, global_scale=divisor)[0]
            layer.weight_scale.data = scale.view_as(layer.weight_scale).to(layer.weight_scale.dtype)
    compressor = peer.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    save_file(tensors | dict(tree.state_dict()), folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(folder)
    fields = json.loads((folder / "config.json").read_text())
    fields["quantization_config"] |= {"ignore": ignore} | settings
    (folder / "config.json").write_text(json.dumps(fields))
