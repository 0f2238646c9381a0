"""How much the model's output depends on each token and each output of a layer, from a backward pass for each batch.

To second order, a layer's error E costs the sum over tokens of (g E x)², for an input x and the gradient g of a random
probe. That is taken for a product of two matrices: one of inputs, weighted by |g|, and one of gradients. Rounding
with both follows YAQA (Tseng, Sun and De Sa, 2025).
"""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..common.messages import shown
from ..common.progress import progress
from ..torch_internals import without_autocast
from .batches import Batch
from .hessian import median_size, shares_within
from .hooks import Target, first_input
from .outputs import outputs_of, probe
from .overrides import detached_parameters, overriding

# Outputs count as independent across tiles this wide, so that memory grows no faster than the model.
_TILE = 2048
_MOST_TIMES_THE_MEDIAN = 2
# A token that this probe missed, or that these batches' output ignores, may matter another time.
_LEAST_SLOPE = 0.1
# With fewer tokens for each of a tile's outputs, errors would move to where the gradients merely happened not to look.
_ENOUGH_TOKENS = 2


class Gradients:
    def __init__(self, model: nn.Module, targets: Iterable[Target]) -> None:
        self._model = model
        # Only there is a module's output that of the weight's matmul.
        self._targets = [t for t in targets if all(user.inputs is first_input for user in t.users)]
        self._mean_squares = {t: t.tensors[0].detach().float().square().mean().item() for t in self._targets}
        """A weight's error is in proportion to its size."""
        self._squares: dict[int, tuple[torch.Tensor, dict[Target, slice]]] = {}
        """By a batch's id, those of each token's gradient, and each weight's place among them."""
        self._tiles: dict[Target, list[torch.Tensor]] = {}
        self._tokens: Counter[Target] = Counter()
        """Those that had a gradient."""

    def measure(self, batches: list[Batch]) -> None:
        """The model must be `evaluating`, with gradients on."""
        for seed, batch in enumerate(progress(batches if self._targets else [], "measuring gradients", "batch")):
            self._measure(batch, seed)

    def _measure(self, batch: Batch, seed: int) -> None:
        zeros: list[torch.Tensor] = []
        found: dict[Target, list[torch.Tensor]] = defaultdict(list)
        with overriding(self._model, detached_parameters(self._model)), contextlib.ExitStack() as hooks:
            for target in self._targets:
                for user in dict.fromkeys(target.users):
                    hooks.enter_context(user.module.register_forward_hook(self._hook(target, batch, zeros, found)))
            outputs = outputs_of(batch.run(self._model), batch)
            if not found:
                return
            # A checkpointed block runs again in the backward pass. It must build the same graph, and count only once.
            found = {target: list(calls) for target, calls in found.items()}
            torch.autograd.grad(probe(outputs, seed)[0], tuple(zeros), allow_unused=True)
        # In one tensor. Many small ones that outlive a backward pass would keep malloc from reusing its memory.
        ends = itertools.accumulate((sum(map(len, calls)) for calls in found.values()), initial=0)
        places = dict(zip(found, itertools.starmap(slice, itertools.pairwise(ends)), strict=True))
        self._squares[id(batch)] = torch.cat([t.cpu() for calls in found.values() for t in calls]), places

    def slopes(self, group: list[Target], batch: Batch, count: int) -> torch.Tensor | None:
        """How much each of the `count` tokens that a group of weights meets in `batch` matters. The median is 1."""
        total = torch.zeros(count, dtype=torch.float32, device="cpu")
        squares, places = self._squares.get(id(batch), (total, {}))
        for target in group:
            # Rounding may have routed other tokens to the layer.
            if target in places and len(own := squares[places[target]]) == count:
                total += own * self._mean_squares[target]
        return (total.sqrt_() / median_size(total)).clamp_(min=_LEAST_SLOPE) if total.any() else None

    def take_tiles(self, target: Target) -> list[torch.Tensor]:
        """Sums of g g^T, for consecutive runs of the weight's outputs."""
        if not self._tokens[target]:
            return [torch.zeros(n, n, dtype=torch.float32, device="cpu") for n in _tile_widths(target)]
        tiles = self._tiles.pop(target)
        for tile in tiles:
            tile.diagonal().mul_(max(1, _ENOUGH_TOKENS * len(tile) / self._tokens[target]))
        return tiles

    def _hook(
        self, target: Target, batch: Batch, zeros: list[torch.Tensor], found: dict[Target, list[torch.Tensor]]
    ) -> Any:
        def hook(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, torch.Tensor) or output.shape[-1:] != (sum(_tile_widths(target)),):
                return None
            # A tensor of its own, which has a gradient though nothing before it does, and may be written in place.
            zeros.append(output.new_zeros((), requires_grad=True))
            output = output + zeros[-1]
            rows = batch.real_rows(output.detach(), target.name)
            found[target].append(squares := rows.new_zeros(len(rows), dtype=torch.float32))
            if output.requires_grad:
                output.register_hook(lambda g: self._add(target, batch.real_rows(g, target.name).float(), squares))
            return output

        return hook

    def _add(self, target: Target, gradient: torch.Tensor, squares: torch.Tensor) -> None:
        sizes = gradient.norm(dim=1, keepdim=True)
        if not sizes.isfinite().all():
            raise ValueError(f"the gradient of {shown(target.name)} holds NaN or Inf; use bfloat16 or float32")
        squares.copy_(sizes[:, 0].square())
        self._tokens[target] += int(sizes.count_nonzero())
        if target not in self._tiles:
            self._tiles[target] = [gradient.new_zeros(n, n) for n in _tile_widths(target)]
        pieces = (gradient * shares_within(sizes, _MOST_TIMES_THE_MEDIAN)).split(_tile_widths(target), 1)
        with without_autocast():
            for tile, piece in zip(self._tiles[target], pieces, strict=True):
                tile.addmm_(piece.t(), piece)


def _tile_widths(target: Target) -> list[int]:
    count = target.tensors[0].shape[1 - target.axis]
    return [min(_TILE, count - start) for start in range(0, count, _TILE)]
