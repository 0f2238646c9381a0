"""The tensors within a model's inputs and outputs, also in what torch does not open: BatchEncoding, a dataclass."""

import copy
import dataclasses
import itertools
from collections import UserList
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ..torch_internals import pytree


class Structure(NamedTuple):
    """Holds no leaf."""

    spec: Any
    hollows: list["_Hollow | None"]
    """For each of torch's leaves."""

    def filled(self, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        return pytree.tree_unflatten(
            [next(rest) if each is None else each.filled(rest) for each in self.hollows], self.spec
        )


class _Hollow:
    """A container with a slot for each value. Its class stays, since a model may read `batch.input_ids`."""

    def __init__(self, container: Any, entries: dict[Any, Any], structure: Structure) -> None:
        self._structure, self._slots = structure, [object() for _ in entries]
        try:
            self._shell = copy.deepcopy(container, dict(zip(map(id, entries.values()), self._slots, strict=True)))
        except (TypeError, KeyError):  # A mappingproxy cannot be copied, nor a dict that takes any attribute for a key.
            if not isinstance(container, Mapping):
                raise
            self._shell = entries_of(container) | dict(zip(entries, self._slots, strict=True))

    def filled(self, leaves: Iterator[Any]) -> Any:
        return copy.deepcopy(self._shell, dict(zip(map(id, self._slots), self._structure.filled(leaves), strict=True)))


def entries_of(node: Any) -> dict[Any, Any]:
    """By key, place or field. Empty unless it is a container."""
    if isinstance(node, Mapping):
        return dict(node.items())
    if isinstance(node, tuple | list | UserList):
        return dict(zip(getattr(node, "_fields", itertools.count()), node, strict=False))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name, None) for field in dataclasses.fields(node)}
    return vars(node) if isinstance(node, SimpleNamespace) else {}


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    outer, spec = pytree.tree_flatten(tree)
    opened = list(map(_opened, outer))
    return list(itertools.chain.from_iterable(own for own, _ in opened)), Structure(spec, [each for _, each in opened])


def _opened(leaf: Any) -> tuple[list[Any], _Hollow | None]:
    # Slots go by identity, and a container's own state may hold these very objects.
    if entries := {key: x for key, x in entries_of(leaf).items() if not isinstance(x, str | int | float | None)}:
        leaves, structure = flatten(list(entries.values()))
        if any(isinstance(each, torch.Tensor) for each in leaves):
            return leaves, _Hollow(leaf, entries, structure)
    return [leaf], None


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """In new containers."""
    leaves, structure = flatten(tree)
    return structure.filled(change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)


def device_of(tree: Any) -> torch.device | None:
    return next((t.device for t in tensors_in(tree)), None)


def is_cache(leaf: Any) -> bool:
    return any(cls.__name__.endswith("Cache") for cls in type(leaf).__mro__)


def _is_state(leaf: Any) -> bool:
    return isinstance(leaf, torch.Generator) or is_cache(leaf)


def has_state(tree: Any) -> bool:
    """Whether it holds an object that a call advances: a key-value cache, or a random generator."""
    return any(map(_is_state, flatten(tree)[0]))


def copied(tree: Any, with_state: bool) -> Any:
    leaves, structure = flatten(tree)
    return structure.filled(
        x.clone() if isinstance(x, torch.Tensor) else copy.deepcopy(x) if with_state and _is_state(x) else x
        for x in leaves
    )
