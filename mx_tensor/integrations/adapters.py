"""PEFT's adapters on packed weights. PEFT writes to the weights that it merges into, which would round a change away.

It has no registry of quantized layers, so each of its wrappers around a packed weight gets a mixin as it is made.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..training.mixins import Mixin, add_mixin, class_from
from ..workflow.adapters import without_adapters
from ..workflow.dequantize import dequantize_
from ..workflow.layers import Holder, holders_of
from ..workflow.originals import take_requires_grad


def _packed_in(module: nn.Module) -> list[Holder]:
    return [holder for holder in holders_of(module, remove_duplicate=True) if isinstance(holder.tensor, MXTensor)]


class _MergesIntoPlainWeights(Mixin):
    """The base layer is plain while an adapter is merged, and gets its very bytes back when none is."""

    _mx_set_aside: dict[str, Any] | None = None
    _mx_is_merging = False
    _mx_is_stacked = False
    """Another wrapper has the same base layer, so that the weight may still hold a change of that one's."""

    def merge(self, *args: Any, **kwargs: Any) -> Any:
        with self._plain_weights():
            return super().merge(*args, **kwargs)  # type: ignore[misc]

    def unmerge(self, *args: Any, **kwargs: Any) -> Any:
        with self._plain_weights():
            return super().unmerge(*args, **kwargs)  # type: ignore[misc]

    def update_layer(self, *args: Any, **kwargs: Any) -> Any:
        try:
            result = super().update_layer(*args, **kwargs)  # type: ignore[misc]
        except RuntimeError as error:
            if "would write to an MXTensor" not in str(error):
                raise
            raise RuntimeError(
                "this way to initialise an adapter, like PiSSA, OLoRA and LoftQ, rewrites the base weight, which is "
                "packed; add the adapter to the plain model, and call quantize_ after that"
            ) from error
        # Trainable tokens start as rows of the weight, which are packed as it is.
        for name, child in self.named_children():
            if name != "base_layer":
                dequantize_(child)
        return result

    def _activate_lora(self, *args: Any, **kwargs: Any) -> Any:
        """With `target_parameters`, PEFT gives the layer a plain sum of weight and change, for one call."""
        weight = self.get_param()  # type: ignore[operator]
        if isinstance(weight, MXTensor) and weight._spec.activation is not None:
            raise RuntimeError(
                f"an adapter in target_parameters would skip the cast of the activations of {self.parameter_name}; "
                "quantize that weight without an activation format, or adapt only linear layers"
            )
        return super()._activate_lora(*args, **kwargs)  # type: ignore[misc]

    @contextlib.contextmanager
    def _plain_weights(self) -> Iterator[None]:
        # DoRA unmerges and merges again in the midst of a merge, while it holds the weight.
        if self._mx_is_merging:
            yield
            return
        base = without_adapters(self)
        packed = {name: p for name, p in base._parameters.items() if isinstance(p, MXTensor)}
        with torch.inference_mode(False), torch.no_grad():
            base._parameters.update({name: nn.Parameter(p.dequantize(), False) for name, p in packed.items()})
        if not self.merged and not self._mx_is_stacked:
            self._mx_set_aside = packed
        self._mx_is_merging = True
        try:
            with contextlib.ExitStack() as stack:
                # Attention may replace the weight of its `out_proj` before that layer's own wrapper is called.
                for child in base.children():
                    if isinstance(child, _MergesIntoPlainWeights):
                        stack.enter_context(child._plain_weights())
                yield
        finally:
            self._mx_is_merging = False
            if not self.merged:
                self._put_back(base)

    def _put_back(self, base: nn.Module) -> None:
        for name, packed in (self._mx_set_aside or {}).items():
            plain = getattr(base, name)
            with torch.inference_mode(False):
                moved = packed.to(plain.device, plain.dtype)
                # PEFT's attention leaves a plain attribute in the parameter's place.
                vars(base).pop(name, None)
                base._parameters[name] = packed if moved is packed else nn.Parameter(moved, False)
        self._mx_set_aside = None


class _TrainsPlainCopies(Mixin):
    """For `modules_to_save`, such as a classifier, which PEFT copies in order to train them in full."""

    def update(self, *args: Any, **kwargs: Any) -> Any:
        result = super().update(*args, **kwargs)  # type: ignore[misc]
        copies = self.get_submodule("modules_to_save")
        _leave_freezing_to_peft(copies)
        dequantize_(copies)
        return result


def _leave_freezing_to_peft(module: nn.Module) -> None:
    """Otherwise dequantize_ would make a weight trainable because it was so before quantize_."""
    for holder in _packed_in(module):
        take_requires_grad(holder)


def watch_for_wrappers() -> None:
    """Has torch tell us whenever any module is given a child."""
    nn.modules.module.register_module_module_registration_hook(adapt_wrapper)


def adapt_wrapper(wrapper: nn.Module, name: str, wrapped: nn.Module | None) -> None:
    if name == "base_layer" and class_from(wrapper, "peft", "BaseTunerLayer"):
        mixin: type[Mixin] = _MergesIntoPlainWeights
    elif name == "original_module" and class_from(wrapper, "peft", "ModulesToSaveWrapper"):
        mixin = _TrainsPlainCopies
    else:
        return
    if wrapped is not None and (isinstance(wrapped, _MergesIntoPlainWeights) or _packed_in(wrapped)):
        add_mixin(wrapper, mixin)
        _leave_freezing_to_peft(wrapped)
        if name == "base_layer" and "base_layer" in wrapped._modules:
            for layer in (wrapper, wrapped):
                vars(layer).update(_mx_is_stacked=True, _mx_set_aside=None)


def adapt_wrappers(model: nn.Module) -> None:
    """For adapters that were there before the weights were packed."""
    for module in model.modules():
        for name, child in module.named_children():
            adapt_wrapper(module, name, child)
