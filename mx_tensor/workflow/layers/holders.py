"""Where a model keeps its tensors, which of them are the weights of layers, and which share memory."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...tensor.core import MXTensor
from ...tensor.geometry import extent
from ...torch_internals import buffers_of, parameters_of
from .kinds import Kind, kind_of


@dataclass(frozen=True)
class Holder:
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


@dataclass(frozen=True)
class Layer(Holder):
    """The holder of a weight that can be quantized."""

    kind: Kind
    caller: nn.Module
    """The module whose forward uses the weight: its own, unless another has it `inlined`."""

    @property
    def is_experts(self) -> bool:
        return self.kind.ndim == 3

    @property
    def parametrization(self) -> nn.Module | None:
        """Holds what a parametrized weight is computed from."""
        is_computed = nn.utils.parametrize.is_parametrized(self.module, self.attribute)
        return self.module.get_submodule(f"parametrizations.{self.attribute}") if is_computed else None


def layers_of(model: nn.Module) -> Iterator[Layer]:
    """In the model's order. A shared module comes once for each of its names."""
    kinds = {module: kind for module in model.modules() if (kind := kind_of(module))}
    callers = {part: module for module, kind in kinds.items() for part in kind.inlined(module)}
    for name, module in model.named_modules(remove_duplicate=False):
        if kind := kinds.get(module):
            yield from (Layer(name, module, each, kind, callers.get(module, module)) for each in kind.weights(module))


def block_axis(layer: Layer) -> int:
    axis = layer.kind.axis(layer.module)
    return axis if isinstance(axis, int) else axis[layer.attribute]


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
    if _memory_span(t) is None:
        return id(t)
    return t.device, t.data_ptr(), t.dtype, t.shape, t.stride(), t._spec if isinstance(t, MXTensor) else None


def _memory_span(t: torch.Tensor) -> tuple[str, int, int] | None:
    """The device, and the first and last address but one, of a tensor that has memory which we can see."""
    if type(t) not in (torch.Tensor, nn.Parameter, MXTensor) or t.layout != torch.strided or t.is_nested:
        return None
    stored = t._data if isinstance(t, MXTensor) else t
    if type(stored) not in (torch.Tensor, nn.Parameter) or t.is_meta or t.numel() == 0:
        return None
    return str(t.device), stored.data_ptr(), stored.data_ptr() + extent(stored) * stored.itemsize


def overlaps(
    groups: dict[Hashable, list[Holder]], counts: Callable[[torch.Tensor, int], bool] = lambda t, span: True
) -> Iterator[tuple[Hashable, Hashable, bool]]:
    """Each tensor that starts within another, as a transposed tie does; that other; and whether it ends within it too.

    The other is one that `counts`, given the bytes that it spans.
    """
    spans = [(span, key) for key, holders in groups.items() if (span := _memory_span(holders[0].tensor))]
    reach: tuple[str, int] = ("", 0)
    furthest: Hashable = None
    for (device, start, end), key in sorted(spans, key=lambda item: (*item[0][:2], -item[0][2])):
        if (device, start) < reach:
            yield key, furthest, (device, end) <= reach
        if (device, end) > reach and counts(groups[key][0].tensor, end - start):
            reach, furthest = (device, end), key
