"""Which tokens a call of a module of experts sends to each one, whatever code then multiplies them."""

import functools
from typing import Any

import torch

from ..training.internals import apply_gate
from .hooks import Mixture, Routed, in_order


def routed_inputs(module: Any, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """For transformers' decorator, all of whose implementations take the tokens, their experts and their shares."""
    given = in_order(module, args, kwargs)[:3]
    if len(given) < 3 or not all(isinstance(t, torch.Tensor) and t.ndim > 1 for t in given):
        return []
    x, experts, shares = given
    first = "gate_up_proj" if module.has_gate else "up_proj"
    axis = 1 if module.is_transposed else 2
    # A subclass may take something else.
    if experts.shape != shares.shape or x.shape != (*experts.shape[:-1], getattr(module, first).shape[axis]):
        return []
    activation = functools.partial(apply_gate, module) if module.has_gate else module.act_fn
    mixture = Mixture(module, first, axis, f"{first}_bias" if module.has_bias else None, activation)
    return [Routed(mixture, x, experts.flatten(0, -2), shares.flatten(0, -2))]


def llama4_inputs(module: Any, attribute: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Each expert gets every token, already times its share, which is zero unless it was chosen."""

    def activation(rows: torch.Tensor) -> torch.Tensor:
        gate, up = rows.chunk(2, -1)
        return module.act_fn(gate) * up

    x, count = in_order(module, args, kwargs)[0], len(module.gate_up_proj)
    is_chosen = x.any(-1).view(-1, 1)
    experts = torch.arange(count, device=x.device).repeat_interleave(len(is_chosen) // count)[:, None]
    return [Routed(Mixture(module, "gate_up_proj", 1, None, activation), x, experts, is_chosen.float(), count)]
