"""NVFP4 weights as other tools' files hold them."""

import torch

from mx_tensor import MXTensor, to_mx


def as_activations(weight, activation="nvfp4", backend="auto"):
    rounding = "rne" if activation == "nvfp4" else "rceil"
    return weight._with_spec(
        weight._spec._replace(activation=activation, activation_rounding=rounding, backend=backend)
    )


def calibrated(weight, activation_scale, backend="auto"):
    """With one activation scale, or one for each expert."""
    tensor_scale = weight._parts.tensor_scale
    scale = torch.as_tensor(activation_scale, device=weight.device).view(-1, *[1] * (weight.ndim - 1))
    parts = [*weight._parts[:3], scale.expand_as(tensor_scale).clone()]
    return MXTensor(parts, as_activations(weight, backend=backend)._spec, weight.dtype, weight.shape)


def with_uneven_rows(*shape, dtype=torch.float32, device="cpu"):
    """Each row has a tensor scale of its own, and every third is a divisor."""
    t = to_mx(torch.randn(shape).to(device, dtype), "nvfp4")
    tensor_scale = t._parts.tensor_scale
    tensor_scale *= (torch.rand(tensor_scale.shape) + 0.5).to(device) / 30
    tensor_scale[..., ::3, :] = -1 / tensor_scale[..., ::3, :]
    return t
