"""OCP Microscaling (MX) formats for PyTorch."""

from typing import Any

import torch

from . import old_names as _old_names
from .backends.routing import Route
from .checkpoint.modules import load, save
from .checkpoint.plans import load_plan, save_plan
from .distributed.configure import configure_fsdp_
from .integrations import install as _install
from .integrations import lazy as _lazy
from .integrations.generation_report import GenerationReport
from .integrations.lazy import export, from_pretrained, optimize_for_generation_
from .kernels.common.arguments import as_bytes
from .numerics.formats import Format
from .numerics.rounding import Rounding
from .tensor.convert import to_mx
from .tensor.core import MXTensor, _rebuild
from .tensor.nan import has_nan, raise_if_nan
from .tensor.ops.matmul import explain_route
from .tensor.slow_paths import on_fallback
from .training.fake_quantize import fake_quantize
from .workflow.comparison import Comparison, compare
from .workflow.config import MXInferenceConfig, MXQATConfig, MXTrainingConfig
from .workflow.dequantize import dequantize_
from .workflow.printing import ExtraRepr as _ExtraRepr
from .workflow.quantize import quantize_
from .workflow.report import DenseReport, LayerReport, QuantizeReport
from .workflow.sensitivity.measure import sensitivity
from .workflow.sensitivity.report import LayerSensitivity, SensitivityReport

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "DenseReport",
    "Format",
    "GenerationReport",
    "LayerReport",
    "LayerSensitivity",
    "MXInferenceConfig",
    "MXQATConfig",
    "MXTensor",
    "MXTrainingConfig",
    "QuantizeReport",
    "Rounding",
    "Route",
    "SensitivityReport",
    "as_bytes",
    "compare",
    "configure_fsdp_",
    "dequantize_",
    "explain_route",
    "export",
    "fake_quantize",
    "from_pretrained",
    "has_nan",
    "load",
    "load_plan",
    "on_fallback",
    "optimize_for_generation_",
    "quantize_",
    "raise_if_nan",
    "save",
    "save_plan",
    "sensitivity",
    "to_mx",
]

torch.serialization.add_safe_globals([_rebuild, _ExtraRepr])
_install.install()
_old_names.keep_alive()


def __getattr__(name: str) -> Any:
    # Not in __all__, so that `from mx_tensor import *` does not need transformers.
    if name == "MXQuantizationConfig":
        return _lazy.quantization_config_class()
    if name == "MXCache":
        return _lazy.module_needing_transformers("cache.cache").MXCache
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
