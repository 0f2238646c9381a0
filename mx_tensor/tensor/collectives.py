"""The collectives by which DTensor hands out shards and gathers them. Each is the same collective on both parts."""

from collections.abc import Sequence
from typing import Any

import torch

from .core import MXTensor
from .sharding import while_sharding
from .table import implements


def _into_parts(op: Any, targets: Sequence[MXTensor], sources: Sequence[Sequence[MXTensor]] | None, *args: Any) -> Any:
    [target] = targets
    for name in ("_data", "_scale"):
        received = getattr(target, name).contiguous()
        sent = [] if sources is None else [[[getattr(t, name).contiguous() for t in each] for each in sources]]
        _, work = op([received], *sent, *args)
        # NCCL gives no handle for a call that is not asynchronous.
        if (handle := torch.distributed.Work.unbox(work)) is not None:
            handle.wait()
        getattr(target, name).copy_(received)
    return targets, work


def _broadcast(op: Any, tensors: Sequence[MXTensor], *args: Any) -> Any:
    return _into_parts(op, tensors, None, *args)


def _all_gather(op: Any, t: MXTensor, ranks: int, group: Any) -> MXTensor:
    wait = torch.ops._c10d_functional.wait_tensor
    gathered = t._zeros((ranks * t.shape[0], *t.shape[1:]), t.dtype, t.device)
    gathered._data.copy_(wait(op(t._data.contiguous(), ranks, group)))
    gathered._scale.copy_(wait(op(t._scale.contiguous(), ranks, group)))
    return gathered


if torch.distributed.is_available():
    while_sharding(torch.ops.c10d.scatter_.default)(_into_parts)
    while_sharding(torch.ops.c10d.broadcast_.default)(_broadcast)
    while_sharding(torch.ops._c10d_functional.all_gather_into_tensor.default)(_all_gather)
    implements(torch.ops._c10d_functional.wait_tensor.default)(lambda op, t: t)
