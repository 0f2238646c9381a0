"""Rounds a weight so that its outputs, not its values, stay close to the unquantized model's.

The weight first moves, by least squares, to undo the error in its inputs. Its columns are then rounded one at a time,
and those still to come make up for each one's error (GPTQ: Frantar, Ashkboos, Hoefler and Alistarh, 2022).
Inside this module a weight is [K, N], so that what is rounded together is contiguous.
"""

from collections.abc import Callable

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
# With the gradients of its outputs, a weight is rounded in this many turns. More gain little, and each takes as long.
_TURNS = 8
# As a share of each output's own sum of squares.
_OUTPUT_DAMPING = 0.25


def gptq(
    weight: torch.Tensor,
    hessian: Hessian,
    fmt: Format,
    block_size: int,
    tensor_scale: torch.Tensor | None = None,
    output_tiles: list[torch.Tensor] | None = None,
) -> Parts:
    """The parts of a float32 [N, K] weight whose inputs are not all zero. It keeps its `tensor_scale`, of [N, 1].

    With `output_tiles`, as `Gradients` gives them, outputs make up for one another's errors too.
    """
    unit, damping = hessian.matrix.diagonal().mean(), _LEAST_DAMPING + weight.shape[1] / (2 * hessian.tokens)
    drift = hessian.drift / unit @ weight.t()
    wanted = weight.t() + _solved(hessian.matrix / unit, _DRIFT_DAMPING_FACTOR * damping, drift)
    order = hessian.matrix.diagonal().argsort(descending=True, stable=True)
    damped, upper = _factored((hessian.matrix / unit)[order][:, order], damping)

    costs = torch.empty_like(upper[0]).index_copy_(0, order, upper.diagonal().square())
    feed, blocks = upper / upper.diagonal(), (order // block_size).tolist()

    def round_outputs(aims: torch.Tensor, outputs: torch.Tensor | slice) -> tuple[torch.Tensor, torch.Tensor]:
        own = None if tensor_scale is None else tensor_scale[outputs]
        scale = _search_scales(aims.t(), costs, fmt, block_size, own)
        steps = steps_of(scale, fmt, own).t().contiguous()
        column_steps, aims = [steps[block] for block in blocks], aims[order]
        rounded = _round_in_turn(aims, feed, column_steps, fmt)
        _reconsider(rounded, aims, damped, column_steps, fmt)
        return torch.empty_like(rounded).index_copy_(0, order, rounded), scale

    if output_tiles is None:
        rounded, scale = round_outputs(wanted, slice(None))
    else:
        rounded, scale = _round_outputs_in_turn(wanted, output_tiles, round_outputs)
    values = F.pad(rounded.t(), (0, -len(order) % block_size))
    elements = values.contiguous().unflatten(1, (-1, block_size)) / steps_of(scale, fmt, tensor_scale)[..., None]
    return Parts(pack(encode_elements(elements, fmt).flatten(1), fmt.bits), scale, tensor_scale)


def _round_outputs_in_turn(
    wanted: torch.Tensor,
    tiles: list[torch.Tensor],
    round_outputs: Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each turn takes a share of every tile, those that matter most first, and aims to undo the errors so far."""
    plans, start = [], 0
    for tile in tiles:
        order = tile.diagonal().argsort(descending=True, stable=True)
        tile = (tile[order][:, order] / tile.diagonal().mean()).nan_to_num_(0).to(wanted)
        tile.diagonal().mul_(1 + _OUTPUT_DAMPING)
        plans.append((order.to(wanted.device) + start, _factored(tile, 1e-3)[1]))
        start += len(tile)
    rounded, done, scales = torch.empty_like(wanted), [], []
    for turn in range(_TURNS):
        outputs, aims = [], []
        for order, upper in plans:
            first, end = (len(order) * each // _TURNS for each in (turn, turn + 1))
            pull = (wanted[:, order[:first]] - rounded[:, order[:first]]) @ upper[:first, first:end]
            change = torch.linalg.solve_triangular(upper[first:end, first:end], pull, upper=True, left=False)
            outputs.append(order[first:end])
            aims.append(wanted[:, outputs[-1]] + change)
        if len(now := torch.cat(outputs)):
            rounded[:, now], scale = round_outputs(torch.cat(aims, 1), now)
            done.append(now)
            scales.append(scale)
    return rounded, torch.cat(scales)[torch.cat(done).argsort()]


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
