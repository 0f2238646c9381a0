"""Between a model's tensors and its checkpoints', which transformers may rename, split or join."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ...checkpoint.layouts.layout import Layout, Tensors, reshaped
from ...checkpoint.modules import without_ties
from ...common.messages import listed
from ...tensor.core import MXTensor
from . import internals
from .internals import WeightConverter, WeightRenaming, get_model_conversion_mapping, rename_source_key

PIECE = re.compile(r"(?P<experts>.*experts)\.\d+\.(?P<leaf>(gate|up|gate_up|down)_proj)\.weight")
PIECES_OF = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class InModel(NamedTuple):
    name: str
    is_reshaped: bool


def model_names(model: Any, checkpoint_names: list[str]) -> dict[str, InModel]:
    found = _as_transformers_names(model, checkpoint_names)
    left = (name for name, in_model in found.items() if not in_model.is_reshaped)
    return found | {name: InModel(stack, True) for name, stack in unjoined_experts(model, left).items()}


def unjoined_experts(model: Any, checkpoint_names: Iterable[str]) -> dict[str, str]:
    """For each matrix of one expert that transformers would drop, the model's stack that it belongs in."""
    if not (pieces := {name: piece for name in checkpoint_names if (piece := PIECE.fullmatch(name))}):
        return {}
    stacks = {name for name, p in model.named_parameters(remove_duplicate=False) if p.ndim == 3}
    stack_of = {leaf: stack for stack, leaves in PIECES_OF.items() for leaf in (stack, *leaves)}
    wholes = {name: f"{piece['experts']}.{stack_of[piece['leaf']]}" for name, piece in pieces.items()}
    # One piece stands for all of its stack's.
    samples = {whole: name for name, whole in wholes.items()}
    found = _as_transformers_names(model, [*samples, *samples.values()])
    dropped = {whole for whole, name in samples.items() if found[whole].name in stacks and not found[name].is_reshaped}
    return {name: found[whole].name for name, whole in wholes.items() if whole in dropped}


def _as_transformers_names(model: Any, checkpoint_names: list[str]) -> dict[str, InModel]:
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
