"""If one of these fails, transformers has moved a name that internals.py or a hook of ours relies on."""

import ast
import dataclasses
import inspect
import math
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_experts import tiny_moe
from tiny_models import tiny, transformers

from mx_tensor import MXCache, MXInferenceConfig, optimize_for_generation_, quantize_
from mx_tensor.integrations.transformers import internals, quantizer
from mx_tensor.training.internals import apply_gate, has_expert_norm, is_decorators_forward

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("name", internals.HOMES)
def test_each_name_is_where_we_look(name):
    assert getattr(internals, name) is not None


@pytest.mark.parametrize("key", internals.WRAPPED)
def test_each_wrapped_method_is_there_and_still_called(key):
    class_name, name, *parameters = internals.WRAPPED[key]
    owner = getattr(internals, class_name)
    optimize_for_generation_(model := tiny("Llama"))
    MXCache(model.config)
    original = getattr(owner, name).__wrapped__
    assert list(inspect.signature(original).parameters)[: len(parameters)] == parameters
    if name.startswith("_") and not name.endswith("__"):
        assert re.search(rf'(cls|self)\.{name}\(|: "{name}",', inspect.getsource(inspect.getmodule(owner)))


def test_the_decoding_loop_calls_what_our_stand_in_defines():
    source = inspect.getsource(transformers.GenerationMixin._sample)
    assert "self.__call__" in source and "while self._has_unfinished_sequences(" in source


def test_each_hook_of_ours_overrides_one_of_theirs():
    for ours in (quantizer.MXQuantizer, quantizer.MXQuantizationConfig, quantizer._Pack):
        hooks = {name for name in vars(ours) if not name.startswith("_")}
        assert hooks and not hooks - {*dir(ours.__base__), "get"}  # That one is a dict's.


def test_the_records_of_a_load_have_their_fields():
    for record, fields in (
        ("LoadStateDictConfig", "hf_quantizer device_map ignore_mismatched_sizes pretrained_model_name_or_path"),
        ("LoadStateDictInfo", "missing_keys unexpected_keys mismatched_keys"),
    ):
        found = {field.name for field in dataclasses.fields(getattr(transformers.modeling_utils, record))}
        assert not set(fields.split()) - found


def test_the_attributes_of_a_model(tmp_path):
    model = tiny("Llama")
    assert internals.declared_ties(model) == {"lm_head.weight": "model.embed_tokens.weight"}
    assert internals.saves_only_adapters(model) is False and internals.names_not_saved(model) == set()
    assert not internals.optional_patterns(model)
    assert [internals.writes_alone(model, {"is_main_process": flag}) for flag in (True, False)] == [True, False]
    tiny("ViT").save_pretrained(tmp_path)
    assert getattr(transformers.AutoModel.from_pretrained(tmp_path), internals.CONVERSIONS)


def test_the_attributes_of_a_config():
    config = internals.config_from_json(transformers.MixtralConfig, {"limit": {"__float__": "Infinity"}})
    assert config.limit == math.inf
    internals.set_experts_implementation(config, "eager")
    assert internals.experts_implementation(config) == "eager"


def test_the_attributes_of_experts():
    experts = tiny_moe("Mixtral").model.layers[0].mlp.experts
    rows = torch.tensor([[1.0, 3.0]])
    assert apply_gate(experts, rows).item() == pytest.approx(3 / (1 + math.exp(-1)))
    assert [argument.name for argument in internals.grouped_mm_fallback()._schema.arguments] == [
        "input",
        "weight",
        "offs",
    ]
    # Older versions have no norm inside experts.
    source = inspect.getsource(internals.grouped_mm_experts_forward)
    assert "norm" not in source.lower() or all(
        f"self.{name}" in source for name in ("has_post_expert_norm", "_apply_post_expert_norm")
    )
    assert not has_expert_norm(experts)
    assert is_decorators_forward(type(experts).forward) and not is_decorators_forward(experts.forward.__wrapped__)


def test_no_other_module_reaches_below_the_top_of_transformers():
    reaching = {
        path.name
        for path in (ROOT / "mx_tensor").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("transformers.")
    }
    assert not reaching


def test_a_name_that_has_moved_is_named(monkeypatch):
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.raises(ImportError, match=r"needs core_model_loading\.rename_source_key.*upgrade mx_tensor"):
        _ = internals.rename_source_key
    before = transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(transformers.PreTrainedModel, "dequantize", lambda self: None)
    with pytest.raises(ImportError, match=r"needs PreTrainedModel\.dequantize\(self, dtype\)"):
        internals.wrap_methods(save=print, dequantize=print)
    assert transformers.PreTrainedModel.save_pretrained is before


# Importing torch is most of a new process's time, so each script runs in a fork of one that has done only that.
EACH_IN_A_NEW_PROCESS = """
import os, sys, torch._dynamo
assert not {"mx_tensor", "transformers"} & sys.modules.keys()
folder, *scripts = sys.argv[1:]
for script in scripts:
    if not os.fork():
        exec(script)
        sys.stdout.flush()
        os._exit(0)
    assert os.wait()[1] == 0, script
"""
LOAD = """
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(folder, **options)
print(model.model.layers[1].mlp.experts.down_proj.format.value, model.config._experts_implementation)
"""
# As lm-eval does, it parses the config before any model is imported.
OURS_FIRST = """
import mx_tensor
assert "transformers" not in sys.modules
from transformers.quantizers import AutoQuantizationConfig
options = {"quantization_config": AutoQuantizationConfig.from_pretrained(folder)}
"""
THEIRS_FIRST = """
import peft
from transformers import PreTrainedModel
assert "mx_tensor" not in sys.modules
config, options = peft.LoraConfig(target_modules=["0"], init_lora_weights=False), {}
model = peft.get_peft_model(torch.load(folder + "/model.pt", weights_only=False), config)
want = model(x := torch.randn(3, 64))
torch.testing.assert_close(model.merge_and_unload()(x), want)
"""
# This starts in one of the modules that the set-up needs.
FROM_A_PICKLE = """
import pickle
pickle.load(open(folder + "/marker", "rb"))
options = {}
"""
# No entry point of ours is called, and the hooks are still waiting when the package is reloaded.
A_WHOLE_MODEL = """
import importlib, mx_tensor
importlib.reload(mx_tensor)
model = torch.load(folder + "/whole.pt", weights_only=False)
assert not hasattr(type(model).save_pretrained.__wrapped__, "__wrapped__")
print(model(torch.tensor([[1]])).logits.ndim, type(model.hf_quantizer).__name__)
assert not hasattr(model.dequantize(), "hf_quantizer") and model.config._experts_implementation != "mx_tensor"
"""
TOO_OLD = """
import mx_tensor, transformers
transformers.__version__ = "4.57.0"
from transformers import PreTrainedModel
mx_tensor.quantize_(torch.nn.Linear(32, 2), mx_tensor.MXInferenceConfig(weight="mxfp4"))
try:
    mx_tensor.from_pretrained(".")
except ImportError as error:
    print(error)
"""


def test_an_import_in_any_order_is_enough_and_an_old_transformers_gets_one_warning(tmp_path):
    pytest.importorskip("peft")
    quantize_(model := tiny_moe("Mixtral"), config := MXInferenceConfig(weight="mxfp4"))
    model.save_pretrained(tmp_path)
    torch.save(model, tmp_path / "whole.pt")
    (tmp_path / "marker").write_bytes(pickle.dumps(model.model.layers[0].mlp.experts._implementation_before_mx_tensor))
    quantize_(model := torch.nn.Sequential(torch.nn.Linear(64, 64)), config)
    torch.save(model, tmp_path / "model.pt")
    scripts = [*(start + LOAD for start in (OURS_FIRST, THEIRS_FIRST, FROM_A_PICKLE)), A_WHOLE_MODEL, TOO_OLD]
    command = [sys.executable, "-c", EACH_IN_A_NEW_PROCESS, tmp_path, *scripts]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    message = "mx_tensor needs transformers 5.17 or later, and this is 4.57.0"
    assert result.stdout.startswith("mxfp4 mx_tensor\n" * 3 + "3 MXQuantizer\n" + message)
    assert result.stderr.count("could not set up") == result.stderr.count(message) == 1
