"""PEFT's adapters on packed weights. PEFT writes to the weights that it merges into, which would round a change away.

It has no registry of quantized layers, so the methods of its layers that touch the weight are wrapped. They look at the
weight when they are called, so it does not matter when or how it came to be packed.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..tensor.core import MXTensor
from ..torch_internals import parameters_of
from ..training.mixins import class_from
from ..workflow.dequantize import dequantize_
from ..workflow.layers.adapters import without_adapters
from ..workflow.layers.holders import holders_of
from ..workflow.originals import LISTENERS, keep_requires_grad
from .methods import any_packed, wrap_family

LOWEST_VERSION = "0.19.1"

# Attributes of PEFT's layer. Pickled models have them.
_SET_ASIDE = "_mx_set_aside"
_IS_MERGING = "_mx_is_merging"


@contextlib.contextmanager
def _plain_weights(layer: Any) -> Iterator[None]:
    """The base layer is plain while an adapter is merged, and gets its very bytes back when none is."""
    # DoRA unmerges and merges again in the midst of a merge, while it holds the weight.
    if vars(layer).get(_IS_MERGING):
        yield
        return
    base = without_adapters(layer)
    packed = {name: p for name, p in parameters_of(base).items() if isinstance(p, MXTensor)}
    with torch.inference_mode(False), torch.no_grad():
        parameters_of(base).update({name: nn.Parameter(p.dequantize(), False) for name, p in packed.items()})
    if inner_layers := _between(layer, base):
        # The weight may hold the changes of several layers, so that none of them can put the old bytes back.
        for inner in inner_layers:
            vars(inner).pop(_SET_ASIDE, None)
    elif not layer.merged:
        vars(layer)[_SET_ASIDE] = packed
    vars(layer)[_IS_MERGING] = True
    try:
        with contextlib.ExitStack() as stack:
            # Attention may replace the weight of its `out_proj` before that layer's own wrapper is called.
            for child in (child for child in base.children() if class_from(child, "peft", "BaseTunerLayer")):
                stack.enter_context(_plain_weights(child))
            yield
    finally:
        del vars(layer)[_IS_MERGING]
        if not layer.merged:
            _put_back(base, vars(layer).pop(_SET_ASIDE, None) or {})


def _between(layer: nn.Module, base: nn.Module) -> list[nn.Module]:
    """PEFT's other layers around the same base layer."""
    return [m for m in layer.modules() if m is not layer and m is not base and without_adapters(m) is base]


def _put_back(base: nn.Module, set_aside: dict[str, Any]) -> None:
    for name, packed in set_aside.items():
        plain = getattr(base, name)
        with torch.inference_mode(False):
            moved = packed.to(plain.device, plain.dtype)
            # PEFT's attention leaves a plain attribute in the parameter's place.
            vars(base).pop(name, None)
            parameters_of(base)[name] = packed if moved is packed else nn.Parameter(moved, False)


class _RefuseWrites(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__") and name not in ("requires_grad_", "detach_")
        writes = in_place or name == "__setitem__" or func == torch.Tensor.data.__set__  # type: ignore[attr-defined]
        if writes and args and isinstance(args[0], MXTensor):
            raise RuntimeError(
                "this way to initialise an adapter, like PiSSA, OLoRA and LoftQ, rewrites the base weight, which is "
                "packed; add the adapter to the plain model, and call quantize_ after that"
            )
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _adding_adapter(layer: nn.Module) -> Iterator[None]:
    with _RefuseWrites():
        yield
    _leave_freezing_to_peft(layer)
    # Trainable tokens start as rows of the weight, which are packed as it is.
    for name, child in layer.named_children():
        if name != "base_layer":
            dequantize_(child)


@contextlib.contextmanager
def _adding_to_parameter(layer: Any) -> Iterator[None]:
    """With `target_parameters`, PEFT gives the layer a plain sum of weight and change, for one call."""
    weight = layer.get_param()
    if isinstance(weight, MXTensor) and weight._spec.activation is not None:
        raise RuntimeError(
            f"an adapter in target_parameters would skip the cast of the activations of {layer.parameter_name}; "
            "quantize that weight without an activation format, or adapt only linear layers"
        )
    yield


@contextlib.contextmanager
def _copying(wrapper: nn.Module) -> Iterator[None]:
    """For `modules_to_save`, such as a classifier, which PEFT copies in order to train them in full."""
    yield
    _leave_freezing_to_peft(wrapper)
    dequantize_(wrapper.get_submodule("modules_to_save"))


def _leave_freezing_to_peft(module: nn.Module) -> None:
    """So that dequantize_ keeps the flags as they are now, and not as they were before quantize_."""
    for holder in holders_of(module, remove_duplicate=True):
        if isinstance(holder.tensor, MXTensor):
            keep_requires_grad(holder)


_AROUND_LAYERS = {
    "merge": _plain_weights,
    "unmerge": _plain_weights,
    "update_layer": _adding_adapter,
    "_activate_lora": _adding_to_parameter,
}


def _wrap_methods(cls: Any, contexts: dict[str, Any]) -> None:
    wrap_family(cls, {name: functools.partial(_if_packed, context) for name, context in contexts.items()})


def _if_packed(context: Any, method: Callable[..., Any]) -> Callable[..., Any]:
    if hasattr(method, "_handles_mx_tensors"):
        return method

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_or_was_packed(self):
            return method(self, *args, **kwargs)
        _check_version()
        with context(self):
            return method(self, *args, **kwargs)

    vars(wrapped)["_handles_mx_tensors"] = True
    return wrapped


def _is_or_was_packed(layer: Any) -> bool:
    return isinstance(layer, nn.Module) and any(
        vars(module).get(_SET_ASIDE) or any_packed(parameters_of(module).values()) for module in layer.modules()
    )


def _check_version() -> None:
    from packaging.version import Version  # It comes with PEFT.

    version = sys.modules["peft"].__version__
    if Version(version).release < Version(LOWEST_VERSION).release:
        raise RuntimeError(
            f"adapters on packed weights need PEFT {LOWEST_VERSION} or later, and this is {version}; "
            "pip install --upgrade peft"
        )


def set_up(peft: ModuleType) -> None:
    LISTENERS["peft"] = _after_weights_change
    _wrap_methods(peft.tuners.tuners_utils.BaseTunerLayer, _AROUND_LAYERS)
    _wrap_methods(peft.utils.ModulesToSaveWrapper, {"update": _copying})


def _after_weights_change(model: nn.Module) -> None:
    """For adapters that were there before the weights were packed."""
    for module in model.modules():
        if without_adapters(module) is not module:
            _leave_freezing_to_peft(module)
