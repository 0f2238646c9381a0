"""Experts that a quantizer stored one by one, in a family such as Gemma 4, where transformers takes only stacks."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch

from ...checkpoint.reading import Checkpoint
from ...common.messages import listed
from ...workflow.layers.experts import expert_weights
from .names import PIECE, PIECES_OF, unjoined_experts


class Stack(NamedTuple):
    shape: tuple[int, ...]
    pieces: list[list[str]]
    """For each expert, the names of the matrices that lie one above the other."""


def read(checkpoint: Checkpoint, source: str | Stack, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A stack is packed if its pieces are all alike."""
    if isinstance(source, str):
        return checkpoint.read(source, dtype)
    return torch.stack([torch.cat([checkpoint.read(name, dtype) for name in names]) for names in source.pieces])


def sources_for(model: Any, checkpoint: Checkpoint) -> dict[str, str | Stack]:
    """What to read for each name that transformers is to be given. `model` may be on the meta device."""
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, target in unjoined_experts(model, checkpoint.names).items():
        found[PIECE.sub(r"\g<experts>", name), target].add(name)
    stacks = {}
    for (experts, target), names in found.items():
        module, _, leaf = target.rpartition(".")
        if not _stacks_plain_matrices(model.get_submodule(module)):
            raise ValueError(
                f"{checkpoint.path} stores experts one by one, as {listed(names)}, and mx_tensor cannot join those of "
                f"{type(model).__name__} into its stacks; use the library that wrote it, or quantize the original model"
            )
        if (whole := f"{experts}.{leaf}") in checkpoint.sources:
            raise ValueError(f"{checkpoint.path} has {whole} both whole and for each expert; remove the stale one")
        count, rows, columns = shape = tuple(model.get_parameter(target).shape)
        leaves = PIECES_OF[leaf]
        pieces = [[f"{experts}.{index}.{each}.weight" for each in leaves] for index in range(count)]
        fitting = {name for name in names if checkpoint.shape(name) == (rows // len(leaves), columns)}
        wanted = {name for each in pieces for name in each}
        if odd := (wanted - fitting) | (names - wanted):
            raise ValueError(
                f"in {checkpoint.path}, the experts do not make up the config's stack of {shape}: see {listed(odd)}; "
                "correct the config, or fetch it again"
            )
        stacks[whole] = Stack(shape, pieces)
    joined = {name for names in found.values() for name in names}
    return {**{name: first for name, first in checkpoint.sources.items() if name not in joined}, **stacks}


def _stacks_plain_matrices(experts: Any) -> bool:
    """Each as a Linear would hold it, with gate above up."""
    return bool(expert_weights(experts)) and experts.is_concatenated and not (experts.is_transposed or experts.has_bias)
