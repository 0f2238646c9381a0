"""Changes to a model that last only while it is studied. No tensor of the model is ever written.

Those that a signal may cut short are exit stacks. A generator would undo its change whenever it was collected, which
may be long after a snapshot has put everything back.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..torch_internals import buffers_of, parameters_of
from .trees import map_tensors, tensors_in


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Without dropout, a key-value cache, the compiler, or torch's fused attention, which hides its layers."""
    modes = {module: module.training for module in model.modules()}
    configs = (getattr(module, "config", None) for module in modes)
    caching = {id(config): config for config in configs if getattr(config, "use_cache", None) is True}
    is_fused = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        _set(modes, "training", False)
        _set(caching.values(), "use_cache", False)
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(is_fused)
        _set([module for module, was_training in modes.items() if was_training], "training", True)
        _set(caching.values(), "use_cache", True)


def _set(owners: Iterable[Any], attribute: str, value: bool) -> None:
    for owner in owners:
        setattr(owner, attribute, value)


def holding(module: nn.Module, stand_ins: Mapping[int, torch.Tensor]) -> contextlib.ExitStack:
    """Puts each stand-in in the place of the parameter or buffer whose id is its key."""
    tables: list[Any] = [table for part in module.modules() for table in (parameters_of(part), buffers_of(part))]
    places = [(table, key, t) for table in tables for key, t in table.items() if id(t) in stand_ins]
    undo = contextlib.ExitStack()
    for table, key, t in places:
        undo.callback(table.__setitem__, key, t)
        table[key] = stand_ins[id(t)]
    return undo


def copies_on(module: nn.Module, device: torch.device | None) -> dict[int, torch.Tensor]:
    """Stand-ins for the tensors that are elsewhere."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return {} if device is None else {id(t): t.detach().to(device) for t in tensors if t.device != device}


def moved(tree: Any, device: torch.device | None, copy: bool = False) -> Any:
    return map_tensors(lambda t: t.to(device or t.device, copy=copy), tree)


def device_of(tree: Any) -> torch.device | None:
    return next((t.device for t in tensors_in(tree)), None)


def visiting(blocks: Iterable[nn.Module], device: torch.device | None) -> contextlib.ExitStack:
    """While the whole model runs, each block goes to `device` for its own call."""
    homes: list[torch.device | None] = []
    hooks, visit = contextlib.ExitStack(), contextlib.ExitStack()

    def arrive(block: nn.Module, args: Any, kwargs: Any) -> Any:
        homes.append(device_of((args, kwargs)))
        visit.enter_context(holding(block, copies_on(block, device)))
        return moved((args, kwargs), device)

    def leave(block: nn.Module, args: Any, output: Any) -> Any:
        visit.close()
        return moved(output, homes.pop())

    for block in blocks if device is not None else ():
        hooks.enter_context(block.register_forward_pre_hook(arrive, with_kwargs=True))
        hooks.enter_context(block.register_forward_hook(leave))
    hooks.push(visit)
    return hooks
