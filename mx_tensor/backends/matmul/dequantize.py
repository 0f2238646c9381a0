"""Dequantizes the whole weight with a kernel, for the vendor's matmul."""

import torch

from ... import kernels
from ...kernels.common.heuristics import ceil_div
from ...numerics.parts import Parts
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs
from .backend import Backend, Call, why_not_on_tensor_cores
from .dot_scaled import DotScaled
from .fused import Fused
from .scaled_mm import ScaledMM


class Dequantize(Backend):
    name = "dequantize"

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        if not costs.is_timed(hardware):
            return costs.DEQUANTIZE
        m, n, k, inputs, weight_pass, work, _ = costs.terms_of(matmul, hardware)
        cast = 0.81 + 1.32 * inputs if matmul.settings.activation or matmul.settings.hadamard else 0
        wide_waves = ceil_div(ceil_div(m, 128) * ceil_div(n, 256), hardware.sm_count)
        decoding = (0.79 + 0.025 * matmul.settings.weight.bits) * weight_pass
        return 3.8 + cast + decoding + 1.76 * work + 0.46 * wide_waves * k / 1024

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        """With what keeps the backends that users expect from serving."""
        if not costs.is_timed(hardware):
            no_fused = why_not_on_tensor_cores(matmul)
        else:
            is_cheaper = Fused().cost(matmul, hardware) <= self.cost(matmul, hardware)
            no_fused = Fused().why_not(matmul, hardware) if is_cheaper else None
        no_fp8 = ScaledMM().why_not(matmul, hardware)
        if hardware.architecture.dot_scaled_from:  # A newer Triton may be the cure.
            no_fp8 = DotScaled().why_not(matmul, hardware) or no_fp8
        return no_fused or "with this many rows, decoding the weight once is cheapest" + (
            f", and {no_fp8}" if no_fp8 else ""
        )

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        def linear(x: torch.Tensor, weight: Parts, bias: torch.Tensor | None) -> torch.Tensor:
            dense = kernels.quantize.dequantize(weight, matmul.settings.weight, matmul.k, matmul.dtype)
            return torch.nn.functional.linear(x, dense, bias)

        return self.after_activation_cast(linear, matmul.settings)
