"""Fusing, offloading, layerwise casting, compiling and LoRA, on packed models."""

import copy
import warnings

import pytest
import torch
from expecttest import assert_expected_inline
from tiny_diffusion import (
    NVFP4,
    W4A8,
    accelerate,
    assert_same,
    diffusers,
    image,
    output,
    packed_in,
    tiny,
    tiny_pipeline,
)
from torch.testing._internal.two_tensor import TwoTensor

from mx_tensor import MXTensor, dequantize_, quantize_
from mx_tensor.tensor.ops import writes


def fused_in(model):
    return [layer.weight for name, layer in model.named_modules() if name.endswith(("_qkv", "_kv"))]


@pytest.mark.parametrize("config", [W4A8, NVFP4])
@pytest.mark.parametrize(("family", "count"), [("Flux", 3), ("UNet", 2), ("Wan", 2)])
def test_fused_projections_stay_packed(family, count, config):
    quantize_(model := tiny(family), config)
    want, before = output(model), copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*packed")
        model.fuse_qkv_projections()
    assert [(type(weight), weight.requires_grad) for weight in fused_in(model)] == [(MXTensor, False)] * count
    torch.testing.assert_close(output(model), want)
    model.unfuse_qkv_projections()
    assert packed_in(model).keys() >= packed_in(before).keys()
    assert torch.equal(output(model), want)


@pytest.mark.parametrize("family", ["Flux", "Wan"])
def test_projections_that_differ_are_fused_dense_with_a_warning(family):
    quantize_(model := tiny(family), {"*.to_q": None, "*": NVFP4})
    want = output(model)
    with pytest.warns(UserWarning, match="fused") as caught:
        model.fuse_qkv_projections()
    assert_expected_inline(
        str(caught.pop(UserWarning).message),
        """the fused to_qkv is dense, with activations in high precision, since to_q, to_k, to_v are not packed alike; give them one config, or call unfuse_qkv_projections""",
    )
    torch.testing.assert_close(output(model), want)


@pytest.mark.parametrize("kind", ["model_cpu", "sequential_cpu"])
def test_a_pipeline_is_offloaded(kind, device, monkeypatch):
    if device == "cpu":  # The pipeline would say "cpu:0", on which accelerate fails even for dense weights.
        offload = accelerate.cpu_offload
        monkeypatch.setattr(accelerate, "cpu_offload", lambda model, _, **options: offload(model, "cpu", **options))
    pipeline = tiny_pipeline()
    quantize_(pipeline.transformer, {"*.ff": W4A8, "*": NVFP4})
    quantize_(pipeline.text_encoder_2, W4A8)
    want, names = image(pipeline.to(device)), packed_in(pipeline.transformer).keys()
    getattr(pipeline, f"enable_{kind}_offload")(device=device)
    assert all(torch.equal(image(pipeline), want) for _ in range(2))
    assert packed_in(pipeline.transformer).keys() == names
    assert {p._data.device.type for p in packed_in(pipeline.transformer).values()} <= {"cpu", "meta"}


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "level", ["block_level", "leaf_level", "low_memory", pytest.param("stream", marks=pytest.mark.gpu)]
)
def test_groups_are_offloaded(level, on_disk, device, tmp_path, monkeypatch):
    if level == "stream" and device == "cpu":
        pytest.skip("a CPU has no streams")
    quantize_(model := tiny("Flux"), {"*.ff": W4A8, "*": NVFP4})
    want, names = output(copy.deepcopy(model).to(device), device), packed_in(model).keys()
    monkeypatch.setattr(writes, "cast_like", lambda *_: pytest.fail("a weight was cast again"))
    others = {"stream": {"use_stream": True, "record_stream": True}, "low_memory": {"low_cpu_mem_usage": True}}
    options = others.get(level, {"offload_type": level})
    options |= {"offload_to_disk_path": str(tmp_path)} if on_disk else {}
    model.enable_group_offload(torch.device(device), num_blocks_per_group=1, **options)
    assert all(torch.equal(output(model, device), want) for _ in range(2))
    assert packed_in(model).keys() == names and any(tmp_path.iterdir()) == on_disk


@pytest.mark.skipif(diffusers.__version__.startswith("0.43"), reason="it refuses only torchao's tensors")
def test_another_subclass_is_still_kept_off_the_disk(tmp_path):
    quantize_(model := tiny("Flux"), W4A8)
    bias = model.proj_out.bias.data
    model.proj_out.bias = torch.nn.Parameter(TwoTensor(bias, bias.clone()))
    with pytest.raises(ValueError, match=r"not supported for wrapper subclass tensors \(\['TwoTensor'\]\)"):
        model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=str(tmp_path))


@pytest.mark.parametrize("whole", [False, True])
def test_layerwise_casting_takes_the_dense_layers_alone(whole):
    quantize_(model := tiny("UNet"), NVFP4)
    want = copy.deepcopy(model)
    skipped = {"skip_modules_pattern": None if whole else ()}
    diffusers.hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32, **skipped)
    assert model.conv_in.weight.dtype == torch.float8_e4m3fn
    for layer in want.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(torch.float8_e4m3fn).float()
    assert torch.equal(output(model), output(want)) and packed_in(model).keys() == packed_in(want).keys()


def test_repeated_blocks_share_one_compiled_graph():
    flux = tiny("Flux")
    quantize_(model := type(flux).from_config(flux.config, num_layers=3, num_single_layers=0), W4A8)
    want, graphs = output(model), []
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(output(model), want) and len(graphs) == 1


def test_lora_is_loaded_fused_and_unloaded():
    pytest.importorskip("peft")
    pipeline = tiny_pipeline()
    quantize_(pipeline.transformer, NVFP4)
    dequantize_((dense := copy.deepcopy(pipeline)).transformer)
    before, plain = copy.deepcopy(pipeline.transformer), image(pipeline)
    layer = "transformer_blocks.0.attn.to_v"
    down, up = torch.randn(4, 32) / 4, torch.randn(32, 4) / 4
    lora = {f"transformer.{layer}.lora_A.weight": down, f"transformer.{layer}.lora_B.weight": up}
    dense.transformer.get_submodule(layer).weight.data += up @ down
    want = image(dense)
    assert not torch.allclose(want, plain, atol=1e-3)

    pipeline.load_lora_weights(dict(lora))
    assert f"{layer}.base_layer.weight" in packed_in(pipeline.transformer)
    torch.testing.assert_close(image(pipeline), want)
    pipeline.fuse_lora()
    torch.testing.assert_close(image(pipeline), want)
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    assert_same(pipeline.transformer, before)

    pipeline.load_lora_weights(dict(lora))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    torch.testing.assert_close(image(pipeline), want)
    quantize_(pipeline.transformer, NVFP4)
    assert packed_in(pipeline.transformer).keys() == packed_in(before).keys()
