"""Comes between a model and its function of attention, where the keys are packed.

transformers' SDPA repeats grouped heads if there is a mask, which would copy the cache, and gpt-oss cannot use SDPA for
its sinks. The registry of those functions cannot help: eager attention is not in it, and choosing another entry would
mean changing the model's config.
"""

import functools
from typing import Any

import torch

from ....tensor.core import MXTensor
from ....tensor.ops.attention import attention_with_sinks
from .. import internals


@functools.cache
def set_up() -> None:
    internals.wrap_methods(attention=_get_interface)


def _get_interface(original: Any, *args: Any, **kwargs: Any) -> Any:
    return functools.partial(_attend, original(*args, **kwargs))


def _attend(function: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) >= 3 and isinstance(args[1], MXTensor) and isinstance(args[2], MXTensor):
        return _attend_packed(function, module, *args, **kwargs)
    return function(module, *args, **kwargs)


@torch.compiler.disable
def _attend_packed(function: Any, module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) <= 1 and (options := _options(function, module, query, *args, **kwargs)) is not None:
        out = attention_with_sinks(query, key, value, enable_gqa=True, **options)
        if out is not None:
            return out.transpose(1, 2).contiguous(), None
    # An op, and not `dequantize`, so that autograd sees it.
    key, value = (t * 1 if t.requires_grad else t.dequantize() for t in (key, value))
    return function(module, query, key, value, *args, **kwargs)


def _options(
    function: Any, module: Any, query: torch.Tensor, attention_mask: Any = None, **kwargs: Any
) -> dict[str, Any] | None:
    """With which `attention_with_sinks` computes what `function` would, if that is known."""
    home = getattr(function, "__globals__", {}).get("__name__")
    options = {"attn_mask": attention_mask, "dropout_p": kwargs.get("dropout", 0.0), "scale": kwargs.get("scaling")}
    if home == internals.GPT_OSS_ATTENTION:
        wants_weights = kwargs.get("output_attentions", module.config.output_attentions)
        return None if wants_weights else options | {"sinks": module.sinks}
    if home != internals.SDPA_ATTENTION or any(kwargs.get(name) is not None for name in ("position_bias", "softcap")):
        return None
    is_causal = getattr(module, "is_causal", True) if kwargs.get("is_causal") is None else kwargs["is_causal"]
    return options | {"is_causal": bool(is_causal) and attention_mask is None and query.shape[2] > 1}
