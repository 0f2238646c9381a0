"""Gives a compiled graph the parts of a packed weight as its inputs, where only linear layers use that weight.

On each call torch would otherwise take every MXTensor apart in Python, which can take longer than the layer's kernel.
Dynamo has already made the parts inputs, and it still guards on the whole weight, so a replaced weight is noticed.
"""

import math
from types import ModuleType
from typing import Any

import torch
from torch.fx import Graph, Node

from ..backends import ops
from ..torch_internals import (
    guard_by_attribute,
    has_forward_gradients,
    is_plain_fake,
    rewrite_compiled_graphs,
    share_static_address,
    traced_value,
)
from .core import MXTensor


def linear_on_parts(
    x: torch.Tensor,
    data: torch.Tensor,
    scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    fmt: str,
    block_size: int,
    activation: str | None,
    rounding: str,
    backend: str,
    tensor_scale: torch.Tensor | None = None,
    activation_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """F.linear in `dtype`, which is autocast's where that is on."""
    rows = x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    bias = None if bias is None else bias.to(dtype)
    out = ops.linear(
        rows, data, scale, bias, fmt, block_size, activation, rounding, backend, tensor_scale, activation_scale
    )
    return out.view(*x.shape[:-1], data.shape[0])


# An op, since torch does not cache on disk a graph that calls a function of ours. The compiler traces through it.
_library = torch.library.Library("mx_tensor", "FRAGMENT")
_library.define(torch.library.infer_schema(linear_on_parts, op_name="linear_on_parts", mutates_args=()))
_library.impl("linear_on_parts", linear_on_parts, "CompositeImplicitAutograd")


def set_up(dynamo_graphs: ModuleType) -> None:
    rewrite_compiled_graphs(dynamo_graphs, unwrap_weights)


def unwrap_weights(graph: Graph) -> None:
    inputs = graph.find_nodes(op="placeholder")
    packed = {node: t for node in inputs if isinstance(t := traced_value(node), MXTensor)}
    if not packed or has_forward_gradients(graph):
        return
    input_of = {id(traced_value(node)): node for node in inputs}
    # Another use may be a write, and torch would not see that it reaches parts which came in by themselves.
    kept = {
        part.untyped_storage()
        for node, weight in packed.items()
        if not all(_is_layer(user, node) for user in node.users)
        for part in weight._parts
    }
    chosen = {
        node: weight
        for node, weight in packed.items()
        if node.users and all(id(part) in input_of and part.untyped_storage() not in kept for part in weight._parts)
    }
    guard_by_attribute(list(chosen), "_spec")
    for node, weight in chosen.items():
        parts = [input_of[id(part)] for part in weight._parts]
        for part in parts:
            share_static_address(node, part)
        for user in list(node.users):
            x, _, bias = _operands(*user.args, **user.kwargs)
            user.target, user.kwargs = torch.ops.mx_tensor.linear_on_parts.default, {}
            user.args = (x, *parts[:2], bias, traced_value(user).dtype, *weight._spec.named_settings, *parts[2:])


def _operands(input: Any, weight: Any, bias: Any = None) -> tuple[Any, Any, Any]:
    return input, weight, bias


def _is_layer(user: Node, node: Node) -> bool:
    """Whether `user` is F.linear on plain tensors, with `node` as a frozen weight that is packed along its rows."""
    if user.target is not torch.nn.functional.linear or "out" in user.kwargs:
        return False
    x, weight, bias = map(traced_value, _operands(*user.args, **user.kwargs))
    if weight is not traced_value(node) or weight.requires_grad:
        return False
    if weight.ndim != 2 or weight._spec.axis != 1 or weight._spec.window is not None:
        return False
    return is_plain_fake(x) and (bias is None or (is_plain_fake(bias) and bias.shape == weight.shape[:1]))
