"""The collectives by which DTensor hands out shards and gathers them. Each is the same collective on each part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...torch_internals import ALL_GATHER, BROADCAST, SCATTER, WAITS, wait_for_collective
from ..core import MXTensor
from ..table import ANY_OTHER_OP
from .gathers import joined_along_blocks
from .sharding import while_sharding
from .views import view


def _into_parts(op: Any, targets: Sequence[MXTensor], sources: Sequence[Sequence[MXTensor]] | None, *args: Any) -> Any:
    [target] = targets
    for index, part in enumerate(target._parts):
        received = part.contiguous()
        sent = [] if sources is None else [[[t._parts[index].contiguous() for t in each] for each in sources]]
        _, work = op([received], *sent, *args)
        # NCCL gives no handle for a call that is not asynchronous.
        if (handle := torch.distributed.Work.unbox(work)) is not None:
            handle.wait()
        part.copy_(received)
    return targets, work


def _broadcast(op: Any, tensors: Sequence[MXTensor], *args: Any) -> Any:
    return _into_parts(op, tensors, None, *args)


def _all_gather(op: Any, t: MXTensor, ranks: int, group: Any) -> Any:
    if t._spec.window is not None:
        return NotImplemented
    parts = t._parts.map(lambda part: wait_for_collective(op(part.contiguous(), ranks, group)).view(ranks, *part.shape))
    stacked = MXTensor(parts, t._spec.alone._replace(axis=t.axis + 1), t.dtype, (ranks, *t.shape))
    shape = (ranks * t.shape[0], *t.shape[1:])
    joined: Any = parts.map(lambda part: part.flatten(0, 1))
    if t.axis == 0:
        joined = None if t.shape[0] % t.block_size else joined_along_blocks(joined, 0)
    if joined is None:
        # A lazy view, since short blocks or several tensor scales lie inside it. DTensor splits it by rank next.
        return view(torch.ops.aten.view.default, stacked, shape)
    return MXTensor(joined, t._spec.alone, t.dtype, shape)


def _already_arrived(op: Any, t: MXTensor) -> MXTensor:
    return t._with_spec(t._spec)


_HANDLERS: dict[str, Callable[..., Any]] = {
    SCATTER: _into_parts,
    BROADCAST: _broadcast,
    ALL_GATHER: _all_gather,
    **dict.fromkeys(WAITS, _already_arrived),
}


@while_sharding(ANY_OTHER_OP)
def _collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    handler = _HANDLERS.get(op.name())
    return NotImplemented if handler is None else handler(op, *args, **kwargs)
