"""configure_fsdp_: turns on the options, for a model that fully_shard has been through."""

import sys
from typing import Any

from torch import nn

from ..torch_internals import fsdp_groups, fsdp_place


def configure_fsdp_(model: nn.Module, *, mx_all_gather: bool = False, check_nan: bool = False) -> list[str]:
    """Call it on every rank, after `fully_shard` and before the first forward. Gives the weights gathered in MXFP8.

    `mx_all_gather` sends the weights of layers in MX training as MXFP8, wherever that changes no result.
    `check_nan` looks for NaN in each shard and gradient before it is sent, and raises a ValueError on every rank.
    An option stays on once it is on.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"configure_fsdp_ takes an nn.Module, not {type(model).__name__}")
    groups = _parameter_groups(model)
    if not groups:
        raise ValueError("no parameter of this model is sharded; call fully_shard before configure_fsdp_")
    # Not at the top: these need torch.distributed, which is slow to import, and which some builds of torch lack.
    from .all_gather import MXGatheredParam, exact_block_size, gather_in_mx
    from .guard import guard

    prefixes = {module: name for name, module in model.named_modules()}
    places = {param: fsdp_place(param) for group in groups for param in group.fsdp_params}
    names = {param: f"{prefixes.get(at.module, '')}.{at.param_name}".lstrip(".") for param, at in places.items()}
    if mx_all_gather:
        if not any(hasattr(at.module, "mx_recipe") for at in places.values()):
            raise ValueError(
                "mx_all_gather needs layers that train in MX; call quantize_(model, MXTrainingConfig()) before "
                "fully_shard. Packed weights are gathered packed without it"
            )
        if any(param.all_gather_outputs for param in names):
            raise RuntimeError(
                "this model has already gathered its weights; set mx_all_gather before the first forward"
            )
        for param in names:
            if block_size := exact_block_size(param):
                gather_in_mx(param, block_size)
    if check_nan:
        # With replicas or tensor parallel, ranks outside a parameter's own all-gather would wait for those in it.
        widest = max((param.sharded_param.device_mesh for param in names), key=lambda mesh: mesh.size())
        for group in groups:
            guard(group, names, widest)
    return [name for param, name in names.items() if isinstance(param, MXGatheredParam)]


def _parameter_groups(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = [module for module in model.modules() if fsdp is not None and isinstance(module, fsdp.FSDPModule)]
    # Modules that were sharded together have the same groups.
    return list(dict.fromkeys(group for module in sharded for group in fsdp_groups(module)))
