"""The matmul in plain torch, on any device. It dequantizes a tile of the weight at a time."""

import functools
import itertools

import torch

from ...numerics import cast, tiled
from ...numerics.formats import Format
from ...numerics.parts import Parts, block_size_of
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs, cpu_decode
from .backend import Backend, Call
from .dequantize import Dequantize

# BLAS needs this many rows of the weight at once to reach its speed on a long input.
_BLAS_ROWS = 256


class Reference(Backend):
    name = "torch"
    uses_triton = False

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        return costs.LAST_RESORT

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        if hardware.interpreted:
            return "Triton is set to interpret its kernels, which is slow"
        return str(Dequantize().obstacle(matmul, hardware))

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        return self.after_activation_cast(functools.partial(_linear, fmt=matmul.settings.weight), matmul.settings)


def _linear(x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, fmt: Format) -> torch.Tensor:
    (m, k), n = x.shape, len(parts.data)
    out = x.new_empty(m, n)
    # CPUs have no 16-bit matmul, or one that flushes subnormals.
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    wide, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    rows = max(tiled.tile_rows(k, x.device), min(m, _BLAS_ROWS))
    if x.is_cpu and cpu_decode.is_ordinary(parts, fmt, x.dtype):
        wide = cpu_decode.reorder(wide, fmt, parts.scale.shape[1], block_size_of(parts, fmt))
        weights = cpu_decode.tiles(parts, fmt, rows)
        # Under a power of two, the other dtypes hold every normal value exactly.
        if x.dtype == torch.float16 or fmt.has_tensor_scale:
            weights = (weight.to(x.dtype) for weight in weights)
    else:
        weights = (cast.dequantize(parts.at(slice(at, at + rows)), fmt, x.dtype)[:, :k] for at in range(0, n, rows))
    biases = itertools.repeat(None) if bias is None else bias.split(rows)
    for weight, tile_bias, tile_out in zip(weights, biases, out.split(rows, 1), strict=False):
        tile_out.copy_(torch.nn.functional.linear(wide, weight.to(dtype), tile_bias))
    return out
