"""The check for NaN in what FSDP2 is about to send. Ranks agree on the verdict first, so all raise or none does."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..tensor.convert import to_mx
from ..tensor.nan import has_nan
from ..torch_internals import fsdp_gradients, fsdp_is_gathering, local_part
from . import encoding
from .all_gather import MXGatheredParam, sent_dtype


def guard(group: Any, names: Mapping[Any, str], mesh: Any) -> None:
    """Wraps the two methods in which one of FSDP2's parameter groups communicates. `mesh` has every rank to tell."""
    kind, params = type(group), group.fsdp_params
    its_names = [names[param] for param in params]

    def unshard(*args: Any, **kwargs: Any) -> None:
        if not group.is_unsharded and not fsdp_is_gathering(group):
            found = [has_nan(_shard_as_sent(param)).to(group.device) for param in params]
            _raise_together(found, its_names, mesh, "its shard of", "restore it from a checkpoint")
        kind.unshard(group, *args, **kwargs)

    def post_backward(*args: Any, **kwargs: Any) -> None:
        if group.reduce_grads:
            found = [_gradient_has_nan(param) for param in params]
            _raise_together(found, its_names, mesh, "its gradient of", "look at that rank's batch and loss")
        kind.post_backward(group, *args, **kwargs)

    group.unshard, group.post_backward = unshard, post_backward


def _shard_as_sent(param: Any) -> torch.Tensor:
    shard = local_part(param.sharded_param)
    if not isinstance(param, MXGatheredParam):
        return shard
    # The cast makes NaN of Inf.
    return to_mx(shard.to(sent_dtype(param)), encoding.FORMAT, encoding.ROUNDING, 1, param.mx_block_size)


def _gradient_has_nan(param: Any) -> torch.Tensor:
    found = torch.zeros((), dtype=torch.bool, device=param.device)
    for gradient in fsdp_gradients(param):
        found = found | has_nan(local_part(gradient))
    return found


def _raise_together(found: Sequence[torch.Tensor], names: Sequence[str], mesh: Any, what: str, cure: str) -> None:
    nobody = dist.get_world_size()
    first_ranks = torch.where(torch.stack(list(found)), dist.get_rank(), nobody)
    for axis in range(mesh.ndim):
        dist.all_reduce(first_ranks, dist.ReduceOp.MIN, mesh.get_group(axis))
    culprits = [(name, rank) for name, rank in zip(names, first_ranks.tolist(), strict=True) if rank != nobody]
    if culprits:
        (name, rank), others = culprits[0], len(culprits) - 1
        more = f" (NaN is in {others} more of that module's parameters)" if others else ""
        raise ValueError(f"rank {rank} was about to send NaN in {what} {name}{more}; {cure}")
