"""Matmuls. One that sums along an operand's block axis runs on its packed parts."""

import math
from typing import Any

import torch

from ...backends import ops
from ...backends.common.hardware import hardware_of
from ...backends.linear import linear as routed_linear
from ...backends.routing import Route, choose_route
from ...numerics.settings import Matmul, resolve
from ...torch_internals import dispatcher_is_watched, is_autocasting, is_in_dispatch_mode, without_autocast
from ..core import MXTensor
from ..table import SHORTCUTS, implements
from .grouped import times_stack
from .operands import check_operands, is_packed_along, matmul_spec
from .prepared import prepared_linear

aten = torch.ops.aten


def explain_route(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Route:
    """The backend that `F.linear(x, weight, bias)` takes, and the reason. Nothing is computed."""
    if not isinstance(weight, MXTensor) or weight.ndim != 2:
        raise TypeError("explain_route takes a 2-d MXTensor as weight, such as layer.weight after quantize_")
    if not isinstance(x, torch.Tensor) or x.ndim == 0:
        raise TypeError("explain_route takes the layer's input as x: a tensor of shape (..., in_features)")
    dtype = _autocast_dtype(x)
    check_operands(x, weight, None, same_dtype=dtype is None)
    if not is_packed_along(weight, 1):
        return Route("torch", "the weight's blocks do not run along the summed axis, so it is dequantized whole")
    n, k = weight.shape
    settings = resolve(*matmul_spec(x, weight).named_settings)
    matmul = Matmul(math.prod(x.shape[:-1]), n, k, dtype or x.dtype, settings, bias is not None)
    return choose_route(matmul, hardware_of(weight.device))


def _autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    kind = x.device.type
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled and x.dtype != torch.float64 else None


def _linear(x: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`x @ weight.T + bias` for matrices, the weight packed along its rows."""
    check_operands(x, weight, bias)
    spec = matmul_spec(x, weight)
    x, bias = (t.dequantize() if isinstance(t, MXTensor) else t for t in (x, bias))  # type: ignore[assignment]
    # Autograd has already recorded the matmul that this stands for.
    with torch.no_grad():
        return ops.linear(x, *weight._parts.blocks, bias, *spec.named_settings, *weight._parts.floats)


def _transposed(t: torch.Tensor) -> torch.Tensor:
    if not isinstance(t, MXTensor) or t._spec.window is not None:
        return t.t()
    spec = t._spec._replace(axis=1 - t.axis)
    return MXTensor(t._parts.map(torch.t), spec, t.dtype, t.shape[::-1], t.stride()[::-1])


@implements(aten.mm.default)
def _mm(op: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    if a.ndim != 2 or b.ndim != 2 or not a.layout == b.layout == torch.strided:
        return NotImplemented
    # Of two packed operands, the weight is the one that says how to cast the other, or else the right one.
    left_is_weight = isinstance(a, MXTensor) and (a._spec.activation is not None or not is_packed_along(b, 0))
    if left_is_weight and is_packed_along(a, 1):
        return _linear(_transposed(b), a).t().contiguous()
    return _linear(a, _transposed(b)) if is_packed_along(b, 0) else NotImplemented


@implements(aten.mv.default)
def _mv(op: Any, matrix: torch.Tensor, vector: torch.Tensor) -> Any:
    if matrix.ndim != 2 or vector.ndim != 1 or not is_packed_along(matrix, 1):
        return NotImplemented
    return _linear(vector[None], matrix)[0]


@implements(aten.bmm.default)
def _bmm(op: Any, a: torch.Tensor, b: torch.Tensor) -> Any:
    """matmul and einsum reach here with one matrix expanded over the batch."""
    if a.ndim != 3 or b.ndim != 3 or a.shape[0] != b.shape[0] or a.shape[0] == 0:
        return NotImplemented
    if is_packed_along(b, 1) and (b.stride(0) == 0 or b.shape[0] == 1):
        return _linear(a.flatten(0, 1), _transposed(b[0])).unflatten(0, a.shape[:2])
    if is_packed_along(a, 2) and (a.stride(0) == 0 or a.shape[0] == 1):
        return _linear(b.mT.flatten(0, 1), a[0]).unflatten(0, b.mT.shape[:2]).mT.contiguous()
    # Of two packed operands, the weight is chosen as for mm.
    left_is_weight = isinstance(a, MXTensor) and (a._spec.activation is not None or not is_packed_along(b, 1))
    if left_is_weight and is_packed_along(a, 2):
        return times_stack(b.mT.flatten(0, 1), a.mT, None).unflatten(0, b.mT.shape[:2]).mT.contiguous()
    if is_packed_along(b, 1):
        return times_stack(a.flatten(0, 1), b, None).unflatten(0, a.shape[:2])
    return NotImplemented


_MATMUL_OF = {aten.addmm.default: _mm, aten.addmv.default: _mv, aten.baddbmm.default: _bmm}


@implements(*_MATMUL_OF)
def _add_matmul(
    op: Any, addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: float = 1, alpha: float = 1
) -> Any:
    is_layer = op is aten.addmm.default and not isinstance(a, MXTensor) and a.ndim == b.ndim == 2
    is_layer = is_layer and a.layout == torch.strided
    if is_layer and is_packed_along(b, 0) and addend.shape == b.shape[1:] and alpha == beta == 1:
        return _linear(a, _transposed(b), addend)
    if not addend.dtype == a.dtype == b.dtype:
        raise RuntimeError(f"the operands are {addend.dtype}, {a.dtype} and {b.dtype}; convert them to one dtype")
    dtype, wide = a.dtype, torch.promote_types(a.dtype, torch.float32)
    if dtype == torch.float16 and alpha != 1:  # The matmul alone may overflow where the result does not.
        a, b = a.to(wide), b.to(wide)
    product = _MATMUL_OF[op](op, a, b)
    if product is NotImplemented:
        return NotImplemented
    # As in torch, beta = 0 ignores the addend even where it is NaN.
    addend = addend.expand(product.shape).to(wide)
    total = product.to(wide) * alpha
    return (total if beta == 0 else total.add(addend, alpha=beta)).to(dtype)


PACKED_MATMULS = (aten.mm, aten.mv, aten.bmm, aten.addmm, aten.addmv, aten.baddbmm)
_WITH_OUT = {packet.out: packet.default for packet in PACKED_MATMULS}


@implements(*_WITH_OUT)
def _matmul_into(op: Any, *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
    if isinstance(out, MXTensor):
        return NotImplemented
    result = _WITH_OUT[op](*args, **kwargs)
    return out.resize_(result.shape).copy_(result)


_IN_PLACE = {
    aten.addmm_.default: aten.addmm.default,
    aten.addmv_.default: aten.addmv.default,
    aten.baddbmm_.default: aten.baddbmm.default,
}


@implements(*_IN_PLACE)
def _add_matmul_in_place(op: Any, total: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if isinstance(total, MXTensor) else total.copy_(_IN_PLACE[op](total, *args, **kwargs))


@implements(torch.nn.functional.linear, table=SHORTCUTS)
def _eager_linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> Any:
    """Skips the dispatcher when nothing in it has work to do: it costs more host time than the kernel takes."""
    if (out := prepared_linear(input, weight, bias)) is not None:
        return out
    if type(input) is not torch.Tensor or not is_packed_along(weight, 1) or weight.ndim != 2 or input.ndim == 0:
        return NotImplemented
    if bias is not None and (type(bias) not in ops.PLAIN_TYPES or bias.shape != weight.shape[:1]):
        return NotImplemented
    if input.layout != torch.strided:
        return NotImplemented
    if input.is_nested:
        pieces = input.unbind()
        rows = torch.nn.functional.linear(
            torch.cat([piece.reshape(-1, piece.shape[-1]) for piece in pieces]), weight, bias
        )
        outputs = zip(rows.split([piece.shape[:-1].numel() for piece in pieces]), pieces, strict=True)
        return torch.nested.as_nested_tensor([out.view(*piece.shape[:-1], len(weight)) for out, piece in outputs])
    if (dtype := _autocast_dtype(input) if is_autocasting() else None) and not weight.requires_grad:
        return _autocast_linear(input, weight, bias, dtype)
    needs_grad = input.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    if needs_grad and torch.is_grad_enabled():
        # A graph that held a view of the parameter itself would make Module.to fail for as long as it lived.
        return torch.nn.functional.linear(input, weight if weight.requires_grad else weight.detach(), bias)
    if input.is_meta or dispatcher_is_watched():
        return NotImplemented
    check_operands(input, weight, bias)
    settings = resolve(*weight._spec.named_settings)
    if input.ndim == 2:
        return routed_linear(input, weight._parts, bias, settings)
    *batch, k = input.shape
    out = routed_linear(input.reshape(math.prod(batch), k), weight._parts, bias, settings)
    return out.view(*batch, out.shape[1])


def _autocast_linear(x: torch.Tensor, weight: MXTensor, bias: torch.Tensor | None, dtype: torch.dtype) -> Any:
    """Autocast itself would copy the packed weight on every call, only to change the dtype that it computes in."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    if any(t.dtype == torch.float64 or not t.is_floating_point() for t in operands) or is_in_dispatch_mode():
        return NotImplemented
    alias: Any = weight
    if weight.dtype != dtype:
        # Detached, it shares the weight's version counter, so backward notices if the weight is overwritten first.
        alias = weight.detach()
        alias.data = MXTensor(weight._parts, weight._spec, dtype, weight.shape, weight.stride())
    with without_autocast():
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
        out = _eager_linear(x, alias, bias)
        return torch.nn.functional.linear(x, alias, bias) if out is NotImplemented else out
