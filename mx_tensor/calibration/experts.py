"""Calibrates stacks of experts, each expert on the tokens that the quantized model routes to it.

The tokens are kept, and not their sums, so that only one expert's Hessian exists at a time. A module of experts is
given every token in both models. So each has its unquantized twin, even if that one was routed elsewhere.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from ..tensor.core import MXTensor
from .batches import Batch
from .hessian import Hessian
from .hooks import Mixture, Routed, Target
from .overrides import overriding
from .rounding import Group, as_multiplied, rotated, round_group

_TOKENS_AT_ONCE = 4096


class _Tokens(NamedTuple):
    rows: torch.Tensor
    exact: torch.Tensor
    experts: torch.Tensor
    shares: torch.Tensor


class RoutedTokens:
    """All that the batches give to a group of stacks: the two projections of some experts, or one of them."""

    def __init__(self, group: Group, device: torch.device | None) -> None:
        self._group, self._home = group, group[0].tensors[0].device
        self._device = device or self._home
        self._mixtures: dict[nn.Module, Mixture] = {}
        self._calls: dict[nn.Module, list[_Tokens]] = defaultdict(list)

    def add(self, batch: Batch, calls: list[Routed], exact_calls: list[Routed]) -> None:
        twins = exact_calls if len(exact_calls) == len(calls) else calls
        for call, twin in zip(calls, twins, strict=True):
            places = torch.arange(len(call.experts), device=call.experts.device).view(call.copies, -1).t()
            places = batch.real_rows(places, self._group[0].name).flatten()
            places = places[call.shares[places].any(1)]
            exact = twin.x if twin.x.shape == call.x.shape else call.x
            parts = call.x.flatten(0, -2), exact.flatten(0, -2), call.experts, call.shares
            self._mixtures[call.mixture.module] = call.mixture
            self._calls[call.mixture.module].append(_Tokens(*(part[places].to(self._home) for part in parts)))

    def round(self, earlier: Mapping[int, torch.Tensor]) -> Iterator[tuple[Target, MXTensor, int]]:
        """Each stack that a token reached, and how many of its experts met fewer tokens than they have inputs.

        `earlier` has the weights that are already rounded, by the ids of their originals.
        """
        # Joined, so that finding an expert's tokens takes one search and not one for each batch.
        tokens = {m: _Tokens(*map(torch.cat, zip(*self._calls.pop(m), strict=True))) for m in self._mixtures}
        rounded = dict(earlier)
        for target in sorted(self._group, key=self._is_second):
            stack = target.tensors[0].detach()
            packed, few, is_reached = target.cast(stack), 0, False
            for expert in range(len(stack)):
                hessian = Hessian(stack.shape[target.axis], self._device)
                for module, own in tokens.items():
                    for rows, exact, shares in self._inputs(target, expert, self._mixtures[module], own, rounded):
                        hessian.add(as_multiplied(rows, packed), rotated(exact, packed), shares)
                few += hessian.tokens < len(hessian.matrix)
                alone = dataclasses.replace(target, tensors=[stack[expert : expert + 1]])
                if (result := round_group([alone], hessian).get(alone)) is not None:
                    packed._parts.map(lambda whole, part, at=expert: whole[at].copy_(part[0]), result._parts)
                    is_reached = True
            if is_reached:
                rounded |= dict.fromkeys(map(id, target.tensors), packed)
                yield target, packed, few

    def _is_second(self, target: Target) -> bool:
        return not any(user.attribute == m.first for user in target.users for m in self._mixtures.values())

    def _inputs(
        self, target: Target, expert: int, mixture: Mixture, tokens: _Tokens, rounded: Mapping[int, torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """What one expert's matrix is multiplied by, in the quantized model and in the other, and the shares."""
        shares = tokens.shares.where(tokens.experts == expert, 0).sum(1)
        for places in shares.nonzero()[:, 0].split(_TOKENS_AT_ONCE) if shares.any() else ():
            rows, exact = tokens.rows[places].to(self._device), tokens.exact[places].to(self._device)
            if self._is_second(target):
                first = getattr(mixture.module, mixture.first)
                rows = _activated(rows, mixture, rounded.get(id(first), first), expert)
                exact = _activated(exact, mixture, first, expert)
            yield rows, exact, shares[places]


def _activated(rows: torch.Tensor, mixture: Mixture, stack: torch.Tensor, expert: int) -> torch.Tensor:
    """What one expert makes of `rows` before its second projection, if `stack` is the first."""
    matrix = stack[expert].to(rows.device)
    if isinstance(matrix, MXTensor):
        as_stored = matrix._with_spec(matrix._spec._replace(hadamard=None))
        rows, matrix = as_multiplied(rows, matrix), as_stored.dequantize()
    rows = rows.to(matrix.dtype) @ (matrix if mixture.axis == 1 else matrix.t())
    if mixture.bias is not None:
        rows = rows + getattr(mixture.module, mixture.bias)[expert].to(rows)
    # An activation may have parameters of its own.
    small = (t for t in (*mixture.module.parameters(), *mixture.module.buffers()) if t.ndim < 2)
    with overriding(mixture.module, {id(t): t.to(rows.device) for t in small}):
        return mixture.activation(rows)
