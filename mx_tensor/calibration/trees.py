"""The tensors within a model's inputs and outputs, also those in mappings that torch does not open: BatchEncoding."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ..torch_internals import pytree


class Structure(NamedTuple):
    """Holds no leaf."""

    spec: Any
    mappings: list["_Hollow | None"]
    """For each of torch's leaves."""

    def filled(self, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        return pytree.tree_unflatten(
            [next(rest) if each is None else each.filled(rest) for each in self.mappings], self.spec
        )


class _Hollow:
    """A mapping with a slot for each value. Its class stays, since a model may read `batch.input_ids`."""

    def __init__(self, mapping: Mapping[Any, Any], values: list[Any], structure: Structure) -> None:
        self._structure, self._slots = structure, [object() for _ in values]
        try:
            self._shell = copy.deepcopy(mapping, dict(zip(map(id, values), self._slots, strict=True)))
        except TypeError:  # A mappingproxy cannot be copied.
            self._shell = dict(zip(mapping, self._slots, strict=True))

    def filled(self, leaves: Iterator[Any]) -> Any:
        return copy.deepcopy(self._shell, dict(zip(map(id, self._slots), self._structure.filled(leaves), strict=True)))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    outer, spec = pytree.tree_flatten(tree)
    opened = list(map(_opened, outer))
    return list(itertools.chain.from_iterable(own for own, _ in opened)), Structure(spec, [each for _, each in opened])


def _opened(leaf: Any) -> tuple[list[Any], _Hollow | None]:
    if isinstance(leaf, Mapping):
        leaves, structure = flatten(values := list(leaf.values()))
        if any(isinstance(each, torch.Tensor) for each in leaves):
            return leaves, _Hollow(leaf, values, structure)
    return [leaf], None


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, torch.Tensor)]


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """In new containers."""
    leaves, structure = flatten(tree)
    return structure.filled(change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
