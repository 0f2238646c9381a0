"""Our C kernels, which decode the weights in a CPU's vector registers and multiply in float32."""

import torch

from ... import kernels
from ...kernels.common.arguments import PackedCall
from ...kernels.cpu import calls
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs
from .backend import Backend, Call


class CPU(Backend):
    name = "cpu"
    uses_triton = False

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        return hardware.no_cpu_kernels_because or kernels.why_none_for(matmul.dtype)

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        return costs.GEMV

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return f"the weight is decoded in registers, with {hardware.instruction_set}"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        return self.after_activation_cast(calls.prepare_linear(matmul, (matmul.m,)), matmul.settings)

    def shortcut(
        self, matmul: Matmul, hardware: Hardware, device: torch.device, shape: tuple[int, ...], otherwise: PackedCall
    ) -> PackedCall:
        has_cast = matmul.settings.activation or matmul.settings.hadamard
        return otherwise if has_cast else calls.prepare_linear(matmul, shape[:-1])
