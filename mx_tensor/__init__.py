"""OCP Microscaling (MX) formats for PyTorch."""

import torch

from .kernels.arguments import as_bytes
from .numerics.formats import Format
from .numerics.rounding import Rounding
from .tensor.convert import to_mx
from .tensor.core import MXTensor, _rebuild
from .tensor.nan import has_nan, raise_if_nan
from .tensor.products import explain_route
from .tensor.slow_paths import on_fallback
from .workflow.config import MXInferenceConfig
from .workflow.dequantize import dequantize_
from .workflow.quantize import quantize_

__version__ = "0.1.0"
__all__ = [
    "Format",
    "MXInferenceConfig",
    "MXTensor",
    "Rounding",
    "as_bytes",
    "dequantize_",
    "explain_route",
    "has_nan",
    "on_fallback",
    "quantize_",
    "raise_if_nan",
    "to_mx",
]

torch.serialization.add_safe_globals([_rebuild])
