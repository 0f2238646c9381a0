"""Overrides of a model's tensors and settings, which last only while it is studied. No tensor is ever written.

Those that a signal may cut short are exit stacks. A generator would undo its change whenever it was collected, which
may be long after `restoring` has put everything back.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..torch_internals import buffers_of, parameters_of, remove_forward_hooks, version_of
from .trees import device_of, map_tensors


@contextlib.contextmanager
def evaluating(model: nn.Module, keeps_cache: bool = False) -> Iterator[None]:
    """Without dropout, a key-value cache, the compiler, or torch's fused attention, which hides its layers."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            config: Any = getattr(module, "config", None)
            if getattr(config, "use_cache", None) is True and not keeps_cache:
                undo.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        with torch.compiler.set_stance("force_eager"):
            yield


def differentiable(model: nn.Module) -> contextlib.ExitStack:
    """cuDNN's recurrent layers have a backward pass only in training mode."""
    undo = contextlib.ExitStack()
    if torch.backends.cudnn.enabled and any(isinstance(module, nn.RNNBase) for module in model.modules()):
        undo.callback(setattr, torch.backends.cudnn, "enabled", True)
        torch.backends.cudnn.enabled = False
    return undo


@contextlib.contextmanager
def restoring(model: nn.Module, written: Iterable[torch.Tensor], flags: tuple[str, ...]) -> Iterator[None]:
    """The model gets copies of `written`, which it may write to as it runs. Signals must be deferred.

    Hooks and attributes that the model gives itself are its own affair, and stay, but for those named in `flags`.
    """
    attributes, places = {module: dict(vars(module)) for module in model.modules()}, _places_in(model)
    copies = {id(t): _copy(t) for t in written if not nn.parameter.is_lazy(t)}
    versions = {key: version_of(twin) for key, twin in copies.items()}
    try:
        for _, table, key, t in places:
            table[key] = copies.get(id(t), t)
        yield
    finally:
        for module, table, key, t in places:
            # A scripted module's tables are not dicts.
            now = table[key] if key in table else None  # noqa: SIM401
            if now is not copies.get(id(t), t) or (id(t) in copies and version_of(now) != versions[id(t)]):
                # Attributes describe tensors, as a cached length does a table of positions.
                vars(module).update(attributes[module])
            table[key] = t
        for module, kept in attributes.items():
            vars(module).update({flag: kept[flag] for flag in flags if flag in kept})
            # A handle is lost if a signal lands just after its hook is registered.
            remove_forward_hooks(module, _is_our_hook)


def _copy(t: torch.Tensor) -> torch.Tensor:
    twin = t.detach().clone()
    return nn.Parameter(twin, requires_grad=False) if isinstance(t, nn.Parameter) else twin


def _is_our_hook(hook: Any) -> bool:
    """All that calibration and sensitivity put on modules are functions of this package."""
    return str(getattr(hook, "__module__", "")).startswith(f"{__package__}.")


def _places_in(model: nn.Module) -> list[tuple[nn.Module, Any, str, torch.Tensor | None]]:
    """Each parameter and buffer, after its module, its table there and its key."""
    tables = [(module, table) for module in model.modules() for table in (parameters_of(module), buffers_of(module))]
    return [(module, table, key, t) for module, table in tables for key, t in table.items()]


def overriding(module: nn.Module, stand_ins: Mapping[int, torch.Tensor]) -> contextlib.ExitStack:
    """Puts each stand-in in the place of the parameter or buffer whose id is its key."""
    undo = contextlib.ExitStack()
    for _, table, key, t in _places_in(module):
        if id(t) in stand_ins:
            undo.callback(table.__setitem__, key, t)
            table[key] = stand_ins[id(t)]
    return undo


def detached(t: torch.Tensor) -> torch.Tensor:
    """One made in inference mode is copied, since autograd cannot save it."""
    return t.detach().clone() if t.is_inference() else t.detach()


def detached_parameters(model: nn.Module) -> dict[int, torch.Tensor]:
    """Stand-ins, so that a backward pass neither computes their gradients nor leaves any behind."""
    return {id(p): detached(p) for p in model.parameters()}


def shadowing(module: nn.Module, name: str, method: Any) -> contextlib.ExitStack:
    """Gives this one module another method."""
    undo, own = contextlib.ExitStack(), vars(module)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name, None)
    own[name] = method
    return undo


def copies_on(module: nn.Module, device: torch.device | None) -> dict[int, torch.Tensor]:
    """Stand-ins for the tensors that are elsewhere."""
    tensors = (*module.parameters(), *module.buffers())
    return {} if device is None else {id(t): t.detach().to(device) for t in tensors if t.device != device}


def moved(tree: Any, device: torch.device | None, copy: bool = False) -> Any:
    return map_tensors(lambda t: t.to(device or t.device, copy=copy), tree)


def visiting(blocks: Iterable[nn.Module], device: torch.device | None) -> contextlib.ExitStack:
    """While the whole model runs, each block goes to `device` for its own call."""
    homes: list[torch.device | None] = []
    hooks, visit = contextlib.ExitStack(), contextlib.ExitStack()

    def arrive(block: nn.Module, args: Any, kwargs: Any) -> Any:
        homes.append(device_of((args, kwargs)))
        visit.enter_context(overriding(block, copies_on(block, device)))
        return moved((args, kwargs), device)

    def leave(block: nn.Module, args: Any, output: Any) -> Any:
        visit.close()
        return moved(output, homes.pop())

    for block in blocks if device is not None else ():
        hooks.enter_context(block.register_forward_pre_hook(arrive, with_kwargs=True))
        hooks.enter_context(block.register_forward_hook(leave))
    hooks.push(visit)
    return hooks
