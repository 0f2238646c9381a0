"""From what a tokenizer, a processor or a data loader gives, to the arguments of a model."""

import copy
import inspect
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..torch_internals import COMPILED_CHILD
from .trees import tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def signature_of(model: nn.Module) -> inspect.Signature:
    # The wrappers of torch.compile and PEFT do not name their arguments.
    inner: Any = getattr(model, COMPILED_CHILD, model)
    is_peft = hasattr(inner, "peft_config") and hasattr(inner, "get_base_model")
    return inspect.signature((inner.get_base_model() if is_peft else inner).forward)


def as_arguments(item: Any, signature: inspect.Signature, dtype: torch.dtype) -> list[Arguments]:
    """One call, or one for each of a tokenizer's unpadded texts. Floats that are not yet tensors take `dtype`."""
    is_raw = not tensors_in(item)
    if is_raw and _is_numbers(item):
        item = (item,)
    args = tuple(item) if isinstance(item, tuple | list) else (item,)
    if len(args) == 1 and isinstance(args[0], Mapping):
        rows = [_with_tensors(row, is_raw, dtype) for row in _unpadded_rows(args[0], is_raw)]
        is_keywords = _are_keywords(args[0], signature, is_bare=isinstance(item, Mapping))
        return [((), dict(row)) if is_keywords else ((row,), {}) for row in rows]
    if is_raw and len(args) == 1:
        args = (_only_argument(args[0], dtype),)
    return [(_with_tensors(args, is_raw, dtype), {})]


def _is_numbers(value: Any) -> bool:
    """Whether it is lists of them, at any depth. A list of arrays is several arguments."""
    if not (isinstance(value, list) and value):
        return False
    return isinstance(value[0], int | float | np.number) or _is_numbers(value[0])


def _only_argument(value: Any, dtype: torch.dtype) -> Any:
    t = _as_tensor(value, dtype) if _is_numbers(value) or isinstance(value, np.ndarray) else value
    # The ids of a single text come without a batch axis.
    return t[None] if t is not value and t.ndim == 1 and not t.is_floating_point() else t


def _are_keywords(mapping: Mapping[Any, Any], signature: inspect.Signature, is_bare: bool) -> bool:
    """As in `tokenizer(text)` and `(tokenizer(text),)`, unless the model takes the mapping whole."""
    places = [p for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
    named = {key: value for key, value in mapping.items() if key in signature.parameters}
    if not places:
        return True
    if is_bare:
        return bool(named) or places[0].kind == places[0].VAR_POSITIONAL or places[0].default is not places[0].empty
    if type(mapping) is dict and len(signature.parameters) == 1:
        return False
    try:
        signature.bind(**named)
    except TypeError:
        return False
    return bool(named)


def _is_encoding(mapping: Mapping[Any, Any], is_raw: bool) -> bool:
    """Whether its lists stand for tensors. Beside tensors in any other mapping, they may be what the model takes."""
    return is_raw or isinstance(mapping, UserDict) or "input_ids" in mapping


def _unpadded_rows(mapping: Mapping[Any, Any], is_raw: bool) -> list[Mapping[Any, Any]]:
    values = list(mapping.values())
    if not (values and _is_encoding(mapping, is_raw) and all(isinstance(value, list) for value in values)):
        return [mapping]
    lengths = {len(row) if isinstance(row, list) else None for row in mapping.get("input_ids", values[0])}
    if None in lengths or len(lengths) < 2 or len(set(map(len, values))) > 1:
        return [mapping]
    rows = zip(*values, strict=True)
    return [_updated(mapping, {key: [value] for key, value in zip(mapping, row, strict=True)}) for row in rows]


def _with_tensors(tree: Any, is_raw: bool, dtype: torch.dtype) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_with_tensors(part, is_raw, dtype) for part in tree)
    if isinstance(tree, np.ndarray) and is_raw:
        return _as_tensor(tree, dtype)
    if not isinstance(tree, Mapping):
        return tree
    values = {key: _with_tensors(value, is_raw, dtype) if _is_nested(value) else value for key, value in tree.items()}
    if _is_encoding(tree, is_raw):
        made = {key: t for key, value in values.items() if (t := _as_tensor(value, dtype)) is not value}
        # A single text comes without a batch axis.
        is_single = "input_ids" in made and made["input_ids"].ndim == 1
        values |= {key: t[None] if is_single else t for key, t in made.items()}
    changed = {key: value for key, value in values.items() if value is not tree[key]}
    return _updated(tree, changed) if changed else tree


def _is_nested(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, tuple | list) and any(map(_is_nested, value)))


def _as_tensor(value: Any, dtype: torch.dtype) -> Any:
    """Or the value itself, unless it is a regular list or array of numbers."""
    if not isinstance(value, list | np.ndarray):
        return value
    try:
        t = torch.tensor(np.asarray(value))
    except (TypeError, ValueError, RuntimeError):
        return value
    if t.is_floating_point():
        return t.to(dtype)
    # Ids are often stored unsigned, which no embedding takes.
    return t.long() if t.dtype in (torch.uint16, torch.uint32, torch.uint64) else t


def _updated(mapping: Mapping[Any, Any], values: dict[Any, Any]) -> Mapping[Any, Any]:
    twin: Any = copy.copy(mapping) if isinstance(mapping, dict | UserDict) else dict(mapping)
    twin.update(values)
    return twin
