"""Between a model's tensors and its checkpoints', which transformers may rename, split or join."""

from typing import Any, NamedTuple

from ...checkpoint.layouts.layout import Tensors, reshaped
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
