"""The compressed-tensors layout, which vLLM serves. Bytes are carried over as they are."""

from ..layout import Layout
from .reading import read
from .schemes import NAME, Scheme
from .transforms import stored_matrix
from .writing import config_of_schemes, flatten, quantization_config

__all__ = ["LAYOUT", "Scheme", "config_of_schemes"]

LAYOUT = Layout(
    NAME,
    "is for vLLM",
    NAME,
    read,
    flatten,
    quantization_config,
    scale_suffixes=(".weight_scale",),
    splits_experts=True,
    beside=stored_matrix,
)
