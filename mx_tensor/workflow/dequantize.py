"""dequantize_: gives a model plain weights again."""

import torch
from torch import nn

from ..common.interrupts import interrupts_deferred
from ..common.messages import some_of
from ..common.progress import progress
from ..tensor.core import MXTensor
from ..torch_internals import local_part
from ..training.switching import stop_training
from .layers.adapters import adapter_modules
from .layers.holders import holders_by_tensor
from .originals import after_weights_change, take_requires_grad


def dequantize_(model: nn.Module) -> None:
    """Replaces each MXTensor among `model`'s parameters and buffers with its values, which stay as they were rounded.

    Shared weights stay shared, and one that was trainable before `quantize_` is so again. One that was loaded packed
    becomes trainable, unless the model has adapters. Nothing is cast any more, in training either. All the plain
    weights are made before the first change, so a failure or Ctrl-C leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"dequantize_ takes an nn.Module, not {type(model).__name__}; for a tensor, use t.dequantize()")
    groups = [each for each in holders_by_tensor(model).values() if isinstance(local_part(each[0].tensor), MXTensor)]
    if sharded := [holders[0].full_name for holders in groups if not isinstance(holders[0].tensor, MXTensor)]:
        raise ValueError(f"cannot replace the sharded weights {some_of(sharded)}; call dequantize_ before sharding")
    has_adapters = bool(adapter_modules(model))
    # Weights made in inference mode could not be used outside it.
    with interrupts_deferred() as gate, torch.inference_mode(False), torch.no_grad():
        values = gate.interruptible(lambda: [each[0].tensor.dequantize() for each in progress(groups, "dequantizing")])
        for holders, plain in zip(groups, values, strict=True):
            parameter = nn.Parameter(plain, max(take_requires_grad(holder, not has_adapters) for holder in holders))
            for holder in holders:
                holder.replace(parameter, plain)
        for module in model.modules():
            stop_training(module)
        after_weights_change(model)
