"""save and load, for any nn.Module."""

import os
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from ..common.interrupts import interrupts_deferred
from ..common.messages import listed
from ..tensor.core import MXTensor
from ..torch_internals import COMPILED_CHILD, children_of, unsaved_buffers_of
from ..workflow.layers.holders import Holder, holders_of, identity
from ..workflow.originals import after_weights_change, keep_requires_grad, take_requires_grad
from .files.staging import staged_file
from .layouts import NATIVE
from .reading import Checkpoint
from .writing import write_file

# A model on the meta device has no values for these either, so they are saved too, under this prefix.
_NOT_PERSISTENT = "not_persistent:"


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes any module's tensors to the safetensors file `path`, with their formats, activation settings and ties.

    The file is replaced whole, or not at all. `load` reads it. For a transformers model, prefer `save_pretrained`.
    """
    model = unwrapped(model, "save")
    state = model.state_dict(keep_vars=True)
    state |= {_NOT_PERSISTENT + name: holder.tensor for name, holder in _not_persistent(model).items()}
    tensors, ties = without_ties(state)
    with staged_file(path) as staged:
        write_file(staged, tensors, NATIVE, ties)


def load(model: nn.Module, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
    """Fills `model` in place from a file or folder in any layout. Each weight becomes packed or dense, as it is there.

    Tensors keep the model's device and dtype. Those on the meta device go to `device`, with the checkpoint's dtype.
    Names and shapes must match. All is checked and read before the first change, so an error changes nothing.
    """
    model = unwrapped(model, "load")
    targets, holders = model.state_dict(keep_vars=True), _holders(model)
    checkpoint = Checkpoint(path, wanted=targets)
    sources = dict(checkpoint.sources)
    for name, holder in _not_persistent(model).items():
        if holder.tensor.is_meta:
            targets[_NOT_PERSISTENT + name], holders[_NOT_PERSISTENT + name] = holder.tensor, holder
    tied: dict[Hashable, list[str]] = defaultdict(list)
    for name, target in targets.items():
        tied[identity(target) if isinstance(target, torch.Tensor) else name].append(name)
    for names in tied.values():
        # Other writers store a tied tensor once, and say nothing of its other names.
        if stored := [sources[name] for name in names if name in sources]:
            sources |= {name: stored[0] for name in names if name not in sources}
    _check_fit(checkpoint, sources, targets)

    groups = defaultdict(list)
    for name in targets:
        groups[sources[name]].append(name)
    with torch.inference_mode(False), torch.no_grad():
        values = {}
        for source, names in groups.items():
            target = targets[names[0]]
            values[source] = placed(checkpoint.read(source, None if target.is_meta else target.dtype), target, device)
        by_hooks = {name: values[sources[name]] for name in targets if name not in holders}
        with interrupts_deferred():
            if by_hooks:
                model.load_state_dict(by_hooks, strict=False)
            for source, names in groups.items():
                is_tied_alike = tied[identity(targets[names[0]])] == names
                put(values.pop(source), [holders[name] for name in names if name in holders], is_tied_alike)
    after_weights_change(model)


def unwrapped(model: Any, caller: str) -> Any:
    """Without the wrapper from torch.compile, whose names have a prefix."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes the model first, as an nn.Module, not {type(model).__name__}")
    return children_of(model).get(COMPILED_CHILD) or model


def without_ties(state: dict[str, Any], allow_meta: bool = False) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Each tensor under its first name, ready to write; and for each later name, that first one."""
    tensors, ties = {}, {}
    first_names: dict[Hashable, str] = {}
    for name, t in state.items():
        if type(t) not in (torch.Tensor, nn.Parameter, MXTensor) or t.layout != torch.strided:
            raise TypeError(f"{name} is a {type(t).__name__}, and safetensors holds only dense tensors; use torch.save")
        if t.is_meta and not allow_meta:
            raise ValueError(f"{name} is on the meta device and has no values; load or un-offload the model first")
        first = first_names.setdefault(identity(t), name)
        if first != name:
            ties[name] = first
        else:
            tensors[name] = t.dequantize() if is_lazy_view(t) else t.detach()
    return tensors, ties


def is_lazy_view(t: Any) -> bool:
    """One that cuts across blocks has no parts of its own to store."""
    return isinstance(t, MXTensor) and t._spec.window is not None


def _holders(model: nn.Module) -> dict[str, Holder]:
    return {holder.full_name: holder for holder in holders_of(model, remove_duplicate=False)}


def _not_persistent(model: nn.Module) -> dict[str, Holder]:
    return {
        name: holder
        for name, holder in _holders(model).items()
        if holder.attribute in unsaved_buffers_of(holder.module) and holder.tensor.layout == torch.strided
    }


def _check_fit(checkpoint: Checkpoint, sources: dict[str, str], targets: dict[str, Any]) -> None:
    def refuse(problem: str) -> ValueError:
        hint = "; for a transformers checkpoint, use from_pretrained" if checkpoint.config else ""
        return ValueError(f"{checkpoint.path} does not fit this model, which is unchanged: {problem}{hint}")

    if missing := targets.keys() - sources.keys():
        raise refuse(f"it lacks {listed(missing)}")
    if unexpected := {name for name in sources.keys() - targets.keys() if not name.startswith(_NOT_PERSISTENT)}:
        raise refuse(f"the model has no {listed(unexpected)}")
    for name, target in targets.items():
        if not isinstance(target, torch.Tensor) or nn.parameter.is_lazy(target):
            raise refuse(f"the model's {name} is not an initialised tensor")
        if (shape := checkpoint.shape(sources[name])) != target.shape:
            raise refuse(f"its {name} has shape {shape}, and the model's {tuple(target.shape)}")


def placed(value: torch.Tensor, target: torch.Tensor, device: torch.device | str) -> Any:
    if isinstance(value, MXTensor) and isinstance(target, MXTensor):
        value = value._with_spec(value._spec._replace(backend=target._spec.backend))
    return value.to(device) if target.is_meta else value.to(target.device, target.dtype)


def put(value: torch.Tensor, holders: list[Holder], is_tied_alike: bool) -> None:
    if not holders:
        return
    old, is_packed = holders[0].tensor, isinstance(value, MXTensor)
    is_writable = not (old.is_meta or old.is_inference() or isinstance(old, MXTensor)) and old.is_contiguous()
    if is_tied_alike and is_writable and not is_packed:
        # In place, so that an optimizer's references stay good.
        for holder in holders:
            holder.tensor.copy_(value)
        return
    parameter = nn.Parameter(value, not is_packed and max(take_requires_grad(holder) for holder in holders))
    for holder in holders:
        if is_packed and not isinstance(holder.tensor, MXTensor):
            keep_requires_grad(holder)
        holder.replace(parameter, value)
