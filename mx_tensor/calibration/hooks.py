"""The weights to study, and the hooks that capture what they are multiplied by."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..tensor.core import MXTensor
from .overrides import overriding

Inputs = Callable[[Any, str, tuple[Any, ...], dict[str, Any]], list[Any]]
"""From a module, a weight's attribute and the arguments of a call, to what that weight is multiplied by."""
_ATTENTION_INPUTS = {"q_proj_weight": (0,), "k_proj_weight": (1,), "v_proj_weight": (2,), "in_proj_weight": (0, 1, 2)}


class User(NamedTuple):
    """A module whose forward multiplies by a weight."""

    module: nn.Module
    attribute: str
    inputs: Inputs


class Mixture(NamedTuple):
    """A module of experts, and what lies between its input and its second projection."""

    module: nn.Module
    first: str
    """The attribute of its first projection."""
    axis: int
    """The one that that sums along."""
    bias: str | None
    activation: Callable[[torch.Tensor], torch.Tensor]


class Routed(NamedTuple):
    """The input of a module of experts, which stands for that of both its projections."""

    mixture: Mixture
    x: torch.Tensor
    experts: torch.Tensor
    """[rows of x, k]: those that each goes to."""
    shares: torch.Tensor
    """What their outputs are multiplied by."""
    copies: int = 1
    """How many times over `x` holds the batch's tokens."""


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    """Fit to print."""
    tensors: list[torch.Tensor]
    """The weight, as each module that shares it holds it."""
    axis: int
    """The one that its matmuls sum along."""
    cast: Callable[[torch.Tensor], MXTensor]
    """Plain rounding, to the format that is wanted."""
    users: list[User]

    @property
    def is_stack(self) -> bool:
        return self.tensors[0].ndim == 3

    def empty_cast(self) -> MXTensor:
        """Has the settings and the size of the result, and no data."""
        return self.cast(torch.empty_like(self.tensors[0], device="meta"))

    def matrix(self, weight: torch.Tensor, device: torch.device) -> torch.Tensor:
        """[N, K], in float32. Stacked experts follow one another along N."""
        return weight.detach().movedim(self.axis, -1).flatten(0, -2).to(device).float()


def hooked(
    targets: Iterable[Target],
    listen: Callable[[Target, torch.Tensor], None],
    listen_to_experts: Callable[[Target, Routed], None] = lambda target, routed: None,
) -> contextlib.ExitStack:
    """Gives a listener each input of these weights, before it is used."""
    hooks = contextlib.ExitStack()
    for target in targets:
        for user in dict.fromkeys(target.users):

            def hook(module: nn.Module, args: Any, kwargs: Any, target: Target = target, user: User = user) -> None:
                for x in {id(x): x for x in user.inputs(module, user.attribute, args, kwargs)}.values():
                    if isinstance(x, Routed):
                        listen_to_experts(target, x)
                    # A subclass may take something else than what it multiplies.
                    elif isinstance(x, torch.Tensor) and x.shape[-1:] == (target.tensors[0].shape[target.axis],):
                        listen(target, x.dequantize() if isinstance(x, MXTensor) else x)

            hooks.enter_context(user.module.register_forward_pre_hook(hook, with_kwargs=True))
    return hooks


def first_input(module: nn.Module, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return in_order(module, args, kwargs)[:1]


def attention_inputs(module: Any, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if attribute in _ATTENTION_INPUTS:
        return [x for place, x in enumerate(in_order(module, args, kwargs)) if place in _ATTENTION_INPUTS[attribute]]
    # The output projection meets what attention gives if that projection does nothing.
    weight, bias = module.out_proj.weight, module.out_proj.bias
    identity = {id(weight): torch.eye(len(weight), dtype=weight.dtype, device=weight.device)}
    with overriding(module, identity | ({} if bias is None else {id(bias): torch.zeros_like(bias)})):
        return [module.forward(*args, **kwargs)[0]]


def in_order(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    names = list(inspect.signature(type(module).forward).parameters)[1 + len(args) :]
    return [*args, *(kwargs[name] for name in names if name in kwargs)]
