"""A layer's matmuls when its operands are DTensors."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

Linear = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


def on_shards(
    linear: Linear, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, block_size: int
) -> torch.Tensor:
    """`linear(x, weight, bias)`, which is differentiable and knows nothing of DTensor, on this rank's shards.

    It must form blocks of `block_size` along the axes of the [N, K] weight.
    """
    if not (hasattr(weight, "device_mesh") or hasattr(x, "device_mesh")):
        return linear(x, weight, bias)
    if not all(t is None or hasattr(t, "device_mesh") for t in (x, weight, bias)):
        raise RuntimeError(
            "this layer got both DTensors and plain tensors; give it a style in parallelize_module, and after "
            "fully_shard call the module that was sharded, not its forward or one of its layers"
        )
    return _on_dtensors(linear, x, weight, bias, block_size)


def largest_over_shards(function: Callable[[torch.Tensor], torch.Tensor], weight: Any) -> torch.Tensor:
    """`function(weight)` as a plain scalar, for one whose result is the largest of its results on the shards."""
    if not hasattr(weight, "device_mesh"):
        return function(weight)
    from torch.distributed.tensor import DTensor, Partial

    own, mesh = function(weight.detach().to_local()), weight.device_mesh
    return DTensor.from_local(own, mesh, [Partial("max")] * mesh.ndim, run_check=False).full_tensor()


def cuts_blocks(shape: torch.Size, placements: Any, mesh: Any, block_size: int) -> bool:
    """Whether any rank's shard starts inside a block. All ranks get the same answer."""
    axes = [placement.dim for placement in placements if not (placement.is_replicate() or placement.is_partial())]
    for index, placement in enumerate(placements):
        if placement.is_shard():
            length, ranks = shape[placement.dim], mesh.size(index)
            if axes.count(placement.dim) > 1:
                if length % (block_size * mesh.size()):
                    return True
            elif (piece := -(-length // ranks)) < length and piece % block_size:
                return True
        elif not placement.is_replicate():
            return True
    return False


class _UnevenShard(torch.autograd.Function):
    """`to_local`, whose own backward works out strides as if shards were even. torch 2.11 then replicates the grad."""

    @staticmethod
    def forward(ctx: Any, weight: Any, grad_placements: Any) -> torch.Tensor:
        ctx.layout = weight.device_mesh, grad_placements, weight.shape, weight.stride()
        return weight.to_local().detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        from torch.distributed.tensor import DTensor

        mesh, placements, shape, stride = ctx.layout
        grad = grad.contiguous() if stride[1] == 1 else grad.t().contiguous().t()
        return DTensor.from_local(grad, mesh, placements, run_check=False, shape=shape, stride=stride), None


def _local_weight(weight: Any, grad_placements: Any) -> torch.Tensor:
    mesh, placements = weight.device_mesh, enumerate(weight.placements)
    if any(placement.is_shard() and weight.shape[placement.dim] % mesh.size(index) for index, placement in placements):
        return _UnevenShard.apply(weight, grad_placements)
    return weight.to_local(grad_placements=grad_placements)


def _on_dtensors(linear: Linear, x: Any, weight: Any, bias: Any, block_size: int) -> torch.Tensor:
    # Not at the top: it is slow to import, and some builds of torch lack it.
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, last, whole = weight.device_mesh, x.ndim - 1, Replicate()
    if cuts_blocks(weight.shape, weight.placements, mesh, block_size):
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"the shards of a {tuple(weight.shape)} weight are not multiples of {block_size}, so to keep its MX "
                "blocks whole every rank gathers it and computes all of the layer; change its width or the ranks",
                stacklevel=1,
            )
        weight = weight.redistribute(placements=[whole] * mesh.ndim)

    def layout(of_weight: Any, of_x: Any) -> tuple[Any, ...]:
        """Along one axis of the mesh: x, its gradient, the weight's gradient, the bias, its gradient, the output."""
        if of_weight.is_shard(0):
            return whole, Partial(), of_weight, of_weight, of_weight, Shard(last)
        if of_weight.is_shard(1):
            return Shard(last), Shard(last), of_weight, whole, whole, Partial()
        if of_x.is_shard() and of_x.dim % x.ndim != last:
            return of_x, of_x, Partial(), whole, Partial(), of_x
        return (whole,) * 6

    layouts = [layout(of_weight, of_x) for of_weight, of_x in zip(weight.placements, x.placements, strict=True)]
    of_x, of_x_grad, of_weight_grad, of_bias, of_bias_grad, of_out = zip(*layouts, strict=True)
    if bias is not None:
        bias = bias.redistribute(placements=of_bias).to_local(grad_placements=of_bias_grad)
        if any(placement.is_partial() and mesh.get_local_rank(index) for index, placement in enumerate(of_out)):
            # The sum over ranks must hold the bias once, and every rank needs its gradient.
            bias = bias - bias.detach()
    local_x = x.redistribute(placements=of_x).to_local(grad_placements=of_x_grad)
    out = linear(local_x, _local_weight(weight, of_weight_grad), bias)
    shape = torch.Size([*x.shape[:-1], weight.shape[0]])
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(out, mesh, of_out, run_check=False, shape=shape, stride=stride)
