"""Whether a checkpoint has all that its model needs, from names and shapes alone."""

import math
import re
from collections import defaultdict
from typing import Any

import torch

from ...checkpoint.files.shards import CONFIG_FILE
from ...checkpoint.reading import Checkpoint
from ...common.messages import listed
from .internals import optional_patterns, revert_weight_conversion
from .names import InModel, model_names

Shapes = dict[str, tuple[int, ...]]


def check_complete(model: Any, source: Checkpoint, in_model: dict[str, InModel]) -> None:
    """`model` is dense, and may be on the meta device."""
    state, supplied = model.state_dict(keep_vars=True), set()
    joined: dict[str, Shapes] = defaultdict(dict)
    for name, (target, is_reshaped) in in_model.items():
        if target not in state:
            continue
        supplied.add(id(state[target]))
        if is_reshaped:
            joined[target][name] = source.shape(name)
        elif source.shape(name) != state[target].shape:
            raise _misshapen(name, source.shape(name), tuple(state[target].shape))

    saved = _as_saved(model, state) if joined else {}
    lacking = []
    for target, pieces in joined.items():
        if pieces != {target: state[target].shape}:
            lacking += _lacking(pieces, saved.get(target, {}))
    # A stored tensor that is split into several goes by the first of them, which then stands for the others.
    has_splits = any(_values(pieces) > state[target].numel() for target, pieces in joined.items())
    optional = optional_patterns(model)
    for name, t in state.items():
        is_needed = (name in saved or not has_splits) and not any(re.search(pattern, name) for pattern in optional)
        if is_needed and id(t) not in supplied:
            supplied.add(id(t))
            lacking += saved.get(name, [name])
    if lacking:
        kind = "some of the experts, " * all(".experts." in name for name in lacking)
        raise ValueError(
            f"{source.path} lacks {kind}{listed(lacking)}, which {type(model).__name__} needs; "
            f"fetch or save it again, or correct its {CONFIG_FILE}"
        )


def _as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, Shapes]:
    """For each of the model's tensors, those that transformers would save it as."""
    with torch.no_grad():
        saved = revert_weight_conversion(model, dict(state))
    pieces: dict[str, Shapes] = defaultdict(dict)
    for name, found in model_names(model, list(saved)).items():
        pieces[found.name][name] = tuple(saved[name].shape)
    return pieces


def _lacking(found: Shapes, wanted: Shapes) -> list[str]:
    """A model may take its tensors under more than one set of names, so it is their values that must add up."""
    for name in found.keys() & wanted.keys():
        shape = wanted[name]
        # Some models take a stack either way round, and tell by its shape.
        if found[name] != shape and not (len(shape) == 3 and found[name] == (shape[0], shape[2], shape[1])):
            raise _misshapen(name, found[name], shape)
    if wanted and _values(found) > _values(wanted):
        raise ValueError(f"{CONFIG_FILE} has no room for {listed(found.keys() - wanted.keys())}; correct it")
    return [name for name in wanted if name not in found] if _values(found) < _values(wanted) else []


def _values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def _misshapen(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> ValueError:
    return ValueError(f"{name} has shape {found}, but {CONFIG_FILE} gives {wanted}; correct that, or fetch it again")
