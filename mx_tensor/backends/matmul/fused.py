"""NVIDIA's tensor cores, on weights that are decoded to 16 bits in registers. Where those cannot run, `portable`."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch

from ... import kernels
from ...kernels.common import heuristics
from ...kernels.common.arguments import PackedCall
from ...numerics.formats import Format
from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ...torch_internals import grouped_mm
from ..common import casts
from ..common.hardware import Hardware
from . import costs
from .backend import Call
from .portable import Portable

# From this many rows an expert, decoding each weight once beats the portable kernel.
_ROWS_TO_DEQUANTIZE = 256


class Fused(Portable):
    name = "triton"
    is_tuned = True

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        size, usual = matmul.settings.block_size, matmul.settings.weight.scale_type.block_size
        return super().why_not(matmul, hardware) or (
            None if size == usual else f"the fused kernel takes blocks of {usual}, not {size}"
        )

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        if not costs.is_timed(hardware) or not _has_aligned_rows(matmul):
            return costs.GEMV if _has_kernel(matmul, hardware) else costs.LAST_RESORT
        m, n, k, inputs, _, work, _ = costs.terms_of(matmul, hardware)
        problem = m, n, k, matmul.settings.weight.bits, hardware.sm_count
        fused = heuristics.microseconds(heuristics.gemm_tiles(*problem), *problem)
        # Decoding while multiplying draws more power than cuBLAS, so the clock falls with the amount of work.
        cast = 0.18 * inputs if matmul.settings.activation or matmul.settings.hadamard else 0
        return fused + 0.21 * work + cast - costs.HOST_MARGIN

    def grouped_cost(self, matmul: Matmul, experts: int, hardware: Hardware) -> float:
        return costs.GEMV

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return "with this many rows, it is cheapest to decode the weight in registers"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        if not _has_kernel(matmul, hardware):
            return super().prepare(matmul, hardware)
        if _casts_apart(matmul):
            return self.after_activation_cast(self.prepare(_without_cast(matmul), hardware), matmul.settings)
        return functools.partial(_kernel_for(matmul, hardware).linear, matmul=matmul)

    def shortcut(
        self, matmul: Matmul, hardware: Hardware, device: torch.device, shape: tuple[int, ...], otherwise: PackedCall
    ) -> PackedCall:
        if not _has_kernel(matmul, hardware) or _casts_apart(matmul):
            return otherwise
        return _kernel_for(matmul, hardware).shortcut(device, matmul, shape, otherwise)

    def prepare_grouped(self, matmul: Matmul, hardware: Hardware, across_blocks: bool) -> Call:
        portable = super().prepare_grouped(matmul, hardware, across_blocks)
        if hardware.interpreted or not hardware.architecture.wgmma or not _has_aligned_rows(matmul):
            return portable
        if _casts_apart(matmul):
            call = self.prepare_grouped(_without_cast(matmul), hardware, across_blocks)
            return self.after_activation_cast(call, matmul.settings)
        if not across_blocks:
            return functools.partial(kernels.grouped_gemm_sm90.linear, matmul=matmul)
        is_mxfp4 = matmul.settings.weight is Format.mxfp4 and matmul.dtype == torch.bfloat16
        if is_mxfp4 and matmul.n % 8 == matmul.k % 32 == 0:
            return functools.partial(kernels.grouped_across_sm90.multiply, matmul=matmul)

        def multiply(x: torch.Tensor, weight: Parts, offsets: torch.Tensor | None) -> torch.Tensor:
            if offsets is None or not _repays_dequantizing(x, len(offsets), matmul.k):
                return portable(x, weight, offsets)
            out = grouped_mm(x, casts.dequantize(weight, matmul.settings.weight, matmul.k, x.dtype), offsets)
            # torch leaves these rows unwritten.
            return out.masked_fill_(torch.arange(len(x), device=x.device)[:, None] >= offsets[-1], 0)

        return multiply

    def prepare_gathered(self, matmul: Matmul, hardware: Hardware) -> Callable[..., torch.Tensor] | None:
        if not _has_kernel(matmul._replace(m=1), hardware):
            return None
        if not _casts_apart(matmul):
            return functools.partial(kernels.gemv_mma.gathered, matmul=matmul)

        def multiply(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None, chosen: torch.Tensor) -> torch.Tensor:
            if (calibrated := weight.activation_scale) is not None:
                # Each expert rounds a token in its own way.
                x, calibrated = x.repeat_interleave(matmul.m // len(x), 0), calibrated[:, 0][chosen.flatten()]
            x = self.rounded(x, matmul.settings, calibrated)
            return kernels.gemv_mma.gathered(x, weight, bias, chosen, _without_cast(matmul))

        return multiply


def _casts_apart(matmul: Matmul) -> bool:
    """The kernels' own cast of the input has no tensor scale."""
    return matmul.settings.activation is not None and matmul.settings.activation.has_tensor_scale


def _without_cast(matmul: Matmul) -> Matmul:
    return matmul._replace(settings=matmul.settings._replace(activation=None, hadamard=None))


def _has_aligned_rows(matmul: Matmul) -> bool:
    """The kernels read 32 columns at a time, and an odd number of blocks of 16 falls short of that."""
    size = matmul.settings.block_size
    return heuristics.ceil_div(matmul.k, size) * size % 32 == 0


def _has_kernel(matmul: Matmul, hardware: Hardware) -> bool:
    architecture = hardware.architecture
    if hardware.interpreted or not architecture.mma_sync or not _has_aligned_rows(matmul):
        return False
    converts_elements = architecture.fp8 == "ocp" or not matmul.settings.weight.storage_dtype.is_floating_point
    return architecture.wgmma or (converts_elements and matmul.m <= heuristics.GEMV_TILE.m)


def _kernel_for(matmul: Matmul, hardware: Hardware) -> ModuleType:
    is_gemm = hardware.architecture.wgmma and not heuristics.prefers_gemv(*matmul[:3])
    return kernels.gemm_sm90 if is_gemm else kernels.gemv_mma


def _repays_dequantizing(x: torch.Tensor, experts: int, length: int) -> bool:
    """And whether torch's own matmul takes the operands, which on Hopper it multiplies without waiting."""
    is_aligned = x.is_contiguous() and x.data_ptr() % 16 == x.shape[1] % 8 == length % 8 == 0
    return is_aligned and x.dtype == torch.bfloat16 and experts < 1024 and len(x) >= _ROWS_TO_DEQUANTIZE * experts
