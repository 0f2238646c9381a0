"""The fused kernels in plain Triton, for any GPU."""

import functools
import sys

from ... import kernels
from ...numerics.settings import Matmul
from ..common.hardware import Hardware
from . import costs
from .backend import MOST_OFFSETS, Backend, Call, why_not_on_tensor_cores

# The kernel decodes the weight again for each tile of rows.
_MOST_ROWS = 64


class Portable(Backend):
    name = "portable"
    most_groups, most_equal_groups = MOST_OFFSETS, sys.maxsize

    def why_not(self, matmul: Matmul, hardware: Hardware) -> str | None:
        return why_not_on_tensor_cores(matmul)

    def cost(self, matmul: Matmul, hardware: Hardware) -> float:
        return costs.PORTABLE if matmul.m <= _MOST_ROWS and not costs.is_timed(hardware) else costs.LAST_RESORT

    def grouped_cost(self, matmul: Matmul, experts: int, hardware: Hardware) -> float:
        return costs.PORTABLE

    def reason(self, matmul: Matmul, hardware: Hardware) -> str:
        return "with this many rows, it is cheapest to widen the weight to 16 bits in the kernel"

    def prepare(self, matmul: Matmul, hardware: Hardware) -> Call:
        call = functools.partial(kernels.portable.linear, matmul=matmul)
        return self.after_activation_cast(call, matmul.settings)

    def prepare_grouped(self, matmul: Matmul, hardware: Hardware, across_blocks: bool) -> Call:
        call = functools.partial(kernels.grouped_portable.multiply, matmul=matmul, across_blocks=across_blocks)
        return self.after_activation_cast(call, matmul.settings)
