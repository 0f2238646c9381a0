"""Triton's block-scaled matmul, for the pairs of formats and the shapes that torch's lacks."""

import functools

from ... import kernels
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import block_scaled, costs
from .backend import Backend, Call
from .scaled_mm import ScaledMM


class DotScaled(Backend):
    name = "dot_scaled"
    is_tuned = True

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        architecture, version = hardware.architecture, hardware.triton_version
        if reason := block_scaled.why_not(matmul, architecture):
            return reason
        if (first := architecture.dot_scaled_from) and version and version < first:
            return f"on {architecture.name}, Triton's block-scaled matmul needs Triton {first[0]}.{first[1]} or later"
        return None

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        return costs.BLOCK_SCALED if hardware.architecture.block_scaled else costs.LAST_RESORT

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return f"{block_scaled.REASON}, but {ScaledMM().why_not(matmul, hardware)}"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        multiply = functools.partial(kernels.dot_scaled.multiply, k=matmul.k)
        return functools.partial(block_scaled.linear, settings=matmul.settings, multiply=multiply)
