"""The MXFP8 all-gather of a trained weight.

FSDP2 looks for its hooks on the local shard. Here it is shown a stand-in that has them, so that the parameter stays a
plain tensor for optimizers and checkpoints.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..tensor import fsdp
from ..torch_internals import (
    FSDP_SHARD_PROPERTY,
    fsdp_find_hooks,
    fsdp_name,
    fsdp_param_class,
    fsdp_place,
    fsdp_tensor_parallel_spec,
    fsdp_whole_shape,
    local_part,
)
from ..training.custom_forward import CustomForward
from ..training.parallel import cuts_blocks
from ..training.recipe import Cast
from . import encoding

FSDPParam: Any = fsdp_param_class()


def sent_dtype(param: Any) -> torch.dtype:
    return param.mp_policy.param_dtype or param.sharded_param.dtype


def exact_block_size(param: Any) -> int | None:
    """The layer's block size, if sending this weight in MXFP8 changes no result and saves bytes. Alike on all ranks."""
    place, shape, dtype = fsdp_place(param), param.padded_sharded_param_size, sent_dtype(param)
    recipe = getattr(place.module, "mx_recipe", None)
    if (
        recipe is None
        or place.param_name != "weight"
        or any(other is not place.module for other in place.shared_modules)
    ):
        return None
    # Such a forward may look rows up, or convert the weight before it is cast.
    if isinstance(place.module, CustomForward):
        return None
    if recipe.weight != Cast(encoding.FORMAT.value, encoding.ROUNDING.value) or dtype not in encoding.DTYPES:
        return None
    if "output" in recipe.high_precision or "input_gradient" in recipe.high_precision:
        return None
    # FSDP2's hooks serve neither another axis, nor resharding to a smaller mesh.
    after_forward = param.post_forward_mesh_info
    if param.fsdp_placement.dim != 0 or (after_forward is not None and after_forward.mesh != param.mesh_info.mesh):
        return None
    if param.is_dtensor:
        spec = fsdp_tensor_parallel_spec(param)
        if cuts_blocks(spec.shape, spec.placements, spec.mesh, recipe.block_size):
            return None
    sent = sum(part.numel() for part in encoding.part_shapes(shape[0], shape[1], recipe.block_size))
    return recipe.block_size if sent < shape.numel() * dtype.itemsize else None


class MXGatheredParam(FSDPParam):
    mx_block_size: int
    mx_recipe: Any

    def _stand_in(self) -> "_Shard":
        return _Shard(getattr(super(), FSDP_SHARD_PROPERTY), self)


setattr(MXGatheredParam, FSDP_SHARD_PROPERTY, property(MXGatheredParam._stand_in))


def gather_in_mx(param: Any, block_size: int) -> None:
    param.__class__ = MXGatheredParam
    param.mx_block_size, param.mx_recipe = block_size, fsdp_place(param).module.mx_recipe
    fsdp_find_hooks(param)


class _Shard(NamedTuple):
    values: torch.Tensor
    param: MXGatheredParam

    def size(self) -> torch.Size:
        return self.values.size()

    def to(self, *args: Any, **kwargs: Any) -> "_Shard":
        return _Shard(self.values.to(*args, **kwargs), self.param)

    @torch.no_grad()
    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Sequence[int], module: Any, mp_policy: Any
    ) -> tuple[tuple[Any], int]:
        param = self.param
        if getattr(module, "mx_recipe", None) != param.mx_recipe:
            raise RuntimeError(
                f"{fsdp_name(param)} is gathered in MXFP8, but its layer's config has changed since configure_fsdp_; "
                "load the state dict into a new model"
            )
        shape = param.padded_sharded_param_size
        shard = F.pad(self.values.to(sent_dtype(param)), (0, 0, 0, shape[0] - len(self.values)))
        parts = encoding.encode(shard, mesh.get_local_rank() * shape[0], param.mx_block_size)
        return (fsdp.wrap(parts, shape),), mesh.size()

    @torch.no_grad()
    def fsdp_post_all_gather(
        self, outputs: Sequence[torch.Tensor], ranks: int, dtype: torch.dtype, *, out: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, tuple[torch.Tensor]]:
        (gathered,), param = outputs, self.param
        rows, columns = param.padded_sharded_param_size
        # Through .data, or autograd would take a saved weight for overwritten.
        whole = gathered.new_empty(fsdp_whole_shape(param), dtype=dtype) if out is None else local_part(out).data
        parts = fsdp.unwrap(gathered, ranks, encoding.part_shapes(rows, columns, param.mx_block_size))
        for rank, target in enumerate(whole.split(rows)):
            values = encoding.decode([part[rank] for part in parts], rank * rows, param.mx_block_size, dtype)
            target.copy_(values[: len(target)])
        fsdp.release(gathered)
        return whole, (whole,)
