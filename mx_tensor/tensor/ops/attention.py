"""`F.scaled_dot_product_attention` with keys and values that are packed along each head's channels.

torch takes that function apart before a handler of ops could see it, so it is caught above the dispatcher: as a
shortcut in eager mode, and by rewriting the graph in torch.compile. Any other call of it dequantizes as usual.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph

from ...backends import ops
from ...backends.attention.routing import attention, layout_of, prepare, slot_for
from ...torch_internals import (
    has_forward_gradients,
    is_autocasting,
    is_plain_fake,
    ops_are_watched,
    traced_value,
    without_subclass_functions,
)
from ..core import MXTensor
from ..table import GRAPH_REWRITES, SHORTCUTS, implements
from .matmul import autocast_dtype
from .operands import is_packed_along

_library = torch.library.Library("mx_tensor", "FRAGMENT")
_library.define(
    "attention_on_packed(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale,"
    " ScalarType dtype) -> Tensor"
)
_ON_PACKED = torch.ops.mx_tensor.attention_on_packed.default


def _can_stay_packed(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, enable_gqa: bool) -> bool:
    """Not for a wrong call either, so that torch says what is wrong with it. The query and the mask are plain."""
    if type(key) is not MXTensor or type(value) is not MXTensor or query.is_nested or query.is_meta:
        return False
    shape, key_shape, value_shape, last = query.shape, key.shape, value.shape, query.ndim - 1
    if not 1 <= last <= 3 or key_shape[:-1] != value_shape[:-1] or key_shape[last:] != shape[last:]:
        return False
    if not (is_packed_along(key, last) and is_packed_along(value, last)):
        return False
    if not (query.numel() and value.numel() and query.device == key.device == value.device):
        return False
    if last == 3 and key_shape[0] != shape[0] and key_shape[0] != 1:
        return False
    if last > 1 and key_shape[-3] != shape[-3] and (shape[-3] % key_shape[-3] if enable_gqa else key_shape[-3] != 1):
        return False
    if mask is None:
        return True
    if is_causal or mask.device != query.device or not 2 <= mask.ndim <= query.ndim:
        return False
    wanted = (*shape[:-1], key_shape[-2])[-mask.ndim :]
    return all(size == 1 or size == full for size, full in zip(mask.shape, wanted, strict=True))


def _has_one_dtype(query: Any, key: Any, value: Any, mask: Any) -> bool:
    dtype = query.dtype
    return dtype == key.dtype == value.dtype and (mask is None or mask.dtype in (torch.bool, torch.float32, dtype))


def _in_dtype(dtype: torch.dtype, query: torch.Tensor, mask: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
    """As autocast would leave them. The keys and values are dequantized to the query's dtype."""
    return query.to(dtype), mask.to(dtype) if mask is not None and mask.is_floating_point() else mask


def _is_causal_bias(mask: Any) -> bool:
    # Importing its module would import the compiler.
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _spelled_out(bias: Any, is_causal: bool, device: torch.device) -> tuple[torch.Tensor | None, bool]:
    """The mask and the `is_causal` that a CausalBias stands for."""
    if is_causal:
        raise ValueError("a CausalBias cannot go with is_causal=True; leave out one of them")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return None, True
    everything = torch.ones(bias.seq_len_q, bias.seq_len_kv, dtype=torch.bool, device=device)
    return everything.tril_(bias.seq_len_kv - bias.seq_len_q), False


def _parts_of(t: MXTensor) -> list[torch.Tensor]:
    return [t._data, t._scale] if t._tensor_scale is None else [t._data, t._scale, t._tensor_scale]


def _settings(key: MXTensor, value: MXTensor) -> tuple[str, str, int]:
    return key._spec.tagged_format, value._spec.tagged_format, value.shape[-1]


@implements(F.scaled_dot_product_attention, table=SHORTCUTS)
def _eager_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    sinks: torch.Tensor | None = None,
) -> Any:
    if attn_mask is not None and _is_causal_bias(attn_mask):
        # Its own __torch_function__ does not run after ours, and torch would add its unset memory to the logits.
        mask, is_causal = _spelled_out(attn_mask, is_causal, query.device)
        arguments = query, key, value, mask, dropout_p, is_causal
        options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        out = _eager_attention(*arguments, **options, sinks=sinks)
        if out is NotImplemented and sinks is None:
            return F.scaled_dot_product_attention(*arguments, **options)
        return out
    if type(key) is not MXTensor or type(value) is not MXTensor or dropout_p or ops_are_watched():
        return NotImplemented
    if type(query) not in ops.PLAIN_TYPES or type(attn_mask) not in ops.PLAIN_TYPES or query.is_nested:
        return NotImplemented
    # Spelled out, since a generator would show in the time of a short call.
    if torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (attn_mask is not None and attn_mask.requires_grad)
        or (sinks is not None and sinks.requires_grad)
    ):
        return NotImplemented
    if dtype := is_autocasting() and autocast_dtype(query):
        query, attn_mask = _in_dtype(dtype, query, attn_mask)
    keys, values, scale = _parts_of(key), _parts_of(value), None if scale is None else float(scale)
    # Checking a call takes longer than launching its kernels, so each layout is checked once.
    slot = slot_for(
        layout_of(query, keys, values, attn_mask, sinks), key.shape, value.shape, key._spec, value._spec,
        dtype or (key.dtype, value.dtype), is_causal, scale, enable_gqa,
    )  # fmt: skip
    if not slot:
        if not _can_stay_packed(query, key, value, attn_mask, is_causal, enable_gqa):
            return NotImplemented
        if not dtype and not _has_one_dtype(query, key, value, attn_mask):
            return NotImplemented
        slot.append(prepare(query, keys, values, attn_mask, sinks, *_settings(key, value), is_causal, scale))
    return slot[0](query, keys, values, attn_mask, sinks)


def attention_with_sinks(*args: Any, **kwargs: Any) -> torch.Tensor | None:
    """Takes the arguments of torch's function, and `sinks`. None where the keys and values cannot stay packed."""
    with without_subclass_functions():
        out = _eager_attention(*args, **kwargs)
    return None if out is NotImplemented else out


@implements(_ON_PACKED)
def _on_packed(
    op: Any, query: Any, key: Any, value: Any, mask: Any, is_causal: bool, scale: float | None, dtype: torch.dtype
) -> torch.Tensor:
    if not query.dtype == key.dtype == value.dtype == dtype:
        query, mask = _in_dtype(dtype, query, mask)
    return attention(query, _parts_of(key), _parts_of(value), mask, None, *_settings(key, value), is_causal, scale)


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[tuple[Any, ...], Any, Any, Any, Any]:
    return (query, key, value, attn_mask), dropout_p, is_causal, scale, enable_gqa


def _keep_attention_packed(graph: Graph) -> None:
    """Dynamo has run each call on fake tensors, so none is wrong."""
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        operands, dropout_p, is_causal, scale, enable_gqa = _arguments(*node.args, **node.kwargs)
        (query, key, value, mask), out = map(traced_value, operands), traced_value(node)
        is_plain = is_plain_fake(query) and (mask is None or is_plain_fake(mask)) and not has_forward_gradients(graph)
        if not is_plain or out.requires_grad or dropout_p != 0 or not type(is_causal) is type(enable_gqa) is bool:
            continue
        if _can_stay_packed(query, key, value, mask, is_causal, enable_gqa):
            node.target, node.args, node.kwargs = _ON_PACKED, (*operands, is_causal, scale, out.dtype), {}


GRAPH_REWRITES.append(_keep_attention_packed)
