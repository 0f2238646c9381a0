"""The table of integrations. test_internals.py has the orders of import."""

import importlib
import sys

import pytest

import mx_tensor
from mx_tensor.integrations import install
from mx_tensor.workflow.originals import LISTENERS

transformers = pytest.importorskip("transformers")


def test_a_second_install_or_a_reload_wraps_and_registers_nothing_twice():
    for name in install.INTEGRATIONS:
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)

    def state():
        modules = {name: sys.modules.get(name) for name in install.INTEGRATIONS}
        diffusers = modules["diffusers.models.modeling_utils"]
        return [
            dict(LISTENERS),
            list(modules["transformers.trainer"].DEFAULT_CALLBACKS),
            modules["safetensors.torch"].save_file.__wrapped__,
            transformers.PreTrainedModel.save_pretrained,
            transformers.Trainer._load_best_model,
            diffusers and diffusers.ModelMixin.get_memory_footprint,
        ]

    before = state()
    assert "transformers" in LISTENERS
    install.install()
    importlib.reload(mx_tensor)
    assert mx_tensor.MXQuantizationConfig(weight="mxfp4").quant_method == "mx_tensor"
    assert state() == before
    assert not hasattr(transformers.PreTrainedModel.save_pretrained.__wrapped__, "__wrapped__")
