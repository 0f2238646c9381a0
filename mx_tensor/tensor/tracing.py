"""Lets torch.compile follow `qdata` and `scale`."""

from types import ModuleType

import wrapt

from ..torch_internals import DYNAMO_TENSORS, trace_property
from .core import MXTensor


def _trace_parts(dynamo_tensors: ModuleType) -> None:
    for name in ("qdata", "scale"):
        trace_property(dynamo_tensors, MXTensor, name)


wrapt.register_post_import_hook(_trace_parts, DYNAMO_TENSORS)
