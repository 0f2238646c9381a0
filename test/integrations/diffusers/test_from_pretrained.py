"""Loading and saving by diffusers' own calls. What quantize_ makes of the dense model is the reference."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expecttest import assert_expected_inline
from safetensors.torch import load_file, save_file
from tiny_diffusion import (
    MIXED,
    NVFP4,
    W4A8,
    assert_same,
    config_in,
    diffusers,
    image,
    output,
    packed_in,
    tiny,
    tiny_pipeline,
)

import mx_tensor
from mx_tensor import MXInferenceConfig, MXTensor, quantize_
from mx_tensor.integrations.diffusers.quantizer import MXQuantizer

ROOT = Path(__file__).parents[3]
FILE = "diffusion_pytorch_model.safetensors"


def quantized_on_load(model, folder, configs=W4A8, **options):
    return type(model).from_pretrained(folder, quantization_config=mx_tensor.MXQuantizationConfig(configs), **options)


def test_each_hook_of_ours_overrides_one_of_theirs():
    ours = {name for name in vars(MXQuantizer) if not name.startswith("_")}
    assert ours - set(dir(MXQuantizer.__base__)) == {"use_keep_in_fp32_modules"}


@pytest.mark.parametrize(
    ("family", "saving"),
    [("Flux", {}), ("Flux", {"max_shard_size": "5KB"}), ("UNet", {"safe_serialization": False}), ("Wan", {})],
)
def test_quantizing_on_load_is_quantize_and_survives_a_save(family, saving, tmp_path):
    (model := tiny(family)).save_pretrained(tmp_path, **saving)
    configs = MIXED if family != "Wan" else NVFP4
    quantize_(want := type(model).from_pretrained(tmp_path, torch_dtype=torch.bfloat16), configs)
    assert_same(loaded := quantized_on_load(model, tmp_path, configs, torch_dtype=torch.bfloat16), want)
    assert packed_in(loaded) and torch.equal(output(loaded), output(want))
    loaded.save_pretrained(tmp_path / "packed", **saving)
    assert config_in(tmp_path / "packed")["quantization_config"]["quant_method"] == "mx_tensor"
    assert_same(type(model).from_pretrained(tmp_path / "packed", torch_dtype=torch.bfloat16), want)
    assert_same(copy.deepcopy(loaded).float(), want.float())


def test_no_weight_is_ever_dense_in_the_model(tmp_path, monkeypatch):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    quantize_(model, W4A8)
    counts, create = [], MXQuantizer.create_quantized_param

    def counting(self, loading, value, *args, **kwargs):
        chosen = [loading.get_parameter(name) for name in packed_in(model)] + [value]
        counts.append(sum(not (p.is_meta or isinstance(p, MXTensor)) for p in chosen))
        return create(self, loading, value, *args, **kwargs)

    monkeypatch.setattr(MXQuantizer, "create_quantized_param", counting)
    quantized_on_load(model, tmp_path)
    assert counts == [0] * len(packed_in(model))


def test_from_a_single_file(tmp_path):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    config = mx_tensor.MXQuantizationConfig(MIXED)
    loaded = type(model).from_single_file(str(tmp_path / FILE), config=str(tmp_path), quantization_config=config)
    quantize_(model, MIXED)
    assert_same(loaded, model)
    model.save_pretrained(packed := tmp_path / "packed")
    assert_same(type(model).from_single_file(str(packed / FILE), config=str(tmp_path)), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, None], ids=str)
@pytest.mark.parametrize("family", ["Flux", "Wan"])
def test_a_checkpoint_in_float8(family, dtype, device, tmp_path):
    (model := tiny(family)).to(torch.float8_e4m3fn).save_pretrained(tmp_path)
    quantize_(want := type(model).from_pretrained(tmp_path, torch_dtype=dtype), W4A8)
    assert packed_in(want)
    loaded = quantized_on_load(model, tmp_path, torch_dtype=dtype, device_map=device)
    assert {p.device.type for p in loaded.parameters()} == {device}
    assert_same(loaded.cpu(), want)
    if family == "Flux":
        options = {"config": str(tmp_path), "quantization_config": mx_tensor.MXQuantizationConfig(W4A8)}
        assert_same(type(model).from_single_file(str(tmp_path / FILE), torch_dtype=dtype, **options), want)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_a_dense_model_with_a_packed_variant_beside_it(tmp_path):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    quantized_on_load(model, tmp_path, NVFP4).save_pretrained(tmp_path, variant="nvfp4")
    # This way of loading copies a packed checkpoint's values into dense layers, which must not be rounded again.
    copied = quantized_on_load(model, tmp_path, variant="nvfp4", low_cpu_mem_usage=False, torch_dtype=torch.bfloat16)
    assert not packed_in(copied)
    quantize_(model, W4A8)
    assert_same(quantized_on_load(model, tmp_path), model)


def test_bad_arguments(tmp_path):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    with pytest.raises(AttributeError) as error:
        type(model).from_pretrained(tmp_path, quantization_config=W4A8)
    assert_expected_inline(
        str(error.value), """this quantization_config must be wrapped, as mx_tensor.MXQuantizationConfig(config)"""
    )
    with pytest.raises(ValueError) as error:
        quantized_on_load(model, tmp_path, torch_dtype=torch.float8_e4m3fn)
    assert_expected_inline(
        str(error.value), """a model in torch.float8_e4m3fn cannot be quantized; give dtype=torch.bfloat16"""
    )


@pytest.mark.parametrize("options", [{}, {"low_cpu_mem_usage": False}, {"device_map": "cpu"}, {"disable_mmap": True}])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_packed_folder_loads_whether_or_not_its_config_names_us(is_named, options, tmp_path):
    quantize_(model := tiny("Flux"), MIXED)
    model.save_pretrained(tmp_path)
    named = (config := config_in(tmp_path)).pop("quantization_config")
    assert (named["weight_formats"], named["activation_formats"]) == (["mxfp4", "nvfp4"], ["mxfp8_e4m3"])
    if not is_named:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(loaded := type(model).from_pretrained(tmp_path, **options), model)
    assert "weight=nvfp4" in repr(loaded.proj_out)


def test_a_model_that_is_no_longer_packed_is_saved_as_dense(tmp_path):
    (model := tiny("UNet")).save_pretrained(tmp_path)
    loaded = quantized_on_load(model, tmp_path, NVFP4)
    want, rebuilt = output(loaded), type(model).from_config(loaded.config)
    assert loaded.dequantize() is loaded and not packed_in(loaded) and not hasattr(loaded, "hf_quantizer")
    torch.testing.assert_close(output(loaded), want)
    for each in (loaded, rebuilt):
        each.save_pretrained(tmp_path / "dense")
        assert "quantization_config" not in config_in(tmp_path / "dense")


def test_a_device_map_is_planned_for_the_packed_size(tmp_path):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    room = {"device_map": "auto", "max_memory": {"cpu": model.get_memory_footprint() // 3}}
    with pytest.raises(ValueError, match="offloaded to the disk"):
        type(model).from_pretrained(tmp_path, **room)
    (loaded := quantized_on_load(model, tmp_path, **room)).save_pretrained(tmp_path / "packed")
    assert_same(type(model).from_pretrained(tmp_path / "packed", **room), loaded)
    room["max_memory"] = {"cpu": loaded.get_memory_footprint() - 1}
    with pytest.raises(ValueError) as error:
        type(model).from_pretrained(tmp_path / "packed", offload_folder=tmp_path / "disk", **room)
    assert_expected_inline(
        str(error.value), """packed weights cannot be offloaded to disk; give a device_map of GPUs and the CPU"""
    )


def test_bad_checkpoints(tmp_path):
    (model := tiny("Flux")).save_pretrained(tmp_path)
    state, name = {name: t.clone() for name, t in load_file(tmp_path / FILE).items()}, "proj_out.weight"
    save_file(state | {name: state[name] / 0}, tmp_path / FILE)
    loaded = quantized_on_load(model, tmp_path)
    assert packed_in(loaded) and name not in packed_in(loaded)
    save_file(state | {name: state[name][1:]}, tmp_path / FILE)
    with pytest.raises(ValueError, match=r"proj_out\.weight expected shape"):
        quantized_on_load(model, tmp_path)
    save_file(loaded.state_dict(), tmp_path / FILE)
    with pytest.raises(ValueError) as error:
        quantized_on_load(model, tmp_path)
    assert_expected_inline(str(error.value), """this checkpoint is already quantized; leave quantization_config out""")


@pytest.mark.parametrize("by_backend", [False, True])
def test_a_pipelines_components(by_backend, tmp_path):
    (want := tiny_pipeline()).save_pretrained(tmp_path)
    configs = {"transformer": W4A8, "text_encoder_2": W4A8 if by_backend else MXInferenceConfig(weight="mxfp6")}
    if by_backend:
        fields = {"weight": "mxfp4", "activation": "mxfp8"}
        config = diffusers.PipelineQuantizationConfig("mx_tensor", fields, list(configs))
    else:
        mapping = {name: mx_tensor.MXQuantizationConfig(each) for name, each in configs.items()}
        config = diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path, quantization_config=config)
    loaded.save_pretrained(tmp_path / "packed")
    for name, each in configs.items():
        quantize_(getattr(want, name), each)
    for pipeline in (loaded, diffusers.DiffusionPipeline.from_pretrained(tmp_path / "packed")):
        for name in (*configs, "text_encoder", "vae"):
            assert_same(getattr(pipeline, name), getattr(want, name))
        assert torch.equal(image(pipeline), image(want))


WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = sys.modules["peft"] = sys.modules["torchao"] = None
from diffusers import FluxTransformer2DModel
import mx_tensor
config = mx_tensor.MXQuantizationConfig(weight="mxfp4")
print(FluxTransformer2DModel.from_pretrained(sys.argv[1], quantization_config=config).proj_out.weight.format.value)
"""


def test_it_needs_no_transformers_and_may_be_imported_second(tmp_path):
    tiny("Flux").save_pretrained(tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRANSFORMERS, tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert result.stdout == "mxfp4\n" and "could not set up" not in result.stderr, result.stderr
