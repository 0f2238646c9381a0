"""Running a model a block at a time, whatever its blocks are passed.

One run of the whole model records each block's arguments. One that an earlier block gave becomes a link to that output,
and the others, such as masks, are kept as they are. So an error travels along the links and no further.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..torch_internals import version_of
from .batches import Batch
from .trees import Structure, flatten, tensors_in

_SAMPLED_VALUES = 256


class Link(NamedTuple):
    block: nn.Module
    leaf: int


class Call(NamedTuple):
    leaves: list[Any]
    structure: Structure
    sample: torch.Tensor
    """Of what it gave, to check a replay against."""


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists."""
    for child in module.children():
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_listed and not isinstance(child, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule):
            yield child
        else:
            yield from blocks_of(child)


class Recording:
    """One batch's way through the blocks."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.calls: dict[nn.Module, Call] = {}
        self.repeats = False
        """Whether a block ran twice, which a replay in order cannot do."""
        self._outputs: dict[bool, dict[Link, torch.Tensor]] = {False: {}, True: {}}
        self._readers: Counter[Link] = Counter()

    def listening(self, blocks: list[nn.Module]) -> contextlib.ExitStack:
        seen: dict[int, tuple[weakref.ref[torch.Tensor], int, Any]] = {}
        pending: list[tuple[list[Any], Structure]] = []

        def remember(t: torch.Tensor, stand_in: Any) -> Any:
            seen[id(t)] = weakref.ref(t), _version(t), stand_in
            return stand_in

        def recorded(t: torch.Tensor) -> Any:
            known = seen.get(id(t))
            return known[2] if known and known[0]() is t and known[1] == _version(t) else remember(t, t.clone())

        def before(block: nn.Module, args: Any, kwargs: Any) -> None:
            leaves, structure = flatten((args, kwargs))
            pending.append(([recorded(t) if isinstance(t, torch.Tensor) else t for t in leaves], structure))

        def after(block: nn.Module, args: Any, output: Any) -> None:
            self.repeats |= block in self.calls or len(pending) > 1
            self.calls[block] = Call(*pending.pop(), _sample(output))
            self._readers.update(leaf for leaf in self.calls[block].leaves if isinstance(leaf, Link))
            for link, t in _links(block, output).items():
                remember(t, link)

        hooks = contextlib.ExitStack()
        for block in blocks:
            hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            hooks.enter_context(block.register_forward_hook(after))
        return hooks

    def is_ready_for(self, block: nn.Module) -> bool:
        return all(leaf in self._outputs[False] for leaf in self.calls[block].leaves if isinstance(leaf, Link))

    def arguments(self, block: nn.Module, quantized: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """As the unquantized blocks before it give them, or the quantized ones."""
        leaves, structure, _ = self.calls[block]
        return structure.filled(self._outputs[quantized][x] if isinstance(x, Link) else x for x in leaves)

    def agrees(self, block: nn.Module, output: Any) -> bool:
        """False if the block depends on more than its arguments, as on a cache that it fills."""
        got, want = _sample(output), self.calls[block].sample
        return got.shape == want.shape and bool((got - want).norm() <= 0.02 * want.norm())

    def advance(self, block: nn.Module, exact: Any, quantized: Any) -> None:
        """Takes a block's outputs, and drops what no later block needs."""
        self._readers.subtract(leaf for leaf in self.calls.pop(block).leaves if isinstance(leaf, Link))
        for kind, output in ((False, exact), (True, quantized)):
            outputs = self._outputs[kind] | _links(block, output)
            self._outputs[kind] = {link: t for link, t in outputs.items() if self._readers[link]}


def _version(t: torch.Tensor) -> int:
    """Inference tensors count no writes. If one is written between blocks, the replay is found to disagree."""
    return 0 if t.is_inference() else version_of(t)


def _links(block: nn.Module, output: Any) -> dict[Link, torch.Tensor]:
    return {Link(block, place): t for place, t in enumerate(tensors_in(output))}


def _sample(output: Any) -> torch.Tensor:
    tensors = [t.flatten() for t in tensors_in(output) if t.is_floating_point()]
    # The stride is odd, so that it does not keep to a few channels.
    parts = [t[:: len(t) // _SAMPLED_VALUES | 1].cpu().double().nan_to_num(0, 0, 0) for t in tensors[:1]]
    return parts[0] if parts else torch.zeros(0)
