"""transformers' `save_pretrained`, for packed weights. This module does not import transformers.

Its registry of quantizers is not enough. A quantizer is never shown the `state_dict` argument, and a model cannot be
given one when quantize_ sees only a part of it.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

from ..tensor.core import MXTensor
from ..training.mixins import class_from


def any_packed(tensors: Iterable[Any]) -> bool:
    return any(isinstance(t, MXTensor) for t in tensors)


def wrap_save_pretrained(model_class: Any) -> None:
    """A call that has nothing to do with packed weights goes straight through."""
    original = model_class.save_pretrained
    if hasattr(original, "_saves_mx_tensors"):
        return
    position = list(inspect.signature(original).parameters).index("state_dict") - 1

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        state = args[position] if len(args) > position else kwargs.get("state_dict")
        tensors = (*self.parameters(), *self.buffers(), *(state or {}).values())
        if not any_packed(tensors) and class_from(getattr(self, "hf_quantizer", None), "mx_tensor") is None:
            return original(self, *args, **kwargs)
        from .quantizer import ready_to_save

        with ready_to_save(self, state):
            return original(self, *args, **kwargs)

    vars(save_pretrained)["_saves_mx_tensors"] = True
    model_class.save_pretrained = save_pretrained
