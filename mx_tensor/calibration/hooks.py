"""The weights to study, and watching what they are multiplied by."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from .overrides import holding


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    """Fit to print."""
    tensors: list[torch.Tensor]
    """The weight, as each module that shares it holds it."""
    axis: int
    """The one that its products sum."""
    cast: Callable[[torch.Tensor], MXTensor]
    """Plain rounding, to the format that is wanted."""
    users: list[tuple[nn.Module, str]]
    """Each module that multiplies by it, and its attribute there."""

    def matrix(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        """[N, K], in float32. Stacked experts follow one another along N."""
        return weight.detach().movedim(self.axis, -1).flatten(0, -2).to(device).float()


Listener = Callable[[Target, torch.Tensor], None]
_ATTENTION_INPUTS = {"q_proj_weight": (0,), "k_proj_weight": (1,), "v_proj_weight": (2,), "in_proj_weight": (0, 1, 2)}


def tapped(root: nn.Module, targets: Iterable[Target], listen: Listener) -> contextlib.ExitStack:
    """Gives `listen` each input of these weights, before it is used."""
    attentions: dict[nn.Module, nn.Module] = {
        part.out_proj: part for part in root.modules() if isinstance(part, nn.MultiheadAttention)
    }
    hooks = contextlib.ExitStack()
    for target in targets:
        for module, attribute in dict.fromkeys(target.users):
            hook = _hook(target, attribute, module in attentions, listen)
            # torch's attention reads the weight of out_proj, and never calls it.
            hooks.enter_context(attentions.get(module, module).register_forward_pre_hook(hook, with_kwargs=True))
    return hooks


def _hook(target: Target, attribute: str, is_out_proj: bool, listen: Listener) -> Callable[..., None]:
    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if is_out_proj:
            inputs = [_mixed_values(module, args, kwargs)]
        else:
            given = [*args, *(kwargs[name] for name in _parameter_names(module, len(args)) if name in kwargs)]
            inputs = [given[place] for place in _ATTENTION_INPUTS.get(attribute, (0,)) if place < len(given)]
        for x in {id(x): x for x in inputs}.values():
            # A subclass may take something else than what it multiplies.
            if isinstance(x, torch.Tensor) and x.shape[-1:] == (target.tensors[0].shape[target.axis],):
                listen(target, x.dequantize() if isinstance(x, MXTensor) else x)

    return hook


def _parameter_names(module: nn.Module, first: int) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1 + first :]


def _mixed_values(attention: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """What attention gives if its output projection does nothing."""
    weight, bias = attention.out_proj.weight, attention.out_proj.bias
    identity = {id(weight): torch.eye(len(weight), dtype=weight.dtype, device=weight.device)}
    with holding(attention, identity | ({} if bias is None else {id(bias): torch.zeros_like(bias)})):
        return attention.forward(*args, **kwargs)[0]
