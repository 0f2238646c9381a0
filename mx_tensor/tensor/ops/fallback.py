"""Every op without a handler of its own: a read sees the dequantized values, and a write raises."""

from typing import Any

import torch

from ...torch_internals import FUSED_MATMULS, GROUPED_MM, call_composite, is_composite, pytree, schema_of
from ..core import MXTensor
from ..slow_paths import report_fallback
from ..table import ANY_OTHER_OP, implements
from .matmul import PACKED_MATMULS
from .views import view

aten = torch.ops.aten

_OTHER_MATMULS = {aten.dot, aten.vdot, aten.addbmm, aten.addbmm_, *FUSED_MATMULS}


def _would_skip_activation_cast(op: Any, t: MXTensor) -> bool:
    if t._spec.activation is None:
        return False
    if op.overloadpacket in (*PACKED_MATMULS, GROUPED_MM):
        # These arrive here if the sum runs across blocks, as in a backward pass.
        return t._spec.window is not None or t.ndim == 1
    return op.overloadpacket in _OTHER_MATMULS


def _is_training_forward(op: Any, given: dict[str, Any]) -> bool:
    return bool(given.get("training", True)) and "backward" not in op.name() and "no_" not in op.name()


@implements(aten.set_.source_Tensor)
def _set(op: Any, *_: Any) -> None:
    raise RuntimeError("set_ cannot share an MXTensor's memory, so a write would be lost; use copy_, or .data")


@implements(ANY_OTHER_OP)
def _fall_back(op: Any, *args: Any, **kwargs: Any) -> Any:
    # Under inference_mode, composite ops such as linear and reshape arrive whole.
    if is_composite(op):
        return call_composite(op, *args, **kwargs)
    given = dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)) | kwargs
    for argument in schema_of(op).arguments:
        written = argument.alias_info is not None and argument.alias_info.is_write
        # Batch norm's schema does not say that it writes these.
        written |= argument.name in ("running_mean", "running_var") and _is_training_forward(op, given)
        if written and pytree.tree_any_only(MXTensor, lambda _: True, given.get(argument.name)):
            raise RuntimeError(
                f"{op} would write to an MXTensor in place; compute on t.dequantize() and store it with t.copy_(). "
                "If a model writes to its own weight, leave that layer out of quantize_"
            )
    if op.is_view and isinstance(args[0], MXTensor):
        return view(op, *args, **kwargs)
    if pytree.tree_any_only(MXTensor, lambda t: _would_skip_activation_cast(op, t), args):
        raise RuntimeError(
            f"{op} cannot cast activations to MX, as this weight's config asks; use F.linear or matmul on whole "
            "blocks of a matrix, or weight.dequantize() to do without the cast"
        )

    def dequantized(t: MXTensor) -> torch.Tensor:
        report_fallback(op, t)
        return t.dequantize()

    args, kwargs = pytree.tree_map_only(MXTensor, dequantized, (args, kwargs))
    return op(*args, **kwargs)
