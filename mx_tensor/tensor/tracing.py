"""Lets torch.compile follow `qdata`, `scale` and `tensor_scale`."""

from types import ModuleType

from ..numerics.parts import PUBLIC_NAMES
from ..torch_internals import trace_property
from .core import MXTensor


def trace_parts(dynamo_tensors: ModuleType) -> None:
    for name in PUBLIC_NAMES:
        trace_property(dynamo_tensors, MXTensor, name)
