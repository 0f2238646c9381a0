"""A layer with a custom forward, which runs as it is but for what it does with its weight."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..torch_internals import base_of, buffers_of, children_of, parameters_of
from .layer import AnyRecipe, TrainingLayer, multiply
from .mixins import class_from, plain_class
from .qat import QATRecipe, rounded_rows

_MATMUL_NAMES = ("matmul", "__matmul__", "mm")
_CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16")
_ONLY_SHAPE_IS_READ = ("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor")


def _transposes(func: Any, name: str, args: Sequence[Any]) -> bool:
    if name == "__get__":
        return func.__self__.__name__ in ("T", "mT")
    return name in ("t", "numpy_T", "mT") or (name == "transpose" and len(args) == 3 and (args[1] - args[2]) % 2 == 1)


class _WeightUses(TorchFunctionMode):
    """Follows the weight through transposes and conversions, to the matmuls that it is the right operand of."""

    def __init__(
        self,
        weight: torch.Tensor,
        is_transposed: bool,
        recipe: AnyRecipe | None = None,
        tensor_scale: torch.Tensor | None = None,
    ) -> None:
        super().__init__()
        self.matrix = weight.t() if is_transposed else weight
        self.aliases = [(weight, is_transposed)]
        self.recipe, self.tensor_scale = recipe, tensor_scale
        self.matmuls = 0
        self.other_use: str | None = None

    def _is_transposed(self, t: Any) -> bool | None:
        """None for what is not the weight."""
        for alias, is_transposed in self.aliases:
            if t is alias:
                return is_transposed
        # Before torch 2.14, torch.compile does not show `.T` to a mode.
        if torch.compiler.is_compiling() and isinstance(t, torch.Tensor) and t.ndim == 2:
            for alias, is_transposed in self.aliases:
                if base_of(t) is alias and t.shape == alias.shape[::-1] and t.stride() == alias.stride()[::-1]:
                    return not is_transposed
        return None

    def _matmul(self, x: torch.Tensor, alias: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        self.matmuls += 1
        if self.recipe is None:
            return F.linear(x, self.matrix.to(alias.dtype), bias)
        return multiply(x, self.matrix.to(alias.device), bias, self.recipe, self.tensor_scale, alias.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "linear":
            given = {**dict(zip(("input", "weight", "bias"), args)), **kwargs}  # noqa: B905
            if self._is_transposed(given["weight"]) is False:
                return self._matmul(given["input"], given["weight"], given.get("bias"))
        elif name in _MATMUL_NAMES and len(args) == 2 and not kwargs and self._is_transposed(args[1]):
            return self._matmul(args[0], args[1], None)
        elif name == "addmm" and len(args) == 3 and not kwargs:
            bias, x, weight = args
            if self._is_transposed(weight) and bias.shape == weight.shape[1:]:
                return self._matmul(x, weight, bias)

        result = func(*args, **kwargs)
        used = [t for t in (*args, *kwargs.values()) if self._is_transposed(t) is not None]
        if not used or not isinstance(result, torch.Tensor) or name in _ONLY_SHAPE_IS_READ:
            return result
        is_transposed = self._is_transposed(args[0]) if args else None
        if name == "embedding":
            self.matmuls += 1
            return (
                rounded_rows(result, self.recipe, self.tensor_scale) if isinstance(self.recipe, QATRecipe) else result
            )
        if is_transposed is not None and _transposes(func, name, args):
            self.aliases.append((result, not is_transposed))
        elif is_transposed is not None and name in _CONVERSIONS:
            self.aliases.append((result, is_transposed))
        elif name not in _CONVERSIONS:
            self.other_use = name
        return result


class CustomForward(TrainingLayer):
    _mx_is_transposed = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        uses = _WeightUses(self.weight, self._mx_is_transposed, self._recipe_in_use(), self._tensor_scale())
        with uses:
            out = super().forward(*args, **kwargs)
        if uses.other_use is not None or not uses.matmuls:
            raise RuntimeError(
                f"this call of {type(self).__name__} did not only multiply by its weight, so it was not in MX; "
                "leave the layer out with filter_fn"
            )
        return out


class CustomTransposedForward(CustomForward):
    _mx_is_transposed = True


def why_not_followed(layer: Any) -> str | None:
    """Tries the forward, in both modes, on a twin without data."""
    is_transposed = class_from(layer, "transformers", "Conv1D") is not None
    for training in (True, False):
        try:
            twin = _meta_twin(layer, training)
            width, dtype = twin.weight.shape[0 if is_transposed else 1], twin.weight.dtype
            shape, dtype = ((2, 2), torch.long) if isinstance(layer, nn.Embedding) else ((2, 2, width), dtype)
            x = torch.empty(shape, dtype=dtype, device="meta")
            with torch.no_grad(), _WeightUses(twin.weight, is_transposed) as uses:
                twin.forward(x)
        except Exception as error:
            return f"its own forward could not be checked on a meta input ({type(error).__name__})"
        if uses.other_use is not None or not uses.matmuls:
            return "its own forward does not simply multiply by its weight"
    return None


def _meta_twin(module: Any, training: bool) -> Any:
    """Shares nothing that a forward is likely to change, and has no hooks."""
    twin = object.__new__(plain_class(type(module)))
    for name, value in vars(module).items():
        if isinstance(value, dict | list | set):
            value = type(value)() if "_hooks" in name else copy.copy(value)
        if name != "forward":
            vars(twin)[name] = value
    for table in (parameters_of(twin), buffers_of(twin), vars(twin)):
        tensors = {name: t for name, t in table.items() if isinstance(t, torch.Tensor)}
        table.update({name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in tensors.items()})
    children_of(twin).update({name: _meta_twin(child, training) for name, child in module.named_children()})
    twin.training = training
    return twin
