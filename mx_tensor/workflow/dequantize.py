"""dequantize_: gives a model plain weights again."""

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..training.switching import stop_training
from .adapters import adapter_modules
from .layers import holders_by_tensor
from .originals import after_weights_change, take_requires_grad
from .progress import progress


def dequantize_(model: nn.Module) -> None:
    """Replaces each MXTensor among `model`'s parameters and buffers with its values, which stay as they were rounded.

    Shared weights stay shared, and one that was trainable before `quantize_` is so again. One that was loaded packed
    becomes trainable, unless the model has adapters. Nothing is cast any more, in training either. All the plain
    weights are made before the first change, so a failure leaves the model as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"dequantize_ takes an nn.Module, not {type(model).__name__}; for a tensor, use t.dequantize()")
    groups = [holders for holders in holders_by_tensor(model).values() if isinstance(holders[0].tensor, MXTensor)]
    has_adapters = bool(adapter_modules(model))
    # Weights made in inference mode could not be used outside it.
    with torch.inference_mode(False), torch.no_grad():
        values = [holders[0].tensor.dequantize() for holders in progress(groups, "dequantizing")]
        for holders, plain in zip(groups, values, strict=True):
            parameter = nn.Parameter(plain, max(take_requires_grad(holder, not has_adapters) for holder in holders))
            for holder in holders:
                holder.replace(parameter, plain)
    for module in model.modules():
        stop_training(module)
    after_weights_change(model)
