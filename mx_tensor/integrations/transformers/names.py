"""Between a model's tensors and its checkpoints', which transformers may rename, split or join."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...checkpoint.layouts.layout import Layout, Tensors, reshaped
from ...checkpoint.modules import without_ties
from ...common.messages import listed
from ...tensor.core import MXTensor
from . import internals
from .internals import WeightConverter, WeightRenaming, get_model_conversion_mapping, rename_source_key


class InModel(NamedTuple):
    name: str
    is_reshaped: bool


def model_names(model: Any, checkpoint_names: list[str]) -> dict[str, InModel]:
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings, converters = (
        [c for c in conversions if isinstance(c, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    found = {}
    for name in checkpoint_names:
        renamed, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        found[name] = (
            InModel(name, False) if renamed not in state and name in state else InModel(renamed, converter is not None)
        )
    return found


def without_declared_ties(model: Any, state: dict[str, Any]) -> tuple[Tensors, dict[str, str]]:
    """transformers restores only the ties that a model declares, so any other name gets a copy."""
    tensors, ties = without_ties(state)
    declared = {name for pair in internals.declared_ties(model).items() for name in pair}
    copies = {name: tensors[first].clone() for name, first in ties.items() if name not in declared}
    return tensors | copies, {name: first for name, first in ties.items() if name in declared}


def as_in_checkpoint(model: Any, tensors: Tensors) -> Tensors:
    """In the names and shapes of the model's original checkpoint, which outlast versions of transformers."""
    stored = internals.revert_weight_conversion(model, dict(tensors))
    before, after = (sum(t.numel() for t in d.values() if isinstance(t, MXTensor)) for d in (tensors, stored))
    if after != before:
        raise ValueError(
            f"this model's checkpoints join or reshape {listed(reshaped(tensors, stored))}, which could "
            "not stay packed; give the layers that are joined one config, or use mx_tensor.save"
        )
    return stored


def arrangement(model: Any, layout: Layout) -> Callable[[Tensors], Tensors]:
    """From a checkpoint's tensors to those that the layout is to store."""
    if not layout.splits_experts:
        return lambda stored: stored
    # This has the conversions of the model's family, and not just those that its own checkpoint needed.
    family = copy.copy(model)
    setattr(family, internals.CONVERSIONS, None)

    def split(name: str, t: torch.Tensor) -> Tensors:
        """A packed stack becomes a matrix for each expert and projection, if transformers reads it so too."""
        if isinstance(t, MXTensor) and t.ndim == 3:
            pieces = internals.revert_weight_conversion(family, {model_names(model, [name])[name].name: t})
            if all(isinstance(piece, MXTensor) and piece.ndim == 2 for piece in pieces.values()):
                # They stay in the stack's module, whatever this checkpoint calls that.
                module = name.rpartition(".")[0]
                return {module + piece_name.rpartition("experts")[2]: piece for piece_name, piece in pieces.items()}
        return {name: t}

    return lambda stored: {name: piece for each in stored.items() for name, piece in split(*each).items()}
