"""The layers that can be quantized, and where a model keeps their weights."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...tensor.core import MXTensor
from ...tensor.geometry import extent
from ...torch_internals import buffers_of, has_joined_projections, parameters_of
from ...training.mixins import class_from
from .experts import expert_weights


class Holder(NamedTuple):
    """A parameter or a buffer of a module. It holds no reference to the tensor, which must be freed once replaced."""

    module_name: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        """A layer goes by its module's name, and a projection of attention or experts by its own, as attn.in_proj."""
        suffix = "" if self.attribute == "weight" else self.attribute.removesuffix("_weight")
        return ".".join(filter(None, (self.module_name, suffix)))

    @property
    def full_name(self) -> str:
        """As in a state dict."""
        return f"{self.module_name}.{self.attribute}".lstrip(".")

    @property
    def is_experts(self) -> bool:
        """Whether it is a stack of matrices, one for each expert."""
        return self.attribute in expert_weights(self.module)

    @property
    def tensor(self) -> Any:
        """None if the module computes it."""
        # A scripted module's tables are not dicts.
        return self._table[self.attribute] if self.attribute in self._table else None  # noqa: SIM401

    def replace(self, as_parameter: torch.Tensor, as_buffer: torch.Tensor) -> None:
        """Cannot fail, unlike setattr, which a module or a registration hook may intercept."""
        self._table[self.attribute] = as_parameter if isinstance(self.tensor, nn.Parameter) else as_buffer

    @property
    def _table(self) -> dict[str, Any]:
        return buffers_of(self.module) if self.attribute in buffers_of(self.module) else parameters_of(self.module)


def layers_of(model: nn.Module) -> Iterator[Holder]:
    """In the model's order. A shared module comes once for each of its names."""
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.MultiheadAttention):
            for projection in ("in",) if has_joined_projections(module) else "qkv":
                yield Holder(name, module, f"{projection}_proj_weight")
        elif isinstance(module, nn.Linear | nn.Embedding) or _is_conv1d(module):
            yield Holder(name, module, "weight")
        else:
            yield from (Holder(name, module, attribute) for attribute in expert_weights(module))


def block_axis(layer: Holder) -> int:
    """The axis of its weight that a layer sums along, or looks up whole."""
    if layer.is_experts:
        return 1 if layer.module.is_transposed else 2
    return 0 if _is_conv1d(layer.module) else 1


def _is_conv1d(module: nn.Module) -> bool:
    return class_from(module, "transformers", "Conv1D") is not None


def holders_of(model: nn.Module, remove_duplicate: bool) -> Iterator[Holder]:
    """Every parameter and buffer. Unless `remove_duplicate`, a shared module's come once for each of its names."""
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        for attribute, tensor in (*parameters_of(module).items(), *buffers_of(module).items()):
            if tensor is not None:
                yield Holder(name, module, attribute)


def holders_by_tensor(model: nn.Module) -> dict[Hashable, list[Holder]]:
    """Grouped so that tied ones are together."""
    groups = defaultdict(list)
    for holder in holders_of(model, remove_duplicate=True):
        groups[identity(holder.tensor)].append(holder)
    return dict(groups)


def identity(t: torch.Tensor) -> Hashable:
    """Equal for tied tensors: the same object, or objects on the same memory, as after `a.data = b.data`."""
    if memory_span(t) is None:
        return id(t)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t._spec if isinstance(t, MXTensor) else None


def memory_span(t: torch.Tensor) -> tuple[str, int, int] | None:
    """The device, and the first and last address but one, of a tensor that has memory which we can see."""
    if type(t) not in (torch.Tensor, nn.Parameter, MXTensor) or t.layout != torch.strided or t.is_nested:
        return None
    stored = t._data if isinstance(t, MXTensor) else t
    if type(stored) not in (torch.Tensor, nn.Parameter) or t.is_meta or t.numel() == 0:
        return None
    return str(t.device), stored.data_ptr(), stored.data_ptr() + extent(stored) * stored.itemsize


def partly_shared(groups: dict[Hashable, list[Holder]]) -> dict[Hashable, Holder]:
    """For each tensor whose memory overlaps that of a different one, as with a transposed tie, that other one."""
    spans = [(span, key) for key, holders in groups.items() if (span := memory_span(holders[0].tensor))]
    found: dict[Hashable, Holder] = {}
    reach: tuple[str, int] = ("", 0)
    furthest: Hashable = None
    for (device, start, end), key in sorted(spans, key=lambda item: item[0]):
        if device == reach[0] and start < reach[1]:
            found[key] = groups[furthest][0]
            found.setdefault(furthest, groups[key][0])
        if (device, end) > reach:
            reach, furthest = (device, end), key
    return found
