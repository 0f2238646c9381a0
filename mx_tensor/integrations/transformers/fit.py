"""Which of transformers' classes a checkpoint fits, and whether a load left out anything that matters."""

import contextlib
import copy
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
import transformers

from ...checkpoint.files.shards import CONFIG_FILE
from ...common.messages import listed
from .internals import names_not_saved
from .names import model_names


def class_named(name: object) -> Any:
    """Only transformers' own classes are used, so no code comes from a checkpoint."""
    found = getattr(transformers, str(name), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def _without_data(model_class: Any, config: Any) -> Any:
    """None unless the class can be built from this config."""
    if model_class is not None and model_class.config_class is type(config):
        # Each class refuses a config in its own way.
        with contextlib.suppress(Exception), torch.device("meta"):
            return model_class(copy.deepcopy(config))
    return None


def check_fit(
    model: Any,
    missing: Collection[str],
    unexpected: Collection[str],
    where: str,
    architectures: Any,
    packed: list[str],
) -> None:
    """A model of another class than the saved one may add a head and drop one. All else must match."""
    in_model = model_names(model, packed) if unexpected and packed else {}
    unused = {name: found.name for name, found in in_model.items() if found.name in unexpected}
    if getattr(model.base_model, "pooler", False) is None:  # The caller has asked for none.
        unused = {name: renamed for name, renamed in unused.items() if "pooler" not in renamed.split(".")[:2]}
    if not missing and not unused:
        return
    is_shared = _in_both(model, architectures[0] if isinstance(architectures, list) and architectures else None)
    if lacking := [name for name in missing if is_shared(name, True)]:
        raise ValueError(
            f"{where} lacks {listed(lacking)}, which would be left random; fetch it again, or correct its config"
        )
    if left := [name for name, renamed in unused.items() if is_shared(renamed, False)]:
        raise ValueError(
            f"{where} has the packed {listed(left)}, which {type(model).__name__} would not use; correct its config"
        )


def _in_both(model: Any, saved_class: object) -> Callable[[str, bool], bool]:
    """Whether a tensor that only the model has, or only the checkpoint, is no mere difference between their classes."""
    if saved_class == type(model).__name__:
        return lambda name, is_models: True
    prefix = f"{model.base_model_prefix}."
    if (saved := _without_data(class_named(saved_class), model.config)) is not None:
        names = {name.removeprefix(prefix) for name in saved.state_dict().keys() - names_not_saved(saved)}
        return lambda name, is_models: (name.removeprefix(prefix) in names) == is_models
    # Of the base model, only the pooler comes and goes with the head.
    body = {name for name, _ in model.base_model.named_children()} - {"pooler"}
    return lambda name, is_models: name.removeprefix(prefix).partition(".")[0] in body


def class_that_fits(config: Any, names: list[str], where: object) -> Any:
    """For a config that names none: the one that takes most of the tensors `names`, and wants fewest others."""
    bases = transformers.MODEL_MAPPING.get(type(config), ())
    bases = bases if isinstance(bases, tuple) else (bases,)
    scores, dropped = {}, {}
    for name in sys.modules[bases[0].__module__].__all__ if bases else ():
        if (model := _without_data(class_named(name), config)) is not None:
            state = model.state_dict(keep_vars=True)
            renamed = [found.name for found in model_names(model, names).values()]
            taken = [state[name] for name in renamed if name in state]
            parts = {model.base_model_prefix, *(name.partition(".")[0] for name in state)}
            dropped[type(model)] = [n for n in renamed if n.endswith(".weight") and n.partition(".")[0] not in parts]
            lacking = set(map(id, model.parameters())) - set(map(id, taken))
            # A head that is tied has no tensor of its own, but gives the others' names a prefix.
            scores[type(model)] = len(taken), -len(lacking), len(state.keys() & set(names)), type(model) in bases
    best = [model_class for model_class, score in scores.items() if score == max(scores.values())]
    if len(best) != 1 or dropped[best[0]]:
        fitting = f", and its weights fit {listed(model_class.__name__ for model_class in best)}" if best else ""
        fitting += f", except for {listed(dropped[best[0]])}" if len(best) == 1 else ""
        raise ValueError(
            f'the {CONFIG_FILE} of {where} names no class{fitting}; add "architectures": ["TheClass"] to it'
        )
    return best[0]
