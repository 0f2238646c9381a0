"""One weight: its cast by a config, its size, and what the cast cost."""

import math

import torch

from ..numerics.tiled import row_tiles
from ..tensor.convert import cast
from ..tensor.core import MXTensor
from ..tensor.spec import Spec
from .config import MXInferenceConfig


def cast_weight(
    weight: torch.Tensor, axis: int, config: MXInferenceConfig, tensor_scale: torch.Tensor | None = None
) -> MXTensor:
    recipe = config._recipe
    (_, block_size, activation, rounding, backend), fmt = recipe.named_settings, recipe.weight.format
    spec = Spec(fmt, axis, block_size, recipe.weight.rounding, activation, rounding, backend, hadamard=recipe.hadamard)
    return cast(weight, spec, tensor_scale)


def peak_of(weight: torch.Tensor) -> torch.Tensor:
    """The largest magnitude, or NaN."""
    return torch.stack(weight.detach().aminmax()).abs().amax() if weight.numel() else weight.new_zeros(())


def is_finite(weight: torch.Tensor) -> bool:
    return weight.is_meta or bool(peak_of(weight).isfinite())


def stored_bytes(t: torch.Tensor) -> int:
    return sum(part.nbytes for part in t._parts) if isinstance(t, MXTensor) else t.numel() * t.element_size()


def sqnr_db(weight: torch.Tensor, packed: MXTensor) -> float:
    whole = weight.movedim(packed.axis, -1), packed.movedim(packed.axis, -1)
    wide = torch.promote_types(weight.dtype, torch.float32)
    # In units of the peak, squares neither overflow nor all vanish.
    unit, squares = peak_of(weight).to(wide).clamp(min=torch.finfo(wide).tiny), []
    for dense, blocks in zip(*whole, strict=True) if weight.ndim == 3 else [whole]:
        for tile in row_tiles(len(dense), dense.shape[1], dense.device):
            exact = dense[tile].to(wide)
            error = exact - blocks[tile].dequantize().to(wide)
            squares.append(torch.stack([(exact / unit).norm(), error.div_(unit).norm()]))
    signal, noise = torch.stack(squares).norm(dim=0).tolist() if squares else (0.0, 0.0)
    return 20 * math.log10(signal / noise) if noise else math.inf
