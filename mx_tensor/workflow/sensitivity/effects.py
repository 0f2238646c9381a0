"""What rounding one weight alone does to its layer's output, and to the model's.

The second is estimated to first order, from one backward pass for each batch. A random probe stands for the model's
output, and its gradient says how much each weight moves it. The rows of a weight count as independent.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from ...calibration.batches import Batch
from ...calibration.hooks import Target, hooked
from ...calibration.outputs import outputs_of, probe
from ...calibration.overrides import detached, detached_parameters, overriding
from ...numerics.tiled import tile_rows
from ...torch_internals import without_autocast

_TILES_AT_ONCE = 8


class Effects:
    """Sums over batches. Each weight comes with its variants: the same weight, with the cast of each format."""

    def __init__(self, model: nn.Module, variants: dict[Target, list[Target]]) -> None:
        self._model, self._variants = model, variants
        self.signal = dict.fromkeys(variants, 0.0)
        """The squares of the layer's outputs."""
        self.noise: dict[Target, float] = defaultdict(float)
        """The squares of their errors, for each variant."""
        self._moves: dict[Target, float] = defaultdict(float)
        self._unit = 0.0
        self.with_gradient: set[Target] = set()
        self.is_kl = False

    def effect(self, variant: Target) -> float:
        """In nats for each prediction if the model gives logits, and otherwise as a relative squared error."""
        return self._moves[variant] / self._unit if self._unit else 0.0

    def add(self, batches: Iterable[Batch]) -> None:
        """The model must be `evaluating`, with gradients on."""
        for seed, batch in enumerate(batches):
            self._add(batch, seed)

    def _add(self, batch: Batch, seed: int) -> None:
        inputs: dict[Target, list[torch.Tensor]] = defaultdict(list)
        stand_ins = detached_parameters(self._model)

        def listen(target: Target, x: torch.Tensor) -> None:
            inputs[target].append(batch.real_rows(x.detach(), target.name))

        for target in self._variants:
            # Each gradient is used and dropped as it arrives, so they never add up to another model.
            def use(weight: torch.Tensor, target: Target = target) -> None:
                self._compare(target, inputs.pop(target, []), weight.grad)
                self.with_gradient.add(target)
                weight.grad = None

            weight = detached(target.tensors[0]).requires_grad_()
            weight.register_post_accumulate_grad_hook(use)
            stand_ins |= dict.fromkeys(map(id, target.tensors), weight)
        # Backward too, since a checkpointed block runs again in it.
        with overriding(self._model, stand_ins):
            with hooked(self._variants, listen):
                output = batch.run(self._model)
            outputs = outputs_of(output, batch)
            scalar, unit = probe(outputs, seed)
            self._unit, self.is_kl = self._unit + unit, outputs.are_logits
            scalar.backward()
        for target, rows in inputs.items():
            self._compare(target, rows, None)

    @torch.no_grad()
    def _compare(self, target: Target, inputs: list[torch.Tensor], gradient: torch.Tensor | None) -> None:
        weight = target.tensors[0]
        length = weight.shape[target.axis]
        x = torch.cat([weight.new_empty(0, length).float(), *(rows.to(weight.device).float() for rows in inputs)])

        def tiles(t: torch.Tensor) -> Iterator[torch.Tensor]:
            """In float32, a whole embedding would take gigabytes."""
            rows = t.detach().movedim(target.axis, -1).flatten(0, -2)
            return (tile.float() for tile in rows.split(_TILES_AT_ONCE * tile_rows(length, t.device)))

        with without_autocast():
            self.signal[target] += sum((x @ exact.t()).square().sum().item() for exact in tiles(weight))
            for variant in self._variants[target]:
                rounded = variant.cast(weight).dequantize()
                slopes = itertools.repeat(None) if gradient is None else tiles(gradient.to_dense())
                for exact, near, slope in zip(tiles(weight), tiles(rounded), slopes, strict=False):
                    error = near - exact
                    self.noise[variant] += (x @ error.t()).square().sum().item()
                    if slope is not None:
                        self._moves[variant] += (error * slope).sum(1).square().sum().item()
