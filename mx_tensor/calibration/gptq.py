"""Rounds a weight so that its outputs, not its values, stay close to the unquantized model's.

The weight first moves, by least squares, to undo the error in its inputs. Its columns are then rounded one at a time,
and those still to come make up for each one's error (GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, 2022).
Inside this module a weight is [K, N], so that what is rounded together is contiguous.
"""

import torch
import torch.nn.functional as F

from ..numerics.cast import choose_scales, steps_of
from ..numerics.elements import encode_elements
from ..numerics.formats import Format
from ..numerics.packing import pack
from ..numerics.parts import Parts
from ..numerics.rounding import Rounding
from .hessian import Hessian

# Damping, as a share of the Hessian's mean diagonal, is this plus half the inputs' width over the number of tokens.
_LEAST_DAMPING = 0.05
# Undoing the inputs' error fits noise more readily than rounding does.
_DRIFT_DAMPING_FACTOR = 8
_RUN = 64


def gptq(
    weight: torch.Tensor, hessian: Hessian, fmt: Format, block_size: int, tensor_scale: torch.Tensor | None = None
) -> Parts:
    """The parts of a float32 [N, K] weight whose inputs are not all zero. It keeps its `tensor_scale`, of [N, 1]."""
    unit, damping = hessian.matrix.diagonal().mean(), _LEAST_DAMPING + weight.shape[1] / (2 * hessian.tokens)
    drift = hessian.drift / unit @ weight.t()
    wanted = weight.t() + _solved(hessian.matrix / unit, _DRIFT_DAMPING_FACTOR * damping, drift)
    order = hessian.matrix.diagonal().argsort(descending=True, stable=True)
    damped, upper = _factored((hessian.matrix / unit)[order][:, order], damping)

    costs = torch.empty_like(upper[0]).index_copy_(0, order, upper.diagonal().square())
    scale = _search_scales(wanted.t(), costs, fmt, block_size, tensor_scale)
    steps = steps_of(scale, fmt, tensor_scale).t().contiguous()
    column_steps = [steps[block] for block in (order // block_size).tolist()]
    wanted = wanted[order]
    rounded = _round_in_turn(wanted, upper / upper.diagonal(), column_steps, fmt)
    _reconsider(rounded, wanted, damped, column_steps, fmt)

    values = F.pad(torch.empty_like(rounded).index_copy_(0, order, rounded).t(), (0, -len(order) % block_size))
    elements = values.contiguous().unflatten(1, (-1, block_size)) / steps.t()[..., None]
    return Parts(pack(encode_elements(elements, fmt).flatten(1), fmt.bits), scale, tensor_scale)


def _factored(hessian: torch.Tensor, damping: float) -> tuple[torch.Tensor, torch.Tensor]:
    """With enough added to its diagonal to be definite, and the upper triangular U for which it is U U^T."""
    hessian.diagonal().add_(damping)
    lower, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
    return _factored(hessian, 10 * damping) if failed else (hessian, lower.flip(0, 1))


def _solved(hessian: torch.Tensor, damping: float, right: torch.Tensor) -> torch.Tensor:
    return torch.cholesky_solve(right.flip(0), _factored(hessian, damping)[1].flip(0, 1)).flip(0)


def _nearest(values: torch.Tensor, steps: torch.Tensor, fmt: Format) -> torch.Tensor:
    """Of the elements, times the scales `steps`."""
    scaled = (values / steps).clamp_(-fmt.largest, fmt.largest)
    binade = (scaled.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**fmt.emin)
    # Adding a number whose last place is the element's does the rounding.
    rounder = binade.mul_(1.5 * 2.0 ** (23 - fmt.mantissa_bits))
    return scaled.add_(rounder).sub_(rounder).mul_(steps)


def _search_scales(
    weight: torch.Tensor, costs: torch.Tensor, fmt: Format, block_size: int, tensor_scale: torch.Tensor | None
) -> torch.Tensor:
    """Of an [N, K] weight, a scale that just holds a block or one near it, by squared error at each column's cost."""
    blocks, costs = (
        F.pad(t, (0, -len(costs) % block_size)).contiguous().unflatten(-1, (-1, block_size)) for t in (weight, costs)
    )
    start, kind = choose_scales(blocks, fmt, Rounding.RCEIL, tensor_scale).int(), fmt.scale_type
    least = int(fmt.has_tensor_scale)  # As an e4m3, byte 0 is zero.
    choices = torch.stack([(start + change).clamp_(least, kind.nan - 1) for change in kind.neighbours]).byte()
    steps = steps_of(choices, fmt, tensor_scale)[..., None]
    errors = [((_nearest(blocks, step, fmt) - blocks) / steps[0]).square_().mul_(costs).sum(-1) for step in steps]
    return choices.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def _round_in_turn(wanted: torch.Tensor, feed: torch.Tensor, steps: list[torch.Tensor], fmt: Format) -> torch.Tensor:
    """`feed[i, j]` is how much of the error at i should be added at a later j."""
    errors, rounded = torch.empty_like(wanted), torch.empty_like(wanted)
    for start in range(0, len(wanted), _RUN):
        run = slice(start, start + _RUN)
        aims, inner = torch.addmm(wanted[run], feed[:start, run].t(), errors[:start]), feed[run, run].t().contiguous()
        for place, k in enumerate(range(start, start + len(aims))):
            rounded[k] = _nearest(torch.addmv(aims[place], errors[start:k].t(), inner[place, :place]), steps[k], fmt)
            torch.sub(wanted[k], rounded[k], out=errors[k])
    return rounded


def _reconsider(
    rounded: torch.Tensor, wanted: torch.Tensor, hessian: torch.Tensor, steps: list[torch.Tensor], fmt: Format
) -> None:
    """Gives each column in turn its best values with all the others held, which can only lower the error."""
    errors, pull = wanted - rounded, hessian / hessian.diagonal()[:, None]
    for start in range(0, len(wanted), _RUN):
        run = slice(start, start + _RUN)
        aims, inner = torch.addmm(rounded[run], pull[run], errors), pull[run, run]
        changes = torch.empty_like(aims)
        for place, k in enumerate(range(start, start + len(aims))):
            best = _nearest(torch.addmv(aims[place], changes[:place].t(), inner[place, :place]), steps[k], fmt)
            torch.sub(rounded[k], best, out=changes[place])
        rounded[run] -= changes
        errors[run] += changes
