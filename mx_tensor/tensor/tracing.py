"""Lets torch.compile follow `qdata` and `scale`."""

from types import ModuleType

import wrapt

from ..numerics.parts import PUBLIC_NAMES
from ..torch_internals import DYNAMO_TENSORS, trace_property
from .core import MXTensor


def trace_parts(dynamo_tensors: ModuleType) -> None:
    for name in PUBLIC_NAMES:
        trace_property(dynamo_tensors, MXTensor, name)


wrapt.register_post_import_hook(trace_parts, DYNAMO_TENSORS)
