"""torch.distributed.checkpoint fills a tensor piece by piece, and an NVFP4 piece may hold only some of each row.

Such a write may not change the tensor scale elsewhere. Here the other pieces follow, so it may, if they all agree.
"""

from types import ModuleType
from typing import Any

import torch

from ..tensor.core import MXTensor
from .methods import wrapped

_SEEN = "_mx_tensor_scales"


def _set_up_planner(original: Any, planner: Any, *args: Any, **kwargs: Any) -> Any:
    vars(planner).pop(_SEEN, None)
    return original(planner, *args, **kwargs)


def _resolve_tensor(original: Any, planner: Any, item: Any) -> Any:
    piece = original(planner, item)
    is_cut = isinstance(piece, MXTensor) and piece._spec.shares_tensor_scale
    return piece._with_spec(piece._spec.alone) if is_cut else piece


def _commit_tensor(original: Any, planner: Any, item: Any, piece: Any) -> Any:
    if isinstance(piece, MXTensor) and (scale := piece._tensor_scale) is not None:
        rows = item.dest_index.fqn, scale.data_ptr()
        if not torch.equal(vars(planner).setdefault(_SEEN, {}).setdefault(rows, scale.clone()), scale):
            raise ValueError(
                f"the checkpoint's shards of {item.dest_index.fqn} hold parts of the same rows, and do not have one "
                "tensor scale; load it into a model that is not quantized, and then call quantize_"
            )
    return original(planner, item, piece)


def set_up(default_planner: ModuleType) -> None:
    planner = default_planner.DefaultLoadPlanner
    planner.set_up_planner = wrapped(planner.set_up_planner, _set_up_planner)
    planner.resolve_tensor = wrapped(planner.resolve_tensor, _resolve_tensor)
    planner.commit_tensor = wrapped(planner.commit_tensor, _commit_tensor)
