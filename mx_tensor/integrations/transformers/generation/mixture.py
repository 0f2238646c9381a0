"""A mixture of experts in a decoding step."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from .... import kernels
from ....backends.common.hardware import hardware_of
from ....backends.matmul.backend import Backend
from ....backends.routing import choose_grouped
from ....kernels.generation.arguments import Update
from ....numerics.settings import Matmul, resolve
from ....tensor.core import MXTensor
from ....tensor.ops.operands import is_packed_along
from ....workflow.layers.experts import expert_weights
from .. import internals
from ..experts import experts_forward
from .families import ACTIVATIONS


def why_not_capturable(experts: Any) -> str | None:
    weights = [getattr(experts, name) for name in expert_weights(experts)]
    if not any(isinstance(weight, MXTensor) for weight in weights):
        return None
    if not all(_backend(experts, weight) for weight in weights):
        return "with their dtype and settings, the experts are multiplied one at a time"
    return None


def mix(x: torch.Tensor, router: Any, experts: Any, wrap: Callable[[Any], Any]) -> Update:
    """`wrap` compiles a function of torch ops, or leaves it as it is."""
    logits = F.linear(x, router.weight, getattr(router, "bias", None))
    chosen, weights = kernels.router.route(logits, router.top_k, getattr(router, "norm_topk_prob", True))
    # With more, many rows share an expert, and sorting them to read it once pays.
    is_few = chosen.numel() <= logits.shape[1]
    up, down = (_gathered(experts, name, chosen) if is_few else None for name in expert_weights(experts))
    if up is None or down is None:
        return Update(_forward_of(experts, wrap)(experts, x, chosen, weights).contiguous())
    if hasattr(experts, "act_fn"):
        hidden = kernels.gate.gate(up(x), ACTIVATIONS[type(experts.act_fn).__name__])
    else:
        hidden = kernels.gate.gate(up(x), "clamped", experts.alpha, experts.limit)
    return Update(down(hidden), weights)


def _forward_of(experts: Any, wrap: Callable[[Any], Any]) -> Any:
    """One that reads nothing on the host."""
    weight = experts.down_proj
    if isinstance(weight, MXTensor):
        return wrap(experts_forward)
    # Elsewhere, torch's grouped matmul loops over the experts.
    has_kernel = weight.is_cuda and weight.dtype == torch.bfloat16 and hardware_of(weight.device).architecture.wgmma
    return internals.grouped_mm_experts_forward if has_kernel else internals.batched_mm_experts_forward


def _matmul(experts: Any, weight: MXTensor, rows: int) -> Matmul:
    n, k = weight.shape[:0:-1] if experts.is_transposed else weight.shape[1:]
    return Matmul(rows, n, k, weight.dtype, resolve(*weight._spec.named_settings), experts.has_bias)


def _backend(experts: Any, weight: Any) -> Backend | None:
    if not isinstance(weight, MXTensor) or not is_packed_along(weight, 1 if experts.is_transposed else 2):
        return None
    return choose_grouped(_matmul(experts, weight, 1), len(weight), True, hardware_of(weight.device))


def _gathered(experts: Any, name: str, chosen: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    weight = getattr(experts, name)
    if (backend := _backend(experts, weight)) is None:
        return None
    call = backend.prepare_gathered(_matmul(experts, weight, chosen.numel()), hardware_of(weight.device))
    parts = weight._parts.map(lambda part: part.movedim(weight.axis, 2))
    if call is None or not all(part.is_contiguous() for part in parts):
        return None
    bias = getattr(experts, f"{name}_bias").contiguous() if experts.has_bias else None
    return lambda x: call(x, parts, bias, chosen)
