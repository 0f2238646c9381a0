"""save_pretrained over what a folder already holds."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest
from safetensors import SafetensorError
from tiny_models import assert_same, tiny, transformers

import mx_tensor
from mx_tensor import MXInferenceConfig, quantize_

FP4 = MXInferenceConfig(weight="mxfp4")
SHARDS, WHOLE = {"max_shard_size": "20KB"}, {}


def llama(is_packed=True, **changes):
    model = tiny("Llama", **changes)
    if is_packed:
        quantize_(model, FP4)
    return model


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("variant", [None, "b"])
@pytest.mark.parametrize(("first", "second"), [(WHOLE, SHARDS), (SHARDS, WHOLE)])
@pytest.mark.parametrize(("was_packed", "is_packed"), [(True, True), (True, False), (False, True)])
def test_nothing_stale_is_left(was_packed, is_packed, first, second, variant, tmp_path):
    old, new, other = llama(was_packed), llama(is_packed), llama()
    other.save_pretrained(tmp_path / "alone", variant=None if variant else "c", **SHARDS)
    other.save_pretrained(folder := tmp_path / "used", variant=None if variant else "c", **SHARDS)
    old.save_pretrained(folder, variant=variant, **first)
    for place in (folder, tmp_path / "alone"):
        new.save_pretrained(place, variant=variant, **second)
    assert contents(folder).keys() == contents(tmp_path / "alone").keys()
    assert_same(type(new).from_pretrained(folder, variant=variant), new)
    assert_same(type(new).from_pretrained(folder, variant=None if variant else "c"), other)


def test_dense_shards_replace_an_export_and_a_variant_is_refused_beside_it(tmp_path):
    mx_tensor.export(llama(), tmp_path)
    with pytest.raises(ValueError, match="a variant would replace"):
        llama().save_pretrained(tmp_path, variant="b")
    (dense := llama(False)).save_pretrained(tmp_path, **SHARDS)
    assert_same(mx_tensor.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize("variant", [None, "b"])
@pytest.mark.parametrize("is_packed", [True, False])
def test_a_full_disk_leaves_the_old_checkpoint(is_packed, variant, tmp_path):
    llama().save_pretrained(tmp_path, variant=variant, **SHARDS)
    before, model, write = (
        contents(tmp_path),
        llama(is_packed, vocab_size=128),
        transformers.modeling_utils.safe_save_file,
    )

    def filling(tensors, file, **options):
        if "00002-of" in file:
            raise SafetensorError("No space left on device")
        write(tensors, file, **options)

    with mock.patch("transformers.modeling_utils.safe_save_file", filling), pytest.raises(OSError, match="disk full"):
        model.save_pretrained(tmp_path, variant=variant, max_shard_size="10KB")
    assert contents(tmp_path) == before and not hasattr(model.config, "quantization_config")


def test_other_ranks_and_adapters_leave_the_weights(tmp_path):
    (model := llama()).save_pretrained(tmp_path, **SHARDS)
    before = contents(tmp_path)
    llama().save_pretrained(tmp_path, False)
    assert contents(tmp_path) == before
    model.add_adapter(pytest.importorskip("peft").LoraConfig())
    model.save_pretrained(tmp_path)
    assert contents(tmp_path).items() > before.items() and (tmp_path / "adapter_model.safetensors").is_file()
    assert any("lora_A" in name for name in mx_tensor.from_pretrained(tmp_path).state_dict())
    with pytest.raises(ValueError, match="cannot hold adapters; merge them"):
        mx_tensor.export(model, tmp_path)
    for write in (type(model).save_pretrained, mx_tensor.export):
        with pytest.warns(UserWarning, match="also holds an adapter, which a load will add"):
            write(llama(), tmp_path)


def test_an_old_file_that_another_writer_leaves_beside_its_shards_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    pytest.importorskip("accelerate").Accelerator(cpu=True).save_model(new := llama(), tmp_path, "20KB")
    for load in (mx_tensor.from_pretrained, type(new).from_pretrained):
        with pytest.raises(ValueError, match="hides the newer shards"):
            load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_same(mx_tensor.from_pretrained(tmp_path), new)


def test_push_to_hub_uploads_what_was_saved_under_the_folders_name(tmp_path):
    api, uploaded, model = mock.Mock(), {}, llama()
    api.create_repo.side_effect = lambda name, **_: mock.Mock(repo_id=name)
    with (
        mock.patch("transformers.modeling_utils.hf_api", lambda: api),
        mock.patch("transformers.modeling_utils.create_and_tag_model_card"),
        mock.patch.object(
            model, "_upload_modified_files", lambda at, name, *_, **__: uploaded.update({name: contents(Path(at))})
        ),
    ):
        model.save_pretrained(tmp_path / "mine", push_to_hub=True)
    assert uploaded == {"mine": contents(tmp_path / "mine")} and "model.safetensors" in uploaded["mine"]


def test_weights_that_were_assigned_are_saved_packed(tmp_path):
    (model := llama(False)).load_state_dict((source := llama()).state_dict(), assign=True)
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["quant_method"] == "mx_tensor"
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), source)


def test_the_config_names_the_formats_that_are_saved(tmp_path):
    def saved_config(model):
        model.save_pretrained(tmp_path)
        return json.loads((tmp_path / "config.json").read_text()).get("quantization_config")

    quantize_(model := tiny("Llama"), {"*.mlp": MXInferenceConfig(weight="mxfp4")})
    assert saved_config(model) == {"quant_method": "mx_tensor", "version": 1, "weight_formats": ["mxfp4"]}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    quantize_(model, {"*.self_attn": MXInferenceConfig(weight="mxfp6", activation="mxfp8")})
    said = saved_config(model)
    assert (said["weight_formats"], said["activation_formats"]) == (["mxfp4", "mxfp6_e2m3"], ["mxfp8_e4m3"])
    assert saved_config(type(model)(transformers.AutoConfig.from_pretrained(tmp_path))) is None
